"""Products through NumPy and oneDNN, on whole models. They are forced here, so that any processor tests them."""

import copy
import itertools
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


@pytest.fixture(params=["_by_numpy", "_by_onednn"])
def lent(monkeypatch, request):
    if request.param == "_by_onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 1)
    with one_thread(), patch.object(products, request.param, wraps=getattr(products, request.param)) as library:
        monkeypatch.setattr(products, "_best_here", lambda: library)
        yield library


def loaders(corpus, family, checkpoint):
    model = family if family == "bilstm" else checkpoint
    return nli_dataloaders(corpus, model=model, bi_encoder=family == "bi-encoder", batch_size=50, device="cpu")


@pytest.mark.parametrize("family", ["bilstm", "cross-encoder", "bi-encoder"])
def test_training_and_predicting_end_as_they_do_in_torch(small_corpus, tiny_electra, family, lent, monkeypatch):
    dls = loaders(small_corpus, family, tiny_electra)
    start, found = nli_learner(dls, dim=8, head="linear").model, []
    for is_on in (True, False):
        monkeypatch.setattr(products, "_best_here", lambda is_on=is_on: lent if is_on else None)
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
    assert not lent.called


def test_only_onednn_is_lent_to_on_two_threads_and_only_while_it_is_enabled(lent, monkeypatch):
    torch.set_num_threads(2)
    model, inputs = infersent(4, dim=8), torch.randint(1, 4, (2, 5, 6))
    with monkeypatch.context() as patched:
        patched.setattr(torch.backends.mkldnn, "enabled", False)
        model(*inputs)
    assert not lent.called
    model(*inputs)
    assert lent.called == (lent is products._by_onednn)


@pytest.mark.parametrize(
    ("processor", "instructions", "library"),
    [("AMD EPYC", "AVX512", "_by_onednn"), ("AMD EPYC", "AVX2", "_by_numpy"), ("Intel Xeon", "AVX512", None)],
)
def test_the_library_follows_the_processor(monkeypatch, processor, instructions, library):
    monkeypatch.setattr(products, "processor_name", lambda: processor)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    for backend in (torch.backends.mkl, torch.backends.mkldnn):
        monkeypatch.setattr(backend, "is_available", lambda: True)
    monkeypatch.setattr(np, "show_config", lambda _: {"Build Dependencies": {"blas": {"name": "scipy-openblas"}}})
    assert products._best_here.__wrapped__() is vars(products).get(library)


def test_every_layout_gives_the_same_product(lent):
    def layouts(rows, columns):
        yield from (torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows, 1).expand(-1, columns))
        yield torch.randn(rows + 2, 2 * columns)[2:, ::2]
        yield torch.randn(rows + 2, columns)[2:]

    for rows, inner, columns in [(5, 4, 6), (1, 4, 6), (5, 1, 6), (5, 4, 1), (1, 1, 1)]:
        for left, right in itertools.product(layouts(rows, inner), layouts(inner, columns)):
            bias = torch.randn(2 * columns)[::2]
            exact = left.double() @ right.double() + bias
            torch.testing.assert_close(products.linear(left, right.T, bias), exact.float())
    assert lent.call_count == 125


@pytest.mark.parametrize("lent", ["_by_numpy"], indirect=True)
def test_numpy_keeps_to_one_thread_and_overflows_quietly(lent):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}

    if not threads():
        pytest.skip("this NumPy has no OpenBLAS")
    seen, huge = [], torch.full((3, 3), 1e30)
    matmul = patch("numpy.matmul", wraps=np.matmul, side_effect=lambda *_, **__: seen.append(threads()) or DEFAULT)
    with matmul, threadpool_limits(2, "blas"), warnings.catch_warnings(action="error"):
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


def test_sizes_that_do_not_match_are_named(lent):
    for multiply in (products.product, products.linear):
        with pytest.raises(RuntimeError, match="5x4 and 6x6"):
            multiply(torch.ones(5, 4), torch.ones(6, 6))


@pytest.mark.parametrize("lent", ["_by_onednn"], indirect=True)
def test_onednn_is_given_few_shapes(lent):
    weights = torch.randn(3, 4)
    for count in range(257, 321):
        rows = torch.randn(count, 4)
        torch.testing.assert_close(products.linear(rows, weights), rows @ weights.T)
    assert {len(call.args[0]) for call in lent.call_args_list} == {288, 320}
