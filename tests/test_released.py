"""A program written against a release keeps working."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from released import parameters

NAMES = json.loads((Path(__file__).parent / "fixtures" / "names-0.3.0.json").read_text())
MODULES = sorted({path.partition(":")[0] for path in NAMES})


def breaks(old, new):
    "Why a call that fitted the parameters `old` might not fit `new`."
    if old is None:
        return []
    if new is None:
        return ["cannot be called"]
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    faults = [
        f"needs {name}"
        for name, kind, default in new
        if default is None and not kind.startswith("VAR") and name not in [each[0] for each in old]
    ]
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            faults += [f"lost *{name}"] * (kind not in [each[1] for each in new])
        elif name not in now:
            faults.append(f"lost {name}")
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            faults.append(f"moved {name}")
        elif default is not None and now[name][2] != default:
            faults.append(f"changed the default of {name}")
    return faults


@pytest.mark.parametrize(
    "later, fault",
    [
        (lambda a, b=1, c=2: 0, []),
        (lambda a: 0, ["lost b"]),
        (lambda a, *, b=1: 0, ["moved b"]),
        (lambda a, b=2: 0, ["changed the default of b"]),
        (lambda a, b=1, *, c: 0, ["needs c"]),
    ],
)
def test_each_kind_of_break_is_seen(later, fault):
    assert breaks(parameters(lambda a, b=1: 0), parameters(later)) == fault


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_keeps_its_path_and_parameters(module):
    own = {path: old for path, old in NAMES.items() if path.startswith(f"{module}:")}
    faults = {path: breaks(old, parameters(pkgutil.resolve_name(path))) for path, old in own.items()}
    assert not {path: found for path, found in faults.items() if found}


def test_old_paths_import_in_every_way_in_a_new_process():
    script = """
import debias_nli.study.summary
from debias_nli import figures
from debias_nli.study import papers, report
from debias_nli.pages import *
assert debias_nli.study.summary.headline and figures.themed and report.load_run and papers.claims.Findings and Page
"""
    subprocess.run([sys.executable, "-c", script], check=True)


TINY = {"vectors": "learned", "dim": 4, "head": "linear", "epochs": 1, "probe_rows": 50, "precision": "fp32"}


def figures(rows):
    return {(row["split"], row["metric"]): row["value"] for row in rows if not row["metric"].startswith("train_")}


@pytest.mark.slow
def test_the_released_trainer_gives_what_a_run_does(small_corpus, tmp_path):
    from debias_nli.study.config import make_config
    from debias_nli.study.experiment import Scorer, Trainer
    from debias_nli.study.run import run
    from debias_nli.study.run_folder import RunFolder
    from debias_nli.study.trade_off import choose_settings
    from debias_nli.study.training import make_loaders

    result, config = run(small_corpus, "subtract", max_cost=5, out=tmp_path / "run", **TINY), make_config(TINY, True)
    folder = RunFolder(tmp_path / "old")
    scorer = Scorer(Trainer(config, make_loaders(config, small_corpus), folder, result.record), "demo", {})
    frontier, chosen, names = choose_settings(scorer, result.record["plan"])
    released = "not metric.str.endswith('encoding_scale')"  # A later figure
    assert chosen == result.record["chosen"] and len(frontier) == len(result.frontier.query(released))
    ours = result.results.query(f"method == 'subtract' and {released}").to_dict("records")
    assert figures(scorer.once(names["subtract"], 0)["results"]) == pytest.approx(figures(ours))
    assert (folder.model("subtract", 0) / "config.json").exists()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_released_runners_give_what_a_study_does(small_corpus, tmp_path, workers):
    import torch
    from debias_nli.study.grid import Study, expand
    from debias_nli.study.jobs import StudyData
    from debias_nli.study.runners import run_here, run_on_workers
    from debias_nli.study.study import run_study
    from debias_nli.study.study_folder import StudyFolder

    study = Study(data=small_corpus, methods="poe", options=TINY)
    data, folder = StudyData(study), StudyFolder(tmp_path / "old", tmp_path / "store")
    job = data.job(expand(study)[0])
    arguments = [(job, data.materials(job))], folder.store / "scratch", torch.device("cpu"), True
    ((_, outcome),) = run_on_workers(*arguments, workers) if workers else run_here(*arguments)
    folder.add(job.key, outcome.files)
    ours = run_study(study, tmp_path / "new", store=tmp_path / "other").results.to_dict("records")
    assert folder.has(job.key, weights=True) and figures(folder.read(job.key)["results"]) == pytest.approx(
        figures(ours)
    )
