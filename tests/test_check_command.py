import json

import pandas as pd
import pytest

from debias_nli.data.synthetic import demo_corpus
from debias_nli.measure.suites.cases import TEMPLATES, make_cases, write_cases
from debias_nli.models.experts import fit_expert


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = demo_corpus(train_rows=60, test_rows=1)["train"]
    fit_expert(train).save("first")
    fit_expert(train, "overlap").save("second")
    write_cases(make_cases(TEMPLATES[10:16], cases_per_template=4), "few.jsonl")


def test_two_models_give_json_tables_and_a_report(cli, tmp_path):
    status, out, _ = cli("check", "first", "second", "--suites", "numeric", "--json", "--out", "checks")
    document = json.loads(out)
    assert status == 0 and document["suites"] == document["models"]["first"]["suites"]
    assert document["suites"]["numeric"]["cases"] >= 500 and len(document["controls"]) == 3
    table = pd.read_csv("checks/suites.csv").query("not control")
    assert table[["model", "suite"]].to_numpy().tolist() == [["first", "numeric"], ["second", "numeric"]]
    assert table["pass_rate"][1] == pytest.approx(
        document["models"]["second"]["suites"]["numeric"]["pass_rate"], abs=1e-4
    )
    assert pd.read_csv("checks/comparisons.csv")["reference"].tolist() == ["first"]
    assert "Compared with first" in (tmp_path / "checks/report.html").read_text()


def test_fail_under_gates_on_the_exact_rate(cli):
    rate = json.loads(cli("check", "first", "--cases", "few.jsonl", "--json")[1])["suites"]["negation"]["pass_rate"]
    assert cli("check", "first", "--cases", "few.jsonl", "--fail-under", rate)[0] == 0
    status, out, err = cli("check", "first", "--cases", "few.jsonl", "--fail-under", rate + 0.001, "--json")
    assert status == 1 and "of negation, under" in err and json.loads(out)["model"] == "first"


def test_export_needs_no_model_and_takes_perturbed_pairs(cli, tmp_path):
    (tmp_path / "mine.csv").write_text("premise,hypothesis,label\nTom is not sleeping.,Tom sleeps.,contradiction\n")
    assert cli("check", "--cases", "few.jsonl", "--perturb", "mine.csv", "--export", "all.jsonl")[:2] == (0, "")
    exported = pd.read_json("all.jsonl", lines=True)
    assert exported["suite"].value_counts().to_dict() == {"negation": 24, "perturbation": 3}
    assert list(json.loads(cli("check", "first", "--cases", "all.jsonl", "--json")[1])["suites"]) == [
        "negation",
        "perturbation",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "at least one MODEL"),
        ("--export all.jsonl --fail-under 0.5", "at least one MODEL"),
        ("first first", "named twice"),
        ("first --fail-under 80", "fraction from 0 to 1"),
        ("first --fail-under nan", "fraction from 0 to 1"),
        ("first --cases few.jsonl --suites negaton", "Did you mean 'negation'?"),
        ("first --cases absent.jsonl", "Cannot read absent.jsonl"),
        ("first --split dev", "--perturb"),
        ("--export all.csv", ".jsonl file"),
        ("--cases few.jsonl --export few.jsonl", "is an input"),
        ("first --out few.jsonl", "is a file"),
        ("first --out .", "another command's report"),
    ],
)
def test_mistakes_get_one_message(cli, tmp_path, words, message):
    (tmp_path / "report.html").write_text("A run's report")
    status, out, err = cli("check", *words.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
