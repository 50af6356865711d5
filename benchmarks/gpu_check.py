"""Is the GPU path right, and how fast is it?

    [CUDA_VISIBLE_DEVICES=1] make gpu-check [CHECK="--out results/gpu"]

Runs the GPU tests, trains every method and a short repair on the device and on the CPU, and times us beside the peers.
Writes agreement.csv and the tables of speed.py, and exits with 1 if a test fails or the two devices disagree. The
timings need SNLI and two Hub models, and the repair needs spaCy's parser. With --miniature it takes any device.
"""

import argparse
import logging
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import speed
import torch
from transformers import AutoConfig

from debias_nli import demo_corpus, load_predictor, repair, run
from debias_nli.devices import pick_device, pick_precision
from debias_nli.messages import log
from debias_nli.methods.registry import METHODS
from debias_nli.models.tiny import tiny_checkpoint

CORPUS = demo_corpus(train_rows=400, test_rows=100)
FEW_METHODS = ["closed-form", "recommended"]
# Plain SGD, so that a change in the weights is a sum of gradients.
STEPS = {"epochs": 1, "batch_size": 50, "optimizer": "sgd", "learning_rate": 0.1, "schedule": "linear", "probe_rows": 0}
LEAST_COSINE = {"fp32": 0.999, "bf16": 0.95, "fp16": 0.95}


def weights_in(folder: Path) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in load_predictor(folder, device="cpu").model.parameters()])


def agreement(start: torch.Tensor, reference: Path, other: Path, precision: str) -> dict[str, Any]:
    """How alike two trainings from `start` were: in the direction of their change, and in its size."""
    expected, found = (weights_in(folder).double() - start for folder in (reference, other))
    cosine, size = float(torch.cosine_similarity(expected, found, dim=0)), float(found.norm() / expected.norm())
    agrees = cosine > LEAST_COSINE[precision] and abs(size - 1) < (0.01 if precision == "fp32" else 0.1)
    return {"precision": precision, "cosine": cosine, "size": size, "agrees": agrees}


def precisions(device: torch.device, lstm: bool) -> list[str]:
    """Those to compare with the CPU's fp32."""
    return ["bf16"] if device.type == "cpu" else list(dict.fromkeys(["fp32", pick_precision("auto", device, lstm)]))


def compare_methods(
    device: torch.device, checkpoint: Path, scratch: Path, names: list[str]
) -> Iterator[dict[str, Any]]:
    families = {"bilstm": {"dim": 16}, "cross-encoder": {"model": checkpoint}}
    for family, shape in families.items():
        methods = ["baseline", *(name for name in names if family == "bilstm" or not METHODS[name].needs_encoding)]

        def trained(name: str, methods: list[str], family: str = family, shape: Any = shape, **options: Any) -> Path:
            return run(CORPUS, methods, out=scratch / f"{family}-{name}", **STEPS | shape | options).folder / "models"

        on_cpu = {"device": "cpu", "precision": "fp32"}
        reference = trained("reference", methods, **on_cpu)
        start = weights_in(trained("start", ["baseline"], learning_rate=1e-12, **on_cpu) / "baseline-0")
        for precision in precisions(device, family == "bilstm"):
            other = trained(precision, methods, device=device, precision=precision)
            # An untrained encoding is nearly singular, and erase-layer magnifies half precision's rounding of it.
            compared = [method for method in methods if method != "erase-layer" or precision == "fp32"]
            for folder in (f"{method}-0" for method in compared):
                found = agreement(start, reference / folder, other / folder, precision)
                yield {"model": family, "work": folder.removesuffix("-0"), **found}


def compare_repairs(device: torch.device, model: Path, scratch: Path) -> Iterator[dict[str, Any]]:
    def repaired(name: str, **options: Any) -> Any:
        return repair(model, CORPUS, out=scratch / name, steps=20, eval_rows=100, max_cost=100, **options).model

    reference = repaired("repair", device="cpu", precision="fp32")
    for precision in precisions(device, lstm=False):
        other = repaired(f"repair-{precision}", device=device, precision=precision)
        yield {"model": "cross-encoder", "work": "repair", **agreement(weights_in(model), reference, other, precision)}


def compare(device: torch.device, names: list[str]) -> pd.DataFrame:
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkpoint = tiny_checkpoint(scratch / "tiny")
        # Each device would draw its own dropout masks.
        steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.15}
        AutoConfig.from_pretrained(checkpoint, **steady).save_pretrained(checkpoint)
        rows = list(compare_methods(device, checkpoint, scratch, names))
        rows += compare_repairs(device, scratch / "cross-encoder-reference/models/baseline-0", scratch)
    return pd.DataFrame(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--miniature", action="store_true", help="few methods, and timings that mean nothing")
    arguments = parser.parse_args()
    device = pick_device(arguments.device)
    if device.type == "cpu" and not arguments.miniature:
        parser.error("there is no GPU here. To try the check itself, pass --miniature")
    arguments.out.mkdir(parents=True, exist_ok=True)
    log.setLevel(logging.ERROR)

    tests = [sys.executable, "-m", "pytest", "--quiet", "-m", "gpu", "tests/test_devices.py", "tests/test_fastai.py"]
    failed = subprocess.run(tests, cwd=Path(__file__).parents[1], check=False).returncode
    table = compare(device, FEW_METHODS if arguments.miniature else list(METHODS))
    table.round(5).to_csv(arguments.out / "agreement.csv", index=False)
    print(table.round(4).to_string(index=False), end="\n\n", flush=True)

    works = ["lstm-256", "transformer", "predicting", *(["runtimes"] if device.type == "cpu" else [])]
    words = ["--device", str(device), "--precision", pick_precision("auto", device), "--out", str(arguments.out)]
    speed.main(
        [*words, "--threads", "1" if device.type == "cpu" else "4", "--only", *works]
        + ["--miniature"] * arguments.miniature
    )
    return int(bool(failed) or not table["agrees"].all())


if __name__ == "__main__":
    sys.exit(main())
