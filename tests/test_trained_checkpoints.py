"""A checkpoint that already does NLI keeps its head, and what is saved never misleads `pipeline`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from debias_nli.study.worker import perform
from scipy.stats import binomtest
from transformers import AutoModel, pipeline

from debias_nli import InputError, demo_corpus, load_predictor, nli_dataloaders, nli_learner, run, run_study
from debias_nli.experiments.training.config import make_config
from debias_nli.experiments.training.experts import fit_run_expert
from debias_nli.experiments.training.fitting import make_loaders
from debias_nli.experiments.trials.describing import StudyData, untouched_trials
from debias_nli.experiments.trials.grid import Study, expand
from debias_nli.methods.subtract import Subtract

pytestmark = pytest.mark.slow  # Nearly all of these train whole runs

QUICK = {"epochs": 1, "probe_rows": 0, "precision": "fp32"}
SHUFFLED = ["CONTRADICTION", "ENTAILMENT", "NEUTRAL"]


def two_way(corpus):
    merged = {"label": {"neutral": "not_entailment", "contradiction": "not_entailment"}}
    return {split: pairs.replace(merged) for split, pairs in corpus.items()}


def in_pipeline(folder, pairs):
    classify = pipeline("text-classification", str(folder), top_k=None, device="cpu")
    found = classify([{"text": row.premise, "text_pair": row.hypothesis} for row in pairs.itertuples()])
    return pd.DataFrame([{each["label"].lower(): each["score"] for each in row} for row in found])


def stored(folder):
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))


def test_a_run_keeps_the_head_and_lists_the_checkpoint(checkpoint, small_corpus, tmp_path):
    folder, pairs = checkpoint(), small_corpus["test"]
    accuracy = (in_pipeline(folder, pairs).idxmax(axis=1) == pairs["label"]).mean()
    result = run(small_corpus, "baseline,poe", model=folder, out=tmp_path, **QUICK | {"probe_rows": 50})
    assert accuracy > 0.7 and result.summary["test"]["untouched"] == pytest.approx(accuracy)
    assert result.summary["test"]["baseline"] == pytest.approx(accuracy, abs=0.04)
    assert result.record["plan"]["options"]["learning_rate"] == 1e-5 and not result.cautions()
    assert "The untouched checkpoint scores" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert result.model("untouched")(pairs) == pytest.approx(load_predictor(folder)(pairs))

    model, saved = result.model("poe"), tmp_path / "models/poe-0"
    assert [*stored(saved)["id2label"].values()] == SHUFFLED and stored(saved)["format_version"] == 1
    np.testing.assert_allclose(model(pairs), in_pipeline(saved, pairs)[[*model.labels]], atol=1e-4)


@pytest.mark.parametrize(("names", "rows"), [(["not_entailment", "entailment"], (1, 0)), (SHUFFLED, (2, 0, 1))])
def test_two_class_data_keeps_a_head_of_two_or_three_classes(checkpoint, small_corpus, tmp_path, names, rows):
    folder, pairs = checkpoint(names, rows), small_corpus["test"]
    options = {"model": folder, "learning_rate": 0, "eval": {"three": pairs}, "out": tmp_path}
    result = run(two_way(small_corpus), "baseline,confidence,subtract", **options, **QUICK)
    entailed = in_pipeline(folder, pairs)["entailment"]
    np.testing.assert_allclose(result.model("baseline")(pairs), np.c_[entailed, 1 - entailed], atol=1e-4)
    np.testing.assert_allclose(in_pipeline(tmp_path / "models/baseline-0", pairs)["entailment"], entailed, atol=1e-4)
    accuracy = ((entailed > 0.5) == (pairs["label"] == "entailment")).mean()
    assert result.summary.loc["untouched", ["test", "three"]].tolist() == pytest.approx([accuracy] * 2)


def test_a_learner_keeps_the_head_at_a_gentle_rate(checkpoint, small_corpus, capsys):
    folder, pairs = checkpoint(), small_corpus["test"]
    dls, theirs = nli_dataloaders(small_corpus, model=folder), in_pipeline(folder, pairs)
    kept, fresh = nli_learner(dls), nli_learner(dls, reuse="encoder")
    np.testing.assert_allclose(kept.to_predictor()(pairs), theirs[[*dls.labels]], atol=1e-4)
    assert (kept.lr, fresh.lr, nli_learner(dls, lr=0.1).lr) == (1e-5, 1e-4, 0.1)
    assert fresh.to_predictor()(pairs).max() < 0.6 < theirs.max(axis=1).median()
    nli_learner(nli_dataloaders(small_corpus, model=checkpoint(["a", "b", "c"])))
    assert "is replaced by a new one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "rows", "options", "message"),
    [
        (["LABEL_0", "LABEL_1", "LABEL_2"], (2, 0, 1), {}, "keep the layer by naming"),
        (["entailment", "not_entailment"], (0, 1), {}, "two classes, and the data has three"),
        (SHUFFLED, (2, 0, 1), {"bi_encoder": True}, "a bi-encoder has its own"),
    ],
)
def test_a_replaced_head_is_reported_once(checkpoint, small_corpus, tmp_path, capsys, names, rows, options, message):
    result = run(small_corpus, "baseline", model=checkpoint(names, rows), out=tmp_path, **options, **QUICK)
    assert capsys.readouterr().err.count(message) == 1 and message in result.record["warnings"][0]
    assert [*result.summary.index] == ["baseline"] and result.record["plan"]["options"]["learning_rate"] == 1e-4


def test_numbered_classes_can_be_named(checkpoint, small_corpus, tiny_electra, tmp_path):
    folder, pairs = checkpoint(["LABEL_0", "LABEL_1", "LABEL_2"]), small_corpus["test"]
    result = run(small_corpus, "baseline", model=folder, labels=SHUFFLED, out=tmp_path / "run", **QUICK)
    assert result.summary["test"].min() > 0.7
    assert (in_pipeline(tmp_path / "run/models/baseline-0", pairs).idxmax(axis=1) == pairs["label"]).mean() > 0.7

    result.model("untouched").save(tmp_path / "named")
    assert nli_learner(nli_dataloaders(small_corpus, model=tmp_path / "named")).validate()[1] > 0.7
    for model, labels in ((folder, "entailment,not_entailment"), (tiny_electra, SHUFFLED)):
        with pytest.raises(InputError, match="no trained classifier of"):
            run(small_corpus, model=model, labels=labels, out=tmp_path / "refused")


def test_class_names_without_weights_are_not_a_head(checkpoint, small_corpus):
    folder = checkpoint()
    AutoModel.from_pretrained(folder).save_pretrained(folder / "bare")
    shutil.copytree(folder / "bare", folder, dirs_exist_ok=True)
    assert "ENTAILMENT" in stored(folder)["id2label"].values()
    assert nli_learner(nli_dataloaders(small_corpus, model=folder)).lr == 1e-4


def test_harm_is_counted_pair_by_pair_and_reported(checkpoint, small_corpus, tmp_path, capsys):
    folder, pairs = checkpoint(), small_corpus["test"]
    wrong = {"label": {"entailment": "neutral", "neutral": "contradiction", "contradiction": "entailment"}}
    data = small_corpus | {"train": small_corpus["train"].replace(wrong)}
    result = run(data, "baseline", model=folder, learning_rate=1e-2, batch_size=10, out=tmp_path, **QUICK)
    before, after = (
        in_pipeline(each, pairs).idxmax(axis=1) == pairs["label"] for each in (folder, tmp_path / "models/baseline-0")
    )
    found = result.results.query("method == 'baseline' and split == 'test'").set_index("metric")["value"]
    assert found[["pairs_fixed", "pairs_broken"]].tolist() == [(after & ~before).sum(), (before & ~after).sum()]
    assert binomtest((after & ~before).sum(), (after != before).sum()).pvalue < 0.05
    for text in (capsys.readouterr().err, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "clearly worse than the untouched" in text
        assert f"test ({before.mean():.1%} to {after.mean():.1%})" in text


@pytest.mark.parametrize("classes", [2, 3])
def test_the_weak_expert_learns_by_itself_beside_a_trained_checkpoint(checkpoint, small_corpus, tmp_path, classes):
    corpus = two_way(small_corpus) if classes == 2 else small_corpus
    run(corpus, "poe", model=checkpoint(), expert="weak", expert_folds=1, out=tmp_path, **QUICK)
    expert, pairs = load_predictor(tmp_path / "models/poe-0").expert, corpus["test"]
    assert not hasattr(expert.model, "classifier") and len(expert.labels) == classes
    right = np.array(expert.labels)[expert(pairs).argmax(axis=1)] == pairs["label"]
    assert right.mean() > pairs["label"].value_counts(normalize=True).max() + 0.05


def test_the_hypothesis_model_does_not_inherit_the_head(checkpoint, small_corpus):
    folder = checkpoint()
    config = make_config(QUICK | {"model": folder, "expert": "hypothesis-model", "expert_folds": 1})
    fitted, answers = fit_run_expert(config, make_loaders(config, small_corpus, device="cpu"))
    assert answers.max() < 0.6 < np.median(load_predictor(folder)(small_corpus["train"]).max(axis=1))
    words = [each.model.classifier.get_input_embeddings().weight.cpu() for each in (fitted, load_predictor(folder))]
    assert torch.allclose(*words, atol=0.01)


def test_a_study_lists_the_checkpoint_once(checkpoint, small_corpus, tmp_path):
    folder, pairs = checkpoint(), small_corpus["test"]
    grid = {"methods": ["baseline", "subtract"], "grid": {"subtract.strength": [0.01, 9]}, "seeds": 2}
    study = {"data": small_corpus, "options": QUICK | {"model": str(folder)}} | grid
    result = run_study(study, tmp_path / "study", store=tmp_path / "store", keep_weights=True)
    (key,) = result.runs.query("method == 'untouched'").index
    theirs = in_pipeline(folder, pairs)[["entailment", "neutral", "contradiction"]]
    np.testing.assert_allclose(result.predictions(key)["demo/model"], theirs, atol=1e-4)
    np.testing.assert_allclose(result.model(key)(pairs), theirs, atol=1e-4)
    assert "6 runs, each" in repr(result) and repr(result).count("clearly worse") == 2
    assert "subtract, subtract.strength 9, seed 0, is clearly worse" in repr(result)


def test_studies_that_share_a_store_compare_the_same_pairs(checkpoint, small_corpus, tmp_path):
    sets = [(f"set-{seed}", demo_corpus(train_rows=10, test_rows=40, seed=seed)["test"]) for seed in (1, 2)]
    study = {"data": small_corpus, "options": QUICK | {"model": str(checkpoint()), "learning_rate": 0}}
    for seed, order in enumerate((sets, sets[::-1])):
        own = {"eval": dict(order), "seeds": [seed], "grid": {"reuse": ["all", "encoder"]}}
        result = run_study(study | own, tmp_path / str(seed), store=tmp_path / "store")
        assert result.results.query("metric == 'pairs_broken'")["value"].max() == 0
    assert result.runs["reuse"].tolist() == ["all", "encoder", "all"]


@pytest.mark.parametrize(
    ("options", "rate"), [({}, 1e-5), ({"learning_rate": 1e-4}, 1e-4), ({"recipe": "poe-paper"}, 5e-5)]
)
def test_a_chosen_rate_stands(checkpoint, small_corpus, options, rate):
    study = Study(data=small_corpus, options=options | {"model": str(checkpoint())})
    job = StudyData(study).trial(expand(study)[0])
    assert job.point.config.learning_rate == job.description["options"]["learning_rate"] == rate


@pytest.mark.parametrize("kind", ["subtract", "bi-encoder", "hypothesis-only"])
def test_transformers_refuses_a_model_that_it_would_get_wrong(checkpoint, small_corpus, tmp_path, kind):
    dls = nli_dataloaders(small_corpus, model=checkpoint(), bi_encoder=kind == "bi-encoder")
    model, pairs = nli_learner(dls, cbs=Subtract() if kind == "subtract" else None).to_predictor(), small_corpus["test"]
    model.tokenizer = replace(model.tokenizer, hypothesis_only=kind == "hypothesis-only")
    model.save(tmp_path)
    with pytest.raises(ValueError, match=r"no file named model\.safetensors"):
        in_pipeline(tmp_path, pairs)
    assert "load_predictor" in (tmp_path / "README.md").read_text(encoding="utf-8")
    assert stored(tmp_path)["format_version"] == 2
    np.testing.assert_allclose(load_predictor(tmp_path)(pairs), model(pairs), atol=1e-6)


def test_a_subtract_model_can_be_trained_on(checkpoint, small_corpus, tmp_path):
    folder, pairs = tmp_path / "subtract", small_corpus["test"]
    model = nli_learner(nli_dataloaders(small_corpus, model=checkpoint()), cbs=Subtract(3)).to_predictor()
    model.save(folder)
    accuracy = (np.array(model.labels)[model(pairs).argmax(axis=1)] == pairs["label"]).mean()
    result = run(small_corpus, "baseline", model=folder, out=tmp_path / "run", **QUICK)
    assert result.summary["test"]["untouched"] == pytest.approx(accuracy)
    assert result.summary["test"]["baseline"] > 0.7 > accuracy and "starts without it" in result.record["warnings"][0]
    assert in_pipeline(tmp_path / "run/models/baseline-0", pairs).shape == (60, 3)

    study = Study(data=small_corpus, options=QUICK | {"model": str(folder)})
    data = StudyData(study)
    (job,) = untouched_trials([data.trial(expand(study)[0])])
    materials = data.materials(job, with_model_files=True)
    shutil.rmtree(folder)  # A cluster's worker has only what it is sent
    assert perform(job, materials, tmp_path / "worker").error == ""
