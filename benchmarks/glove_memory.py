"""Peak memory of reading a vector file of GloVe 840B's shape: 2,196,017 tokens of 300 numbers, some with spaces.

    python benchmarks/glove_memory.py

The file is generated, and takes 5.6 GB in the temporary folder while this runs. Writes results/glove_memory.csv.
"""

import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from debias_nli.data.vectors import build_vocabulary, read_vectors
from debias_nli.provenance import provenance

TOKENS, WANTED = 2_196_017, 100_000


def main() -> None:
    numbers = " ".join(f"{number:.5f}" for number in np.random.default_rng(0).normal(0, 0.4, 300))
    wanted = {f"word{number}" for number in range(1, TOKENS, TOKENS // WANTED)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vectors.txt"
        with path.open("w") as file:
            for number in range(TOKENS):
                file.write(f"word{number}{'' if number % 100_000 != 7 else ' with spaces'} {numbers}\n")
        started = time.perf_counter()
        words, _ = build_vocabulary(Counter(), read_vectors(path, wanted))
        row = {"tokens": TOKENS, "kept": len(words), "seconds": round(time.perf_counter() - started, 1)}
    row |= {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, "hardware": provenance()["hardware"]}
    pd.DataFrame([row]).to_csv(Path(__file__).parents[1] / "results/glove_memory.csv", index=False)
    print(row)


if __name__ == "__main__":
    main()
