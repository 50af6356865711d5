"""What the commands' pages are made with. As a script, it brings their options and the stored help up to date."""

import argparse
import io
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from IPython.display import Markdown

from debias_nli import cli

HERE = Path(__file__).parent
STORED_HELP = HERE.parent / "source" / "commands" / "04_stored_help.ipynb"
NEED_TORCH = ("repair", "run", "study")
# The one run that the pages which need a model share
TRAIN = "debias-nli run --methods baseline,poe --probe-rows 0 --out runs/mini"
_WORK = TemporaryDirectory()


def _prose(text: str) -> str:
    "Help text as Markdown, with its flags as code and all else as it is."
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][\w.-]*\w(?:=\S+)?)", text)
    parts[::2] = [re.sub(r"[\\*_<>\[\]$|~^@]", r"\\\g<0>", part) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", "------"], *([f"`{name}`", _prose(meaning)] for name, meaning in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _row(action: argparse.Action) -> tuple[str, str]:
    # A bar between the choices would end the table's cell, and code shows an escaped one with its backslash.
    value = action.metavar or ("{" + ",".join(action.choices) + "}" if action.choices else action.dest.upper())
    values = [] if action.nargs == 0 else list(value) if isinstance(value, tuple) else [value]
    words = [*action.option_strings[-1:], *values, *["..."] * (action.nargs in ("+", "*"))]
    return " ".join(words), (action.help or "").replace("%%", "%")


def options(name: str) -> Markdown:
    "All that the parser of a command accepts, in its groups."
    parser = cli._command_parser(name)
    positional, general, *groups = parser._action_groups
    first = [each for each in positional._group_actions + general._group_actions if each.dest != "help"]
    parts = [f"```sh\n{parser.usage}\n```", _table(["argument", "meaning"], map(_row, first))]
    for group in groups:
        parts += [f"### {str(group.title).capitalize()}", _prose(group.description or "")]
        parts += [_table(["option", "meaning"], map(_row, group._group_actions))]
    if parser.epilog:
        title, *lines = parser.epilog.splitlines()
        rows = [line.split(maxsplit=1) for line in lines]
        parts += [f"### {title.rstrip(':').capitalize()}", _table(["name", "is"], rows)]
    return Markdown("\n\n".join(filter(None, parts)))


def example(*lines: str, status: Sequence[int] = (0,)) -> Markdown:
    "Run commands in a scratch folder, and show them with the output of the last, which must exit with a `status`."
    settings = {"DEBIAS_NLI_DATA": _WORK.name, "DEBIAS_NLI_CACHE": f"{_WORK.name}/cache", "DEBIAS_NLI_OFFLINE": "1"}
    for line in lines:
        with (
            chdir(_WORK.name),
            patch.dict(os.environ, settings),
            redirect_stdout(io.StringIO()) as printed,
            redirect_stderr(io.StringIO()) as errors,
        ):
            found = cli.main(shlex.split(line)[1:])
        assert found in (status if line is lines[-1] else [0]), f"{line} gave {found}: {errors.getvalue()}"
    shown = "\n".join(printed.getvalue().replace(f"{Path(_WORK.name).resolve()}/", "").splitlines())
    return Markdown("```sh\n" + "\n".join(lines) + f"\n```\n\n```\n{shown}\n```")


def file(name: str, text: str) -> Markdown:
    "Write a file for the examples to read, and show it."
    Path(_WORK.name, name).write_text(text.lstrip(), encoding="utf-8")
    return Markdown(f'```{{.{Path(name).suffix[1:]} filename="{name}"}}\n{text.strip()}\n```')


def stored_help_source() -> str:
    "The cell that defines `STORED_HELP`."
    texts = {name: cli._command_parser(name).unfolded_help() for name in NEED_TORCH}
    entries = [f'    "{name}": r"""{text}""",  # noqa: E501, RUF100\n' for name, text in texts.items()]
    return "#| exporti\n#| hide\nSTORED_HELP = {\n" + "".join(entries) + "}"


def _cells(path: Path, containing: str) -> Iterator[dict[str, Any]]:
    "The code cells that hold some text. The notebook is saved once they have all been changed."
    notebook = json.loads(path.read_text(encoding="utf-8"))
    yield from (
        cell for cell in notebook["cells"] if cell["cell_type"] == "code" and containing in "".join(cell["source"])
    )
    path.write_text(json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for cell in _cells(STORED_HELP, "STORED_HELP"):
        cell["source"] = stored_help_source().splitlines(keepends=True)
    for command in cli.COMMANDS:
        for cell in _cells(HERE / f"{command}.ipynb", f'options("{command}")'):
            page = options(command)
            data = {"text/markdown": page.data.splitlines(keepends=True), "text/plain": [repr(page)]}
            cell["outputs"] = [{"data": data, "execution_count": None, "metadata": {}, "output_type": "execute_result"}]
