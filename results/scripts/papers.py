"""The papers' studies at the full-size scale, into results/studies/.

    python results/scripts/papers.py [--workers N] [--dim DIM] [STUDY ...]

The studies share their runs, and carry on if interrupted. Until a study of the first paper is whole, the figures of its
finished runs wait in results/pending/, so that it can also carry on from another clone. With --dim, only the runs of
that size are made, and the study goes into results/studies/STUDY-DIM.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from debias_nli import run_study
from debias_nli.data.splits import load_data, load_split
from debias_nli.experiments.engine.store import write_label
from debias_nli.experiments.trials.grid import Study
from debias_nli.papers.catalogue import EXPERIMENTS
from debias_nli.settings import setting

RESULTS = Path(__file__).parents[1]
STUDIES = ["stacey-transfer", "stacey-relearning", "stacey-recipe", "poe-all", "poe-variants"]


def restore(pending: Path, store: Path) -> None:
    for file in pending.glob("*.json"):
        if not (entry := store / "runs" / file.stem).exists():
            entry.mkdir(parents=True)
            write_label(entry, f"runs/{file.stem}", [Path(shutil.copy(file, entry / "run.json"))])


def set_aside(study: Path, pending: Path) -> None:
    pending.mkdir(parents=True, exist_ok=True)
    for file in study.glob("runs/*/run.json"):
        shutil.copy(file, pending / f"{file.parent.name}.json")


def of_one_size(name: str, dim: int) -> Study:
    study = EXPERIMENTS[name].study("full-size")
    blocks = [block | {"dim": dim} for block in study.grid if dim in np.atleast_1d(block.get("dim", []))]
    return replace(study, grid=blocks, title=f"{study.title}, at {dim}")


def snli_with_extra() -> dict[str, pd.DataFrame]:
    "SNLI, with the further training pairs of a folder `snli_extra` beside it, if its train split is only a sample."
    snli, extra = load_data("snli"), Path(setting("data"), "snli_extra")
    if extra.is_dir():
        train = pd.concat([snli["train"], load_split(extra, "train")], ignore_index=True)
        train.attrs["corpus"] = "snli"
        snli["train"] = train
    return snli


def publish(name: str, dim: int | None, workers: int | None) -> bool:
    runs, pending, title = Path(setting("runs")), RESULTS / "pending" / name, f"{name}-{dim}" if dim else name
    study, scale = (of_one_size(name, dim), None) if dim else (name, "full-size")
    for folder in RESULTS.glob("pending/*"):
        restore(folder, runs / "store")
    try:
        data = snli_with_extra() if name == "stacey-recipe" else None
        result = run_study(study, runs / title, scale=scale, data=data, workers=workers)
    finally:
        if name.startswith("stacey"):  # The second paper's analyses need each run's predictions too
            set_aside(runs / title, pending)
    if result.failures.empty:
        published = RESULTS / "studies" / title
        for folder in [published] if dim else [published, pending, *RESULTS.glob(f"studies/{name}-[0-9]*")]:
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(result.folder, published, ignore=shutil.ignore_patterns("runs", "report.html", ".lock"))
    return result.failures.empty


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", default=STUDIES)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--dim", type=int)
    arguments = parser.parse_args()
    names = [name for name in arguments.studies if not arguments.dim or of_one_size(name, arguments.dim).grid]
    done = [publish(name, arguments.dim, arguments.workers) for name in names]
    raise SystemExit(not all(done))
