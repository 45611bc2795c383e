"""Per-class measurements of a mask on the working grid."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from freqseg.data.labels import RegionIndices, select_class
from freqseg.data.resample import Box, find_bounding_box
from freqseg.inference.probabilities import Probabilities


@dataclass(frozen=True)
class MaskStatistics:
    """Arrays are indexed by class.

    Attributes:
        voxel_counts: 0 for the background.
        confidences: The mean probability of each class's voxels. For an empty mask, index 0 holds the
            lowest probability of the background.
        soft_dice: The Dice between each class's mask and its probabilities.
        edge_contacts: See `measure_edge_contacts`.
    """

    voxel_counts: np.ndarray
    confidences: np.ndarray
    soft_dice: np.ndarray
    edge_contacts: np.ndarray

    @classmethod
    def from_probabilities(cls, probabilities: Probabilities) -> Self:
        predicted, regions = probabilities.predicted_classes.numpy(), probabilities.regions
        class_count = 1 + len(regions) if regions else probabilities.class_count
        voxel_counts, sums = totals = np.zeros((2, class_count))
        if box := find_bounding_box(predicted):
            for chunk in probabilities.iterate_chunks(box):
                totals += (
                    _sum_regions(probabilities, chunk) if regions else _sum_classes(probabilities, chunk)
                )
        else:
            sums[0] = min(probabilities.get_maximum(chunk).min() for chunk in probabilities.iterate_chunks())
        contacts = measure_edge_contacts(predicted, class_count, regions)
        masses = np.sum(
            [probabilities.sum_probabilities(c).numpy() for c in probabilities.iterate_chunks()], 0
        )
        if regions:
            masses = np.array([masses[0], *(masses[list(members)].sum() for members in regions)])
        soft_dice = 2 * sums / (voxel_counts + np.maximum(masses, sums)).clip(1)
        return cls(voxel_counts, sums / voxel_counts.clip(1), soft_dice, contacts)

    def select_classes(self, required_classes: Collection[int]) -> list[int]:
        """Return the indices of the classes that are predicted or required."""
        return sorted({*required_classes, *np.flatnonzero(self.voxel_counts).tolist()})


def _sum_classes(probabilities: Probabilities, box: Box) -> np.ndarray:
    """Return (2, classes): the voxel count and the summed probability of each predicted class."""
    predicted = probabilities.predicted_classes.numpy()[box]
    is_foreground = predicted > 0
    indices, maxima = predicted[is_foreground], probabilities.get_maximum(box).numpy()[is_foreground]
    return np.stack([np.bincount(indices, weights, probabilities.class_count) for weights in (None, maxima)])


def _sum_regions(probabilities: Probabilities, box: Box) -> np.ndarray:
    """`_sum_classes` for overlapping regions."""
    predicted, regions = probabilities.predicted_classes.numpy()[box], probabilities.regions
    totals = np.zeros((2, 1 + len(regions)))
    for index in range(1, 1 + len(regions)):
        if (mask := select_class(predicted, index, regions)).any():
            values = probabilities.get_class_probability(box, index).numpy()[mask]
            totals[:, index] = len(values), values.sum(dtype=float)
    return totals


def measure_edge_contacts(indices: np.ndarray, class_count: int, regions: RegionIndices = ()) -> np.ndarray:
    """Return (class_count, 3, 2): each class's area on the first and last plane of each axis of (D, H, W).

    Areas are fractions of the class's largest cross-section along that axis. An axis of size 1 has no edge.
    """
    contacts = np.zeros((class_count, 3, 2))
    axes = [axis for axis in range(3) if indices.shape[axis] > 1]
    if not any(np.moveaxis(indices, axis, 0)[end].any() for axis in axes for end in (0, -1)):
        return contacts
    if regions:
        for index in range(1, class_count):
            contacts[index] = measure_edge_contacts(select_class(indices, index, regions).view(np.uint8), 2)[
                1
            ]
        return contacts
    for index, box in enumerate(ndimage.find_objects(indices, class_count - 1), 1):
        for axis in axes if box else ():
            is_at_edge = np.array([box[axis].start == 0, box[axis].stop == indices.shape[axis]])
            if is_at_edge.any():
                areas = np.moveaxis(indices[box] == index, axis, 0).sum((1, 2))
                contacts[index, axis] = is_at_edge * areas[[0, -1]] / areas.max()
    return contacts
