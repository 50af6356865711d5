"""Fail if a page of the rendered site, or the README, points at a file or an anchor that is not there."""

import re
import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


@cache
def read_page(page: Path) -> tuple[list[str], set[str]]:
    "The page's links, and its anchors."
    soup = BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")
    links = [str(tag[name]) for name in ("href", "src") for tag in soup.select(f"[{name}]")]
    return links, {str(tag["id"]) for tag in soup.select("[id]")}


def is_broken(link: str, source: Path, root: Path) -> bool:
    parts = urlsplit(link)
    if parts.scheme or parts.netloc:  # Other sites come and go, and must not fail a build
        return False
    start = root if parts.path.startswith("/") else source.parent
    target = (start / unquote(parts.path).lstrip("/")).resolve() if parts.path else source
    if source.suffix == ".html" and target.is_dir():
        target /= "index.html"
    if not target.exists() or not target.is_relative_to(root):
        return True
    if source.suffix == ".html" and target.suffix == ".ipynb":  # A link that Quarto could not turn into a page
        return True
    return bool(parts.fragment) and target.suffix == ".html" and unquote(parts.fragment) not in read_page(target)[1]


def broken_links(site: Path, *documents: Path) -> list[str]:
    "Each broken link, after the file that holds it."
    site = site.resolve()
    sources = [(page, read_page(page)[0], site) for page in sorted(site.rglob("*.html"))]
    if not sources:
        return [f"{site.name}: there are no pages"]
    for document in map(Path.resolve, documents):
        links = re.findall(r"\]\(([^)\s]+)\)", document.read_text("utf-8")) + read_page(document)[0]
        sources.append((document, links, document.parent))
    return [
        f"{source.relative_to(root)}: {link}"
        for source, links, root in sources
        for link in dict.fromkeys(links)
        if is_broken(link, source, root)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(broken_links(*map(Path, sys.argv[1:]))) or None)
