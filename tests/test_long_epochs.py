"""Training that is stopped within an epoch carries on from there, and ends as an unbroken run does."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from debias_nli import ClosedFormAdversary, InputError, Method, run
from debias_nli.experiments.training import long_epochs
from debias_nli.experiments.training.config import make_config
from debias_nli.experiments.training.epochs import History
from debias_nli.experiments.training.fitting import make_loaders, train_model
from debias_nli.methods.registry import make_methods

SMALL = {"vectors": "learned", "dim": 16, "head": "linear", "epochs": 2, "batch_size": 64, "precision": "fp32"}


@pytest.fixture(autouse=True)
def saved_at_every_step(monkeypatch):
    monkeypatch.setattr(long_epochs, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(long_epochs, "_TRAINING_PER_SAVING", 0)


@pytest.fixture
def stopped_and_repeated(monkeypatch):
    "Stops `train` at an epoch and batch, and calls it again. Gives its result, and where it began."

    def call(train, stop):
        seen = []

        def interrupt(callback):
            if (callback.epoch, callback.iter) == stop:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(History, "before_backward", interrupt, raising=False)
            with pytest.raises(KeyboardInterrupt):
                train()
            patch.setattr(History, "before_backward", lambda callback: seen.append((callback.epoch, callback.iter)))
            return train(), seen[0]

    return call


@pytest.fixture
def resumes_from(small_corpus, stopped_and_repeated, tmp_path):
    "Where a stopped run began again, once its model and history are found to be the unbroken run's."

    def call(methods, stop=(1, 3), **options):
        config = make_config(SMALL | options)
        dls = make_loaders(config, small_corpus, device="cpu")

        def train(checkpoint=tmp_path / "checkpoint"):
            made = methods()
            for method in made:
                method.teacher_probabilities = np.full((dls.train.n, 3), 1 / 3)
            return train_model(config, dls, 0, made, checkpoint=checkpoint)

        (resumed, began), unbroken = stopped_and_repeated(train, stop), train(None)
        assert np.array_equal(resumed(small_corpus["dev"]), unbroken(small_corpus["dev"]))
        for ours, theirs in zip(resumed.metadata["history"], unbroken.metadata["history"], strict=True):
            assert ours | {"seconds": 0} == theirs | {"seconds": 0}
        assert [file.name for file in tmp_path.glob("*checkpoint")] == ["checkpoint"]
        return began

    return call


def named(name, options=None):
    return lambda: list(make_methods(name, options).values())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adversarial", {}),
        ("adversarial", {"adversarial.updates": "heads-first"}),
        ("poe-reweight", {"poe-reweight.schedule": "rise"}),
        ("learned-mixin", {}),
        ("confidence+focal", {}),
        ("erase-layer", {}),
        ("recommended+closed-form+filter", {}),
    ],
    ids=str,
)
def test_each_method(name, options, resumes_from):
    assert resumes_from(named(name, options)) == (1, 3)


def test_rewrites(resumes_from, parser):
    assert resumes_from(named("rewrites")) == (1, 3)


def test_a_transformer_with_dropout_in_its_first_epoch(resumes_from, tiny_electra):
    options = {"model": str(tiny_electra), "vectors": None, "dim": None, "head": None}
    assert resumes_from(named("recommended"), (0, 3), **options) == (0, 3)


@pytest.mark.parametrize("options", [{"schedule": "plateau", "optimizer": "sgd"}, {"precision": "bf16"}], ids=str)
def test_other_recipes(options, resumes_from):
    assert resumes_from(named("adversarial"), **options) == (1, 3)


def test_gradients_that_are_being_gathered_are_not_lost(resumes_from):
    assert resumes_from(named("baseline"), accumulate=2) == (1, 2)


def test_a_state_from_the_epoch_before_is_passed_over(resumes_from):
    assert resumes_from(named("baseline"), (1, 0)) == (1, 0)


@dataclass(eq=False, repr=False)
class Fading(Method):
    acts = "penalty"

    def before_train(self):
        self.weight = 1.0

    def before_backward(self):
        self.weight *= 0.5
        self.learn.loss_grad = self.loss_grad + self.weight * self.pred.square().mean()


class NamedFading(Method):
    running_state = ("weight",)
    before_train, before_backward = Fading.before_train, Fading.before_backward


class HidesItsBases(ClosedFormAdversary):
    running_state = ()


class HasAnUnnamedBase(Fading):
    running_state = ()


class Noisy(Method):
    "Draws from every generator, in its loader too, and keeps one tensor under two names."

    running_state = ("last", "same")

    def before_train(self):
        self.last = self.same = torch.zeros(())
        self.dl.after_batch = lambda batch: (batch[0] * (torch.rand(batch[0].shape) < 0.9), *batch[1:])

    def before_backward(self):
        self.learn.loss_grad = self.loss_grad * (random.gauss(1, 0.1) + np.random.normal(0, 0.1) + self.last)

    def after_batch(self):
        self.last = self.same = self.pred.detach().mean().abs()


@pytest.mark.parametrize(
    ("method", "batch"), [(Fading, 0), (HasAnUnnamedBase, 0), (NamedFading, 3), (HidesItsBases, 3)]
)
def test_a_users_method_has_to_name_its_state(method, batch, resumes_from):
    assert resumes_from(lambda: [method()]) == (1, batch)


def test_a_users_random_numbers_and_hooks(resumes_from, tiny_electra):
    options = {"model": str(tiny_electra), "vectors": None, "dim": None, "bi_encoder": True}
    assert resumes_from(lambda: [Noisy()], (0, 3), **options) == (0, 3)


def test_a_damaged_state_costs_only_its_epoch(resumes_from, tmp_path):
    def cut_short():
        for file in tmp_path.glob("within-*"):
            file.write_bytes(file.read_bytes()[:-10])
        return []

    assert resumes_from(cut_short) == (1, 0)


def test_a_state_that_cannot_be_saved_is_named(resumes_from):
    class Listing(Method):
        running_state, seen = ("seen",), [np.zeros(2)]

    with pytest.raises(InputError, match=r"^Listing\.seen is a list, but running_state"):
        resumes_from(lambda: [Listing()])


def test_a_run_says_where_it_resumes_and_leaves_no_state(small_corpus, stopped_and_repeated, tmp_path, capsys):
    def train():
        return run(small_corpus, methods="baseline", seeds=[0], probe_rows=0, out=tmp_path / "run", **SMALL)

    assert stopped_and_repeated(train, (0, 3))[1] == (0, 3)
    assert "through epoch 1" in capsys.readouterr().err
    assert not list(tmp_path.rglob("within-*"))
