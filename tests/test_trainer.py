"""Each loss, in transformers' own Trainer, gives the loss and the gradients of our callback."""

import copy
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from debias_nli import (
    ConfidenceRegularization,
    ExpertTrainer,
    Focal,
    InputError,
    LearnedMixin,
    ProductOfExperts,
    Reweight,
    confidence_loss,
    confidence_weights,
    demo_corpus,
    expert_evidence,
    focal_loss,
    learned_mixin_loss,
    nli_dataloaders,
    nli_learner,
    out_of_fold,
    poe_loss,
    reweighted_loss,
)
from debias_nli.data.labels import THREE_WAY

ROWS = 48
TEACHER = np.random.default_rng(0).dirichlet([1, 1, 1], size=ROWS)


@pytest.fixture(scope="module")
def start(tiny_electra, tmp_path_factory):
    folder = shutil.copytree(tiny_electra, tmp_path_factory.mktemp("still") / "model")
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    AutoConfig.from_pretrained(folder, **still).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pairs(small_corpus):
    return small_corpus["train"][:ROWS]


@pytest.fixture(scope="module")
def items(start, pairs):
    "As a script has them: tokenised, with the text still there."
    tokenizer, rows = AutoTokenizer.from_pretrained(start), pairs[["premise", "hypothesis", "label"]].to_dict("records")
    return [
        {**row, **tokenizer(row["premise"], row["hypothesis"]), "label": THREE_WAY.index(row["label"])} for row in rows
    ]


@pytest.fixture
def model(start):
    return AutoModelForSequenceClassification.from_pretrained(start, num_labels=3)


