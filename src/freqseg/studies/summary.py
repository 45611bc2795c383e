"""The statistics of one table, computed from the stored scores."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf
from statistics import fmean, stdev
from typing import Any

from freqseg.io.names import group_by
from freqseg.metrics import METRICS
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.index import RowEntry, TableEntry
from freqseg.studies.intervals import Scores, estimate_mean
from freqseg.studies.results import (
    AVERAGE_COLUMN,
    VALIDATION_COLUMN,
    Cell,
    CellGrid,
    Column,
    Cost,
    Difference,
    Row,
    Table,
)
from freqseg.studies.scores import (
    average_by_patient,
    has_unpaired_false_positive,
    read_row_scores,
    subtract_by_patient,
)

# Below these fractions of the loss, a term is reported as negligible. LRFS has its own, because its gradient
# is large for its value: it changed the scores at about 5e-4 of the loss (docs/concepts/papers.md).
MIN_LOSS_FRACTION, MIN_LRFS_FRACTION = 1e-2, 1e-4
_SEED_AXIS, _PATIENT_AXIS = 0, 1


class TableSummary:
    """Reads the scores of `entry` once, for its table, its notes and its rows of `cases.csv`."""

    def __init__(
        self, entry: TableEntry, directory: StudyDirectory, metrics: Sequence[str], confidence: float
    ) -> None:
        self.entry, self.directory, self.metrics, self.confidence = entry, directory, metrics, confidence
        self.scores = {row.definition.name: read_row_scores(entry, row, directory) for row in entry.rows}
        self.members = {name: [name] for name in (VALIDATION_COLUMN, *entry.sites)}
        if len(entry.sites) > 1:
            self.members[AVERAGE_COLUMN] = entry.sites
        self.units = {
            column: {case.units for row in self.scores.values() for m in members for case in row[m].values()}
            for column, members in self.members.items()
        }
        cases = [case for row in self.scores.values() for column in row.values() for case in column.values()]
        class_names = list(dict.fromkeys(name for case in cases for name in case.classes))
        self.class_names = class_names if any(len(case.classes) > 1 for case in cases) else []
        self.comparison_count = len(self.members) * sum(bool(row.definition.baseline) for row in entry.rows)
        self.table = self._build_table()

    def list_notes(self) -> Iterator[str]:
        prefix = f"{self.entry.name}:"
        mixed_columns = [column for column, units in self.units.items() if len(units) > 1]
        if mixed_columns and any(map(_depends_on_units, self.metrics)):
            yield (
                f"{prefix} distances and surface Dice are omitted from {' and '.join(mixed_columns)}, "
                "because some sites are scored in mm and others in pixels."
            )
        if any(
            has_unpaired_false_positive(scores, self.scores[row.baseline][column])
            for row in self.table.rows
            if row.baseline
            for column, scores in self.scores[row.name].items()
        ):
            yield (
                f"{prefix} where only one of two rows predicts a class that the reference lacks, the other "
                "counts as perfect in their difference, which therefore differs from that of the means."
            )
        for row in self.table.rows:
            for term, fraction in row.loss_fractions.items():
                if fraction < (MIN_LRFS_FRACTION if term == "lrfs" else MIN_LOSS_FRACTION):
                    yield (
                        f"{prefix} in {row.name}, the {term} term is {100 * fraction:.2g}% of the loss, "
                        "which is probably too small to have had an effect. Raise its weight to test it."
                    )
        records = (self.directory.read_job_record(run.key) for run in self.entry.iterate_runs())
        if len({record.device_type for record in records if record and record.cost}) > 1:
            yield f"{prefix} the runs used both CPUs and GPUs, for which the planner's recipes differ."

    def iterate_case_records(self) -> Iterator[dict[str, Any]]:
        """Yield one record for each row, run, case and class."""
        for row in self.entry.rows:
            names = {"table": self.entry.name, "scale": self.entry.scale}
            names |= row.definition.model_dump(include={"group", "variant"})
            for column, scores in self.scores[row.definition.name].items():
                for key, case in scores.items():
                    run = row.runs[key.run_index]
                    location = {"seed": run.seed, "fold": run.fold, "run": run.key, "column": column}
                    location |= {"case": key.case, "patient": key.patient, "units": case.units}
                    yield from (names | location | dict(record) for record in case.classes.values())

    def _build_table(self) -> Table:
        kinds: dict[str, Any] = {VALIDATION_COLUMN: "validation", AVERAGE_COLUMN: "average"}
        columns = [
            Column(name=name, kind=kinds.get(name, "site"), units=min(units) if len(units) == 1 else None)
            for name, units in self.units.items()
        ]
        rows = [self._build_row(row) for row in self.entry.rows]
        for group in group_by(rows, lambda row: row.group).values():
            _mark_best_row(group, self.metrics[0])
        return Table(
            name=self.entry.name,
            scale=self.entry.scale,
            units=" or ".join(sorted(set().union(*self.units.values()))) or "mm",
            columns=columns,
            comparisons=self.comparison_count,
            class_comparisons=self.comparison_count * len(self.class_names),
            rows=rows,
        )

    def _build_row(self, row: RowEntry) -> Row:
        directory = self.directory
        finished_runs = [run for run in row.runs if run.is_finished(directory)]
        records = [record for run in finished_runs if (record := directory.read_job_record(run.key))]
        costs = [record.cost.model_dump() for record in records if record.cost]
        examples: dict[str, str] = {}
        for run in finished_runs:
            for column, cohort_key in run.cohorts.items():
                if (
                    column not in examples
                    and (path := directory.get_examples_file(run.key, cohort_key)).exists()
                ):
                    examples[column] = directory.format_relative(path)
        return Row(
            **row.definition.model_dump(),
            runs=[directory.format_relative(directory.get_run_directory(run.key)) for run in row.runs],
            cells=self._build_cells(row, None),
            classes={name: self._build_cells(row, name) for name in self.class_names},
            cost=Cost(**_average_mappings(costs)) if costs else None,
            loss_fractions=_average_mappings([record.loss_fractions for record in records]),
            examples=examples,
        )

    def _build_cells(self, row: RowEntry, class_name: str | None) -> CellGrid:
        scores, baseline = self.scores[row.definition.name], self.scores.get(row.definition.baseline or "")
        comparison_count = self.comparison_count * (1 if class_name is None else len(self.class_names))
        cells: CellGrid = {metric: {} for metric in self.metrics}
        for metric in self.metrics:
            for column, members in self.members.items():
                sites = [average_by_patient(scores[name], metric, class_name) for name in members]
                if not all(sites) or (_depends_on_units(metric) and len(self.units[column]) > 1):
                    continue
                cell = cells[metric][column] = _build_cell(sites)
                if baseline is not None:
                    paired = [
                        subtract_by_patient(scores[n], baseline[n], metric, class_name) for n in members
                    ]
                    if all(paired):
                        cell.difference = _build_difference(paired, metric, self.confidence, comparison_count)
                if class_name is not None:  # cases.csv has these values.
                    cell.by_patient = {}
                    if cell.difference:
                        cell.difference.by_patient = {}
        return cells


def _depends_on_units(metric: str) -> bool:
    return METRICS[metric].is_distance or metric == "surface_dice"  # Its tolerance is a distance.


def _average_mappings[K](mappings: Sequence[Mapping[K, float]]) -> dict[K, float]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return {key: fmean(mapping[key] for mapping in mappings if key in mapping) for key in keys}


def _average_along(sites: Sequence[Scores], axis: int) -> dict[int, float]:
    """Return the mean of each seed or each patient, with equal weight for each site."""
    groups = [(site, group_by(site, lambda key: key[axis])) for site in sites]
    return _average_mappings(
        [{name: fmean(site[key] for key in keys) for name, keys in group.items()} for site, group in groups]
    )


def _compute_std(values: Collection[float]) -> float | None:
    return stdev(values) if len(values) > 1 else None


def _build_cell(sites: Sequence[Scores]) -> Cell:
    by_seed, by_patient = _average_along(sites, _SEED_AXIS), _average_along(sites, _PATIENT_AXIS)
    return Cell(
        mean=fmean(fmean(site.values()) for site in sites),
        sd_patients=_compute_std(by_patient.values()),
        sd_seeds=_compute_std(by_seed.values()),
        patients=len(by_patient),
        by_seed=by_seed,
        by_patient=by_patient,
    )


def _build_difference(
    sites: Sequence[Scores], metric: str, confidence: float, comparison_count: int
) -> Difference:
    estimate, limit = estimate_mean(sites), inf if METRICS[metric].is_distance else 1
    return Difference(
        mean=estimate.mean,
        seeds=len({seed for seed, _ in sites[0]}),
        interval=estimate.compute_interval(confidence, comparison_count, limit),
        uncorrected=estimate.compute_interval(confidence, 1, limit),
        p_value=estimate.compute_p_value(comparison_count),
        uncorrected_p_value=estimate.compute_p_value(),
        by_patient=_average_along(sites, _PATIENT_AXIS),
    )


def _mark_best_row(rows: Sequence[Row], metric: str) -> None:
    """Mark the best source validation among the rows with the most seeds. Test sites are not used."""
    candidates = [(row, cell.by_seed) for row in rows if (cell := row.get_cell(metric, VALIDATION_COLUMN))]
    # Otherwise one failed run would remove a seed from every row's mean.
    max_seed_count = max((len(by_seed) for _, by_seed in candidates), default=0)
    candidates = [(row, by_seed) for row, by_seed in candidates if len(by_seed) == max_seed_count]
    if len(candidates) > 1 and (seeds := set.intersection(*(set(by_seed) for _, by_seed in candidates))):
        select = min if METRICS[metric].is_distance else max
        select(candidates, key=lambda pair: fmean(pair[1][seed] for seed in seeds))[0].selected = True
