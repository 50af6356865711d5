"""What an earlier release stored still opens. Never regenerate a fixture: add one for each new format."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from debias_nli import load_predictor, load_run, load_study, run, run_study
from debias_nli.experiments.engine.store import write_label
from debias_nli.experiments.trials.request import by_contents

FIXTURES = Path(__file__).parent / "fixtures"


SAVED = {"0.1.0": ["baseline", "adversarial", "poe+subtract"], "0.3.0": ["recommended", "erase"]}


@pytest.mark.parametrize(("version", "method"), [(version, method) for version in SAVED for method in SAVED[version]])
def test_a_saved_model_predicts_what_it_did(version, method):
    expected = pd.read_csv(FIXTURES / f"predictions-{version}.csv").query("method == @method")
    predictor = load_predictor(FIXTURES / f"run-{version}" / "models" / f"{method}-0")
    assert predictor(expected) == pytest.approx(expected[list(predictor.labels)].to_numpy(), abs=1e-6)


def test_a_finished_run_shows_its_report():
    assert "poe+subtract" in load_run(FIXTURES / "run-0.1.0")._repr_html_()
    assert "The trade-off" in load_run(FIXTURES / "run-0.3.0")._repr_html_()


def test_the_same_command_still_recognises_its_run(tmp_path):
    folder = shutil.copytree(FIXTURES / "run-0.1.0", tmp_path / "run")
    options = {"dim": 8, "epochs": 1, "train_rows": 300, "probe_rows": 50, "adversaries": 2}
    result = run(methods="baseline,adversarial,poe+subtract", out=folder, **options)
    assert result.record["environment"]["versions"]["debias_nli"] == "0.1.0"


def test_a_study_opens_and_its_runs_keep_their_keys(tmp_path):
    stored = load_study(FIXTURES / "study-0.2.0")
    (key,) = stored.runs.index
    assert "1 run," in stored._repr_html_()
    assert stored.predictions(key)["demo/right"].mean() == pytest.approx(stored.runs["test"][key])
    grid = {
        "methods": "adversarial+poe",
        "options": {"train_rows": 300, "epochs": 1, "probe_rows": 0},
        "grid": {"dim": 8},
    }
    plan = run_study(grid, FIXTURES / "study-0.2.0", store=tmp_path, dry_run=True)
    assert plan.runs["done"].tolist() == [True]


@pytest.mark.parametrize("fixture", ["transformers-0.3.0", "transformers-format-2"])
def test_a_saved_transformer_predicts_what_it_did(fixture):
    for model, expected in pd.read_csv(FIXTURES / fixture / "predictions.csv").groupby("model"):
        found = load_predictor(FIXTURES / fixture / model)(expected)
        assert found[:, 0] == pytest.approx(expected["entailment"].to_numpy(), abs=1e-5)


@pytest.fixture
def new_head(tmp_path, monkeypatch):
    """The options of a stored run and study, in which a trained NLI checkpoint was given a new output layer."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "transformers-0.3.0", tmp_path / "stored"))
    return {"model": "checkpoint", "epochs": 1, "probe_rows": 0, "precision": "fp32"}


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_that_began_with_a_new_head_stays_that_way(new_head, small_corpus, capsys, finished):
    if not finished:
        record = json.loads(Path("run/run.json").read_text(encoding="utf-8"))
        Path("run/run.json").write_text(json.dumps(record | {"finished": False}))
        shutil.rmtree("run/models/baseline-0")
    result = run(small_corpus, "baseline,subtract", out="run", device="cpu", **new_head)
    assert "stays that way" in capsys.readouterr().err and "untouched" not in result.summary.index
    expected = pd.read_csv("predictions.csv").query("model == 'run/models/baseline-0'")
    assert result.model("baseline")(expected)[:, 0] == pytest.approx(expected["entailment"].to_numpy(), abs=1e-4)
    if finished:
        assert (
            "untouched" in run(small_corpus, "baseline,subtract", out="run", overwrite=True, **new_head).summary.index
        )


def test_a_study_that_began_with_a_new_head_stays_that_way(new_head, small_corpus, capsys):
    (old,) = load_study("study").runs.index
    study = {"data": small_corpus, "options": new_head | {"learning_rate": 1e-4}}
    plan = run_study(study, "study", store="store", dry_run=True).runs
    assert plan[["run", "done"]].to_numpy().tolist() == [[old, True]] and "stays that way" in capsys.readouterr().err
    for other in ({"out": "study", "overwrite": True}, {"out": "new"}):
        plan = run_study(study, store="store", dry_run=True, **other).runs
        assert old not in plan["run"].tolist() and plan["done"].tolist() == [False, False]


def test_an_expert_with_the_text_cut_predicts_what_it_did():
    expected, expert = pd.read_csv(FIXTURES / "predictions-text-cut.csv"), load_predictor(FIXTURES / "expert-text-cut")
    assert expert(expected) == pytest.approx(expected[list(expert.labels)].to_numpy(), abs=1e-6)


