"""The λ ablation that arXiv 2604.19069 only simulates, measured on a two-layer BERT with three seeds.

    python results/scripts/reweight_ablation.py

Each λ is a run of its own in runs/, so the script can be stopped and started. λ = 0 is the baseline.
Writes results/reweight_ablation.csv and results/reweight_ablation.json.
"""

import json
from pathlib import Path

import pandas as pd

from debias_nli import run

RESULTS = Path(__file__).parents[1]
POWERS = [0, 0.5, 1, 1.5, 2, 3]
OPTIONS = {
    "model": "google/bert_uncased_L-2_H-128_A-2",
    "epochs": 1,
    "learning_rate": 5e-4,
    "probe_rows": 0,
    "seeds": 3,
}


def main() -> None:
    runs = {
        power: run(
            "snli",
            "poe-reweight",
            method_options={"poe-reweight.power": power},
            eval=["snli_revised_premise"],
            out=RESULTS.parent / "runs" / f"reweight-{power}",
            **OPTIONS,
        )
        for power in POWERS
    }
    table = pd.concat(found.results.assign(**{"poe-reweight.power": power}) for power, found in runs.items())
    table.round(5).to_csv(RESULTS / "reweight_ablation.csv", index=False)
    records = [found.record for found in runs.values()]
    (RESULTS / "reweight_ablation.json").write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
