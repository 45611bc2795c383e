"""Runs a script of the `examples` directory."""

import re
import runpy
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def run_example(name, capsys, monkeypatch):
    """Return the last Dice score that the example prints."""
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")
    return float(re.findall(r"Dice ([\d.]+)", capsys.readouterr().out)[-1])
