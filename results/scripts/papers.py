"""The papers' studies at the full-size scale, into results/studies/.

    python results/scripts/papers.py [--workers N] [STUDY ...]

The studies share their runs, and carry on if interrupted. Until a study of the first paper is whole, the figures of its
finished runs wait in results/pending/, so that it can also carry on from another clone.
"""

import argparse
import shutil
from pathlib import Path

from debias_nli import run_study
from debias_nli.experiments.engine.store import write_label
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


def publish(name: str, workers: int | None) -> None:
    runs, pending, published = Path(setting("runs")), RESULTS / "pending" / name, RESULTS / "studies" / name
    restore(pending, runs / "store")
    try:
        result = run_study(name, runs / name, scale="full-size", workers=workers)
    finally:
        if name.startswith("stacey"):  # The second paper's analyses need each run's predictions too
            set_aside(runs / name, pending)
    if result.failures.empty:
        for folder in (pending, published):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(result.folder, published, ignore=shutil.ignore_patterns("runs", "report.html", ".lock"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", default=STUDIES)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    for name in arguments.studies:
        publish(name, arguments.workers)
