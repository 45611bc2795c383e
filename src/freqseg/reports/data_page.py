"""`freqseg inspect`: the content of data sets, and the differences between sites."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from os import PathLike
from pathlib import Path

import numpy as np

from freqseg.analysis.sites import InspectedCase, Site, inspect_data
from freqseg.analysis.views import SliceView, compute_foreground_mask
from freqseg.errors import FreqsegError, emit_warning
from freqseg.io.image import format_shape
from freqseg.parallel import map_in_threads
from freqseg.reports.page import CaptionedFigure, Report, Section, Table, format_count
from freqseg.reports.slice_figures import draw_labelled_slice, get_class_colour
from freqseg.reports.spectral_sections import (
    build_label_bands_section,
    build_low_pass_section,
    build_spectra_section,
)

MAX_EXAMPLE_COUNT, MAX_EXAMPLES_PER_SITE = 32, 4


def inspect(
    data: str | PathLike[str], *others: str | PathLike[str], label_mapping: Sequence[str] | Mapping = ()
) -> Report:
    """Check and measure data sets, with or without labels. The other sites are compared with the first.

    Args:
        label_mapping: Classes to read as others, as `--map FROM=TO` gives them.
    """
    inspection = inspect_data([Path(path) for path in (data, *others)], label_mapping)
    sites = inspection.sites
    if not sites:
        raise FreqsegError("\n- ".join([f"No case in {data} can be read:", *inspection.problems]))
    for message in (*inspection.problems, *inspection.notes):
        emit_warning(message)
    cases = [statistics.case for site in sites for statistics in site.cases]
    count_per_site = int(np.clip(MAX_EXAMPLE_COUNT // len(sites), 1, MAX_EXAMPLES_PER_SITE))
    selected = [
        (site, e.case) for site in sites[:MAX_EXAMPLE_COUNT] for e in site.select_examples(count_per_site)
    ]
    views = map_in_threads(lambda pair: pair[0].load_stack(pair[1]).select_largest_slice(), selected)
    examples = [(site, case.name, view) for (site, case), view in zip(selected, views, strict=True)]
    sections = [
        Section("Sites", "Medians, with the range where cases differ.", tables=list(_build_tables(sites))),
        _build_scans_section(examples),
        build_spectra_section(sites),
        build_low_pass_section(*examples[0][1:]),
    ]
    if labelled_sites := [site for site in sites if any(map(site.list_classes, site.cases))]:
        sections.append(build_label_bands_section(labelled_sites[0]))
    facts = {
        "Cases": f"{len(cases):,}",
        "Labelled": f"{sum(case.label is not None for case in cases):,}",
        "Sites": str(len(sites)),
        "Problems": str(len(inspection.problems)),
    }
    title = ", ".join(site.name for site in sites[:4]) + f" and {len(sites) - 4} more" * (len(sites) > 4)
    return Report(
        "data inspection", title, facts, sections, inspection.problems, inspection.notes, inspection.datasets
    )


def _build_tables(sites: Sequence[Site]) -> Iterator[Table]:
    has_volumes = any(statistics.shape[0] > 1 for site in sites for statistics in site.cases)
    header = ["Site", "Cases", "Rows", "Columns", "Pixel, mm", *["Slices", "Slice spacing, mm"] * has_volumes]
    yield Table("Grids", header, [_format_grid_row(site)[: len(header)] for site in sites])
    header = ["Site", "Channel", "1st percentile", "Median", "99th percentile"]
    yield Table("Intensities", header, [row for site in sites for row in _format_intensity_rows(site)])
    if rows := [row for site in sites for row in _format_class_rows(site)]:
        header = ["Site", "Class", "In cases", "Size", "Fraction of the scan, %"]
        yield Table("Classes", header, rows, 2, is_collapsed=len(rows) > 16)
    rows = [_format_case_row(site, statistics) for site in sites for statistics in site.cases]
    header = ["Case", "Site", "Voxels", "Spacing, mm", "Median intensity", "Classes", "Labelled size"]
    yield Table(f"All {format_count(len(rows), 'case')}", header, rows, 2, is_collapsed=True)


def _format_grid_row(site: Site) -> list[str]:
    slices, rows, columns = zip(*(case.shape for case in site.cases), strict=True)
    spacings = [case.spacing for case in site.cases if case.has_spacing]
    samples = rows, columns, [s[2] for s in spacings], slices, [s[0] for s in spacings]
    return [site.name, str(len(site.cases)), *map(_format_median, samples)]


def _format_intensity_rows(site: Site) -> Iterator[list[str]]:
    for channel in range(max(len(case.percentiles) for case in site.cases)):
        percentiles = [case.percentiles[channel] for case in site.cases if channel < len(case.percentiles)]
        yield [site.name, str(channel + 1), *map(_format_median, np.transpose(percentiles))]


def _format_class_rows(site: Site) -> Iterator[list[str]]:
    labelled_count = sum(statistics.case.label is not None for statistics in site.cases)
    voxel_sizes, unit = _get_voxel_sizes(site.cases)
    for region in site.labels.foreground_classes.values():
        counts = (sum(case.voxel_counts.get(value, 0) for value in region.values) for case in site.cases)
        if cases := [row for row in zip(counts, site.cases, voxel_sizes, strict=True) if row[0]]:
            sizes = _format_median(count * size for count, _, size in cases)
            percentages = _format_median(100 * count / prod(case.shape) for count, case, _ in cases)
            yield [
                site.name,
                region.name,
                f"{len(cases)} of {labelled_count}",
                f"{sizes} {unit}",
                percentages,
            ]


def _format_case_row(site: Site, statistics: InspectedCase) -> list[str]:
    first_axis = int(statistics.shape[0] == 1)
    (voxel_size,), unit = _get_voxel_sizes([statistics])
    size = f"{_format_number(voxel_size * site.count_foreground_voxels(statistics))} {unit}"
    return [
        statistics.case.name,
        site.name,
        format_shape(statistics.shape[first_axis:]),
        format_shape(statistics.spacing[first_axis:]) if statistics.has_spacing else "not given",
        _format_number(statistics.percentiles[0, 1]),
        *([str(len(site.list_classes(statistics))), size] if statistics.case.label else ["no label", ""]),
    ]


def _get_voxel_sizes(cases: Sequence[InspectedCase]) -> tuple[list[float], str]:
    """Return each case's voxel area or volume, and their common unit."""
    is_2d = all(case.shape[0] == 1 for case in cases)
    if not all(case.has_spacing for case in cases):
        return [1] * len(cases), "pixels" if is_2d else "voxels"
    if is_2d:
        return [prod(case.spacing[1:]) for case in cases], "mm²"
    return [prod(case.spacing) / 1000 for case in cases], "ml"


