"""Measurements of one labelled case: its grid, its intensities, and the shape and position of each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import sqrt

import numpy as np
from scipy import ndimage

from freqseg.data.axes import Axes, find_acquisition_axis, find_slice_normal
from freqseg.data.labels import LabelSpec
from freqseg.data.outliers import remove_outliers, sample_voxels
from freqseg.data.resample import find_bounding_box
from freqseg.io import Image, find_label_values
from freqseg.spectral.order_statistics import get_sample_indices

AIR_HU = -1024
PERCENTILE_SAMPLE_SIZE = 20_000
SAMPLES_PER_CASE = 768  # intensities, divided among the label values
MIN_SAMPLES_PER_VALUE = 8


@dataclass(frozen=True, slots=True)
class Structure:
    """One label value in one case. Arrays are in the case's working order, and in voxels."""

    chord: np.ndarray  # the mean length of a straight run through the class
    offset: np.ndarray  # of its centroid from the centre of the scan
    std: np.ndarray  # of its voxels' positions
    largest_component_fraction: float
    border_count: int  # of the four in-plane borders that it touches


@dataclass(frozen=True, slots=True)
class IntensitySample:
    """Voxels of one label value in one case."""

    voxel_fraction: float  # of the case, that has this value
    values: np.ndarray  # (n, channels)
    denoised: np.ndarray  # (n, channels): the median of each voxel's 3×3 neighbourhood


@dataclass(frozen=True)
class CaseStatistics:
    shape: np.ndarray  # along R, A and S
    spacing: np.ndarray
    order: tuple[int, ...]  # the case's working order of R, A and S
    normal: np.ndarray | None
    has_spacing: bool
    modality: str | None
    is_integer: bool
    percentiles: np.ndarray  # (channels, 3): 1%, 50% and 99%
    background_fractions: np.ndarray  # (channels,): the voxels at one constant value, such as around a brain
    structures: dict[int, Structure]  # by label value, or from `measure_region_case` by class index
    intensities: dict[int, IntensitySample]


def compute_percentiles(channels: np.ndarray) -> np.ndarray:
    """The 1st, 50th and 99th percentile of each channel of (C, D, H, W), from a regular sample."""
    step = max(1, int(sqrt(np.prod(channels.shape[1:]) / PERCENTILE_SAMPLE_SIZE)))
    sample = channels[:, :, ::step, ::step].reshape(len(channels), -1)
    return np.percentile(sample.astype(np.float32), [1, 50, 99], axis=1).T


def measure_case(image: Image, label: np.ndarray) -> CaseStatistics:
    axes = Axes.from_image(image, find_acquisition_axis(image))
    channels, labels = (
        axes.to_working_order(image.array),
        np.ascontiguousarray(axes.to_working_order(label)[0]),
    )
    values, structures, intensities = find_label_values(labels), {}, {}
    for value in values:
        mask = labels == value
        voxel_fraction = np.count_nonzero(mask) / mask.size
        if value or voxel_fraction < 0.5:  # 0 is a class where the background has another value
            structures[value] = _measure_structure(mask)
        positions = sample_positions(mask, max(MIN_SAMPLES_PER_VALUE, SAMPLES_PER_CASE // len(values)))
        neighbourhoods = _gather_neighbourhoods(channels, positions)
        intensities[value] = IntensitySample(
            voxel_fraction, neighbourhoods[4].copy(), np.median(neighbourhoods, 0)
        )
    sample = sample_voxels(channels, PERCENTILE_SAMPLE_SIZE)[:, None, None]
    sample = remove_outliers(sample, image.padding_value, AIR_HU)
    percentiles = compute_percentiles(sample)
    darkest, median, brightest = percentiles.T[..., None]
    to_ras = np.argsort(axes.order)
    return CaseStatistics(
        shape=np.array(axes.shape)[to_ras],
        spacing=np.array(axes.spacing)[to_ras],
        order=axes.order,
        normal=find_slice_normal(image),
        has_spacing=image.has_spacing,
        modality=image.modality,
        is_integer=bool((sample % 1 == 0).all()),
        percentiles=percentiles,
        background_fractions=(abs(sample[:, 0, 0] - median) <= 1e-3 * (brightest - darkest)).mean(1),
        structures=structures,
        intensities=intensities,
    )


def measure_region_case(image: Image, label: np.ndarray, labels: LabelSpec) -> CaseStatistics:
    """`measure_case` by class index: the shape of each whole region, rather than of its label values."""
    axes = Axes.from_image(image, find_acquisition_axis(image))
    indices = np.ascontiguousarray(axes.to_working_order(labels.encode(label))[0])
    structures = {
        class_index: _measure_structure(mask)
        for class_index in range(1, len(labels.class_names))
        if (mask := labels.select_class(indices, class_index)).any()
    }
    return replace(measure_case(image, labels.encode_classes(label)), structures=structures)


def sample_positions(mask: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The indices of up to `count` voxels of `mask`, distributed evenly over it."""
    indices = get_sample_indices(mask.size, 8 * count).numpy()
    indices = indices[mask.ravel()[indices]]
    if len(indices) < count:  # a sparse mask, so listing it takes little memory
        indices = np.flatnonzero(mask)
    return np.unravel_index(indices[get_sample_indices(len(indices), count).numpy()], mask.shape)


def _gather_neighbourhoods(channels: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    """(9, n, C) in float32."""
    offsets = np.array(list(product((-1, 0, 1), repeat=2))).T[..., None]
    rows, columns = ((positions[a] + offsets[a - 1]).clip(0, channels.shape[1 + a] - 1) for a in (1, 2))
    return np.moveaxis(channels[:, positions[0], rows, columns], 0, -1).astype(np.float32)


def _measure_structure(mask: np.ndarray) -> Structure:
    box = find_bounding_box(mask)
    assert box is not None
    cropped = mask[box]
    voxel_count = np.count_nonzero(cropped)
    by_axis = []
    for axis in range(3):
        lines = np.moveaxis(cropped, axis, 0)
        run_count = np.count_nonzero(lines[0]) + np.count_nonzero(lines[1:] > lines[:-1])
        counts = lines.sum((1, 2))
        positions = np.arange(box[axis].start, box[axis].stop) - (mask.shape[axis] - 1) / 2
        centre = np.average(positions, weights=counts)
        by_axis.append(
            [voxel_count / run_count, centre, sqrt(np.average((positions - centre) ** 2, weights=counts))]
        )
    chord, offset, std = np.array(by_axis).T
    components, _ = ndimage.label(cropped, np.ones((3, 3, 3)))
    border_count = sum((box[a].start == 0) + (box[a].stop == mask.shape[a]) for a in (1, 2))
    return Structure(chord, offset, std, np.bincount(components[cropped]).max() / voxel_count, border_count)
