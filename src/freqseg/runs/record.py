"""The stored descriptions of a run: `run.json`, which users share, and the local location of its data."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from freqseg.data.cases import Case, Dataset
from freqseg.data.mapping import LabelMapping
from freqseg.io.migrations.run import separate_data_location
from freqseg.io.records import Record
from freqseg.runs.recipe import Recipe


class DataLocation(Record):
    """Where a run's data was. Paths can contain patients' names, so this is kept out of `run.json`.

    Attributes:
        paths: The directory or CSV file of each data set.
        cases: The held-out cases, if they cannot be found from `paths`, as in a study's subset of a site.
    """

    format_version: Literal[1] = 1
    paths: list[Path] = []
    cases: list[Case] = []

    @classmethod
    def from_sources(cls, sources: Sequence[Path | Dataset], held_out_cases: Sequence[Case]) -> Self:
        paths = [source.absolute() for source in sources if isinstance(source, Path)]
        if len(paths) == len(sources):
            return cls(paths=paths)
        return cls(cases=[_make_case_absolute(case) for case in held_out_cases])


class HeldOutCase(BaseModel):
    name: str
    site: str | None = None


class RunRecord(Record):
    """`run.json`: what was trained on which cases.

    Attributes:
        cases: For each case name, a hash of its image, label, spacing and patient group.
        validation: The names of the held-out cases.
        parent: The hash of the model that training started from, as in `trust.csv`.
        trained_images: A hash of each image that this run or an ancestor trained on. 0.1.0 stored none.
        custom_parts: The result of `CustomParts.get_names`.
        warnings: The run's warnings, without directories.
        legacy_location: The paths that format 1 stored here.
    """

    migrations = {1: separate_data_location}

    format_version: Literal[2] = 2
    recipe: Recipe
    cases: dict[str, str]
    validation: list[str]
    held_out: list[HeldOutCase] = []
    parent: str | None = None
    trained_images: list[str] = []
    custom_parts: dict[str, str] = {}
    label_mapping: LabelMapping = ()
    warnings: list[str] = []
    finished: bool = False
    legacy_location: DataLocation | None = Field(default=None, exclude=True)


def compute_case_digest(image_digest: str, label_digest: str, group_index: int) -> str:
    """Return the digest that `run.json` stores for a case. Changing the formula breaks `--resume`."""
    return shorten_digest(hashlib.sha256(f"{image_digest} {label_digest} {group_index}".encode()).hexdigest())


def shorten_digest(digest: str) -> str:
    return digest[:16]


def _make_case_absolute(case: Case) -> Case:
    """Return a case that can be read from any working directory, and that names no patient."""
    return replace(
        case,
        scan=replace(case.scan, paths=tuple(path.absolute() for path in case.scan.paths), notes=()),
        label=case.label and case.label.absolute(),
        extra_labels=tuple(path.absolute() for path in case.extra_labels),
        patient="",
    )
