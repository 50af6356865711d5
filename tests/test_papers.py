"""The named studies: their verdicts on planted effects, and each of them end to end at the smoke scale."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from debias_nli import load_study, run_study
from debias_nli.experiments.trials.grid import expand
from debias_nli.messages import InputError
from debias_nli.papers import stacey_grids
from debias_nli.papers.catalogue import EXPERIMENTS
from debias_nli.papers.claims import FAILS, HOLDS, UNTOLD
from debias_nli.papers.pages import PaperStudies
from debias_nli.papers.result import StudyResult

PROBES = ["probe_max20", "probe_linear", "probe_mlp"]
PUBLISHED = Path(__file__).parents[1] / "results" / "studies"


def planted(name, figures, scale="paper", only=None):
    """The paper's grid, with `figures(method, settings)` plus a little noise in place of training."""
    rng, rows = np.random.default_rng(0), []
    for number, point in enumerate(filter(only, expand(EXPERIMENTS[name].study(scale)))):
        settings = {key.removeprefix("adversarial."): value or 0 for key, value in point.settings.items()}
        settings["seed"] = point.seed
        found = {("snli", "test", metric): 0.6 for metric in ["accuracy", "bias_agreement", "expert_accuracy", *PROBES]}
        found |= {("snli", "test", "probe_majority"): 0.34, ("snli", "test", "majority_accuracy"): 0.34}
        for key, value in (found | {("snli", "hard", "accuracy"): 0.6} | figures(point.method, settings)).items():
            figure = dict(zip(("dataset", "split", "metric"), key, strict=True), value=value + rng.normal(0, 1e-4))
            rows.append({"method": point.method, "seed": point.seed} | figure | point.settings | {"run": str(number)})
    record = {"name": name, "scale": scale, "failures": [], "substitutes": []}
    return StudyResult(pd.DataFrame(rows), pd.DataFrame(), record, Path()).findings


def verdicts(findings):
    return [claim.verdict for claim in findings.claims]


def on_test(**metrics):
    return {("snli", "test", metric): value for metric, value in metrics.items()}


def test_table1_holds_on_its_own_figures_and_fails_on_no_effect():
    table = {
        256: [65, 44, 42, 43, 44],
        512: [65, 52, 45, 44, 44],
        1024: [66, 58, 53, 52, 52],
        2048: [66, 62, 58, 57, 53],
    }

    def published(_, run):
        return on_test(probe_max20=table[run["dim"]][[0, 1, 5, 10, 20].index(run["adversaries"])] / 100)

    found = planted("stacey-table1", published)
    assert verdicts(found) == [HOLDS] * 4
    assert [float(claim.ours.split()[0]) for claim in found.claims] == pytest.approx(
        [float(claim.paper.split()[0]) for claim in found.claims], abs=0.11
    )
    assert found.tables()["probe_max20"].set_index("dim")["20"]["2048"].startswith("53.0")
    assert verdicts(planted("stacey-table1", lambda *_: {})) == [FAILS] * 4


def test_table1_up_to_512_is_judged_by_the_papers_rows_for_those_sizes():
    def published(_, run):
        row = {256: {0: 65, 1: 44, 5: 42, 10: 43, 20: 44}, 512: {0: 65, 1: 52, 5: 45, 10: 44, 20: 44}}[run["dim"]]
        return on_test(probe_max20=row[run["adversaries"]] / 100)

    def mirrored(_, run):
        return {key: 1 - value for key, value in published(_, run).items()}

    found = planted("stacey-table1", published, only=lambda run: run.settings["dim"] <= 512)
    assert [claim.paper for claim in found.claims] == [
        "-21 at 512",
        "-8 at 512",
        "+3 from 256 to 512",
        "+8 from 256 to 512",
    ]
    assert verdicts(found) == [HOLDS] * 4
    assert verdicts(planted("stacey-table1", mirrored, only=lambda run: run.settings["dim"] <= 512)) == [FAILS] * 4
    assert verdicts(planted("stacey-table1", published, only=lambda run: run.settings["dim"] == 512)) == [UNTOLD] * 4


@pytest.mark.parametrize(("sign", "expected"), [(1, HOLDS), (-1, FAILS)])
def test_sizes_that_train_at_different_rates_judge_no_claim_about_size(sign, expected):
    def figures(_, run):
        return on_test(probe_max20=0.5 + sign * (run["dim"] / 2048 - 2) * run["adversaries"] / 100)

    at_own_rates, at_one_rate = (planted("stacey-table1", figures, scale) for scale in ("full-size", "paper"))
    assert verdicts(at_own_rates) == [expected] * 2 + [UNTOLD] * 2
    assert "learning_rate" in at_own_rates.warnings[0]
    assert UNTOLD not in verdicts(at_one_rate) and not at_one_rate.warnings


