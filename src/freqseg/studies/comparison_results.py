"""The result of `compare_masks`, as tables and as files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.metrics import METRICS
from freqseg.metrics.display import TextTable, render_page, render_paragraphs, render_table

FORMAT_VERSION = 1
CONFIDENCE = 0.95


@dataclass(frozen=True)
class PairedDifference:
    """B minus A. With a single patient, there is no interval and no p-value."""

    mean: float
    low: float | None
    high: float | None
    p_value: float | None

    def find_better_side(self, metric: str) -> str | None:
        """Return "A" or "B", or None unless the interval excludes 0."""
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return None
        return "A" if (self.mean > 0) == METRICS[metric].is_distance else "B"


@dataclass(frozen=True)
class PairedScores:
    """By metric, each side's mean over patients and seeds, and their difference."""

    a: dict[str, float | None]
    b: dict[str, float | None]
    difference: dict[str, PairedDifference]


@dataclass(frozen=True)
class Comparison:
    """`overall` averages each case's classes. The intervals of `classes` have Bonferroni's correction."""

    overall: PairedScores
    classes: Mapping[str, PairedScores]
    units: str
    case_count: int
    patient_count: int
    seed_count: int
    notes: tuple[str, ...]

    @property
    def difference(self) -> dict[str, PairedDifference]:
        return self.overall.difference

    @property
    def verdict(self) -> str:
        dice = self.difference["dice"]
        side = dice.find_better_side("dice")
        opening = (
            f"{side} has the higher Dice" if side else "These cases do not show which has the higher Dice"
        )
        return f"{opening}: B minus A is {dice.mean:+z.3f} (95% interval: {_format_interval(dice, 3)})."

    def as_json(self) -> dict[str, Any]:
        content = asdict(self)
        content["classes"] = [{"class_name": name, **scores} for name, scores in content["classes"].items()]
        return {
            "format_version": FORMAT_VERSION,
            "confidence": CONFIDENCE,
            **content.pop("overall"),
            **content,
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write everything as .json, or the tables as .html."""
        validate_comparison_path(path := Path(path))
        is_json = path.suffix.lower() == ".json"
        text = (
            json.dumps(self.as_json(), indent=2) if is_json else render_page("Comparison", self._repr_html_())
        )
        with io.write_atomically(path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def build_tables(self) -> list[TextTable]:
        """Return a table for each metric, with a row for each class."""
        tables = []
        for metric in self.difference:
            header = [METRICS[metric].format_title(self.units), "A", "B", "B-A", "95% interval", "Better"]
            rows = [
                _format_row(name, s, metric) for name, s in self.classes.items() if metric in s.difference
            ]
            footer = _format_row("Mean", self.overall, metric) if len(rows) > 1 else None
            tables.append(TextTable(header, rows, footer))
        return tables

    def format_caption(self) -> str:
        caption = f"Cases: {self.case_count}. Patients: {self.patient_count}. Seeds: {self.seed_count}."
        if len(self.classes) > 1:
            caption += f" The classes' intervals are corrected for {len(self.classes)} comparisons."
        if self.seed_count == 1:
            caption += (
                " The intervals describe these two models, and not the variation between training runs."
            )
        return caption

    def _repr_html_(self) -> str:
        tables = "".join(map(render_table, self.build_tables()))
        footer = render_paragraphs([self.format_caption(), *self.notes])
        return f"<div>{render_paragraphs([self.verdict])}{tables}{footer}</div>"


def validate_comparison_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise FreqsegError(f"Cannot infer the output format of {path}. End its name in .json or .html.")


def _format_interval(difference: PairedDifference, digit_count: int) -> str:
    if difference.low is None:
        return "n/a"
    return f"{difference.low:+z.{digit_count}f} to {difference.high:+z.{digit_count}f}"


def _format_row(name: str, scores: PairedScores, metric: str) -> list[str]:
    spec, difference = METRICS[metric], scores.difference[metric]
    return [
        name,
        spec.format_value(scores.a[metric]),
        spec.format_value(scores.b[metric]),
        f"{difference.mean:+z.{spec.digit_count}f}",
        _format_interval(difference, spec.digit_count),
        difference.find_better_side(metric) or "unclear",
    ]
