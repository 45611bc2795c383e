"""The layout of a cross-validation run: one ordinary run directory per fold."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from freqseg.io.records import Record, read_record

FOLDS_FILE = "folds.json"


class FoldIndex(Record):
    format_version: Literal[1] = 1
    fold_count: PositiveInt


def get_fold_directory(run_directory: Path, index: int) -> Path:
    return run_directory / f"fold-{index}"


def find_model_directories(run_directory: Path) -> list[Path]:
    """Return the directory of each fold of a cross-validation run, or else `run_directory` itself."""
    if not (run_directory / FOLDS_FILE).is_file():
        return [run_directory]
    fold_count = read_record(run_directory / FOLDS_FILE, FoldIndex).fold_count
    return [get_fold_directory(run_directory, index) for index in range(fold_count)]
