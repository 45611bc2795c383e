"""The results as tables of plain text, which the console, the files and the page all show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from freqseg.metrics import METRICS
from freqseg.studies.results import Cell, Difference, Results, Table

MISSING = "n/a"


@dataclass(frozen=True)
class TextTable:
    """The first `text_column_count` columns hold names, and the others numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    legend: str
    text_column_count: int = 1


def format_tables(results: Results) -> Iterator[TextTable]:
    for table in results.tables:
        for metric in results.metrics:
            yield from format_metric_tables(results, table, metric)
        yield from format_cost_table(results, table)


def format_table_name(results: Results, table: Table) -> str:
    has_several_scales = len({other.scale for other in results.tables}) > 1
    return f"{table.name}, scale {table.scale}" if has_several_scales and table.scale else table.name


def get_display_factor(metric: str) -> int:
    """Overlaps are shown in per cent, as in the papers."""
    return 1 if METRICS[metric].is_distance else 100


def format_metric_tables(results: Results, table: Table, metric: str) -> Iterator[TextTable]:
    """Yield the means and the paired differences: first over all classes, then for each class."""
    unit = table.units if METRICS[metric].is_distance else "%"
    title = f"{format_table_name(results, table)}: {METRICS[metric].title} ({unit})"
    yield from _format_means_and_differences(results, table, metric, title, [None])
    if table.class_names:
        yield from _format_means_and_differences(
            results, table, metric, f"{title} by class", table.class_names
        )


def _format_means_and_differences(
    results: Results, table: Table, metric: str, title: str, class_names: Sequence[str | None]
) -> Iterator[TextTable]:
    is_by_class = class_names[0] is not None
    header = ["", *["class"] * is_by_class, "seeds"]
    for column in table.columns:
        has_own_units = METRICS[metric].is_distance and column.units not in (None, table.units)
        header.append(f"{column.name} ({column.units})" if has_own_units else column.name)
    mean_rows, difference_rows = [], []
    for row in table.rows:
        for class_name in class_names:
            class_cell = [] if class_name is None else [class_name]
            cells = [row.get_cell(metric, column.name, class_name) for column in table.columns]
            seed_count = max((len(cell.by_seed) for cell in cells if cell), default=0)
            means = [_format_mean(cell, metric, results.spread) for cell in cells]
            mean_rows.append([row.name + " †" * row.selected, *class_cell, str(seed_count), *means])
            if any(differences := [cell.difference if cell else None for cell in cells]):
                seed_count = max(difference.seeds for difference in differences if difference)
                texts = [_format_difference(difference, metric) for difference in differences]
                difference_rows.append([row.name, *class_cell, str(seed_count), *texts])
    legend = f"Mean ± standard deviation over {results.spread}."
    if any(row.selected for row in table.rows):
        legend += " † The best source validation of its group."
    yield TextTable(title, header, mean_rows, legend, 1 + is_by_class)
    if difference_rows:
        baselines = ", ".join(dict.fromkeys(row.baseline for row in table.rows if row.baseline))
        comparison_count = table.class_comparisons if is_by_class else table.comparisons
        legend = (
            f"Paired differences from {baselines}, with {100 * results.confidence:g}% intervals over "
            f"patients and seeds. Intervals and p-values have Bonferroni's correction for {comparison_count} "
            "comparisons. * The interval excludes 0. (*) Only the uncorrected one does."
        )
        yield TextTable(f"{title}, minus the baseline", header, difference_rows, legend, 1 + is_by_class)


def format_cost_table(results: Results, table: Table) -> Iterator[TextTable]:
    """Yield the table of costs, if any run has recorded its cost."""
    terms = list(dict.fromkeys(term for row in table.rows for term in row.loss_fractions))
    rows = [
        [
            row.name,
            *(f"{cost.seconds:,.1f}", f"{cost.steps:,.0f}", f"{cost.parameters:,.0f}"),
            *(_format_percentage(row.loss_fractions.get(term)) for term in terms),
        ]
        for row in table.rows
        if (cost := row.cost)
    ]
    if rows:
        yield TextTable(
            f"{format_table_name(results, table)}: cost",
            ["", "seconds", "steps", "parameters", *(f"{term} (%)" for term in terms)],
            rows,
            "Means over runs. Seconds cover data preparation and training. The last columns give each "
            "weighted term as a percentage of the loss.",
        )


def list_remarks(results: Results) -> list[str]:
    return [*results.notes, *(f"Failed: {failure.run}: {failure.error}" for failure in results.failures)]


def is_significant(interval: tuple[float, float] | None) -> bool:
    return interval is not None and (interval[0] > 0 or interval[1] < 0)


def _format_percentage(fraction: float | None) -> str:
    if fraction is None:
        return ""
    return f"{100 * fraction:.0f}" if fraction >= 0.1 else f"{100 * fraction:.2g}"


def _format_value(value: float, metric: str, sign: str = "") -> str:
    return f"{get_display_factor(metric) * value:{sign}z.{2 if METRICS[metric].is_distance else 1}f}"


def _format_mean(cell: Cell | None, metric: str, spread: str) -> str:
    if cell is None:
        return MISSING
    std = cell.sd_seeds if spread == "seeds" else cell.sd_patients
    return " ± ".join(_format_value(value, metric) for value in (cell.mean, std) if value is not None)


def _format_difference(difference: Difference | None, metric: str) -> str:
    if difference is None:
        return MISSING
    text = _format_value(difference.mean, metric, "+")
    if difference.interval is None:
        return text
    text += f" ({', '.join(_format_value(bound, metric, '+') for bound in difference.interval)})"
    if (p_value := difference.p_value) is not None:
        text += ", p < 0.001" if p_value < 0.001 else f", p = {p_value:.3f}"
    return text + (
        " *" if is_significant(difference.interval) else " (*)" * is_significant(difference.uncorrected)
    )
