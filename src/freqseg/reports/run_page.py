"""`freqseg report RUN`: the scores and training curves of a run, and where its model fails."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from freqseg import io
from freqseg.analysis.model_diagnostics import (
    DISPLAYED_CASE_COUNT,
    ModelDiagnostics,
    SensitivityOptions,
    diagnose_model,
)
from freqseg.analysis.views import select_even_indices
from freqseg.data.cases import Case
from freqseg.errors import FreqsegError
from freqseg.inference.card import ModelCard, compute_mean_degraded_dice, read_metadata
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.folds import find_model_directories
from freqseg.inference.model import Model, load_model
from freqseg.io.names import group_by, make_absolute
from freqseg.metrics import METRICS
from freqseg.reports.charts import create_chart
from freqseg.reports.model_sections import build_model_sections
from freqseg.reports.page import CaptionedFigure, Report, Section, Table, format_count
from freqseg.runs.directory import RunDirectory
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.record import HeldOutCase, RunRecord
from freqseg.runs.request import DataSources
from freqseg.runs.settings import flatten_keys
from freqseg.training.objective import LRFS_METRIC_NAMES

FULL_CASE_COUNT, FULL_VOXEL_COUNT = 8, 4_000_000
SHORT_VOXEL_COUNT = 450_000
RENDERING_SECONDS = 1.0
OMISSION_NOTE = "Left out: the figures of cases, the stress test, κ(ν) and the error's spectrum."

type Scores = Mapping[str, Any]  # The content of validation.json, or one of its cases or classes.
type Log = Sequence[Mapping[str, float]]

_METRIC_NAMES = ("dice", "surface_dice", "assd", "hd95")
_KAPPA_TITLES = {"kappa_mid": "middle frequencies", "kappa_high": "high frequencies"}
_NON_LOSS_COLUMNS = ("step", "seconds", "validation_dice", *LRFS_METRIC_NAMES)


def build_run_report(
    path: Path, data: DataSources | None, device: str | None, network: NetworkSource | None
) -> Report:
    directory = RunDirectory(path)
    if not (scores := _read_scores(directory)):
        return _build_page(directory, None, None, [])
    try:
        cases = _select_cases(scores, find_held_out_cases(path, data), FULL_CASE_COUNT)
        model = load_model(path, device=device, network=network)
        options = _get_sensitivity_options(directory.read_record(), model)
        return _build_page(directory, scores, diagnose_model(model, cases, options, FULL_VOXEL_COUNT), [])
    except FreqsegError as error:
        if data:
            raise
        return _build_page(
            directory, scores, None, [f"{OMISSION_NOTE} {error}".replace(str(path), path.name)]
        )


def build_closing_report(
    directory: RunDirectory, model: Model, deadline: float | None, cases: Sequence[Case]
) -> Report:
    """Build as much of the run's page as fits before `deadline`, from the held-out `cases`."""
    if not (scores := _read_scores(directory)):
        return _build_page(directory, None, None, [])
    # The first case is always drawn, even after the deadline.
    deadline = max(deadline - RENDERING_SECONDS, time.monotonic() + 0.01) if deadline else math.inf
    cases = _select_cases(scores, cases, DISPLAYED_CASE_COUNT)
    options = _get_sensitivity_options(directory.read_record(), model)
    diagnostics = diagnose_model(model, cases, options, SHORT_VOXEL_COUNT, deadline)
    addition = (
        "runs the stress test on more cases, and larger crops"
        if diagnostics.stress_scores
        else "adds the rest"
    )
    note = f"This is the short report that fits into the end of training. “freqseg report” {addition}."
    return _build_page(directory, scores, diagnostics, [note])


def build_folds_report(path: Path) -> Report:
    """Build the page of a cross-validation, on which each case is scored by the fold that held it out."""
    if not (scores := _read_scores(RunDirectory(path))):
        raise FreqsegError(f"The cross-validation in {path} is not finished. Continue it with --resume.")
    folds = find_model_directories(path)
    held_out = [case for fold in folds for case in RunDirectory(fold).read_record().held_out]
    facts = _format_score_facts(scores, list(map(read_metadata, folds))) | {"Folds": str(len(folds))}
    note = "Each fold's directory has a page of its own, with its cases, stress test and training curves."
    sections = [*_build_change_sections(RunDirectory(path), scores), _build_scores_section(scores, held_out)]
    return Report("cross-validation", make_absolute(path).name, facts, sections, notes=[note])


