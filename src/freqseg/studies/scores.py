"""The stored scores of a table's rows, and their reduction to one value for each seed and patient."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from freqseg import io
from freqseg.metrics import METRICS
from freqseg.studies.directory import StudyDirectory
from freqseg.studies.index import RowEntry, TableEntry
from freqseg.studies.intervals import Scores

type ClassRecord = Mapping[str, Any]  # One class of one case, as `Evaluation.as_json` stores it.


class CaseKey(NamedTuple):
    """Equal for two rows' scores of the same case. `run_index` distinguishes folds and training sites."""

    seed: int
    patient: int
    run_index: int
    case: str


@dataclass(frozen=True)
class CaseScores:
    """`classes` is by class name. `is_complete` is False until all runs of the seed are finished."""

    classes: dict[str, ClassRecord]
    units: str
    is_complete: bool


type ColumnScores = dict[CaseKey, CaseScores]


def read_row_scores(table: TableEntry, row: RowEntry, directory: StudyDirectory) -> dict[str, ColumnScores]:
    """Return the scores of each column."""
    finished = [run.is_finished(directory) for run in row.runs]
    incomplete_seeds = {
        run.seed for run, is_finished in zip(row.runs, finished, strict=True) if not is_finished
    }
    columns: dict[str, ColumnScores] = defaultdict(dict)
    for run_index, run in enumerate(row.runs):
        for column, cohort_key in run.cohorts.items() if finished[run_index] else ():
            content = io.read_json(directory.get_scores_file(run.key, cohort_key))
            for case in content["cases"]:
                key = CaseKey(run.seed, table.patients[cohort_key][case["case"]], run_index, case["case"])
                classes = {record["class_name"]: record for record in case["classes"]}
                columns[column][key] = CaseScores(classes, content["units"], run.seed not in incomplete_seeds)
    return columns


def average_by_patient(scores: ColumnScores, metric: str, class_name: str | None) -> Scores:
    """Average over the classes of each case, or take `class_name`; then average over each patient's cases."""
    return _average_cases(
        (key, [record[metric] for record in _select_classes(case, class_name).values()])
        for key, case in scores.items()
    )


def subtract_by_patient(
    scores: ColumnScores, baseline: ColumnScores, metric: str, class_name: str | None
) -> Scores:
    """Return `scores` minus `baseline`, on the cases and classes that both have.

    A class that is absent from both the reference and a prediction has no score. If the other prediction
    has a false positive there, the correct one counts as perfect; otherwise that error would be dropped.
    """
    perfect_value = 0.0 if METRICS[metric].is_distance else 1.0

    def subtract(record: ClassRecord, baseline_record: ClassRecord) -> float | None:
        if record[metric] is None and baseline_record[metric] is None:
            return None
        value, baseline_value = (
            r[metric] if r["predicted_voxels"] or r["reference_voxels"] else perfect_value
            for r in (record, baseline_record)
        )
        return None if value is None or baseline_value is None else value - baseline_value

    return _average_cases(
        (key, [subtract(*pair) for pair in pairs])
        for key, pairs in _pair_classes(scores, baseline, class_name)
    )


def has_unpaired_false_positive(scores: ColumnScores, baseline: ColumnScores) -> bool:
    return any(
        (record["dice"] is None) != (baseline_record["dice"] is None)
        for _, pairs in _pair_classes(scores, baseline, None)
        for record, baseline_record in pairs
    )


def _select_classes(case: CaseScores, class_name: str | None) -> dict[str, ClassRecord]:
    if not case.is_complete:
        return {}
    if class_name is None:
        return case.classes
    return {class_name: case.classes[class_name]} if class_name in case.classes else {}


def _pair_classes(
    scores: ColumnScores, baseline: ColumnScores, class_name: str | None
) -> Iterator[tuple[CaseKey, list[tuple[ClassRecord, ClassRecord]]]]:
    for key in scores:
        if key in baseline:
            first, second = (_select_classes(column[key], class_name) for column in (scores, baseline))
            yield key, [(record, second[name]) for name, record in first.items() if name in second]


def _average_cases(cases: Iterable[tuple[CaseKey, list[float | None]]]) -> Scores:
    case_means = defaultdict(list)
    for key, values in cases:
        if defined_values := [value for value in values if value is not None]:
            case_means[key.seed, key.patient].append(fmean(defined_values))
    return {key: fmean(means) for key, means in case_means.items()}
