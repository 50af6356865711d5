import json
import operator
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.naive_bayes import MultinomialNB

from debias_nli.data.labels import THREE_WAY, TWO_WAY
from debias_nli.measure.suites.cases import TEMPLATES, as_cases, make_cases, write_cases
from debias_nli.measure.suites.checking import check
from debias_nli.measure.suites.perturbations import perturbed_cases
from debias_nli.measure.suites.templates import Template, contrast
from debias_nli.messages import InputError
from debias_nli.models.experts import overlap
from debias_nli.models.predictors import FunctionPredictor

SUITES = ["negation", "paraphrase", "lexical_overlap", "numeric", "same_hypothesis"]
SENTENCES = ["premise", "hypothesis", "original_premise", "original_hypothesis"]


@pytest.fixture(scope="module")
def cases():
    return make_cases()


@pytest.fixture(scope="module")
def few():
    return make_cases([template for template in TEMPLATES if template.suite == "negation"], cases_per_template=6)


def always(*probabilities):
    return lambda pairs: np.tile(probabilities, (len(pairs), 1))


def oracle(cases):
    """Knows every label; the original of a directional case is on the other side of entailment."""
    answers = {}
    for case in cases.itertuples():
        answer = "neutral" if case.label == "not_entailment" else case.label
        answers[case.premise, case.hypothesis] = answer
        if case.kind != "MFT":
            flipped = "neutral" if answer == "entailment" else "entailment"
            answers.setdefault(
                (case.original_premise, case.original_hypothesis), flipped if case.kind == "DIR" else answer
            )
    return lambda pairs: np.eye(3)[
        [THREE_WAY.index(answers[row.premise, row.hypothesis]) for row in pairs.itertuples()]
    ]


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_is_large_and_has_all_three_kinds(cases, suite):
    part = cases[cases["suite"] == suite]
    assert len(part.drop_duplicates(["premise", "hypothesis"])) == len(part) >= 500
    assert part["template"].nunique() >= 10
    assert set(part["kind"]) == {"MFT", "INV", "DIR"}


def test_cases_depend_on_the_seed_alone(few):
    script = (
        "from debias_nli.measure.suites.cases import TEMPLATES, make_cases;"
        "print(make_cases(TEMPLATES[:3], cases_per_template=6).to_json())"
    )
    elsewhere = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert list(json.loads(elsewhere)["premise"].values()) == few["premise"][:20].tolist()
    assert make_cases(TEMPLATES[:3], cases_per_template=6, seed=1)["premise"].tolist() != few["premise"][:20].tolist()


def test_sentences_are_well_formed(cases):
    sentences = pd.concat([cases[column] for column in SENTENCES]).dropna()
    assert sentences.str.fullmatch(r"[A-Z][\w,' ]+\.").all()
    assert not sentences.str.contains(r"\b[Aa] [aeiou]|\b[Aa]n (?!honest)[^aeiou]|  |\b(?:1|one) \w+s\b(?<! is)").any()


def test_no_pair_gets_two_labels(cases):
    originals = cases[cases["kind"] != "MFT"]
    known = pd.DataFrame(
        {
            "premise": [*cases["premise"], *originals["original_premise"]],
            "hypothesis": [*cases["hypothesis"], *originals["original_hypothesis"]],
            "entailed": [
                *(cases["label"] == "entailment"),
                *((originals["label"] == "entailment") == (originals["kind"] == "INV")),
            ],
        }
    )
    assert known.groupby(["premise", "hypothesis"])["entailed"].nunique().max() == 1


