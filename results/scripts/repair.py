"""`repair` with its default options on two Hub models, beside other ways of spending the same training budget.

    python results/scripts/repair.py [MODEL/METHOD/SEED ...]

Writes results/repair.csv and .json. Jobs in the table are skipped, an interrupted one resumes, and two processes may
share the work. A job takes about a core-hour without bfloat16.
"""

import resource
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from debias_nli import fit_expert, load_corpus, load_data, load_predictor, repair, run
from debias_nli.data.corpora import OUT_OF_DOMAIN
from debias_nli.data.splits import fingerprint
from debias_nli.experiments.repair.data import eval_samples, load_sources, without_scored
from debias_nli.experiments.repair.options import RepairOptions
from debias_nli.experiments.repair.proof import Exam, compare, side_by_side
from debias_nli.files import atomic, read_json, write_json, write_text
from debias_nli.measure.suites.checking import select_cases
from debias_nli.methods.subtract import Subtract
from debias_nli.models.subtraction import subtract_bias
from debias_nli.provenance import provenance

RESULTS, WORK = Path(__file__).parents[1], Path("runs/repair")
TABLE, RECORDS = RESULTS / "repair.csv", RESULTS / "repair.json"
MODELS = {"minilm": "cross-encoder/nli-MiniLM2-L6-H768", "deberta": "cross-encoder/nli-deberta-v3-xsmall"}
SETS = ("hans", "snli_revised_premise", "snli_hard", *OUT_OF_DOMAIN)
ROWS, BUDGET = RepairOptions().eval_rows, 32_000  # A repair trains on 1,000 batches of 32
# `recommended` reads two pairs for each that it is given.
TRAINED = {
    "fine-tuning": {"methods": "baseline", "train_rows": BUDGET},
    "recommended": {"methods": "recommended", "train_rows": BUDGET // 2},
    "poe-overlap": {"methods": "poe", "train_rows": BUDGET, "expert": "overlap"},
    "poe-weak": {"methods": "poe", "train_rows": BUDGET, "expert": "weak", "expert_folds": 1},
}
JOBS = [
    *(f"minilm/repair/{seed}" for seed in range(3)),
    "deberta/repair/0",
    *(f"minilm/{method}/0" for method in ("subtract", *TRAINED)),
    *(f"deberta/repair/{seed}" for seed in (1, 2)),
    "minilm/repair-4000/0",  # With that many steps
]


@cache
def corpora():
    sets = {name: load_corpus(name, splits="test")["test"] for name in SETS}
    snli = load_data("snli")
    # The revised pairs were made from SNLI's, so their originals must not be rewritten or trained on.
    snli["train"] = snli["train"][~snli["train"]["hypothesis"].isin(sets["snli_revised_premise"]["hypothesis"])]
    return [snli, load_data("mnli")], sets


def by_repair(model, method, seed):
    (data, sets), steps = corpora(), int(method.partition("-")[2] or 0) or None
    result = repair(MODELS[model], data, eval=sets, seed=seed, steps=steps, out=WORK / f"{model}-{method}-{seed}")
    found = {"verdict": result.verdict, "strength": result.strength, "strengths": result.strengths.to_dict("records")}
    return result.table.drop(columns="outcome"), found | {
        key: result.record[key] for key in ("plan", "lessons", "environment")
    }


def remembered(name, predictor):
    def predict(pairs):
        file = WORK / "answers" / f"{name}-{fingerprint(pairs[['premise', 'hypothesis']])}.npy"
        if not file.exists():
            with atomic(file) as partial:
                np.save(partial, predictor(pairs))
        return np.load(file)

    return predict


def by_another_method(model, method, seed):
    data, sets = corpora()
    sources = without_scored(load_sources(data, ROWS, {}), sets.values())
    train, untouched = pd.concat(source.train for source in sources.values()), load_predictor(MODELS[model])
    before, record = remembered(model, untouched), {"environment": provenance()}
    if method == "subtract":
        expert = fit_expert(train)

        def after(pairs):
            return subtract_bias(before(pairs), expert(pairs), Subtract().strength)
    else:
        dev = pd.concat(source.dev[:200] for source in sources.values())
        options = {"model": MODELS[model], "epochs": 1, "batch_size": 32, "probe_rows": 0, **TRAINED[method]}
        done = run(
            {"train": train, "dev": dev, "test": dev}, seeds=[seed], out=WORK / f"{model}-{method}-{seed}", **options
        )
        trained = load_predictor(done.folder / "models" / f"{options['methods']}-{seed}")
        after, record = remembered(f"{model}-{method}-{seed}", trained), done.record
    others = eval_samples(sets, sources, ROWS)
    exam = Exam(sources, others, select_cases(), pd.DataFrame(), untouched.labels)
    return compare(side_by_side(exam(before), exam(after))), record


def do(job):
    model, method, seed = job.split("/")
    started = time.process_time()
    rows, record = (by_repair if method.startswith("repair") else by_another_method)(model, method, int(seed))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    record |= {"core_minutes_of_last_attempt": (time.process_time() - started) / 60, "peak_gb_of_process": peak}
    with FileLock(WORK / "table.lock"):
        rows = pd.DataFrame({"model": model, "method": method, "seed": seed}, rows.index).join(rows.round(5))
        write_text(TABLE, pd.concat([*([pd.read_csv(TABLE)] if TABLE.exists() else []), rows]).to_csv(index=False))
        write_json(RECORDS, (read_json(RECORDS) if RECORDS.exists() else {}) | {job: record})


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for job in sys.argv[1:] or JOBS:
        with suppress(Timeout), FileLock(WORK / f"{job.replace('/', '-')}.lock", timeout=0):
            if not RECORDS.exists() or job not in read_json(RECORDS):
                do(job)
