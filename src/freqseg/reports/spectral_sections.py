"""The two papers' figures, drawn for the user's data."""

from collections.abc import Sequence
from math import prod, sqrt
from statistics import median

import numpy as np

from freqseg.analysis.bands import DIVISORS, compute_class_energy_fractions
from freqseg.analysis.site_spectra import MIN_AMPLITUDE_RATIO, SiteSpectra, compare_spectra
from freqseg.analysis.sites import Site
from freqseg.analysis.views import SliceView, compute_foreground_mask
from freqseg.parallel import map_in_threads
from freqseg.reports.charts import GREY, assign_colours, create_chart
from freqseg.reports.page import CaptionedFigure, Section, Table, format_count
from freqseg.reports.slice_figures import draw_label_band, draw_low_pass

MAX_CURVE_COUNT = 8
ENERGY_CASE_COUNT = 4


def build_spectra_section(sites: Sequence[Site]) -> Section:
    spectra = compare_spectra(sites)
    unit = "cycles per mm" if spectra.is_per_mm else "cycles per image width"
    plotted_sites = spectra.sites[:MAX_CURVE_COUNT]
    colours = assign_colours([site.name for site in plotted_sites])
    if not any(np.isfinite(site.quartiles).any() for site in plotted_sites):
        return Section("Spectra", "The scans are too small or too uniform to have a spectrum.")
    with create_chart(f"frequency, {unit}", "amplitude", log_axes="xy") as (figure, axes):
        for site in plotted_sites:
            lower, centre, upper = site.quartiles
            axes.plot(spectra.frequency, centre, color=colours[site.name], label=site.name)
            axes.fill_between(
                spectra.frequency, lower, upper, color=colours[site.name], alpha=0.18, linewidth=0
            )
    caption = "The median over patients, with the interquartile range shaded."
    caption += f" The first {MAX_CURVE_COUNT} sites." * (len(sites) > MAX_CURVE_COUNT)
    figures = [CaptionedFigure("spectra", figure, caption)]
    text = (
        "Scanners differ in their spectra: shading is at the left, anatomy in the middle, and sharpness and "
        "noise at the right. Measured within slices, with each scan scaled to unit variance."
    )
    if len(sites) == 1:
        return Section("Spectra", f"{text} Give a second site to see where the two differ.", figures)

    reference_name = sites[0].name
    with create_chart(f"frequency, {unit}", "amplitude ratio", log_axes="x") as (figure, axes):
        axes.axhline(1, color=GREY, linewidth=1)
        for site in plotted_sites[1:]:
            axes.plot(spectra.frequency, site.ratio, color=colours[site.name], linewidth=1, label=site.name)
            for band in site.find_bands():
                points = spectra.frequency[band], site.ratio[band]
                axes.plot(*points, "o-", color=colours[site.name], linewidth=3.5, markersize=2.5)
    caption = (
        f"Each site against {reference_name}. Thick where it differs by over {MIN_AMPLITUDE_RATIO - 1:.0%} "
        "and a rank test over patients agrees, at a false discovery rate of 5%. That takes about five "
        "patients at each site."
    )
    figures.append(CaptionedFigure("spectra ratio", figure, caption))
    header = [
        "Site",
        unit.capitalize(),
        *["Wavelength, mm"] * spectra.is_per_mm,
        f"Amplitude against {reference_name}",
    ]
    return Section("Spectra", text, figures, [Table("Bands that differ", header, _format_band_rows(spectra))])


def _format_band_rows(spectra: SiteSpectra) -> list[list[str]]:
    rows = []
    for site in spectra.sites[1:]:
        for band in (bands := site.find_bands()):
            bounds = spectra.frequency[band][[0, -1]]
            ranges = [bounds, 1 / bounds[::-1]] if spectra.is_per_mm else [bounds]
            texts = [" to ".join(dict.fromkeys(f"{bound:.3g}" for bound in pair)) for pair in ranges]
            rows.append([site.name, *texts, f"{np.median(site.ratio[band]) - 1:+.0%}"])
        if not bands:
            rows.append([site.name, "none found", *[""] * (1 + spectra.is_per_mm)])
    return rows


def build_low_pass_section(case_name: str, view: SliceView) -> Section:
    objectives = {0.7: "ignore", 0.3: "respond to"}
    figures = [
        CaptionedFigure(
            f"removed above {cutoff}",
            draw_low_pass(view, cutoff),
            f"Above ν = {cutoff}. LRFS trains the encoder to {objective} this.",
        )
        for cutoff, objective in objectives.items()
    ]
    text = (
        f"The centre of {case_name} without its frequencies above ν, where 1 is the finest pattern that the "
        "pixels can hold. The difference shows what was removed."
    )
    return Section("High frequencies", text, figures, size="wide")


def build_label_bands_section(site: Site) -> Section:
    """At least one label of `site` must have foreground."""
    examples, labels = site.select_examples(ENERGY_CASE_COUNT), []
    for stack in map_in_threads(site.load_stack, [example.case for example in examples]):
        labels.append(stack.masks[0][compute_foreground_mask(stack.masks[0]).any((1, 2))])
    view = stack.select_largest_slice()
    if not (foreground_indices := view.masks[0][compute_foreground_mask(view.masks[0])]).size:
        return Section("Label bands", "The labels are too fine to draw.")
    class_index = int(np.bincount(foreground_indices).argmax())

    has_spacing = all(example.has_spacing for example in examples)
    pixel_size = median(sqrt(prod(example.spacing[1:])) for example in examples) if has_spacing else 1
    wavelengths = {d: f"{2 * d * pixel_size:.3g} {'mm' if has_spacing else 'pixels'}" for d in DIVISORS}
    figures = [
        CaptionedFigure(
            f"label band {d}", draw_label_band(view, class_index, d), f"Wavelengths above {text}."
        )
        for d, text in wavelengths.items()
    ]
    rows = [
        [site.labels.class_names[index], *(f"{fraction:.1%}" for fraction in fractions)]
        for index, fractions in compute_class_energy_fractions(labels).items()
    ]
    table = Table(
        f"Retained energy of each class, in {format_count(len(examples), 'case')} of {site.name}",
        ["Class", *(f"L = {divisor} ({text})" for divisor, text in wavelengths.items())],
        rows,
        is_collapsed=len(rows) > 16,
    )
    text = (
        f"The Fourier loss with a low band sees only what is inside the square. This is class "
        f"{site.labels.class_names[class_index]} of {examples[-1].case.name}, on the scan's own pixels. "
        "Choose a band that keeps the shapes you need."
    )
    text += " Give its wavelength as fourier.cutoff_mm, which holds at any resolution." * has_spacing
    return Section("Label bands", text, figures, [table])
