import io
import json
import os
import subprocess
import sys
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from debias_nli import demo_corpus, load_predictor, load_run, run, write_pairs
from debias_nli.experiments.run.folder import RunFolder

QUICK = ["--vectors", "learned", "--dim", 8, "--head", "linear", "--epochs", 1, "--probe-rows", 0]
COMMAND = [sys.executable, "-c", "import sys; from debias_nli.cli import main; sys.exit(main())"]


def write_splits(folder, corpus):
    for split, pairs in corpus.items():
        write_pairs(pairs[["premise", "hypothesis", "label"]], folder / f"{split}.jsonl")
    return folder


@pytest.fixture
def data(tmp_path, small_corpus):
    return write_splits(tmp_path / "mine", small_corpus)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    return run(out=tmp_path_factory.mktemp("demo"), eval={"other": demo_corpus(seed=1)["test"][:100]})


def figures(folder):
    results = pd.read_csv(folder / "results.csv")
    return results[~results["metric"].isin(["train_seconds", "train_pairs_per_second"])]


@pytest.mark.slow
def test_the_baseline_follows_the_cue_and_a_method_does_not(demo_run):
    summary = demo_run.summary
    assert list(summary.index) == ["baseline", "adversarial", "poe-reweight", "poe", "closed-form", "recommended"]
    assert summary["bias_agreement"]["baseline"] > 0.95 and summary["hard split"]["baseline"] < 0.3
    assert summary["hard split"].max() > summary["hard split"]["baseline"] + 0.4
    # Not the linear probe, whose fall depends on the seed and so on the CPU's rounding
    assert summary["probe_max20"]["closed-form"] < summary["probe_max20"]["baseline"] - 0.2


def test_a_folder_of_the_demo_corpus_keeps_the_recipe_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr("debias_nli.experiments.run.run.Running", running := MagicMock())
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "plan": {"options": {"recipe": "fast"}}}))
    for options in ({"out": tmp_path}, {"out": tmp_path, "overwrite": True}, {"precision": "bf16"}, {"epochs": 1}):
        run(**options)
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "plan": {"options": {"recipe": "demo"}}}))
    run(methods="focal", out=tmp_path)
    recipes = [call.args[1][0].config.recipe for call in running.call_args_list]
    assert recipes == ["fast", "demo", "demo", "fast", "demo"]


@pytest.mark.slow
def test_the_folder_keeps_the_contract(demo_run):
    results = pd.read_csv(demo_run.folder / "results.csv")
    assert list(results.columns) == ["method", "seed", "dataset", "split", "metric", "value"]
    assert not results.duplicated(list(results.columns[:5])).any()
    on_test = set(results.query("split == 'test' and dataset == 'demo' and method == 'poe'")["metric"])
    assert {"accuracy", "macro_f1", "bias_agreement", "probe_max20", "probe_linear", "probe_mlp"} <= on_test
    assert "train_pairs_per_second" in set(results["metric"]) and "other" in set(results["dataset"])
    stored = {path.suffix for path in demo_run.folder.rglob("*.*") if path.is_file() and path.name != ".lock"}
    assert stored == {".csv", ".html", ".json", ".safetensors"}
    assert demo_run.record["plan"]["data"]["demo train"]["rows"] == 4000
    report = (demo_run.folder / "report.html").read_text(encoding="utf-8")
    assert (
        demo_run.sentences()[0] in report
        and report.count("data:image/png") >= 2
        and "http" not in report.split("base64")[0]
    )


@pytest.mark.slow
def test_results_are_what_the_saved_model_gives(demo_run):
    model, pairs = demo_run.model("poe"), demo_corpus()["test"]
    answers, expert = (np.array(model.labels)[found(pairs).argmax(axis=1)] for found in (model, model.expert))
    right, found = answers == pairs["label"], demo_run.results.query("method == 'poe' and dataset == 'demo'")
    found = found.set_index(["split", "metric"])["value"]
    assert found["test", "accuracy"] == pytest.approx(right.mean())
    assert found["hard", "accuracy"] == pytest.approx(right[~pairs["cue_is_right"]].mean())
    assert found["test", "bias_agreement"] == pytest.approx((answers == expert).mean())
    assert found["test", "macro_f1"] == pytest.approx(f1_score(pairs["label"], answers, average="macro"))


