"""Links resolve, and the reference covers the public interface. test_settings.py checks the recipe keys."""

import re
from urllib.parse import unquote, urlsplit

import pytest
from typer.main import get_command

import freqseg
from freqseg.cli.app import app

from .pages import DOCS, PAGES, REPOSITORY, get_page_id, parse_page

COMMANDS = get_command(app).commands


def find_links(page):
    """Return the target file and the anchor of each relative link and image."""
    tokens = [child for token in parse_page(page) for child in token.children or ()]
    urls = [urlsplit(unquote(url)) for t in tokens if (url := t.attrGet("href") or t.attrGet("src"))]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in urls
        if not url.scheme
    ]


def find_anchors(page):
    """Return the anchors that GitHub gives to the headings."""
    tokens = parse_page(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, *sorted(REPOSITORY.glob("*.md"))], ids=get_page_id)
def test_relative_links_resolve(page):
    broken_links = [
        f"{path}#{anchor}"
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert not broken_links


def test_index_links_every_page():
    index = DOCS / "README.md"
    assert not {page.resolve() for page in PAGES if page != index} - {path for path, _ in find_links(index)}


@pytest.mark.parametrize("name", COMMANDS)
def test_reference_lists_exactly_the_options_of_each_command(name):
    page = (DOCS / "reference/commands.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"(?m)^\| (`.*?) \|", section))
    expected = {
        option
        for parameter in COMMANDS[name].params
        for option in (*parameter.opts, *parameter.secondary_opts)
        if option.startswith("-")
    }
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == expected


def test_reference_lists_exactly_the_public_names():
    page = (DOCS / "reference/python.md").read_text(encoding="utf-8")
    first_cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", page.partition("\n## Names in submodules")[0]))
    assert set(re.findall(r"`(\w+)", first_cells)) == set(freqseg.__all__)
