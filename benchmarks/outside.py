"""Whole commands, timed from outside as their users wait for them."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from harness import Work

DEBIAS_NLI = str(Path(sys.executable).with_name("debias-nli"))


def _environment(threads: int | None) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return others | ({"OMP_NUM_THREADS": str(threads)} if threads else {})


def command(words: list[str], threads: int | None = None, busy: int = 0) -> Work:
    """One whole run of a command, beside `busy` processes that do nothing but use a core."""

    def work(_: int) -> tuple[float, float]:
        with ExitStack() as stack:
            for _ in range(busy):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"])).kill)
            started = time.perf_counter()
            subprocess.run(words, env=_environment(threads), check=True, capture_output=True)
            return 60, time.perf_counter() - started  # Runs a minute

    return work


def second_epoch(words: list[str], folder: Path, pairs: int, threads: int) -> Work:
    """The time between the lines that `run` prints after its first epoch and its second."""

    def work(number: int) -> tuple[float, float]:
        # A folder for each round, since a run that was stopped would carry on.
        whole = [DEBIAS_NLI, "run", *words, "--epochs", "2", "--out", str(folder / str(number))]
        ends: list[float] = []
        with subprocess.Popen(whole, env=_environment(threads), stderr=subprocess.PIPE, text=True) as process:
            printed = []
            for line in process.stderr or ():
                printed.append(line)
                ends += [time.perf_counter()] * bool(re.search(r": epoch \d of 2,", line))
                if len(ends) == 2:
                    process.kill()
                    return pairs, ends[1] - ends[0]
        raise RuntimeError(f"The run ended before its second epoch:\n{''.join(printed)}")

    return work