@pytest.mark.slow
def test_predict_in_a_fresh_process_keeps_every_row_and_column(demo_run, tmp_path):
    mine = pd.DataFrame(
        {
            "id": ["007", "8", "9"],
            "sentence1": ["A nurse is singing.", "", "word " * 300_000],
            "sentence2": ["=1+1", "Ça va?", "Yes."],
        }
    )
    mine.to_csv(tmp_path / "mine.csv", index=False)
    command = [*COMMAND, "predict", demo_run.folder / "models/poe-0", "mine.csv"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, check=True
    )
    table = pd.read_csv(io.BytesIO(done.stdout), dtype={"id": str})
    assert list(table.columns) == [*mine.columns, "prediction", "p_entailment", "p_neutral", "p_contradiction"]
    assert table["id"].tolist() == ["007", "8", "9"] and table["sentence2"].tolist() == ["'=1+1", "Ça va?", "Yes."]
    expected = demo_run.model("poe")(mine.set_axis(["id", "premise", "hypothesis"], axis=1))
    np.testing.assert_allclose(table.iloc[:, -3:], expected, atol=1e-6)
    assert b"1 of the pairs have an empty sentence" in done.stderr and b"1 of the pairs were too long" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "absent.csv"], "absent.csv"),
        (["--eval", "absent.csv"], "absent.csv"),
        (["--methods", "baseline,peo"], "Unknown method 'peo'"),
        (["--adversarial.strength", 1.5], "adversarial.strength must be from 0 to 1"),
        (["--poe-reweight.power", -1], "poe-reweight.power must be at least 0"),
        (["--poe.strength", "nan"], "poe.strength must be"),
        (["--seeds", 0], "seeds must be"),
        (["--epochs", "two"], "invalid int value"),
        (["--expert", "oracle"], "Unknown expert 'oracle'"),
        (["--vectors", "absent.txt"], "no file of word vectors"),
        (["--model", "./absent"], "no model folder"),
        (["--model", "./absent", "--methods", "adversarial"], "--bi-encoder"),
        (["--device", "cuda:99"], "no device"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, tmp_path, words, message):
    status, printed, complaint = cli("run", "--out", tmp_path / "run", *words)
    assert (status, printed) == (2, "") and message in complaint and len(complaint.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_an_unknown_label_or_an_empty_split_is_named(cli, data, tmp_path):
    with (data / "dev.jsonl").open("a") as file:
        file.write('{"premise": "A.", "hypothesis": "B.", "label": "perhaps"}\n')
    status, _, complaint = cli("run", "--data", data, "--out", tmp_path / "run")
    assert status == 2 and "perhaps" in complaint and "61" in complaint
    (data / "dev.jsonl").write_text("")
    status, _, complaint = cli("run", "--data", data, "--out", tmp_path / "run")
    assert status == 2 and "dev" in complaint and not (tmp_path / "run").exists()


def test_a_finished_run_is_not_overwritten_unasked(cli, data, tmp_path):
    out = tmp_path / "run"
    words = ["run", "--data", data, "--out", out, *QUICK]
    assert cli(*words, "--methods", "baseline")[0] == 0
    (out / "notes.txt").write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert "already finished" in cli(*words, "--methods", "baseline")[2]
    assert cli(*words, "--methods", "poe")[0] == 2
    assert cli(*words, "--methods", "peo", "--overwrite")[0] == 2
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    with RunFolder(out).locked():
        assert "Another run" in cli(*words, "--methods", "poe", "--overwrite")[2]
    assert cli(*words, "--methods", "poe", "--overwrite")[0] == 0
    assert [path.name for path in (out / "models").iterdir()] == ["poe-0"] and (out / "notes.txt").exists()


def test_a_folder_of_somebody_elses_models_is_left_alone(cli, tmp_path):
    (tmp_path / "models").mkdir()
    status, _, complaint = cli("run", "--out", tmp_path, "--overwrite")
    assert status == 2 and "is not a run" in complaint and (tmp_path / "models").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_results(cli, data, tmp_path):
    words = ["run", "--data", data, *QUICK, "--epochs", 12, "--batch-size", 8, "--methods", "adversarial+poe", "--out"]
    with subprocess.Popen(
        [*COMMAND, *map(str, words), tmp_path / "killed"], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "epoch 2 of" in line)
        process.kill()
    status, _, progress = cli(*words, tmp_path / "killed")
    assert status == 0 and "resuming after epoch" in progress and "epoch 1 of" not in progress
    cli(*words, tmp_path / "unbroken")
    pd.testing.assert_frame_equal(figures(tmp_path / "killed"), figures(tmp_path / "unbroken"))
    weights = [
        (tmp_path / name / "models/adversarial+poe-0/model.safetensors").read_bytes() for name in ("killed", "unbroken")
    ]
    assert weights[0] == weights[1]


def test_a_model_depends_on_its_seed_and_not_on_the_rest_of_the_run(cli, data, tmp_path):
    cli("run", "--data", data, *QUICK, "--methods", "poe,baseline", "--seeds", 2, "--out", tmp_path / "many")
    cli("run", "--data", data, *QUICK, "--methods", "baseline", "--out", tmp_path / "one")
    alone, first, second = (
        (tmp_path / name / "models" / model / "model.safetensors").read_bytes()
        for name, model in [("one", "baseline-0"), ("many", "baseline-0"), ("many", "baseline-1")]
    )
    assert alone == first != second


def test_a_diverging_run_ends_with_a_message_and_can_be_retried(cli, data, tmp_path):
    words = ["run", "--data", data, *QUICK, "--batch-size", 8, "--methods", "baseline", "--out", tmp_path / "run"]
    status, _, complaint = cli(*words, "--learning-rate", 1e38)
    assert status == 2 and complaint.splitlines()[-1].startswith("debias-nli: The loss became")
    assert "after epoch 1" in cli(*words, "--learning-rate", 1e38, "--batch-size", 200)[2]
    assert cli(*words)[0] == 0


def test_odd_sentences_and_a_collapsed_model_are_reported(cli, small_corpus, tmp_path):
    train = small_corpus["train"].assign(label=["neutral"] * 195 + ["entailment"] * 5)
    train.loc[0, "hypothesis"], train.loc[1, "premise"] = "", "very " * 100_000
    data = write_splits(
        tmp_path / "<b>odd" if os.name == "posix" else tmp_path / "odd", small_corpus | {"train": train}
    )
    assert (
        cli(
            "run",
            "--data",
            data,
            *QUICK,
            "--epochs",
            3,
            "--batch-size",
            8,
            "--methods",
            "baseline",
            "--out",
            tmp_path / "run",
        )[0]
        == 0
    )
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert (
        "1 of the train pairs have an empty sentence" in report
        and "1 of the train pairs were cut to 128 tokens" in report
    )
    assert "predicts one class" in report and "<b>" not in report


def test_copied_pairs_and_a_missing_class_are_reported(cli, small_corpus, tmp_path):
    train = small_corpus["train"].query("label != 'neutral'")
    copies = train[:7].assign(premise=train["premise"].str.upper())
    data = write_splits(tmp_path / "mine", small_corpus | {"train": train, "test": copies})
    progress = cli("run", "--data", data, *QUICK, "--methods", "baseline", "--out", tmp_path / "run")[2]
    for text in (progress, (tmp_path / "run/report.html").read_text(encoding="utf-8")):
        assert "7 of the 7 test pairs are copies" in text and "dev pairs are copies" not in text
        assert "No training pair is labelled neutral" in text and "labelled entailment" not in text


@pytest.mark.slow
def test_a_single_two_class_file_trains_every_method(cli, small_corpus, tmp_path):
    pairs = small_corpus["train"].replace({"label": {"neutral": "not_entailment", "contradiction": "not_entailment"}})
    write_pairs(pairs, tmp_path / "two.csv")
    write_pairs(small_corpus["test"], tmp_path / "three.csv")
    methods = "baseline,adversarial,poe-reweight,poe,focal,learned-mixin,confidence,subtract"
    words = ["--data", tmp_path / "two.csv", "--eval", tmp_path / "three.csv", "--methods", methods, *QUICK[:-2]]
    assert cli("run", *words, "--out", tmp_path / "run")[0] == 0
    result = load_run(tmp_path / "run")
    assert result.model("subtract").labels == ("entailment", "not_entailment")
    assert result.summary.shape[0] == 8 and result.summary[["test", "three", "probe_mlp"]].notna().all(axis=None)


def test_the_first_papers_recipe_covers_the_words_of_every_set(small_corpus, tmp_path):
    rng, filler = np.random.default_rng(0), [f"filler{number}" for number in range(50_000)]
    words = [*filler, "A", "The", "nurse", "today", "now", "here", "zebra", "okapi"]
    (tmp_path / "glove.txt").write_text("".join(f"{word} {rng.normal():.2f} {rng.normal():.2f}\n" for word in words))
    other = small_corpus["test"].assign(premise="A zebra.")
    options = {
        "recipe": "stacey",
        "vectors": tmp_path / "glove.txt",
        "dim": 8,
        "adversaries": 2,
        "probe_rows": 0,
        "epochs": 2,
    }
    result = run(small_corpus, "adversarial", eval={"zoo": other}, out=tmp_path / "run", **options)
    (tmp_path / "glove.txt").unlink()
    model = load_predictor(tmp_path / "run/models/adversarial-0")
    assert "zebra" in model.tokenizer.words and "okapi" not in model.tokenizer.words and not model.tokenizer.lowercase
    assert model.metadata["method_options"]["adversarial"] == {
        "adversaries": 2,
        "strength": 0.5,
        "weighting": "code",
        "head": "stacked",
        "spectators": 18,
    }
    assert result.history["spectator_accuracy"].between(0, 1).all()


def test_files_named_like_our_own_things_are_still_the_users(cli, small_corpus, tiny_electra, tmp_path):
    write_pairs(small_corpus["train"], tmp_path / "demo.csv")
    write_pairs(small_corpus["test"].assign(label="neutral"), tmp_path / "test.csv")
    options = {"vectors": tiny_electra, "epochs": 1, "probe_rows": 0, "out": tmp_path / "run"}
    result = run(tmp_path / "demo.csv", "baseline", eval=tmp_path / "test.csv", **options)
    accuracy = result.results.query("split == 'test' and metric == 'accuracy'").set_index("dataset")["value"]
    assert result.summary.loc["baseline", ["test", "test (eval)"]].tolist() == accuracy[["demo", "test"]].tolist()
    assert result.model("baseline").model.encoder.dim == 256


def test_two_class_test_pairs_merge_the_training_classes(cli, small_corpus, tmp_path):
    test = small_corpus["test"].replace({"label": {"neutral": "not_entailment", "contradiction": "not_entailment"}})
    data = write_splits(tmp_path / "mine", small_corpus | {"test": test})
    status, _, progress = cli(
        "run", "--data", data, *QUICK, "--methods", "poe", "--focal.power", 1, "--out", tmp_path / "run"
    )
    assert status == 0 and "merged in training" in progress and "focal.power has no effect" in progress


@pytest.mark.slow
def test_a_model_from_a_later_release_is_refused(cli, demo_run, data, tmp_path):
    config = json.loads((demo_run.folder / "models/poe-0/config.json").read_text(encoding="utf-8"))
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert "Upgrade debias_nli" in cli("predict", tmp_path, data / "test.jsonl")[2]
    assert "is a run, not a model" in cli("predict", demo_run.folder, data / "test.jsonl")[2]


@pytest.mark.slow
def test_a_short_run_on_real_snli(real_data, hub, tmp_path):
    result = run("snli", "poe", train_rows=10_000, epochs=1, dim=64, probe_rows=2000, out=tmp_path)
    rows = result.results.query("metric == 'rows'").set_index(["dataset", "split"])["value"]
    assert (rows["snli", "train"], rows["snli", "test"], rows["snli_hard", "test"]) == (10_000, 9824, 3261)
    assert result.summary["test"]["poe"] > 0.5 and result.summary["probe_linear"]["poe"] > 0.42
