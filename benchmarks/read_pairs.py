"""Time `read_pairs` on generated files, and measure its peak memory.

python benchmarks/read_pairs.py            # 550k and 5.5M pairs; needs 1 GB of disk
python benchmarks/read_pairs.py --rows 50000 --out small.csv

Each reading is done in a fresh process, from a file that has just been written and so is in the system's cache.
The time leaves out importing the package. The memory is the whole process's peak, imports included.
"""

import argparse
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from debias_nli.data.labels import THREE_WAY
from debias_nli.data.reading import read_pairs
from debias_nli.files import csv_text, write_text
from debias_nli.messages import log
from debias_nli.provenance import provenance

FORMATS = ["jsonl", "csv", "tsv", "parquet"]
TARGET_SECONDS_PER_PAIR = 5 / 550_000
SEED = 0
UNLABELLED_EVERY = 500


def sentences(rows: int, mean_words: int, rng: np.random.Generator) -> pd.Series:
    """Random words, with the commas, quotes and accents that make a reader work."""
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = ["".join(rng.choice(letters, rng.integers(2, 7))) for _ in range(5000)]
    vocabulary = pa.array([*words, *(f"{word}," for word in words[:100]), '"quoted"', "café"], pa.large_string())
    offsets = np.concatenate([[0], (1 + rng.poisson(mean_words - 1, rows)).cumsum()])
    chosen = vocabulary.take(rng.integers(len(vocabulary), size=offsets[-1], dtype=np.int16))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, chosen), pa.scalar(" ", pa.large_string())).to_pandas()


def write_file(path: Path, rows: int) -> None:
    """Pairs as long as SNLI's, written by pandas so that the reader is not given its own writer's output."""
    rng = np.random.default_rng(SEED)
    labels = np.where(np.arange(rows) % UNLABELLED_EVERY == 0, "-", rng.choice(THREE_WAY, rows))
    pairs = pd.DataFrame(
        {"sentence1": sentences(rows, 14, rng), "sentence2": sentences(rows, 8, rng), "gold_label": labels}
    )
    if path.suffix == ".parquet":
        pairs.to_parquet(path)
    elif path.suffix == ".jsonl":
        for start in range(0, rows, 100_000):
            pairs[start : start + 100_000].to_json(path, orient="records", lines=True, mode="a", force_ascii=False)
    else:
        pairs.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)


def read_file(path: Path, rows: int) -> tuple[float, float, float]:
    """Seconds by the clock, seconds of processor time, and peak megabytes."""
    log.setLevel("ERROR")
    clock, processor = time.perf_counter(), time.process_time()
    pairs = read_pairs(path)
    clock, processor = time.perf_counter() - clock, time.process_time() - processor
    unlabelled = len(range(0, rows, UNLABELLED_EVERY))
    assert (len(pairs), pairs.attrs["dropped"]) == (rows - unlabelled, {"no gold label": unlabelled})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return clock, processor, peak / 1e6


def in_fresh_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(kind: str, rows: int, repeats: int) -> dict[str, object]:
    with TemporaryDirectory() as folder:
        path = Path(folder, f"pairs.{kind}")
        in_fresh_process(write_file, path, rows)
        clock, processor, peak = zip(*(in_fresh_process(read_file, path, rows) for _ in range(repeats)), strict=True)
        return {
            "format": kind,
            "rows": rows,
            "file_mb": round(path.stat().st_size / 1e6),
            "seconds": round(statistics.median(clock), 2),
            "cpu_seconds": round(statistics.median(processor), 2),
            "target_seconds": round(rows * TARGET_SECONDS_PER_PAIR, 2),
            "peak_mb": round(max(peak)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[550_000, 5_500_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--repeats", type=int, default=3, help="readings of each file; the median time is reported")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results" / "read_pairs.csv")
    arguments = parser.parse_args()
    table = pd.DataFrame(
        measure(kind, rows, arguments.repeats) for rows in arguments.rows for kind in arguments.formats
    )
    print(table.to_string(index=False))
    record = {
        "repeats": arguments.repeats,
        "seed": SEED,
        "hardware": provenance()["hardware"],
        "versions": f"Python {platform.python_version()}, pandas {pd.__version__}, pyarrow {pa.__version__}",
        "command": " ".join(["python benchmarks/read_pairs.py", *sys.argv[1:]]),
    }
    write_text(arguments.out, csv_text(table.assign(**record)))


if __name__ == "__main__":
    main()
