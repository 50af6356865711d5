"""The sample of rewrites behind results/rewrite_errors.csv: 100 of each kind, to be read one by one.

    python results/scripts/rewrite_sample.py > sample.tsv

The sentences are the corpora's, so they are not kept here. The table has each row's number and fingerprint, and the
model-labelled fault of those that have one.
"""

import sys

import pandas as pd

from debias_nli import load_data, make_rewrites
from debias_nli.data.splits import fingerprint

SEED, EACH = 8, 100

if __name__ == "__main__":
    pairs = pd.concat(load_data(name)["train"] for name in ("snli", "mnli"))
    rewrites = make_rewrites(pairs, 20_000, seed=SEED)
    sample = rewrites.groupby("kind", sort=False).sample(EACH, random_state=SEED).reset_index(drop=True)
    sample["fingerprint"] = [fingerprint(sample[row : row + 1]) for row in sample.index]
    sample.drop(columns="group").to_csv(sys.stdout, sep="\t", index_label="row")
