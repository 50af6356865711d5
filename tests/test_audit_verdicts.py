"""Data whose right verdict is known, and which a word-only expert or a count of rows gets wrong."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from debias_nli import audit, fit_expert, load_data, load_predictor, run
from debias_nli.data.labels import THREE_WAY, label_ids
from debias_nli.measure.cues import accuracy_and_test, giveaway_words
from debias_nli.measure.held_out import HeldOut, unseen_parts
from debias_nli.methods.filter import keep_by_z_scores

ROWS = 240


def sentences(count, seed, letters="bdfgklmnprstaeiou", space=" "):
    rng = np.random.default_rng(seed)
    vocabulary = ["".join(rng.choice(list(letters), 4)) for _ in range(60)]
    return pd.Series([space.join(rng.choice(vocabulary, 5)) for _ in range(count)])


def unbiased(**script):
    labels = np.random.default_rng(0).permutation(THREE_WAY * (ROWS // 3))
    return pd.DataFrame({"premise": sentences(ROWS, 1), "hypothesis": sentences(ROWS, 2, **script), "label": labels})


def cued(*forms, **script):
    pairs = unbiased(**script)
    form = dict(zip(THREE_WAY, forms, strict=True))
    cues = zip(pairs["hypothesis"], pairs["label"], strict=True)
    return pairs.assign(hypothesis=[form[label].format(text, text.upper(), text.title()) for text, label in cues])


def repeated():
    drawn = np.arange(ROWS) % 30
    return unbiased().assign(hypothesis=sentences(30, 3)[drawn].to_numpy(), label=np.array(THREE_WAY)[drawn % 3])


CUED = {
    "punctuation": cued("{0}.", "{0}…", "{0};"),
    "emoji": cued("{0} 👍", "{0} 🤔", "{0} 👎🏽"),
    "capitals": cued("{0}", "{1}", "{2}"),
    "spaces": cued("{0}", "{0} ", "{0}\u00a0"),
    "invisible": cued("{0}", "\u200b{0}", "\u2060{0}"),
    "endings": cued("{0}yor", "{0}mez", "{0}bil"),
    "japanese": cued("{0}です", "{0}かも", "{0}ない", letters="山川田犬猫空海花", space=""),
    "thai": cued("{0}แน่", "อาจ{0}", "ไม่{0}", letters="กขคงดตบปสห", space=""),
    "vowel signs": cued("{0} की", "{0} के", "{0} को", letters="गचजतदनपबम"),
}


@pytest.mark.filterwarnings("error", "ignore:.*deprecated - use")  # The oldest matplotlib, of a new pyparsing
@pytest.mark.parametrize("kind", CUED)
def test_a_cue_is_found_whatever_it_is_made_of(kind):
    found = audit(CUED[kind])
    assert found.to_dict()["hypothesis_only_accuracy"] > 0.93
    assert found.verdict.startswith("This dataset has a strong hypothesis-only bias")
    assert kind != "japanese" or "な" in found.page()._repr_html_()


@pytest.mark.parametrize("kind", ["punctuation", "japanese"])
def test_the_default_expert_sees_it_too_and_is_stored_in_a_format_that_says_so(kind, tmp_path):
    pairs = CUED[kind]
    expert = fit_expert(pairs[:180])
    assert (expert(pairs[180:]).argmax(axis=1) == label_ids(pairs[180:], THREE_WAY)).mean() > 0.93
    expert.save(tmp_path / "text")
    assert np.array_equal(load_predictor(tmp_path / "text")(pairs), expert(pairs))
    fit_expert(unbiased()).save(tmp_path / "words")
    versions = [json.loads((tmp_path / cut / "config.json").read_text())["format_version"] for cut in ("words", "text")]
    assert versions == [1, 2]


def test_z_filtering_sees_marks():
    pairs = unbiased()
    marked = (pairs["label"] == "neutral") & (pairs.index % 8 > 0)
    kept = keep_by_z_scores(
        pairs["hypothesis"].mask(marked, pairs["hypothesis"] + "?"), label_ids(pairs, THREE_WAY), 0.2
    )
    assert marked[kept].sum() < marked.sum() - 40


@pytest.mark.parametrize("divided", [False, True])
def test_a_repeated_hypothesis_is_not_called_a_cue(divided):
    pairs = repeated()
    pairs["hypothesis"] = pairs["hypothesis"].mask(pairs.index >= 120, pairs["hypothesis"].str.capitalize() + ".")
    found = audit({"train": pairs[:180], "test": pairs[180:]} if divided else pairs)
    document = found.to_dict()
    assert document["hypothesis_only_accuracy"] > 0.85 and document["unseen_hypothesis_accuracy"] < 0.55
    assert found.verdict.startswith("30 hypotheses are repeated, and no cue generalises") and found.cues.empty


def test_a_premise_that_only_recalls_its_repeated_hypothesis_is_not_blamed():
    pairs = repeated()
    found = audit(pairs.assign(premise=pairs["hypothesis"] + " " + pairs["premise"]))
    assert found.baselines.query("significant")["baseline"].tolist() == ["hypothesis_only"]


def test_a_cue_on_repeated_hypotheses_is_still_a_cue():
    pairs = repeated()
    pairs["hypothesis"] += pairs["label"].map(dict(zip(THREE_WAY, ".?!", strict=True)))
    assert audit(pairs).unseen["generalises"] and set(giveaway_words(pairs)["hypotheses"]) == {10}


def test_no_expert_has_seen_the_hypothesis_or_the_group_that_it_scores():
    pairs = repeated().assign(writer=np.arange(ROWS) % 7)
    held = HeldOut({"all": pairs}, "Writer")
    parts = unseen_parts(held, held.parts("all"))
    assert sorted(np.concatenate([scored for _, scored in parts])) == list(range(ROWS))
    for column in ("writer", "hypothesis"):
        assert not any({*pairs[column][fitted]} & {*pairs[column][scored]} for fitted, scored in parts)


def test_splits_do_not_hide_repeated_hypotheses(capsys):
    load_data(unbiased())
    assert "repeat a hypothesis" not in capsys.readouterr().err
    load_data(repeated())
    assert "24 of the 24 test pairs repeat a hypothesis of train" in capsys.readouterr().err
    assert audit(repeated()).easy_hard()["hard"]["all"].empty
    assert "30 hypotheses are repeated" in capsys.readouterr().err


def test_a_run_reports_repeated_hypotheses_and_has_an_expert_that_sees_marks(tmp_path):
    small = {"vectors": "learned", "dim": 8, "epochs": 1, "probe_rows": 0}
    pairs = CUED["punctuation"]
    result = run({"train": pairs, "test": pairs[:30].assign(premise="Another.")}, "poe", out=tmp_path, **small)
    assert "repeat a hypothesis of train" in result._repr_html_()
    assert result.model("poe").expert.cut == "text"


def test_rows_of_one_unit_vote_once():
    right, rival = np.arange(40) < 30, np.arange(40) >= 28
    assert accuracy_and_test(right, rival)["p_value"] == pytest.approx(
        stats.binomtest(28, 38, alternative="greater").pvalue
    )
    together = accuracy_and_test(right, rival, np.arange(40) // 10)
    assert together["p_value"] == pytest.approx(5 / 16) and together["accuracy_low"] < 0.35


@pytest.mark.parametrize("kind", ["name", "number", "missing", "id", "seconds", "date"])
def test_a_column_that_gives_the_label_away_is_named(kind):
    pairs, rng = unbiased(), np.random.default_rng(1)
    marked, day = (pairs["label"] == "neutral") & (pairs.index % 2 == 0), rng.integers(1, 29, ROWS)
    values = {
        "name": np.where(marked, "Ana", rng.choice(["Bo", "Cy"], ROWS)),
        "number": np.where(marked, 7, rng.integers(5, size=ROWS)),
        "missing": np.where(marked, None, "checked"),
        "id": np.where(marked, "extra-", "main-") + pairs.index.astype(str),
        "seconds": rng.random(ROWS) + marked,
        "date": [f"2021-{9 if late else each % 4 + 1:02}-{each:02}" for late, each in zip(marked, day, strict=True)],
    }
    harmless = {
        "batch": day,
        "label2": pairs["label"],
        "entailment_AB": "A_" + pairs["label"] + "_B",
        "label_id": label_ids(pairs, THREE_WAY),
        "votes": pairs["label"].map(lambda x: [x]),
    }
    found = audit(pairs.assign(labeller=values[kind], **harmless))
    assert set(found.columns["column"]) == {"labeller"}
    assert re.search("The column “labeller” gives the label away: all .* labelled neutral", found.verdict)


def test_many_small_writers_are_found_together():
    pairs = unbiased()
    batch = 20 * label_ids(pairs, THREE_WAY) + pairs.groupby("label").cumcount() // 4
    writer = np.random.default_rng(0).permutation(60)[batch]
    found = audit(pairs.assign(writer=writer, desk=np.random.default_rng(0).permutation(writer)))
    assert found.columns["column"].tolist() == ["writer"] and "“writer” gives the label away: all 4" in found.verdict


def test_grouping_by_writer_shows_that_a_writers_habit_does_not_carry_over(cli, tmp_path):
    pairs = unbiased()
    writer = pairs["label"].str[0] + (pairs.index % 4).astype(str)
    habit = writer.map(dict(zip(writer.unique(), sentences(12, 9).str.replace(" ", ""), strict=True)))
    pairs.assign(hypothesis=pairs["hypothesis"] + " " + habit, writer=writer).to_csv(tmp_path / "a.csv", index=False)
    plain, grouped = (
        json.loads(cli("audit", tmp_path / "a.csv", "--json", *more)[1]) for more in ([], ["--group-by", "writer"])
    )
    assert plain["hypothesis_only_accuracy"] > 0.9 and grouped["hypothesis_only_accuracy"] < 0.5
    for column, message in (("writter", "Did you mean 'writer'"), ("label", "cannot be grouped by the label")):
        status, _, err = cli("audit", tmp_path / "a.csv", "--group-by", column)
        assert status == 2 and message in err


def test_a_dataset_with_give_away_words_is_never_cleared():
    pairs = unbiased()
    pairs.loc[pairs.index[pairs["label"] == "contradiction"][:12], "hypothesis"] += " never"
    found = audit(pairs)
    assert not found.baselines["significant"].any() and found.cues["word"].tolist() == ["never"]
    assert "signs of a hypothesis-only bias: one word gives a label away" in found.verdict


def test_a_verdict_is_short_and_has_its_threshold_and_a_next_step():
    for pairs in (unbiased(), repeated(), pd.concat([CUED["emoji"]] * 2).assign(set_by=lambda x: x["label"].str[2])):
        *findings, advice = re.split(r"(?<=\.) (?=[A-Z])", audit(pairs).verdict)
        assert 2 <= len(findings) <= 3 and "the threshold is 0.01" in findings[0] and advice.startswith("Next, ")


@pytest.mark.parametrize("by_column", [False, True])
def test_a_test_split_of_one_dummy_label_is_named_and_not_scored(by_column, capsys):
    pairs = CUED["punctuation"]
    splits = {"train": pairs[:200], "test": pairs[200:].assign(label="neutral")}
    found = audit(pd.concat([part.assign(split=name) for name, part in splits.items()]) if by_column else splits)
    assert found.record["scored_on"] == "train" and "strong hypothesis-only bias" in found.verdict
    assert capsys.readouterr().err.count("All 40 pairs of test are labelled neutral") == 1


def test_a_few_test_pairs_do_not_clear_a_dataset():
    pairs = cued("{0}", "{1}", "{2}").sort_values("label", kind="stable")
    test = pairs.iloc[[0, 100, 200]]
    verdict = audit({"train": pairs.drop(test.index), "test": test}).verdict
    assert verdict.startswith("Too few pairs") and "gets 100.0%" in verdict


def test_a_column_about_the_labelling_is_audited_and_one_of_labels_is_not():
    pairs = unbiased()
    ids = label_ids(pairs, THREE_WAY)
    assert set(audit(pairs.assign(label_batch=ids, ground_truth_label=ids)).columns["column"]) == {"label_batch"}
