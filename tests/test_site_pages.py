"""What makes the site's pages and what checks them, with no Quarto."""

import importlib
import json
import re
from pathlib import Path

import nbformat
import pytest
from fastcore.nbio import read_nb
from nbdev.processors import FilterDefaults
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

ROOT = Path(__file__).parents[1]
# tqdm's bar, fastprogress's in text and in HTML, a widget, and any line that rewrites itself
PROGRESS = re.compile(r"\d%\|.*\| *\d|\d(it/s|s/it)\]|\|[█-]{10,}\| [\d.]+%|<progress|widget-view|\r(?!\n)")


def has_progress_bar(cell):
    outputs = cell.get("outputs", [])
    shown = [(kind, text) for each in outputs for kind, text in each.get("data", {"": each.get("text", "")}).items()]
    return any(PROGRESS.search(f"{kind} {''.join(text)}") for kind, text in shown if not kind.startswith("image"))


@pytest.mark.parametrize(
    ("output", "is_bar"),
    [
        ({"text": ["Writing:  50%|#####     | 1/2 [00:00<00:00, 593.17it/s]\n"]}, True),
        ({"text": ["Epoch 1/3 : |██--------------| 6.25% [1/16 00:00<00:01]"]}, True),
        ({"text": ["step 1\r", "step 2\n"]}, True),
        ({"data": {"text/html": ["<progress value='1' max='2'></progress>"]}}, True),
        ({"data": {"application/vnd.jupyter.widget-view+json": {"model_id": "0"}}}, True),
        ({"data": {"text/markdown": ["| rate | rows |\n", "|------------|---|\n", "| 5%| 100 |\r\n"]}}, False),
    ],
)
def test_progress_bars_are_told_from_tables(output, is_bar):
    assert has_progress_bar({"outputs": [output]}) == is_bar


def has_installation_path(cell):
    return bool(re.search(r"(site|dist)-packages[/\\]", json.dumps(cell.get("outputs", []))))


def test_a_stored_warning_is_seen_to_hold_a_path():
    warning = {"output_type": "stream", "text": ["/env/lib/site-packages/torch/jit.py:1: FutureWarning"]}
    assert has_installation_path({"outputs": [warning]}) and not has_installation_path({"source": warning["text"]})


@pytest.mark.parametrize("is_faulty", [has_progress_bar, has_installation_path])
def test_no_notebook_stores_a_progress_bar_or_a_warning(is_faulty):
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    cells = {path.relative_to(ROOT).as_posix(): json.loads(path.read_bytes())["cells"] for path in notebooks}
    faulty = sorted(name for name in cells if any(map(is_faulty, cells[name])))
    assert cells and not faulty, "Turn that output off, and run these again:\n" + "\n".join(faulty)


@pytest.fixture
def processed(monkeypatch, tmp_path):
    """The cells that Quarto is given for these cells, after those that nbdev adds."""
    monkeypatch.syspath_prepend(ROOT / ".ci")
    monkeypatch.chdir(ROOT)

    def process(*cells):
        nbformat.write(new_notebook(cells=[new_markdown_cell("# A title"), *cells]), tmp_path / "page.ipynb")
        notebook = read_nb(tmp_path / "page.ipynb")
        FilterDefaults()(notebook)
        return notebook.cells[2:]

    return process


def test_a_page_shows_each_exported_cell_once_and_runs_none(processed):
    public = 'class Shape:\n    def area(self):\n        return "```"\n\n\ndef shape(): ...'
    cells = processed(
        new_code_cell("#| default_exp shapes"),
        new_code_cell("#| export\nimport os\n\nif TYPE_CHECKING:\n    from a import b"),
        new_code_cell("#| hide\nhidden = 1"),
        new_code_cell(f"#| export\n{public}"),
        new_markdown_cell("## Sides"),
        new_code_cell("#| exporti\ndef sides(): ...\n\nraise SystemExit"),
        new_code_cell("Shape().area()"),
    )
    first, heading, second, example = (cell.source for cell in cells)
    assert f"\n{public}\n````\n" in first and "def sides" in second and "#|" not in first + second
    assert re.findall(r'id="(.*?)" data-line="(\d+)"', first + second) == [("shape", "1"), ("shape.area", "2")]
    assert (heading, example) == ("## Sides", "Shape().area()")


def test_html_reaches_quarto_as_markdown_and_a_caption_as_alt_text(processed):
    table = new_output("display_data", {"text/html": "<table>`run`</table>", "text/plain": "a table"})
    code, picture = processed(new_code_cell("table", outputs=[table]), new_markdown_cell("![Two bars](bars.png)"))
    assert code.outputs[0].data == {
        "text/markdown": "```{=html}\n<table>`run`</table>\n```\n\n",
        "text/plain": "a table",
    }
    assert picture.source == '![Two bars](bars.png){fig-alt="Two bars"}'


@pytest.mark.parametrize(
    ("name", "more", "fault"),
    [
        ("other.html", '<a href="https://example.org">A link</a> <img src="data:," alt="Bars">', None),
        ("other.html", '<pre>import "https://example.org"; url(https://example.org)</pre>', None),
        ("other.html", '<script src="https://example.org/a.js"></script>', "loads https://example.org/a.js"),
        ("other.html", '<script>import a from "https://example.org/a.js"</script>', "loads https://example.org/a.js"),
        ("other.html", '<link rel="stylesheet" href="//example.org/a.css">', "loads //example.org/a.css"),
        ("other.html", '<img alt="A" srcset="a.png 1x, //example.org/a.png 2x">', "loads //example.org/a.png"),
        ("other.html", '<p style="background: url(http://example.org/a.png)">', "loads http://example.org/a.png"),
        ("theme.css", '@import"https://example.org/font";', "loads https://example.org/font"),
        ("other.html", '<img src="a.png" alt=" ">', "image 1 has no alt text; give its cell a `#| fig-alt`"),
        ("twin.html", '<h1 class="title"><code>start</code></h1>', "has the title of index.html"),
        ("unlisted.html", '<h1 class="title">Unlisted</h1>', "is in the sidebar 0 times"),
        ("index.html", '<a class="sidebar-link" href="./index.html"></a>', "is in the sidebar 2 times"),
    ],
)
def test_the_site_check_finds_each_kind_of_fault(name, more, fault, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".ci")
    check_site = importlib.import_module("check_site")
    assert check_site.faults(tmp_path)
    links = "".join(f'<a class="sidebar-link" href="./{page}.html"></a>' for page in ("index", "other", "twin"))
    files = {"index.html": f'<h1 class="title">Start</h1><nav id="quarto-sidebar">{links}'}
    files["other.html"] = '<h1 class="title">Other</h1>'
    for file, text in (files | {name: files.get(name, "") + more}).items():
        (tmp_path / file).write_text(text)
    assert check_site.faults(tmp_path) == ([f"{name}: {fault}"] if fault else [])
