"""A run's verdict names every method that ties."""

import pytest
from test_results import check_opening, made_run

PROBE = ("toy", "test", "probe_linear")


def run_with(probes=None, **accuracies):
    "A run in which each method has exactly these accuracies, on the test pairs and on the hard split."
    result = made_run(list(accuracies), more={name: {PROBE: probe} for name, probe in (probes or {}).items()})
    for name, both in accuracies.items():
        for split, value in zip(("test", "hard"), both, strict=True):
            where = f"method == '{name}' and dataset == 'toy' and split == '{split}' and metric == 'accuracy'"
            result.results.loc[result.results.query(where).index, "value"] = value
    return result


@pytest.mark.parametrize("focal", [(0.8, 0.6), (0.75, 0.65), (0.8, 0.5997)], ids=["same", "same sum", "prints alike"])
def test_methods_that_tie_are_all_named(focal):
    result = run_with(baseline=(0.8, 0.5), poe=(0.8, 0.6), gamer=(0.4, 0.7), focal=focal)
    said = result.verdict.split("Of 3 methods, ")[1].split(" tie for best on balance: against the baseline, ")
    assert set(said[0].split(" and ")) == {"poe", "focal"}
    assert said[1].startswith(f"{said[0].split()[0]} gains")
    check_opening(result)


def test_a_tenth_of_a_point_is_no_tie():
    verdict = run_with(baseline=(0.8, 0.5), poe=(0.8, 0.6), focal=(0.8, 0.601)).verdict
    assert "focal does best on balance" in verdict and " tie " not in verdict


def test_a_tie_is_named_with_no_baseline_and_behind_one():
    verdict = run_with(poe=(0.8, 0.6), focal=(0.8, 0.6)).verdict
    assert "Of 2 methods, poe and focal tie for best on balance: poe scores 60.0% on the hard split" in verdict
    verdict = run_with(baseline=(0.8, 0.7), poe=(0.8, 0.6), focal=(0.8, 0.6)).verdict
    assert "no method beats the baseline: poe and focal tie for nearest, and poe " in verdict
    assert "loses 10.0 on the hard split" in verdict


def test_a_collapsed_method_ties_with_none():
    result = run_with(baseline=(0.8, 0.5), poe=(0.8, 0.6), focal=(0.8, 0.6))
    result.results.loc[len(result.results)] = ["poe", 0, "toy", "test", "top_class_share", 0.99]
    assert "focal does best" in result.verdict and " tie " not in result.verdict


@pytest.mark.parametrize(("focal", "named"), [(0.34, "each of poe and focal"), (0.35, "poe")])
def test_a_tie_on_the_probe_is_named(focal, named):
    probes = {"baseline": 0.9, "poe": 0.34, "focal": focal}
    verdict = run_with(probes, baseline=(0.8, 0.5), poe=(0.8, 0.6), focal=(0.8, 0.52)).verdict
    assert f"reads 34.0% of the labels after {named}, against 90.0% for the baseline" in verdict
