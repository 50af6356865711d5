"""Trials that give a hypothesis a premise made from text. Importing this registers them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from debias_nli.data.tokens import Sequences
from debias_nli.methods.expert_loss import KnowsRows
from debias_nli.methods.options import option
from debias_nli.methods.other_premises import partial_losses
from debias_nli.methods.registry import METHODS

ENTAILS, NOT_ENTAILED = (True, False, False), (False, True, True)
NEGATIONS = {"no", "not", "nobody", "none", "nothing", "never", "alone", "one", "two", "three", "four", "five", "empty"}


def lists_of(sequences):
    spans = zip(sequences.starts, sequences.starts + sequences.lengths, strict=True)
    return [sequences.ids[start:end].tolist() for start, end in spans]


@dataclass(eq=False, repr=False)
class NewPremises(KnowsRows):
    "Each option is the weight of one way of making a premise that changes the label."

    method_name, order = "new-premises", 4.3

    mined: float = option(0.0, "a training premise with all of the hypothesis's content words entails it")
    repaired: float = option(0.0, "the premise entails once the hypothesis's new words are put into it")
    stripped: float = option(0.0, "an entailing premise stops entailing when its rarest shared word is taken out")
    siblings: float = option(0.0, "of two hypotheses of one premise, an entailed one does not entail the other")
    most: int = option(32, "not a weight: the most new premises of a kind in a batch")

    def _mine(self, premises, hypotheses, labels):
        holders, rng = defaultdict(set), np.random.default_rng(0)
        for row, premise in enumerate(premises):
            for word in premise:
                holders[word].add(row)
        for hypothesis, label in zip(hypotheses, labels, strict=True):
            wanted = sorted((holders[word] for word in hypothesis if self.content[word]), key=len)
            found = sorted(set.intersection(*wanted)) if label and wanted else []
            yield premises[found[rng.integers(len(found))]] if found else []

    def _repair(self, premises, hypotheses, labels):
        units = F.normalize(self.model.encoder.embedding.weight.detach()).numpy()
        for premise, hypothesis, label in zip(premises, hypotheses, labels, strict=True):
            new = [word for word in hypothesis if self.content[word] and word not in premise]
            spare = [place for place, word in enumerate(premise) if self.content[word] and word not in hypothesis]
            edited, added = list(premise), []
            for word in new:
                likeness = units[[premise[place] for place in spare]] @ units[word]
                if label == 2 and spare and likeness.max() > 0.15:
                    edited[spare.pop(likeness.argmax())] = word
                else:
                    added.append(word)
            yield edited[:-2] + added + edited[-2:] if label and 0 < len(new) <= 4 else []

    def _strip(self, premises, hypotheses, labels):
        counts = np.bincount(np.concatenate(premises))
        for premise, hypothesis, label in zip(premises, hypotheses, labels, strict=True):
            shared = [word for word in hypothesis if self.content[word] and word in premise]
            rarest = min(shared, key=counts.__getitem__, default=None)
            yield [word for word in premise if word != rarest] if shared and not label and counts[rarest] < 3000 else []

    def before_fit(self) -> None:
        data, stops = self.dls.train_ds, ENGLISH_STOP_WORDS - NEGATIONS
        self.content = [word.strip("#").isalpha() and word not in stops for word in data.tokenizer.words]
        sides, self.kinds = [*map(lists_of, data.tokenized.inputs), data.targets.tolist()], []
        for weight, make, possible in (
            (self.mined, self._mine, ENTAILS),
            (self.repaired, self._repair, ENTAILS),
            (self.stripped, self._strip, NOT_ENTAILED),
        ):
            if weight:
                self.kinds.append((weight, Sequences.from_lists(list(make(*sides))), torch.tensor(possible)))

    def before_batch(self) -> None:
        super().before_batch()
        self.listen(self.model.features if self.training else None)

    def before_backward(self) -> None:
        self.tap.remove()
        hypothesis, rows, loss = self.tap.output.chunk(4, dim=1)[0], self.rows.numpy(), 0.0
        with torch.autocast("cpu", torch.bfloat16):
            for weight, made, possible in self.kinds:
                if len(places := np.flatnonzero(made.lengths[rows])[: self.most]):
                    logits = self.model.classify(self.model.encoder(made.padded(rows[places], 0)), hypothesis[places])
                    loss += weight * partial_losses(logits, possible).sum() / len(rows)
            if self.siblings:
                ids = torch.from_numpy(self.dls.train_ds.tokenized.premise_ids[rows])
                entailed, other = ((ids[:, None] == ids) & (self.y == 0)[:, None] & (self.y != 0)).nonzero().T
                logits = self.model.classify(hypothesis[entailed], hypothesis[other])
                losses = partial_losses(logits, torch.tensor(NOT_ENTAILED)).sum()
                # The other way round, a hypothesis that looks entailed meets one that contradicts its premise.
                entailed, other = entailed[self.y[other] == 2], other[self.y[other] == 2]
                logits = self.model.classify(hypothesis[other], hypothesis[entailed])
                losses += partial_losses(logits, torch.tensor(NOT_ENTAILED)).sum()
                loss += self.siblings * losses / len(rows)
        self.learn.loss_grad = self.loss_grad + loss


METHODS[NewPremises.method_name] = NewPremises
