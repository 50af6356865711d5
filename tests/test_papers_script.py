"""The script that publishes the papers' studies carries them on from one clone to another."""

import importlib.util
from pathlib import Path

import pytest

from debias_nli import load_study, run_study
from debias_nli.experiments.trials.grid import expand
from debias_nli.papers.catalogue import EXPERIMENTS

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


def published(script, name):
    return load_study(script.RESULTS / "full_size" / name)


def pending(script):
    return {file.stem for file in (script.RESULTS / "pending").iterdir()}


def test_another_clone_makes_the_second_papers_tables_without_training_again(script, tmp_path, monkeypatch):
    assert script.main(["poe-table1"]) == 0
    first = {name: run_study(name, scale="smoke") for name in ("poe-figure1", "poe-table2", "poe-table3", "poe-timing")}
    assert len(list((script.RESULTS / "pending").glob("*.safetensors"))) == 4
    so_far = published(script, "poe-all")

    monkeypatch.setenv("DEBIAS_NLI_RUNS", str(tmp_path / "second"))
    assert script.main(["poe-all"]) == 0
    whole = published(script, "poe-all")
    for name, result in first.items():  # The times would differ if a run had been repeated
        assert as_text(whole.part(name)) == as_text(so_far.part(name)) == as_text(result)
    assert [folder.name for folder in (script.RESULTS / "full_size").iterdir()] == ["poe-all"]
    assert not pending(script)


def test_pieces_add_up_to_one_published_folder(script, tmp_path, monkeypatch):
    assert script.main(["stacey-table1", "--dim", "4", "--adversaries", "0", "5"]) == 0
    runs = published(script, "stacey-transfer").runs
    assert sorted(zip(runs["dim"], runs["adversarial.adversaries"].fillna(0), strict=True)) == [(4, 0), (4, 5)]

    monkeypatch.setenv("DEBIAS_NLI_RUNS", str(tmp_path / "second"))
    assert script.main(["stacey-order", "poe-all", "--updates", "heads-first", "--seed", "1"]) == 0
    more = published(script, "stacey-transfer").runs
    assert more.drop(runs.index)[["seed", "adversarial.updates"]].to_numpy().tolist() == [[1, "heads-first"]]
    assert set(more.index) == pending(script) and not (script.RESULTS / "full_size" / "poe-all").exists()


def test_a_piece_does_not_replace_the_whole_study(script):
    piece = ["stacey-recipe", "--updates", "heads-first"]
    assert script.main(piece) == 0
    share = published(script, "stacey-recipe").runs
    assert script.main(["stacey-recipe"]) == script.main(piece) == 0
    whole = published(script, "stacey-recipe").runs
    assert len(whole) == 5 and set(share.index) == set(whole.index[whole["adversarial.updates"] != "together"])


def test_publishing_alone_trains_nothing(script):
    assert script.main(["stacey-order", "--no-training"]) == 0
    assert not script.RESULTS.exists()


def test_an_order_of_updates_is_picked_even_where_the_grid_leaves_it_unnamed(script):
    points = expand(EXPERIMENTS["stacey-transfer"].study("full-size"))
    picked = {
        order: [
            each for each in points if script.is_picked(each, {"updates": [order], "adversaries": [5], "dim": [256]})
        ]
        for order in ("together", "heads-first")
    }
    assert [[each.seed for each in own] for own in picked.values()] == [[0, 1, 2, 3, 4]] * 2


def test_methods_are_picked_by_name(script):
    points = expand(EXPERIMENTS["poe-methods"].study("full-size"))
    picked = [each for each in points if script.is_picked(each, {"method": ["baseline", "rewrites"], "seed": [1]})]
    assert [(each.method, each.seed) for each in picked] == [("baseline", 1), ("rewrites", 1)]