@pytest.mark.parametrize("rate", [None, 1e-3, 7e-4])
def test_a_part_has_every_size_whether_or_not_they_share_a_rate(rate):
    study = EXPERIMENTS["stacey-table1"].study("full-size")
    if rate:
        study = replace(stacey_grids.at_one_rate(study), options=study.options | {"learning_rate": rate})
    points = {str(number): point for number, point in enumerate(expand(study))}
    figure = {"dataset": "snli", "split": "test", "metric": "accuracy", "value": 0.6}
    rows = [
        {"method": run.method, "seed": run.seed} | figure | run.settings | {"run": key} for key, run in points.items()
    ]
    runs = {key: {"parts": run.parts, "seed": run.seed, "options": run.config.as_dict()} for key, run in points.items()}
    record = {"name": "stacey-table1", "scale": "full-size", "runs": runs}
    part = StudyResult(pd.DataFrame(rows), pd.DataFrame(rows), record, Path()).part("stacey-table2")
    assert part.runs.groupby("dim").size().to_dict() == dict.fromkeys([256, 512, 1024, 2048], 2 * 3)
    assert ("learning_rate" in part.runs) == (rate is None)


def test_a_missing_run_does_not_pass_for_an_effect_of_size():
    def lacks_the_low_cells(run):
        return run.settings["dim"] < 2048 or run.seed == 0 or run.settings["adversarial.adversaries"] not in (5, 10)

    def figures(_, run):
        return on_test(probe_max20=0.4 if run["adversaries"] in (5, 10) else 0.6)

    by_size = planted("stacey-table1", figures, only=lacks_the_low_cells).claims[2]
    assert float(by_size.ours.split()[0]) == 0 and by_size.verdict == FAILS


def test_table2_still_counts_the_claims_about_sizes_that_were_not_run():
    found = planted("stacey-table2", lambda *_: {}, only=lambda run: run.settings["dim"] <= 512)
    assert verdicts(found) == [FAILS] * 2 + [UNTOLD] * 4
    assert [(claim.paper, claim.ours) for claim in found.claims[2:4]] == [("-6.3", "not run"), ("-2.9", "not run")]


def test_an_advantage_that_only_the_weak_probe_sees():
    found = planted("stacey-table2", lambda _, run: on_test(probe_max20=0.6 - 0.01 * run["adversaries"]))
    assert verdicts(found) == [HOLDS] * 3 + [FAILS] * 3 and not found.warnings
    assert verdicts(planted("stacey-table2", lambda *_: {})) == [FAILS] * 6


@pytest.mark.parametrize("name", ["table1", "table2", "table3", "weighting", "figure2", "hard"])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_small_model_neither_confirms_nor_refutes_a_claim_about_a_large_one(name, sign):
    def figures(_, run):
        change = sign * 0.01 * run["adversaries"]
        return on_test(**dict.fromkeys(PROBES, 0.6 + change)) | {("snli", "hard", "accuracy"): 0.6 + change}

    assert set(verdicts(planted(f"stacey-{name}", figures, "cpu"))) == {UNTOLD}
    assert set(verdicts(planted(f"stacey-{name}", figures, "full-size"))) != {UNTOLD}


def test_collapsed_seeds_are_counted_and_kept_out_of_means():
    def figures(_, run):
        wrecked = (run["dim"], run["adversaries"]) == (512, 1) and run["seed"] > 0
        return on_test(accuracy=0.35, probe_max20=0.34) if wrecked else {}

    tables = planted("stacey-table1", figures).tables()
    assert tables["probe_max20"].set_index("dim")["1"]["512"] == "60.0"
    assert tables["collapsed"].to_numpy().tolist() == [["adversarial", "512", "1", "2", "3"]]


@pytest.mark.parametrize("name", ["table1", "figure1", "figure2", "table2", "weighting", "hard", "table4"])
def test_a_method_that_always_collapses_wins_no_claim(name):
    def figures(_, run):
        return on_test(accuracy=0.34, **dict.fromkeys(PROBES, 0.34)) if run["adversaries"] in (5, 20) else {}

    found = planted(f"stacey-{name}", figures)
    assert HOLDS not in verdicts(found) and len(found.tables()["collapsed"])
    assert not any("nan" in claim.ours for claim in found.claims)


