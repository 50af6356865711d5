import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelFitException
from torch import nn

from debias_nli import adversarial_learner
from debias_nli.models.heads import HEADS, Heads, head_losses


class FirstGradients(Callback):
    """Stops at the first step, keeping its batch and gradients."""

    def before_step(self):
        self.batch = (*self.xb, *self.yb)
        self.gradients = {name: p.grad.clone() for name, p in self.model.named_parameters() if p.grad is not None}
        raise CancelFitException


def first_gradients(learn):
    watch = FirstGradients()
    learn.fit(1, cbs=watch)
    return watch.batch, watch.gradients


def as_sequential(heads, number):
    """One of the batched heads, rebuilt from ordinary layers."""
    layers = []
    for weight, bias in zip(heads.weights, heads.biases, strict=True):
        layer = nn.Linear(*weight.shape[1:])
        layer.load_state_dict({"weight": weight[number].T, "bias": bias[number, 0]})
        layers += [layer, nn.Tanh() if heads.kind == "mlp" else nn.Identity()]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("weighting", ["paper", "code"])
@pytest.mark.parametrize(("n", "strength"), [(1, 0.5), (1, 1.0), (3, 0.1), (5, 0.9), (20, 0.5)])
def test_gradients_are_those_of_equation_one(small_dls, n, strength, weighting):
    learn = adversarial_learner(
        small_dls, n, strength, weighting=weighting, adversary_head="linear", spectators=2, dim=12
    )
    model = copy.deepcopy(learn.model)
    adversaries = [as_sequential(learn.gradient_reversal.teams["adversary"], number) for number in range(n)]
    (premise, hypothesis, label), found = first_gradients(learn)

    task = F.cross_entropy(model(premise, hypothesis), label)
    losses = [F.cross_entropy(adversary(model.encoder(hypothesis)), label) for adversary in adversaries]
    task_weight = 1 - strength if weighting == "paper" else 1 - strength / n
    objectives = {
        "encoder": task_weight * task - strength / n * sum(losses),
        "head": (1 - strength) * task if weighting == "paper" else task,
    }
    for part, objective in objectives.items():
        for name, parameter in getattr(model, part).named_parameters():
            (expected,) = torch.autograd.grad(objective, parameter, retain_graph=True)
            torch.testing.assert_close(found[f"{part}.{name}"], expected, atol=1e-6, rtol=1e-4)
    for number, (adversary, loss) in enumerate(zip(adversaries, losses, strict=True)):
        own = strength / n * loss if weighting == "paper" else loss
        (expected,) = torch.autograd.grad(own, adversary[0].weight, retain_graph=True)
        torch.testing.assert_close(found["adversary_weights_0"][number].T, expected, atol=1e-6, rtol=1e-4)
    assert found["spectator_weights_0"].abs().sum() > 0


@pytest.mark.parametrize("kind", HEADS)
def test_batched_heads_equal_a_loop(kind):
    heads, encodings, labels = Heads(4, 6, 3, kind, hidden=8), torch.randn(10, 6), torch.randint(3, (10,))
    logits = heads(encodings)
    head_losses(logits, labels).sum().backward()
    for number in range(4):
        alone = as_sequential(heads, number)
        torch.testing.assert_close(logits[number], alone(encodings))
        F.cross_entropy(alone(encodings), labels).backward()
        for weight, layer in zip(heads.weights, alone[::2], strict=True):
            torch.testing.assert_close(weight.grad[number].T, layer.weight.grad)


def test_twenty_adversaries_share_one_pass_over_each_sentence(small_dls):
    learn, calls = adversarial_learner(small_dls, 20, dim=8), []
    learn.model.encoder.register_forward_hook(lambda *_: calls.append(1))
    first_gradients(learn)
    assert len(calls) == 2


def test_an_interrupted_batch_does_not_scale_the_next_fit_twice(small_dls):
    class Interrupt(Callback):
        def after_pred(self):
            raise KeyboardInterrupt

    learn = adversarial_learner(small_dls, 1, dim=8)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Interrupt())
    first_gradients(learn)
    assert not learn.model.encoder._forward_hooks
