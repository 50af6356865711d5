"""The ways in which users name their files, models and options."""

import bz2

import pytest

from debias_nli import (
    InputError,
    check,
    demo_corpus,
    evaluate,
    fit_expert,
    load_corpus,
    load_data,
    load_predictor,
    predict,
    read_pairs,
    run,
    run_study,
)
from debias_nli.methods.adversarial import GradientReversal
from debias_nli.methods.method import Dial

CORPUS = demo_corpus(300, 60)
PAIRS = CORPUS["train"][["premise", "hypothesis", "label"]]
TINY = {"dim": 8, "epochs": 1, "probe_rows": 0}


@pytest.fixture(scope="module")
def expert():
    return fit_expert(PAIRS)


@pytest.fixture
def coded(tmp_path):
    codes = PAIRS["label"].map({"entailment": 7, "neutral": 8, "contradiction": 9})
    PAIRS.assign(label=codes).to_csv(tmp_path / "coded.csv", index=False)
    return tmp_path / "coded.csv", "7=entailment,8=neutral,9=contradiction"


def test_held_out_rows_under_an_unknown_name_get_a_warning(capsys):
    load_data(PAIRS.assign(split=["train"] * 200 + ["holdout"] * 100))
    assert "'holdout' is not train, dev or test" in capsys.readouterr().err


@pytest.mark.parametrize("level", [1, 5, 9])
def test_every_level_of_bzip2_is_read(tmp_path, level):
    (tmp_path / "pairs.csv.bz2").write_bytes(bz2.compress(PAIRS.to_csv(index=False).encode(), level))
    assert read_pairs(tmp_path / "pairs.csv.bz2")["hypothesis"].tolist() == PAIRS["hypothesis"].tolist()


def test_a_saved_expert_is_found_under_the_home_folder(expert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expert.save("~/expert")
    assert (tmp_path / "expert" / "config.json").exists()
    assert load_predictor("~/expert")(PAIRS) == pytest.approx(expert(PAIRS))
    assert evaluate(expert, CORPUS["test"], expert="~/expert").metrics["bias_agreement"] == 1


@pytest.mark.slow
def test_reading_options_are_taken_as_the_messages_say(coded, expert, cli, tmp_path):
    file, label_map = coded
    assert len(run(file, "baseline", label_map=label_map, vectors="learned", out=tmp_path / "run", **TINY).results)
    (tmp_path / "grid.toml").write_text('methods = "baseline"\n[options]\nvectors = "learned"\ndim = 8\nepochs = 1\n')
    cli("study", tmp_path / "grid.toml", "--data", file, "--label-map", label_map, "--out", tmp_path / "study")
    assert (tmp_path / "study" / "results.csv").exists()
    with pytest.raises(InputError, match="Did you mean 'label_map'"):
        predict(expert, file, labelmap=label_map)
    with pytest.raises(InputError, match="load_data"):
        load_corpus(str(file))


def test_a_file_without_labels_can_be_perturbed(expert, tmp_path):
    PAIRS.drop(columns="label").to_csv(tmp_path / "plain.csv", index=False)
    from_file, from_table = (
        check(expert, suites="perturbation", perturb=source).table
        for source in (tmp_path / "plain.csv", PAIRS.drop(columns="label"))
    )
    assert from_file.equals(from_table) and len(from_file)


def test_a_run_notices_that_its_vectors_were_replaced(tmp_path):
    vectors = tmp_path / "vectors.txt"
    vectors.write_text("the 0.1 0.2\nis 0.3 0.4\n")
    arguments = {"methods": "baseline", "vectors": vectors, "out": tmp_path / "run", **TINY}
    first = run(CORPUS, **arguments)
    assert run(CORPUS, **arguments).results.equals(first.results)
    vectors.write_text("the 0.5 0.2\nis 0.3 0.4\n")
    with pytest.raises(InputError, match="contents of vectors"):
        run(CORPUS, **arguments)
    assert run(CORPUS, overwrite=True, **arguments).record["sources"] != first.record["sources"]


def test_a_dial_can_be_a_whole_number_and_its_choice_is_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(GradientReversal, "dial", Dial("adversaries", (1, 2)))
    result = run(CORPUS, "adversarial", max_cost=100, out=tmp_path, **TINY)
    assert "adversarial.adversaries is " in repr(result)
    assert "mostly chance" in capsys.readouterr().err


def test_untitled_studies_do_not_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEBIAS_NLI_RUNS", str(tmp_path))
    studies = [run_study({"data": CORPUS, "methods": name, "options": TINY}) for name in ("baseline", "poe")]
    assert studies[0].folder != studies[1].folder
