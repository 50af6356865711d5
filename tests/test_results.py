"""Every kind of result opens with a verdict, and saves its tables and figures for a paper."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection
from scipy import stats

from debias_nli import InputError, StudyResult, audit, clean, demo_corpus, load_repair, load_run, load_study
from debias_nli.advice import command_line
from debias_nli.commands.output import add_experiment_output_options, show
from debias_nli.experiments.findings.comparisons import too_few_seeds
from debias_nli.experiments.findings.summary import harm_warnings
from debias_nli.experiments.repair.verdict import name_shortcuts, outcomes
from debias_nli.experiments.run.result import RunResult
from debias_nli.measure import artefacts, cases, progress, reliance
from debias_nli.measure.statistics import paired_change
from debias_nli.models.experts import fit_expert
from debias_nli.reporting.result import Result
from debias_nli.reporting.tables import latex
from debias_nli.reporting.words import COMMAND

FIXTURES, STUDIES = Path(__file__).parent / "fixtures", Path(__file__).parents[1] / "results" / "studies"
COLUMNS = ["method", "seed", "dataset", "split", "metric", "value"]
ODD = r"=<b>R&D 5% $x_1$ \input{a}"
TRUE = {"baseline": (0.80, 0.50), "poe": (0.79, 0.60), "focal": (0.80, 0.53), "gamer": (0.40, 0.70)}
CORPUS = demo_corpus(train_rows=300, test_rows=150, cue_rate=0.7)


def planted(method, seed, shift=0.0, more=None):
    """One model's rows, with a little noise."""
    noise = np.random.default_rng([seed, len(method)]).normal(0, 0.002, 3) + shift
    test, hard = TRUE[method]
    figures = {("toy", "train", "rows"): 1000}
    for where, accuracy, error in zip(
        [("toy", "test"), ("toy", "hard"), (ODD, "test")], [test, hard, hard - 0.1], noise, strict=True
    ):
        own = {"rows": 400, "accuracy": accuracy + error, "majority_accuracy": 0.35, "expert_accuracy": 0.66}
        figures |= {(*where, metric): value for metric, value in (own | {"bias_agreement": 0.7}).items()}
    figures |= {("suites", "negation", "pass_rate"): hard, ("suites", "negation", "best_control"): 0.4}
    figures |= {("toy", "test", "my_measure"): 1200 + seed} | (more or {})
    return [(method, seed, *key, value) for key, value in figures.items()]


def made_run(methods=tuple(TRUE), seeds=5, warnings=(), more=None):
    rows = [
        row for seed in range(seeds) for name in methods for row in planted(name, seed, more=(more or {}).get(name))
    ]
    record = json.loads((FIXTURES / "run-0.1.0" / "run.json").read_text()) | {"warnings": list(warnings)}
    record["plan"] |= {"methods": {name: {} for name in methods}, "seeds": list(range(seeds))}
    return RunResult(pd.DataFrame(rows, columns=COLUMNS), pd.DataFrame(), record, Path("out"))


def made_study(folder=Path("out")):
    """Two sizes of two methods, with the second of poe's two strengths chosen."""
    tried = [("baseline", np.nan), ("poe", 0.2), ("poe", 0.4)]
    rows = [
        (*row, dim, f"{method}{setting}-{dim}-{seed}", setting)
        for seed in range(4)
        for dim in (8, 16)
        for method, setting in tried
        for row in planted(method, seed, dim / 400 - 0.03 * (setting == 0.2))
    ]
    frontier = pd.DataFrame(rows, columns=[*COLUMNS, "dim", "run", "setting"])
    results = frontier[frontier["setting"] != 0.2].drop(columns="setting").reset_index(drop=True)
    record = json.loads((FIXTURES / "study-0.2.0" / "study.json").read_text()) | {"title": "Study", "max_cost": 0.5}
    choice = {"method": "poe", "option": "poe.strength", "setting": 0.4}
    record["chosen"] = {f"poe, dim {dim}": choice | {"cost": dim / 20, "within": dim == 8} for dim in (8, 16)}
    history = pd.DataFrame({"method": ["poe"], "epoch": [1]})
    return StudyResult(results, history, record, folder, frontier=frontier)


