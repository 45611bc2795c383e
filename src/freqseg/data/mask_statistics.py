"""Cheap statistics of one mask, from which `plausibility` judges what its values mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy import ndimage

from freqseg import io
from freqseg.io.gray_levels import find_edge_levels
from freqseg.io.names import group_by

MIN_OBJECT_COUNT = 2  # A mask with fewer foreground values says nothing about instances.
_MAX_SAMPLE_VOXELS = 1 << 18


@dataclass(frozen=True)
class ObjectStatistics:
    """The voxels of one label value. `intensities` has each channel's mean, in its standard deviations."""

    centre: tuple[float, ...]
    is_connected: bool
    intensities: tuple[float, ...]


@dataclass(frozen=True)
class MaskStatistics:
    """Statistics by label value.

    Attributes:
        fractions: The fraction of the mask that each value fills, estimated on a subsample.
        border_fractions: The fraction of the mask's in-plane border that each value covers.
        edge_levels: The values that appear to come from interpolation.
        objects: Every value's geometry, if the mask has enough values to be an instance mask.
    """

    path: Path
    values: tuple[int, ...]
    fractions: Mapping[int, float]
    border_fractions: Mapping[int, float]
    edge_levels: frozenset[int]
    objects: Mapping[int, ObjectStatistics]

    def remap_values(self, mapping: Mapping[int, int]) -> Self:
        """Return the statistics of the mask after `mapping`. Values that are merged lose their geometry."""
        sources = group_by(self.values, lambda value: mapping.get(value, value))
        return replace(
            self,
            values=tuple(sorted(sources)),
            fractions={t: sum(self.fractions[v] for v in values) for t, values in sources.items()},
            border_fractions={
                t: sum(self.border_fractions[v] for v in values) for t, values in sources.items()
            },
            objects={
                t: self.objects[vs[0]] for t, vs in sources.items() if len(vs) == 1 and vs[0] in self.objects
            },
        )


def measure_mask(
    path: Path, mask: np.ndarray, values: tuple[int, ...], intensities: np.ndarray | None = None
) -> MaskStatistics:
    """Measure a mask that has `values`. `intensities` is its image, with any channels last."""
    long_axis_count = max(1, sum(size > 1 for size in mask.shape))
    stride = math.ceil((mask.size / _MAX_SAMPLE_VOXELS) ** (1 / long_axis_count))
    subsample = (slice(None, None, stride),) * mask.ndim
    sample = mask[subsample].copy(order="K")
    objects = {}
    if MIN_OBJECT_COUNT < len(values) <= io.MAX_CLASSES:
        objects = _measure_objects(sample, values, None if intensities is None else intensities[subsample])
    faces = [np.moveaxis(mask, axis, 0)[end] for axis in np.argsort(mask.shape)[-2:] for end in (0, -1)]
    return MaskStatistics(
        path,
        values,
        _compute_fractions(sample, values),
        _compute_fractions(np.concatenate([face.ravel() for face in faces]), values),
        find_edge_levels(mask, values),
        objects,
    )


def _compute_fractions(voxels: np.ndarray, values: tuple[int, ...]) -> dict[int, float]:
    if len(values) <= 16:  # A few comparisons are faster than a binary search for each voxel.
        counts = np.array([np.count_nonzero(voxels == value) for value in values])
    else:
        counts = np.bincount(np.searchsorted(values, voxels.ravel(order="K")), minlength=len(values))
    return dict(zip(values, (counts / voxels.size).tolist(), strict=True))


def _measure_objects(
    sample: np.ndarray, values: tuple[int, ...], intensities: np.ndarray | None
) -> dict[int, ObjectStatistics]:
    indices = np.searchsorted(values, sample) + 1
    if intensities is not None:
        intensities = intensities.reshape(*sample.shape, -1).astype(np.float32)
        std = intensities.std(axis=(axes := tuple(range(sample.ndim))))
        intensities = (intensities - intensities.mean(axis=axes)) / np.where(std, std, 1)
    connectivity = np.ones((3,) * sample.ndim, bool)
    objects = {}
    for index, box in enumerate(ndimage.find_objects(indices), start=1):
        if box is None or values[index - 1] == 0:
            continue
        is_object = indices[box] == index
        component_sizes = np.bincount(ndimage.label(is_object, connectivity)[0][is_object])
        objects[values[index - 1]] = ObjectStatistics(
            centre=tuple((axis.start + axis.stop) / 2 for axis in box),
            is_connected=bool(component_sizes.max() >= 0.9 * component_sizes.sum()),
            intensities=() if intensities is None else tuple(intensities[box][is_object].mean(0).tolist()),
        )
    return objects
