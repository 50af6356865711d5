import numpy as np
import pytest
import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser

from debias_nli import Erase, EraseLayer, InputError, erase, load_predictor, nli_dataloaders, nli_learner, run
from debias_nli.data.labels import label_ids
from debias_nli.models.eraser import Eraser, moments
from debias_nli.models.tiny import tiny_checkpoint

SMALL = {"vectors": "learned", "dim": 16, "head": "linear", "epochs": 1, "batch_size": 64}


def class_mean_gap(predictor, pairs):
    encodings, targets = predictor.encode(pairs).numpy(), label_ids(pairs, predictor.labels)
    return np.ptp([encodings[targets == target].mean(axis=0) for target in set(targets)], axis=0).max()


def fit(dls, *methods, **options):
    torch.manual_seed(0)
    learn = nli_learner(dls, cbs=list(methods), head="linear", **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, 1e-2)
    return learn


@pytest.mark.parametrize("classes", [2, 3])
def test_the_eraser_is_that_of_concept_erasure(classes):
    torch.manual_seed(0)
    targets = torch.multinomial(torch.arange(1.0, classes + 1), 2000, replacement=True)
    encodings = (torch.randn(2000, 12) + torch.randn(classes, 12)[targets]) @ torch.randn(12, 12) + 3
    theirs = LeaceEraser.fit(
        encodings.double(), F.one_hot(targets).double(), shrinkage=False, constrain_cov_trace=False, svd_tol=1e-6
    )
    ours, unseen = Eraser.from_moments(moments(encodings, targets, classes), classes), 3 * torch.randn(50, 12)
    assert (ours(unseen) - unseen).abs().max() > 0.5
    assert ours(unseen).numpy() == pytest.approx(theirs(unseen.double()).numpy(), rel=1e-3, abs=1e-3)


def test_dead_units_repeated_units_and_a_missing_class_are_harmless():
    torch.manual_seed(0)
    targets = torch.arange(600) % 2
    live = torch.randn(600, 4) + targets[:, None]
    encodings = torch.cat([live, live[:, :1], torch.ones(600, 1)], dim=1)
    erased = Eraser.from_moments(moments(encodings, targets, 3), 3)(encodings)
    assert (erased[0::2].mean(dim=0) - erased[1::2].mean(dim=0)).abs().max() < 1e-4
    alone = Eraser.from_moments(moments(live, targets, 2), 2)(live)
    assert erased[:, :4].numpy() == pytest.approx(alone.numpy(), abs=1e-3)


@pytest.mark.parametrize("method", [Erase, EraseLayer])
@pytest.mark.parametrize("family", ["lstm", "bi-encoder"])
def test_an_erased_model_keeps_its_guarantee_through_a_folder(method, family, small_corpus, tmp_path):
    lstm, pairs = family == "lstm", small_corpus["train"]
    kind = {"vectors": "learned"} if lstm else {"model": str(tiny_checkpoint(tmp_path / "tiny")), "bi_encoder": True}
    dls, shape = nli_dataloaders(small_corpus, batch_size=64, **kind), {"dim": 16} if lstm else {}
    erased = fit(dls, method(), **shape).to_predictor()
    erased.save(tmp_path / "model")
    loaded = load_predictor(tmp_path / "model")
    assert class_mean_gap(loaded, pairs) < 0.01 * class_mean_gap(fit(dls, **shape).to_predictor(), pairs)
    assert loaded(pairs) == pytest.approx(erased(pairs), abs=1e-5)


def test_erasing_leaves_the_original_and_can_be_repeated(small_corpus):
    pairs = small_corpus["train"]
    original = fit(nli_dataloaders(small_corpus, vectors="learned"), dim=16).to_predictor()
    before = original(pairs)
    twice = erase(erase(original, pairs), pairs)
    assert np.array_equal(original(pairs), before)
    assert class_mean_gap(twice, pairs) < 1e-4 < class_mean_gap(original, pairs)


@pytest.mark.slow
def test_a_run_probes_the_erased_encoding_and_not_its_source(small_corpus, tmp_path):
    probes = run(small_corpus, "baseline,erase", out=tmp_path, **SMALL).summary["probe_linear"]
    assert probes["erase"] < 0.5 < probes["baseline"]


@pytest.mark.parametrize("method", ["erase", "erase-layer", "closed-form"])
def test_a_cross_encoder_is_refused_before_training(method, tmp_path):
    with pytest.raises(InputError, match="bi_encoder=True"):
        run(methods=method, model=str(tiny_checkpoint(tmp_path / "tiny")), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