def test_numeric_labels_agree_with_arithmetic(cases):
    relations = {"more than": operator.gt, "fewer than": operator.lt, "at least": operator.ge, "at most": operator.le}
    pattern, checked = r"(more than|fewer than|at least|at most|exactly) (\d+)", 0
    for case in cases[cases["suite"] == "numeric"].itertuples():
        claims = [re.findall(pattern, sentence.lower()) for sentence in (case.premise, case.hypothesis)]
        numbers = [int(number) for number in re.findall(r"\d+", case.premise + case.hypothesis)]
        if case.template in ("adding", "taking away"):
            result = numbers[0] + numbers[1] if case.template == "adding" else numbers[0] - numbers[1]
            truths = {result == numbers[2]}
            assert result > 0
        elif len(claims[0]) == len(claims[1]) == 1:
            given, claimed = (
                {count for count in range(50) if relations.get(relation, operator.eq)(count, int(bound))}
                for ((relation, bound),) in claims
            )
            truths = {count in claimed for count in given}
        else:
            continue
        assert case.label == ("neutral" if len(truths) == 2 else "entailment" if True in truths else "contradiction")
        checked += 1
    assert checked >= 600


def test_overlap_never_favours_the_entailed_case_in_its_suite(cases):
    part = cases[cases["suite"] == "lexical_overlap"]
    shares = part.assign(share=[overlap(row.premise, row.hypothesis)[0] for row in part.itertuples()])
    by_label = shares.pivot_table("share", "group", shares["label"] == "entailment")
    assert (by_label[False] >= by_label[True]).all()


@pytest.mark.parametrize("suite", SUITES)
def test_a_hypothesis_only_classifier_gains_under_five_points(cases, suite):
    part = cases[cases["suite"] == suite]
    features = CountVectorizer(ngram_range=(1, 2), token_pattern=r"\w+").fit_transform(part["hypothesis"])
    labels = part["label"].to_numpy(dtype=object)
    constant = part["label"].value_counts(normalize=True).max()
    for folds in (
        KFold(5, shuffle=True, random_state=0).split(features),
        GroupKFold(5).split(features, groups=part["group"]),
    ):
        assert (
            cross_val_predict(MultinomialNB(), features, labels, cv=list(folds)) == labels
        ).mean() <= constant + 0.05


def test_a_right_model_passes_and_constants_do_not(cases):
    constants = {label: always(*row) for label, row in zip(THREE_WAY, np.eye(3), strict=True)}
    table = check({"oracle": oracle(cases), **constants}, cases).table
    assert (table.loc[table["model"] == "oracle", ["pass_rate", "consistency"]] == 1).all(axis=None)
    rates = table.pivot(index="suite", columns="model", values="pass_rate")
    assert rates["constant (control)"].tolist() == rates[list(THREE_WAY)].max(axis=1).tolist()
    assert rates["constant (control)"].max() < 0.5
    assert table.loc[table["model"].isin(THREE_WAY), "consistency"].max() == 0
    assert (table["low"] <= table["pass_rate"]).all() and (table["pass_rate"] <= table["high"]).all()


def test_rates_and_the_paired_test_match_a_calculation_by_hand():
    cases = pd.DataFrame({"premise": [f"Case {n}." for n in range(40)], "hypothesis": "It is.", "label": "entailment"})

    def right_on(rows):
        return lambda pairs: np.eye(3)[[0 if int(text[5:-1]) in rows else 1 for text in pairs["premise"]]]

    result = check({"a": right_on(range(20)), "b": right_on(range(2, 32))}, cases)
    row = result.table.set_index("model").loc["b"]
    assert (row["cases"], row["failures"], row["pass_rate"]) == (40, 10, 0.75)
    assert (row["low"], row["high"]) == pytest.approx((0.5981, 0.8581), abs=1e-4)
    test = result.comparisons.iloc[0]
    assert (test["difference"], test["groups_better"], test["groups_worse"]) == (0.25, 12, 2)
    assert test["p_value"] == pytest.approx(2 * stats.binom.cdf(2, 14, 0.5))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["suites"]["custom"]["consistency"] is None


def test_a_constant_is_unchanged_but_does_not_pass(few):
    templates = check(always(1, 0, 0), few).templates.query("not control and kind == 'INV'")
    assert set(templates["unchanged"]) == {1} and set(templates["pass_rate"]) == {0.5}


