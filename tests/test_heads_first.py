"""`adversarial.updates heads-first`, against the released code's way of stepping."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.optimizer import Adam
from fastai.torch_core import set_seed
from torch import nn

from debias_nli import GradientReversal, nli_dataloaders, nli_learner, run
from debias_nli.messages import InputError
from debias_nli.methods.learner import sgd
from debias_nli.methods.steps import ClipEachModule, Float16
from debias_nli.models.bi_encoder import pair_features

RATE, STRENGTH, COUNT, CLIP = 0.5, 0.6, 3, 0.3


def linear_stack(heads, number):
    stack = nn.Sequential(*(nn.Linear(*weight.shape[1:]) for weight in heads.weights))
    for layer, weight, bias in zip(stack, heads.weights, heads.biases, strict=True):
        layer.load_state_dict({"weight": weight[number].T, "bias": bias[number, 0]})
    return stack


def step(module, loss):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, retain_graph=True)
    size = min(1, CLIP / (torch.cat([each.flatten() for each in gradients]).norm() + 1e-6))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.data -= RATE * size * gradient  # As old PyTorch did: the graph does not see the change


def one_step(corpus, updates, *more):
    """The learner after a step, and its encoder after the released one."""
    set_seed(0)
    dls = nli_dataloaders({name: pairs[:32] for name, pairs in corpus.items()}, vectors="learned", device="cpu")
    dls.train.drop_last, dls.train.bs = False, 32
    reversal = GradientReversal(COUNT, STRENGTH, width=8, spectators=1, updates=updates)
    learn = nli_learner(dls, dim=8, head="stacked", opt_func=sgd, cbs=[reversal, ClipEachModule(CLIP), *more])
    encoder, classifier = copy.deepcopy(learn.model.encoder), linear_stack(learn.model.head, 0)
    start = nn.utils.parameters_to_vector(encoder.parameters()).detach()
    adversaries = [linear_stack(reversal.teams["adversary"], number) for number in range(COUNT)]
    batch = next(iter(dls.train))
    premise, hypothesis, targets = encoder(batch[0]), encoder(batch[1]), batch[-1]
    task = F.cross_entropy(classifier(pair_features(premise, hypothesis)), targets)
    losses = [F.cross_entropy(adversary(hypothesis), targets) for adversary in adversaries]
    for head, loss in zip([classifier, *adversaries], [task, *losses], strict=True):
        step(head, loss)
    step(encoder, (1 - STRENGTH / COUNT) * task - STRENGTH / COUNT * sum(losses))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, RATE)
    ours, theirs = (
        nn.utils.parameters_to_vector(each.parameters()).detach() for each in (learn.model.encoder, encoder)
    )
    torch.testing.assert_close(learn.model.head.weights[2][0].T, classifier[2].weight, atol=1e-3, rtol=0)
    return float((ours - theirs).norm() / (theirs - start).norm())


def test_it_takes_the_released_step_and_the_usual_order_does_not(small_corpus):
    assert one_step(small_corpus, "heads-first") < 1e-3
    assert one_step(small_corpus, "together") > 0.05


def test_the_encoder_takes_one_step_for_a_batch_under_fastais_optimiser(small_dls):
    learn = nli_learner(small_dls, dim=4, opt_func=Adam, cbs=GradientReversal(1, width=4, updates="heads-first"))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert {state["step"] for state in learn.opt.state.values() if "step" in state} == {len(small_dls.train)}


def test_a_scaled_loss_takes_the_same_step(small_corpus):
    assert one_step(small_corpus, "heads-first", Float16()) < 0.02


@pytest.mark.parametrize("options", [{"methods": "adversarial+poe"}, {"methods": "adversarial", "accumulate": 2}])
def test_it_refuses_what_it_would_get_wrong(small_corpus, tmp_path, options):
    with pytest.raises(InputError, match="for adversarial alone, with a step for every batch"):
        run(small_corpus, out=tmp_path / "run", dim=8, **{"adversarial.updates": "heads-first"}, **options)