def analyses():
    train, test = CORPUS["train"], CORPUS["test"]
    expert, perfect = fit_expert(train), np.eye(3)[test["label"].map(["entailment", "neutral", "contradiction"].index)]
    models, stored = {"biased": expert, "perfect": perfect}, load_run(FIXTURES / "run-0.1.0")
    return [
        *(each(models, test, expert) for each in (reliance.bias_agreement, reliance.artefact_errors)),
        *(each(models, test) for each in (reliance.changed_errors, reliance.answer_confidence, cases.negation_overlap)),
        cases.side_by_side(expert),
        artefacts.lexical_features(expert),
        artefacts.confident_hypotheses(expert, train, test, threshold=np.median(expert(train).max(axis=1))),
        artefacts.weight_distribution(np.ones(len(train)), train, expert),
        progress.training_curves(stored.history),
        progress.training_time(stored.results),
    ]


KINDS = {
    "audit": lambda: [audit(CORPUS)],
    "clean": lambda: [clean(CORPUS["train"], **options) for options in ({}, {"keep": 0.5}, {"hard": True})],
    "analyses": analyses,
    "run": lambda: [made_run(), made_run(["poe"], 1), load_run(FIXTURES / "run-0.1.0"), made_run().compare("poe")],
    "study": lambda: [
        made_study(),
        load_study(FIXTURES / "study-0.2.0"),
        load_study(STUDIES / "poe-all").part("poe-table1"),
    ],
    "repair": lambda: [load_repair(FIXTURES / "repair-format-1")],
}


def check_opening(result):
    found, advice = result.verdict.split(" Next, ")
    assert isinstance(result, Result) and 2 <= len(re.split(r"(?<=\.) (?=[A-Z])", found)) <= 3
    assert COMMAND.search(advice) and " --" not in COMMAND.sub("", advice) and not re.search(r"\bnan\b", found)
    title, opening, *_ = str(result).split("\n\n")
    assert opening.split() == found.split() and title != "Study"
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == result.verdict
    assert result.tables and not {"change", "introduced"} & {name for each in result.tables.values() for name in each}


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_opens_with_what_was_found_and_what_to_do(kind):
    for result in KINDS[kind]():
        check_opening(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(folder.name for folder in STUDIES.iterdir()))
def test_a_published_study_opens_with_its_claims_counted(name):
    result = load_study(STUDIES / name)
    check_opening(result)
    if (file := STUDIES / name / "tables" / "claims.csv").exists():
        stored = pd.read_csv(file)["verdict"]
        assert result.verdict.startswith(f"Of {len(stored)} claim")
        assert result.tables["claims"]["verdict"].tolist() == stored.tolist()
    worded = [table for name, table in result.tables.items() if name != "claims" and "±" in table.to_csv()]
    assert not worded


@pytest.mark.slow
@pytest.mark.parametrize("record", sorted(STUDIES.parent.rglob("study.json")), ids=lambda file: file.parent.name)
def test_a_published_studys_tables_come_from_its_results(record, tmp_path):
    load_study(shutil.copytree(record.parent, tmp_path / "copy")).save()
    for file in (tmp_path / "copy").rglob("*.csv"):
        stored = record.parent / file.relative_to(tmp_path / "copy")
        assert file.read_text(encoding="utf-8") == stored.read_text(encoding="utf-8"), stored


def test_a_runs_verdict_names_the_best_trade_and_not_the_method_that_games_the_hard_split():
    result = made_run()
    gains = 100 * (result.summary.loc["poe"] - result.summary.loc["baseline"])
    said = f"it gains {gains['hard split']:.1f} points on the hard split and {gains[ODD]:.1f} on {ODD}, but loses"
    assert "Of 3 methods, poe does best" in result.verdict and said in result.verdict
    assert f"is significant (p = {3 * 2 / 252:.3f} over 5 seeds)" in result.verdict
    assert "`debias-nli check out/models/baseline-0 out/models/poe-0`" in result.verdict
    assert (
        "no method beats"
        in made_run(["baseline", "gamer", "poe"], more={"poe": {("toy", "test", "accuracy"): 0.6}}).verdict
    )