@pytest.fixture
def make(start, items, tmp_path):
    def make(model, kind=ExpertTrainer, arguments=None, **options):
        shuffled_thirds = {"per_device_train_batch_size": ROWS // 3, "gradient_accumulation_steps": 3}
        # Over accumulated batches, the plain Trainer sums this model's losses, and does not average them.
        batches = shuffled_thirds if kind is ExpertTrainer else {"per_device_train_batch_size": ROWS}
        one_step = {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(tmp_path, **batches | one_step | (arguments or {}))
        given = {"train_dataset": items, "processing_class": AutoTokenizer.from_pretrained(start)}
        return kind(model, arguments, **given | options)

    return make


def gradients(model):
    return torch.cat([each.grad.flatten() for name, each in model.named_parameters() if not name.startswith("gate")])


def step(trainer):
    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            self.seen = gradients(model)

    trainer.add_callback(watch := Watch())
    return trainer.train().training_loss, watch.seen


class FirstStep(Callback):
    def before_step(self):
        self.seen = self.loss_grad.item(), gradients(self.model.classifier)
        raise CancelFitException


@pytest.mark.parametrize("name", ["poe", "poe-reweight", "focal", "confidence", "learned-mixin"])
@pytest.mark.slow
def test_the_trainer_and_the_callback_take_the_same_step(name, start, pairs, items, make):
    method = {
        "poe": ProductOfExperts(0.7),
        "poe-reweight": Reweight(3),
        "focal": Focal(2),
        "confidence": ConfidenceRegularization(TEACHER),
        "learned-mixin": LearnedMixin(0.3),
    }[name]
    dls = nli_dataloaders({"train": pairs, "dev": pairs, "test": pairs}, model=start, batch_size=ROWS, device="cpu")
    learn, evidence = nli_learner(dls, cbs=method), expert_evidence(items)
    model, given = copy.deepcopy(learn.model.classifier), {"expert_probabilities": evidence}
    if name == "learned-mixin":
        model.gate = copy.deepcopy(method.gate)
    loss, inputs = {
        "poe": (poe_loss, given | {"strength": 0.7}),
        "poe-reweight": (reweighted_loss, {"weights": confidence_weights(out_of_fold(pairs), 3)}),
        "focal": (focal_loss, given),
        "confidence": (confidence_loss, given | {"teacher_probabilities": torch.tensor(TEACHER)}),
        "learned-mixin": (
            learned_mixin_loss,
            given | {"penalty": 0.3, "gate": lambda output: model.gate(output.hidden_states[-1][:, 0])},
        ),
    }[name]
    # The callback divides the focal weights by their mean.
    scale = np.mean((1 - evidence[range(ROWS), [item["label"] for item in items]]) ** 2) if name == "focal" else 1

    plain = step(make(copy.deepcopy(learn.model.classifier), Trainer))[1]
    learn.fit(1, cbs=(watch := FirstStep()))
    found = step(make(model, loss=loss, loss_inputs=inputs))
    assert found[0] / scale == pytest.approx(watch.seen[0], rel=1e-4)
    assert (found[1] / scale - watch.seen[1]).norm() < 1e-3 * watch.seen[1].norm()
    assert (plain - watch.seen[1]).norm() > 1e-2 * watch.seen[1].norm()
    if name == "learned-mixin":
        assert not torch.equal(model.gate.weight, method.gate.weight)


def test_at_no_strength_it_is_the_plain_trainer_and_it_evaluates_as_one(model, items, make):
    inputs = {"expert_probabilities": TEACHER, "strength": 0}
    plain, ours = make(copy.deepcopy(model), Trainer), make(model, loss=poe_loss, loss_inputs=inputs)
    torch.testing.assert_close(step(ours), step(plain), rtol=1e-4, atol=1e-6)
    ours.loss_inputs["strength"] = 5
    assert ours.evaluate(items)["eval_loss"] == pytest.approx(plain.evaluate(items)["eval_loss"], rel=1e-4)
    assert ours.train_dataset is items and ours.predict(items).predictions.shape == (ROWS, 3)


def test_the_rows_survive_a_collator_that_tokenises(model, start, items, make):
    tokenizer = AutoTokenizer.from_pretrained(start)

    def collate(batch):
        table = pd.DataFrame(batch)
        found = tokenizer([*table["premise"]], [*table["hypothesis"]], padding=True, return_tensors="pt")
        return {**found, "labels": torch.tensor(table["label"].tolist())}

    loss = {"loss": poe_loss, "loss_inputs": {"expert_probabilities": TEACHER}}
    own = make(copy.deepcopy(model), arguments={"remove_unused_columns": False}, data_collator=collate, **loss)
    torch.testing.assert_close(step(own), step(make(model, **loss)))


@pytest.mark.parametrize(
    ("expert", "options", "message"),
    [
        (TEACHER[1:], {}, "for 48 training pairs"),
        (np.log(TEACHER), {}, "not logits"),
        (np.full((ROWS, 2), 0.5), {}, "has 2 classes, and the model has 3"),
        (TEACHER, {"loss": confidence_loss}, "does not fit confidence_loss.*teacher_probabilities"),
        (TEACHER, {"arguments": {"label_smoothing_factor": 0.1}}, "leave them unset"),
        (TEACHER, {"train_dataset": torch.utils.data.ChainDataset([])}, "not streamed"),
    ],
)
def test_a_mistake_is_named(model, make, expert, options, message):
    with pytest.raises(InputError, match=message):
        make(model, **{"loss": poe_loss, "loss_inputs": {"expert_probabilities": expert}} | options).train()


def test_the_evidence_keeps_every_row_and_follows_two_classes(small_corpus):
    pairs = small_corpus["train"]
    entailed = (pairs["label"] == "entailment").to_numpy()
    table = pairs.drop(columns="label").assign(labels=entailed.astype(int))
    table.loc[0, "hypothesis"] = None
    evidence = expert_evidence(table)
    assert evidence.shape == (200, 2) and (evidence.argmax(axis=1) == entailed).mean() > 0.8
    with pytest.raises(InputError, match="no column 'premise'"):
        expert_evidence(table.drop(columns="premise"))


def test_evidence_from_a_map_style_dataset():
    table = demo_corpus(train_rows=200)["train"]
    dataset = torch.utils.data.Subset(table.to_dict("records"), range(200))
    assert (expert_evidence(dataset, labels=THREE_WAY) == expert_evidence(table, labels=THREE_WAY)).all()
