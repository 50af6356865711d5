"""Products through NumPy, on whole models. They are forced here, so that any processor tests them."""

import copy
import warnings
from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from debias_nli import nli_dataloaders, nli_learner
from debias_nli.devices import one_thread
from debias_nli.methods.learner import sgd
from debias_nli.methods.steps import SeedEachEpoch
from debias_nli.models import products
from debias_nli.models.bi_encoder import infersent


@pytest.fixture
def lent(monkeypatch):
    monkeypatch.setattr(products, "_is_slow_in_mkl", lambda: True)
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 1)
    with one_thread(), patch("numpy.matmul", wraps=np.matmul) as matmul:
        yield matmul


def loaders(corpus, family, checkpoint):
    model = family if family == "bilstm" else checkpoint
    return nli_dataloaders(corpus, model=model, bi_encoder=family == "bi-encoder", batch_size=50, device="cpu")


@pytest.mark.parametrize("family", ["bilstm", "cross-encoder", "bi-encoder"])
def test_training_and_predicting_end_as_they_do_in_torch(small_corpus, tiny_electra, family, lent, monkeypatch):
    dls = loaders(small_corpus, family, tiny_electra)
    start, found = nli_learner(dls, dim=8, head="linear").model, []
    for is_on in (True, False):
        monkeypatch.setattr(products, "_is_slow_in_mkl", lambda is_on=is_on: is_on)
        learn = nli_learner(dls, copy.deepcopy(start), opt_func=sgd, cbs=SeedEachEpoch(0))
        lent.reset_mock()
        learn.fit(1, 0.1)
        assert lent.called == is_on
        lent.reset_mock()
        found.append((learn.model.state_dict(), learn.to_predictor()(small_corpus["test"])))
        assert lent.called == is_on
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert any(not torch.equal(found[0][0][name], weight) for name, weight in start.state_dict().items())


def test_a_gradient_can_be_differentiated_again(lent):
    torch.manual_seed(0)
    left, right, found = torch.randn(5, 4, requires_grad=True), torch.randn(4, 6, requires_grad=True), []
    for multiply in (products.product, torch.mm):
        first = torch.autograd.grad(multiply(left, right[:, ::2]).tanh().sum(), (left, right), create_graph=True)
        found.append(torch.autograd.grad(sum(part.square().sum() for part in first), (left, right)))
    torch.testing.assert_close(*found)
    assert lent.call_count > 3


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_it_steps_aside(small_corpus, tiny_electra, lent):
    dls = loaders(small_corpus, "cross-encoder", tiny_electra)
    learn, square = nli_learner(dls), torch.eye(4)
    learn.to_predictor().with_precision("bf16")(small_corpus["test"])
    products.product(square.double(), square.double())
    torch.func.grad(lambda matrix: products.product(matrix, square).sum())(square)
    learn.model.classifier.gradient_checkpointing_enable({"use_reentrant": False})
    learn.fit(1)
    torch.set_num_threads(2)
    infersent(4, dim=8)(*torch.randint(1, 4, (2, 5, 6)))
    assert not lent.called


def test_it_keeps_to_one_thread_and_overflows_quietly(lent):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}

    if not threads():
        pytest.skip("this NumPy has no OpenBLAS")
    seen, huge = [], torch.full((3, 3), 1e30)
    lent.side_effect = lambda *given, **named: seen.append(threads()) or DEFAULT
    with threadpool_limits(2, "blas"), warnings.catch_warnings(action="error"):
        assert products.product(huge, huge).isinf().all()
        assert seen == [{1}] and threads() == {2}


def test_operations_are_counted_and_gradients_batched(lent):
    left, right, many = torch.randn(5, 4, requires_grad=True), torch.randn(4, 6), torch.randn(3, 5, 6)
    with FlopCounterMode(display=False) as counter:
        products.product(left, right)
    assert counter.get_total_flops() == 2 * 5 * 4 * 6 and not lent.called
    (gradients,) = torch.autograd.grad(products.product(left, right), left, many, is_grads_batched=True)
    torch.testing.assert_close(gradients, many @ right.T)
    assert lent.called
