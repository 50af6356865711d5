"""Our speed beside the code that people use now, on real SNLI.

    make bench [DEVICE=cuda] [BENCH="--only lstm-256 --precision bf16"]

Takes about half an hour on two cores, and needs the machine to itself. Writes speed*.csv and speed.json.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import ours
import outside
import pandas as pd
import torch
from harness import Contender, Work, interleave, medians, own_process, ratio

from debias_nli import demo_corpus, load_corpus, nli_dataloaders, nli_learner, write_pairs
from debias_nli.cli import COMMANDS
from debias_nli.data.batches import PairDataset, PairLoaders
from debias_nli.data.splits import fingerprint
from debias_nli.devices import pick_device
from debias_nli.files import read_json, write_json
from debias_nli.models.tiny import tiny_checkpoint
from debias_nli.provenance import provenance

TRANSFORMER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NLI_MODEL, DEBERTA = "cross-encoder/nli-MiniLM2-L6-H768", "cross-encoder/nli-deberta-v3-xsmall"
PAPER_MODEL = {"model": "lstm", "pooling": "last", "head": "stacked", "batch_size": 64, "optimizer": "sgd"}

# work, our contender, theirs, and the least ratio that meets the target
TARGETS = [
    *[
        row
        for work in ("lstm-256", "lstm-2048")
        for head in ("stacked", "linear")
        for row in [
            (work, f"ours, {head}", f"plain loop, {head}", 2.5),
            (work, f"ours, {head}", "ours, no adversary", 1 / 1.1),
        ]
    ],
    ("lstm-256", "ours, stacked, shuffled batches", "plain loop, stacked", np.nan),
    ("lstm-2048", "ours, stacked", "encoding again for every head", 20),
    ("lstm-2048", "ours, stacked, needed work", "matrix product", 0.8),
    ("probes", "ours", "in turn", 20),
    ("transformer", "ours", "Trainer, padded to 128", 4),
    ("transformer", "ours", "Trainer, grouped by length", 1.6),
    ("experts", "poe-reweight", "baseline", 1 / 1.02),
    ("experts", "poe", "baseline", 1 / 1.02),
    ("predicting", "ours", "pipeline", 1.5),
    *[
        (work, *row)
        for work in ("runtimes", "runtimes-deberta")
        for row in [
            ("ours, exact", "ONNX Runtime, fp32", 1.3),
            ("ours, fast", "ONNX Runtime, int8", 1),
            ("ours, fast", "ours, exact", np.nan),
        ]
    ],
    ("epoch", "run", "plain Adam loop", 2.5),
    *[("help", f"{name} --help", "--help", 1 / 5) for name in COMMANDS],
    *[("starting", f"predict, {kind}", "import torch, pandas", 1 / 1.4) for kind in ("word pieces", "words")],
    ("demo", "default threads", "one thread", 1 / 1.3),
]


def some_premises(dls: PairLoaders, rows: int) -> PairDataset:
    """Random premises with all their pairs, so that premises repeat as often as in the corpus."""
    pairs = dls.train_ds.pairs
    premises = pd.factorize(pairs["premise"])[0]
    order = np.argsort(np.random.default_rng(0).permutation(premises.max() + 1)[premises], kind="stable")
    return PairDataset(pairs.iloc[order[:rows]], dls.tokenizer, dls.labels)


def keeping_answers(make: Callable[[], Callable[..., np.ndarray]], parts: list[pd.DataFrame], stem: Path) -> Work:
    answer = make()

    def work(number: int) -> tuple[float, None]:
        np.save(f"{stem}-{number}.npy", answer(parts[number]))
        return len(parts[number]), None

    return work


class Benchmarks:
    def __init__(self, device: str, precision: str, threads: int, scratch: Path, miniature: bool = False) -> None:
        self.device, self.precision, self.threads, self.folder = device, precision, threads, str(scratch / "model")
        self.corpus, self.miniature = demo_corpus() if miniature else load_corpus("snli"), miniature
        self.checkpoint = str(tiny_checkpoint(scratch / "tiny")) if miniature else TRANSFORMER
        self.scratch, self.changed = scratch, pd.DataFrame(columns=["work", "contender", "pairs", "changed"])
        self.dls = nli_dataloaders(self.corpus, device="cpu")
        if miniature:  # The demo corpus learns its vectors
            self.dls.vectors = torch.randn(len(self.dls.tokenizer.words), 8)
        self.more = 1 if device == "cpu" else 10  # A GPU needs longer rounds
        self.profiles: dict[str, pd.Series] = {}

    def _race(self, work: str, contenders: list[Contender], rounds: int, apart: bool = True) -> pd.DataFrame:
        return interleave(work, contenders, 1 if self.miniature else rounds, self.threads, apart and not self.miniature)

    def _ours(self, data: PairDataset, method: str, **options: Any) -> tuple[Any, ...]:
        return data, self.dls.vectors, self.device, method, options | {"precision": self.precision}

    def _plain(self, data: PairDataset, dim: int, head: str, again: bool = False) -> Callable[[], Any]:
        return partial(baselines.plain_loop, data, self.dls.vectors, dim, head, self.device, self.precision, again)

    def _adversarial(self, data: PairDataset, dim: int, head: str = "stacked", **options: Any) -> tuple[Any, ...]:
        heads = {"adversaries": 20, "adversarial.head": head}
        return self._ours(data, "adversarial", dim=dim, **PAPER_MODEL, **heads, **options)

    def _lstm(self, data: PairDataset, dim: int) -> list[Contender]:
        alone = self._ours(data, "baseline", dim=dim, **PAPER_MODEL)
        contenders = [Contender("ours, no adversary", partial(ours.training, *alone))]
        for head in ("linear", "stacked"):
            contenders.append(Contender(f"ours, {head}", partial(ours.training, *self._adversarial(data, dim, head))))
        with own_process() as pool:
            self.profiles[f"lstm-{dim}"] = pool.submit(ours.profile, *self._adversarial(data, dim)).result()
        return contenders

    def lstm_256(self) -> pd.DataFrame:
        data = some_premises(self.dls, (64 if self.miniature else 1280) * self.more)
        shuffled = partial(ours.training, *self._adversarial(data, 256, batching="shuffled"))
        contenders = [*self._lstm(data, 256), Contender("ours, stacked, shuffled batches", shuffled)]
        contenders += [Contender(f"plain loop, {head}", self._plain(data, 256, head)) for head in ("stacked", "linear")]
        return self._race("lstm-256", contenders, 7)

    def lstm_2048(self) -> pd.DataFrame:
        data, one_batch = some_premises(self.dls, 256 * self.more), some_premises(self.dls, 64 * self.more)
        contenders = [
            *self._lstm(data, 2048),
            Contender("matrix product", partial(baselines.matrix_product, self.device, self.precision), "GFLOP/s"),
            *(Contender(f"plain loop, {head}", self._plain(one_batch, 2048, head)) for head in ("stacked", "linear")),
            Contender("encoding again for every head", self._plain(one_batch, 2048, "stacked", True), rounds=2),
        ]
        turns = interleave("lstm-2048", contenders, 4, self.threads)
        counter = ours.learner(data, self.dls.vectors, "cpu", "baseline", PAPER_MODEL | {"dim": 2048})
        timed = turns[turns["contender"] == "ours, stacked"]
        useful = timed["rate"] * ours.needed_gigaflops(counter) / len(data)
        return pd.concat([turns, timed.assign(contender="ours, stacked, needed work", unit="GFLOP/s", rate=useful)])

    def experts(self) -> pd.DataFrame:
        data, methods = some_premises(self.dls, 512 * self.more), ("baseline", "poe-reweight", "poe")
        contenders = [Contender(name, partial(ours.training, *self._ours(data, name))) for name in methods]
        # In one process: two that do the same work can differ by more than the 2% in question.
        return self._race("experts", contenders, 60, apart=False)

    def probes(self) -> pd.DataFrame:
        small = [PairDataset(self.corpus[name][:640], self.dls.tokenizer, self.dls.labels) for name in ("dev", "test")]
        shared = [some_premises(self.dls, 6400 * self.more), *small], self.dls.vectors
        contenders = [
            Contender("ours", partial(ours.probes, *shared, self.device, PAPER_MODEL), "probes/s"),
            Contender("in turn", partial(baselines.probes_in_turn, *shared, 256, self.device), "probes/s"),
        ]
        return self._race("probes", contenders, 3)

    def _transformer_loaders(self) -> PairLoaders:
        sample = {
            name: pairs.sample(3200 * self.more, replace=len(pairs) < 3200 * self.more, random_state=0)
            for name, pairs in self.corpus.items()
        }
        dls = nli_dataloaders(sample, model=self.checkpoint, device="cpu")
        if not Path(self.folder).exists():
            nli_learner(dls).to_predictor().save(self.folder)
        return dls

    def transformer(self) -> pd.DataFrame:
        # `Trainer` groups by sorting 50 batches at a time. Every tenth of those keeps its small share of padding.
        dls = self._transformer_loaders()
        rows = dls.train_ds.tokenized.by_length().reshape(-1, 64)[5::10].ravel()
        data = PairDataset(dls.train_ds.pairs.iloc[rows], dls.tokenizer, dls.labels)
        options = {"model": self.folder, "precision": self.precision}

        def trainer(rows: slice, pad: bool) -> Callable[[], Any]:
            items = data.pairs.iloc[rows], data.targets.numpy()[rows].copy()
            return partial(baselines.hub_trainer, self.folder, *items, pad, self.device, self.precision)

        contenders = [
            Contender("ours", partial(ours.training, data, None, self.device, "baseline", options)),
            Contender("Trainer, grouped by length", trainer(slice(None), False)),
            Contender("Trainer, padded to 128", trainer(slice(64 * self.more), True)),
        ]
        return self._race("transformer", contenders, 4)

    def predicting(self) -> pd.DataFrame:
        self._transformer_loaders()
        pairs = self.corpus["train"].sample(300 if self.miniature else 10_100, random_state=0)
        parts = [pairs[start : start + 2000] for start in range(0, len(pairs), 2000)]  # The last 100 warm up
        contenders = [
            Contender("ours", partial(ours.predicting, self.folder, parts, self.device)),
            Contender("pipeline", partial(baselines.hub_pipeline, self.folder, parts, self.device)),
        ]
        return self._race("predicting", contenders, 5)

    def runtimes(self, work: str = "runtimes", model: str = NLI_MODEL, size: int = 500) -> pd.DataFrame:
        if self.miniature:
            self._transformer_loaders()
        model, size, rounds = (self.folder, 40, 1) if self.miniature else (model, size, 6)
        pairs = self.corpus["dev"].sample(size * rounds + 20, random_state=0)
        parts = [pairs[start : start + size] for start in range(0, len(pairs), size)]  # The last 20 warm up
        with own_process() as pool:
            pool.submit(baselines.export_onnx, model, self.scratch).result()
        makers = {f"ours, {name}": partial(ours.answering, model, self.device, name) for name in ("exact", "fast")}
        for name in ("fp32", "int8"):
            makers[f"ONNX Runtime, {name}"] = partial(baselines.onnx_runtime, model, self.scratch / f"{name}.onnx")
        contenders = [
            Contender(name, partial(keeping_answers, makers[name], parts, self.scratch / name)) for name in makers
        ]
        turns = interleave(work, contenders, rounds, 1, apart=not self.miniature)
        given = {
            name: np.concatenate([np.load(self.scratch / f"{name}-{at}.npy") for at in range(rounds)])
            for name in makers
        }
        for name, answers in given.items():
            self.changed.loc[len(self.changed)] = work, name, len(answers), int((answers != given["ours, exact"]).sum())
        return turns

    def runtimes_deberta(self) -> pd.DataFrame:
        return self.runtimes("runtimes-deberta", DEBERTA, 250)

    def _from_outside(self, work: str, contenders: list[Contender], rounds: int) -> pd.DataFrame:
        turns = self._race(work, contenders, rounds, apart=False)
        return turns.assign(peak_mb=np.nan, device_peak_mb=np.nan)  # They would be the launcher's

    def _commands(self, work: str, commands: dict[str, list[str]]) -> pd.DataFrame:
        contenders = [Contender(name, partial(outside.command, words), "runs/min") for name, words in commands.items()]
        return self._from_outside(work, contenders, 7)

    def epoch(self) -> pd.DataFrame:
        # A fifth of the sample, with the share of dev pairs that all of it has.
        data, folder = some_premises(self.dls, self.dls.train.n // 5), self.scratch / "fifth"
        dev = PairDataset(self.corpus["dev"][: len(self.corpus["dev"]) // 5], self.dls.tokenizer, self.dls.labels)
        for name, pairs in {"train": data.pairs, "dev": dev.pairs, "test": self.corpus["test"][:100]}.items():
            write_pairs(pairs, folder / f"{name}.jsonl")
        words = [
            "--model",
            "lstm",
            "--methods",
            "adversarial",
            "--adversaries",
            "20",
            "--adversarial.head",
            "linear",
            "--batch-size",
            "64",
        ]
        words += ["--data", str(folder), "--probe-rows", "0"]
        words += ["--device", self.device, "--precision", self.precision, *["--vectors", "learned"] * self.miniature]
        plain = partial(baselines.plain_adam_loop, data, dev, self.dls.vectors, self.device, self.precision)
        run = partial(outside.second_epoch, words, self.scratch / "runs", len(data), self.threads)
        # `run` warms up on its first epoch.
        return self._from_outside("epoch", [Contender("run", run, rounds=3), Contender("plain Adam loop", plain)], 3)

    def help(self) -> pd.DataFrame:
        names = ["--help", *(f"{name} --help" for name in COMMANDS)]
        return self._commands("help", {name: [outside.DEBIAS_NLI, *name.split()] for name in names})

    def starting(self) -> pd.DataFrame:
        commands = {"import torch, pandas": [sys.executable, "-c", "import torch, pandas"]}
        write_pairs(self.corpus["dev"][:30], file := self.scratch / "thirty.csv")
        learned = nli_dataloaders({name: pairs[:5000] for name, pairs in self.corpus.items()}, vectors="learned")
        for kind, dls in {"word pieces": self.dls, "words": learned}.items():
            nli_learner(dls).to_predictor().save(self.scratch / kind)
            commands[f"predict, {kind}"] = [outside.DEBIAS_NLI, "predict", str(self.scratch / kind), str(file)]
        return self._commands("starting", commands)

    def demo(self) -> pd.DataFrame:
        words = [outside.DEBIAS_NLI, "run", "--out", str(self.scratch / "demo"), "--overwrite"]
        contenders = [
            Contender(name, partial(outside.command, words, threads, busy=2), "runs/min", rounds=1)
            for name, threads in {"default threads": None, "one thread": 1}.items()
        ]
        return self._from_outside("demo", contenders, 1)


WORKS = ["lstm-256", "lstm-2048", "experts", "probes", "transformer", "predicting", "runtimes"]
WORKS += ["runtimes-deberta", "epoch", "help", "starting", "demo"]


def save(folder: Path, tables: dict[str, pd.DataFrame], record: dict[str, Any], works: list[str]) -> None:
    """Write the tables, keeping the other works' rows if they are from the same machine and settings."""
    same = (folder / "speed.json").exists() and read_json(folder / "speed.json") == record
    write_json(folder / "speed.json", record)
    for name, table in tables.items():
        if same and (folder / f"{name}.csv").exists() and (earlier := pd.read_csv(folder / f"{name}.csv")).size:
            table = pd.concat([earlier[~earlier["work"].isin(works)], table])
            table = table.sort_values("work", key=lambda names: names.map(WORKS.index), kind="stable")
        table.round(3).to_csv(folder / f"{name}.csv", index=False)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32", choices=baselines.DTYPES, help="of training, on both sides")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--only", nargs="+", default=WORKS, choices=WORKS)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--miniature", action="store_true", help="tiny models and made-up pairs: only to see it run")
    arguments = parser.parse_args(words)
    device, found = pick_device(arguments.device), []
    if arguments.precision == "fp16" and device.type != "cuda":
        parser.error("fp16 is for CUDA")
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = Benchmarks(str(device), arguments.precision, arguments.threads, Path(scratch), arguments.miniature)
        for work in arguments.only:
            found.append(getattr(benchmarks, work.replace("-", "_"))())
            print(medians(found[-1]).round(2).dropna(axis=1, how="all").to_string(index=False), end="\n\n", flush=True)
    turns, names = pd.concat(found), ["work", "ours", "against", "target"]
    rows = [dict(zip(names, row, strict=True)) | ratio(turns, *row[:3]) for row in TARGETS if row[0] in arguments.only]
    shares = [(work, *item) for work, shares in benchmarks.profiles.items() for item in shares.items()]
    profile = pd.DataFrame(shares, columns=["work", "operation", "share"])
    print(pd.DataFrame(rows).round(2).to_string(index=False))
    details = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
    details |= {"instructions": torch.backends.cpu.get_cpu_capability(), "threads": arguments.threads}
    details |= {"precision": arguments.precision, "train": fingerprint(benchmarks.corpus["train"])}
    tables = {
        "speed": medians(turns),
        "speed_ratios": pd.DataFrame(rows, columns=[*names, "ratio", "low", "high"]),
        "speed_profile": profile,
        "speed_changes": benchmarks.changed,
    }
    save(arguments.out, tables, provenance() | details, arguments.only)


if __name__ == "__main__":
    main()
