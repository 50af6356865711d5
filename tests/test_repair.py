"""`repair` from end to end, on a tiny checkpoint that has learnt the demo corpus and its cue."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

from debias_nli import (
    InputError,
    Subtract,
    demo_corpus,
    load_predictor,
    load_repair,
    nli_dataloaders,
    nli_learner,
    predict,
    repair,
)
from debias_nli.experiments.repair import mending, stages
from debias_nli.experiments.repair.verdict import judge, outcomes

STORED = Path(__file__).parent / "fixtures" / "repair-format-1"
CORPUS = demo_corpus(train_rows=600, test_rows=150, seed=3)
QUICK = {"steps": 120, "eval_rows": 150, "learning_rate": 3e-3, "layers": 2, "precision": "fp32", "max_cost": 50}
FLAGS = [word for name, value in QUICK.items() for word in ("--" + name.replace("_", "-"), value)]
ODD_NAME = "=<b>mine | $x$"
HARD = CORPUS["dev"].assign(premise=CORPUS["dev"]["premise"] + " <script>x</script>")[:100]


@pytest.fixture(scope="module")
def original(checkpoint):
    return checkpoint()


@pytest.fixture(scope="module")
def repaired(parser, original, tmp_path_factory):
    return repair(original, CORPUS, eval={ODD_NAME: HARD}, out=tmp_path_factory.mktemp("repair"), **QUICK)


def in_pipeline(folder, pairs):
    classify = pipeline("text-classification", str(folder), device="cpu")
    found = pd.DataFrame(classify([{"text": row.premise, "text_pair": row.hypothesis} for row in pairs.itertuples()]))
    return found.assign(label=found["label"].str.lower())


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_the_model_is_a_drop_in_and_the_figures_are_its_own(repaired, original):
    configs = [json.loads((folder / "config.json").read_text()) for folder in (original, repaired.model)]
    assert configs[0].items() <= configs[1].items() and "debias_nli" not in configs[1]
    assert load_predictor(repaired.model).tokenizer.identity() == load_predictor(original).tokenizer.identity()
    before, after = (in_pipeline(folder, CORPUS["test"]) for folder in (original, repaired.model))
    ours = predict(repaired.model, CORPUS["test"])
    assert ours["prediction"].tolist() == after["label"].tolist()
    assert ours.filter(like="p_").max(axis=1).to_numpy() == pytest.approx(after["score"].to_numpy(), abs=1e-5)

    was_right, is_right = (answers["label"] == CORPUS["test"]["label"] for answers in (before, after))
    row = repaired.table.query("part == 'cost'").iloc[0]
    assert (row.untouched, row.repaired) == pytest.approx((was_right.mean(), is_right.mean()))
    assert (row.fixed, row.broken) == ((is_right & ~was_right).sum(), (was_right & ~is_right).sum())
    results = pd.read_csv(repaired.folder / "results.csv").set_index(["method", "dataset", "split", "metric"])["value"]
    assert results["repaired", "demo", "test", "accuracy"] == pytest.approx(is_right.mean())
    fixed, broken = repaired.table.query("part == 'rewrites'")[["fixed", "broken"]].sum()
    assert fixed > 1.5 * broken > 0

    old, new = weights(original), weights(repaired.model)
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    assert changed and not any("embeddings" in name for name in changed)


@pytest.mark.slow
def test_a_users_text_stays_text(repaired):
    page = (repaired.folder / "report.html").read_text(encoding="utf-8")
    assert "=&lt;b&gt;mine" in page and "<b>" not in page and "<script>" not in page
    assert page.index("The repair" if repaired.helped else repaired.verdict[:12]) < page.index("<table")
    assert r"=\<b\>mine \| \$x\$" in (repaired.model / "README.md").read_text(encoding="utf-8")
    assert f"'{ODD_NAME}" in pd.read_csv(repaired.folder / "results.csv")["dataset"].tolist()


@pytest.mark.slow
def test_an_interrupted_repair_ends_as_an_unbroken_one(repaired, original, tmp_path, monkeypatch):
    real, calls = mending.mending_loss, []

    def interrupted(*args, **kwargs):
        calls.append(1)
        if len(calls) == 70:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(mending, "mending_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        repair(original, CORPUS, eval={ODD_NAME: HARD}, out=tmp_path, **QUICK)
    monkeypatch.setattr(stages, "parse_material", None)
    resumed = repair(original, CORPUS, eval={ODD_NAME: HARD}, out=tmp_path, **QUICK)
    assert len(calls) == 70 + 70  # The first fifty steps were saved
    assert resumed.table.equals(repaired.table) and not (tmp_path / ".store/work").exists()
    torch.testing.assert_close(weights(resumed.model), weights(repaired.model), rtol=0, atol=0)


@pytest.mark.slow
def test_another_cost_trains_nothing_and_keeps_an_edited_card(repaired, original, tmp_path, monkeypatch):
    folder = shutil.copytree(repaired.folder, tmp_path / "copy")
    (folder / "model" / "README.md").write_text("My own card")
    monkeypatch.setattr(stages, "mend", None)
    again = repair(original, CORPUS, eval={ODD_NAME: HARD}, out=folder, **QUICK | {"max_cost": 49})
    assert again.record["plan"]["max_cost"] == 49 and again.table.equals(repaired.table)
    assert "My own card" in [card.read_text() for card in (folder / "model").glob("README*.md")]


@pytest.mark.slow
def test_a_finished_folder_is_respected(repaired, original, tmp_path, monkeypatch):
    folder, same = shutil.copytree(repaired.folder, tmp_path / "copy"), {"eval": {ODD_NAME: HARD}, **QUICK}
    assert repair(original, CORPUS, out=folder, **same).verdict == repaired.verdict
    with pytest.raises(InputError, match="seed: 0 there, 1 here"):
        repair(original, CORPUS, out=folder, seed=1, **same)
    with pytest.raises(InputError, match="would be written over"):
        repair(folder / "model", CORPUS, out=folder, overwrite=True, **same)
    with monkeypatch.context() as patch:
        patch.setattr(stages, "mend", None)  # Neither mending a file nor one more set trains again
        for name in ("model/model.safetensors", "results.csv"):
            (folder / name).write_bytes(b"cut")
            repair(original, CORPUS, out=folder, **same)
            assert (folder / name).read_bytes() == (repaired.folder / name).read_bytes()
        more = repair(original, CORPUS, out=folder, **same | {"eval": {ODD_NAME: HARD, "more": HARD[:50]}})
        assert more.table.query("dataset != 'more'").reset_index(drop=True).equals(repaired.table)
        assert "more" in more.table["dataset"].tolist()
    (folder / "model" / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="other settings .model"):
        repair(original, CORPUS, out=folder, labels=["entailment", "neutral", "contradiction"], **same)
    questions = {split: pairs.replace(r"\.$", "?", regex=True) for split, pairs in CORPUS.items()}
    with pytest.raises(InputError, match="Only 0 rewrites"):
        repair(original, questions, out=folder, overwrite=True, **QUICK)
    assert (folder / "model" / "model.safetensors").read_bytes() == b"cut" and (folder / "report.html").exists()
    (folder / "model" / "notes.txt").write_text("mine")
    again = repair(original, CORPUS, out=folder, overwrite=True, **same | {"steps": 2})
    assert (folder / "model" / "notes.txt").read_text() == "mine" and load_predictor(again.model).labels


@pytest.mark.slow
def test_unlabelled_pairs_and_a_two_class_checkpoint(parser, checkpoint, cli, tmp_path):
    model, file = checkpoint(["not_entailment", "entailment"], (2, 0)), tmp_path / "traffic.csv"
    pairs = demo_corpus(train_rows=750, test_rows=1)["train"][["premise", "hypothesis"]]
    pairs.to_csv(file, index=False)
    status, printed, progress = cli("repair", model, "--data", file, "--out", tmp_path / "out", "--json", *FLAGS)
    found = json.loads(printed)
    cost = found["table"][0]
    assert status == (0 if found["helped"] else 1) and "Making rewrites" in progress
    assert not cost["labelled"] and cost["untouched"] == 1 and "confident answers on traffic" in found["verdict"]
    assert set(in_pipeline(found["model_folder"], pairs[:100])["label"]) == {"entailment", "not_entailment"}


@pytest.mark.slow
def test_nothing_within_the_cost_saves_no_model(parser, original, cli, tmp_path):
    wrecking = ["--anchor", 0, "--learning-rate", 1, "--max-cost", 0, "--steps", 10]
    status, printed, _ = cli("repair", original, "--data", "demo", "--out", tmp_path, *FLAGS, *wrecking)
    assert status == 1 and printed.startswith("Repair of model\n\nNothing helped within a cost of 0 points")
    assert not (tmp_path / "model").exists() and "Nothing helped" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_one_of_our_own_models_keeps_its_form(parser, tmp_path):
    torch.manual_seed(0)
    words = pd.DataFrame({"premise": "not no does n't but who every Not No person is", "hypothesis": "x"}, range(2))
    corpus = CORPUS | {"train": pd.concat([CORPUS["train"], words.assign(label="neutral")], ignore_index=True)}
    learn = nli_learner(nli_dataloaders(corpus, vectors="learned", batch_size=32), dim=16, cbs=Subtract())
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 2e-2)
    before = learn.to_predictor()(CORPUS["test"])
    result = repair(learn, CORPUS, out=tmp_path, **QUICK | {"precision": "bf16"})
    saved = load_predictor(result.model)
    right = np.array(saved.labels)[saved(CORPUS["test"]).argmax(axis=1)] == CORPUS["test"]["label"]
    assert saved.subtract["strength"] == 0.4 and right.mean() == pytest.approx(result.table["repaired"][0])
    assert np.array_equal(learn.to_predictor()(CORPUS["test"]), before)


@pytest.mark.slow
def test_the_report_names_the_precision_that_both_were_scored_in(repaired, original, tmp_path):
    fast = repair(original, CORPUS, out=tmp_path, **QUICK | {"precision": "fast", "steps": 10})
    for result, used in (repaired, "fp32"), (fast, "int8"):
        assert f"Both models were scored in {used}." in (result.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (CORPUS["train"][:200], {}, r"too few pairs \(200\)"),
        (CORPUS["train"].assign(premise="Ein Mann spielt Geige.", hypothesis="Jemand musiziert."), {}, "for English"),
        (CORPUS["train"].assign(premise="一个人在唱歌。", hypothesis="有人在唱歌。"), {}, "for English"),
        ({"test": CORPUS["train"]}, {}, "give it to `eval`"),
        (CORPUS, {"eval": CORPUS["train"]}, "also among the pairs to be scored"),
        (CORPUS, {"max_cost": float("nan")}, "max_cost must be"),
        (CORPUS, {"step": 3}, "Did you mean 'steps'"),
        ([], {}, "at least one dataset"),
        (CORPUS["train"][["premise", "hypothesis"]][:0], {}, r"too few pairs \(0\)"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tiny_electra, tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        repair(tiny_electra, data, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_harm_is_said_first():
    rows = [("cost", "snli", 0.0), ("eval", "hans", 0.2), ("eval", "mine", -0.05)]
    table = pd.DataFrame(rows, columns=["part", "dataset", "change"]).assign(split="test", labelled=True, rows=900)
    table = table.assign(untouched=0.7, repaired=0.7 + table["change"])
    table = table.assign(change_low=table["change"] - 0.02, change_high=table["change"] + 0.02)
    helped, verdict = judge(table.assign(outcome=outcomes(table, 0.01)), strength=1, max_cost=0.01)
    assert not helped and verdict.startswith("The repair did harm: it took mine from 70.0% to 65.0%.")
    assert outcomes(table, 0.5).tolist() == ["no clear change", "better", "harmed"]
    assert judge(table.assign(outcome=outcomes(table, 0.01))[:2], strength=1, max_cost=0.01)[0]


def test_one_lucky_row_in_ten_is_not_help():
    table = pd.DataFrame({"part": "eval", "dataset": list("abcdefghij"), "change": [0.022] + [0.0] * 9})
    table = table.assign(change_low=table["change"] - 0.02, change_high=table["change"] + 0.02)
    table = table.assign(split="test", labelled=True, rows=900, untouched=0.7, repaired=0.7 + table["change"])
    table = table.assign(outcome=outcomes(table, 0.01))
    assert not judge(table, strength=1, max_cost=0.01)[0] and judge(table[:1], strength=1, max_cost=0.01)[0]


def test_a_model_that_is_never_sure_has_no_cost_without_labels(parser, tmp_path):
    learn = nli_learner(nli_dataloaders(CORPUS), dim=8)
    with pytest.raises(InputError, match="gives only 0 on the dev pairs"):
        repair(learn, CORPUS["train"].drop(columns="label"), out=tmp_path)


@pytest.mark.parametrize("family", ["deberta-v2", "roberta", "bart"])
def test_only_the_top_layers_and_the_head_are_trained(family):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    own = {
        "deberta-v2": {"relative_attention": True, "norm_rel_ebd": "layer_norm", "pooler_hidden_size": 16},
        "bart": {"decoder_layers": 2, "decoder_attention_heads": 2},
    }
    config = AutoConfig.for_model(family, **sizes, **own.get(family, {}))
    names = list(mending.weights_to_mend(AutoModelForSequenceClassification.from_config(config), layers=1))
    assert any(".1." in name for name in names)
    assert all(".1." in name or name.startswith(("classifi", "pooler")) for name in names)
    assert any(name.endswith(("query.weight", "query_proj.weight", "q_proj.weight")) for name in names)
    assert not any(name.endswith(("intermediate.dense.weight", "fc1.weight")) for name in names)


def test_a_stored_repair_opens_whole():
    result, pairs = load_repair(STORED), demo_corpus(train_rows=1500, test_rows=100)["test"]
    right = predict(result.model, pairs)["prediction"] == pairs["label"]
    assert result.table["repaired"][0] == pytest.approx(right.mean()) and "<table" in result._repr_html_()
    stored = pd.read_csv(STORED / "results.csv")
    assert result.results["value"].tolist() == pytest.approx(stored["value"].tolist())
