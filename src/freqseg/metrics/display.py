"""The tables and warnings of an evaluation as text, for the terminal and for HTML."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape

from freqseg import io
from freqseg.metrics.evaluation import Evaluation, Summary
from freqseg.metrics.scoring import ClassScores, Metrics
from freqseg.metrics.specs import METRICS

MAX_CASE_COUNT = 20
_WORST_CASE_COUNT = 10
_PAGE_STYLE = (
    "body{font-family:sans-serif;margin:clamp(.6em,3vw,2em)}table{border-collapse:collapse;margin-bottom:2em;"
    "display:block;overflow-x:auto}th,td{padding:.3em .8em;border-bottom:1px solid #ccc;text-align:right}"
    "td{white-space:nowrap}"
)


@dataclass(frozen=True)
class TextTable:
    """Plain text, not yet escaped. The first cell of each row is its name."""

    header: list[str]
    rows: list[list[str]]
    footer: list[str] | None = None


def build_tables(evaluation: Evaluation, max_case_count: int = MAX_CASE_COUNT) -> list[TextTable]:
    """Return the table by case, if there are several cases, the table by class, and the volume bias."""
    metric_names = _select_metrics([evaluation.mean])
    titles = [*(METRICS[name].format_title(evaluation.units) for name in metric_names), "Failed"]

    def format_row(name: str, summary: Summary) -> list[str]:
        return [name, *_format_cells(summary, metric_names), f"{summary.failures}/{summary.scored}"]

    cases, heading = list(evaluation.by_case.items()), "Case"
    if len(cases) > max_case_count:
        heading = f"Worst {_WORST_CASE_COUNT} of {len(cases)} cases"
        cases = sorted(cases, key=lambda case: 1 if case[1].dice is None else case[1].dice)[
            :_WORST_CASE_COUNT
        ]
    case_table = TextTable([heading, *titles], [format_row(*case) for case in cases])
    class_table = TextTable(
        ["Class", *titles],
        [format_row(evaluation.class_name(value), summary) for value, summary in evaluation.by_class.items()],
        format_row("Mean", evaluation.mean),
    )
    volume_rows = [
        [evaluation.class_name(value), *_format_volume_bias(summary)]
        for value, summary in evaluation.by_class.items()
    ]
    volume_table = TextTable(["Class", "Volume bias", "Relative bias"], volume_rows)
    return [case_table] * (len(cases) > 1) + [class_table, volume_table]


def _format_volume_bias(summary: Summary) -> list[str]:
    bias, relative_bias = summary.volume_bias, summary.relative_volume_bias
    return [
        "n/a" if bias is None else f"{bias:+z,.{2 if abs(bias) >= 1 else 3}f} {summary.volume_unit}",
        "n/a" if relative_bias is None else f"{relative_bias:+z.1%}",
    ]


def format_caption(evaluation: Evaluation) -> str:
    caption = f"Cases: {len(evaluation.cases)}. Surface Dice at {evaluation.tolerance:g} {evaluation.units}."
    if count := evaluation.mean.not_applicable:
        caption += f" Not applicable (class in neither mask, or not labelled), and so in no mean: {count}."
    if evaluation.mean.slice_dice is not None:
        caption += " Slice Dice is the LRFS paper's: it skips slices where the reference lacks the class."
    return caption


def list_warnings(evaluation: Evaluation) -> list[str]:
    warnings = list(evaluation.notes)
    if not evaluation.mean.scored:
        warnings.append("None of the masks has a class to score.")
    if evaluation.mean.failures:
        warnings.append(
            "Failed: the class is in only one of the two masks. "
            "That stays in the means, as Dice 0 and the scan's diagonal for each distance."
        )
    if evaluation.skipped:
        warnings.append(f"References left out because they have no prediction: {len(evaluation.skipped)}.")
    return warnings


def render_evaluation(evaluation: Evaluation, max_case_count: int) -> str:
    tables = map(render_table, build_tables(evaluation, max_case_count))
    paragraphs = render_paragraphs([format_caption(evaluation), *list_warnings(evaluation)])
    return f"<div>{''.join(tables)}{paragraphs}</div>"


def render_paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def render_page(title: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width"><title>{title}</title><style>{_PAGE_STYLE}</style><h1>{title}</h1>{body}'
    )


def render_scores(scores: Mapping[int, ClassScores]) -> str:
    metric_names = _select_metrics(scores.values())
    header = [
        "Class",
        *(METRICS[name].title for name in metric_names),
        "Predicted voxels",
        "Reference voxels",
    ]
    rows = [
        [
            io.describe_value(value),
            *_format_cells(row, metric_names),
            f"{row.predicted_voxels:,}",
            f"{row.reference_voxels:,}",
        ]
        for value, row in scores.items()
    ]
    return render_table(TextTable(header, rows))


def _select_metrics(rows: Iterable[Metrics]) -> list[str]:
    has_slice_dice = any(row.slice_dice is not None for row in rows)
    return [name for name in METRICS if has_slice_dice or name != "slice_dice"]


def _format_cells(row: Metrics, metric_names: Iterable[str]) -> list[str]:
    return [METRICS[name].format_value(getattr(row, name)) for name in metric_names]


def render_table(table: TextTable) -> str:
    def render_row(cells: list[str], tag: str) -> str:
        data = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells[1:])
        return f"<tr><th>{escape(cells[0])}</th>{data}</tr>"

    body = "".join(render_row(row, "td") for row in table.rows)
    footer = f"<tfoot>{render_row(table.footer, 'th')}</tfoot>" if table.footer else ""
    return f"<table><thead>{render_row(table.header, 'th')}</thead><tbody>{body}</tbody>{footer}</table>"
