"""The benchmark compares like with like."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def copy_head(heads, number, plain):
    for weight, bias, layer in zip(heads.weights, heads.biases, plain, strict=True):
        layer.load_state_dict({"weight": weight[number].T, "bias": bias[number, 0]})


@pytest.mark.parametrize("again", [False, True])
def test_the_plain_loop_trains_the_same_model(small_dls, again):
    import baselines
    import ours
    from speed import PAPER_MODEL

    data, vectors = small_dls.train_ds, torch.randn(len(small_dls.tokenizer.words), 6)
    options = PAPER_MODEL | {"dim": 5, "adversaries": 2, "batch_size": len(data), "precision": "fp32"}
    learn, plain = (
        ours.learner(data, vectors, "cpu", "adversarial", options),
        baselines.PlainInferSent(vectors, 5, "stacked", 2),
    )
    lstm = learn.model.encoder.directions[0]
    plain.lstm.load_state_dict(lstm.state_dict())
    copy_head(learn.model.head, 0, plain.classifier)
    for number, adversary in enumerate(plain.adversaries):
        copy_head(learn.gradient_reversal.teams["adversary"], number, adversary)
    plain.loss(*baselines.collate([data[row] for row in range(len(data))]), encode_again=again).backward()

    def stop(callback):
        raise CancelFitException

    ours.one_epoch(learn, Callback(after_backward=stop))
    torch.testing.assert_close(*([weight.grad for weight in each.parameters()] for each in (lstm, plain.lstm)))


def test_the_needed_work_is_no_more_than_the_work_done(small_dls):
    import ours
    from speed import PAPER_MODEL

    vectors = torch.randn(len(small_dls.tokenizer.words), 6)
    options = PAPER_MODEL | {"dim": 200, "head": "linear", "precision": "fp32"}
    learn = ours.learner(small_dls.train_ds, vectors, "cpu", "baseline", options)
    with FlopCounterMode(display=False) as counter:
        ours.one_epoch(learn)
    assert 0.85 < ours.needed_gigaflops(learn) * 1e9 / counter.get_total_flops() <= 1


def test_ratios_are_taken_within_a_round():
    from harness import ratio

    rates = {"ours": [2, 20, 300], "theirs": [1, 10, 100]}
    rows = [("work", name, number, rate) for name in rates for number, rate in enumerate(rates[name])]
    turns = pd.DataFrame(rows, columns=["work", "contender", "round", "rate"])
    assert ratio(turns, "work", "ours", "theirs") == {"ratio": 2, "low": 2, "high": 3}
