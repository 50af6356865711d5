"""Interleaved timing. Each contender has a process of its own, for its peak memory, and they take turns."""

import itertools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

# Does one round's work. Returns how much that was, and the seconds it took if it timed itself.
Work = Callable[[int], tuple[float, float | None]]


@dataclass
class Contender:
    name: str
    prepare: Callable[[], Work]  # Called once, in the contender's process
    unit: str = "pairs/s"
    rounds: int | None = None  # Fewer than the others and no warm-up, for one that takes minutes


_state: dict[str, Any] = {}


def _start(contender: Contender, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    _state[contender.name] = contender.prepare()


def clock() -> float:
    """The time, once the device has finished what it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _turn(name: str, number: int) -> dict[str, float]:
    started = clock()
    amount, seconds = _state[name](number)
    rate = amount / (seconds or clock() - started)
    on_device = torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_initialized() else np.nan
    return {"rate": rate, "peak_mb": peak_megabytes(), "device_peak_mb": on_device}


def own_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["debias_nli.experiments.training.fitting"])  # Not __main__, which may start CUDA
    return ProcessPoolExecutor(1, context)


def interleave(work: str, contenders: list[Contender], rounds: int, threads: int, apart: bool = True) -> pd.DataFrame:
    """A row for each turn. Round -1 warms up and is not kept; the order reverses each round."""
    rows = []
    with ExitStack() as stack:
        pools = [stack.enter_context(own_process()) for _ in (contenders if apart else [None])]
        turns = list(zip(contenders, itertools.cycle(pools)))
        for contender, pool in turns:
            pool.submit(_start, contender, threads).result()
        for number in range(-1, rounds):
            for contender, pool in turns[:: 1 if number % 2 else -1]:
                if contender.rounds is None or 0 <= number < contender.rounds:
                    names = {"work": work, "contender": contender.name, "unit": contender.unit, "round": number}
                    rows.append(names | pool.submit(_turn, contender.name, number).result())
    return pd.DataFrame(rows).query("round >= 0")


def medians(turns: pd.DataFrame) -> pd.DataFrame:
    figures = {
        "rounds": ("rate", "size"),
        "median": ("rate", "median"),
        "low": ("rate", "min"),
        "high": ("rate", "max"),
    }
    memory = {name: (name, "max") for name in ("peak_mb", "device_peak_mb")}
    return turns.groupby(["work", "contender", "unit"], sort=False).agg(**figures, **memory).reset_index()


def ratio(turns: pd.DataFrame, work: str, ours: str, theirs: str) -> dict[str, float]:
    """The median of the two rates' ratio within a round; with its 95% interval, or its range if rounds are few."""
    rates = turns[turns["work"] == work].pivot(index="round", columns="contender", values="rate")
    ratios = (rates[ours] / rates[theirs]).dropna().to_numpy()
    low, high = stats.quantile_test(ratios).confidence_interval() if len(ratios) > 5 else (ratios.min(), ratios.max())
    return {"ratio": float(np.median(ratios)), "low": low, "high": high}
