import hashlib
import shutil

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from debias_nli.data.corpora import load_corpus
from debias_nli.data.labels import THREE_WAY
from debias_nli.data.splits import data_name, fingerprint, load_data, load_split, load_splits, split_by_premise
from debias_nli.messages import InputError


def make_pairs(sizes, word="Tram"):
    rows = [
        (f"{word} {at} stops.", f"Guess {n}.", THREE_WAY[n % 3]) for at, size in enumerate(sizes) for n in range(size)
    ]
    return pd.DataFrame(rows, columns=["premise", "hypothesis", "label"])


PAIRS = make_pairs([3] * 40)


def sizes_of(splits):
    return {name: len(pairs) for name, pairs in splits.items()}


def rows_of(pairs):
    return sorted(pairs[["premise", "hypothesis"]].to_numpy().tolist())


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(sizes=st.lists(st.integers(1, 30), min_size=3, max_size=30), seed=st.integers(0, 2**40))
def test_a_split_is_a_partition_by_premise_whatever_the_row_order(sizes, seed):
    pairs = make_pairs(sizes)
    splits, backwards = split_by_premise(pairs, seed=seed), split_by_premise(pairs[::-1], seed=seed)
    assert rows_of(pd.concat(splits.values())) == rows_of(pairs)
    assert sum(part["premise"].nunique() for part in splits.values()) == len(sizes)
    assert all(len(part) and rows_of(part) == rows_of(backwards[name]) for name, part in splits.items())


def test_a_single_file_is_split_with_the_seed(tmp_path, capsys):
    PAIRS.to_csv(path := tmp_path / "test.csv", index=False)
    first, again, other = (load_data(path, seed=seed) for seed in (1, 1, 2))
    assert sizes_of(first) == {"train": 96, "dev": 12, "test": 12}
    assert first["test"].equals(again["test"]) and not first["test"].equals(other["test"])
    assert "split by premise with seed 1" in capsys.readouterr().err
    assert sizes_of(load_splits(path)) == {"all": 120}
    assert len(load_split(path)) == 120


def test_a_file_that_names_its_splits_is_divided_as_it_says(capsys):
    pairs = PAIRS.assign(Split=["TRAIN"] * 60 + ["validation"] * 45 + ["test"] * 15)
    assert sizes_of(load_data(pairs)) == {"train": 60, "dev": 45, "test": 15}
    assert len(load_split(pairs, "dev")) == 45
    assert len(load_split(pairs)) == 120
    assert "all are used" in capsys.readouterr().err


def test_a_split_column_that_cannot_be_followed_is_mentioned(capsys):
    load_data(PAIRS.assign(split=["train"] * 60 + ["test"] * 45 + ["holdout"] * 15))
    assert "because 'holdout' is not train, dev or test" in capsys.readouterr().err


@pytest.mark.parametrize("load", [load_data, load_split, load_splits])
def test_a_misspelt_keyword_is_refused_even_for_a_corpus(load):
    with pytest.raises(InputError, match="'seeds'"):
        load("demo", seeds=3)


def test_only_the_missing_split_is_made():
    test = make_pairs([3] * 5, "Ferry")
    data = load_data({"test": test, "train": PAIRS})
    assert sizes_of(data) == {"train": 108, "dev": 12, "test": 15}
    assert data["test"].equals(test)


def test_a_hub_export_in_shards_folder_or_zip(tmp_path):
    (folder := tmp_path / "export" / "data").mkdir(parents=True)
    numbered = PAIRS.assign(label=[0, 1, 2] * 40)
    shards = {
        "train-00000-of-00002": numbered[:60],
        "train-00001-of-00002": numbered[60:],
        "validation-00000-of-00001": numbered[:2],
    }
    for name, shard in shards.items():
        shard.to_parquet(folder / f"{name}.parquet")
    (folder.parent / "README.md").write_text("A dataset card")
    for data in (folder.parent, shutil.make_archive(tmp_path / "packed", "zip", folder.parent)):
        splits = load_splits(data)
        assert splits["train"].equals(PAIRS)
        assert splits["dev"]["label"].tolist() == ["entailment", "neutral"]


def test_an_infersent_folder(tmp_path):
    for split, pairs in {"train": PAIRS, "dev": PAIRS[:6], "test": PAIRS[:3]}.items():
        for part, column in zip(["s1", "s2", "labels"], pairs, strict=True):
            (tmp_path / f"{part}.{split}").write_text("\n".join(pairs[column]) + "\n")
    assert sizes_of(load_data(tmp_path)) == {"train": 120, "dev": 6, "test": 3}
    assert load_split(tmp_path).equals(PAIRS[:3])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("hans", "hans has no train split: it can be evaluated on but not trained on"),
        ("snil", "Did you mean 'snli'"),
        ("absent.csv", "no such file or folder"),
        ("", "not a corpus"),
        ({}, "one table for each split"),
        ({"dev": PAIRS, "validation": PAIRS}, "one table for each split"),
        ({"train": PAIRS.assign(label="-"), "test": PAIRS}, "In the train split: .* no labelled pairs"),
        ({"train": PAIRS, "test": PAIRS.replace("neutral", "maybe")}, "In the test split: .* 'maybe' is unknown"),
        (PAIRS[:6], "too few distinct premises"),
        (7, "not from type int"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        load_data(data)


def test_a_folder_with_no_splits_is_refused(tmp_path):
    with pytest.raises(InputError, match="no file with train, dev or test"):
        load_data(tmp_path)


def test_names_are_never_paths(tmp_path, monkeypatch):
    (folder := tmp_path / "pilot.v2").mkdir()
    monkeypatch.chdir(folder)
    assert [data_name(data) for data in (".", folder, folder / "a.jsonl.gz", "snli")] == [
        "pilot.v2",
        "pilot.v2",
        "a",
        "snli",
    ]
    assert data_name(load_data(load_corpus("demo"))) == "demo"
    assert data_name({"train": PAIRS, "test": load_split("demo")}) == "data"


def test_the_fingerprint_is_pinned_and_sees_where_a_sentence_ends():
    pair = pd.DataFrame({"premise": ["ab"], "hypothesis": ["é"], "label": ["neutral"]})
    assert fingerprint(pair) == hashlib.sha256("2:ab1:é7:neutral".encode()).hexdigest()[:12]
    assert fingerprint(pair) != fingerprint(pair.assign(premise="a", hypothesis="bé"))
