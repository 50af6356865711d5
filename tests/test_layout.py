"""Each kind of report, and the rendered site, in Chromium. Screenshots are left in each test's `tmp_path`."""

import io
import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise, product
from pathlib import Path
from urllib.parse import urljoin

import numpy as np
import pandas as pd
import pytest
import yaml
from bs4 import BeautifulSoup
from matplotlib.image import imread
from test_results import CORPUS, FIXTURES, STUDIES, analyses, made_run, made_study

from debias_nli import audit, check, clean, evaluate, fit_expert, load_repair, load_study
from debias_nli.reporting.pages import Page

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, from the dev extra")
expect = playwright.expect

ROOT = Path(__file__).parents[1]
DESKTOP, PHONE = {"width": 1400, "height": 900}, {"width": 375, "height": 700}
COMMANDS = ["repair", "audit", "clean", "run", "study", "evaluate", "check", "predict", "corpora"]

# What is wrong with the page as it is laid out now.
FAULTS = """() => {
  const faults = [], root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push(`the page is ${root.scrollWidth} pixels wide`);
  for (const image of document.images) {
    if (!image.naturalWidth) faults.push(`no picture: ${image.alt}`);
    if (image.getBoundingClientRect().right > root.clientWidth) faults.push(`a figure is cut off: ${image.alt}`);
  }
  for (const table of document.querySelectorAll("table")) {
    const name = table.rows[0].innerText.replace(/\\s+/g, " "), frame = table.closest(".scroll");
    const texts = document.createTreeWalker(table, NodeFilter.SHOW_TEXT);
    for (let node; (node = texts.nextNode()); ) {
      const whole = /^\\s*[-+−]?\\d[\\d.,%\\s()±+−–-]*$/.test(node.data);
      for (const found of node.data.matchAll(whole ? /\\S.*\\S/g : /(?<![\\w.-])\\d[\\d.,]*%?(–\\d[\\d.,]*)?/g)) {
        const range = new Range();
        range.setStart(node, found.index);
        range.setEnd(node, found.index + found[0].length);
        if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) faults.push(`broken: ${found[0]}`);
      }
    }
    if (root.clientWidth > 600 || frame.scrollWidth <= frame.clientWidth) continue;
    frame.scrollLeft = frame.scrollWidth;
    const key = table.querySelector(".key").getBoundingClientRect(), view = frame.getBoundingClientRect();
    if (key.left < view.left - 1) faults.push(`the key scrolls away: ${name}`);
    if (key.width > view.width / 2) faults.push(`the key hides the rest: ${name}`);
    frame.scrollLeft = 0;
  }
  return faults;
}"""

