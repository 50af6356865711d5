"""The script that publishes the papers' studies carries them on from one clone to another."""

import importlib.util
from pathlib import Path

import pytest

from debias_nli import load_study, run_study

pytestmark = pytest.mark.slow


@pytest.fixture
def script(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("papers", Path(__file__).parents[1] / "results/scripts/papers.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.RESULTS, module.SCALE = tmp_path / "results", "smoke"
    module.snli_with_extra = lambda: None  # The smoke scale has pairs of its own
    monkeypatch.setenv("DEBIAS_NLI_RUNS", str(tmp_path / "first"))
    return module


def as_text(result):
    return {name: table.to_csv() for name, table in result.findings.tables().items()}


def test_another_clone_makes_the_second_papers_tables_without_training_again(script, tmp_path, monkeypatch):
    assert script.publish("poe-table1", {})
    first = {name: run_study(name, scale="smoke") for name in ("poe-figure1", "poe-table2", "poe-table3", "poe-timing")}
    assert len(list((script.RESULTS / "pending").glob("*.safetensors"))) == 4

    monkeypatch.setenv("DEBIAS_NLI_RUNS", str(tmp_path / "second"))
    assert script.publish("poe-all", {})
    whole = load_study(script.RESULTS / "studies" / "poe-all")
    for name, result in first.items():  # The times would differ if a run had been repeated
        assert as_text(whole.part(name)) == as_text(result)
    assert [folder.name for folder in (script.RESULTS / "studies").iterdir()] == ["poe-all"]
    assert not list((script.RESULTS / "pending").iterdir())


def test_a_published_part_keeps_its_runs_for_the_whole(script):
    assert script.publish("stacey-order", {})
    runs = load_study(script.RESULTS / "studies" / "stacey-order").runs.index
    assert {file.name for file in (script.RESULTS / "pending").iterdir()} == {f"{run}.json" for run in runs}


def test_one_order_of_updates_is_a_share_of_the_whole_studys_runs(script):
    assert script.publish("stacey-recipe", {"adversarial.updates": "heads-first"})
    share = load_study(script.RESULTS / "studies" / "stacey-recipe-heads-first").runs
    assert script.publish("stacey-recipe", {})
    whole = load_study(script.RESULTS / "studies" / "stacey-recipe").runs
    assert set(share.index) == set(whole.index[whole["adversarial.updates"] != "together"])
    assert [folder.name for folder in (script.RESULTS / "studies").iterdir()] == ["stacey-recipe"]
