"""`freqseg report STUDY`: the tables of `results.json`, with plots and example masks."""

from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from freqseg.io.records import read_record
from freqseg.metrics import METRICS
from freqseg.reports import page
from freqseg.reports.charts import WIDTH, shorten_label
from freqseg.reports.page import CaptionedFigure, Report, Section
from freqseg.reports.slice_figures import COMPARISON_LEGEND, draw_comparisons
from freqseg.reports.study_charts import MetricCharts
from freqseg.studies.examples import read_examples
from freqseg.studies.results import RESULTS_FILE, Results, Table
from freqseg.studies.tables import TextTable, format_cost_table, format_metric_tables, format_table_name

MAX_EXAMPLE_ROWS, PANELS_PER_FIGURE = 8, 4
MAX_EXAMPLE_FIGURES = 16  # For each table, so that the page stays small.


def build_study_report(directory: Path) -> Report:
    results = read_record(directory / RESULTS_FILE, Results)
    sections = [section for table in results.tables for section in _build_sections(results, table, directory)]
    problems = [f"{failure.run} failed: {failure.error}" for failure in results.failures]
    facts = {"Runs finished": f"{results.finished} of {results.runs}", "Failed": str(len(problems))}
    facts |= {"Scale": results.scale} if results.scale else {}
    return Report("study", results.title, facts, sections, problems, results.notes)


def _build_sections(results: Results, table: Table, directory: Path) -> Iterator[Section]:
    name = format_table_name(results, table)
    for metric in results.metrics:
        if any(row.cells.get(metric) for row in table.rows):
            spec = METRICS[metric]
            text = f"{'Lower' if spec.is_distance else 'Higher'} is better."
            if table.comparisons:
                text += " An interval that includes zero leaves the question open."
            tables = [
                _convert_table(text_table) for text_table in format_metric_tables(results, table, metric)
            ]
            figures = list(MetricCharts(table, name, metric).plot_all())
            yield Section(f"{name}: {spec.title}", text, figures, tables, tables_first=True)
    if figures := list(_draw_examples(table, name, directory))[:MAX_EXAMPLE_FIGURES]:
        text = "Each variant's first finished run, on slices that were chosen without regard to scores."
        yield Section(f"{name}: examples", text, figures, legend=COMPARISON_LEGEND, size="wide")
    if tables := [_convert_table(text_table) for text_table in format_cost_table(results, table)]:
        yield Section(f"{name}: cost", tables=tables)


def _convert_table(table: TextTable) -> page.Table:
    header = ["Variant", *table.header[1:]]
    is_collapsed = table.text_column_count > 1 and len(table.rows) > 16
    return page.Table(table.title, header, table.rows, table.text_column_count, is_collapsed, table.legend)


def _draw_examples(table: Table, name: str, directory: Path) -> Iterator[CaptionedFigure]:
    site_columns = [column for column in table.columns if column.kind == "site"]
    for column in site_columns or table.columns:
        paths = {
            row.name: directory / row.examples[column.name]
            for row in table.rows
            if column.name in row.examples
        }
        paths = {row: path for row, path in paths.items() if path.is_file()}
        examples = {row: read_examples(path) for row, path in list(paths.items())[:MAX_EXAMPLE_ROWS]}
        panel_count = min(max(len(examples), 2), PANELS_PER_FIGURE)
        for case in next(iter(examples.values()), {}):
            for rows in batched(
                (row for row in examples if case in examples[row]), PANELS_PER_FIGURE, strict=False
            ):
                titles = [shorten_label(row, 30) for row in rows]
                views = [examples[row][case] for row in rows]
                figure = draw_comparisons(views, titles, 1.7 * WIDTH, panel_count)
                yield CaptionedFigure(
                    f"{name} example {column.name} {case}", figure, f"{column.name}: {case}"
                )
