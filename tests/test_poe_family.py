import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelFitException
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from torch import nn

from debias_nli import (
    ConfidenceRegularization,
    Focal,
    GradientReversal,
    InputError,
    LearnedMixin,
    ProductOfExperts,
    Reweight,
    nli_learner,
    poe_learner,
)
from debias_nli.methods.confidence import confidence_loss
from debias_nli.methods.focal import focal_loss
from debias_nli.methods.learned_mixin import learned_mixin_loss
from debias_nli.methods.poe import poe_loss
from debias_nli.methods.reweight import reweighted_loss
from debias_nli.methods.steps import Accumulate, SeedEachEpoch

rng = np.random.default_rng(0)
EXPERT, TEACHER = rng.dirichlet([1, 1, 1], size=(2, 200))
GIVEN = {"expert_probabilities": EXPERT, "prior": np.full(3, 1 / 3)}


class FirstLoss(Callback):
    order = -1

    def after_pred(self):
        self.logits = self.pred.detach().double()

    def before_backward(self):
        self.seen = self.logits.softmax(dim=1).numpy(), self.rows.numpy(), self.y.numpy(), self.loss_grad.item()
        raise CancelFitException


def first_loss(dls, *methods):
    watch = FirstLoss()
    nli_learner(dls, dim=8, cbs=methods).fit(1, cbs=watch)
    return watch.seen


def gold(probabilities, labels):
    return probabilities[np.arange(len(labels)), labels]


def product(model, expert, strength):
    joint = model * expert**strength
    return joint / joint.sum(axis=1, keepdims=True)


def paper_weights(power):
    weights = [1 / (max(row) ** power + 1e-8) for row in EXPERT]
    return np.array(weights) / (sum(weights) / len(weights))


def test_reweighting_is_equations_four_to_seven(small_dls):
    model, rows, labels, loss = first_loss(small_dls, Reweight(1.5, **GIVEN))
    assert loss == pytest.approx(np.mean(paper_weights(1.5)[rows] * -np.log(gold(model, labels))), rel=1e-5)


def test_the_product_divides_the_prior_out(small_dls):
    prior = np.array([0.7, 0.2, 0.1])
    model, rows, labels, loss = first_loss(small_dls, ProductOfExperts(0.7, expert_probabilities=EXPERT, prior=prior))
    assert loss == pytest.approx(-np.log(gold(product(model, EXPERT[rows] / prior, 0.7), labels)).mean(), rel=1e-5)


def test_focal_weights_have_mean_one_over_the_dataset(small_dls):
    model, rows, labels, loss = first_loss(small_dls, Focal(2, **GIVEN))
    weights = (1 - gold(EXPERT, small_dls.train_ds.targets.numpy())) ** 2
    assert loss == pytest.approx(np.mean(weights[rows] / weights.mean() * -np.log(gold(model, labels))), rel=1e-5)


def test_confidence_distils_the_flattened_teacher(small_dls):
    model, rows, labels, loss = first_loss(small_dls, ConfidenceRegularization(TEACHER, **GIVEN))
    soft = product(1, TEACHER[rows], 1 - gold(EXPERT[rows], labels)[:, None])
    assert loss == pytest.approx(-(soft * np.log(model)).sum(axis=1).mean(), rel=1e-5)


def test_learned_mixin_is_a_gated_product_with_an_entropy_penalty(small_dls):
    mixin = LearnedMixin(0.3, **GIVEN)
    model, rows, labels, loss = first_loss(small_dls, mixin)
    trust = mixin.trust.detach().numpy()
    scaled = product(1, EXPERT[rows], trust)
    entropy = -(scaled * np.log(scaled)).sum(axis=1).mean()
    assert loss == pytest.approx(
        -np.log(gold(product(model, EXPERT[rows], trust), labels)).mean() + 0.3 * entropy, rel=1e-5
    )


