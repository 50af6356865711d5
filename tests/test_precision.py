"""Predicting in fewer bits."""

import json
import platform

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from debias_nli import InputError, as_predictor, check, evaluate, load_corpus, load_predictor, nli_learner, predict
from debias_nli.experiments.repair.subject import Subject
from debias_nli.models.number_formats import computing_in

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="int8 needs an x86 CPU")


def wide_model(family, tiny_electra):
    tokenizer, names = AutoTokenizer.from_pretrained(tiny_electra), ["entailment", "neutral", "contradiction"]
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "pooler_hidden_size": 128, "initializer_range": 0.08}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, id2label=dict(enumerate(names)), **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
    model.classifier.bias.data[1] = 3  # So that it has clear answers, which are not read again
    return model, tokenizer


@pytest.fixture(scope="module")
def folder(tiny_electra, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    for part in wide_model("bert", tiny_electra):
        part.save_pretrained(folder)
    return folder


def test_the_product_of_the_largest_integers_does_not_overflow():
    signs = torch.randint(2, (2, 128, 4096)) * 2.0 - 1
    signs[:, 0] = 1
    with computing_in("int8", torch.device("cpu")):
        product = torch.nn.functional.linear(signs[0], torch.nn.Parameter(signs[1], requires_grad=False))
    torch.testing.assert_close(product, signs[0] @ signs[1].T, atol=1e-2, rtol=1e-5)


def test_the_integers_follow_training():
    layer, states = torch.nn.Linear(128, 128), torch.randn(4, 128)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
    for _ in range(2):
        with torch.no_grad(), computing_in("int8", torch.device("cpu")):
            rounded = layer(states)
        assert 0 < (rounded - layer(states)).norm() < 0.03 * rounded.norm()
        layer(states).sum().backward()
        optimizer.step()


def test_the_functions_take_it_as_the_commands_do(folder, small_corpus):
    pairs = small_corpus["test"]
    assert evaluate(folder, pairs, precision="fast").record["model"]["predicted_in"] == "int8"
    assert [
        each["predicted_in"] for each in check(folder, suites=["numeric"], precision="fast").record["models"].values()
    ] == ["int8"]
    assert not predict(folder, pairs, precision="fast").equals(predict(folder, pairs))


@pytest.mark.parametrize("family", ["bert", "deberta-v2"])
def test_fast_answers_are_close_and_leave_the_model_as_it_was(small_corpus, tiny_electra, family):
    model, pairs = wide_model(family, tiny_electra), small_corpus["test"]
    exact, fast = as_predictor(model), as_predictor(model, precision="fast")
    before = exact(pairs)
    assert 1e-5 < np.abs(fast(pairs) - before).max() < 0.03
    assert (exact(pairs) == before).all()


def test_a_close_call_is_read_exactly(small_corpus, tiny_electra):
    model, pairs = wide_model("bert", tiny_electra), small_corpus["test"]
    exact = as_predictor(model)
    logits = np.log(exact(pairs))
    model[0].classifier.bias.data[1] -= float(np.median(logits[:, 1] - logits[:, ::2].max(axis=1)) - np.log(2))
    ordered = np.sort(before := exact(pairs), axis=1)
    lead, is_exact = ordered[:, 2] / ordered[:, 1], np.abs(exact.with_precision("int8")(pairs) - before).max(1) < 1e-6
    assert (lead < 1.9).any() and is_exact[lead < 1.9].all()
    assert (lead > 2.1).any() and not is_exact[lead > 2.1].any()


def test_the_integers_follow_a_repairs_strength(folder, small_corpus):
    subject, pairs = Subject(folder), small_corpus["test"]
    fast, before = subject.predictor.with_precision("fast"), subject.predictor(pairs)
    for weight in subject.predictor.model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    subject.mark_trained()
    for strength in (1.0, 0.0, 1.0):
        subject.set_strength(strength)
        assert np.abs(np.log(fast(pairs) / subject.predictor(pairs))).max() < 0.1
    assert np.abs(np.log(fast(pairs) / before)).max() > 0.3


@pytest.mark.slow
def test_each_command_takes_it_and_the_result_records_it(cli, folder, small_corpus, tmp_path):
    small_corpus["test"].to_csv(data := tmp_path / "pairs.csv", index=False)
    for flags, used in ([], "fp32"), (["--precision", "fast"], "int8"), (["--precision", "bf16"], "bf16"):
        for words in ["evaluate", folder, "--data", data], ["check", folder, "--suites", "numeric"]:
            status, printed, _ = cli(*words, "--json", *flags)
            assert status == 0 and f'"predicted_in": "{used}"' in json.dumps(json.loads(printed))
            assert cli(*words, "--report", page := tmp_path / f"{words[0]}-{used}.html", *flags)[0] == 0
            assert used in page.read_text(encoding="utf-8").rpartition("predicted_in")[2][:30]
        assert cli("predict", folder, data, "--out", tmp_path / f"{used}.csv", *flags)[0] == 0
    exact, fast = (pd.read_csv(tmp_path / f"{name}.csv")["p_neutral"] for name in ("fp32", "int8"))
    assert 0 < (exact - fast).abs().max() < 0.03


def test_what_cannot_be_done_is_said(folder, small_dls):
    learn = nli_learner(small_dls, dim=8)
    assert as_predictor(learn, precision="fast").precision == "fp32"
    with pytest.raises(InputError, match="int8 needs a transformer"):
        as_predictor(learn, precision="int8")
    with pytest.raises(InputError, match="fp16 needs CUDA"):
        load_predictor(folder, device="cpu", precision="fp16")
    with pytest.raises(InputError, match="Did you mean 'fast'"):
        load_predictor(folder, precision="fats")


@pytest.mark.slow
def test_few_answers_of_a_hub_model_change(hub, real_data):
    pairs = load_corpus("snli", splits="dev")["dev"][:300]
    exact = load_predictor("cross-encoder/nli-MiniLM2-L6-H768", device="cpu")
    assert (exact(pairs).argmax(axis=1) != exact.with_precision("fast")(pairs).argmax(axis=1)).mean() <= 0.01
