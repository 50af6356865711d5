"""The rewrites' labels against independent calculations, and their words against the sets that judge them."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from debias_nli import InputError, load_corpus, make_rewrites, run
from debias_nli.measure.suites.cases import make_cases
from debias_nli.measure.suites.words import WORDS
from debias_nli.methods.rewrites import assertion, generality, lexicon, negation, numbers, roles, tallies
from debias_nli.methods.rewrites import parser as parser_module
from debias_nli.methods.rewrites.examples import clause_of, other_sentences, parsed
from debias_nli.methods.rewrites.words import form, number_name

SOURCE = Path(__file__).parents[1] / "nbs" / "source"
NUMBERS = {number_name(number): number for number in range(100)}


def rewrites_of(*sentences, count=10_000, **options):
    return make_rewrites(pd.DataFrame({"premise": sentences, "hypothesis": sentences}), count, **options)


def holds(quantifier, noun, predicate):
    both = len(noun & predicate)
    return {
        "no": both == 0,
        "not a single": both == 0,
        "none of the": both == 0,
        "every": noun <= predicate,
        "each": noun <= predicate,
        "all": noun <= predicate,
        "not every": not noun <= predicate,
        "not all": not noun <= predicate,
        "a": both >= 1,
        "some": both >= 1,
        "at least one": both >= 1,
        "a few": both >= 2,
        "several": both >= 2,
        "more than {}": both > 1,
        "at most {}": both <= 1,
        "fewer than {}": both < 2,
        "few": both * 2 < len(noun),
        "most": both * 2 > len(noun),
    }[quantifier]


@pytest.mark.parametrize(("quantifier", "directions"), [*generality._SINGULAR.items(), *generality._PLURAL.items()])
def test_each_quantifier_has_its_direction_in_every_small_world(quantifier, directions):
    sets = [frozenset(members) for size in range(5) for members in itertools.combinations(range(4), size)]
    worlds = [(small, large, other) for small in sets for large in sets if small <= large for other in sets]
    for place, upward in enumerate(directions):
        truths = {
            tuple(holds(quantifier, *([part, other] if place == 0 else [other, part])) for part in (small, large))
            for small, large, other in worlds
        }
        if upward is not None:
            assert ((True, False) if upward else (False, True)) not in truths
            assert ((False, True) if upward else (True, False)) in truths


def number_in(words):
    return int(words) if words.isdigit() else NUMBERS[words]


def counts_allowed(quantity):
    *before, last = quantity.lower().split()
    bound, number = " ".join(before), number_in(last)
    if bound.startswith("between"):
        return set(range(number_in(before[1]), number + 1))
    rules = dict.fromkeys(["", "a total of"], int.__eq__) | dict.fromkeys(["at most", "no more than"], int.__le__)
    rules |= dict.fromkeys(["at least", "no fewer than", "no less than"], int.__ge__)
    rules |= dict.fromkeys(["more than", "over"], int.__gt__)
    rules |= dict.fromkeys(["fewer than", "less than", "under"], int.__lt__)
    rules |= dict.fromkeys(["about", "roughly", "around"], lambda count, number: abs(count - number) <= 0.15 * number)
    return {count for count in range(1000) if rules[bound](count, number)}


def label_of(stated, claimed):
    return "entailment" if stated <= claimed else "neutral" if stated & claimed else "contradiction"


def many_from(rule, source, times=400):
    material = other_sentences()
    return [rewrite for _ in range(times) for rewrite in rule(source, material)]


def test_numbers_are_labelled_by_arithmetic(parser):
    made = many_from(numbers.recounted, parsed("The council opened 6 schools."))
    assert len(made) > 1000 and len({label for *_, label in made}) == 3
    for *sides, label in made:
        quantities = [re.fullmatch(r"The council opened (.*?) ?schools\.", side)[1] for side in sides]
        assert label == label_of(*(counts_allowed(each) if each else set(range(2, 1000)) for each in quantities))


def test_two_groups_are_told_apart_compared_and_added(parser):
    asked = set()
    for premise, hypothesis, label in many_from(tallies.two_groups, clause_of("The council bought a pear.")):
        have = {noun: number_in(count) for count, noun in re.findall(r"(\S+) (\w+)(?: and|\.)", premise)}
        claim = hypothesis.removeprefix("The council bought ").rstrip(".")
        if found := re.fullmatch(r"(more|fewer) (\w+) than (\w+)", claim):
            kind, is_true = "compared", (have[found[2]] > have[found[3]]) == (found[1] == "more")
        else:
            parts = [part.rsplit(" ", 1) for part in re.split(r"(?<=s) and ", claim)]
            kind, have["fruits"] = "added" if "fruits" in claim else len(parts), sum(have.values())
            is_true = all(have[noun] in counts_allowed(count) for count, noun in parts) if parts[0][1] in have else None
        assert label == {True: "entailment", False: "contradiction", None: "neutral"}[is_true]
        asked.add(kind)
    assert asked == {1, 2, "compared", "added"}


def test_each_owner_keeps_their_own_number(parser):
    made = many_from(tallies.two_owners, clause_of("The farmer bought a pear."))
    assert len(made) > 800
    for premise, hypothesis, label in made:
        have = {who: number_in(count) for who, count in re.findall(r"(\w+) bought (\S+) pears", premise)}
        who, count, rival = re.fullmatch(r"The (\w+) bought (.+) pears(?: than the (\w+))?\.", hypothesis).groups()
        is_true = (have[who] > have[rival]) == (count == "more") if rival else have[who] in counts_allowed(count)
        assert label == ("entailment" if is_true else "contradiction")


@pytest.mark.parametrize(
    ("rule", "sentence", "truths"),
    [
        (
            negation.one_or_both,
            "The farmer sang.",
            {
                "The farmer sang, but the nurse did not.": {"The farmer sang.": True, "The nurse sang.": False},
                "The farmer did not sing, but the nurse did.": {"The farmer sang.": False, "The nurse sang.": True},
                "The farmer, and not the nurse, sang.": {"The farmer sang.": True, "The nurse did not sing.": True},
                "Neither the farmer nor the nurse sang.": {"The nurse sang.": False, "The farmer didn't sing.": True},
                "The farmer did not sing.": {"The nurse sang.": None, "The nurse did not sing.": None},
            },
        ),
        (
            negation.this_not_that,
            "The farmer bought a cobra.",
            {
                "The farmer bought a cobra, not a viper.": {"The farmer bought a viper.": False},
                "The farmer did not buy a viper but a cobra.": {"The farmer bought a cobra.": True},
                "The farmer did not buy a viper or a cobra.": {"The farmer bought a cobra.": False},
                "The farmer bought no vipers.": {"The farmer bought a cobra.": None},
            },
        ),
    ],
)
def test_a_negation_covers_what_it_should(parser, rule, sentence, truths):
    made = {tuple(sides): label for *sides, label in many_from(rule, clause_of(sentence), times=3000)}
    for premise, claims in truths.items():
        for claim, is_true in claims.items():
            assert made[premise, claim] == {True: "entailment", False: "contradiction", None: "neutral"}[is_true]


@pytest.mark.parametrize(
    ("sentence", "fault"),
    [
        ("Several farmers are feeding a goose.", "the several"),
        ("The farmers are playing chess on a sunny day.", r"on a day\b"),
        ("The council spent $100 million on schools in two towns.", r"\$[a-z]"),
        ("The farmer took a seat.", "(took|take) an? (stool|armchair|sofa|bench)"),
        ("The farmer is pulling on a rope.", r"pulling\."),
    ],
)
def test_a_rewrite_keeps_the_english_whole(parser, sentence, fault):
    made = pd.concat(rewrites_of(sentence, seed=seed) for seed in range(5))
    assert len(made) and not re.search(fault, " ".join([*made["premise"], *made["hypothesis"]]).lower())


@pytest.mark.parametrize(
    "sentence",
    [
        "Only the farmer feeds the geese.",
        "Does the farmer feed the geese?",
        "The farmer would feed 3 geese.",
        "uh the farmer feeds the geese",
        "The farmer feed the geese.",
        'The farmer said "feed 3 geese".',
    ],
)
def test_a_sentence_that_is_not_a_simple_statement_is_left_alone(parser, sentence):
    assert rewrites_of(sentence).empty and not rewrites_of("The farmer feeds the geese.").empty


def test_a_passage_gives_its_sentences_and_a_seed_decides_the_rest(parser):
    passage = "The council hired 6 inspectors. A farmer is playing a cello. A nurse opened a window."
    first, again, other = (rewrites_of(passage, seed=seed) for seed in (0, 0, 1))
    assert {"negation", "generality", "roles", "assertion", "numbers"} <= set(first["kind"])
    assert first.equals(again) and not first.equals(other)


def shared_with(sentences):
    text = " ".join(sentences).lower()
    verbs = [*itertools.chain(*assertion._VERBS.values()), *roles._ONE_WAY, *generality._UNWILLING]
    phrases = [form(verb, tag) for verb in verbs for tag in ("VBD", "VBZ", "VBG")] + roles._BESIDE
    phrases += [each for openings in assertion._OPENINGS.values() for each in openings.split(";")]
    phrases += [max(each.split("{}"), key=len) for joins in assertion._JOINS.values() for each in joins.split(";")]
    phrases += itertools.chain(*assertion._BEFORE_THE_ACT.values())
    phrases = {" ".join(phrase.replace(",", " ").lower().split()) for phrase in phrases} - {"", "and", "either"}
    return {phrase for phrase in phrases if re.search(rf"\b{phrase}\b", text)}


def test_the_rules_share_no_words_with_the_suites():
    cases = make_cases(cases_per_template=150)
    assert not shared_with([*cases["premise"], *cases["hypothesis"]])
    assert shared_with(["The cook greeted the judge."]) == {"greeted"}
    entries = [re.findall("[a-z]+", str(entry)) for entries in WORDS.values() for entry in entries]
    related = [
        (word, other)
        for words in entries
        for word, other in itertools.permutations(words, 2)
        if other in lexicon.wider(word) + lexicon.rivals(word, "ADJ") + lexicon.rivals(word, "NOUN")
    ]
    assert len(entries) > 100 and not related


def test_the_rules_share_no_words_with_hans(real_data):
    assert not shared_with(load_corpus("hans", splits="test")["test"]["premise"])


def test_a_missing_parser_is_explained(monkeypatch, tmp_path):
    def unreachable(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setenv("DEBIAS_NLI_PARSER", str(tmp_path))
    with pytest.raises(InputError, match="holds no spaCy pipeline"):
        parser_module.load_parser()
    monkeypatch.delenv("DEBIAS_NLI_PARSER")
    monkeypatch.setattr(parser_module.spacy.util, "is_package", lambda name: False)
    monkeypatch.setattr(parser_module, "snapshot_download", unreachable)
    with pytest.raises(InputError, match="python -m spacy download en_core_web_sm"):
        parser_module.load_parser()


@pytest.mark.slow
def test_rewrites_is_an_ordinary_method(parser, small_corpus, tiny_electra, tmp_path):
    options = {"model": tiny_electra, "epochs": 1, "probe_rows": 0, "batch_size": 20, "precision": "bf16"}
    result = run(small_corpus, "poe,poe+rewrites", out=tmp_path, **options)
    without, with_rewrites = (result.model(name)(small_corpus["test"]) for name in ("poe", "poe+rewrites"))
    assert abs(without - with_rewrites).max() > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("pages", ["methods/rewrites", "experiments/repair/13_repair.ipynb"])
def test_the_pages_that_need_the_parser_run(parser, pages):
    command = [Path(sys.executable).with_name("nbdev-test"), SOURCE / pages, "--n-workers", "0"]
    done = subprocess.run([*command, "--flags", "slow", "--ignore-fname", "none"], capture_output=True, text=True)
    assert "Success" in done.stdout, done.stdout + done.stderr


def test_a_passive_with_get_is_denied_with_do(parser):
    clause = clause_of("The thief got arrested by the police.")
    denials = [clause.say(negation=word) for word in ("not", "n't", "never")]
    assert denials == [
        f"The thief {words} arrested by the police." for words in ("did not get", "didn't get", "never got")
    ]
