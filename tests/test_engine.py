"""What `run` and `run_study` share: nothing is trained twice, and nothing is lost."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch

from debias_nli import (
    MEASURES,
    InputError,
    Measure,
    Method,
    check,
    demo_corpus,
    fit_expert,
    load_predictor,
    load_run,
    load_study,
    run,
    run_study,
)
from debias_nli.experiments.engine.store import Store
from debias_nli.experiments.engine.workers import Workers
from debias_nli.experiments.training import epochs
from debias_nli.files import write_json

pytestmark = pytest.mark.slow  # Nearly all of these train whole runs

TINY = {"vectors": "learned", "dim": 8, "head": "linear", "epochs": 1, "probe_rows": 0, "precision": "fp32"}
BRIEF = "--out", "run", "--methods", "baseline", "--train-rows", "200", "--epochs", "1", "--probe-rows", "0"
CORPUS = demo_corpus(train_rows=200, test_rows=60)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", Mock())  # Drawing takes as long as all the rest


def tiny_run(methods="baseline", **options):
    return run(CORPUS, methods, **{"out": "run", **TINY, **options})


def tiny_study(methods, out="study", **options):
    return run_study({"data": CORPUS, "methods": methods, "options": TINY}, out, **options)


def figures(table):
    return table[~table["metric"].str.startswith("train_")].reset_index(drop=True)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_larger_run_trains_only_what_is_new_and_equals_one_done_at_once(trained):
    larger = {"methods": "baseline,poe", "seeds": 2, "eval": {"other": demo_corpus(10, 30, seed=1)["test"]}}
    tiny_run()
    grown = tiny_run(**larger)
    assert trained == ["baseline, seed 0", "poe, seed 0", "baseline, seed 1", "poe, seed 1"]
    pd.testing.assert_frame_equal(figures(grown.results), figures(tiny_run(**larger, out="at-once").results))
    for less, said in [({"seeds": 1}, "seeds"), ({"methods": "poe"}, "methods baseline"), ({"eval": ()}, "other")]:
        with pytest.raises(InputError, match=f"other settings .*{said}"):
            tiny_run(**larger | less)


def test_a_run_and_a_study_share_a_store(trained):
    first = tiny_run("baseline,poe", store="shared")
    second = tiny_study(["baseline", "subtract", "erase", "poe+subtract", "confidence"], store="shared")
    assert trained == ["baseline, seed 0", "poe, seed 0", "confidence, seed 0"]
    assert second.runs.set_index("method")["test"]["baseline"] == first.summary["test"]["baseline"]


def expert_grid(experts, methods=("baseline", "poe", "subtract"), out="study", **options):
    grid = {"data": CORPUS, "methods": methods, "options": TINY | {"epochs": 2}, "grid": {"expert": experts}}
    return run_study(grid, out, **options)


def of_expert(table, expert):
    return table[table["expert"] == expert].drop(columns="seconds", errors="ignore").reset_index(drop=True)


def test_a_grid_over_experts_trains_one_baseline_and_equals_separate_studies(trained, monkeypatch):
    monkeypatch.setenv("DEBIAS_NLI_SPARE_GB", "0")
    both = expert_grid(["hypothesis", "overlap"], store="shared")
    assert [title.partition(",")[0] for title in trained] == ["baseline", "poe", "poe"]
    alone = expert_grid(["overlap"], out="alone", store="other")
    pd.testing.assert_frame_equal(of_expert(both.history, "overlap"), of_expert(alone.history, "overlap"))
    pd.testing.assert_frame_equal(*(figures(of_expert(each.results, "overlap")) for each in (both, alone)))
    assert both.history.query("method == 'baseline' and epoch == 2")["dev_bias_agreement"].nunique() == 2


def test_a_neural_expert_answers_once_for_all_the_models_of_a_run(capsys):
    other = demo_corpus(10, 30, seed=1)["test"]
    neural = {"expert": "hypothesis-model", "expert_folds": 1, "epochs": 3, "batch_size": 16, "learning_rate": 0.03}
    tiny_run("baseline,poe", **neural)
    grown = tiny_run("baseline,poe", eval={"other": other}, **neural)
    assert capsys.readouterr().err.count("Scoring the expert") == 2  # Once more, for the new set

    expert, model = load_predictor("run/expert"), grown.model("poe")
    found = grown.results.query("method == 'poe' and metric == 'bias_agreement' and split == 'test'")
    agreement = [(expert(pairs).argmax(1) == model(pairs).argmax(1)).mean() for pairs in (CORPUS["test"], other)]
    assert found["value"].tolist() == pytest.approx(agreement)
    assert len(set(expert(other).argmax(1))) > 1  # A constant expert would hide answers in the wrong order


def test_a_verdict_gives_each_experts_own_accuracy():
    verdict, test = expert_grid(["hypothesis", "overlap"], ["baseline"]).verdict, CORPUS["test"]
    for view in ("hypothesis", "overlap"):
        expert = fit_expert(CORPUS["train"], view)
        right = [expert.labels[answer] for answer in expert(test).argmax(axis=1)] == test["label"]
        assert f"{right.mean():.1%} for {view}" in verdict


def test_a_teacher_is_shared_between_experts(trained, monkeypatch):
    monkeypatch.setenv("DEBIAS_NLI_SPARE_GB", "0")
    expert_grid(["hypothesis", "overlap"], ["confidence"], store="shared")
    assert [title.partition(",")[0] for title in trained] == ["baseline", "confidence", "confidence"]


class ReadsExpert:
    def prepare(self, resources, seed):
        self.sure = resources.expert_probabilities.max()


class Mixed(ReadsExpert, Method):
    pass


def test_a_method_that_gets_its_prepare_from_a_mixin_is_trained_for_each_expert(trained):
    expert_grid(["hypothesis", "overlap"], [Mixed], store="shared")
    assert len(trained) == 2


def test_a_twin_without_its_answers_does_not_hide_one_that_has_them(tmp_path):
    store = Store(tmp_path / "store")
    for name, file in {"models/a-1": "old.json", "models/a-2": "new.json", "models/b-1": "new.json"}.items():
        write_json(tmp_path / "made" / file, [])
        store.add(name, tmp_path / "made")
    assert list(store.twins("models/a-3", "new.json")) == ["models/a-2"]


def test_another_expert_takes_a_stored_baseline_unless_it_overwrites(trained):
    tiny_run(store="shared")
    other = tiny_run(expert="overlap", out="other", store="shared")
    assert len(trained) == 1
    saved, fitted = load_predictor(other.folder / "models/baseline-0"), fit_expert(CORPUS["train"], "overlap")
    assert saved.expert(CORPUS["test"]) == pytest.approx(fitted(CORPUS["test"]), abs=1e-5)
    assert saved.metadata["options"]["expert"] == "overlap"
    tiny_run(expert="overlap", out="other", store="shared", overwrite=True)
    assert len(trained) == 2


@pytest.mark.parametrize(
    ("first", "second", "trainings"),
    [("adversarial", "poe", 1), ("closed-form", "learned-mixin", 1), ("poe-reweight", "focal", 2)],
)
def test_two_orders_of_methods_are_one_model_if_they_act_at_different_turns(first, second, trainings, trained):
    both = tiny_run([f"{first}+{second}", f"{second}+{first}"])
    assert len(trained) == trainings
    alone = tiny_run(f"{second}+{first}", out="alone")
    weights = [(each.folder / f"models/{second}+{first}-0/model.safetensors").read_bytes() for each in (both, alone)]
    assert weights[0] == weights[1]


def test_a_teacher_is_trained_once_even_if_nobody_asked_for_it(trained):
    tiny_run("confidence")
    tiny_run("confidence,baseline")
    assert trained == ["baseline, seed 0", "confidence, seed 0"]


def test_suites_and_a_new_measure_are_added_to_a_finished_run(trained, monkeypatch):
    def sureness(model, corpus, seed):
        return [(None, "test", "sureness", model(corpus["test"]).max(axis=1).mean())]

    monkeypatch.setitem(MEASURES, "sureness", Measure(sureness))
    tiny_run()
    result = tiny_run(suites=True, measures="sureness")
    found, model = result.results.set_index(["split", "metric"])["value"], result.model("baseline")
    assert len(trained) == 1 and found["test", "sureness"] == pytest.approx(model(CORPUS["test"]).max(axis=1).mean())
    rates = check(model, suites="negation").table
    assert found["negation", "pass_rate"] == pytest.approx(rates["pass_rate"][~rates["control"]].item())
    assert all(word in result._repr_html_() for word in ("sureness", "negation"))

    monkeypatch.setitem(MEASURES, "sureness", Measure(lambda model, corpus, seed: [(None, "test", "sureness", 0.125)]))
    edited = tiny_run(suites=True, measures="sureness").results
    assert len(trained) == 1 and edited.query("metric == 'sureness'")["value"].item() == 0.125


def test_a_study_chooses_within_a_cost_as_a_run_does():
    alone, study = tiny_run("poe", max_cost=5), tiny_study("poe", max_cost=5, keep_weights=True)
    assert study.record["chosen"]["poe"] == alone.record["chosen"]["poe"] | {"method": "poe"}
    pd.testing.assert_frame_equal(figures(load_study("study").frontier).drop(columns="run"), figures(alone.frontier))
    kept = study.model(study.runs.query("method == 'poe'").index.item()).metadata["method_options"]
    assert kept["poe"]["strength"] == alone.record["chosen"]["poe"]["setting"]
    assert len(list(Path("study").glob("runs/*/model"))) == 2
    with pytest.raises(InputError, match="sets each strength as the paper does"):
        run_study("poe-table1", scale="smoke", max_cost=1)


@dataclass(eq=False, repr=False)
class Halved(Method):
    method_name, acts = "mine", "penalty"

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad / 2


@dataclass(eq=False, repr=False)
class Reversed(Method):
    method_name, acts = "mine", "penalty"

    def after_loss(self):
        self.learn.loss_grad = -self.loss_grad


@pytest.mark.parametrize("do", [tiny_run, tiny_study])
def test_a_changed_method_is_noticed(do, trained, capsys):
    before = do(["baseline", Halved]).history["dev_loss"]
    do(["baseline", Halved])
    assert len(trained) == 2 and "has changed" not in capsys.readouterr().err
    after = do(["baseline", Reversed]).history["dev_loss"]
    assert trained[2:] == ["mine, seed 0"] and "The code of mine has changed" in capsys.readouterr().err
    assert after[0] == before[0] and after[1] > before[1]


def test_overwrite_removes_only_what_the_run_wrote():
    tiny_run("baseline,poe", max_cost=1)
    names = "notes.txt", "models/notes.txt", "models/poe-0/notes.json", "models/mine-0/config.json", "work/scores.json"
    for file in (Path("run", name) for name in (*names, "expert/notes.txt")):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    tiny_run("focal", dim=4, overwrite=True)
    assert sum(text == b"mine" for text in contents("run").values()) == 6
    assert os.listdir("run/models/poe-0") == ["notes.json"]  # noqa: PTH208
    assert not Path("run/models/baseline-0").exists() and not Path("run/frontier.csv").exists()
    assert not list(Path("run/.store").glob("models/*"))
    with pytest.raises(InputError, match="mine-0 is not this run's"):
        tiny_run(["focal", Halved], dim=4)


def test_a_users_copy_of_a_model_and_link_to_one_are_theirs():
    tiny_run("baseline,poe")
    tiny_run(out="other")
    shutil.copytree("run/models/poe-0", "run/models/poe-best")
    Path("run/models/best").symlink_to("poe-0")
    Path("run/models/theirs").symlink_to(Path("other/models/baseline-0").absolute())
    before = contents("other"), contents("run/models/poe-best")
    assert tiny_run("baseline,poe,subtract").model("poe").labels and Path("run/models/best/config.json").exists()
    Path("run/models/poe-0").rename("moved")
    Path("run/models/poe-0").symlink_to(Path("moved").absolute())
    tiny_run(overwrite=True)
    assert (contents("other"), contents("run/models/poe-best")) == before and Path("moved/model.safetensors").exists()


def test_writing_over_one_runs_weights_leaves_another_alone():
    for name in ("one", "two"):
        tiny_run(out=name, store="shared")
    before = contents("two"), contents("shared")
    Path("one/models/baseline-0/model.safetensors").write_bytes(b"other weights")
    assert (contents("two"), contents("shared")) == before


@dataclass(eq=False, repr=False)
class Buggy(Method):
    def before_fit(self):
        raise ZeroDivisionError("a bug in the method")


def test_an_overwrite_that_failed_is_given_up(trained):
    tiny_run()
    for overwrite in (False, True):
        with pytest.raises(ZeroDivisionError):
            tiny_run(Buggy, overwrite=True)
        trained.clear()
        tiny_run(overwrite=overwrite)
        assert trained == ["baseline, seed 0"] * overwrite


LOSSES = []


@dataclass(eq=False, repr=False)
class Weighted(Method):
    acts = "penalty"

    def after_loss(self):
        LOSSES.append(self.loss_grad.item())
        self.learn.loss_grad = self.loss_grad * self.dls.train_ds.pairs["weight"].iloc[0]


def test_a_column_that_a_method_reads_is_noticed_and_its_own_log_is_not(trained):
    def dev_loss(weight):
        corpus = CORPUS | {"train": CORPUS["train"].assign(weight=weight)}
        return run(corpus, ["baseline", Weighted], out="run", **TINY).history["dev_loss"][1]

    assert dev_loss(1) == dev_loss(1) < dev_loss(-1) and LOSSES
    assert trained == ["baseline, seed 0", "weighted, seed 0", "weighted, seed 0"]


def test_kept_weights_are_those_of_an_overwritten_studys_figures():
    key = tiny_study("baseline", keep_weights=True).runs.index.item()
    again = tiny_study("baseline", overwrite=True)
    assert again.model(key).metadata["history"][0]["seconds"] == pytest.approx(again.history["seconds"].item())


def test_another_cost_or_another_folder_trains_nothing(trained):
    tiny_run("poe", max_cost=0)
    trained.clear()
    assert tiny_run("poe", max_cost=50).record["plan"]["max_cost"] == 50
    with pytest.raises(InputError, match="can use its models"):
        tiny_run(probe_rows=20)
    assert "probe_linear" in tiny_run(probe_rows=20, out="other", store="run/.store").summary and not trained


def test_a_teacher_is_kept_until_it_is_needed(trained, monkeypatch):
    monkeypatch.setenv("DEBIAS_NLI_SPARE_GB", "0")
    tiny_study(["baseline", "poe", "confidence"])
    assert trained == ["baseline, seed 0", "poe, seed 0", "confidence, seed 0"]


def test_a_run_that_lost_its_hidden_files_carries_on(trained):
    other = {"other": CORPUS["dev"]}
    first = tiny_run(eval=other)
    assert {"other", "demo train"} <= set(first.model("baseline").metadata["data"])
    shutil.rmtree("run/.store")
    for file in Path("run").rglob(".*"):
        file.unlink()
    tiny_run(iter([*first.record["plan"]["methods"], "subtract"]), eval=other)
    Path("run/models/subtract-0/.job.json").write_text('{"job')
    tiny_run({"baseline": {}, "subtract": {}}, eval=other, seeds=2)
    assert trained == ["baseline, seed 0", "baseline, seed 1"]


def test_an_interrupted_overwrite_leaves_the_old_run_whole(trained, monkeypatch):
    old, real = tiny_run(seeds=2), epochs.History.before_train
    before = {file: data for file, data in contents("run").items() if ".store" not in file.parts}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop = Mock(side_effect=KeyboardInterrupt)
        patch.setattr(epochs.History, "before_train", lambda self: (real if len(trained) < 4 else stop)(self))
        tiny_run(seeds=2, dim=4, overwrite=True)
    assert before.items() <= contents("run").items() and load_run("run").results.equals(old.results)
    assert tiny_run(seeds=2, dim=4, overwrite=True).model("baseline").model.encoder.dim == 4
    assert trained[4:] == ["baseline, seed 1"]


@pytest.mark.parametrize(
    ("name", "trainings"),
    [
        ("results.csv", 0),
        ("history.csv", 0),
        ("report.html", 0),
        ("expert/model.safetensors", 0),
        ("models/baseline-0/model.safetensors", 1),
        ("models/baseline-0/vocabulary.json", 1),
    ],
)
def test_a_truncated_file_is_named_and_mended(name, trainings, trained, capsys):
    first, file = tiny_run(), Path("run", name)
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    again = tiny_run()
    said = capsys.readouterr().err
    assert f"{file} is missing or damaged" in said and "already finished" not in said
    assert len(trained) == 1 + trainings and figures(again.results).equals(figures(first.results))
    assert file.read_bytes() == whole


def test_a_finished_run_needs_no_store_and_may_lose_its_models(trained, capsys):
    tiny_run()
    shutil.rmtree("run/.store")
    tiny_run("baseline,subtract")
    shutil.rmtree("run/models")
    tiny_run("baseline,subtract")
    assert len(trained) == 1 and "baseline-0 has been removed" in capsys.readouterr().err


def test_a_label_cannot_name_a_file_elsewhere():
    tiny_run()
    label, mine = Path("run/models/baseline-0/.job.json"), Path("mine.txt").absolute()
    mine.write_text("mine")
    found = json.loads(label.read_text())
    label.write_text(json.dumps(found | {"files": found["files"] | {"../../../mine.txt": 4, str(mine): 4}}))
    tiny_run("poe", overwrite=True)
    assert mine.exists() and not label.exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_failed_write_exits_with_2_and_names_the_file(cli):
    script = """
