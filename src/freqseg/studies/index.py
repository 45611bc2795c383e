"""`index.json`: the runs of each table. Tables are computed from it, and not from one call's options."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from freqseg.io.records import Record
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.results import RowDefinition

INDEX_FILE = "index.json"


class RunEntry(BaseModel):
    """`cohorts` maps each column that the run is scored on to the key of its cases."""

    key: str
    name: str
    seed: int
    fold: int | None
    cohorts: dict[str, str]

    def is_finished(self, directory: StudyDirectory) -> bool:
        return all(directory.get_scores_file(self.key, key).exists() for key in self.cohorts.values())


class RowEntry(BaseModel):
    definition: RowDefinition
    runs: list[RunEntry]


class TableEntry(BaseModel):
    """One table of one scale.

    Attributes:
        code: The digests of freqseg and of each import path.
        patients: By cohort key and case name, a number that stands for the patient within this table.
    """

    name: str
    scale: str | None
    code: dict[str, str]
    sites: list[str]
    rows: list[RowEntry]
    patients: dict[str, dict[str, int]]

    def iterate_runs(self) -> Iterator[RunEntry]:
        return (run for row in self.rows for run in row.runs)

    def find_scores_files(self, directory: StudyDirectory) -> set[Path]:
        paths = (directory.get_scores_file(r.key, c) for r in self.iterate_runs() for c in r.cohorts.values())
        return {path for path in paths if path.exists()}


class StudyIndex(Record):
    format_version: Literal[1] = 1
    tables: list[TableEntry]


def has_code_changed(stored: Mapping[str, str], current: Mapping[str, str]) -> bool:
    return any(stored[name] != current[name] for name in stored.keys() & current.keys())


def merge_tables(
    stored: Sequence[TableEntry],
    planned: Sequence[TableEntry],
    directory: StudyDirectory,
    *,
    code: Mapping[str, str],
    scale: str | None,
    table_names: Collection[str],
    is_training: bool,
) -> list[TableEntry]:
    """Combine one call's `planned` tables with the `stored` ones that have scores from the current `code`.

    A call that trains replaces the stored tables of the same name, and removes those of its `scale` that the
    study file's `table_names` no longer include. A call that only tabulates never removes a score.
    """
    tables = {
        (table.scale, table.name): table
        for table in stored
        if table.find_scores_files(directory)
        and not has_code_changed(table.code, code)
        and not (is_training and table.scale == scale and table.name not in table_names)
    }
    is_unused_scale = bool(tables) and all(table.scale != scale for table in tables.values())
    for table in planned:
        previous = tables.get((scale, table.name))
        previous_files = previous.find_scores_files(directory) if previous else set()
        if is_training or (not is_unused_scale and previous_files <= table.find_scores_files(directory)):
            tables[scale, table.name] = table
    positions = {name: position for position, name in enumerate(table_names)}
    return sorted(tables.values(), key=lambda t: (t.scale != scale, positions.get(t.name, len(positions))))
