"""Voxel counts by class, and the overlap metrics that follow from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from freqseg.metrics.masks import CHUNK_VOXELS, reorder_axes, validate_masks


@dataclass(frozen=True)
class Overlap:
    """The voxel counts of one class in the prediction, in the reference, and in both."""

    predicted: int = 0
    reference: int = 0
    intersection: int = 0

    @property
    def dice(self) -> float | None:
        total = self.predicted + self.reference
        return 2 * self.intersection / total if total else None

    @property
    def iou(self) -> float | None:
        union = self.predicted + self.reference - self.intersection
        return self.intersection / union if union else None


def count_overlaps(predicted: np.ndarray, reference: np.ndarray) -> dict[int, Overlap]:
    """Count the voxels of every value in either mask, in one pass whatever the number of classes."""
    flat_predicted, flat_reference = (mask.ravel() for mask in reorder_axes(predicted, reference)[:2])
    predicted_counts, reference_counts, intersection_counts = Counter[int](), Counter[int](), Counter[int]()
    for start in range(0, reference.size, 4 * CHUNK_VOXELS):
        predicted_chunk, reference_chunk = (
            mask[start : start + 4 * CHUNK_VOXELS] for mask in (flat_predicted, flat_reference)
        )
        # Masks are long runs of one value: counting runs is many times faster than counting voxels.
        run_ends = np.append(
            np.flatnonzero(
                (predicted_chunk[1:] != predicted_chunk[:-1]) | (reference_chunk[1:] != reference_chunk[:-1])
            ),
            predicted_chunk.size - 1,
        )
        lengths = np.diff(run_ends, prepend=-1)
        predicted_chunk, reference_chunk = predicted_chunk[run_ends], reference_chunk[run_ends]
        is_equal = predicted_chunk == reference_chunk
        predicted_counts.update(_sum_by_value(predicted_chunk, lengths))
        reference_counts.update(_sum_by_value(reference_chunk, lengths))
        intersection_counts.update(_sum_by_value(predicted_chunk[is_equal], lengths[is_equal]))
    return {
        value: Overlap(predicted_counts[value], reference_counts[value], intersection_counts[value])
        for value in sorted(predicted_counts | reference_counts)
    }


def _sum_by_value(values: np.ndarray, lengths: np.ndarray) -> dict[int, int]:
    distinct = np.unique(values)
    totals = np.bincount(np.searchsorted(distinct, values), weights=lengths)
    return dict(zip(distinct.tolist(), totals.astype(np.int64).tolist(), strict=True))


def dice_by_class(
    predicted: ArrayLike, reference: ArrayLike, classes: Iterable[int], ignore: int | None = None
) -> dict[int, float | None]:
    """Compute only Dice, which is cheap enough for training. It is None if neither mask has the class."""
    overlaps = count_overlaps(*validate_masks(predicted, reference, ignore))
    return {int(value): overlaps.get(value, Overlap()).dice for value in classes if value != ignore}


def compute_slice_dice(predicted: np.ndarray, reference: np.ndarray, axis: int) -> dict[int, float]:
    """Compute the LRFS paper's Dice: 2-D, averaged over the slices in which the reference has the class."""
    by_class = defaultdict(list)
    for pair in zip(np.moveaxis(predicted, axis, 0), np.moveaxis(reference, axis, 0), strict=True):
        for value, overlap in count_overlaps(*pair).items():
            if overlap.reference:
                by_class[value].append(overlap.dice)
    return {value: float(np.average(np.array(scores))) for value, scores in by_class.items()}
