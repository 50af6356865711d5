"""The study runner, with real processes that are really killed."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest

from debias_nli import InputError, load_corpus, load_study, run, run_study, write_pairs
from debias_nli.experiments.engine import store as storing
from debias_nli.experiments.run.folder import RunFolder
from debias_nli.experiments.study.folder import StudyFolder
from debias_nli.experiments.training import epochs
from debias_nli.methods.method import Method
from debias_nli.methods.options import option
from debias_nli.methods.registry import METHODS

pytestmark = pytest.mark.slow  # Nearly all of these train whole runs

OPTIONS = {"train_rows": 400, "dim": 8, "epochs": 3, "probe_rows": 0, "precision": "fp32"}
GRID = """
methods = ["baseline", "poe"]
seeds = 2
[options]
""" + "\n".join(f"{name} = {json.dumps(value)}" for name, value in OPTIONS.items())
ONE_RUN = {"options": OPTIONS | {"epochs": 1}}


@pytest.fixture(autouse=True)
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.toml").write_text(GRID)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "grid.toml").write_text(GRID)
    return run_study(folder / "grid.toml", folder / "study", store=folder / "store", device="cpu")


def figures(result):
    table = result.results
    return table[~table["metric"].str.startswith("train_")].reset_index(drop=True)


def same(first, second):
    pd.testing.assert_frame_equal(figures(first), figures(second), check_exact=True)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def begin(*words, **options):
            process = stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options))
            stack.callback(process.kill)
            return process

        yield begin


def command(*words):
    return Path(sys.executable).with_name("debias-nli"), "study", "grid.toml", "--device", "cpu", *words


def read_until(process, text):
    assert any(text in line for line in process.stderr), f"The process ended before it printed {text!r}"


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def test_a_study_gives_the_figures_of_plain_runs(unbroken):
    plain = run(methods="poe", seeds=[1], out="plain", device="cpu", **OPTIONS)
    ours = figures(unbroken).query("method == 'poe' and seed == 1").drop(columns="run")
    pd.testing.assert_frame_equal(ours.reset_index(drop=True), figures(plain))
    assert not list(unbroken.folder.parent.rglob("work/*/")) and not list(unbroken.folder.rglob("model"))


def test_the_report_says_when_seeds_are_too_few(unbroken):
    assert "With 2 seeds, no result can be significant" in (unbroken.folder / "report.html").read_text()


def test_runs_can_be_compared_pair_by_pair(unbroken):
    first, second = unbroken.runs.query("seed == 0").index
    assert unbroken.predictions(first)["demo/right"].mean() == pytest.approx(unbroken.runs["test"][first])
    assert unbroken.paired_test(first, first) == 1 > unbroken.paired_test(first, second)
    with pytest.raises(InputError, match="keep_weights=True"):
        unbroken.model(first)


def test_the_command_compares_any_two_methods(unbroken, cli):
    store = shutil.copytree(unbroken.folder.parent / "store", "store")
    flags = "--out", "again", "--store", store, "--device", "cpu", "--compare", "baseline", "poe", "--json"
    status, printed, _ = cli("study", "grid.toml", *flags)
    assert status == 0 and json.loads(printed)["verdict"].startswith("Against poe, the baseline")


def test_studies_share_runs_and_do_not_need_the_store_afterwards(unbroken, cli):
    store = shutil.copytree(unbroken.folder.parent / "store", "store")
    status, _, messages = cli("study", "grid.toml", "--out", "more", "--store", store, "--seeds", 3, "--device", "cpu")
    assert status == 0 and "4 of 6 runs are already done" in messages and "5 of 6 runs done; about" in messages
    assert "seed 1" not in messages
    shutil.rmtree(store)
    same(run_study("grid.toml", "more", store=store), unbroken)
    assert not Path(store).exists()


def test_weights_are_kept_when_asked_even_for_a_finished_run():
    first = run_study(ONE_RUN, "study")
    second = run_study(ONE_RUN, "study", keep_weights=True)
    (key,) = second.runs.index
    assert second.model(key)(load_corpus("demo")["test"]) == pytest.approx(
        second.predictions(key)["demo/model"], abs=1e-5
    )
    same(first, second)
    assert not list(Path("runs/store").rglob("model"))


def test_damaged_predictions_are_named_and_then_mended():
    first = run_study(ONE_RUN, "study")
    (key,) = first.runs.index
    whole = first.predictions(key)["demo/model"]
    (first.folder / "runs" / key / "predictions.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"predictions\.safetensors is missing or damaged"):
        first.predictions(key)
    assert run_study(ONE_RUN, "study").predictions(key)["demo/model"] == pytest.approx(whole)


def test_overwrite_trains_again():
    seconds = [
        run_study(ONE_RUN, "study", overwrite=flag).history["seconds"].item() for flag in (False, False, True, True)
    ]
    assert seconds[0] == seconds[1] and len(set(seconds)) == 3


def test_an_interrupted_overwrite_loses_nothing_and_carries_on(monkeypatch, cli):
    grid = ONE_RUN | {"seeds": 2}
    before, show = run_study(grid, "study").history["seconds"], StudyFolder.show

    def show_once(*arguments, **options):
        monkeypatch.setattr(epochs.History, "before_train", Mock(side_effect=KeyboardInterrupt))
        show(*arguments, **options)

    with monkeypatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(StudyFolder, "show", show_once)
        run_study(grid, "study", overwrite=True)
    assert load_study("study").history["seconds"].equals(before) and len(list(Path("study/runs").iterdir())) == 2
    assert run_study(grid, "study", overwrite=True, dry_run=True).runs["done"].tolist() == [True, False]
    assert (run_study(grid, "study", overwrite=True).history["seconds"] != before).all()
    assert "holds another study" in cli("study", "poe-table1", "--scale", "smoke", "--out", "study")[2]


def test_a_dry_run_writes_nothing(cli):
    status, printed, _ = cli("study", "grid.toml", "--out", "study", "--dry-run")
    assert status == 0 and "poe, seed 1" in printed and "4 of 4 runs to do: roughly" in printed
    assert os.listdir() == ["grid.toml"]  # noqa: PTH208


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ("seed = 3", [], "Did you mean 'seeds'?"),
        ("[grid]\ndims = [8]", [], "Did you mean 'dim'?"),
        ("[grid]\ndim = []", [], "no value for dim"),
        ("[grid]\nmodel = ['lstm', './absent']", [], "no model folder"),
        ("[options]\ndim = [8, 16]", [], "dim must be a whole number"),
        ("[read_options]\nlabl = 'x'", [], "Did you mean 'label'?"),
        ("options = 3", [], "must be a table"),
        ("methods = 3", [], "list of names"),
        ("seeds = 'five'", [], "whole numbers"),
        ("data = 3", [], "data must be"),
        ("eval = [3]", [], "eval must be"),
        ("seeds = ", [], "Cannot read bad.toml"),
        ("", [], "is empty"),
        ("seeds = 1", ["--scale", "cpu"], "Only the papers' studies"),
        ("seeds = 1", ["--workers", "0"], "workers from 1"),
        ("[grid]\ndim = [8]", ["--set", "dim=4"], "grid decides dim"),
        ("seeds = 1", ["--out", "grid.toml"], "is a file"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(cli, text, flags, message):
    Path("bad.toml").write_text(text)
    status, _, messages = cli("study", "bad.toml", "--out", "study", *flags)
    assert status == 2 and message in messages
    assert not Path("study").exists()


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, messages = cli("study", "grid.toml", "--scheduler", "tcp://127.0.0.1:1")
    assert status == 2 and "dask extra" in messages


def test_paths_are_relative_to_the_file_and_text_stays_text(small_corpus):
    Path("project").mkdir()
    write_pairs(small_corpus["train"], "project/mine.csv")
    Path("project/grid.toml").write_text(
        "title = '<b>x</b>'\ndata = 'mine.csv'\n[options]\nvectors = 'learned'\ndim = 4\nprobe_rows = 0"
    )
    result = run_study("project/grid.toml")
    assert result.results["dataset"].unique() == ["mine"] and "<b>" not in (result.folder / "report.html").read_text()
    assert result.folder.parent == Path("runs").absolute()


def test_a_failed_run_is_recorded_and_the_rest_go_on(cli):
    Path("grid.toml").write_text(GRID + "\n[grid]\nlearning_rate = [1e38, 0.01]\nseeds = 1\nmethods = 'baseline'")
    status, printed, _ = cli("study", "grid.toml", "--out", "study")
    result = load_study("study")
    assert status == 1 and "1 run failed" in printed and result.runs["learning_rate"].tolist() == [0.01]
    assert "Lower the learning rate" in result.failures["error"].item()


@pytest.mark.parametrize("where", ["checkpoint", "result"])
def test_a_full_disk_stops_the_study_and_loses_nothing(unbroken, cli, monkeypatch, where):
    module, name, allowed = (epochs, "save_file", 4) if where == "checkpoint" else (storing.Store, "add", 3)
    real, calls = getattr(module, name), []

    def filling(*arguments):
        calls.append(real(*arguments))
        if len(calls) > allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(module, name, filling)
        status, _, messages = cli(*command("--out", "study")[1:])
    assert status == 2 and "1 of 4 runs done" in messages and not list(Path().rglob(".partial-*"))
    with pytest.raises(InputError, match="has not finished"):
        load_study("study")
    same(run_study("grid.toml", "study", device="cpu"), unbroken)


def test_a_second_process_on_the_folder_is_refused():
    with RunFolder("study").locked(), pytest.raises(InputError, match="is writing to"):
        run_study(ONE_RUN, "study")


@pytest.mark.parametrize("how, status", [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_an_interrupted_study_ends_as_an_unbroken_one(unbroken, start, cli, how, status):
    process = start(
        *command("--out", "study"), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    read_until(process, "poe, seed 0: epoch 2")
    process.send_signal(how)
    # Python drops a KeyboardInterrupt that lands in a finaliser or a library's bare `except`, so press once more.
    if any("seed 1: epoch 1" in line for line in process.stderr):
        process.send_signal(how)
    assert process.wait() == status
    messages = cli(*command("--out", "study")[1:])[2]
    assert "baseline, seed 0" not in messages and "runs done" in messages
    same(load_study("study"), unbroken)


def test_two_processes_share_a_store_and_a_third_is_kept_out(unbroken, start, cli):
    # The second starts later, or it might take every job and leave the first nothing to be caught at.
    processes = [start(*command("--out", "first"), stdout=subprocess.DEVNULL)]
    read_until(processes[0], "epoch 1")
    processes[0].send_signal(signal.SIGSTOP)
    processes.append(start(*command("--out", "second"), stdout=subprocess.DEVNULL))
    wait_for(Path("second/.lock").exists)
    assert cli(*command("--out", "first")[1:])[0] == 2
    processes[0].send_signal(signal.SIGCONT)
    for process, name in zip(processes, ("first", "second"), strict=True):
        assert process.wait() == 0
        same(load_study(name), unbroken)


def test_workers_die_with_their_study_and_give_the_same_results(unbroken, start):
    import psutil

    process = start(*command("--out", "study", "--workers", "2"), env=os.environ | {"LOKY_MAX_CPU_COUNT": "2"})
    read_until(process, "2 of 4 runs done")
    workers = psutil.Process(process.pid).children()
    assert len(workers) >= 2 and not [port for each in workers for port in each.net_connections()]
    process.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    same(run_study("grid.toml", "study", device="cpu"), unbroken)


def test_a_run_that_kills_its_worker_fails_alone(monkeypatch):
    @dataclass(eq=False, repr=False)
    class Fatal(Method):
        method_name = "fatal"
        dies: bool = option(False, "whether it kills its process")

        def before_train(self):
            if self.dies:
                os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setitem(METHODS, "fatal", Fatal)
    result = run_study(ONE_RUN | {"methods": "fatal", "grid": {"fatal.dies": [True, False]}}, "study", workers=1)
    assert "died" in result.failures["error"].item() and result.runs["fatal.dies"].tolist() == [False]


def test_a_dask_cluster_survives_losing_a_worker(unbroken, start, tiny_electra, small_corpus):
    dask = pytest.importorskip("distributed")
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    with dask.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        address, workers = cluster.scheduler_address, {}
        for name in ("doomed", "survivor"):  # Each has its own working folder and cache, and none of our files
            Path(name).mkdir()
            words = (
                sys.executable,
                "-m",
                "distributed.cli.dask_worker",
                address,
                "--no-nanny",
                "--nthreads",
                "1",
                *local,
            )
            workers[name] = start(*words, cwd=name, env=os.environ | {"DEBIAS_NLI_CACHE": "cache"})
        cluster.wait_for_workers(2)
        with ThreadPoolExecutor(1) as thread:
            study = thread.submit(run_study, "grid.toml", "study", scheduler=address, device="cpu")
            wait_for(lambda: study.done() or list(Path("doomed").glob("cache/worker/work/*/work/*.safetensors")))
            workers["doomed"].kill()
            same(study.result(), unbroken)
        assert list(Path("doomed").glob("cache/worker/work/*/work/*.safetensors")), "It was not killed mid-run"

        shutil.copytree(tiny_electra, "my-model")
        write_pairs(small_corpus["train"], "mine.csv")
        shipped = {"data": "mine.csv", "options": {"model": "my-model", "epochs": 1, "probe_rows": 0}}
        result = run_study(shipped, "shipped", scheduler=address, keep_weights=True)
        assert result.model(result.runs.index[0])(small_corpus["test"]).shape == (60, 3)
