"""Seeded property tests: what is written, by us or by others, reads back the same."""

import csv
import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from debias_nli.data.labels import THREE_WAY
from debias_nli.data.reading import read_pairs
from debias_nli.data.writing import write_pairs
from debias_nli.messages import InputError

COLUMNS = ["premise", "hypothesis", "label"]
AWKWARD = [
    *"\"',;|\t\n\r\\ =-+@#{[é’犬🙂\u2028\x85\ufeff",
    '""',
    "N/A",
    "null",
    "007",
    "1e3",
    "neutral",
    "<b>",
    "a dog",
]
seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def tables(pieces=AWKWARD, alphabet=st.characters(exclude_categories=["Cs", "Cc", "Cn"])):  # noqa: B008
    sentence = st.lists(st.sampled_from(pieces), max_size=6).map("".join) | st.text(alphabet, max_size=8)
    return st.lists(st.tuples(sentence, sentence, st.sampled_from(THREE_WAY)).map(list), min_size=1, max_size=8)


def read_back(name, write, **options):
    with TemporaryDirectory() as folder:
        write(Path(folder, name))
        pairs = read_pairs(Path(folder, name), **options)
    assert pairs.attrs["dropped"] == {}
    return pairs.to_numpy().tolist()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "jsonl.gz", "parquet", "xlsx"])
@seeded
@given(rows=tables())
def test_exact_formats_read_back_exactly(suffix, rows):
    assert read_back(f"pairs.{suffix}", lambda path: write_pairs(pd.DataFrame(rows, columns=COLUMNS), path)) == rows


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz"])
@seeded
@given(rows=tables())
def test_csv_and_tsv_differ_only_by_the_apostrophe_before_a_formula(suffix, rows):
    def guarded(cell):
        harmless = re.fullmatch(r"-(\d+\.?\d*|\.\d+)?", cell)
        return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") and not harmless else cell

    found = read_back(f"pairs.{suffix}", lambda path: write_pairs(pd.DataFrame(rows, columns=COLUMNS), path))
    assert found == [[guarded(cell) for cell in row] for row in rows]


@pytest.mark.parametrize("separator", ",;\t")
@seeded
@given(rows=tables(), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_standard_librarys_csv_reads_back(separator, rows, encoding):
    def write(path):
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=separator).writerows([COLUMNS, *rows])

    assert read_back("pairs.csv", write) == rows


@seeded
@given(rows=tables([piece for piece in AWKWARD if piece not in "\t\n\r"]))
def test_literal_tsv_never_loses_or_merges_a_row(rows):
    def write(path):
        path.write_text("".join("\t".join(row) + "\n" for row in [COLUMNS, *rows]), encoding="utf-8")

    def unquoted(table):
        return [[cell.replace('"', "") for cell in row] for row in table]

    assert read_back("pairs.tsv", write, quoting="none") == rows
    assert unquoted(read_back("pairs.tsv", write)) == unquoted(rows)


PAIRS = pd.DataFrame({"premise": ["=SUM(A1)", "a"], "hypothesis": "@b", "label": "neutral", "score": [0.1 + 0.2, None]})


def test_jsonl_is_plain_json_with_exact_numbers(tmp_path):
    write_pairs(PAIRS.assign(id=[2**60 + 1, 2]), tmp_path / "pairs.jsonl")
    first, second = map(json.loads, (tmp_path / "pairs.jsonl").read_text().splitlines())
    assert (first["premise"], first["score"], first["id"], second["score"]) == ("=SUM(A1)", 0.1 + 0.2, 2**60 + 1, None)


def test_a_workbook_holds_no_formula(tmp_path):
    write_pairs(PAIRS, tmp_path / "pairs.xlsx")
    cell = load_workbook(tmp_path / "pairs.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=SUM(A1)", "s")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv", "xlsx"])
def test_columns_that_share_a_name_are_all_written(suffix):
    rows = [["a", "b", "neutral", "first", "second"]]
    pairs = pd.DataFrame(rows, columns=[*COLUMNS, "note", "note"])
    assert read_back(f"pairs.{suffix}", lambda path: write_pairs(pairs, path)) == rows


def test_a_long_table_has_one_header(tmp_path):
    write_pairs(PAIRS.iloc[[1] * 20_001], tmp_path / "pairs.tsv")
    assert len((tmp_path / "pairs.tsv").read_text().splitlines()) == 20_002


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "pairs.xlsx").write_text("old")
    with pytest.raises(InputError, match="Row 2 .* control character"):
        write_pairs(PAIRS.assign(hypothesis=["fine", "bell\a"]), tmp_path / "pairs.xlsx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
