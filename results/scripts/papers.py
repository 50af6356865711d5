"""The papers' studies at the full-size scale, into results/full_size/.

    python results/scripts/papers.py [STUDY ...] [--method NAME ...] [--dim DIM ...] [--adversaries COUNT ...]
        [--seed SEED ...]

The flags pick which of a study's runs to train. Each finished run is set aside in results/pending/, so that the work
carries on after an interruption, or from another clone. The largest study that has those runs is then published, with
every run of it that is finished so far. Once it is whole, its runs leave results/pending/.
"""

import argparse
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save_file

from debias_nli import load_study, run_study
from debias_nli.data.splits import load_data, load_split
from debias_nli.experiments.engine.store import write_label
from debias_nli.experiments.trials.describing import StudyData
from debias_nli.experiments.trials.grid import Point, expand
from debias_nli.files import atomic, read_json
from debias_nli.papers.catalogue import EXPERIMENTS, SNLI_ROWS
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
            with atomic(kept) as draft:
                shutil.copy(record, draft)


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


def is_picked(point: Point, flags: Mapping[str, list[Any]]) -> bool:
    "Whether the run has one of each flag's values. A baseline has no adversary, and goes with any order of updates."
    own = {name.removeprefix("adversarial."): value for name, value in point.settings.items()}
    own |= {"method": point.method, "seed": point.seed}
    if "adversaries" in own:
        own["adversaries"] = own["adversaries"] or 0
    if "updates" in own and own["adversaries"]:
        own["updates"] = own["updates"] or "together"  # Unnamed in the blocks that do not vary it
    return all(name in own and own[name] in (*values, None) for name, values in flags.items())


def snli_with_extra() -> dict[str, pd.DataFrame]:
    "SNLI, with the further training pairs of a folder `snli_extra` beside it, if its train split is only a sample."
    snli, extra = load_data("snli"), Path(setting("data"), "snli_extra")
    if extra.is_dir() and len(snli["train"]) < SNLI_ROWS["train"]:
        snli["train"] = pd.concat([snli["train"], load_split(extra, "train")], ignore_index=True)
        snli["train"].attrs["corpus"] = "snli"
    return snli


def data_of(name: str) -> Any:
    return snli_with_extra() if name == "stacey-recipe" else None


def train(name: str, flags: Mapping[str, list[Any]], workers: int | None = None) -> bool:
    "Do the runs of `name` that the flags pick, and say whether none failed."
    runs, pending, only = Path(setting("runs")), RESULTS / "pending", partial(is_picked, flags=flags)
    if not any(map(only, expand(EXPERIMENTS[name].study(SCALE)))):
        return True
    restore(pending, runs / "store")
    with setting_aside(runs / name, pending):
        return run_study(name, runs / name, scale=SCALE, data=data_of(name), only=only, workers=workers).failures.empty


def publish(whole: str) -> None:
    "Write the tables of every finished run of `whole`, which trains nothing."
    runs, pending, published = Path(setting("runs")), RESULTS / "pending", RESULTS / "full_size" / whole
    study, data = EXPERIMENTS[whole].study(SCALE), data_of(whole)
    pairs, points = StudyData(study if data is None else replace(study, data=data)), expand(study)
    finished = {str(point) for point in points if (pending / f"{pairs.trial(point).key}.json").exists()}
    if not finished or (published.exists() and len(finished) < len(load_study(published).runs)):
        return  # The runs of a study that is whole are no longer pending
    restore(pending, runs / "store")
    result = run_study(whole, runs / f"{whole}-so-far", scale=SCALE, data=data, only=lambda run: str(run) in finished)
    shutil.rmtree(published, ignore_errors=True)
    shutil.copytree(result.folder, published, ignore=shutil.ignore_patterns("runs", "report.html", ".lock"))
    if not result.record["left_out"]:
        for file in [file for run in result.record["runs"] for file in files_of(run, pending)]:
            file.unlink()


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="*", default=STUDIES, metavar="STUDY")
    for flag in ("--dim", "--adversaries", "--seed"):
        parser.add_argument(flag, type=int, nargs="+")
    parser.add_argument("--method", nargs="+")
    parser.add_argument("--updates", nargs=1, choices=["together", "heads-first"])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--no-training", action="store_true", help="only publish the runs that are finished")
    given = vars(parser.parse_args(words))
    names, workers, no_training = map(given.pop, ("studies", "workers", "no_training"))
    flags = {name: values for name, values in given.items() if values}
    done = [train(name, flags, workers) for name in names if not no_training]
    for whole in dict.fromkeys(EXPERIMENTS[name].whole or name for name in names):
        publish(whole)
    return int(not all(done))


if __name__ == "__main__":
    raise SystemExit(main())
