"""The sections of a run's page that need the model and its validation cases."""

from collections.abc import Iterator, Mapping
from math import prod, sqrt

import numpy as np

from freqseg.analysis.bands import DIVISORS
from freqseg.analysis.model_diagnostics import CUTOFFS, RADIAL_BIN_COUNT, ModelDiagnostics
from freqseg.analysis.stress import PERTURBATIONS, SEVERITIES
from freqseg.data.preprocess import Preprocessing
from freqseg.reports.charts import create_chart
from freqseg.reports.page import CaptionedFigure, Section, Table, format_count
from freqseg.reports.slice_figures import COMPARISON_LEGEND, draw_comparisons


def build_model_sections(
    diagnostics: ModelDiagnostics, dice: Mapping[str, float], preprocessing: Preprocessing, scale_free: bool
) -> Iterator[Section]:
    """`dice` is by case name, in ascending order of its values."""
    pixel_size, unit = sqrt(prod(preprocessing.spacing[-2:])), "mm" if preprocessing.has_spacing else "pixel"
    if diagnostics.views:
        yield _build_cases_section(diagnostics, dice)
    if diagnostics.stress_scores:
        yield _build_stress_section(diagnostics, f"{pixel_size:.3g} {unit}{'s' * (unit != 'mm')}")
    figures = [_plot_sensitivity(diagnostics, scale_free)] if diagnostics.kappas else []
    figures += [_plot_error_spectrum(diagnostics, pixel_size, unit)] if diagnostics.spectra else []
    if figures:
        yield Section(
            "Frequencies", "What the model responds to, and at which scales it goes wrong.", figures
        )


def _build_cases_section(diagnostics: ModelDiagnostics, dice: Mapping[str, float]) -> Section:
    names, figures = list(dice), []
    ranks = {names[0]: "Worst", names[-1]: "Best"} if len(names) > 1 else {names[0]: "Only"}
    for name in (name for name in names if name in diagnostics.views):
        largest, worst = diagnostics.views[name]
        titles = ["whole image", "most errors"]
        if largest.position:
            titles = [f"largest: {largest.position}", f"most errors: {worst.position}"]
        rank, figure = ranks.get(name, "Median"), draw_comparisons((largest, worst), titles)
        figures.append(
            CaptionedFigure(f"{rank} case", figure, f"{rank} case: {name}, Dice {dice[name]:.3f}.")
        )
    return Section("Cases", figures=figures, size="wide", legend=COMPARISON_LEGEND)


def _build_stress_section(diagnostics: ModelDiagnostics, pixel_size: str) -> Section:
    means = np.mean(diagnostics.stress_scores, 0)
    with create_chart("", "Dice") as (figure, axes):
        for name, scores, marker in zip(PERTURBATIONS, means, "osD^v", strict=True):
            axes.plot(["unchanged", *SEVERITIES], scores, marker=marker, label=name, clip_on=False)
        axes.set_ylim(0, 1)
    rows = [
        [name, *(f"{score:.3f}" for score in scores[1:]), f"{', '.join(f'{n:g}' for n in levels)} {unit}"]
        for (name, (_, levels, unit)), scores in zip(PERTURBATIONS.items(), means, strict=True)
    ]
    worst_name = list(PERTURBATIONS)[int(means[:, 1:].mean(1).argmin())]
    text = (
        "The validation scans, altered as another scanner might alter them. A line that falls early marks a "
        f"change to watch for at a new site. This model loses most to: {worst_name.lower()}."
    )
    case_count = format_count(len(diagnostics.stress_scores), "case")
    caption = f"The mean of {case_count}, at the model's pixel size of {pixel_size}."
    header = ["Change", *map(str.capitalize, SEVERITIES), "Levels"]
    table = Table(f"Dice, from {means[0, 0]:.3f} unchanged", header, rows)
    return Section("Stress test", text, [CaptionedFigure("stress test", figure, caption)], [table])


def _plot_sensitivity(diagnostics: ModelDiagnostics, scale_free: bool) -> CaptionedFigure:
    kappas = np.array(diagnostics.kappas)
    with create_chart("cutoff ν", "κ(ν), scale-free" if scale_free else "κ(ν)") as (figure, axes):
        axes.plot(CUTOFFS, kappas.mean(0), "o-")
        axes.fill_between(CUTOFFS, kappas.min(0), kappas.max(0), alpha=0.18, linewidth=0)
        axes.set(xlim=(0, 1), ylim=(0, None))
    caption = (
        "How much the encoder's features change when the frequencies above ν are removed, for each unit of "
        "change in the image. Low values at the right mean that it ignores fine detail. "
        f"Mean and range of {format_count(len(kappas), 'case')}."
    )
    return CaptionedFigure("sensitivity", figure, caption)


def _plot_error_spectrum(diagnostics: ModelDiagnostics, pixel_size: float, unit: str) -> CaptionedFigure:
    frequency = (np.arange(RADIAL_BIN_COUNT) + 0.5) * 0.5 / RADIAL_BIN_COUNT / pixel_size
    with create_chart(f"frequency, cycles per {unit}", "amplitude", log_axes="xy") as (figure, axes):
        for name, amplitude in zip(("reference", "error"), np.mean(diagnostics.spectra, 0), strict=True):
            axes.plot(frequency[amplitude > 0], amplitude[amplitude > 0], label=name)
    fractions = ", ".join(f"{fraction:.0%}" for fraction in np.mean(diagnostics.error_fractions, 0))
    caption = (
        "The spectrum of the model's mask minus the reference, within slices. Where the lines meet, the "
        "model no longer resolves the shape. The Fourier loss's low bands at "
        f"L = {', '.join(map(str, DIVISORS))} hold {fractions} of the error."
    )
    return CaptionedFigure("error spectrum", figure, caption)
