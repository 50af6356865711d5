import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, XLNetConfig, pipeline

from debias_nli import InputError, adversarial_learner, load_corpus, load_predictor, nli_dataloaders, nli_learner, run
from debias_nli.experiments.training.config import make_config

FAMILY = ["poe-reweight", "poe", "focal", "learned-mixin", "confidence", "subtract"]


def directly(checkpoint, pairs, labels):
    """The probabilities that transformers gives, in the order of `labels`."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint)
    names, found = [model.config.id2label[number].lower() for number in range(len(labels))], []
    for start in range(0, len(pairs), 8):
        batch = pairs[start : start + 8]
        inputs = tokenizer([*batch["premise"]], [*batch["hypothesis"]], padding=True, return_tensors="pt")
        with torch.no_grad():
            found.append(model(**inputs).logits.softmax(dim=1))
    return torch.cat(found).numpy()[:, [names.index(label) for label in labels]]


def classifier(tiny_electra, folder, names):
    torch.manual_seed(0)
    shutil.copytree(tiny_electra, folder)
    options = {"id2label": dict(enumerate(names)), "initializer_range": 1.0}
    AutoModelForSequenceClassification.from_pretrained(tiny_electra, **options).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ["lstm", "cross-encoder", "bi-encoder"])
@pytest.mark.slow
def test_every_method_changes_every_kind_of_model(family, small_corpus, tiny_electra, tmp_path):
    options = {"model": tiny_electra, "bi_encoder": family == "bi-encoder"} if family != "lstm" else {"model": "lstm"}
    base = "baseline" if family == "cross-encoder" else "adversarial"
    methods = [base, *(name if family == "cross-encoder" else f"adversarial+{name}" for name in FAMILY)]
    result = run(small_corpus, methods, epochs=1, learning_rate=1e-2, probe_rows=0, out=tmp_path, **options)
    answers = [result.model(name)(small_corpus["test"]) for name in methods]
    assert np.isfinite(answers).all() and len({found.tobytes() for found in answers}) == len(methods)


def test_the_second_papers_recipe():
    config = make_config({"recipe": "poe-paper"})
    found = (
        config.model,
        config.optimizer,
        config.learning_rate,
        config.batch_size,
        config.accumulate,
        config.epochs,
        config.precision,
    )
    assert found == ("google/electra-small-discriminator", "adamw", 5e-5, 64, 4, 2, "fp16")


@pytest.mark.slow
def test_a_trained_cross_encoder_loads_in_a_pipeline(small_corpus, tiny_electra, tmp_path):
    options = {
        "recipe": "poe-paper",
        "model": tiny_electra,
        "learning_rate": 1e-2,
        "method_options": {"poe-reweight.timing": "online"},
    }
    result, pairs = run(small_corpus, "poe-reweight", out=tmp_path, **options), small_corpus["test"]
    model = result.model("poe-reweight")
    classify = pipeline("text-classification", str(tmp_path / "models/poe-reweight-0"), top_k=None, device="cpu")
    theirs = classify([{"text": row.premise, "text_pair": row.hypothesis} for row in pairs.itertuples()])
    theirs = pd.DataFrame([{found["label"]: found["score"] for found in row} for row in theirs])
    np.testing.assert_allclose(model(pairs), theirs[list(model.labels)], atol=1e-4)

    seen = model.expert.tokenizer.decode(*(part[0] for part in model.expert.tokenizer(pairs).batch(np.arange(1))))
    assert seen["pair"] == f"[CLS] {pairs['hypothesis'][0].lower()} [SEP]"
    assert model.expert.model.classifier.config.model_type == "electra"
    assert result.summary["probe_linear"].iloc[0] > 0.6


@pytest.mark.parametrize("expert", ["weak", "overlap", "hypothesis+overlap+length", "hypothesis,overlap"])
def test_other_experts_are_saved_with_the_model(expert, small_corpus, tmp_path):
    result = run(small_corpus, "subtract", expert=expert, expert_folds=2, epochs=1, probe_rows=0, out=tmp_path)
    model, pairs = result.model("subtract"), small_corpus["test"]
    accuracy = (np.array(model.labels)[model.expert(pairs).argmax(axis=1)] == pairs["label"]).mean()
    assert result.results.query("split == 'test' and metric == 'expert_accuracy'")["value"].item() == pytest.approx(
        accuracy
    )
    assert not np.allclose(model.expert(pairs), model.expert(pairs.assign(premise="Making music indoors.")))


def test_a_bi_encoder_is_probed_and_reloaded(small_corpus, tiny_electra, tmp_path):
    learn = adversarial_learner(nli_dataloaders(small_corpus, model=tiny_electra, bi_encoder=True), 2)
    learn.fit(1)
    learn.to_predictor().save(tmp_path / "model")
    loaded, pairs = load_predictor(tmp_path / "model"), small_corpus["test"]
    np.testing.assert_allclose(loaded(pairs), learn.to_predictor()(pairs), atol=1e-6)
    assert loaded.encode(pairs).shape == (60, 32)
    with pytest.raises(InputError, match="not a complete transformer checkpoint"):
        nli_learner(nli_dataloaders(small_corpus, model=tmp_path / "model"))


def test_a_model_that_reads_its_last_token_is_padded_on_the_left(small_corpus, tiny_electra, tmp_path):
    tokenizer, names = AutoTokenizer.from_pretrained(tiny_electra), ["entailment", "neutral", "contradiction"]
    sizes = {"vocab_size": len(tokenizer), "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}
    config = XLNetConfig(**sizes, initializer_range=0.5, id2label=dict(enumerate(names)))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = small_corpus["test"][:10]
    alone = np.concatenate([directly(tmp_path, pairs[row : row + 1], names) for row in range(10)])
    np.testing.assert_allclose(load_predictor(tmp_path)(pairs), alone, atol=1e-4)


def test_a_cross_encoder_refuses_adversaries(small_corpus, tiny_electra):
    dls = nli_dataloaders(small_corpus, model=tiny_electra)
    with pytest.raises(InputError, match=r"^A cross-encoder.*bi_encoder=True"):
        adversarial_learner(dls)


def test_numbered_classes_need_labels(cli, small_corpus, tiny_electra, tmp_path):
    folder, pairs = (
        classifier(tiny_electra, tmp_path / "model", ["LABEL_0", "LABEL_1", "LABEL_2"]),
        small_corpus["test"],
    )
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    status, _, complaint = cli("predict", folder, tmp_path / "pairs.csv")
    assert status == 2 and "--labels" in complaint
    assert (
        cli(
            "predict",
            folder,
            tmp_path / "pairs.csv",
            "--labels",
            "neutral,contradiction,entailment",
            "--out",
            tmp_path / "out.jsonl",
        )[0]
        == 0
    )
    found = pd.read_json(tmp_path / "out.jsonl", lines=True).iloc[:, -3:]
    np.testing.assert_allclose(found, directly(folder, pairs, ["label_2", "label_0", "label_1"]), atol=1e-4)


def test_a_two_class_checkpoint_and_long_pairs(cli, small_corpus, tiny_electra, tmp_path):
    folder, pairs = classifier(tiny_electra, tmp_path / "model", ["not_entailment", "entailment"]), small_corpus["test"]
    model = load_predictor(folder)
    expected = directly(folder, pairs, model.labels)
    np.testing.assert_allclose(model(pairs), expected, atol=1e-4)
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    found = json.loads(cli("evaluate", folder, "--data", tmp_path / "pairs.csv", "--json")[1])
    assert found["accuracy"] == pytest.approx(
        ((expected.argmax(axis=1) == 0) == (pairs["label"] == "entailment")).mean()
    )

    long = pd.DataFrame(
        {"premise": ["a nurse " * 50 + end for end in ("singing", "boxing")], "hypothesis": "the nurse is indoors"}
    )
    first, second = model(long)
    assert model.truncated == 2 and np.allclose(first, second, atol=1e-7)


def test_pickles_and_code_run_only_when_asked(small_corpus, tiny_electra, tmp_path):
    folder = classifier(tiny_electra, tmp_path / "model", ["entailment", "neutral", "contradiction"])
    expected = load_predictor(folder)(small_corpus["test"])
    torch.save(AutoModelForSequenceClassification.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="allow_pickle=True"):
        load_predictor(folder)
    np.testing.assert_allclose(load_predictor(folder, allow_pickle=True)(small_corpus["test"]), expected, atol=1e-6)

    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="trust_remote_code=True"):
        load_predictor(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("cross-encoder/nli-MiniLM2-L6-H768", 400),
        ("cross-encoder/nli-deberta-v3-xsmall", 100),
        ("facebook/bart-large-mnli", 200),
    ],
)
def test_hub_models_answer_as_they_do_in_transformers(real_data, hub, name, rows):
    pairs, model = load_corpus("snli", splits="test")["test"][:rows], load_predictor(name)
    pairs = pairs.sort_values("premise", key=lambda column: column.str.len())
    ours, theirs = model(pairs), directly(name, pairs, model.labels)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert (ours.argmax(axis=1) == theirs.argmax(axis=1)).all()
    assert (np.array(model.labels)[ours.argmax(axis=1)] == pairs["label"]).mean() > 0.8
    assert "mnli" in model.metadata["trained_on"] and len(model.metadata["revision"]) == 40
