"""Parsing the manual's pages, and running their code blocks."""

import re
import subprocess
from pathlib import Path

from markdown_it import MarkdownIt
from typer.testing import CliRunner

from freqseg.cli.app import app

REPOSITORY = Path(__file__).parents[2]
DOCS = REPOSITORY / "docs"
PAGES = sorted(DOCS.rglob("*.md"))
FREQSEG_COMMAND = re.compile(r"^freqseg ((?:.*\\\n)*.*)$", re.MULTILINE)


def get_page_id(page):
    return page.relative_to(REPOSITORY).as_posix()


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_code_blocks(page, languages=("python", "sh")):
    return [token for token in parse_page(page) if token.type == "fence" and token.info in languages]


def run_page(page, languages=("python", "sh"), **variables):
    """Run the blocks of `page` in order, in the current directory, and return their Python namespace."""
    namespace = {"__name__": "__main__", **variables}
    for block in find_code_blocks(page, languages):
        if block.info == "python":
            padding = "\n" * (block.map[0] + 1)  # A traceback then shows the page's line numbers.
            exec(compile(padding + block.content, page, "exec"), namespace)
        else:
            run_shell_block(block.content)
    return namespace


def run_shell_block(block):
    """Run each line that starts with `freqseg` in this process, and the lines between them in a new shell.

    So `cd` and variables do not persist, and a `freqseg` line cannot have a pipe or a redirection.
    """
    for index, chunk in enumerate(FREQSEG_COMMAND.split(block)):
        if index % 2:
            arguments = run_shell(rf"printf '%s\0' {chunk}").split("\0")[:-1]  # Expands quotes and globs.
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"freqseg {chunk}\n{result.output}"
        elif chunk.strip():
            run_shell(chunk)


def run_shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout
