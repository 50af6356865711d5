"""A folder gives every row of each split, or says what is wrong with it."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from debias_nli.data.labels import THREE_WAY
from debias_nli.data.reading import read_pairs
from debias_nli.data.splits import load_data, load_split, load_splits
from debias_nli.messages import InputError

PAIRS = pd.DataFrame(
    [(f"Tram {at // 3} stops.", f"Guess {at}.", THREE_WAY[at % 3]) for at in range(36)],
    columns=["premise", "hypothesis", "label"],
)
JOB = "3f2a9c1e-77aa-4b0c-9d11-0123456789ab-c000.snappy"


def save(folder, files):
    for name, pairs in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".jsonl":
            pairs.to_json(path, orient="records", lines=True)
        else:
            (pairs.to_parquet if path.suffix == ".parquet" else pairs.to_csv)(path, index=False)
    return folder


def deal(folder, names):
    size = len(PAIRS) // len(names)
    return save(folder, {name: PAIRS[at * size : (at + 1) * size] for at, name in enumerate(names)})


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "train-1-of-2.csv train-2-of-2.csv"),
        ("train", "train-part1.csv train-part2.csv"),
        ("train", "train_0.parquet train_1.parquet"),
        ("train", " ".join(f"train.parquet/part.{at}.parquet" for at in range(12))),
        ("train", "train/0000.parquet train/0001.parquet"),
        ("train", f"train/part-00000-{JOB}.parquet train/part-00007-{JOB}.parquet"),
        ("train", "split=train/part-0.parquet split=train/part-1.parquet"),
        ("all", "part-0.parquet part-1.parquet"),
    ],
)
def test_parts_are_read_as_one_table_in_their_order(tmp_path, split, names):
    deal(tmp_path, names.split())
    if split == "train":
        save(tmp_path, {"test.csv": PAIRS[:3]})
    assert load_splits(tmp_path)[split].equals(PAIRS)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train-00000-of-00003.parquet train-00002-of-00003.parquet", r"Shard 1 of 3 \(counting from 0\)"),
        ("train-00000-of-00002.csv", "Shard 1 of 2"),
        ("train_2_of_2.csv", r"Shard 1 of 2 \(counting from 1\)"),
        ("data-00001-of-00003.csv", "Shard 0, 2 of 3"),
        ("part-0.parquet part-2.parquet", "Shard 1 "),
        ("train-00000-of-00001.csv train-00000-of-00002.csv train-00001-of-00002.csv", "more than one copy"),
        ("train-00000-of-00001-ab12.csv train-00000-of-00001-cd34.csv", "more than one copy"),
        ("train_1.csv train_2.csv test_1.csv", "could be its train split: train_1.csv, train_2.csv"),
        ("train.csv train_extra.csv test.csv", "could be its train split"),
        ("train.parquet train_1.parquet", "could be its train split"),
        ("train_a.csv test_a.csv test_b.csv", "could be its test split"),
        ("train.csv dev.csv dev2.csv", "could be its dev split"),
        ("fold1/train.parquet fold2/train.parquet", "could be its train split"),
        ("train.csv train.jsonl", "train.csv has 18 pairs that .*train.jsonl lacks"),
    ],
)
def test_a_folder_that_would_lose_rows_is_refused(tmp_path, names, message):
    folder = deal(tmp_path / "corpus", names.split())
    for data in (folder, shutil.make_archive(tmp_path / "packed", "zip", folder)):
        with pytest.raises(InputError, match=message):
            load_splits(data)


def test_one_shard_can_be_asked_for_by_name(tmp_path):
    deal(tmp_path, ["train-00000-of-00002.csv"])
    assert len(load_split(tmp_path / "train-00000-of-00002.csv")) == 36
    with pytest.raises(InputError, match="Shard 1 of 2"):
        read_pairs(tmp_path)


def test_copies_and_further_test_sets_are_passed_over_with_a_warning(tmp_path, capsys):
    save(tmp_path, dict.fromkeys(["train.jsonl", "train.csv", "old/train.csv", "test.csv", "test_hard.csv"], PAIRS))
    assert [len(pairs) for pairs in load_splits(tmp_path).values()] == [36, 36]
    assert "not reading test_hard.csv, train.csv, old/train.csv" in capsys.readouterr().err


def test_a_column_that_is_stored_in_folder_names_comes_back(tmp_path):
    PAIRS.to_parquet(tmp_path / "pairs", partition_cols=["label"])
    assert sorted(read_pairs(tmp_path / "pairs").to_numpy().tolist()) == sorted(PAIRS.to_numpy().tolist())


def test_a_part_need_not_hold_every_class_and_a_fault_names_its_part(tmp_path):
    numbered = PAIRS.assign(label=[0] * 18 + [1, 2] * 9)
    save(tmp_path, {"part-0.parquet": numbered[:18], "part-1.parquet": numbered[:0], "part-2.parquet": numbered[18:]})
    assert load_split(tmp_path)["label"].tolist() == [THREE_WAY[number] for number in numbered["label"]]
    save(tmp_path, {"part-1.parquet": numbered[:1].assign(label=7)})
    with pytest.raises(InputError, match="row 1 of part-1.parquet: the label '7'"):
        read_pairs(tmp_path, label_map="0=e,1=n,2=c")


@pytest.mark.parametrize("names_in_file", [True, False])
def test_a_folder_saved_by_datasets(tmp_path, names_in_file, capsys):
    info = {"features": {"label": {"names": THREE_WAY[::-1], "_type": "ClassLabel"}}}
    table = pa.Table.from_pandas(PAIRS.assign(label=[2, 1, 0] * 12))
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": info})} if names_in_file else None)
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    for split in ("train", "validation"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "state.json").write_text('{"_data_files": []}')
        (tmp_path / split / "dataset_info.json").write_text(json.dumps({} if names_in_file else info))
        for at, name in enumerate(["data-00000-of-00002", "data-00001-of-00002", "cache-0f3a"]):
            with pa.ipc.new_stream(tmp_path / split / f"{name}.arrow", table.schema) as stream:
                stream.write_table(table.slice(18 * at, 18))
    splits = load_splits(tmp_path)
    assert list(splits) == ["train", "dev"] and all(pairs.equals(PAIRS) for pairs in splits.values())
    assert read_pairs(tmp_path / "train").equals(PAIRS)
    assert capsys.readouterr().err == ""


def test_a_splits_own_names_come_before_an_earlier_splits_numbering(tmp_path):
    backwards = PAIRS.assign(label=[2, 1, 0] * 12)
    save(tmp_path, {"train.csv": PAIRS.assign(label=[0, 1, 2] * 12)})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": THREE_WAY[::-1]}}}})}
    pq.write_table(pa.Table.from_pandas(backwards).replace_schema_metadata(metadata), tmp_path / "test.parquet")
    assert load_splits(tmp_path)["test"].equals(PAIRS)
    assert load_splits({"train": backwards.assign(label_text=PAIRS["label"]), "dev": backwards})["dev"].equals(PAIRS)


WITHHELD = [
    PAIRS.drop(columns="label"),
    PAIRS[["hypothesis"]].assign(id=7),
    *(PAIRS.assign(label=mark) for mark in ["", -1, "hidden", "?"]),
]


@pytest.mark.parametrize("test", WITHHELD)
def test_withheld_test_labels_leave_the_other_splits_usable(tmp_path, test, capsys):
    save(tmp_path, {"train.csv": PAIRS, "dev.csv": PAIRS[:6], "test.csv": test})
    assert list(load_splits(tmp_path)) == ["train", "dev"]
    assert "Warning: The test split is left out, as its labels seem to be withheld" in capsys.readouterr().err
    data = load_data(tmp_path)
    assert len(data["train"]) + len(data["test"]) == 36 and len(data["dev"]) == 6
    assert load_split(tmp_path).attrs["split"] == "dev"
    with pytest.raises(InputError, match="In the test split"):
        load_split(tmp_path, "test")


def test_without_labels_every_split_is_kept(tmp_path):
    save(tmp_path, {"train.csv": PAIRS.rename(columns={"label": "answer"}), "test.csv": WITHHELD[0]})
    assert list(load_splits(tmp_path, label="answer")) == ["train"]
    for options in ({}, {"label": "answer"}):
        assert [len(pairs) for pairs in load_splits(tmp_path, labelled=False, **options).values()] == [36, 36]
    assert load_splits(tmp_path / "test.csv", labelled=False)["all"].equals(WITHHELD[0])
    assert list(load_splits("demo", labelled=False)) == ["train", "dev", "test"]


def test_the_audit_command_takes_a_shared_tasks_folder(tmp_path, cli):
    status, out, err = cli("audit", save(tmp_path, {"train.csv": PAIRS, "test.csv": WITHHELD[0]}))
    assert status == 0 and "36" in out and "withheld" in err


@pytest.mark.parametrize("placeholder", ["TBD", 0, 99])
def test_one_unknown_label_in_every_test_row_is_a_placeholder(placeholder, tmp_path):
    save(tmp_path, {"train.csv": PAIRS[:24], "test.csv": PAIRS[24:].assign(label=placeholder)})
    assert list(load_splits(tmp_path)) == ["train"]


@pytest.mark.parametrize("odd", ["1-", "- 1", "1/2", "0_1"])
def test_a_damaged_number_is_refused_at_its_own_row(odd):
    with pytest.raises(InputError, match=f"row 4: the label '{odd}'"):
        read_pairs(PAIRS[:4].assign(label=["0", "1", "2", odd]))
