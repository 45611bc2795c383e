"""Statistics of each case of some data sets, grouped by site."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod, sqrt
from pathlib import Path

import numpy as np

from freqseg.analysis.views import SliceStack, select_even_indices
from freqseg.data.axes import Axes, find_acquisition_axis
from freqseg.data.case_statistics import compute_percentiles
from freqseg.data.cases import Case, Dataset, load_case, read_case_image
from freqseg.data.checks import check_dataset
from freqseg.data.labels import LabelSpec
from freqseg.data.layouts import find_dataset
from freqseg.data.mapping import parse_label_mapping
from freqseg.inference.image_features import compute_slice_spectrum, sample_slices
from freqseg.io import Image, find_label_values
from freqseg.io.names import IMAGE_DIRECTORIES, group_by, make_absolute


@dataclass(frozen=True)
class InspectedCase:
    """`shape` and `spacing` are ordered as slices, rows and columns.

    Attributes:
        percentiles: (channel, 3): the 1st, 50th and 99th.
        voxel_counts: By label value.
        frequency: In cycles per unit of `spacing`.
        amplitude: In-plane, for intensities of unit variance, averaged over the channels.
    """

    case: Case
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    has_spacing: bool
    percentiles: np.ndarray
    voxel_counts: dict[int, int]
    frequency: np.ndarray
    amplitude: np.ndarray

    @property
    def width(self) -> float:
        return sqrt(prod(self.shape[1:]) * prod(self.spacing[1:]))


@dataclass(frozen=True)
class Site:
    name: str
    cases: list[InspectedCase]
    labels: LabelSpec

    def list_classes(self, statistics: InspectedCase) -> list[int]:
        classes = self.labels.foreground_classes
        return [key for key in classes if not statistics.voxel_counts.keys().isdisjoint(classes[key].values)]

    def count_foreground_voxels(self, statistics: InspectedCase) -> int:
        return sum(statistics.voxel_counts.get(value, 0) for value in self.labels.values[1:])

    def select_examples(self, max_count: int) -> list[InspectedCase]:
        """Select cases evenly from the smallest foreground to the largest, preferring labelled ones."""
        cases = [statistics for statistics in self.cases if statistics.case.label] or self.cases
        ranked = sorted(cases, key=self.count_foreground_voxels)
        return [ranked[index] for index in select_even_indices(len(ranked), max_count)]

    def load_stack(self, case: Case) -> SliceStack:
        if case.label is None:
            return SliceStack(read_case_image(case))
        image, label = load_case(case)
        return SliceStack(image, self.labels.encode_classes(label))


@dataclass(frozen=True)
class Inspection:
    datasets: list[Dataset] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def inspect_data(paths: Sequence[Path], label_mapping: Sequence[str] | Mapping = ()) -> Inspection:
    """Check and measure each data set. Each path is one site, unless its cases name their sites."""
    paths = list(dict.fromkeys(paths))
    names = [_get_site_name(path) for path in paths]
    inspection = Inspection()
    for index, (name, path) in enumerate(zip(names, paths, strict=True), 1):
        name = f"{name} ({index})" if names.count(name) > 1 else name
        dataset = replace(
            find_dataset(path, labelled=False), label_mapping=parse_label_mapping(label_mapping)
        )
        result = check_dataset(dataset, _measure_case)
        inspection.datasets.append(dataset)
        inspection.problems.extend(result.problems)
        inspection.notes.extend(result.notes)
        unlabelled = [case.name for case in dataset.cases if case.label is None]
        if 0 < len(unlabelled) < len(dataset.cases):
            inspection.problems.extend(
                f"{name}: {case} has no label. Add one, or remove it." for case in unlabelled
            )
        for site, cases in group_by(result.measurements, lambda statistics: statistics.case.site).items():
            title = name if site is None else site if len(paths) == 1 else f"{name}: {site}"
            inspection.sites.append(Site(title, cases, result.label_spec))
    return inspection


def _get_site_name(path: Path) -> str:
    path = make_absolute(path)
    return path.parent.name if path.name.lower() in (*IMAGE_DIRECTORIES, "dataset.json") else path.name


def _measure_case(case: Case, image: Image, label: np.ndarray | None) -> InspectedCase:
    axes = Axes.from_image(image, find_acquisition_axis(image))
    channels = axes.to_working_order(image.array)
    max_frequency, bin_count = 0.5 / max(axes.spacing[1:]), int(np.clip(min(axes.shape[1:]) // 2, 1, 256))
    amplitude = compute_slice_spectrum(sample_slices(channels), axes.spacing[1:], max_frequency, bin_count)
    values = () if label is None else find_label_values(label)
    return InspectedCase(
        case,
        axes.shape,
        axes.spacing,
        image.has_spacing,
        compute_percentiles(channels),
        {value: int(np.count_nonzero(label == value)) for value in values},
        (np.arange(bin_count) + 0.5) * max_frequency / bin_count,
        amplitude.mean(0).numpy(),
    )