def _read_scores(directory: RunDirectory) -> Scores | None:
    return io.read_json(directory.scores_file) if directory.scores_file.exists() else None


def _rank_cases(scores: Scores) -> dict[str, float]:
    """Return the Dice by case name, in ascending order. A case with two empty masks has none."""
    dice = {case["case"]: case["dice"] for case in scores["cases"] if case["dice"] is not None}
    return dict(sorted(dice.items(), key=lambda item: item[1]))


def _select_cases(scores: Scores, cases: Sequence[Case], max_count: int) -> list[Case]:
    """Return the worst, the best and the median case, followed by evenly spaced others."""
    names, cases_by_name = list(_rank_cases(scores)), {case.name: case for case in cases}
    counts = (2, DISPLAYED_CASE_COUNT, max_count)
    indices = dict.fromkeys(index for count in counts for index in select_even_indices(len(names), count))
    return [cases_by_name[names[index]] for index in indices][:max_count]


def _get_sensitivity_options(record: RunRecord, model: Model) -> SensitivityOptions | None:
    recipe = record.recipe
    layer = recipe.lrfs.layer or getattr(model.network, "tap", None)
    return SensitivityOptions(layer, tuple(recipe.data.patch), recipe.lrfs.scale_free) if layer else None


def _build_page(
    directory: RunDirectory, scores: Scores | None, diagnostics: ModelDiagnostics | None, notes: list[str]
) -> Report:
    record, metadata, log = directory.read_record(), read_metadata(directory.path), directory.read_log()
    facts, sections = dict[str, str](), []
    if not record.finished:
        notes.append(f"Training has not finished, so there are no final scores. {OMISSION_NOTE}")
    elif not scores:
        notes.append(f"No case was held out for validation, so there are no scores. {OMISSION_NOTE}")
    if scores:
        facts |= _format_score_facts(scores, [metadata])
        sections += [
            *_build_change_sections(directory, scores),
            _build_scores_section(scores, record.held_out),
        ]
        if diagnostics:
            scale_free = record.recipe.lrfs.scale_free
            sections += build_model_sections(
                diagnostics, _rank_cases(scores), metadata.preprocessing, scale_free
            )
    if record.parent:
        facts["Base model"] = record.parent
    validation_count = len(record.validation)
    facts["Training cases"] = f"{len(record.cases) - validation_count:,}"
    facts["Validation cases"] = f"{validation_count:,}"
    if log:
        facts |= {"Steps": f"{log[-1]['step']:,.0f}", "Minutes": f"{log[-1]['seconds'] / 60:.1f}"}
        sections.append(Section("Training", figures=list(_plot_curves(log, scores))))
    settings = [*flatten_keys(record.recipe.model_dump(exclude_none=True)), *record.custom_parts.items()]
    table = Table("Every setting", ["Key", "Value"], [[k, str(v)] for k, v in settings], 2, is_collapsed=True)
    sections.append(Section("Recipe", tables=[table]))
    title = make_absolute(directory.path).name
    return Report("training run", title, facts, sections, notes=[*notes, *record.warnings])


def _format_score_facts(scores: Scores, models: Sequence[ModelCard]) -> dict[str, str]:
    dice, hd95, degraded_dice = METRICS["dice"], METRICS["hd95"], compute_mean_degraded_dice(models)
    return {
        "Validation Dice": dice.format_value(scores["mean"]["dice"]),
        **({} if degraded_dice is None else {"Dice with artefacts": dice.format_value(degraded_dice)}),
        hd95.format_title(scores["units"]): hd95.format_value(scores["mean"]["hd95"]),
    }


def _build_change_sections(directory: RunDirectory, scores: Scores) -> list[Section]:
    """Return the comparison with the base model, if the run has one."""
    if not directory.base_scores_file.exists():
        return []
    base_scores, tables = io.read_json(directory.base_scores_file), []
    for group, key, title in (("classes", "class_name", "Class"), ("cases", "case", "Case")):
        base_dice = {record[key]: record["dice"] for record in base_scores[group]}
        rows = [
            [record[key], *map(METRICS["dice"].format_value, (base_dice.get(record[key]), record["dice"]))]
            for record in scores[group]
        ]
        header = [title, "Dice before", "Dice after"]
        tables.append(Table(f"By {title.lower()}", header, rows, is_collapsed=len(rows) > 8))
    text = "The base model and the fine-tuned model, on the same held-out cases."
    return [Section("Before and after", text, tables=tables)]


