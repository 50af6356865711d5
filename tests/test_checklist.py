import os
import sys
import zlib
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

from debias_nli.data.labels import THREE_WAY, TWO_WAY
from debias_nli.measure.suites.cases import make_cases
from debias_nli.measure.suites.checking import check, select_cases
from debias_nli.measure.suites.conversion import checklist_predictor, run_checklist, to_checklist
from debias_nli.messages import InputError
from debias_nli.models.predictors import FunctionPredictor

INSTALL = "python -m debias_nli.measure.suites.install_checklist"


@pytest.fixture
def checklist():
    if not find_spec("checklist"):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs the real checklist package: {INSTALL}")
    import checklist.editor
    import checklist.test_suite

    return checklist


def erratic(labels):
    """Arbitrary probabilities that depend on the pair alone."""

    def predict(pairs):
        seeds = [zlib.crc32(f"{row.premise}|{row.hypothesis}".encode()) for row in pairs.itertuples()]
        return [np.random.default_rng(seed).dirichlet(np.ones(len(labels))) for seed in seeds]

    return FunctionPredictor(predict, labels)


def spots_not(pairs):
    return np.where(pairs["hypothesis"].str.contains(" not ").to_numpy()[:, None], [0.1, 0.2, 0.7], [0.4, 0.3, 0.3])


@pytest.mark.parametrize("labels", [THREE_WAY, TWO_WAY])
def test_checklist_counts_the_same_failures(checklist, labels):
    generated = make_cases(cases_per_template=12)
    cases = select_cases(generated, perturb=generated[["premise", "hypothesis"]][:100])
    ours = check(erratic(labels), cases).templates.query("not control")
    suite = to_checklist(cases)
    suite.run(checklist_predictor(erratic(labels)), verbose=False)
    theirs = [
        (name, type(test).__name__, test.get_stats().testcases, test.get_stats().fails)
        for name, test in suite.tests.items()
    ]
    assert theirs == [(f"{row.suite}/{row.template}", row.kind, row.cases, row.failures) for row in ours.itertuples()]
    assert (ours.groupby("kind")["failures"].sum() / ours.groupby("kind")["cases"].sum()).between(0.2, 0.95).all()


def test_a_converted_suite_is_saved_loaded_and_summarised(checklist, tmp_path, capsys):
    suite = to_checklist(make_cases(cases_per_template=2))
    suite.save(tmp_path / "suite.pkl")
    loaded = checklist.test_suite.TestSuite.from_file(tmp_path / "suite.pkl")
    pd.testing.assert_frame_equal(run_checklist(loaded, spots_not), run_checklist(suite, spots_not))
    loaded.summary()
    assert "negation/double negation" in capsys.readouterr().out


def test_a_users_suite_runs_with_its_own_class_numbers(checklist):
    kinds, expect = checklist.test_types, checklist.expect.Expect
    data = checklist.editor.Editor().template(("{who} sings.", "{who} does not sing."), who=["Ann", "Bo"]).data
    edits = [[("Ann sings.", "Ann sings."), pair] for pair in data]
    suite = checklist.test_suite.TestSuite()
    suite.add(kinds.MFT(data, labels=0), "denied", "mine")
    suite.add(kinds.INV(edits), "changed", "mine")
    suite.add(kinds.DIR(edits, expect.monotonic(label=0, increasing=True)), "rises", "mine")
    assert run_checklist(suite, spots_not, labels=THREE_WAY[::-1])["failures"].tolist() == [0, 2, 0]
    assert run_checklist(suite, spots_not)["failures"].tolist() == [2, 2, 2]
    assert run_checklist(kinds.MFT(data, labels=[1, 0]), spots_not, labels=TWO_WAY)["failures"].tolist() == [1]
    with pytest.raises(InputError, match="not among the model's 2"):
        run_checklist(kinds.MFT(data, labels=2), erratic(TWO_WAY))


def test_without_the_package_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "checklist", None)
    monkeypatch.setitem(sys.modules, "checklist.test_suite", None)
    with pytest.raises(InputError, match=INSTALL):
        to_checklist()