def test_faulty_splits_and_collapse_come_first():
    copies = "{} are copies of training pairs, so their scores are too high."
    warnings = [copies.format("1,200 of the 1,200 dev pairs"), copies.format("30 of the 120 test pairs")]
    verdict = made_run(warnings=[*warnings, "No training pair is labelled neutral, so training"]).verdict
    assert verdict.startswith(
        "Take care: all the dev pairs and 25% of the test pairs are copies of training pairs; "
        "no training pair is labelled neutral. "
    )
    assert "Next, mend the splits" in verdict
    verdict = made_run(more={"poe": {("toy", "test", "top_class_share"): 0.99}}).verdict
    assert verdict.startswith("Take care: poe collapsed to one answer.") and "focal does best" in verdict
    result = made_run(more={"baseline": {("toy", "test", "top_class_share"): 0.99}})
    assert "train for longer" in result.verdict and "predicts one class" in str(result.compare("poe"))
    result = made_run(more={"poe": {("toy", "test", "top_class_share"): 0.99}})
    result.results.loc[result.results.query("metric == 'top_class_share' and seed > 1").index, "value"] = 0.4
    assert result.verdict.startswith("Take care: poe (in 2 of 5 seeds) collapsed")


def test_a_run_says_when_no_model_beats_a_constant():
    low = {name: {("toy", "test", "accuracy"): 0.33 + 0.01 * (name == "poe")} for name in TRUE}
    verdict = made_run(more=low).verdict
    assert verdict.startswith("Take care: no model beats always giving") and "train for longer" in verdict
    assert "no model beats" not in made_run().verdict


def test_an_audit_finds_the_faults_that_a_run_sends_it():
    train = CORPUS["train"]
    verdict = audit({"train": train[train["label"] != "neutral"], "test": CORPUS["test"]}).verdict
    assert "No training pair is labelled neutral" in verdict
    assert (
        "No training pair"
        not in audit({name: pairs.query("label != 'neutral'") for name, pairs in CORPUS.items()}).verdict
    )


@pytest.mark.parametrize(
    "rows, right, said",
    [
        (18, 2, "turn on negation (89%)"),
        (10, 7, "too few"),
        (100, 80, "turn on negation (20%)"),
        (100, 81, "no shortcut"),
    ],
)
def test_a_repair_names_a_shortcut_that_even_a_few_rewrites_prove(rows, right, said):
    table = pd.DataFrame([{"part": "rewrites", "split": "negation", "rows": rows, "untouched": right / rows}])
    assert said in name_shortcuts(table)


def test_a_table_too_wide_for_a_terminal_is_shown_in_blocks():
    more = {(f"set{number}", "test", "accuracy"): number / 100 for number in range(20)}
    result = made_run(["poe"], 2, more={"poe": more})
    result.results = result.results[result.results["dataset"] != ODD]
    assert max(map(len, str(result).splitlines())) <= 120 and "19.0 ± 0.0" in str(result)


def test_advice_on_seeds_is_in_the_callers_words():
    assert made_run(seeds=1).verdict.endswith("pass seeds=5.")
    with command_line():
        assert made_run(seeds=1).verdict.endswith("pass --seeds 5.")


@pytest.mark.parametrize("comparisons", [1, 2, 7, 40])
def test_too_few_seeds_is_when_the_clearest_result_would_not_be_significant(comparisons):
    for seeds in range(1, 9):
        least = comparisons * stats.mannwhitneyu(np.arange(seeds), np.arange(seeds) + 99, method="exact").pvalue
        assert (too_few_seeds(seeds, comparisons) is None) == (least < 0.05)


def test_any_method_is_tested_against_any_other():
    result = made_run()
    found = result.compare("poe", "focal").table.set_index("figure")
    rows = result.results.query("split == 'hard' and metric == 'accuracy'")
    poe, focal = (rows["value"][rows["method"] == name].to_numpy() for name in ("poe", "focal"))
    expected = [(poe - focal).mean(), *stats.ttest_rel(poe, focal).confidence_interval()]
    assert found.loc["hard split", ["difference", "difference_low", "difference_high"]].tolist() == pytest.approx(
        expected
    )
    assert found["mann_whitney_p"]["hard split"] == pytest.approx(stats.mannwhitneyu(poe, focal, method="exact").pvalue)
    assert found["difference"]["negation suite"] == pytest.approx(0.07)
    for names, message in ((["peo", "focal"], "Did you mean 'poe'"), (["poe", "poe"], "no runs to compare")):
        with pytest.raises(InputError, match=message):
            result.compare(*names)


