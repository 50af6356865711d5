import importlib.util
import os
import shutil
from pathlib import Path

import pytest

# Tests run in parallel workers, which would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

REAL_DATA = os.environ.get("DEBIAS_NLI_DATA")
REAL_LAYOUTS = os.environ.get("DEBIAS_NLI_LAYOUTS")


@pytest.fixture(autouse=True)
def private_settings(monkeypatch, tmp_path_factory):
    """No test sees the user's corpora or cache, or downloads a corpus, unless it asks to."""
    monkeypatch.setenv("DEBIAS_NLI_OFFLINE", "1")
    monkeypatch.delenv("DEBIAS_NLI_DATA", raising=False)
    monkeypatch.setenv("DEBIAS_NLI_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def real_data(private_settings, monkeypatch):
    """The folder of real corpora, which `load_corpus` then looks in."""
    if not REAL_DATA or not Path(REAL_DATA, "snli").is_dir():
        pytest.skip("needs real corpora: set DEBIAS_NLI_DATA")
    folder = Path(REAL_DATA).resolve()
    monkeypatch.setenv("DEBIAS_NLI_DATA", str(folder))
    return folder


@pytest.fixture
def real_layouts():
    """A folder of NLI files in the layouts that people have."""
    if not REAL_LAYOUTS or not Path(REAL_LAYOUTS).is_dir():
        pytest.skip("needs sample files in real layouts: set DEBIAS_NLI_LAYOUTS")
    return Path(REAL_LAYOUTS).resolve()


@pytest.fixture
def hub():
    """Marks a test that downloads a Hub model."""
    if not os.environ.get("DEBIAS_NLI_TEST_HUB"):
        pytest.skip("downloads a Hub model: set DEBIAS_NLI_TEST_HUB=1")


@pytest.fixture
def cli(capsys):
    """Run `debias-nli` in this process; returns the exit status, standard output and standard error."""
    from debias_nli.cli import main

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def small_corpus():
    from debias_nli import demo_corpus

    return demo_corpus(train_rows=200, test_rows=60)


@pytest.fixture
def small_dls(small_corpus):
    from fastai.torch_core import set_seed

    from debias_nli import nli_dataloaders

    set_seed(0)
    return nli_dataloaders(small_corpus, batch_size=40, device="cpu")


@pytest.fixture(scope="session")
def tiny_electra(tmp_path_factory):
    from debias_nli.models.tiny import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("electra"))


@pytest.fixture(scope="session")
def parser():
    """Marks a test that needs spaCy's English parser, which is not on PyPI."""
    named = os.environ.get("DEBIAS_NLI_PARSER") or os.environ.get("DEBIAS_NLI_TEST_HUB")
    if not (named or importlib.util.find_spec("en_core_web_sm")):
        pytest.skip("needs spaCy's en_core_web_sm: install it, or set DEBIAS_NLI_PARSER or DEBIAS_NLI_TEST_HUB=1")


@pytest.fixture(scope="session")
def checkpoint(tiny_electra, tmp_path_factory):
    """Makes a plain transformers folder that has learned the demo corpus, with `rows` of its output layer."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    from debias_nli import demo_corpus
    from debias_nli.experiments.training.config import make_config
    from debias_nli.experiments.training.fitting import make_loaders, train_model

    start = shutil.copytree(tiny_electra, tmp_path_factory.mktemp("start") / "model")
    AutoConfig.from_pretrained(start, initializer_range=0.15).save_pretrained(start)  # Smaller weights often stall
    config = make_config(
        {"precision": "fp32", "model": start, "reuse": "none", "epochs": 4, "batch_size": 40, "learning_rate": 5e-3}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEBIAS_NLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        dls = make_loaders(config, demo_corpus(train_rows=1000, test_rows=60), device="cpu")
    weights = train_model(config, dls).model.classifier.state_dict()

    def make(names=("CONTRADICTION", "ENTAILMENT", "NEUTRAL"), rows=(2, 0, 1)):
        folder = shutil.copytree(tiny_electra, tmp_path_factory.mktemp("nli") / "model")
        model = AutoModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate(names)))
        model.load_state_dict({key: value[[*rows]] if "out_proj" in key else value for key, value in weights.items()})
        model.save_pretrained(folder)
        return folder

    return make


@pytest.fixture
def trained(monkeypatch):
    """The title of each model that the engine trains in this process."""
    from debias_nli.experiments.training import making

    titles, train_model = [], making.train_model

    def watched(*arguments, **options):
        titles.append(options["title"])
        return train_model(*arguments, **options)

    monkeypatch.setattr(making, "train_model", watched)
    return titles


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long tutorials go first, so that no worker ends alone, and one worker trains the demo for all its tests."""
    items.sort(key=lambda item: item.path.name != "test_tutorials.py")
    for item in items:
        if "demo_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("demo"))