def _build_scores_section(scores: Scores, held_out: Sequence[HeldOutCase]) -> Section:
    header = [*(METRICS[name].format_title(scores["units"]) for name in _METRIC_NAMES), "Missed or spurious"]

    def format_cells(records: Sequence[Scores]) -> list[str]:
        samples = {name: [r[name] for r in records if r[name] is not None] for name in _METRIC_NAMES}
        means = [
            METRICS[name].format_value(fmean(values) if values else None) for name, values in samples.items()
        ]
        return [*means, f"{sum(r['failures'] for r in records)} of {sum(r['scored'] for r in records)}"]

    rows = [[record["class_name"], *format_cells([record])] for record in scores["classes"]]
    tables = [Table("By class", ["Class", *header], rows)]
    sites = {case.name: case.site for case in held_out}
    if any(sites.values()):
        groups = group_by(scores["cases"], lambda case: sites.get(case["case"]) or "not given")
        rows = [[site, str(len(cases)), *format_cells(cases)] for site, cases in groups.items()]
        tables.append(Table("By site", ["Site", "Cases", *header], rows))
    cases = sorted(scores["cases"], key=lambda case: math.inf if case["dice"] is None else case["dice"])
    rows = [[case["case"], *format_cells([case])] for case in cases]
    tables.append(Table("By case, worst first", ["Case", *header], rows, is_collapsed=len(rows) > 8))
    text = (
        f"On {format_count(len(cases), 'case')} held out of the training data; other hospitals may score "
        "lower. Dice is the overlap with the reference, from 0 to 1. Dice with artefacts scores these cases "
        "with ghosting, mottle and other changes that training never showed the model. "
        "Surface Dice is the fraction of the "
        f"outline within {scores['tolerance']:g} {scores['units'].rstrip('s')} of it. "
        "ASSD is the mean distance between the outlines, and HD95 the 95th percentile. "
        "The last column counts classes in only one of the two masks."
    )
    return Section("Scores", text, tables=tables)


def _plot_curves(log: Log, scores: Scores | None) -> Iterator[CaptionedFigure]:
    def get_curve(column: str) -> tuple[list[float], list[float]]:
        rows = [row for row in log if column in row]
        return [row["step"] for row in rows], [row[column] for row in rows]

    columns = dict.fromkeys(column for row in log for column in row)
    curves = {column: get_curve(column) for column in columns if column not in _NON_LOSS_COLUMNS}
    losses = [value for _, values in curves.values() for value in values]
    with create_chart("step", "loss", log_axes="y" * (min(losses) >= 0 < max(losses))) as (figure, axes):
        for column, curve in curves.items():
            axes.plot(*curve, label="total" if column == "loss" else column.replace("_", " "))
    yield CaptionedFigure(
        "losses", figure, "Each term of the loss, with its weight, on the training batches."
    )

    final_dice = scores["mean"]["dice"] if scores else None
    if "validation_dice" in columns or final_dice is not None:
        with create_chart("step", "validation Dice") as (figure, axes):
            axes.plot(*get_curve("validation_dice"), "o-", label="while training", clip_on=False)
            if final_dice is not None:
                axes.plot(log[-1]["step"], final_dice, "D", markersize=6, label="final", clip_on=False)
            axes.set(xlim=(0, None), ylim=(0, 1))
        caption = "Approximate scores at the model's resolution, then the final one on the scans' own grid."
        yield CaptionedFigure("validation dice", figure, caption)

    if _KAPPA_TITLES.keys() <= columns.keys():
        with create_chart("step", "κ") as (figure, axes):
            for column, title in _KAPPA_TITLES.items():
                axes.plot(*get_curve(column), label=title)
            axes.set_ylim(bottom=0)
        caption = "LRFS raises the encoder's response to middle frequencies, and lowers it for high ones."
        yield CaptionedFigure("kappa", figure, caption)
