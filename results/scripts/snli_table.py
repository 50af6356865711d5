"""The default run on SNLI, over three seeds.

    python results/scripts/snli_table.py [SEED ...]

Each seed is a run of its own in runs/snli-SEED, so seeds can be trained side by side, and the script can be stopped and
started. Once all three have finished, it writes results/snli.csv and results/snli.json.
"""

import json
import sys
from pathlib import Path

import pandas as pd

from debias_nli import load_run, run

RESULTS = Path(__file__).parents[1]
FOLDERS = {seed: RESULTS.parent / "runs" / f"snli-{seed}" for seed in range(3)}


def main() -> None:
    for seed in map(int, sys.argv[1:] or FOLDERS):
        run("snli", seeds=[seed], eval=["snli_revised_premise", "mnli_matched"], out=FOLDERS[seed])
    if all((folder / "report.html").exists() for folder in FOLDERS.values()):
        runs = [load_run(folder) for folder in FOLDERS.values()]
        pd.concat(found.results for found in runs).round(5).to_csv(RESULTS / "snli.csv", index=False)
        (RESULTS / "snli.json").write_text(json.dumps([found.record for found in runs], indent=1) + "\n")


if __name__ == "__main__":
    main()
