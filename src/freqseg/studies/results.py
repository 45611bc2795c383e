"""The model of `results.json`. docs/reference/studies.md describes each field."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from freqseg.io.migrations import study_results
from freqseg.io.records import Record

RESULTS_FILE = "results.json"
VALIDATION_COLUMN, AVERAGE_COLUMN = "source validation", "mean of sites"


class Difference(BaseModel):
    """A row minus its baseline, on the seeds and cases that both have.

    `interval` and `p_value` are corrected for multiple comparisons.
    """

    mean: float
    seeds: int
    interval: tuple[float, float] | None
    uncorrected: tuple[float, float] | None
    p_value: float | None = None
    uncorrected_p_value: float | None = None
    by_patient: dict[int, float] = {}


class Cell(BaseModel):
    mean: float
    sd_patients: float | None
    sd_seeds: float | None
    patients: int
    by_seed: dict[int, float]
    by_patient: dict[int, float] = {}
    difference: Difference | None = None


class Column(BaseModel):
    """`units` is None if the column has no scores, or combines mm and pixels."""

    name: str
    kind: Literal["validation", "site", "average"]
    units: str | None


class Cost(BaseModel):
    """Means over a row's finished runs."""

    seconds: float
    steps: float
    parameters: float


class RowDefinition(BaseModel):
    name: str
    group: str
    variant: str
    group_family: str
    variant_family: str
    sweep: dict[str, Any]
    baseline: str | None


type CellGrid = dict[str, dict[str, Cell]]  # By metric, then by column name. Unfinished cells are absent.


class Row(RowDefinition):
    selected: bool = False
    runs: list[str]
    cells: CellGrid
    classes: dict[str, CellGrid] = {}
    cost: Cost | None = None
    loss_fractions: dict[str, float] = {}
    examples: dict[str, str] = {}

    def get_cell(self, metric: str, column: str, class_name: str | None = None) -> Cell | None:
        cells = self.cells if class_name is None else self.classes.get(class_name, {})
        return cells.get(metric, {}).get(column)

    def iterate_cells(self) -> Iterator[tuple[str | None, str, str, Cell]]:
        """Yield (class name, metric, column, cell). The class name is None for the mean over classes."""
        for class_name, grid in ((None, self.cells), *self.classes.items()):
            for metric, cells in grid.items():
                for column, cell in cells.items():
                    yield class_name, metric, column, cell


class Table(BaseModel):
    name: str
    scale: str | None
    units: str
    columns: list[Column]
    comparisons: int
    class_comparisons: int = 0
    rows: list[Row]

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.classes))


class Failure(BaseModel):
    run: str
    folder: str
    error: str


class StaleRun(BaseModel):
    """A run directory that no table uses. `run` is None if its name was not recorded."""

    run: str | None
    folder: str
    changed: Literal["code", "settings or data"]


class Results(Record):
    migrations = {1: study_results.upgrade_version_1}

    format_version: Literal[2] = 2
    title: str
    scale: str | None
    metrics: list[str]
    spread: Literal["patients", "seeds"]
    confidence: float
    runs: int
    finished: int
    tables: list[Table]
    failures: list[Failure]
    stale: list[StaleRun] = []
    notes: list[str]

    def _repr_html_(self) -> str:
        from freqseg.studies.table_files import format_html  # That module imports this one.

        return format_html(self)
