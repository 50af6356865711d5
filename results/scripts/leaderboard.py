"""Every method on a BiLSTM and 99k pairs of SNLI, at settings that search.py chose on dev data, or at its defaults.

    python results/scripts/leaderboard.py

Writes results/leaderboard.csv and .json. Models in the table are skipped, and two processes may share the work.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path

import pandas as pd
from debias_nli.study.experiment import Scorer, Trainer
from debias_nli.study.run_folder import RunFolder
from filelock import FileLock, Timeout

from debias_nli import check, load_corpus
from debias_nli.data.corpora import OUT_OF_DOMAIN
from debias_nli.experiments.training.config import make_config
from debias_nli.experiments.training.fitting import make_loaders
from debias_nli.experiments.trials.request import describe_environment, describe_pairs, sample_train
from debias_nli.files import write_json, write_text
from debias_nli.methods.registry import find_dial

RESULTS, WORK = Path(__file__).parents[1], Path("runs/leaderboard")
TABLE, RECORD, KEY = RESULTS / "leaderboard.csv", RESULTS / "leaderboard.json", ["method", "setting", "seed"]
OPTIONS = {"dim": 128, "epochs": 2, "probe_rows": 20_000, "precision": "fp32"}
# A method, and the setting of its dial
FINALISTS = [
    ("baseline", None),
    ("poe", 0.4),
    ("recommended", 0.3),
    ("other-premises", 0.5),
    ("other-premises+erase", 0.5),
    ("other-premises+closed-form+erase", 0.1),
    ("focal", 0.75),
    ("rewrites", 0.25),
]
OTHERS = [
    ("erase", None),
    ("subtract", 0.2),
    ("adversarial", 0.5),
    ("closed-form", 0.5),
    ("filter", 0.1),
    ("poe-reweight", 1.5),
    ("learned-mixin", None),
    ("confidence", None),
    ("erase-layer", None),
]
FURTHER_SETTINGS = [("recommended", 0.6), ("poe", 0.8), ("subtract", 0.4), ("focal", 0.5), ("filter", 0.3)]
JOBS = [
    *((*method, seed) for seed in range(5) for method in FINALISTS),
    *((*method, 0) for method in (*OTHERS, *FURTHER_SETTINGS)),
]


@cache
def shared_scorer():
    config = make_config(OPTIONS)
    corpus = sample_train(load_corpus("snli"), config.train_rows)
    names = ("snli_hard", "snli_revised_premise", *OUT_OF_DOMAIN)
    others = {name: load_corpus(name, splits="test")["test"] for name in names}
    others |= {name: others[name].sample(min(2000, len(others[name])), random_state=0) for name in OUT_OF_DOMAIN}
    dls, data = make_loaders(config, corpus, others, "cpu"), corpus | others
    plan = {"methods": [], "options": config.as_dict(), "data": {name: describe_pairs(data[name]) for name in data}}
    record, folder = {"plan": plan, "environment": describe_environment(config, dls.device)}, RunFolder(WORK / "bilstm")
    with FileLock(WORK / "expert.lock"):
        if not RECORD.exists():
            write_json(RECORD, record)
        return Scorer(Trainer(config, dls, folder, record, WORK / "expert-bilstm"), "snli", others)


def rows_of(method, setting, seed):
    name, scorer = method if setting is None else f"{method}@{find_dial(method).option}={setting}", shared_scorer()
    rows = scorer(name, seed)["results"]
    if (method, setting) in (*FINALISTS[:3], ("rewrites", 0.25)):
        suites = check(scorer.trainer.model(name, seed)).table
        for suite, rates in suites.groupby("suite", sort=False):
            own, controls = rates["pass_rate"][~rates["control"]].item(), rates["pass_rate"][rates["control"]].max()
            for metric, value in (("pass_rate", own), ("best_control", controls)):
                rows.append({"seed": seed, "dataset": "suites", "split": suite, "metric": metric, "value": value})
    return [row | {"method": method, "setting": setting} for row in rows]


def read_table():
    return pd.read_csv(TABLE) if TABLE.exists() else pd.DataFrame(columns=KEY)


def keys_of(table):
    return list(table[KEY].fillna({"setting": -1}).itertuples(index=False, name=None))


def main():
    wanted = keys_of(pd.DataFrame(JOBS, columns=KEY))
    for job, key in zip(JOBS, wanted, strict=True):
        # Methods that start from one model take turns, so that it is trained once.
        with suppress(Timeout), FileLock(WORK / f"{job[0].split('+')[0]}-{job[2]}.lock", timeout=0):
            rows = [] if key in keys_of(read_table()) else [pd.DataFrame(rows_of(*job))]
            with FileLock(WORK / "table.lock"):
                table = pd.concat([read_table(), *rows])
                table = table[[key in wanted for key in keys_of(table)]]
                table["main"] = [key[:2] not in FURTHER_SETTINGS for key in keys_of(table)]
                write_text(TABLE, table.to_csv(index=False, float_format="%.5g"))


if __name__ == "__main__":
    main()