def test_the_command_line_shows_and_saves_a_comparison(capsys, tmp_path):
    parser = argparse.ArgumentParser()
    add_experiment_output_options(parser)
    show(made_study(), parser.parse_args(["--compare", "baseline", "poe", "--json", "--paper", str(tmp_path)]))
    document = json.loads(capsys.readouterr().out)
    assert (document["method"], document["reference"]) == ("baseline", "poe") and "4 seeds" in document["verdict"]
    saved = pd.read_csv(tmp_path / "contrast-comparisons.csv")["difference"]
    assert saved.tolist() == pytest.approx([row["difference"] for row in document["comparisons"]])


def test_a_study_compares_like_with_like():
    study = made_study()
    found = study.compare("baseline", "poe").table.query("figure == 'test'")
    assert found[["dim", "reference"]].to_numpy().tolist() == [[8, "poe, dim 8"], [16, "poe, dim 16"]]
    sizes = study.compare("poe, dim 16", "poe, dim 8").table.set_index("figure")
    assert sizes["difference"]["test"] == pytest.approx(8 / 400)


@pytest.mark.parametrize("make", [made_run, made_study])
def test_other_sets_suites_and_a_users_measure_are_shown(make):
    result = make()
    tables, seeds = result.tables, result.results["seed"].nunique()
    assert set(tables["measures"]["metric"]) == {"my_measure"}
    assert set(tables["measures"]["value"]) == {1200 + (seeds - 1) / 2}
    assert tables["suites"].query("method == 'poe'")["pass_rate"].tolist()[0] == pytest.approx(0.6)
    assert "suites" not in set(tables["sets"]["dataset"]) and "my_measure" in str(result) and "negation" in str(result)
    panels = next(iter(result.figures.values())).axes
    assert ODD in " ".join(panels[2].get_title().split()) + panels[2].get_xlabel()


@pytest.mark.parametrize("name", ["method", "seed", "seeds", "test", "run"])
def test_a_set_may_have_the_name_of_a_column(name):
    figures = {(name, "test", metric): 0.25 for metric in ("accuracy", "majority_accuracy")}
    result = made_run(["baseline", "poe"], 2, more=dict.fromkeys(TRUE, figures))
    table = result.tables["accuracy"]
    assert table[name if name == "run" else f"{name} (eval)"].tolist() == [0.25] * 2
    assert table[["method", "seeds"]].to_numpy().tolist() == [["baseline", 2], ["poe", 2]]


def test_a_study_keeps_and_shows_its_frontier(tmp_path):
    study = made_study(tmp_path)
    study.save()
    (tmp_path / "study.json").write_text(json.dumps(study.record))
    again = load_study(tmp_path)
    assert again.frontier["value"].tolist() == pytest.approx(study.frontier["value"].tolist())
    assert str(again).startswith("A study of baseline and poe on toy, by dim")
    assert "For poe, dim 8, poe.strength is 0.4" in str(again) and "poe, dim 16 is over the max_cost of 0.5" in str(
        again
    )
    rings = [each.get_offsets() for each in again.figures["frontier"].axes[0].findobj(PathCollection)]
    chosen = 100 * again.runs.query("method == 'poe'").groupby("dim")[["test", "hard split"]].mean()
    assert np.concatenate(rings).data == pytest.approx(chosen.to_numpy())


@pytest.mark.parametrize("cut", ["in a line", "at a line", "empty", "missing", "not text"])
@pytest.mark.parametrize(
    "stored, file", [("run-0.3.0", "results.csv"), ("run-0.3.0", "frontier.csv"), ("study-0.2.0", "results.csv")]
)
def test_a_damaged_table_is_named(stored, file, cut, tmp_path):
    path = shutil.copytree(FIXTURES / stored, tmp_path / "copy") / file
    whole = path.read_bytes()
    kept = {"in a line": whole[:-9], "at a line": b"".join(whole.splitlines(True)[:20]), "not text": b"\xff\xfe\0\n"}
    path.unlink() if cut == "missing" else path.write_bytes(kept.get(cut, b""))
    with pytest.raises(InputError, match=file):
        (load_run if "run" in stored else load_study)(path.parent)


