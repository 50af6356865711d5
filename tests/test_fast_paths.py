"""Each fast path equals the plain one, on whole models."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.learner import AvgSmoothLoss, Learner

from debias_nli import GradientReversal, nli_dataloaders, nli_learner
from debias_nli.methods.learner import sgd
from debias_nli.methods.steps import SeedEachEpoch
from debias_nli.models import unpadded
from debias_nli.models.bi_encoder import infersent
from debias_nli.models.encoders import POOLINGS


def sentences(count, words=4):
    lengths = torch.randint(1, 12, (count, 1))
    return torch.randint(1, words, (count, 12)) * (torch.arange(12) < lengths)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("dim, bidirectional", [(7, True), (520, False)])
@pytest.mark.parametrize("count", [1, 40])
def test_the_prefix_tree_gives_the_gradients_of_dense_batches(pooling, dim, bidirectional, count):
    torch.manual_seed(0)
    model = infersent(4, dim=dim, bidirectional=bidirectional, pooling=pooling, head="linear", difference="signed")
    batch, found = (sentences(count), sentences(count)[:, :7]), []
    for model.encoder.fast in (True, False):
        logits = model(*batch)
        found.append((logits, torch.autograd.grad(logits.square().mean(), model.parameters())))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["bilstm", "cross-encoder"])
def test_training_ends_at_the_same_weights(small_corpus, tiny_electra, family):
    dls = nli_dataloaders(
        small_corpus, model=family if family == "bilstm" else tiny_electra, batch_size=50, device="cpu"
    )
    start, found = nli_learner(dls, dim=8, head="linear").model, []
    for fast in (True, False):
        model = copy.deepcopy(start)
        for module in model.modules():
            module.fast, module.p = fast, 0
        torch.manual_seed(0)
        cbs = [SeedEachEpoch(0), *[GradientReversal(2, width=8)] * (family == "bilstm")]
        nli_learner(dls, model, opt_func=sgd, cbs=cbs).fit(1, 0.1)
        found.append(model.state_dict())
    torch.testing.assert_close(*found)
    assert any(not torch.equal(found[0][name], weight) for name, weight in start.state_dict().items())


def test_hooks_inside_an_encoder_see_whole_batches(small_corpus, tiny_electra):
    lstm, shapes = infersent(4, dim=6, bidirectional=False), []
    lstm.encoder.embedding.register_forward_hook(lambda *call: shapes.append(call[-1].shape))
    lstm(sentences(3), sentences(3)[:, :5])
    assert shapes == [(3, 12, 6), (3, 5, 6)]

    dls = nli_dataloaders(small_corpus, model=tiny_electra, batch_size=4, device="cpu")
    model, (ids, segments, _) = nli_learner(dls).model, dls.one_batch()
    model.classifier.electra.encoder.layer[-1].register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    model(ids, segments)
    assert shapes[-1] == (*ids.shape, 32)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_gradient_penalty_and_torch_func_agree_with_dense_batches(pooling):
    torch.manual_seed(0)
    model, batch, found = infersent(4, dim=6, pooling=pooling, head="stacked"), (sentences(5), sentences(5)), []
    for model.encoder.fast in (False, True):
        first = torch.autograd.grad(model(*batch).square().sum(), model.parameters(), create_graph=True)
        found.append(torch.autograd.grad(sum(part.square().sum() for part in first), model.parameters()))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    gradient = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, batch).square().sum())
    torch.testing.assert_close(tuple(gradient(dict(model.named_parameters())).values()), first)
    assert model(batch[0][:0], batch[1][:0]).shape == (0, 3)


@pytest.mark.filterwarnings("ignore")
def test_a_traced_or_adapted_transformer_is_run_as_it_is(small_corpus, tiny_electra):
    dls = nli_dataloaders(small_corpus, model=tiny_electra, batch_size=8, device="cpu")
    model, (ids, segments, _) = nli_learner(dls).model.eval(), dls.one_batch()
    expected, short = model(ids, segments), ids.masked_fill(torch.arange(ids.shape[1]) > 2, model.pad_id)
    torch.testing.assert_close(torch.jit.trace(model, (short, segments))(ids, segments), expected)

    output = model.classifier.electra.encoder.layer[0].output
    output.__class__ = type("Adapter", (type(output),), {"forward": lambda _, update, states: -states})
    assert not torch.allclose(model(ids, segments), expected, atol=1e-5)


def test_a_bi_encoders_prepared_mask_is_the_plain_one(small_corpus, tiny_electra):
    dls = nli_dataloaders(small_corpus, model=tiny_electra, bi_encoder=True, batch_size=8, device="cpu")
    encoder, ids = nli_learner(dls).model.encoder.eval(), dls.one_batch()[0]
    ids[0, 3:] = encoder.pad_id
    with encoder.transformer.register_forward_hook(lambda *call: None):
        plain = encoder(ids)
    torch.testing.assert_close(encoder(ids), plain)


def test_callbacks_hear_what_fastai_would_tell_them(small_dls):
    def heard(make):
        events = []

        class Everything(Callback):
            order = 5

            def __call__(self, name):
                events.append(name)

        class Early(Callback):
            def after_pred(self):
                events.append("early")

        given = Callback(after_loss=lambda _: events.append("given"))
        make(
            small_dls,
            infersent(len(small_dls.tokenizer.words), dim=4),
            loss_func=F.cross_entropy,
            cbs=[Everything(), Early(), given],
        ).fit(1)
        return events

    assert heard(nli_learner) == heard(Learner) and {"early", "given", "after_step"} <= set(heard(nli_learner))


def test_the_recorded_losses_are_fastais(small_dls):
    found = []
    for ours in (True, False):
        torch.manual_seed(0)
        learn = nli_learner(small_dls, dim=8, cbs=SeedEachEpoch(0))
        learn.recorder.smooth_loss = learn.recorder.smooth_loss if ours else AvgSmoothLoss()
        learn.fit(2)
        found.append((type(learn.recorder.smooth_loss), np.array(learn.recorder.losses)))
    assert found[0][0] is not found[1][0] and found[0][1] == pytest.approx(found[1][1], abs=1e-5)


def test_one_very_common_premise_does_not_fill_batches(small_corpus):
    train = small_corpus["train"].assign(premise=["A nurse is singing.", "A pilot is singing."] * 100)
    dls = nli_dataloaders(small_corpus | {"train": train}, batch_size=100, device="cpu")
    assert all(len(premises.unique(dim=0)) == 2 for premises, *_ in dls.train)


@pytest.mark.parametrize(
    "changed",
    [lambda block, update, states: states, lambda block, update, states: states * torch.nan, None],
    ids=["other sums", "NaN", "an error"],
)
def test_the_unpadded_pass_steps_aside_if_it_differs(small_corpus, tiny_electra, monkeypatch, capsys, changed):
    def model():
        torch.manual_seed(0)
        return nli_learner(nli_dataloaders(small_corpus, model=str(tiny_electra), device="cpu")).to_predictor()

    sound = model()
    expected = sound(small_corpus["test"])
    monkeypatch.setattr(unpadded, "_add_and_norm", changed)
    wary = model()
    assert sound.model.fast and not wary.model.fast and "its own is used" in capsys.readouterr().err
    assert wary(small_corpus["test"]) == pytest.approx(expected, abs=1e-5)


def last_attention(classifier):
    return classifier.base_model.encoder.layer[-1].attention.self


def with_layered_values(classifier, ids):
    width = classifier.config.hidden_size
    last_attention(classifier).value = torch.nn.Sequential(torch.nn.Linear(width, 4), torch.nn.Linear(4, width))


def with_hook_of_transformers(classifier, ids):
    classifier.requires_grad_(False).enable_input_require_grads()


def with_hook_on_values(classifier, ids):
    def doubled(module, inputs, output):
        return 2 * output

    doubled.__module__ = "transformers.integrations"  # Anybody else's hook turns the whole fast pass off
    last_attention(classifier).value.register_forward_hook(doubled)


CHANGES = {
    "a hook of transformers on the values": with_hook_on_values,
    "layered values": with_layered_values,
    "keys without a bias": lambda classifier, ids: setattr(last_attention(classifier).key, "bias", None),
    "a hook of transformers on the words": with_hook_of_transformers,
    "a row of only padding": lambda classifier, ids: ids[0].fill_(classifier.config.pad_token_id),
    "double weights": lambda classifier, ids: classifier.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_transformer_answers_as_in_its_own_pass(small_corpus, tiny_electra, change):
    dls = nli_dataloaders(small_corpus, model=tiny_electra, device="cpu")
    model, (ids, segments, _), found = nli_learner(dls).model.eval(), dls.one_batch(), []
    CHANGES[change](model.classifier, ids)
    assert unpadded.runs_unpadded(model.classifier)
    for model.fast in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=change == "double weights"):
            found.append(model(ids, segments))
        assert found[-1].requires_grad
    torch.testing.assert_close(*found)


def test_the_word_table_can_be_swapped_after_a_step(small_corpus, tiny_electra):
    dls = nli_dataloaders(small_corpus, model=tiny_electra, device="cpu")
    model = nli_learner(dls).model
    model(*dls.one_batch()[:2]).sum().backward()
    table = model.classifier.get_input_embeddings().weight
    torch.utils.swap_tensors(table, torch.nn.Parameter(torch.zeros_like(table)))
    assert not table.any()