BEGUN = {"vectors": "learned", "dim": 4, "head": "linear", "epochs": 2, "probe_rows": 0, "precision": "fp32"}


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """Work that release 0.3.0 was stopped in, each in the second epoch of a model."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "begun-0.3.0", tmp_path / "begun"))


@pytest.mark.slow
def test_weights_that_a_run_of_0_3_has_lost_are_made_again(tmp_path, trained, capsys):
    folder = shutil.copytree(FIXTURES / "run-0.1.0", tmp_path / "run")
    options = {"dim": 8, "epochs": 1, "train_rows": 300, "probe_rows": 50, "adversaries": 2, "out": folder}
    (folder / "models/baseline-0/model.safetensors").unlink()
    assert run(methods="baseline,adversarial,poe+subtract", **options).model("baseline").labels
    assert trained == ["baseline, seed 0"] and "model.safetensors is missing" in capsys.readouterr().err


def test_a_label_does_not_change_a_models_hash(tmp_path):
    folder = shutil.copytree(FIXTURES / "transformers-0.3.0/checkpoint", tmp_path / "model")
    before = by_contents(str(folder))
    write_label(folder, "models/any", folder.iterdir())
    assert by_contents(str(folder)) == before


@pytest.mark.slow
def test_a_search_begun_by_0_3_carries_on(begun, small_corpus, trained, capsys):
    Path("run/work/notes.txt").write_text("mine")
    result = run(small_corpus, "poe", max_cost=1, out="run", **BEGUN)
    assert trained == [f"poe, poe.strength {strength}, seed 0" for strength in (0.4, 0.6, 0.8, 1)]
    assert capsys.readouterr().err.count("resuming after epoch 1") == 1
    assert [file.name for file in Path("run/work").iterdir()] == ["notes.txt"]
    fresh = run(small_corpus, "poe", max_cost=1, out="fresh", **BEGUN)
    assert result.history["dev_loss"].tolist() == pytest.approx(fresh.history["dev_loss"].tolist(), abs=1e-4)


def test_a_study_begun_by_0_3_carries_on(begun, small_corpus, trained, capsys):
    study = {"data": small_corpus, "methods": ["baseline", "poe", "subtract"], "options": BEGUN}
    result = run_study(study, "study", store="store", keep_weights=True)
    assert trained == ["poe, seed 0"] and "resuming after epoch 1" in capsys.readouterr().err
    assert all(result.model(key).labels for key in result.runs.index) and not list(Path("store/work").glob("*/"))


@pytest.mark.slow
def test_work_under_the_old_splits_keeps_them_until_it_is_overwritten(begun, small_corpus, trained):
    pairs = small_corpus["train"]
    pairs = pd.concat([pairs, pairs.assign(premise=pairs["premise"].str.replace(".", "!"))], ignore_index=True)
    old = json.loads(Path("one-file/run.json").read_text())["plan"]["data"]
    for seeds in (1, 2):
        assert run(pairs, "baseline,poe", seeds=seeds, out="one-file", **BEGUN).record["plan"]["data"] == old
    run_study({"data": pairs, "options": BEGUN}, "one-file-study", store="store")
    assert trained == ["poe, seed 0", "baseline, seed 1", "poe, seed 1"]
    assert run(pairs, "baseline", out="one-file", overwrite=True, **BEGUN).record["plan"]["data"] != old


@pytest.mark.slow
def test_a_run_finished_by_0_1_is_mended_grown_and_overwritten(tmp_path, trained, capsys):
    folder = shutil.copytree(FIXTURES / "run-0.1.0", tmp_path / "run")
    options = {"dim": 8, "epochs": 1, "train_rows": 300, "probe_rows": 50, "adversaries": 2, "out": folder}
    before, lines = load_run(folder).summary["test"], (folder / "results.csv").read_bytes().splitlines(keepends=True)
    (folder / "results.csv").write_bytes(b"".join(lines[:-5]))
    mended = run(methods="baseline,adversarial,poe+subtract", **options).summary["test"]
    assert "results.csv is missing or damaged" in capsys.readouterr().err
    assert mended.tolist() == pytest.approx(before.tolist(), abs=0.002)
    run(methods="baseline,adversarial,poe+subtract,subtract", **options)
    assert not trained

    folder = shutil.copytree(FIXTURES / "run-0.1.0", tmp_path / "other")
    (folder / "models/baseline-0/notes.json").write_text("{}")
    run(methods="focal", **options | {"out": folder, "overwrite": True, "adversaries": None, "probe_rows": 0})
    left = {file.relative_to(folder / "models").as_posix() for file in folder.glob("models/[!f]*/**/*")}
    assert left == {"baseline-0/notes.json"}