@pytest.mark.parametrize(
    "rows, fixed, broken, part, max_cost, expected",
    [
        (100, 3, 5, "eval", 0.01, False),  # Two points, and two pairs
        (5000, 150, 250, "eval", 0.01, True),
        (5000, 0, 40, "eval", 0.01, False),  # Clear, and under a point
        (5000, 0, 40, "eval", 0.005, True),
        (5000, 0, 125, "eval", 0.05, True),
        (5000, 0, 125, "cost", 0.03, False),  # What was agreed to
        (5000, 0, 250, "cost", 0.03, True),
    ],
)
def test_a_run_and_a_repair_agree_on_harm(rows, fixed, broken, part, max_cost, expected):
    before, after = np.arange(rows) >= fixed, np.arange(rows) < rows - broken
    change = dict(zip(["change", "change_low", "change_high"], paired_change(before, after), strict=True))
    figures = {"rows": rows, "accuracy": after.mean(), "pairs_fixed": fixed, "pairs_broken": broken}
    scored = [("poe", 0, part, "test", *each) for each in figures.items()]
    warned = harm_warnings(pd.DataFrame([("poe", 0, "cost", "train", "rows", 9), *scored], columns=COLUMNS), max_cost)
    assert bool(warned) == (outcomes(pd.DataFrame([change | {"part": part}]), max_cost)[0] == "harmed") == expected


def test_terms_are_explained_and_no_record_is_dumped():
    page = audit(CORPUS)._repr_html_()
    assert "“pmi” is" in page and "“z” is" in page and "versions:" not in page and "How this was made" in page
    assert "“probe_max20” is" in str(load_run(FIXTURES / "run-0.1.0"))


def test_a_verdicts_commands_can_be_pasted(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CORPUS["train"].to_csv("-Ann's $pairs.csv", index=False)
    status, printed, _ = cli("audit", "./-Ann's $pairs.csv", "--json", "--paper", "paper")
    assert status == 0 and {"audit-cues.tex", "audit-cues.pdf"} <= {file.name for file in Path("paper").iterdir()}
    assert cli(*shlex.split(COMMAND.findall(json.loads(printed)["verdict"])[0])[1:])[0] == 0
    assert len(pd.read_csv("kept-50--Ann's $pairs.csv")) == 150


def test_files_for_a_paper_have_the_numbers_and_keep_text_as_text(tmp_path):
    result = made_run()
    names = {path.name for path in result.save_for_paper(tmp_path)}
    assert {f"run-accuracy.{suffix}" for suffix in ("csv", "tex", "pdf", "svg")} <= names
    saved = pd.read_csv(tmp_path / "run-accuracy.csv")
    assert saved[f"'{ODD}"].tolist() == pytest.approx(result.summary[ODD].tolist())
    written = (tmp_path / "run-sets.tex").read_text(encoding="utf-8")
    assert r"\toprule" in written and r"R\&D 5\% \$x\_1\$" in written and r"\input" not in written
    assert "<b>" not in result._repr_html_() + (tmp_path / "run-accuracy.svg").read_text(encoding="utf-8")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_prints_what_was_typed(tmp_path):
    texts = [ODD, "[a] *b --c <<d>>", '#1 ~2 ^3 {4} "5" |', r"\\ \end{tabular} %", "*x", "77.0 ± 0.7"]
    table = latex(pd.DataFrame({"a_b": texts}), ["word"])
    start = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern}\usepackage{booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{start}\n{table}\\end{{document}}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, capture_output=True)
    printed = subprocess.run(["pdftotext", "-layout", "a.pdf", "-"], cwd=tmp_path, check=True, capture_output=True)
    assert "".join(["a_b", *texts]).replace(" ", "") in "".join(printed.stdout.decode().split())