def test_two_class_models_are_compared_on_equal_terms(few):
    right = oracle(few)
    binary = FunctionPredictor(lambda pairs: np.stack([1 - right(pairs)[:, 0], right(pairs)[:, 0]], 1), TWO_WAY[::-1])
    confused = FunctionPredictor(lambda pairs: right(pairs)[:, [0, 2, 1]])
    together = check({"binary": binary, "confused": confused}, few)
    assert together.table.query("not control")["pass_rate"].tolist() == [1, 1]
    assert "two classes" in together._repr_html_()
    assert check(confused, few).table["pass_rate"][0] < 0.7


def test_each_pair_is_predicted_once_and_labels_are_not_shown(few):
    calls = []
    check(lambda pairs: calls.append(pairs) or always(1, 0, 0)(pairs), few)
    assert len(calls) == 1 and list(calls[0]) == ["premise", "hypothesis"] and not calls[0].duplicated().any()


def test_output_that_is_not_probabilities_is_refused(few):
    with pytest.raises(InputError, match="not probabilities"):
        check(always(np.nan, 0.5, 0.5), few)


def test_a_users_text_stays_text_in_the_report(tmp_path):
    rows = contrast("<script>{name}</script>", entailment="$a$ {name}.", contradiction="<i>{name}</i>")
    check({"<u>model": always(0, 1, 0)}, Template("=suite", "<b>$x^$", rows)).save(tmp_path)
    report = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in report and not re.search("<(script|u|b|i)>", report)
    assert ",'=suite," in (tmp_path / "suites.csv").read_text()


def test_a_template_with_few_words_says_so(capsys):
    template = Template("mine", "tiny", contrast("{x} is.", entailment="{x} is so."), words={"x": ["it", "he"]})
    assert sorted(make_cases([template])["hypothesis"]) == ["He is.", "It is."]
    assert "only 2 distinct cases" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no cases"),
        ('{"premise": "a", "hypothesis": "b", "label": "neutral"}\n\n[1]', "line 3"),
        ('\n{"premise": "a", "hypothesis": 3, "label": "neutral"}', "Case 2 has no hypothesis"),
        ('{"premise": "a", "hypothesis": "b"}', "Case 1 needs a label"),
        ('{"premise": "a", "hypothesis": "b", "label": "neutral", "kind": "DIR"}', "no original_premise"),
    ],
)
def test_a_bad_file_of_cases_names_the_line(tmp_path, text, message):
    (tmp_path / "cases.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        as_cases(tmp_path / "cases.jsonl")


def test_unlabelled_pairs_are_judged_on_staying_the_same(tmp_path, capsys):
    pairs = pd.DataFrame({"premise": ["Tom is not here.", "Anna is walking\u2028é."], "hypothesis": "It is so."})
    cases = perturbed_cases(pairs)
    write_cases(cases, tmp_path / "cases.jsonl")
    pd.testing.assert_frame_equal(as_cases(tmp_path / "cases.jsonl"), cases)
    result = check(lambda pairs: np.eye(3)[pairs["premise"].str.contains("n't").astype(int)], cases)
    failures = result.templates.query("not control").set_index("template")["failures"]
    assert failures.to_dict() == {"typos": 0, "contractions": 1, "names": 0}
    assert "constant answer passes" in capsys.readouterr().err and "the same answer" in result.page()._repr_html_()


@pytest.mark.slow
def test_perturbations_change_little_in_real_pairs(real_data):
    from debias_nli.data.splits import load_split

    cases = perturbed_cases(load_split("mnli_matched"))
    assert (cases["template"].value_counts() > 100).all()
    for case in cases.itertuples():
        before, after = f"{case.original_premise} {case.original_hypothesis}", f"{case.premise} {case.hypothesis}"
        assert before != after
        if case.template == "typos":
            assert sorted(before) == sorted(after)
        if case.template == "names":
            assert len(set(re.findall(r"\w+", before)) ^ set(re.findall(r"\w+", after))) == 2
