"""The benchmark compares like with like."""

import subprocess
import sys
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
    layers = [layer for layer in plain if isinstance(layer, torch.nn.Linear)]
    for weight, bias, layer in zip(heads.weights, heads.biases, layers, strict=True):
        layer.load_state_dict({"weight": weight[number].T, "bias": bias[number, 0]})


@pytest.mark.parametrize(("again", "as_in_the_paper"), [(False, True), (True, True), (False, False)])
def test_the_plain_loop_trains_the_same_model(small_dls, again, as_in_the_paper):
    import baselines
    import ours
    from speed import PAPER_MODEL

    data, vectors = small_dls.train_ds, torch.randn(len(small_dls.tokenizer.words), 6)
    options = PAPER_MODEL if as_in_the_paper else {"model": "lstm", "adversarial.head": "stacked"}
    options = options | {"dim": 5, "adversaries": 2, "batch_size": len(data), "precision": "fp32"}
    learn = ours.learner(data, vectors, "cpu", "adversarial", options)
    plain = (baselines.PlainInferSent if as_in_the_paper else baselines.PlainDefaults)(vectors, 5, "stacked", 2)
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


@pytest.mark.slow
def test_an_epoch_is_timed_between_the_lines_that_run_prints(tmp_path):
    from outside import second_epoch

    work = second_epoch(["--methods", "baseline", "--train-rows", "300"], tmp_path, 300, 1)
    assert all(pairs == 300 and seconds > 0 for pairs, seconds in map(work, range(2)))


def test_trainings_agree_only_if_their_changes_match_in_direction_and_size(monkeypatch):
    import gpu_check

    monkeypatch.setattr(gpu_check, "weights_in", torch.tensor)
    start, reference = torch.tensor([9.0, 9.0]), [10.0, 9.0]
    others = [10.0, 9.001], [10.0, 9.1], [10.1, 9.0]
    assert [gpu_check.agreement(start, reference, other, "fp32")["agrees"] for other in others] == [True, False, False]


@pytest.mark.slow
def test_the_gpu_check_in_miniature(parser, tmp_path):
    script = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"
    subprocess.run([sys.executable, script, "--miniature", "--out", tmp_path], check=True)
    assert {"baseline", "recommended", "repair"} <= set(pd.read_csv(tmp_path / "agreement.csv")["work"])
    assert (
        pd.read_csv(tmp_path / "speed_ratios.csv").set_index("work")["ratio"][["transformer", "predicting"]] > 0
    ).all()