import resource, signal, sys
from debias_nli.cli import main
import debias_nli.commands.run
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
sys.exit(main())
"""
    words = "run", *BRIEF, "--dim", "512"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "File too large" in done.stderr and ".safetensors" in done.stderr.splitlines()[-1]
    assert not list(Path().rglob(".partial-*"))


def test_a_study_says_before_it_trains_that_its_seeds_are_too_few(capsys):
    tiny_study(["baseline", "poe"], seeds=2, dry_run=True)
    assert "seeds" in capsys.readouterr().err
    tiny_study(["baseline", "poe"], seeds=8, dry_run=True)
    assert "seeds" not in capsys.readouterr().err


def test_both_commands_print_json_with_a_verdict(cli):
    Path("grid.toml").write_text("[options]\nepochs = 1\ntrain_rows = 200\nprobe_rows = 0")
    for words in (
        ["run", *BRIEF, "--store", "runs/store"],
        ["study", "grid.toml"],
        ["study", "grid.toml", "--dry-run"],
    ):
        status, printed, _ = cli(*words, "--json")
        assert status == 0 and json.loads(printed)["verdict"].endswith((".", "`"))


def test_workers_give_a_run_the_same_figures_with_a_users_method():
    methods = ["baseline", "confidence", Halved]
    here, there = tiny_run(methods), tiny_run(methods, out="there", workers=2)
    pd.testing.assert_frame_equal(figures(here.results), figures(there.results))


@pytest.mark.parametrize(("allowed", "count", "threads"), [(1, 1, 1), (3, 2, 3), (8, 2, 4)])
def test_a_worker_takes_no_more_threads_than_its_parent_may(monkeypatch, allowed, count, threads):
    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    monkeypatch.setattr("torch.get_num_threads", lambda: allowed)
    assert Workers(torch.device("cpu"), count).shares == [("cpu", threads)] * count


def test_a_worker_that_has_grown_is_kept():
    def grow(megabytes, device):
        sys.modules[f"ballast{megabytes}"] = b"x" * (megabytes << 20)
        time.sleep(1.1)  # loky looks at its workers' memory once a second
        return os.getpid()

    workers = Workers(torch.device("cpu"), 1)
    try:
        assert len({workers.result(workers.submit(grow, megabytes)) for megabytes in (1, 400, 2)}) == 1
    finally:
        workers.close()
