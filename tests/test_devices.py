"""What can be checked of the GPU path without a GPU, and the same on one when there is one."""

import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback, CancelBackwardException
from fastai.optimizer import OptimWrapper
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from debias_nli import InputError, load_predictor, nli_dataloaders, out_of_fold
from debias_nli.data.batches import PairLoader
from debias_nli.devices import pick_device, pick_precision
from debias_nli.experiments.training import team
from debias_nli.experiments.training.config import make_config
from debias_nli.experiments.training.epochs import History, Resume
from debias_nli.experiments.training.fitting import make_learner
from debias_nli.methods import other_premises
from debias_nli.methods.erase import EraseLayer
from debias_nli.methods.expert_loss import ExpertLoss
from debias_nli.methods.registry import make_methods
from debias_nli.methods.steps import Float16

METHODS = ["baseline", "adversarial+poe+poe-reweight", "learned-mixin+focal"]
FAMILIES = ["bilstm", "cross-encoder", "bi-encoder"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class NoTransfers(TorchDispatchMode):
    """Refuses any operation that mixes the host's tensors with the device's."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs, result)) if getattr(leaf, "ndim", 0)}
        assert len(devices) <= 1, f"{operation} moves data between {devices}"
        return result


class WatchSecondStep(Callback):
    """The first step may set things up. The second, with the cutting of its batch, runs under `watch`."""

    order, finished = 100, False

    def __init__(self, watch):
        self.watch = watch

    def after_batch(self):
        if self.iter == 0:
            self.stack.enter_context(self.watch)
        else:
            self.finished = True
            raise KeyboardInterrupt

    def fit(self, learn):
        with ExitStack() as self.stack, learn.no_bar(), pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=self)
        assert self.finished


def learner(corpus, family, method, checkpoint, device="cpu", **options):
    model = family if family == "bilstm" else str(checkpoint)
    config = make_config({"model": model, "precision": "fp32", "clip": 1} | options)
    methods = make_methods(
        method.removeprefix("adversarial+") if family == "cross-encoder" else method, {"adversarial.width": 8}
    )
    for each in methods.values():
        if isinstance(each, ExpertLoss):
            each.expert_probabilities, each.prior = out_of_fold(corpus["train"], folds=2), [0.3, 0.3, 0.4]
    dls = nli_dataloaders(corpus, model=model, bi_encoder=family == "bi-encoder", batch_size=40, device="cpu")
    dls.device = torch.device(device)
    return make_learner(config, dls, 0, methods.values()).add_cb(History("test"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_neither_reads_from_the_device_nor_copies_to_it(small_corpus, tiny_electra, family, method):
    # Meta tensors have no values, so `.item()`, `if tensor` and `.cpu()` all raise.
    learn = learner(small_corpus, family, method, tiny_electra, "meta")
    learn.opt_func = partial(OptimWrapper, opt=torch.optim.AdamW)  # The fused one refuses meta tensors
    WatchSecondStep(NoTransfers()).fit(learn)


@pytest.mark.parametrize("slip", [lambda loss: loss.item(), lambda loss: torch.ones(2).to(loss.device)])
def test_the_watch_catches_a_slip(small_corpus, slip):
    learn = learner(small_corpus, "bilstm", "baseline", None, "meta")
    learn.opt_func = partial(OptimWrapper, opt=torch.optim.AdamW)
    learn.add_cb(Callback(after_loss=lambda self: slip(self.loss)))
    with pytest.raises((RuntimeError, AssertionError), match="meta"):
        WatchSecondStep(NoTransfers()).fit(learn)


class ZeroGradients(Callback):
    """Autograd needs a driver to go back through CUDA tensors, even fake ones. The meta test covers that part."""

    def before_backward(self):
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        raise CancelBackwardException


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_step_under_fake_cuda(small_corpus, tiny_electra, family, monkeypatch):
    monkeypatch.setattr(FakeTensor, "as_subclass", lambda tensor, kind: tensor)
    # PyTorch's iterator draws a seed as it starts, which would be fake too.
    monkeypatch.setattr(PairLoader, "__iter__", lambda loader: loader.create_batches(loader.get_idxs()))
    learn = learner(small_corpus, family, METHODS[1], tiny_electra).add_cb(ZeroGradients())
    with FakeTensorMode(allow_non_fake_inputs=True), torch.backends.cudnn.flags(enabled=False):
        for module in learn.model.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                moved = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")
                setattr(module, name, torch.nn.Parameter(moved) if isinstance(tensor, torch.nn.Parameter) else moved)
        learn.loss_func = torch.nn.CrossEntropyLoss()  # fastai's casts its inputs to a class that cannot be fake
        learn.dls.device, learn.model.to = torch.device("cuda:0"), lambda device: None  # Fakes cannot be moved
        WatchSecondStep(NoTransfers()).fit(learn)
        assert learn.loss.is_cuda


def gradients(learn):
    found = []
    learn.add_cb(
        Callback(
            after_backward=lambda self: found.extend(
                p.grad.cpu() for p in self.model.parameters() if p.grad is not None
            )
        )
    )
    for module in learn.model.modules():
        module.p = 0
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 0)
    return torch.cat([part.flatten() for part in found])


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_on_a_cpu_gives_nearly_the_same_gradients(small_corpus, tiny_electra, family):
    full, half = (
        gradients(learner(small_corpus, family, METHODS[1], tiny_electra, precision=precision, clip=0))
        for precision in ("fp32", "bf16")
    )
    assert torch.cosine_similarity(full, half, dim=0) > 0.99 and not torch.equal(full, half)


def test_float16_skips_a_step_whose_gradients_overflow(small_corpus):
    learn = learner(small_corpus, "bilstm", "baseline", None).add_cb(Float16())
    weight = learn.model.head.weights[0]
    before, hook = weight.detach().clone(), weight.register_hook(lambda gradient: gradient * torch.inf)
    learn.fit(1)
    assert torch.equal(weight, before) and learn.float16.scaler.get_scale() < 2**16
    hook.remove()
    learn.fit(1)
    assert weight.isfinite().all() and not torch.equal(weight, before)
    assert not hasattr(learn.to_fp32(), "float16")


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_gives_the_gradients_of_the_cpu(small_corpus, tiny_electra, family):
    host, device = (gradients(learner(small_corpus, family, METHODS[1], tiny_electra, on)) for on in ("cpu", "cuda"))
    assert torch.cosine_similarity(host, device, dim=0) > 0.999


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_on_cuda_never_synchronises(small_corpus, tiny_electra, family, precision):
    class NoSynchronising:
        def __enter__(self):
            torch.cuda.set_sync_debug_mode("error")

        def __exit__(self, *error):
            torch.cuda.set_sync_debug_mode("default")

    learn = learner(small_corpus, family, METHODS[1], tiny_electra, "cuda", precision=precision)
    WatchSecondStep(NoSynchronising()).fit(learn)


def test_cards_that_the_driver_cannot_use_are_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto").type != "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pick_device("auto").type == "cuda"


def test_resuming_keeps_the_loss_scale(small_corpus, tmp_path):
    def scale_after(epochs, overflow):
        learn = learner(small_corpus, "bilstm", "baseline", None).add_cbs([Float16(), Resume(tmp_path / "epochs")])
        learn.model.head.weights[0].register_hook(lambda gradient: gradient * (torch.inf if overflow else 1))
        learn.fit(epochs)
        return learn.float16.scaler.get_scale()

    lowered = scale_after(1, True)
    assert scale_after(2, False) == lowered < 2**16


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_loss_that_overflows_in_half_precision_suggests_full(small_corpus, precision):
    learn = learner(small_corpus, "bilstm", "baseline", None, precision=precision)
    learn.model.head.weights[0].data.fill_(torch.inf)
    with pytest.raises(InputError, match="The loss became") as caught:
        learn.fit(1)
    assert ("precision='fp32'" in str(caught.value)) == (precision == "bf16")


def test_running_out_of_gpu_memory(small_corpus, tmp_path, monkeypatch):
    predictor, pairs = learner(small_corpus, "bilstm", "baseline", None).to_predictor(), small_corpus["test"]
    expected, room = predictor(pairs), 7
    predictor.save(tmp_path / "model")

    def fill(module, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    predictor.model.register_forward_pre_hook(fill)
    assert predictor(pairs) == pytest.approx(expected, abs=1e-6)
    room = 0
    with pytest.raises(InputError, match="out of memory on a single pair"):
        predictor(pairs)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: fill(module, [[0]]))
    with pytest.raises(InputError, match="too little free memory"):
        load_predictor(tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "method"),
    [("cross-encoder", "recommended"), ("bilstm", "recommended"), ("bilstm", "closed-form"), ("bilstm", "erase-layer")],
)
def test_nor_does_a_step_of_the_other_methods(small_corpus, tiny_electra, family, method, monkeypatch):
    # Before its steps, erase-layer reads values, which meta tensors do not have.
    monkeypatch.setattr(EraseLayer, "_plain_encodings", lambda self, pairs: torch.randn(len(pairs), 8))
    monkeypatch.setattr(EraseLayer, "before_fit", lambda self: None)
    monkeypatch.setattr(EraseLayer, "after_create", lambda self: None)
    monkeypatch.setattr(torch, "autocast", lambda *given, **named: nullcontext())  # There is none for meta
    learn = learner(small_corpus, family, method, tiny_electra, "meta", **{"dim": 8} if family == "bilstm" else {})
    learn.opt_func = partial(OptimWrapper, opt=torch.optim.AdamW)
    tokenised, tokenise = [], type(learn.dls.tokenizer).__call__
    monkeypatch.setattr(type(learn.dls.tokenizer), "__call__", lambda *given: tokenised.append(1) or tokenise(*given))
    WatchSecondStep(NoTransfers()).fit(learn)
    assert len(tokenised) == (family == "cross-encoder")


def test_pairs_made_ahead_are_those_made_at_each_step(small_corpus, tiny_electra):
    data = nli_dataloaders(small_corpus, model=str(tiny_electra), device="cpu").train_ds
    batches = torch.randperm(len(data))[:19].split(9)
    ahead = other_premises._made_ahead(data, batches, torch.device("cpu"))
    for number, rows in enumerate(batches):
        texts = other_premises._made_texts(data.pairs, rows, len(rows) // 2)
        torch.testing.assert_close(ahead(number), data.tokenizer(texts).batch(texts.index.to_numpy()))


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "fp16"), ((8, 0), "bf16"), ((9, 0), "bf16")])
def test_a_transformer_gets_bfloat16_where_the_card_has_it(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert pick_precision("auto", torch.device("cuda")) == expected
    assert pick_precision("auto", torch.device("cuda"), lstm=True) == "fp16"


@pytest.mark.parametrize("family", ["cross-encoder", "bi-encoder"])
def test_the_first_deberta_trains_in_half_precision(small_corpus, tiny_electra, tmp_path, family):
    from transformers import AutoConfig, AutoModel

    folder, sizes = shutil.copytree(tiny_electra, tmp_path / "model"), {"hidden_size": 16, "intermediate_size": 16}
    sizes |= {"vocab_size": AutoConfig.from_pretrained(folder).vocab_size, "pooler_hidden_size": 16}
    config = AutoConfig.for_model("deberta", num_hidden_layers=1, num_attention_heads=2, **sizes)
    AutoModel.from_config(config).save_pretrained(folder)
    half = gradients(learner(small_corpus, family, "baseline", folder, precision="bf16"))
    assert half.isfinite().all() and half.any()


def test_what_the_leader_sends_lands_on_each_followers_own_device(small_corpus):
    expert = learner(small_corpus, "bilstm", "baseline", None).to_predictor()
    sent = pickle.loads(pickle.dumps(team._Parcel([expert], torch.device("cpu"))))
    assert all(weight.is_meta for weight in sent.opened_on(torch.device("meta"))[0].model.parameters())
    assert (sent.opened_on(torch.device("cpu"))[0](small_corpus["test"]) == expert(small_corpus["test"])).all()


def test_running_out_of_memory_in_training_is_named(cli, monkeypatch, tmp_path):
    def fill(*given, **named):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.Tensor, "backward", fill)
    status, _, said = cli("run", "--methods", "baseline", "--train-rows", 100, "--probe-rows", 0, "--out", tmp_path)
    assert status == 2 and "The GPU ran out of memory" in said and "--batch-size" in said


@pytest.mark.slow
def test_no_thread_goes_on_flushing_denormals():
    code = """
import torch
from debias_nli.devices import without_denormals
torch.set_num_threads(2)
with without_denormals():
    torch.ones(2**20) * 2
assert (torch.full([2**20], 1e-30) * 1e-10).count_nonzero() == 2**20
"""
    subprocess.run([sys.executable, "-c", code], check=True)
