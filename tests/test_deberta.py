"""DeBERTa-v3's fast path, against transformers' own."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

from debias_nli import nli_dataloaders, nli_learner
from debias_nli.models import unpadded

V3 = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
V3 |= {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "type_vocab_size": 0, "initializer_range": 0.3}
SIZES = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.fixture
def deberta(small_corpus, tiny_electra, tmp_path):
    def learner(bi_encoder=False, **changes):
        torch.manual_seed(0)
        folder = shutil.copytree(tiny_electra, tmp_path / "model")
        sizes = SIZES | {"vocab_size": AutoConfig.from_pretrained(folder).vocab_size, "num_hidden_layers": 2}
        AutoModel.from_config(AutoConfig.for_model("deberta-v2", **sizes, **V3 | changes)).save_pretrained(folder)
        return nli_learner(nli_dataloaders(small_corpus, model=folder, bi_encoder=bi_encoder, device="cpu"))

    return learner


def both_ways(predictor, pairs):
    fast = predictor(pairs)
    predictor.model.fast = False
    return np.log(fast), np.log(predictor(pairs))


@pytest.mark.parametrize(
    ("changes", "is_fast"),
    [
        ({}, True),
        ({"position_buckets": 256}, True),
        ({"position_biased_input": True, "type_vocab_size": 2, "embedding_size": 8}, True),
        ({"share_att_key": False}, False),
        ({"pos_att_type": ["c2p"]}, False),
        ({"conv_kernel_size": 3}, False),
    ],
)
def test_each_variant_answers_as_in_transformers(deberta, small_corpus, changes, is_fast, capsys):
    predictor = deberta(**changes).to_predictor()
    assert (
        unpadded.runs_unpadded(predictor.model.classifier) == is_fast
        and "its own is used" not in capsys.readouterr().err
    )
    ours, theirs = both_ways(predictor, small_corpus["test"])
    assert ours == pytest.approx(theirs, abs=1e-5) and theirs.std(axis=0).min() > 1e-3


def test_it_trains_in_bfloat16_with_nearly_the_same_gradients(deberta):
    learn, found = deberta(hidden_dropout_prob=0, attention_probs_dropout_prob=0), []
    ids, segments, labels = learn.dls.one_batch()
    for is_half in (True, False):
        with torch.autocast("cpu", enabled=is_half):
            loss = torch.nn.functional.cross_entropy(learn.model(ids, segments), labels)
        found.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, learn.model.parameters())]))
    assert 0 < (found[0] - found[1]).norm() < 0.1 * found[1].norm()


def test_a_bi_encoder_does_not_attend_to_padding(deberta):
    learn = deberta(bi_encoder=True)
    encoder, ids = learn.model.encoder.eval(), learn.dls.one_batch()[0][:2]
    ids[0, 3:] = encoder.pad_id
    torch.testing.assert_close(encoder(ids)[:1], encoder(ids[:1, :3]))


def test_one_long_pair_does_not_widen_the_whole_batch(deberta):
    model, lengths = deberta().model.eval(), torch.tensor([8] * 20 + [200] + [6] * 11)
    ids = torch.randint(5, 20, (32, 200)).masked_fill(torch.arange(200) >= lengths[:, None], model.pad_id)
    with patch.object(unpadded, "_Layout", wraps=unpadded._Layout) as layouts:
        ours = model(ids, torch.zeros_like(ids))
    assert sum(call.args[0].numel() for call in layouts.call_args_list) == 24 * 8 + 8 * 200
    model.fast = False
    torch.testing.assert_close(ours, model(ids, torch.zeros_like(ids)), atol=1e-5, rtol=1e-4)
