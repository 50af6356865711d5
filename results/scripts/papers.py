"""The papers' studies at the full-size scale, into results/studies/.

    python results/scripts/papers.py [--workers N] [--dim DIM] [--updates ORDER] [STUDY ...]

The studies share their runs, and carry on if interrupted. Each finished run is set aside in results/pending/, until the
largest study that has it is whole, so that the work can also carry on from another clone. With --dim or --updates,
only the runs of that size or that order of updates are made, and go into results/studies/STUDY-DIM or STUDY-ORDER.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file

from debias_nli import run_study
from debias_nli.data.splits import load_data, load_split
from debias_nli.experiments.engine.store import write_label
from debias_nli.experiments.trials.grid import Study, expand
from debias_nli.files import atomic, read_json
from debias_nli.papers.catalogue import EXPERIMENTS
from debias_nli.papers.result import StudyResult
from debias_nli.settings import setting

RESULTS, SCALE = Path(__file__).parents[1], "full-size"
STUDIES = ["stacey-transfer", "stacey-relearning", "stacey-recipe", "poe-all", "poe-variants"]
STORED_AS = {".json": "run.json", ".safetensors": "predictions.safetensors"}


def restore(pending: Path, store: Path) -> None:
    for record in pending.glob("[!.]*.json"):
        if not (entry := store / "runs" / record.stem).exists():
            entry.mkdir(parents=True)
            files = [Path(shutil.copy(file, entry / STORED_AS[file.suffix])) for file in files_of(record.stem, pending)]
            write_label(entry, f"runs/{record.stem}", files)


def files_of(run: str, pending: Path) -> list[Path]:
    return [file for suffix in STORED_AS if (file := pending / f"{run}{suffix}").exists()]


def predictions_to_keep(run: Path) -> dict[str, np.ndarray]:
    "Those that the second paper's analyses read. They read none of the first paper's runs."
    record = read_json(run / "run.json")
    described, dataset = record["description"], record["results"][0]["dataset"]
    analysed = [point.parts for point in expand(EXPERIMENTS["poe-table1"].study(SCALE))]
    if "examples test" not in described["data"] or described["parts"] not in analysed:
        return {}
    read = (f"{dataset}/model", f"{dataset}/expert", "examples/model", "expert on train")
    return {name: array for name, array in load_file(run / "predictions.safetensors").items() if name in read}


def set_aside(study: Path, pending: Path) -> None:
    pending.mkdir(parents=True, exist_ok=True)
    for record in study.glob("runs/[!.]*/run.json"):
        if not (kept := pending / f"{record.parent.name}.json").exists():
            if predictions := predictions_to_keep(record.parent):
                save_file(predictions, kept.with_suffix(".safetensors"))
            with atomic(kept) as partial:
                shutil.copy(record, partial)


@contextmanager
def setting_aside(study: Path, pending: Path) -> Iterator[None]:
    "Each minute and at the end, since a process that is killed has no time to."
    ended = Event()

    def watch() -> None:
        while not ended.wait(60):
            set_aside(study, pending)

    (watcher := Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        set_aside(study, pending)


def narrowed(name: str, only: dict[str, Any]) -> Study:
    study = EXPERIMENTS[name].study(SCALE)
    having = (block for block in study.grid if all(only[key] in np.atleast_1d(block.get(key, [])) for key in only))
    title = ", ".join([study.title, *(f"{key} {value}" for key, value in only.items())])
    return replace(study, grid=[block | only for block in having], title=title)


def snli_with_extra() -> dict[str, pd.DataFrame]:
    "SNLI, with the further training pairs of a folder `snli_extra` beside it, if its train split is only a sample."
    snli, extra = load_data("snli"), Path(setting("data"), "snli_extra")
    if extra.is_dir():
        snli["train"] = pd.concat([snli["train"], load_split(extra, "train")], ignore_index=True)
        snli["train"].attrs["corpus"] = "snli"
    return snli


def drop_what_it_holds(result: StudyResult) -> None:
    "Remove the published parts of a whole study, and its runs if no larger study is waiting for them."
    name, studies = result.record["name"], RESULTS / "studies"
    parts = [part for part, each in EXPERIMENTS.items() if each.whole == name != part]
    narrower = [folder for each in (name, *parts) for folder in studies.glob(f"{each}-*")]
    for folder in [*narrower, *(studies / part for part in parts)]:
        shutil.rmtree(folder, ignore_errors=True)
    if EXPERIMENTS[name].whole in (None, name):
        for file in [file for run in result.record["runs"] for file in files_of(run, RESULTS / "pending")]:
            file.unlink()


def publish(name: str, only: dict[str, Any], workers: int | None = None) -> bool:
    runs, pending = Path(setting("runs")), RESULTS / "pending"
    title = "-".join([name, *map(str, only.values())])
    study, scale = (narrowed(name, only), None) if only else (name, SCALE)
    data = snli_with_extra() if name == "stacey-recipe" else None
    restore(pending, runs / "store")
    with setting_aside(runs / title, pending):
        result = run_study(study, runs / title, scale=scale, data=data, workers=workers)
    if result.failures.empty:
        shutil.rmtree(published := RESULTS / "studies" / title, ignore_errors=True)
        shutil.copytree(result.folder, published, ignore=shutil.ignore_patterns("runs", "report.html", ".lock"))
        if not only:
            drop_what_it_holds(result)
    return result.failures.empty


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", default=STUDIES)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--dim", type=int)
    parser.add_argument("--updates", choices=["together", "heads-first"])
    arguments = parser.parse_args()
    given = {"dim": arguments.dim, "adversarial.updates": arguments.updates}
    only = {key: value for key, value in given.items() if value}
    done = [publish(name, only, arguments.workers) for name in arguments.studies if narrowed(name, only).grid]
    raise SystemExit(not all(done))
