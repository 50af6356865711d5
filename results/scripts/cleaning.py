"""`clean` on SNLI: against other filters, its cost, its flags, and the models that its output trains.

    python results/scripts/cleaning.py [STAGE ...]

The stages are audits, cost, filters, wrong_labels and models, and each writes results/cleaning/STAGE.csv. Finished
work is kept in runs/cleaning, so the script can be stopped and started.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from debias_nli import audit, clean, fit_expert, load_corpus, out_of_fold, run, write_pairs
from debias_nli.cleaning.filtering import _draw
from debias_nli.cleaning.outcome import fresh_audit
from debias_nli.measure.held_out import HeldOut
from debias_nli.methods.filter import keep_by_z_scores
from debias_nli.models.experts import fit_rows
from debias_nli.provenance import provenance

RESULTS = Path(__file__).parents[1] / "cleaning"
WORK = Path(__file__).parents[2] / "runs" / "cleaning"
# A process starts with its parent's peak memory as its own, so the command gets a small parent.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def once(name, compute):
    file = WORK / f"{name}.json"
    if not file.exists():
        file.write_text(json.dumps(compute()))
    return json.loads(file.read_text())


def aflite(held, size):
    """Le Bras et al. 2020 on the expert's features: drop the rows that small linear models most often get right."""
    rng, kept, cut = np.random.default_rng(0), held.fitted, -((size - len(held.fitted)) // 10)
    while len(kept) > size:
        right, scored = np.zeros((2, len(held.pairs)))
        for _ in range(16):
            fitted, rest = np.split(rng.permutation(kept), [len(held.fitted) // 10])
            right[rest] += fit_rows(held.features, held.targets, fitted, 3)(rest).argmax(axis=1) == held.targets[rest]
            scored[rest] += 1
        predictable = right[kept] / np.maximum(scored[kept], 1)
        order = np.lexsort((rng.random(len(kept)), -predictable))[: min(cut, len(kept) - size)]
        if not len(going := order[predictable[order] >= 0.75]):
            break
        kept = np.delete(kept, going)
    return kept


def one_round(held, size):
    targets = held.targets[held.fitted]
    evidence = np.log(held.probabilities(held.parts("train"))[held.fitted])
    return np.flatnonzero(
        _draw(
            evidence,
            targets,
            1 - np.random.default_rng(0).random(len(targets)),
            (np.bincount(targets) * size / len(targets)).round(),
        )
    )


def half(snli, name, held=None):
    train = snli["train"]
    size = round(len(train) / 2)
    ways = {
        "random": lambda: train.sample(size, random_state=0).index,
        "z-filtering": lambda: keep_by_z_scores(train["hypothesis"], held.targets[held.fitted], 0.5),
        "AFLite": lambda: aflite(held, size),
        "one round of rejection": lambda: one_round(held, size),
        "clean": lambda: clean(snli, keep=0.5).kept["train"].index,
        "everything": lambda: train.index,
    }
    return np.array(once(f"rows-{name}", lambda: sorted(map(int, ways[name]()))))


def filters(snli):
    held = HeldOut(snli)

    def measure(name):
        rows = half(snli, name, held)
        kept, test = snli["train"].iloc[rows], held.rows["test"]
        # The word-only expert has other features and other folds than any that chose the rows.
        by_words = out_of_fold(kept, lambda pairs: fit_expert(pairs, cut="words"), folds=3, seed=1).argmax(axis=1)
        on_test = held.probabilities([(rows, test)])[test].argmax(axis=1)
        figures = {
            "word_expert_accuracy": (by_words == held.targets[rows]).mean(),
            "test_accuracy": (on_test == held.targets[test]).mean(),
        }
        return {"filter": name, **{key: float(value) for key, value in (fresh_audit(held, rows) | figures).items()}}

    names = ["everything", "random", "z-filtering", "AFLite", "one round of rejection", "clean"]
    return [once(f"filter-{name}", lambda name=name: measure(name)) for name in names]


def audits(snli):
    def measure(name):
        found = audit(name).to_dict()
        figures = {key: value for key, value in found.items() if key.endswith("_accuracy")}
        counts = {key: found["unseen"][key] for key in ("rows", "distinct_hypotheses")}
        return {
            "dataset": name,
            **counts,
            **figures,
            "giveaway_words": len({cue["word"] for cue in found["cues"]}),
            "verdict": found["verdict"],
        }

    return [once(f"audit-{name}", lambda name=name: measure(name)) for name in ("snli", "scitail", "sick")]


def cost(snli):
    def measure(options):
        shutil.rmtree(folder := WORK / "cost", ignore_errors=True)
        write_pairs(snli["train"], folder / "train.jsonl")
        words = ["clean", folder / "train.jsonl", *options.split(), "--out", folder / "out.jsonl", "--json"]
        command, start = [sys.executable, "-c", "from debias_nli.cli import main; exit(main())", *words], time.time()
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output([sys.executable, "-c", METER, *command], env=one_thread, text=True)
        document, _, usage = printed.strip().rpartition("\n")
        seconds, kibibytes = map(float, usage.split())
        used = {"cpu_seconds": seconds, "wall_seconds": time.time() - start, "peak_gb": kibibytes * 1024 / 1e9}
        return {"options": options, **used, **json.loads(document)["after"]}

    return [once(f"cost {options}".strip(), lambda options=options: measure(options)) for options in ("--keep 0.5", "")]


def wrong_labels(snli):
    def measure():
        train, rng, labels = snli["train"], np.random.default_rng(0), np.unique(snli["train"]["label"])
        spoilt = rng.random(len(train)) < 0.02
        other = labels[(labels.searchsorted(train["label"]) + rng.integers(1, 3, len(train))) % 3]
        flagged = (
            clean(train.assign(label=train["label"].mask(spoilt, other))).rows["likely_wrong_label"].to_numpy(bool)
        )
        return {
            "rows": len(train),
            "spoilt": int(spoilt.sum()),
            "flagged": int(flagged.sum()),
            "both": int((spoilt & flagged).sum()),
        }

    return [once("wrong-labels", measure)]


def models(snli):
    rows, sets = [], {"snli": "test", "snli_hard": "hard", "snli_revised_premise": "revised_premise"}
    for seed in range(3):
        for name in ("clean", "random"):
            data, options = snli | {"train": snli["train"].iloc[half(snli, name)]}, {"probe_rows": 0, "expert_folds": 1}
            found = run(
                data, "baseline", seeds=[seed], eval=["snli_revised_premise"], out=WORK / f"{name}-{seed}", **options
            )
            scores = found.results.query("split == 'test' and metric == 'accuracy'").set_index("dataset")["value"]
            rows.append({"half": name, "seed": seed, **scores.rename(sets)})
    return rows


def main() -> None:
    stages, snli = (
        {stage.__name__: stage for stage in (audits, cost, filters, wrong_labels, models)},
        load_corpus("snli"),
    )
    for folder in (RESULTS, WORK):
        folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or stages:
        pd.DataFrame(stages[name](snli)).round(4).to_csv(RESULTS / f"{name}.csv", index=False)
    (RESULTS / "machine.json").write_text(json.dumps(provenance(), indent=1) + "\n")


if __name__ == "__main__":
    main()
