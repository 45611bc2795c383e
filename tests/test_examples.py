"""The doctests, and the plain PyTorch example. `tests/peers` runs the examples that use other libraries."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import freqseg

from .example_runner import run_example

PACKAGE_DIRECTORY = Path(freqseg.__file__).parent
DOCTEST_MODULES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def test_pytorch_example_learns_its_task(capsys, monkeypatch):
    assert run_example("pytorch_loop", capsys, monkeypatch) > 0.85


@pytest.mark.parametrize("module_name", DOCTEST_MODULES)
def test_doctests_pass(module_name):
    result = doctest.testmod(import_module(module_name))
    assert result.attempted and not result.failed
