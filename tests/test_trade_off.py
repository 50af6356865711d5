import pytest

from debias_nli import InputError, ProductOfExperts, demo_corpus, evaluate, load_run, run
from debias_nli.experiments.training import making
from debias_nli.methods.method import Dial

pytestmark = pytest.mark.slow  # Nearly all of these train whole runs

SMALL = {"vectors": "learned", "dim": 16, "head": "linear", "epochs": 2, "batch_size": 64, "learning_rate": 1e-2}


def dev_means(frontier, method, split):
    rows = frontier.query("method == @method and split == @split and metric == 'accuracy'")
    return rows.groupby("setting", dropna=False)["value"].mean()


def test_the_choice_follows_from_dev_and_is_the_model_that_is_kept(tmp_path, trained):
    corpus = demo_corpus(1500, 300)
    result = run(corpus, "subtract", max_cost=35, seeds=2, out=tmp_path, probe_rows=0, **SMALL)
    frontier = result.frontier
    costs = dev_means(frontier, "baseline", "dev").item() - dev_means(frontier, "subtract", "dev")
    assert 0 < (costs <= 0.35).sum() < len(costs), "The limit has to bind"
    hard = dev_means(frontier, "subtract", "dev_hard")[costs <= 0.35]
    setting = result.record["chosen"]["subtract"]["setting"]
    assert hard[setting] == hard.max()
    assert result.model("subtract", 1).subtract["strength"] == setting
    reported = result.results.query("method == 'subtract' and seed == 1 and split == 'test' and metric == 'accuracy'")
    scored = evaluate(result.model("subtract", 1), corpus["test"]).to_dict()["accuracy"]
    assert scored == pytest.approx(reported["value"].item())
    assert trained == ["baseline, seed 0", "baseline, seed 1"]
    assert f"subtract.strength is {setting:g}" in load_run(tmp_path)._repr_html_()


def test_a_base_that_another_method_needs_is_not_taken_for_the_winner(small_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(ProductOfExperts, "dial", Dial("strength", (0.2,)))
    result = run(small_corpus, "poe+subtract,poe", max_cost=1, out=tmp_path, probe_rows=0, **SMALL)
    strengths = [result.model(name).metadata["method_options"]["poe"]["strength"] for name in ("poe+subtract", "poe")]
    assert strengths == [0.6, 0.2]


def test_a_setting_that_diverges_is_left_out(small_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(ProductOfExperts, "dial", Dial("strength", (1e39, 0.2)))
    result = run(small_corpus, "poe", max_cost=1, out=tmp_path, probe_rows=0, **SMALL)
    assert result.frontier["setting"].dropna().unique().tolist() == [0.2]


def test_the_test_labels_have_no_say(small_corpus, tmp_path):
    test = small_corpus["test"]
    scrambled = small_corpus | {"test": test.assign(label=test["label"].sample(frac=1, random_state=0).to_numpy())}
    chosen = [
        run(corpus, "closed-form", max_cost=30, out=tmp_path / name, probe_rows=0, **SMALL).record["chosen"]
        for name, corpus in {"real": small_corpus, "scrambled": scrambled}.items()
    ]
    assert chosen[0] == chosen[1]


def test_an_interrupted_search_carries_on(small_corpus, tmp_path, trained, monkeypatch):
    options, watched = {"max_cost": 1, "probe_rows": 0, "out": tmp_path, **SMALL}, making.train_model

    def interrupted(*arguments, **options):
        if len(trained) == 3:
            raise KeyboardInterrupt
        return watched(*arguments, **options)

    monkeypatch.setattr(making, "train_model", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(small_corpus, "poe", **options)
    monkeypatch.setattr(making, "train_model", watched)
    result = run(small_corpus, "poe", **options)
    assert len(trained) == len(set(trained)) == 6
    kept = result.model("poe").metadata
    assert (kept["method"], kept["method_options"]["poe"]) == (
        "poe",
        {"strength": result.record["chosen"]["poe"]["setting"]},
    )
    with pytest.raises(InputError, match="max_cost"):
        run(small_corpus, "poe", **options | {"max_cost": None})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--max-cost", "-1"], "from 0"),
        (["--max-cost", "nan"], "from 0"),
        (["--max-cost", "1", "--methods", "baseline,erase"], "nothing to choose"),
        (["--max-cost", "1", "--methods", "poe", "--poe.strength", "1"], "nothing to choose"),
        (["--methods", "poe@poe.strength=1"], "Unknown method"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(words, said, cli, tmp_path):
    status, _, message = cli("run", "--out", tmp_path / "run", *words)
    assert status == 2 and said in message and not (tmp_path / "run").exists()