# The words of the key columns that lie on two lines.
BROKEN_WORDS = """() => [...document.querySelectorAll(".key")].flatMap((cell) => {
  const broken = [], texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
  for (let node; (node = texts.nextNode()); ) {
    for (const found of node.data.matchAll(/[a-z]+/gi)) {
      const range = new Range();
      range.setStart(node, found.index);
      range.setEnd(node, found.index + found[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(found[0]);
    }
  }
  return broken;
})"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)):
        pytest.skip("needs a browser: put chromium or google-chrome on the PATH")
    with playwright.sync_playwright() as driver:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=chromium, args=[only_here, "--no-proxy-server"])


@pytest.fixture
def tab(browser, tmp_path):
    """A tab that fails its test if a script does, or if a page asks another host for anything."""
    page, faults = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
    page.on("request", lambda to: to.url.startswith(("file:", "http://127.0.0.1:")) or faults.append(to.url))
    yield page
    page.screenshot(path=tmp_path / "page.png")
    page.close()
    assert not faults


def faults_at_both_widths(tab):
    found = []
    for size in (DESKTOP, PHONE):
        tab.set_viewport_size(size)
        found += [f"at {size['width']}: {fault}" for fault in tab.evaluate(FAULTS)]
    return found


def has_shadow(frame):
    "Whether the right edge is darker, for most of its height, than a strip further in."
    shade = np.median(imread(io.BytesIO(frame.screenshot()))[..., :3].mean(axis=2), axis=0)
    return shade[-2] < shade[-30:-20].max() - 0.1


def two_models():
    return {"biased": fit_expert(CORPUS["train"]), "fuller": fit_expert(CORPUS["train"], ["hypothesis", "overlap"])}


REPORTS = {
    "audit": lambda: audit(CORPUS),
    "clean": lambda: clean(CORPUS["train"], keep=0.5),
    "evaluation": lambda: evaluate(fit_expert(CORPUS["train"]), CORPUS["test"]),
    "transfer": lambda: evaluate(fit_expert(CORPUS["train"]), {"dev": CORPUS["dev"], "test": CORPUS["test"]}),
    "comparison": lambda: evaluate(two_models(), CORPUS["test"]),
    "check": lambda: check(two_models(), suites=["negation", "same_hypothesis"]),
    "analysis": lambda: analyses()[0],
    "run": made_run,
    "contrast": lambda: made_run().compare("poe"),
    "study": made_study,
    "paper": lambda: load_study(STUDIES / "poe-all").part("poe-table1"),
    "repair": lambda: load_repair(FIXTURES / "repair-format-1"),
}


@pytest.mark.parametrize("kind", REPORTS)
def test_a_report_fits_a_desktop_and_a_phone(kind, tab, tmp_path):
    REPORTS[kind]().page().save(tmp_path / "report.html")
    tab.goto((tmp_path / "report.html").as_uri())
    assert tab.locator("table").count() and not faults_at_both_widths(tab)
    for image in tab.locator("img").all():
        assert image.get_attribute("alt")
        fitted = image.bounding_box()["width"]
        image.click()
        assert image.bounding_box()["width"] > 1.2 * fitted
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_reports_table_has_a_shadow_only_while_it_has_more_to_show(tab, tmp_path):
    wide = {"model": ["a_long_name/" * 8, "<b>"], "remark": "Far more words than would fit, 73.9–85.0, " * 3}
    wide |= {f"rate {number}": "80.0% (73.9–85.0)" for number in range(4)}
    Page("Wide").table(pd.DataFrame(wide)).table(pd.DataFrame({"rows": [1]})).save(tmp_path / "report.html")
    tab.goto((tmp_path / "report.html").as_uri())
    assert not faults_at_both_widths(tab)
    wide, narrow = tab.locator(".scroll").all()
    assert has_shadow(wide) and not has_shadow(narrow)
    wide.evaluate("frame => frame.scrollLeft = frame.scrollWidth")
    assert not has_shadow(wide)

    # The control: without its styles, the same page has each fault.
    tab.add_style_tag(content="td, th, span { position: static !important; white-space: normal !important }")
    tab.add_style_tag(content="h1 { width: 500px }")
    assert {fault.split()[1 if fault.startswith("the") else 0] for fault in tab.evaluate(FAULTS)} == {
        "page",
        "key",
        "broken:",
    }


def test_a_report_on_a_phone_breaks_a_methods_name_at_its_joints(tab, tmp_path):
    names = ["other-premises+closed-form+erase", "adversarial+confidence", "<b>+a"]
    Page("Long").table(pd.DataFrame({"method": names, "test": 0.5})).save(tmp_path / "report.html")
    tab.set_viewport_size(PHONE)
    tab.goto((tmp_path / "report.html").as_uri())
    assert tab.locator("td.key").all_text_contents() == names and not tab.evaluate(BROKEN_WORDS)
    tab.evaluate("document.querySelectorAll('wbr').forEach((joint) => joint.remove())")
    assert tab.evaluate(BROKEN_WORDS)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    """The address of the rendered site. Its search does not work from `file:`."""
    if not (folder := os.environ.get("DEBIAS_NLI_SITE")):
        pytest.skip("needs the rendered site: run `make docs test-site`")
    assert Path(folder, "index.html").exists(), "Run `make docs` first"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def page_of(notebook):
    "nbdev drops the number from a notebook's name."
    folder, name = notebook.rsplit("/", 1)
    return f"{folder}/{name.split('_', 1)[1].replace('.ipynb', '.html')}"


def test_the_sites_manual_and_chapters_fit_a_desktop_and_a_phone(site, tab):
    tab.goto(site)
    # The folded source at the end is some 200 pages of the same few kinds.
    links = tab.locator("#quarto-sidebar .sidebar-menu-container > ul > li:not(:last-child) .sidebar-link[href]")
    addresses, faults = links.evaluate_all("links => links.map((link) => link.href)"), []
    assert len(addresses) > 25
    for address in addresses:
        tab.goto(address)
        faults += [f"{address.removeprefix(site)} {fault}" for fault in faults_at_both_widths(tab)]
    assert not faults, "\n".join(faults)


def test_the_site_leads_through_the_chapters_in_order(site, tab):
    sections = yaml.safe_load((ROOT / "_quarto.yml").read_text())["website"]["sidebar"]["contents"]
    parts = [each["contents"] for each in sections if each.get("section", " ")[0].isdigit()]
    chapters = [f"{site}/{page_of(notebook)}" for part in parts for notebook in part]
    assert len(parts) == 5
    for chapter, following in zip(chapters, chapters[1:], strict=False):
        page = BeautifulSoup(tab.request.get(chapter).text(), "html.parser")
        assert urljoin(chapter, page.find(class_="nav-page-next").a["href"]) == following
    tab.goto(chapters[0])
    tab.locator(".nav-page-next a").click()
    expect(tab).to_have_url(chapters[1])
    expect(tab.locator("#quarto-sidebar").get_by_text("The rest of the source")).to_be_visible()
    expect(tab.locator("#quarto-sidebar").get_by_text("Basics", exact=True)).to_be_hidden()


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_link_into_the_site_lands_on_the_code(site, tab, size):
    tab.set_viewport_size(size)
    tab.goto(f"{site}/source/methods/adversarial.html#scale_gradient")
    line = tab.locator(".exported code > span:has(> :target)")
    expect(line).to_contain_text("def scale_gradient(")
    expect(line).to_be_in_viewport()
    text = tab.locator("main").inner_text()
    assert text.count("def scale_gradient(") == 1 and "def backward(" in text and "#| export" not in text


def test_the_site_on_a_phone_marks_wide_tables_and_enlarges_figures(site, tab):
    tab.set_viewport_size(PHONE)
    tab.goto(f"{site}/leaderboard.html")
    expect(tab.locator(".scroll-hint:visible").first).to_be_visible()
    assert has_shadow(tab.locator(".scroll-hint:visible + .scroll").first)
    tab.locator("main .enlarge img").first.click()
    assert tab.locator("dialog img").bounding_box()["width"] > 1.5 * PHONE["width"]
    tab.get_by_role("button", name="Close").click()
    expect(tab.locator("dialog")).to_have_count(0)


def test_the_sites_diagrams_are_named_whole_and_legible(site, tab):
    notebooks = [path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    notebooks = [path for path in notebooks if "```{mermaid}" in path.read_text("utf-8")]
    pages = [page_of(path.relative_to(ROOT / "nbs").as_posix()) for path in notebooks]
    assert pages
    for page, size in product(pages, [DESKTOP, PHONE]):
        tab.set_viewport_size(size)
        tab.goto(f"{site}/{page}")
        diagram = tab.locator("svg.mermaid-js").first
        expect(diagram).to_have_accessible_name(re.compile(r"\w"))
        expect(diagram).to_have_accessible_description(re.compile(r"\w"))
        box, column = diagram.bounding_box(), tab.locator("main").bounding_box()
        assert box["x"] + box["width"] <= column["x"] + column["width"] + 1, page
        assert 16 * box["width"] / diagram.evaluate("svg => svg.viewBox.baseVal.width") > 10, (
            page
        )  # Its type, in pixels


def test_the_site_on_a_phone_breaks_no_methods_name_within_a_word(site, tab):
    tab.set_viewport_size(PHONE)
    tab.goto(f"{site}/leaderboard.html")
    assert tab.locator(".key", has_text="other-premises+erase").count() and not tab.evaluate(BROKEN_WORDS)
    # The control: with nowhere better to break, a word is cut.
    tab.evaluate("document.querySelectorAll('wbr').forEach((joint) => joint.remove())")
    assert tab.evaluate(BROKEN_WORDS)


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_sites_subtitle_stands_apart(site, tab, size):
    tab.set_viewport_size(size)
    tab.goto(f"{site}/source/models/eraser.html")
    boxes = [tab.locator(each).first.bounding_box() for each in ("h1.title", "header .description", "main > p")]
    above, below = (lower["y"] - upper["y"] - upper["height"] for upper, lower in pairwise(boxes))
    assert 4 < above < below and len({box["x"] for box in boxes}) == 1


def test_the_sites_search_puts_a_commands_page_first(site, tab):
    tab.goto(site)
    box, first = tab.locator("#quarto-search input"), tab.locator(".search-result-link").first
    for command in COMMANDS:
        box.fill(f"debias-nli {command}")
        expect(first).to_have_attribute("href", re.compile(rf"^(\./)?commands/{command}\.html"), timeout=30_000)
