import io
import os
import subprocess
import sys
from contextlib import redirect_stderr

import nbclient
import nbformat
import pytest

from debias_nli import progress as module
from debias_nli.messages import log
from debias_nli.progress import Progress, advance_step


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_file_gets_the_time_left_without_earlier_work(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with Progress(100) as progress, progress.step("A job", 100):
        advance_step(0.6, earlier=True)
        with Progress(5, aside=True) as download:
            download.advance(5)
        now[0] = 70
        advance_step(0.1)
        advance_step(0.1)
    assert capsys.readouterr().err == "25% done, about 03:30 left.\n"


def test_getting_ready_is_not_taken_for_the_time_of_the_first_batch(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with Progress(1000) as progress:
        now[0] = 300
        progress.advance(1)
        now[0] = 399
        progress.advance(99)
    assert capsys.readouterr().err == "0% done.\n10% done, about 15:00 left.\n"


def test_a_terminal_keeps_only_the_warning():
    with redirect_stderr(Terminal()) as screen, Progress(2), Progress(3):
        log.info("Fitting.")
        log.warning("Mind this.")
        log.warning("Mind this.")
    kept, last = screen.getvalue().split("\n")
    assert "Fitting." in kept and kept.endswith("\rWarning: Mind this.") and not last.split("\r")[-2].strip()


def test_training_reports_batches_and_resumed_epochs(small_dls, tmp_path):
    from fastai.callback.core import Callback

    from debias_nli import nli_learner
    from debias_nli.experiments.training.epochs import History, Resume

    def fit(epochs, *cbs):
        learn = nli_learner(small_dls, dim=4, cbs=[History("model"), Resume(tmp_path / "state"), *cbs])
        with learn.no_bar(), learn.no_logging():
            learn.fit(epochs)

    fit(1)
    shares = []
    with Progress(30) as progress, progress.step("model", 30):
        fit(3, Callback(before_backward=lambda _: shares.append(progress.share)))
    assert shares == pytest.approx([batch / 10 for batch in range(1, 11)])


def test_a_notebook_saves_the_warning_and_nothing_else():
    script = """
from debias_nli.messages import log
from debias_nli.progress import Progress
with Progress(2) as progress:
    progress.begin("Training")
    log.warning("Mind <b>this.")
    progress.advance(1)
Progress(2).begin("Never closed")"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(script)])
    (kept,) = [output for output in nbclient.execute(notebook).cells[0].outputs if output.get("data", True)]
    assert kept.data["text/plain"] == "Warning: Mind <b>this." and "&lt;b&gt;" in kept.data["text/html"]


@pytest.mark.slow
def test_a_script_sees_no_warning_from_torch():
    script = "from debias_nli import nli_learner"
    environment = os.environ | {"PYTHONWARNINGS": ""}
    assert not subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stderr
