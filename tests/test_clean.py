"""`clean`: what it keeps and flags, and that the user's file comes back as it was written."""

import csv
import gzip
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from debias_nli import InputError, clean, demo_corpus, read_pairs
from debias_nli.data.labels import THREE_WAY, label_ids
from debias_nli.data.splits import load_splits

CORPUS = demo_corpus(train_rows=2400, test_rows=90, cue_rate=0.6)
TRAIN = CORPUS["train"]
PAIRS = TRAIN[:45][["premise", "hypothesis", "label"]]
MINE = pd.DataFrame(
    {
        "id": [f"{at:03}" for at in range(45)],
        "claim": PAIRS["hypothesis"].mask(PAIRS.index == 3, 'Zoë said "no", twice.'),
        "evidence": PAIRS["premise"],
        "gold": PAIRS["label"]
        .map(dict(zip(THREE_WAY, ["SUPPORTS", "NEI", "REFUTES"], strict=True)))
        .mask(PAIRS.index == 5, "-"),
    }
)


def as_bytes(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def zipped(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("inner.csv", MINE.to_csv(index=False))


BROKEN = MINE.assign(evidence=MINE["evidence"].str.replace(" is ", "\nis "))
RECORDS = MINE.to_dict("records")
FILES = {
    "excel.csv": ("Round 2\r\n" + BROKEN.to_csv(index=False, sep=";", lineterminator="\r\n")).encode("utf-8-sig"),
    "windows.csv": MINE.to_csv(index=False).encode("cp1252").rstrip(),
    "unicode.txt": MINE.to_csv(index=False, sep="\t").encode("utf-16"),
    "literal.tsv": MINE.to_csv(index=False, sep="\t", quoting=csv.QUOTE_NONE).encode(),
    "row_names.tsv": MINE.to_csv(sep="\t", index_label=False).encode(),
    "twice.csv": (MINE[:20].to_csv(index=False) + "\n" + MINE[20:].to_csv(index=False)).encode(),
    "no_header.tsv": MINE[["evidence", "claim", "gold"]].to_csv(index=False, sep="\t", header=False).encode(),
    "lines.jsonl.gz": gzip.compress(MINE.to_json(orient="records", lines=True).encode()),
    "wrapped.json": json.dumps({"version": {"number": 2}, "data": RECORDS}, indent=2).encode(),
    "by_id.json": MINE.set_index("id").to_json(orient="index").encode(),
    "columns.json": MINE.to_json().encode(),
    "split.json": MINE.to_json(orient="split").encode(),
    "records.txt": "\n".join("".join(f"{key}: {cell}\n" for key, cell in row.items()) for row in RECORDS).encode(),
    "table.parquet": MINE.to_parquet(),
    "book.xlsx": as_bytes(lambda stream: MINE.to_excel(stream, index=False, startrow=2)),
    "packed.zip": as_bytes(zipped),
}


def every_row(path):
    return read_pairs(path, labelled=False)


def in_order(*tables):
    return pd.concat(tables).astype(str).sort_values(["premise", "hypothesis"], ignore_index=True)


@pytest.mark.parametrize("name", FILES)
def test_every_row_comes_back_once_in_its_own_format(name, tmp_path, capsys):
    (source := tmp_path / name).write_bytes(FILES[name])
    given = every_row(source)
    half, dropped = map(every_row, clean(source, 0.5).save(tmp_path / "half" / name))
    assert len(half) == 22 and list(half) == list(given) and list(dropped) == [*given, "bias_score", "reason"]
    assert in_order(half, dropped[list(given)]).equals(in_order(given))
    assert dropped.query("label == '-'")["reason"].tolist() == ["no gold label"]

    result = clean(source, out=tmp_path / "scored" / name)
    scored = every_row(tmp_path / "scored" / name)
    assert scored[list(given)].equals(given) and len(read_pairs(tmp_path / "scored" / name)) == 44
    assert pd.to_numeric(scored["weight"]).to_numpy(float) == pytest.approx(
        result.rows["weight"].to_numpy(), nan_ok=True
    )
    assert source.read_bytes() == FILES[name] and "cannot be kept" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["excel.csv", "windows.csv", "row_names.tsv", "twice.csv", "records.txt"])
def test_rows_are_copied_byte_for_byte(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    kept, _ = clean(tmp_path / name, 0.5).save(tmp_path / "half")
    original = iter(FILES[name].splitlines(keepends=True))
    assert all(line in original for line in kept.read_bytes().splitlines(keepends=True))


def test_a_row_that_runs_past_the_header_keeps_its_last_cell_last(tmp_path):
    rows = [
        f"{row.premise}\t{row.hypothesis}\t" + "neutral\t" * (1 + row.Index % 2) + row.label
        for row in PAIRS.itertuples()
    ]
    (tmp_path / "glue.tsv").write_text("\n".join(["sentence1\tsentence2\tlabel1\tgold_label", *rows]))
    clean(tmp_path / "glue.tsv", out=tmp_path / "scored.tsv")
    assert read_pairs(tmp_path / "scored.tsv")[list(PAIRS)].equals(PAIRS)


def test_xml_and_infersent_files_come_back_too(tmp_path):
    answers = {"entailment": "YES", "neutral": "UNKNOWN", "contradiction": "NO"}
    pairs = (f'<pair entailment="{answers[label]}"><t>{t}</t><h>{h}</h></pair>' for t, h, label in PAIRS.to_numpy())
    (tmp_path / "rte.xml").write_text(f"<entailment-corpus>{''.join(pairs)}</entailment-corpus>")
    for part, column in zip(("s1", "s2", "labels"), PAIRS, strict=True):
        (tmp_path / f"{part}.train").write_text("\n".join(PAIRS[column]))
    for name, out in (("rte.xml", "half.xml"), ("s1.train", "half")):
        both = [read_pairs(path)[list(PAIRS)] for path in clean(tmp_path / name, 0.6).save(tmp_path / out)]
        assert len(both[0]) == 27 and in_order(*both).equals(in_order(PAIRS))


def test_numbered_classes_keep_their_meaning(tmp_path):
    features = {"label": {"names": THREE_WAY[::-1], "_type": "ClassLabel"}}
    table = pa.Table.from_pandas(PAIRS.assign(label=2 - label_ids(PAIRS, THREE_WAY)))
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "hub.parquet")
    result = clean(tmp_path / "hub.parquet")
    for name in ("scored.parquet", "scored.csv"):
        assert read_pairs(result.save(tmp_path / name)[0])[list(PAIRS)].equals(PAIRS)


def test_a_folder_keeps_its_files_and_only_train_is_filtered(cli, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    dev = CORPUS["dev"].assign(label=CORPUS["dev"]["label"].mask(CORPUS["dev"].index == 0, "-"))
    pd.concat([TRAIN[:99], dev[1:2]]).to_parquet(mine / "train-00000-of-00002.parquet", index=False)
    TRAIN[100:200].to_parquet(mine / "train-00001-of-00002.parquet", index=False)
    dev.to_csv(mine / "validation.csv", index=False)
    CORPUS["test"].drop(columns="label").to_csv(mine / "test.csv", index=False)
    status, out, _ = cli("clean", mine, "--keep", "0.5", "--out", tmp_path / "half", "--json")
    assert status == 0 and json.loads(out)["reasons"]["also in another split"] == 1
    assert {path.name for path in (tmp_path / "half").iterdir()} == {path.name for path in mine.iterdir()}
    assert all(
        (tmp_path / "half" / name).read_bytes() == (mine / name).read_bytes() for name in ("validation.csv", "test.csv")
    )
    assert [len(load_splits(tmp_path / name)["train"]) for name in ("half", "half.dropped")] == [100, 100]


def test_a_column_of_splits_is_respected():
    table = pd.concat([CORPUS["test"].assign(split="test"), TRAIN[:600].assign(split="train")], ignore_index=True)
    table.loc[[0, 100], "label"] = "-"
    half, hard = clean(table, 0.5), clean(table, hard=True)
    assert half.kept["split"].value_counts().to_dict() == {"train": 300, "test": 90}
    assert (hard.kept["split"] == "train").sum() == 600
    assert hard.kept.query("split == 'test'")["cue_is_right"].mean() < 0.2 < hard.dropped["cue_is_right"].mean()


@pytest.mark.parametrize("imbalanced", [False, True])
def test_an_independent_expert_finds_no_shortcut_in_what_is_kept(imbalanced):
    pairs = TRAIN[(TRAIN["label"] == "neutral") | (TRAIN.index % 2 == 0)] if imbalanced else TRAIN

    def recall(pairs):
        features, expert = (
            TfidfVectorizer().fit_transform(pairs["hypothesis"]),
            LogisticRegression(class_weight="balanced"),
        )
        return cross_val_score(expert, features, pairs["label"], scoring="balanced_accuracy").mean()

    result = clean(pairs, 0.5)
    assert recall(pairs) > 0.55 and recall(result.kept) == pytest.approx(1 / 3, abs=0.05)
    assert (result.kept["label"].value_counts() - pairs["label"].value_counts() / 2).abs().max() <= 1
    assert "within the threshold" in result.verdict


def test_the_seed_decides_the_rows():
    first, again, other = (clean(TRAIN[:150], 0.5, seed=seed).kept for seed in (0, 0, 1))
    assert first.equals(again) and not first.equals(other)


def test_a_shortcut_that_cannot_be_removed_is_reported():
    pairs = demo_corpus(train_rows=300, cue_rate=1)["train"]
    assert "The shortcut is still there. Next, write new hypotheses" in clean(pairs, 0.5).verdict
    nothing = clean(pairs, hard=True)
    assert nothing.kept.empty and "None of the 300 pairs is left" in nothing.page()._repr_html_()
    assert json.loads(json.dumps(nothing.to_dict(), allow_nan=False))["dropped"] == 300


def test_faulty_rows_are_ranked_first_and_dropped_first():
    def other(rows):
        return rows.assign(label=np.where(rows["label"] == "neutral", "entailment", "neutral"))

    train = pd.concat([PAIRS, PAIRS[:2], other(PAIRS[1:3])], ignore_index=True)
    splits = {"train": train, "test": pd.concat([CORPUS["test"], PAIRS[9:10]])}
    rows = clean(splits).rows["train"]
    assert set(rows.nsmallest(5, "review_rank").index) == {1, 2, 46, 47, 48}
    assert (rows.index[rows["duplicate"]].tolist(), rows.index[rows["leak"]].tolist()) == ([45, 46], [9])
    conflicts = dict.fromkeys([2, 47, 48], "conflicting labels")
    expected = conflicts | {9: "also in another split", 45: "duplicate", 46: "duplicate"}
    assert clean(splits, 1).dropped["train"]["reason"].to_dict() == expected


def test_a_model_can_judge_the_labels_and_its_suggestion_is_in_the_users_spelling():
    truth = label_ids(PAIRS, THREE_WAY)
    table = PAIRS.assign(label=np.where(PAIRS.index == 7, (truth + 1) % 3, truth) + 1, weight="mine")
    rows = clean(table, model=lambda _: np.eye(3)[truth], label_map="1=entailment,2=neutral,3=contradiction").rows
    assert rows["suggested_label"].dropna().to_dict() == {7: truth[7] + 1} and rows["review_rank"][7] == 1
    assert set(rows["weight"]) == {"mine"} and rows["weight_"].mean() == pytest.approx(1, abs=1e-3)


def test_text_stays_text(cli, tmp_path):
    pd.concat([PAIRS, *[PAIRS[:1].assign(hypothesis="=SUM(<b>)")] * 2]).to_csv(tmp_path / "a.csv", index=False)
    status, _, err = cli("clean", tmp_path / "a.csv", "--out", tmp_path / "b.csv", "--report", tmp_path / "b.html")
    page = (tmp_path / "b.html").read_text()
    assert status == 0 and "would run as a formula (2 of" in err and "&lt;b&gt;" in page and "<b>" not in page
    assert cli("clean", tmp_path / "a.csv", "--out", tmp_path / "b.xlsx")[0] == 0
    assert pd.read_excel(tmp_path / "b.xlsx")["hypothesis"].iloc[-1] == "=SUM(<b>)"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mine/train.csv --out mine/train.csv", "the input is never changed"),
        ("mine/train.csv --out link.csv", "the input is never changed"),
        ("mine --out mine/clean", "the input is never changed"),
        ("mine/train.csv --out old.dropped.csv", "already exists"),
        ("mine/train.csv --keep 0.5 --out old.csv", "old.dropped.csv already exists"),
        ("mine/train.csv --out old.dropped.csv/new.csv", "not a folder"),
        ("mine --out new.csv", "name a folder"),
        ("mine/train.csv --out new.html --report new.html", "a name of its own"),
        ("mine --keep 50 --out new", "at most 1"),
        ("mine --keep nan --out new", "at most 1"),
        ("mine --keep 0.5 --hard --out new", "one at a time"),
    ],
)
def test_mistakes_get_one_message_and_change_nothing(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    PAIRS.to_csv("mine/train.csv", index=False)
    PAIRS.to_csv("old.dropped.csv")
    (tmp_path / "link.csv").symlink_to("mine/train.csv")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    status, out, err = cli("clean", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_table_in_memory_needs_a_format_to_be_saved_in(tmp_path):
    with pytest.raises(InputError, match="such as clean.jsonl"):
        clean(PAIRS, out=tmp_path / "clean")


def test_a_file_that_has_changed_is_not_copied_by_its_old_line_numbers(tmp_path):
    PAIRS.to_csv(tmp_path / "a.csv")
    result = clean(tmp_path / "a.csv")
    PAIRS[1:].to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="have changed"):
        result.save(tmp_path / "b.csv")


@pytest.mark.slow
def test_half_of_snli_has_no_shortcut(real_data):
    result = clean("snli", 0.5)
    assert result.before["hypothesis_only_accuracy"] > 0.6
    assert result.after["hypothesis_only_accuracy"] == pytest.approx(result.after["majority_accuracy"], abs=0.04)


@pytest.mark.parametrize("label", ["-", "neutral"])
@pytest.mark.parametrize("options", [{"keep": 0.5}, {"hard": True}])
def test_withheld_rows_in_a_column_of_splits_are_passed_on(label, options):
    table = pd.concat([PAIRS.assign(split="train"), CORPUS["test"][list(PAIRS)].assign(split="test", label=label)])
    result = clean(table, **options)
    assert result.kept.query("split == 'test'").equals(table[45:]) and set(result.dropped["split"]) == {"train"}


@pytest.mark.parametrize("placeholder", [None, "TBD", "NEI"])
def test_a_dictionary_comes_back_under_its_keys_with_its_withheld_split(placeholder, tmp_path):
    mine = MINE.rename(columns={"evidence": "passage"}).set_axis(range(100, 145))
    splits = {"train": mine[:24], "validation": mine[24:33], "test": mine[33:].assign(gold=placeholder)}
    result = clean(splits, 0.5, premise="passage", out=tmp_path / "half")
    assert list(result.kept) == list(splits) and "test" not in result.dropped
    assert all(result.kept[name].equals(splits[name]) for name in ("validation", "test"))
    written = [json.loads(line) for line in (tmp_path / "half" / "test.jsonl").read_text().splitlines()]
    assert written == splits["test"].to_dict("records")


def test_a_withheld_file_that_is_named_in_a_dictionary_is_copied(tmp_path):
    MINE.to_csv(train := tmp_path / "a.csv", index=False)
    MINE.drop(columns="gold").to_csv(test := tmp_path / "b.csv", index=False)
    clean({"train": train, "test": test}, out=tmp_path / "scored")
    assert (tmp_path / "scored" / "test.csv").read_bytes() == test.read_bytes()


def test_a_list_of_evidence_comes_back_as_a_list(tmp_path):
    table = MINE.assign(evidence=[[text, "Zoë's there."][: at % 3] for at, text in enumerate(MINE["evidence"])])
    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for source in ("a.parquet", "a.jsonl"):
        result = clean(tmp_path / source)
        (parquet,), (lines,), (text,) = (
            result.save(tmp_path / f"{source}.{end}") for end in ("parquet", "jsonl", "csv")
        )
        wanted = table["evidence"].tolist()
        assert pq.read_table(parquet)["evidence"].to_pylist() == wanted
        assert pd.read_json(lines, lines=True)["evidence"].tolist() == wanted
        assert pd.read_csv(text)["evidence"].map(json.loads).tolist() == wanted


def test_filtering_is_advised_only_where_it_can_help():
    unbiased = TRAIN[:240].assign(label=np.random.default_rng(0).permutation(TRAIN["label"][:240]))
    assert "no shortcut to take out" in clean(unbiased, 0.5).verdict
    hopeless = PAIRS.assign(hypothesis=PAIRS["label"] + PAIRS.index.map(" {}".format))
    assert "write new hypotheses" in clean(hopeless, 0.5).verdict


def test_only_the_chosen_list_of_a_document_is_filtered(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"sample": RECORDS[:9], "rounds": {"first": RECORDS}}))
    kept, _ = clean(tmp_path / "a.json", 0.5, sheet="rounds/first").save(tmp_path / "b.json")
    document = json.loads(kept.read_text())
    assert document["sample"] == RECORDS[:9] and len(document["rounds"]["first"]) == 22
