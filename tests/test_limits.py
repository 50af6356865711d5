"""A file beyond a limit is refused by that limit's name, before it fills the memory."""

import gzip
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from debias_nli.data import json_files
from debias_nli.data.reading import read_pairs
from debias_nli.data.sources import MAX_BYTES, MAX_DOCUMENT, MAX_LINE
from debias_nli.messages import InputError

RECORD = {"premise": "A cat naps.", "hypothesis": "It rests.", "label": "entailment"}
WRITERS = {
    "parquet": pd.DataFrame.to_parquet,
    "plain.parquet": lambda frame, path: frame.to_parquet(path, use_dictionary=False),
    "feather": pd.DataFrame.to_feather,
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "first-line.json": lambda frame, path: frame[::-1].to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_cell_over_the_limit_is_refused_in_any_format(tmp_path, suffix):
    frame = pd.DataFrame([RECORD, RECORD | {"premise": "a" * (MAX_LINE + 1)}])
    WRITERS[suffix](frame, path := tmp_path / f"pairs.{suffix}")
    with pytest.raises(InputError, match=r"(row|record|line) [12]\b.* longer than the limit of 16,777,216"):
        read_pairs(path)


def test_a_cell_at_the_limit_is_read(tmp_path):
    pd.DataFrame([RECORD | {"premise": "é" * MAX_LINE}]).to_parquet(path := tmp_path / "pairs.parquet")
    assert len(read_pairs(path)["premise"][0]) == MAX_LINE


@pytest.mark.parametrize("listed", [False, True])
def test_a_long_cell_that_is_stored_once_is_not_unpacked_for_every_row(tmp_path, listed):
    cells = pa.DictionaryArray.from_arrays([0] * 40, ["a" * (MAX_LINE + 1)])
    table = pa.table({"premise": pa.ListArray.from_arrays(range(41), cells) if listed else cells})
    pq.write_table(table, path := tmp_path / "pairs.parquet", store_schema=False, write_statistics=False)
    pool = pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(InputError, match="row 1: the cell in 'premise'"):
        read_pairs(path)
    assert pool.total_bytes_allocated() - before < 30 * MAX_LINE


@pytest.mark.parametrize(
    ("name", "start", "size", "message"),
    [
        ("pairs.csv", "premise,hypothesis,label\n", MAX_BYTES + 1, "limit of 16 GiB"),
        ("pairs.jsonl", f"{json.dumps(RECORD)}\n" * 2, MAX_BYTES + 1, "limit of 16 GiB"),
        ("pairs.json", f"[\n{json.dumps(RECORD)},\n", MAX_DOCUMENT + 1, "bytes for JSON. Save it as JSONL"),
        ("one-line.json", f'{{"data": [{json.dumps(RECORD)},', MAX_DOCUMENT + 1, "bytes for JSON"),
        ("pairs.xml", "<entailment-corpus>", MAX_DOCUMENT + 1, "bytes for XML"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_file_over_its_limit_is_refused_unread(tmp_path, name, start, size, message):
    with (path := tmp_path / name).open("w") as file:
        file.write(start.ljust(5000))
        file.truncate(size)  # Sparse, so it takes no room
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_pairs(path)
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_LINE
    finally:
        tracemalloc.stop()


def test_the_limit_on_a_document_is_on_its_unpacked_size_and_spares_jsonl(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT", 1000)
    (tmp_path / "list.json.gz").write_bytes(gzip.compress(json.dumps([RECORD] * 50).encode()))
    (tmp_path / "lines.json").write_text(f"{json.dumps(RECORD)}\n" * 50, encoding="utf-16")
    assert len(read_pairs(tmp_path / "lines.json")) == 50
    with pytest.raises(InputError, match="limit of 1,000 bytes"):
        read_pairs(tmp_path / "list.json.gz")


def test_running_out_of_memory_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_values", lambda *_: bytes(2**62))
    (path := tmp_path / "pairs.json").write_text(json.dumps([RECORD]))
    with pytest.raises(InputError, match="pairs.json does not fit in the memory"):
        read_pairs(path)
