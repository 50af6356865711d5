"""The metrics and the analyses, against independent calculations and on awkward input."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from debias_nli.data.labels import THREE_WAY, TWO_WAY
from debias_nli.data.synthetic import demo_corpus
from debias_nli.measure.artefacts import confident_hypotheses, lexical_features, weight_distribution
from debias_nli.measure.cases import negation_overlap, side_by_side
from debias_nli.measure.cues import giveaway_words
from debias_nli.measure.metrics import score
from debias_nli.measure.progress import training_curves, training_time
from debias_nli.measure.reliance import answer_confidence, artefact_errors, bias_agreement, changed_errors
from debias_nli.measure.statistics import holm, mean_interval, paired_test, proportion_interval
from debias_nli.messages import InputError
from debias_nli.models.experts import fit_expert

PAIRS = demo_corpus(train_rows=0, test_rows=300)["test"]
FIRST, SECOND, EXPERT = np.random.default_rng(0).dirichlet(np.ones(3), (3, len(PAIRS)))
GOLD = PAIRS["label"].to_numpy()


def said(probabilities):
    return np.array(THREE_WAY)[probabilities.argmax(axis=1)]


def test_statistics_match_their_formulas():
    z, share, rows = stats.norm.ppf(0.95), 37 / 120, 120
    centre, margin = share + z**2 / (2 * rows), z * math.sqrt(share * (1 - share) / rows + z**2 / (4 * rows**2))
    wilson = [(centre + sign * margin) / (1 + z**2 / rows) for sign in (-1, 1)]
    assert proportion_interval(37, 120, 0.9) == pytest.approx(wilson)
    values = [0.3, 0.5, 0.45, 0.7]
    assert mean_interval(values)[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    tail = sum(math.comb(12, wins) for wins in range(4)) / 2**12
    assert paired_test([1] * 9 + [0] * 3 + [1] * 50, [0] * 9 + [1] * 53) == pytest.approx(2 * tail)
    assert holm([0.5, 0.01, 0.01, 0.6]) == pytest.approx([1, 0.04, 0.04, 1])
    assert len(holm([])) == 0


def test_score_matches_a_count_by_name():
    model, expert = said(FIRST), said(EXPERT)
    both_wrong = (model != GOLD) & (expert != GOLD)
    assert score(FIRST, THREE_WAY, PAIRS, EXPERT) == pytest.approx(
        {
            "rows": 300,
            "accuracy": (model == GOLD).mean(),
            "macro_f1": f1_score(GOLD, model, average="macro"),
            "majority_accuracy": PAIRS["label"].value_counts(normalize=True).max(),
            "top_class_share": pd.Series(model).value_counts(normalize=True).max(),
            "expert_accuracy": (expert == GOLD).mean(),
            "bias_agreement": (model == expert).mean(),
            "errors_following_bias": (model == expert)[both_wrong].mean(),
        }
    )


def test_two_class_data_is_scored_by_the_collapsed_answer():
    pairs = PAIRS.assign(label=np.where(GOLD == "entailment", "entailment", "not_entailment"))
    figures = score(FIRST, THREE_WAY, pairs, EXPERT)
    assert figures["accuracy"] == ((said(FIRST) == "entailment") == (GOLD == "entailment")).mean()
    assert math.isnan(figures["errors_following_bias"])
    strict = score(FIRST, THREE_WAY, pairs, three_way=True)
    assert strict["accuracy"] == (said(FIRST) == np.where(GOLD == "entailment", "entailment", "neutral")).mean()


def test_a_two_class_expert_leaves_the_accuracy_three_way():
    figures = score(FIRST, THREE_WAY, PAIRS, np.eye(2)[[0] * len(PAIRS)])
    assert figures["accuracy"] == (said(FIRST) == GOLD).mean()
    assert figures["bias_agreement"] == (said(FIRST) == "entailment").mean()


def test_no_pairs_have_no_figures():
    figures = score(np.empty((0, 3)), THREE_WAY, PAIRS[:0], np.empty((0, 3)))
    assert figures.pop("rows") == 0 and all(map(math.isnan, figures.values()))


def test_error_analyses_match_a_count_by_name():
    before, after = said(FIRST) == GOLD, said(SECOND) == GOLD
    changes = changed_errors({"first": FIRST, "second": SECOND}, PAIRS).table.iloc[0]
    assert (changes["fixed"], changes["introduced"]) == ((after > before).sum(), (after < before).sum())
    explained = artefact_errors(FIRST, PAIRS, EXPERT).table["explained"][0]
    assert explained == (said(FIRST) == said(EXPERT))[~before].mean()
    confidence = answer_confidence(FIRST, PAIRS).table.iloc[0]
    assert confidence["confidence_when_wrong"] == pytest.approx(FIRST.max(axis=1)[~before].mean())


def test_a_cue_has_the_textbook_pmi_and_z_and_repeats_add_nothing():
    distinct = PAIRS.drop_duplicates("hypothesis")
    cue = giveaway_words(pd.concat([distinct, distinct[:50].assign(premise="Another.")])).set_index("word").loc["here"]
    has_word, has_label = distinct["hypothesis"].str.endswith("here."), distinct["label"] == "contradiction"
    joint, prior = (has_word & has_label).mean(), has_label.mean()
    assert cue["pmi"] == pytest.approx(math.log2(joint / (has_word.mean() * prior)))
    count = stats.binom(has_word.sum(), prior)
    assert cue["z"] == pytest.approx(((has_word & has_label).sum() - count.mean()) / count.std())
    shuffled = PAIRS.assign(label=np.random.default_rng(0).permutation(GOLD))
    assert giveaway_words(pd.concat([shuffled] * 20)).empty


def test_a_model_with_no_errors_and_an_empty_subset_give_blanks():
    perfect = np.eye(3)[[THREE_WAY.index(label) for label in GOLD]]
    assert math.isnan(artefact_errors(perfect, PAIRS, EXPERT).table["explained"][0])
    assert math.isnan(answer_confidence(perfect, PAIRS).table["confidence_when_wrong"][0])
    subset = negation_overlap({"a": perfect, "b": FIRST}, PAIRS)
    assert subset.table["rows"].tolist() == [0, 0] and subset.table["p_value"].isna().all()
    assert "nan" not in repr(subset).lower()


def test_two_class_models_mix_with_three_class_ones():
    coarse = fit_expert(PAIRS, labels=TWO_WAY)
    table = bias_agreement({"fine": FIRST, "coarse": coarse}, PAIRS, coarse).table
    assert table["accuracy"][0] == ((said(FIRST) == "entailment") == (GOLD == "entailment")).mean()
    assert table["bias_agreement"][1] == 1
    best = lexical_features(coarse).table.groupby("label")["feature"].first()
    assert best["entailment"] == "today" and best["not_entailment"] in {"now", "here"}


def test_side_by_side_keeps_text_as_text_and_needs_no_labels():
    pairs = pd.DataFrame({"premise": ["It costs $5^ or $_."], "hypothesis": ["<b>Cheap</b>"]}, index=[7])
    result = side_by_side({"<i>one</i>": FIRST[:1]}, pairs)
    assert result.table["<i>one</i>"].tolist() == [said(FIRST)[0]]
    assert "&lt;b&gt;Cheap" in result._repr_html_() and "<i>" not in result._repr_html_()


@pytest.mark.parametrize("weights", [[1.0], [np.nan] * 300, [-1] * 300, [0] * 300])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="a finite weight"):
        weight_distribution(weights, PAIRS, EXPERT)


def test_one_seed_and_one_epoch_have_no_interval():
    history = pd.DataFrame([{"method": "poe", "seed": 0, "epoch": 1, "dev_accuracy": 0.7, "dev_bias_agreement": None}])
    curves = training_curves(history).table
    assert curves["dev_accuracy"][0] == 0.7 and curves["dev_accuracy_low"].isna().all()
    assert "dev_bias_agreement" not in curves
    results = pd.DataFrame({"method": ["poe", "focal"], "seed": 0, "metric": "train_seconds", "value": [4.0, 6.0]})
    assert training_time(results).table["relative_time"].tolist() == [1, 1.5]


@pytest.mark.slow
def test_the_analyses_on_snli(real_data):
    from debias_nli.data.corpora import load_corpus

    snli = load_corpus("snli")
    expert = fit_expert(snli["train"])
    features = lexical_features(expert).table
    assert "nobody" in features.query("label == 'contradiction'")["feature"].tolist()
    sure = confident_hypotheses(expert, snli["train"], snli["test"]).table.iloc[0]
    assert sure["accuracy_low"] > sure["majority_accuracy"]
    subset = negation_overlap(expert, snli["test"])
    assert "121 have one of the words" in subset.caption and subset.table["rows"][0] == 48
