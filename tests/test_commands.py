"""The commands' help and pages, and the Python API's page, say what the code does."""

import ast
import importlib.util
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from debias_nli import cli as command_line
from debias_nli.commands.stored_help import STORED_HELP
from debias_nli.experiments.training import config, start
from debias_nli.experiments.training.expert_kinds import EXPERTS
from debias_nli.methods.poe import ProductOfExperts
from debias_nli.methods.registry import METHODS

NBS = Path(__file__).parents[1] / "nbs"
COMMANDS = list(command_line.COMMANDS)
REFRESH = "Out of step with the code: run `python nbs/commands/_pages.py && make export`."
spec = importlib.util.spec_from_file_location("_pages", NBS / "commands" / "_pages.py")
pages = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pages)


def cells(path):
    return nbformat.read(NBS / path, as_version=4).cells


def shown(cell):
    return "".join(output["data"].get("text/markdown", "") for output in cell.get("outputs", ()))


def executed(path):
    "Each code cell, with the value of its last expression."
    names = {}
    for cell in (each for each in cells(path) if each.cell_type == "code"):
        tree = ast.parse(cell.source)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
        exec(compile(tree, path, "exec"), names)
        yield cell, eval(compile(ast.Expression(last), path, "eval"), names)


def help_of(flag):
    return command_line._command_parser("run")._option_string_actions[flag].help


@pytest.mark.parametrize("name", COMMANDS)
def test_a_page_has_every_option_of_its_command(name):
    page = cells(f"commands/{name}.ipynb")
    assert page[0].source.startswith(f"# debias-nli {name}\n")
    (stored,) = [shown(cell) for cell in page if cell.source.endswith(f'options("{name}")')]
    assert stored == pages.options(name).data, REFRESH
    flags = set(command_line._command_parser(name)._option_string_actions) - {"-h", "--help"}
    assert flags == set(re.findall(r"^\| `(--[^ `]+)", stored, flags=re.MULTILINE))
    assert not [code for code in re.findall(r"`[^`\n]+`", stored) if "\\" in code or "|" in code]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_that_a_page_shows_are_accepted(name):
    text = "\n".join(cell.source + "\n" + shown(cell) for cell in cells(f"commands/{name}.ipynb"))
    lines = [line for line in re.findall(r"^debias-nli ([^>\n]+)", text, flags=re.MULTILINE) if "[options]" not in line]
    assert any(line.startswith(name) for line in lines)
    for command, *words in (shlex.split(line, comments=True) for line in lines):
        command_line._command_parser(command).parse_args(words)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_pages_example_runs(name, request, monkeypatch):
    if name == "repair":
        request.getfixturevalue("parser")
    monkeypatch.setitem(sys.modules, "_pages", pages)
    examples = [value.data for cell, value in executed(f"commands/{name}.ipynb") if "example(" in cell.source]
    assert examples and all(f"debias-nli {name}" in each for each in examples)


@pytest.mark.parametrize("page", ["api.ipynb", "reference.ipynb"])
def test_a_generated_page_is_in_step_with_the_code(page):
    "nbdev's tests skip these two, since they are run here."
    for cell, value in executed(page):
        assert shown(cell) == (value.data if value else ""), f"Run nbs/{page} again, and save it."


def test_the_stored_help_is_the_parsers_own():
    assert {name: command_line._command_parser(name).unfolded_help() for name in pages.NEED_TORCH} == STORED_HELP, (
        REFRESH
    )


@pytest.mark.slow
def test_predicting_with_an_lstm_imports_nothing_for_training(small_dls, small_corpus, tmp_path):
    from debias_nli import fit_expert, nli_learner

    predictor = nli_learner(small_dls).to_predictor()
    predictor.expert = fit_expert(small_corpus["train"])
    predictor.save(tmp_path / "model")
    small_corpus["test"][:3].to_csv(tmp_path / "pairs.csv", index=False)
    script = """
import sys
from debias_nli import cli
status = cli.main(["predict", "model", "pairs.csv", "--out", "answers.csv"])
print(status, sorted({"sklearn", "scipy.stats", "fastai", "transformers", "matplotlib"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, text=True, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "0 []"


def test_no_commands_help_imports_a_large_library(capsys, monkeypatch):
    script = """
import contextlib, io, json, sys
from debias_nli import cli
found = {}
for name in cli.COMMANDS:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            cli.main([name, "--json", "--help"])
        except SystemExit as done:
            large = sorted({"numpy", "pandas", "torch", "matplotlib", "IPython"} & set(sys.modules))
            found[name] = done.code, large, printed.getvalue()
print(json.dumps(found))
"""
    monkeypatch.setenv("COLUMNS", "70")
    found = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            command_line.main([name, "--help"])
        real = capsys.readouterr().out
        assert found[name] == [0, [], real], name
        assert max(map(len, real.splitlines())) <= 70


def test_help_knows_of_a_method_that_a_program_registers(capsys, monkeypatch):
    monkeypatch.setitem(METHODS, "mine", ProductOfExperts)
    with pytest.raises(SystemExit):
        command_line.main(["run", "--help"])
    assert "--mine.strength" in capsys.readouterr().out


def test_the_defaults_in_the_help_follow_the_recipes(monkeypatch):
    monkeypatch.setitem(config._FAST_DEMO, "learning_rate", 0.25)
    monkeypatch.setitem(config._FAST_DEMO, "poe.strength", 0.125)
    monkeypatch.setitem(config._FAST_TRANSFORMER, "learning_rate", 0.5)
    monkeypatch.setitem(config._FAST_TRANSFORMER, "head", "stacked")
    monkeypatch.setattr(start, "GENTLE_RATE", 0.75)
    assert help_of("--learning-rate").endswith(
        f"(default: {config.RunConfig.learning_rate} for an LSTM; 0.25 for an LSTM on the demo corpus; "
        "0.5 for a transformer; 0.75 for a trained NLI checkpoint)"
    )
    assert help_of("--poe.strength").endswith("; 0.125 for an LSTM on the demo corpus)")
    assert help_of("--head").endswith("; stacked for a transformer)")
    assert "transformer" not in help_of("--dim") and "default" not in help_of("--bi-encoder")


def test_the_help_names_every_expert():
    assert set(EXPERTS) <= set(re.findall(r"[\w-]+", help_of("--expert")))