def _format_median(values: Iterable[float]) -> str:
    """Append the range if the values differ. A line may break before it, but not inside it."""
    if not (sample := list(values)):
        return "not given"
    minimum, median, maximum = map(_format_number, np.percentile(sample, [0, 50, 100]))
    return (
        median
        if minimum == maximum
        else f"{median} ({minimum}\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}{maximum})"
    )


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _build_scans_section(examples: Sequence[tuple[Site, str, SliceView]]) -> Section:
    figures, colours = [], {}
    for site, case_name, view in examples:
        name = case_name if examples[0][0] is examples[-1][0] else f"{site.name}: {case_name}"
        figures.append(CaptionedFigure(f"scan {name}", draw_labelled_slice(view), name))
        for index in {index for mask in view.masks for index in mask[compute_foreground_mask(mask)].tolist()}:
            colours[index, site.labels.class_names[index]] = get_class_colour(index)
    text = (
        "From each site's smallest label to its largest, on the slice with most of it. "
        "Check that the outlines follow the anatomy."
        if colours
        else "The central slice of a few scans from each site."
    )
    legend = [
        (colour, f"class {name}" if name.isdigit() else name) for (_, name), colour in sorted(colours.items())
    ]
    return Section("Scans", text, figures, legend=legend, size="small")
