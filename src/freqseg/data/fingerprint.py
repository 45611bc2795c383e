"""The summary of the training cases that the planner works from."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from freqseg.data.axes import get_working_order, is_aligned_with_axis
from freqseg.data.case_statistics import CaseStatistics, IntensitySample
from freqseg.data.labels import LabelSpec

MIN_CASE_COUNT = 8  # before a class is assumed to always be one connected component
MIN_LOG_LIKELIHOOD_RATIO = 3
_WORD = re.compile(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)(?:(?<![a-zA-Z]{2})\d+)?")  # "L1" is one word
_LATERALITY = re.compile(r"[lr]t?|(left|right).*|.{3,}(left|(?<!b)right)")


@dataclass(frozen=True)
class Fingerprint:
    """The training cases in summary. Arrays run along slices, rows and columns.

    Attributes:
        spacing: The median, in mm; or in pixels if `has_spacing` is false.
        size: The median field of view, in the same unit.
        keeps_pixel_size: Whether images share a magnification, rather than a field of view.
        chords: By class index, the median length of a straight run through the class along each axis.
        thinnest_cases: By class index, the index of the case with its shortest chord.
        percentiles: (cases, channels, 3): the 1st, 50th and 99th of the intensities.
        intensities: For each case, samples by class index. Ignored voxels are left out.
        class_validity: (cases, classes): whether a case annotates a class.
        background_fractions: For each channel, the median fraction of voxels at one constant value.
        single_component_classes: The compact classes that are one connected component in every case.
        has_lateral_classes: Whether mirroring the columns could change a class into another, or remove it.
        has_free_orientation: Whether the scans are colour images whose classes have no preferred direction.
    """

    case_count: int
    slice_axis: int
    has_spacing: bool
    spacing: np.ndarray
    size: np.ndarray
    keeps_pixel_size: bool
    chords: dict[int, np.ndarray]
    thinnest_cases: dict[int, int]
    modality: str | None
    is_integer: bool
    percentiles: np.ndarray
    intensities: list[dict[int, IntensitySample]]
    class_validity: np.ndarray
    background_fractions: np.ndarray
    single_component_classes: tuple[int, ...]
    has_lateral_classes: bool
    has_free_orientation: bool

    @property
    def channel_count(self) -> int:
        return self.percentiles.shape[1]

    @property
    def slice_count(self) -> int:
        return round(self.size[0] / self.spacing[0])

    @property
    def thickness(self) -> np.ndarray:
        """(classes, 3): the chords, or the field of view if no training case has a class."""
        return np.array(list(self.chords.values()) or [self.size])


@dataclass(frozen=True)
class _ClassShapes:
    """One class over the cases that have it. Rows are cases; columns are slices, rows and columns, in mm."""

    case_indices: np.ndarray
    chords: np.ndarray
    offsets: np.ndarray
    stds: np.ndarray
    largest_component_fractions: np.ndarray
    border_counts: np.ndarray

    @property
    def is_lateral(self) -> bool:
        return bool(abs(self.offsets[:, 2].mean()) > 0.5 * self.stds[:, 2].mean())

    @property
    def is_isotropic(self) -> bool:
        """Whether neither its position nor its elongation in the plane has a consistent direction."""
        offsets, stds = self.offsets[:, 1:], self.stds[:, 1:]
        total_std = np.sqrt(np.square(stds).mean(0) + offsets.var(0))
        elongation = np.diff(np.log(stds + 1e-6), axis=1)
        is_centred = (abs(offsets.mean(0)) < 0.5 * total_std).all()
        return bool(is_centred and abs(elongation.mean()) < max(0.15, elongation.std()))

    @property
    def is_single_component(self) -> bool:
        """Compact classes only: a gap in the prediction of a thin one would cut off all that lies beyond."""
        min_chords = np.where(self.stds > 0, self.chords, np.inf).min(1)
        is_compact = np.median(min_chords > self.stds.max(1) / 2) > 0
        has_enough_cases = len(self.case_indices) >= MIN_CASE_COUNT
        return bool(is_compact and has_enough_cases and self.largest_component_fractions.min() > 0.99)

    @property
    def is_texture(self) -> bool:
        """Whether it consists of many components, or continues beyond the image, as in a tile of a slide."""
        return bool(
            np.median(self.largest_component_fractions) < 0.25 or np.median(self.border_counts) >= 3.5
        )


def compute_fingerprint(
    statistics: Sequence[CaseStatistics], labels: LabelSpec, unlabelled_values: Sequence[Collection[int]] = ()
) -> Fingerprint:
    """With regions, `statistics` come from `measure_region_case`. `unlabelled_values` is by case."""
    class_keys = [0 if labels.regions else labels.values[0], *labels.foreground_classes]
    class_validity = np.array(
        [labels.compute_class_validity(values) for values in unlabelled_values or [()] * len(statistics)]
    )
    slice_axis = Counter(case.order[0] for case in statistics).most_common(1)[0][0]
    orders = [
        list(
            case.order
            if 1 in case.shape or is_aligned_with_axis(case.normal, slice_axis)
            else get_working_order(slice_axis)
        )
        for case in statistics
    ]
    spacings = np.array([case.spacing[order] for case, order in zip(statistics, orders, strict=True)])
    grid_shapes = np.array([case.shape[order] for case, order in zip(statistics, orders, strict=True)])
    has_spacing = all(case.has_spacing for case in statistics)
    if not has_spacing:
        spacings /= np.sqrt(spacings[:, 1:].prod(1, keepdims=True))
    widths = np.sqrt((spacings * grid_shapes)[:, 1:].prod(1))

    class_shapes = {
        index: _collect_class_shapes(statistics, orders, spacings, value)
        for index, value in enumerate(class_keys[1:], 1)
        if any(value in case.structures for case in statistics)
    }
    classes = list(class_shapes.values())
    keeps_pixel_size = _has_constant_magnification(classes, widths)
    zooms = (
        np.ones((len(widths), 1)) if has_spacing or keeps_pixel_size else np.median(widths) / widths[:, None]
    )
    chords = {index: shapes.chords * zooms[shapes.case_indices] for index, shapes in class_shapes.items()}
    modalities = {case.modality for case in statistics} - {None}
    has_lateral_names = any(map(has_laterality, labels.class_names))
    # Cameras and microscopes have no fixed orientation, unlike the scanners that produce grey images.
    is_colour_image = grid_shapes[:, 0].max() == 1 and len(statistics[0].percentiles) == 3
    return Fingerprint(
        case_count=len(statistics),
        slice_axis=slice_axis,
        has_spacing=has_spacing,
        spacing=np.median(spacings * zooms, 0),
        size=np.median(spacings * grid_shapes * zooms, 0),
        keeps_pixel_size=keeps_pixel_size,
        chords={index: np.median(by_case, 0) for index, by_case in chords.items()},
        thinnest_cases={
            index: int(class_shapes[index].case_indices[(by_case / np.median(by_case, 0)).min(1).argmin()])
            for index, by_case in chords.items()
        },
        modality=modalities.pop() if len(modalities) == 1 else None,
        is_integer=all(case.is_integer for case in statistics),
        percentiles=np.array([case.percentiles for case in statistics]),
        intensities=[
            {index: case.intensities[v] for index, v in enumerate(class_keys) if v in case.intensities}
            for case in statistics
        ],
        class_validity=class_validity,
        background_fractions=np.median([case.background_fractions for case in statistics], 0),
        single_component_classes=tuple(
            index for index, shapes in class_shapes.items() if shapes.is_single_component
        ),
        has_lateral_classes=_has_disjoint_classes(class_shapes, class_validity)
        or any(shapes.is_lateral for shapes in classes)
        or has_lateral_names,
        has_free_orientation=bool(is_colour_image)
        and not has_lateral_names
        and all(shapes.is_isotropic for shapes in classes),
    )


def has_laterality(name: str) -> bool:
    """Whether a word of `name` means left or right, as in `kidney_right`, `RightLung` or `Parotid_L`."""
    return any(_LATERALITY.fullmatch(word.casefold()) for word in _WORD.findall(name))


def _has_disjoint_classes(class_shapes: dict[int, _ClassShapes], class_validity: np.ndarray) -> bool:
    """Classes that never share a scan may be a left and a right limb, each scanned on its own.

    Only the cases that annotate both classes are evidence of that.
    """
    for first, second in combinations(class_shapes, 2):
        first_cases, second_cases = (
            {*indices[class_validity[indices, other]].tolist()}
            for indices, other in (
                (class_shapes[first].case_indices, second),
                (class_shapes[second].case_indices, first),
            )
        )
        if first_cases and second_cases and first_cases.isdisjoint(second_cases):
            return True
    return False


def _collect_class_shapes(
    statistics: Sequence[CaseStatistics], orders: Sequence[list[int]], spacings: np.ndarray, value: int
) -> _ClassShapes:
    case_indices = [index for index, case in enumerate(statistics) if value in case.structures]
    structures = [statistics[index].structures[value] for index in case_indices]
    permutations = np.array([np.argsort(statistics[index].order)[orders[index]] for index in case_indices])
    measurements = np.array([[structure.chord, structure.offset, structure.std] for structure in structures])
    chords, offsets, stds = np.take_along_axis(measurements, permutations[:, None], 2).swapaxes(0, 1)
    scale = spacings[case_indices]
    return _ClassShapes(
        np.array(case_indices),
        chords * scale,
        offsets * scale,
        stds * scale,
        np.array([structure.largest_component_fraction for structure in structures]),
        np.array([structure.border_count for structure in structures]),
    )


def _has_constant_magnification(classes: Sequence[_ClassShapes], widths: np.ndarray) -> bool:
    """Whether class thickness is more constant in pixels than relative to the image's width.

    Where the widths vary too little to tell, textures are assumed to be tiles, and objects whole views.
    """
    log_likelihood_ratio = 0.0
    for shapes in classes:
        log_thickness = np.log(shapes.chords[:, 1:]).mean(1)
        relative = log_thickness - np.log(widths[shapes.case_indices])
        variance_floor = 0.1**2
        variance_ratio = (relative.var() + variance_floor) / (log_thickness.var() + variance_floor)
        log_likelihood_ratio += (len(relative) - 1) / 2 * np.log(variance_ratio)
    if abs(log_likelihood_ratio) > MIN_LOG_LIKELIHOOD_RATIO:
        return bool(log_likelihood_ratio > 0)
    return 2 * sum(shapes.is_texture for shapes in classes) >= max(1, len(classes))