def test_a_lead_at_every_strength_needs_a_sound_run_at_each():
    def figures(_, run):
        wrecked = run["adversaries"] == 20 and run["strength"] > 0.5
        return on_test(accuracy=0.34 if wrecked else 0.6, **dict.fromkeys(PROBES, 0.6 - 0.005 * run["adversaries"]))

    lead = planted("stacey-figure2", figures).claims[0]
    assert (lead.ours, lead.verdict) == ("+9.5 at worst (6 λ collapsed)", UNTOLD)


@pytest.mark.parametrize(
    ("whole", "part"),
    [("stacey-transfer", "stacey-order"), ("poe-all", "poe-variants"), ("poe-all", "poe-methods")],
)
def test_a_study_does_not_pass_its_runs_off_as_those_of_other_settings(whole, part):
    with pytest.raises(InputError, match=f"does not hold the runs of {part}"):
        load_study(PUBLISHED / whole).part(part)


def test_a_part_needs_its_own_tables_and_cannot_be_saved_over_the_whole(tmp_path):
    whole = load_study(shutil.copytree(PUBLISHED / "poe-all", tmp_path / "whole"))
    with pytest.raises(InputError, match="only a part"):
        whole.part("poe-table1").save()
    with pytest.raises(InputError, match="needs tables that only"):
        whole.part("poe-figure2").part("poe-table2")


@pytest.mark.slow
def test_some_runs_of_a_study_judge_nothing_but_give_the_tables_that_they_fill(tmp_path):
    def small(run):
        return run.settings["dim"] == 4 and run.seed == 0

    some = run_study("stacey-table1", tmp_path / "stacey-table1", scale="smoke", only=small, store=tmp_path / "store")
    assert not some.findings.claims and "lacks 3 of its runs" in some.findings.warnings[-1]
    assert not some.holds("stacey-table1")
    with pytest.raises(InputError, match="does not hold the runs of stacey-hard"):
        some.part("stacey-hard")
    hard = some.part("stacey-hard", up_to=4)
    assert set(hard.runs.index) == set(some.runs.index) and len(hard.findings.claims) == 1
    assert len(PaperStudies(tmp_path).load("stacey-table1", up_to=4).findings.claims) == 4

    whole = run_study("stacey-table1", some.folder, scale="smoke", store=tmp_path / "store")
    assert len(whole.findings.claims) == 4 and whole.runs["test"][some.runs.index].equals(some.runs["test"])


@pytest.mark.slow
def test_the_second_papers_tables_wait_for_both_models_of_a_seed(tmp_path):
    def with_runs(*picked, name="poe-all"):
        def only(run):
            return (run.method, run.seed) in picked and run.settings["poe-reweight.power"] in (None, 1.5)

        return run_study(name, tmp_path / name, scale="smoke", only=only, store=tmp_path / "store")

    unpaired = ("baseline", 1), ("poe-reweight", 0)
    with pytest.raises(InputError, match="does not hold the runs of poe-figure1"):
        with_runs(*unpaired).part("poe-figure1")
    paired = with_runs(*unpaired, ("baseline", 0)).part("poe-figure1")
    assert set(paired.gathered["changes"]["seed"]) == {0} and paired.findings.claims
    with pytest.raises(InputError, match="lacks them"):
        with_runs(*unpaired, ("baseline", 0), name="poe-figure1").part("poe-figure1")


def test_an_advantage_that_only_the_codes_weighting_gives():
    def figures(_, run):
        return on_test(**dict.fromkeys(PROBES, 0.6 - 0.005 * run["adversaries"] * (run["weighting"] == "code")))

    assert verdicts(planted("stacey-weighting", figures)) == [HOLDS, FAILS] * 2
    assert verdicts(planted("stacey-figure2", figures)) == [HOLDS, HOLDS, UNTOLD, HOLDS]  # One seed cannot refute


def test_table3_and_the_hard_test_point_the_papers_way():
    def published(_, run):
        return on_test(
            **dict(zip(PROBES, (0.61, 0.61, 0.62) if run["head"] == "mlp" else (0.56, 0.56, 0.66), strict=True))
        )

    assert verdicts(planted("stacey-table3", published)) == [HOLDS] * 6
    for gain, expected in ((0.001, HOLDS), (-0.001, FAILS)):
        found = planted(
            "stacey-hard",
            lambda _, run, gain=gain: {("snli_hard", "test", "accuracy"): 0.6 + gain * run["adversaries"]},
        )
        assert verdicts(found) == [expected]


