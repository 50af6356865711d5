"""Methods that were tried in the search and are not in the library. Importing this registers them."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from debias_nli.methods.adversarial import GradientReversal
from debias_nli.methods.closed_form import ClosedFormAdversary
from debias_nli.methods.expert_loss import ExpertLoss
from debias_nli.methods.method import Method, train_beside
from debias_nli.methods.options import option
from debias_nli.methods.poe import ProductOfExperts, product_logits
from debias_nli.methods.registry import METHODS


@dataclass(eq=False, repr=False)
class Views(Method):
    "Made-up pairs whose label is known in part, from a batch's encodings. Each option is the weight of one kind."

    method_name, order = "views", 4.2

    unrelated: float = option(0.0, "another pair's premise does not entail")
    itself: float = option(0.0, "a hypothesis entails itself")
    merged: float = option(0.0, "a premise merged with the hypothesis entails it")
    swapped: float = option(0.0, "swapping the sentences neither makes nor undoes a contradiction")
    contrast: float = option(0.0, "the label shows in the change of the logits from an unrelated premise")
    opposed: float = option(0.0, "another pair's premise contradicts")
    product: float = option(0.0, "not a weight: the power of the expert in the logits of the unrelated pairs")
    nearest: float = option(0.0, "the batch's most similar other premise does not entail")
    retrieval: float = option(0.0, "a hypothesis picks its own premise out of the batch, by cosine")
    retrieved: int = option(2, "how many of the labels, in order, count as a match for retrieval")

    def before_batch(self) -> None:
        self.listen(self.model.features)

    def after_loss(self) -> None:
        self.tap.remove()
        if not self.training:
            return
        hypothesis, premise, *_ = self.tap.output.chunk(4, dim=1)
        classify, other, loss = self.model.classify, premise.roll(len(premise) // 2, 0), 0.0
        if self.unrelated:
            offset = self.product * self.learn.product_of_experts.evidence[self.rows].log() if self.product else 0
            loss -= self.unrelated * (classify(other, hypothesis) + offset).log_softmax(1)[:, 1:].logsumexp(1).mean()
        if self.opposed:
            loss -= self.opposed * classify(other, hypothesis).log_softmax(1)[:, 2].mean()
        if self.itself:
            loss -= self.itself * classify(hypothesis, hypothesis).log_softmax(1)[:, 0].mean()
        if self.merged:
            entailed = classify(premise.maximum(hypothesis), hypothesis).log_softmax(1)[:, 0]
            loss -= self.merged * (entailed * (self.y != 2)).mean()
        if self.swapped:
            logs = classify(hypothesis, premise).log_softmax(1)
            loss -= self.swapped * torch.where(self.y == 2, logs[:, 2], logs[:, :2].logsumexp(1)).mean()
        if self.contrast:
            gain = classify(premise, hypothesis) - classify(other, hypothesis)
            loss += self.contrast * F.cross_entropy(gain - gain.mean(dim=0), self.y)
        if self.nearest or self.retrieval:
            units = [F.normalize(side - side.mean(dim=0)) for side in (hypothesis, premise)]
            own = torch.eye(len(premise), dtype=torch.bool)
            same = (units[1] @ units[1].T > 0.9999) & ~own
            cosines = (units[0] @ units[1].T).masked_fill(same, -9)
        if self.nearest:
            closest = premise[cosines.masked_fill(own, -9).argmax(dim=1)]
            loss -= self.nearest * classify(closest, hypothesis).log_softmax(1)[:, 1:].logsumexp(1).mean()
        if self.retrieval:
            losses = F.cross_entropy(10 * cosines, torch.arange(len(premise)), reduction="none")
            loss += self.retrieval * (losses * (self.y < self.retrieved)).mean()
        self.learn.loss_grad = self.loss_grad + loss


@dataclass(eq=False, repr=False)
class Edits(Method):
    "Signals from the words that an LSTM's two sentences share. Each option is the weight of one."

    method_name, order = "edits", 4.3

    replaced: float = option(0.0, "an entailing premise stops entailing when its rarest shared word is replaced")
    overlap: float = option(0.0, "a linear layer reads the share of shared words from the pair's features")

    def before_fit(self) -> None:
        premises = self.dls.train_ds.batch(np.arange(10_000))[0]
        self.counts = premises.flatten().bincount(minlength=len(self.model.encoder.embedding.weight)).float()
        self.reader = torch.nn.Linear(4 * self.model.encoder.dim, 1)
        train_beside(self.learn, "overlap", self.reader)

    def before_batch(self) -> None:
        self.listen(self.model.features)

    def after_loss(self) -> None:
        self.tap.remove()
        if not self.training:
            return
        (premise, hypothesis), loss = self.xb, 0.0
        equal = (premise[:, :, None] == hypothesis[:, None, :]) & (premise != 0)[:, :, None]
        if self.overlap:
            share = equal.any(dim=1).sum(dim=1) / (hypothesis != 0).sum(dim=1)
            loss += self.overlap * F.mse_loss(self.reader(self.tap.output)[:, 0], 5 * (share - 0.6))
        if self.replaced:
            count, place = self.counts[premise].masked_fill(~equal.any(dim=2), torch.inf).min(dim=1)
            rows = (self.y == 0) & (count < 2000)
            substitute = hypothesis.gather(1, self.counts[hypothesis].argmin(dim=1, keepdim=True)).roll(len(rows) // 2)
            edited = torch.where(premise == premise.gather(1, place[:, None]), substitute, premise)[rows]
            if rows.any():
                logits = self.model.classify(self.model.encoder(edited), self.tap.output.chunk(4, dim=1)[0][rows])
                loss -= self.replaced * logits.log_softmax(1)[:, 1:].logsumexp(1).sum() / len(rows)
        self.learn.loss_grad = self.loss_grad + loss


@dataclass(eq=False, repr=False)
class BoundedProduct(ProductOfExperts):
    "A product whose expert is mixed with a uniform one, so that it cannot rule a label out."

    method_name = "bounded"

    floor: float = option(0.3, "the uniform expert's share")

    def before_train(self) -> None:
        super().before_train()
        self.evidence = (1 - self.floor) * self.evidence + self.floor / self.evidence.shape[1]


@dataclass(eq=False, repr=False)
class CalibratedProduct(ProductOfExperts):
    "A product whose expert is recalibrated by a regression of the labels on its out-of-fold answers."

    method_name = "calibrated"

    def prepare(self, resources, seed) -> None:
        ExpertLoss.prepare(self, resources, seed)
        features = np.hstack([np.log(self.expert_probabilities), self.expert_probabilities])
        fitted = LogisticRegression(max_iter=500).fit(features, resources.dls.train_ds.targets.numpy())
        self.expert_probabilities = fitted.predict_proba(features)


@dataclass(eq=False, repr=False)
class StackedProduct(ProductOfExperts):
    "A product whose expert is corrected by a head on the model's own hypothesis encoding."

    method_name = "stacked"

    def before_fit(self) -> None:
        self.reader = torch.nn.Linear(self.model.encoder.dim + 3, 3)
        self.reader.weight.data = torch.cat([torch.eye(3), torch.zeros(3, self.model.encoder.dim)], dim=1)
        train_beside(self.learn, "stacked", self.reader)

    def before_batch(self) -> None:
        super().before_batch()
        self.listen(self.model.encoder)

    def after_pred(self) -> None:
        self.tap.remove()
        if self.training:
            encodings = F.batch_norm(self.tap.output.detach(), None, None, training=True) / 4
            self.logs = self.reader(torch.cat([self.evidence[self.rows].log(), encodings], dim=1)).log_softmax(1)
            self.learn.pred = self.pred + self.strength * self.logs.detach()

    def after_loss(self) -> None:
        if self.training:
            self.learn.loss_grad = self.loss_grad + F.nll_loss(self.logs, self.y)


@dataclass(eq=False, repr=False)
class ShapedProduct(ProductOfExperts):
    "A product whose power changes over training, or with whether the expert is right."

    method_name = "shaped"

    start: float = option(1.0, "the power at the first step, as a multiple of that at the last")
    right: float = option(1.0, "the power where the expert is right, as a multiple of that where it is wrong")

    def after_pred(self) -> None:
        if self.training:
            evidence = self.evidence[self.rows]
            power = self.strength * (self.start + (1 - self.start) * self.pct_train)
            powers = torch.where(evidence.argmax(dim=1) == self.y, self.right * power, power)
            self.learn.pred = product_logits(self.pred, evidence, powers[:, None])


@dataclass(eq=False, repr=False)
class ErrorAdversary(ClosedFormAdversary):
    "The closed-form adversary, with the encoder rewarded for its squared error."

    method_name = "closed-form-error"

    def penalty(self, scores, targets):
        labels = F.one_hot(targets, scores.shape[1]).float()
        return -((scores - scores.mean(dim=0)) - (labels - labels.mean(dim=0))).square().sum(dim=1).mean()


@dataclass(eq=False, repr=False)
class RestartedAdversaries(GradientReversal):
    "Adversaries of which one starts again every few steps, or which are pushed to read different directions."

    method_name = "restless"

    every: int = option(0, "steps between restarts; 0 for none")
    diversity: float = option(0.0, "the weight of the mean squared cosine between linear adversaries")

    def after_loss(self) -> None:
        super().after_loss()
        if self.training and self.diversity:
            directions = F.normalize(self.teams["adversary"].weights[0].flatten(1))
            cosines = (directions @ directions.T).triu(1)
            self.learn.loss_grad = self.loss_grad + self.diversity * cosines.square().sum() / self.adversaries

    def after_step(self) -> None:
        if self.every and self.iter % self.every == self.every - 1:
            for weight in self.teams["adversary"].weights:
                bound = weight.shape[1] ** -0.5
                weight.data[self.iter // self.every % self.adversaries].uniform_(-bound, bound)


_PRODUCTS = (BoundedProduct, CalibratedProduct, StackedProduct, ShapedProduct)
METHODS.update({kind.method_name: kind for kind in (Views, Edits, *_PRODUCTS, ErrorAdversary, RestartedAdversaries)})
