import importlib.util
import inspect
import re
import tomllib
from dataclasses import is_dataclass
from pathlib import Path

import nbformat
import pytest
import yaml
from fastcore.docments import docments

import debias_nli
from debias_nli.methods.options import option_fields

ROOT = Path(__file__).parents[1]
spec = importlib.util.spec_from_file_location("check_links", ROOT / ".ci" / "check_links.py")
check_links = importlib.util.module_from_spec(spec)
spec.loader.exec_module(check_links)


def test_the_link_check_finds_each_kind_of_break(tmp_path):
    site = tmp_path / "site"
    (site / "part").mkdir(parents=True)
    (site / "index.html").write_text('<h1 id="top">Top</h1>')
    (site / "raw.ipynb").write_text("{}")
    good = ["../index.html#top", "/", "https://example.org/missing", "#here"]
    bad = ["gone.html", "../index.html#bottom", "../raw.ipynb", "../../README.md"]
    (site / "part" / "page.html").write_text('<p id="here">' + "".join(f'<a href="{link}">' for link in good + bad))
    (tmp_path / "README.md").write_text('[there](site/index.html), ![not there](figure.png), <img src="nor.png">')
    expected = [f"{Path('part', 'page.html')}: {link}" for link in bad] + [
        "README.md: figure.png",
        "README.md: nor.png",
    ]
    assert check_links.broken_links(site, tmp_path / "README.md") == expected
    assert check_links.broken_links(tmp_path / "no site")


@pytest.mark.parametrize("name", [name for name in debias_nli.__all__ if name not in ("InputError", "MEASURES")])
def test_every_public_parameter_is_described(name):
    found = getattr(debias_nli, name)
    described = {parameter for parameter, text in docments(found).items() if text}
    described |= {option.name for option in option_fields(found)} if is_dataclass(found) else set()
    described |= set(re.findall(r"(\w+): .*  # ", inspect.getsource(found))) if hasattr(found, "_fields") else set()
    parameters = inspect.signature(found).parameters.values()
    assert {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)} <= described


def test_the_citation_is_of_this_release():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == debias_nli.__version__
    assert citation["license"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["license"]


def test_no_stored_output_names_an_installation():
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    outputs = {path: [cell.get("outputs") for cell in nbformat.read(path, 4).cells] for path in notebooks}
    assert outputs and not [name for name, shown in outputs.items() if "site-packages" in str(shown)]


def test_every_diagram_has_alt_text():
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    cells = [(path.name, cell.source) for path in notebooks for cell in nbformat.read(path, 4).cells]
    diagrams = [(name, each) for name, text in cells for each in re.findall(r"```\{mermaid\}.*?```", text, re.DOTALL)]
    assert diagrams and not [name for name, each in diagrams if not ("accTitle: " in each and "accDescr: " in each)]
