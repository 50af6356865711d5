"""The samples of rewrites behind results/rewrite_errors.csv, to be read one by one.

    python results/scripts/rewrite_sample.py > sample.tsv                               # 100 of each kind
    python results/scripts/rewrite_sample.py runs/repair/minilm-repair-1 > sample.tsv   # 200 of two, from that repair

The sentences are the corpora's, so they are not kept here. The table has each row's number and fingerprint, and the
model-labelled fault of those that have one.
"""

import sys
from pathlib import Path

import pandas as pd

from debias_nli import load_data, make_rewrites
from debias_nli.data.splits import fingerprint

SEED, WORST_KINDS = 8, ["numbers", "unrelated"]

if __name__ == "__main__":
    if sys.argv[1:]:
        (file,) = Path(sys.argv[1]).glob(".store/lessons/*/rewrites.parquet")
        rewrites, each = pd.read_parquet(file).query("kind in @WORST_KINDS"), 200
    else:
        pairs = pd.concat(load_data(name)["train"] for name in ("snli", "mnli"))
        rewrites, each = make_rewrites(pairs, 20_000, seed=SEED), 100
    sample = rewrites.groupby("kind", sort=False).sample(each, random_state=SEED).reset_index(drop=True)
    sample["fingerprint"] = [fingerprint(sample[row : row + 1]) for row in sample.index]
    sample.drop(columns="group").to_csv(sys.stdout, sep="\t", index_label="row")
