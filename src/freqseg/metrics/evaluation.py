"""The scores of many cases: their means, and their files."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.io.redaction import DirectoryRedactor
from freqseg.metrics.scoring import METRIC_NAMES, ClassScores, Metrics, VolumeMetrics

FORMAT_VERSION = 1
_BIAS_NAMES = ("volume_bias", "relative_volume_bias")


@dataclass(frozen=True, kw_only=True)
class Summary(VolumeMetrics):
    """Means, and the number of (case, class) pairs in them."""

    scored: int
    failures: int  # among those scored: the class is in only one of the masks
    not_applicable: int  # excluded: the class is in neither mask, or the case does not label it


@dataclass(frozen=True)
class Evaluation:
    """Scores by case and class, from `evaluate` or built from the results of `score`.

    Attributes:
        cases: For each case's name, the scores of each label value. An omitted value is not applicable.
            Overlapping regions have no single value, and are numbered from 1.
        units: Of the distances and the tolerance: "mm" or "pixels".
        tolerance: The tolerance of surface Dice.
        class_names: Names for label values.
        notes: Warnings that qualify the scores.
        skipped: Reference cases that had no prediction, and are in no mean.
        source_paths: The files that were scored. Saved notes omit their directories.
    """

    cases: Mapping[str, Mapping[int, ClassScores]] = field(repr=False)
    units: str = "mm"
    tolerance: float = 1.0
    class_names: Mapping[int, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    source_paths: tuple[Path, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> Self:
        """Read JSON files that `save` wrote, and concatenate their cases."""
        contents = [io.read_json(path) for path in paths]
        try:
            settings = {(content["units"], content["tolerance"]) for content in contents}
            cases = {
                case["case"]: {row["class"]: _parse_scores(row) for row in case["classes"]}
                for content in contents
                for case in content["cases"]
            }
            names = {row["class"]: row["class_name"] for content in contents for row in content["classes"]}
            notes, skipped = (
                tuple(dict.fromkeys(text for content in contents for text in content[key]))
                for key in ("notes", "skipped")
            )
        except (KeyError, TypeError) as error:
            raise FreqsegError(
                f"{', '.join(map(str, paths))}: expected scores that freqseg saved."
            ) from error
        if len(settings) != 1:
            raise FreqsegError(
                f"{', '.join(map(str, paths))} differ in units or tolerance, so cannot be pooled."
            )
        return cls(cases, *settings.pop(), names, notes, skipped)

    @cached_property
    def classes(self) -> list[int]:
        return sorted({value for scores in self.cases.values() for value in scores})

    @cached_property
    def by_class(self) -> dict[int, Summary]:
        """Each class's mean over the cases."""
        return {
            value: _summarise([self._get_scores(name, value) for name in self.cases])
            for value in self.classes
        }

    @cached_property
    def by_case(self) -> dict[str, Summary]:
        """Each case's mean over the classes."""
        return {
            name: _summarise([self._get_scores(name, value) for value in self.classes]) for name in self.cases
        }

    @cached_property
    def mean(self) -> Summary:
        """The mean of the classes' means, so that a rare class weighs as much as a common one."""
        classes = self.by_class.values()
        return Summary(
            **_compute_means(classes),
            scored=sum(summary.scored for summary in classes),
            failures=sum(summary.failures for summary in classes),
            not_applicable=sum(summary.not_applicable for summary in classes),
        )

    @cached_property
    def redacted_notes(self) -> tuple[str, ...]:
        """`notes` without directories, which can name patients."""
        return tuple(dict.fromkeys(map(DirectoryRedactor(self.source_paths).remove_directories, self.notes)))

    def class_name(self, value: int) -> str:
        return self.class_names.get(value, io.describe_value(value))

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "units": self.units,
            "tolerance": self.tolerance,
            "mean": asdict(self.mean),
            "classes": [self._build_record(value, summary) for value, summary in self.by_class.items()],
            "cases": [
                {"case": name, **asdict(summary), "classes": self._build_class_records(name)}
                for name, summary in self.by_case.items()
            ],
            "skipped": list(self.skipped),
            "notes": list(self.redacted_notes),
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write everything as .json, one row for each case and class as .csv, or the tables as .html."""
        path = Path(path)
        validate_output_path(path)
        if path.suffix.lower() == ".csv":
            rows = [
                {"case": name, **record, "units": self.units, "tolerance": self.tolerance}
                for name in self.cases
                for record in self._build_class_records(name) or [{}]
            ]
            io.write_csv(path, rows)
            return
        if path.suffix.lower() == ".json":
            text = json.dumps(self.as_json(), indent=2)
        else:
            from freqseg.metrics.display import render_page  # It imports this module.

            text = render_page("Scores", self._repr_html_(max_case_count=len(self.cases)))
        with io.write_atomically(path) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def _repr_html_(self, max_case_count: int = 20) -> str:
        from freqseg.metrics.display import render_evaluation  # It imports this module.

        return render_evaluation(replace(self, notes=self.redacted_notes), max_case_count)

    def _get_scores(self, name: str, value: int) -> ClassScores:
        return self.cases[name].get(value, ClassScores())

    def _build_record(self, value: int, metrics: Metrics) -> dict[str, Any]:
        return {"class": value, "class_name": self.class_name(value), **asdict(metrics)}

    def _build_class_records(self, name: str) -> list[dict[str, Any]]:
        return [self._build_record(value, self._get_scores(name, value)) for value in self.classes]


def validate_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".csv", ".html"):
        raise FreqsegError(f"Cannot infer the output format of {path}. End its name in .json, .csv or .html.")


def _parse_scores(row: Mapping[str, Any]) -> ClassScores:
    # Version 0.1.0 stored no volumes.
    values: dict[str, Any] = {**dict.fromkeys((*_BIAS_NAMES, "volume_unit")), **row}
    return ClassScores(**{item.name: values[item.name] for item in fields(ClassScores)})


def _summarise(scores: Collection[ClassScores]) -> Summary:
    scored_count = sum(item.applicable for item in scores)
    failure_count = sum(item.failed for item in scores)
    return Summary(
        **_compute_means(scores),
        scored=scored_count,
        failures=failure_count,
        not_applicable=len(scores) - scored_count,
    )


def _compute_means(rows: Collection[VolumeMetrics]) -> dict[str, Any]:
    names = (*METRIC_NAMES, *_BIAS_NAMES)
    columns = {name: [v for row in rows if (v := getattr(row, name)) is not None] for name in names}
    means = {name: fmean(values) if values else None for name, values in columns.items()}
    units = {row.volume_unit for row in rows if row.volume_bias is not None}
    # Areas and volumes have no common mean.
    return means | ({"volume_unit": units.pop()} if len(units) == 1 else {"volume_bias": None})
