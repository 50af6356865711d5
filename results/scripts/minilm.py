"""One epoch of MiniLM-L6 on the SNLI sample, for three methods: writes results/minilm.csv and .json.

Each method has a run folder of its own, so `minilm.py poe` can train one beside another on a second core.
"""

import sys
from pathlib import Path

import pandas as pd

from debias_nli import run
from debias_nli.files import csv_text, write_json, write_text

METHODS = ["baseline", "poe-reweight", "poe"]
OPTIONS = {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "epochs": 1, "probe_rows": 0}


def main(methods: list[str]) -> None:
    runs = [run("snli", name, eval="snli_revised_premise", out=f"runs/minilm-{name}", **OPTIONS) for name in methods]
    if methods == METHODS:
        results = pd.concat(found.results for found in runs)
        # The runs may have shared their cores, which makes their times meaningless.
        write_text(Path("results/minilm.csv"), csv_text(results[results["split"] != "train"]))
        write_json(Path("results/minilm.json"), dict(zip(methods, (found.record for found in runs), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1:] or METHODS)