def test_table4_chooses_on_dev_and_scores_both_ways():
    def figures(_, run):
        # Dev prefers λ = 0.1, and test prefers 0.9. The ensemble gains only when two classes are scored three ways.
        gain = {0.1: 0.1, 0.5: 0.2, 0.9: 0.3}[run["strength"]] if run["adversaries"] == 20 else 0
        return {
            ("snli", "dev", "accuracy"): 0.6,
            ("sprl", "dev", "accuracy"): 0.5,
            ("sprl", "dev", "accuracy_three_way"): 0.5 - gain,
            ("sprl", "test", "accuracy"): 0.5,
            ("sprl", "test", "accuracy_three_way"): 0.3 + gain,
            ("sprl", "test", "majority_accuracy"): 0.65,
        }

    found = planted("stacey-table4", figures)
    assert found.tables()["accuracy_three_way"].set_index("dataset")["ensemble"].tolist()[1:] == ["+10.0", "+5.0"]
    assert verdicts(found) == [HOLDS] * 3 + [FAILS] * 3


@pytest.mark.parametrize("slope, expected", [(-1, HOLDS), (1, FAILS)])
def test_transfer_is_judged_within_an_architecture(slope, expected):
    def figures(_, run):
        size, bias = run["dim"] / 10_000, run["adversaries"] / 1000
        return on_test(**dict.fromkeys(PROBES, 0.4 + size + bias)) | {
            ("sick", "test", "accuracy"): 0.4 + size + slope * bias,
            ("sick", "test", "majority_accuracy"): 0.5,
        }

    assert verdicts(planted("stacey-transfer", figures)) == [expected] * 2


def test_wrecked_runs_do_not_make_a_correlation():
    def figures(_, run):
        wrecked = run["strength"] > 0.8
        found = on_test(**dict.fromkeys(PROBES, 0.6 - 0.2 * wrecked), top_class_share=0.4 + 0.6 * wrecked)
        return found | {("sick", "test", "accuracy"): 0.4 + 0.1 * wrecked, ("sick", "test", "majority_accuracy"): 0.5}

    assert planted("stacey-transfer", figures).tables()["correlations"]["correlation"].abs().max() < 0.2


def test_a_small_fall_in_agreement_has_the_direction_and_not_the_size():
    found = planted("poe-table1", lambda method, _: on_test(bias_agreement=0.6 - 0.01 * (method != "baseline")))
    assert verdicts(found) == [HOLDS, FAILS, HOLDS, FAILS, FAILS]


def test_the_paper_scale_refuses_substitutes(cli, tmp_path):
    status, _, messages = cli(
        "study", "stacey-table1", "--scale", "paper", "--data", "demo", "--out", tmp_path / "study"
    )
    assert status == 2 and "not SNLI" in messages and "--allow-substitutes" in messages


@pytest.mark.slow
def test_the_paper_scale_refuses_a_partial_snli(cli, real_data, tmp_path):
    words = "study", "poe-table1", "--scale", "paper", "--set", "train_rows=5000", "--out", tmp_path / "study"
    assert "has 5,000 pairs, where SNLI has 549,367" in cli(*words)[2]


@pytest.mark.slow
@pytest.mark.parametrize("paper", ["stacey", "poe"])
def test_every_named_study_runs_and_reopens_without_its_runs(paper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEBIAS_NLI_SCALE", "smoke")
    for name in [name for name in EXPERIMENTS if name.startswith(paper)]:
        result = run_study(name, name)
        assert result.failures.empty and result.findings.tables() and set(verdicts(result.findings)) <= {UNTOLD}
        shutil.rmtree(Path(name, "runs"))
        assert load_study(name).findings.tables().keys() <= {file.stem for file in Path(name, "tables").iterdir()}
        assert str(tmp_path.parent) not in Path(name, "study.json").read_text()
    whole = load_study({"stacey": "stacey-transfer", "poe": "poe-all"}[paper])
    parts = [name for name, each in EXPERIMENTS.items() if each.whole == whole.record["name"]]
    assert len(parts) == 11
    for name in parts:
        own, part = load_study(name).findings.tables(), whole.part(name).findings.tables()
        assert {key: table.to_csv() for key, table in part.items()} == {key: own[key].to_csv() for key in own}
