"""The charts of one metric of a study's table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from freqseg.io.names import group_by
from freqseg.metrics import METRICS
from freqseg.reports.charts import COLOURS, GREY, assign_colours, create_chart, shorten_label
from freqseg.reports.page import CaptionedFigure
from freqseg.studies.results import Column, Row, Table
from freqseg.studies.tables import get_display_factor, is_significant

ROW_HEIGHT = 0.45  # Inches.


@dataclass(frozen=True)
class MetricCharts:
    table: Table
    table_name: str
    metric: str

    def plot_all(self) -> Iterator[CaptionedFigure]:
        for column in self.table.columns:
            yield from self._plot_patients(column)
            yield from self._plot_differences(column)
        yield from self._plot_sweeps()

    def _format_label(self, units: str | None, overlap_unit: str = "%") -> str:
        spec = METRICS[self.metric]
        return f"{spec.title}, {units if spec.is_distance else overlap_unit}"

    def _plot_patients(self, column: Column) -> Iterator[CaptionedFigure]:
        cells = {
            r.name: cell
            for r in self.table.rows
            if (cell := r.get_cell(self.metric, column.name)) and cell.by_patient
        }
        if not cells or column.kind == "average":
            return
        factor, label = get_display_factor(self.metric), self._format_label(column.units)
        height = 0.8 + ROW_HEIGHT * len(cells)
        with create_chart(f"{shorten_label(column.name)}: {label}", "", height=height) as (figure, axes):
            for index, cell in enumerate(cells.values()):
                _scatter_patients(
                    axes, index, [factor * value for value in cell.by_patient.values()], COLOURS[0]
                )
                axes.plot(factor * cell.mean, index, "|", color="black", markersize=12, markeredgewidth=2)
            _label_rows(axes, list(cells))
        caption = (
            f"{column.name}: each point is one patient's mean over seeds, and the bar is the overall mean."
        )
        yield CaptionedFigure(f"{self.table_name} {self.metric} patients {column.name}", figure, caption)

    def _plot_differences(self, column: Column) -> Iterator[CaptionedFigure]:
        cells = {row.name: row.get_cell(self.metric, column.name) for row in self.table.rows}
        differences = {name: cell.difference for name, cell in cells.items() if cell and cell.difference}
        if not differences:
            return
        factor = get_display_factor(self.metric)
        label = f"{shorten_label(column.name)}: difference in {self._format_label(column.units, 'points')}"
        with create_chart(label, "", height=0.8 + ROW_HEIGHT * len(differences)) as (figure, axes):
            axes.axvline(0, color=GREY, linewidth=1)
            for index, difference in enumerate(differences.values()):
                is_worse = (difference.mean > 0) == METRICS[self.metric].is_distance
                colour = COLOURS[is_worse] if is_significant(difference.interval) else GREY
                _scatter_patients(
                    axes, index, [factor * value for value in difference.by_patient.values()], GREY
                )
                bounds = factor * np.array(difference.interval or ())
                axes.plot(bounds, [index] * len(bounds), color=colour, linewidth=2)
                axes.plot(factor * difference.mean, index, "D", color=colour, markersize=5)
            _label_rows(axes, list(differences))
        caption = (
            f"{column.name}: each variant minus its baseline, with its interval. Blue is better, orange "
            "worse, and grey undecided. Small points are patients."
        )
        yield CaptionedFigure(f"{self.table_name} {self.metric} differences {column.name}", figure, caption)

    def _plot_sweeps(self) -> Iterator[CaptionedFigure]:
        """Yield one chart for each swept key and each combination of the other swept values."""

        def get_series(pair: tuple[str, Row]) -> tuple[str, str]:
            key, row = pair
            fixed_values = "".join(f", {name} = {value}" for name, value in row.sweep.items() if name != key)
            return key, f"{row.group_family} {row.variant_family}".strip() + fixed_values

        pairs = [(key, row) for row in self.table.rows for key in row.sweep]
        for (key, title), members in group_by(pairs, get_series).items():
            if len(members) > 1:
                yield self._plot_sweep(key, title, [row for _, row in members])

    def _plot_sweep(self, key: str, title: str, rows: list[Row]) -> CaptionedFigure:
        if all(isinstance(row.sweep[key], int | float) for row in rows):
            rows = sorted(rows, key=lambda row: row.sweep[key])
        baseline_names = {row.baseline for row in rows} - {row.name for row in rows}
        baselines = [row for row in self.table.rows if {row.name} == baseline_names]
        columns = [
            c.name for c in self.table.columns if any(row.get_cell(self.metric, c.name) for row in rows)
        ]
        factor = get_display_factor(self.metric)
        with create_chart(shorten_label(key, 40), self._format_label(self.table.units)) as (figure, axes):
            for column, colour in assign_colours(columns).items():
                cells = [row.get_cell(self.metric, column) for row in rows]
                axes.plot(
                    [factor * cell.mean if cell else np.nan for cell in cells],
                    "o-",
                    color=colour,
                    label=column,
                )
                for cell in filter(None, (row.get_cell(self.metric, column) for row in baselines)):
                    axes.axhline(factor * cell.mean, color=colour, linewidth=1, linestyle="--")
            axes.set_xticks(range(len(rows)), [shorten_label(str(row.sweep[key]), 12) for row in rows])
        caption = f"{title}, by {key}." + "".join(f" Dashed: {row.name}." for row in baselines)
        return CaptionedFigure(f"{self.table_name} {self.metric} sweep {title} {key}", figure, caption)


def _scatter_patients(axes: Axes, row_index: int, values: Sequence[float], colour: str) -> None:
    offsets = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
    axes.scatter(values, row_index + offsets, 9, colour, alpha=0.5, linewidths=0)


def _label_rows(axes: Axes, names: Sequence[str]) -> None:
    """Write each name above its row, which leaves the full width to the data."""
    transform, box = axes.get_yaxis_transform(), {"color": "white", "pad": 0.5}
    for index, name in enumerate(names):
        axes.text(0, index - 0.3, shorten_label(name, 60), transform=transform, size=8.5, bbox=box)
    axes.set(ylim=(len(names) - 0.5, -0.8), yticks=range(len(names)))
    axes.tick_params(left=False, labelleft=False)
    axes.spines["left"].set_visible(False)
