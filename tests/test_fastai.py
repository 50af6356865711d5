"""Our Learners are ordinary fastai."""

import numpy as np
import pytest
import torch
from fastai.callback.tracker import EarlyStoppingCallback
from torch import nn

from debias_nli import (
    FrozenProbe,
    GradientReversal,
    adversarial_learner,
    load_predictor,
    nli_dataloaders,
    nli_learner,
    poe_learner,
)
from debias_nli.models.bi_encoder import BiEncoder

LEARNERS = pytest.mark.parametrize("make", [adversarial_learner, poe_learner])


def weights(learn):
    return nn.utils.parameters_to_vector(learn.model.parameters()).detach().clone()


@LEARNERS
def test_lr_find_restores_everything_and_does_not_probe(small_dls, make, tmp_path):
    learn = make(small_dls, dim=8, path=tmp_path, cbs=FrozenProbe())
    before = weights(learn)
    assert learn.lr_find(num_it=30, show_plot=False).valley > 0
    assert torch.equal(weights(learn), before) and not learn.frozen_probe.results
    learn.fit_one_cycle(1)
    assert not torch.equal(weights(learn), before) and learn.frozen_probe.results


@LEARNERS
def test_early_stopping_progress_and_show_results(small_dls, make, capsys):
    learn = make(small_dls, dim=8)
    learn.fit(5, cbs=EarlyStoppingCallback(min_delta=10))
    assert len(learn.recorder.values) == 2
    learn.show_results(max_n=2)
    assert "valid_loss" in capsys.readouterr().out


@LEARNERS
@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_to_fp16_is_harmless_on_a_cpu(small_dls, make):
    learn = make(small_dls, dim=8).to_fp16()
    before = weights(learn)
    learn.fit_one_cycle(1)
    assert weights(learn).isfinite().all() and not torch.equal(weights(learn), before)


@LEARNERS
def test_get_preds_matches_the_saved_model_with_or_without_labels(small_dls, make, tmp_path):
    learn, pairs = make(small_dls, dim=8), small_dls.valid_ds.pairs
    learn.fit(1)
    learn.to_predictor().save(tmp_path / "model")
    expected = load_predictor(tmp_path / "model")(pairs)
    np.testing.assert_allclose(learn.get_preds(with_loss=True)[0], expected, atol=1e-6)
    np.testing.assert_allclose(
        learn.get_preds(dl=small_dls.test_dl(pairs.drop(columns="label")))[0], expected, atol=1e-6
    )


def test_learn_save_keeps_the_adversaries(small_dls, tmp_path):
    first, second = (adversarial_learner(small_dls, dim=8, path=tmp_path) for _ in range(2))
    first.fit(1)
    first.save("state")
    second.load("state")
    assert torch.equal(*(learn.gradient_reversal.teams["adversary"].weights[0] for learn in (first, second)))


def test_callbacks_go_on_a_users_own_encoder(small_dls):
    encoder = nn.EmbeddingBag(len(small_dls.tokenizer.words), 16, padding_idx=0)
    learn, reversal = nli_learner(small_dls, BiEncoder(encoder, 16, head="linear")), GradientReversal(2, strength=0)
    learn.fit(1)
    learn.fit(8, 5e-2, cbs=[reversal, FrozenProbe(encoder)])  # Added after the optimiser was made
    assert learn.final_record[-1] > 0.7


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs CUDA or MPS")
@LEARNERS
def test_an_accelerator_is_used_and_agrees_with_the_cpu(small_corpus, make, tmp_path):
    learn = make(nli_dataloaders(small_corpus, device="auto"), dim=8, cbs=FrozenProbe())
    (learn.to_fp16() if torch.cuda.is_available() else learn).fit_one_cycle(1)
    assert next(learn.model.parameters()).device.type != "cpu"
    learn.to_predictor().save(tmp_path / "model")
    on_cpu = load_predictor(tmp_path / "model", device="cpu")(small_corpus["test"])
    np.testing.assert_allclose(learn.to_predictor()(small_corpus["test"]), on_cpu, atol=1e-3)