def test_two_losses_combine_in_either_order(small_dls):
    for step in (1, -1):
        methods = [ProductOfExperts(1, **GIVEN), Reweight(2, **GIVEN)][::step]
        model, rows, labels, loss = first_loss(small_dls, *methods)
        expected = paper_weights(2)[rows] * -np.log(gold(product(model, EXPERT[rows], 1), labels))
        assert loss == pytest.approx(expected.mean(), rel=1e-5)


def weights_after(dls, *cbs):
    torch.manual_seed(0)
    learn = nli_learner(dls, dim=8, head="linear", cbs=[*cbs, SeedEachEpoch(0)])
    learn.fit(1)
    return nn.utils.parameters_to_vector([*learn.model.encoder.parameters(), *learn.model.head.parameters()])


@pytest.mark.parametrize("method", [ProductOfExperts, Reweight, Focal])
def test_zero_strength_is_the_baseline(small_dls, method):
    baseline = weights_after(small_dls)
    torch.testing.assert_close(weights_after(small_dls, method(0, **GIVEN)), baseline)
    assert not torch.allclose(weights_after(small_dls, method(1, **GIVEN)), baseline, atol=1e-4)


def test_accumulation_does_not_change_a_reweighted_adversarial_step(small_dls):
    def cut_into(batches):
        dls = small_dls.with_data([small_dls.train_ds.pairs, small_dls.valid_ds.pairs])
        dls.train.bs, dls.train.sort = 64 // batches, False
        return weights_after(dls, Reweight(3, **GIVEN), GradientReversal(2), Accumulate(batches))

    torch.testing.assert_close(cut_into(4), cut_into(1), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_losses_stay_finite_in_half_precision_with_a_certain_expert(dtype):
    logits = (30 * torch.randn(6, 3)).to(dtype).requires_grad_()
    certain, labels = torch.eye(3, dtype=dtype).repeat(2, 1), torch.tensor([0, 1, 2, 1, 2, 0])
    gate = torch.tensor([-50, 0, 50] * 2, dtype=dtype, requires_grad=True)
    for loss in (
        poe_loss(logits, certain, labels),
        focal_loss(logits, certain, labels, power=0.5),
        confidence_loss(logits, certain, labels, certain),
        learned_mixin_loss(logits, certain, labels, gate),
        reweighted_loss(logits, torch.ones(6, dtype=dtype), labels),
    ):
        gradients = torch.autograd.grad(loss, [logits, gate], materialize_grads=True)
        assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients)


def test_validation_uses_the_model_alone(small_dls):
    learn = poe_learner(small_dls, strength=5, expert_probabilities=EXPERT, dim=8)
    learn.fit(1)
    probabilities = torch.tensor(learn.to_predictor()(small_dls.valid_ds.pairs))
    expected = F.nll_loss(probabilities.log(), small_dls.valid_ds.targets).item()
    assert learn.final_record[1] == pytest.approx(expected, rel=1e-4)


def test_the_product_works_on_a_users_own_loaders():
    items = [(torch.randn(4), torch.tensor(row % 3), row) for row in range(200)]
    dls = DataLoaders(DataLoader(items, bs=50, shuffle=True), DataLoader(items, bs=50))
    dls.n_inp, watch = 1, FirstLoss()
    Learner(dls, nn.Linear(4, 3), nn.CrossEntropyLoss(), cbs=[ProductOfExperts(1, **GIVEN), watch]).fit(1)
    model, rows, labels, loss = watch.seen
    assert loss == pytest.approx(-np.log(gold(product(model, EXPERT[rows], 1), labels)).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("expert", "message"), [(EXPERT[:50], "for 200 training pairs"), (np.log(EXPERT), "not logits")]
)
def test_unusable_expert_probabilities_are_refused(small_dls, expert, message):
    with pytest.raises(InputError, match=message) as refusal:
        poe_learner(small_dls, expert_probabilities=expert, dim=8).fit(1)
    assert str(refusal.value).startswith("expert_probabilities")
