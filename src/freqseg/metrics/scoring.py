"""Scoring one predicted mask against its reference."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from freqseg.errors import FreqsegError
from freqseg.io import is_single_binary_class
from freqseg.metrics.masks import reorder_axes, validate_masks
from freqseg.metrics.overlap import Overlap, compute_slice_dice, count_overlaps
from freqseg.metrics.surfaces import compute_nearest_distances, find_surfaces, remove_cut_voxels
from freqseg.metrics.volumes import VoxelSize

# Headers store spacing in float32, so a neighbour meant to be 1 mm away may be 1.0000001 mm away.
_TOLERANCE_SLACK = 1 + 1e-6


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Overlaps in [0, 1] and distances in the spacing's unit. None means not applicable."""

    dice: float | None = None
    iou: float | None = None
    assd: float | None = None
    hd: float | None = None
    hd95: float | None = None
    surface_dice: float | None = None
    slice_dice: float | None = None


METRIC_NAMES = tuple(field.name for field in fields(Metrics))


@dataclass(frozen=True, kw_only=True)
class VolumeMetrics(Metrics):
    """The signed errors of a volume, which are positive if the prediction is too large.

    Attributes:
        volume_bias: The predicted volume minus the reference's, in `volume_unit`.
        relative_volume_bias: That difference over the reference's volume. None if the reference is empty.
    """

    volume_bias: float | None = None
    relative_volume_bias: float | None = None
    volume_unit: str | None = None


@dataclass(frozen=True, kw_only=True)
class ClassScores(VolumeMetrics):
    """The metrics of one class in one case."""

    predicted_voxels: int = 0
    reference_voxels: int = 0

    @property
    def applicable(self) -> bool:
        """Whether either mask has the class."""
        return bool(self.predicted_voxels or self.reference_voxels)

    @property
    def failed(self) -> bool:
        """Whether only one of the masks has the class."""
        return bool(self.predicted_voxels) != bool(self.reference_voxels)

    def add_volume_bias(self, voxel_size: VoxelSize) -> Self:
        if not self.applicable:
            return self
        difference = self.predicted_voxels - self.reference_voxels
        return replace(
            self,
            volume_bias=difference * voxel_size.size,
            relative_volume_bias=difference / self.reference_voxels if self.reference_voxels else None,
            volume_unit=voxel_size.unit,
        )


class Scores(dict[int, ClassScores]):
    """The result of `score`: a dictionary by label value, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        from freqseg.metrics.display import render_scores  # It imports this module.

        return render_scores(self)


def score(
    predicted: ArrayLike,
    reference: ArrayLike,
    spacing: Sequence[float] | float | None = None,
    *,
    classes: Iterable[int] | None = None,
    ignore: int | None = None,
    tolerance: float = 1.0,
    slice_axis: int | None = None,
) -> Scores:
    """Compute Dice, IoU, ASSD, HD, HD95 and surface Dice for each class of two label arrays.

    The surface is a mask's voxels with a face neighbour outside it. ASSD and surface Dice pool both
    directions, and HD95 is the larger directed percentile. A class in only one mask scores Dice 0 and
    the scan's diagonal as its distances; a class in neither scores None. Axes of length 1 are dropped.

    Args:
        spacing: voxel size along each array axis. Without it, distances are in voxels.
        classes: the label values to score. By default, every value but 0 in either mask.
        ignore: a value that marks voxels of the reference to leave out of both masks.
        tolerance: the largest distance that surface Dice counts as a match.
        slice_axis: also give `slice_dice`, the LRFS paper's Dice, over the slices along this axis.

    >>> score([[0, 1, 1, 0]], [[0, 1, 1, 1]], spacing=(1, 2))[1].hd
    2.0
    """
    predicted, reference = validate_masks(predicted, reference, ignore)
    voxel_size = _validate_spacing(spacing, reference.shape)
    if not 0 <= tolerance < math.inf:
        raise FreqsegError(f"tolerance must be finite and >= 0, got {tolerance}.")
    if slice_axis is not None and not -reference.ndim <= slice_axis < reference.ndim:
        raise FreqsegError(f"slice_axis must be from 0 to {reference.ndim - 1}, got {slice_axis}.")
    slice_dice_by_class = {} if slice_axis is None else compute_slice_dice(predicted, reference, slice_axis)

    predicted, reference, axes = reorder_axes(predicted, reference)
    voxel_size = tuple(voxel_size[axis] for axis in axes)
    counts = count_overlaps(predicted, reference)
    if classes is None:
        classes = _select_foreground_classes(counts, ignore)
    overlaps = {int(value): counts.get(value, Overlap()) for value in classes if value != ignore}
    shared_classes = [value for value, overlap in overlaps.items() if overlap.predicted and overlap.reference]
    predicted_surfaces, reference_surfaces = (
        find_surfaces(m, shared_classes) for m in (predicted, reference)
    )
    diagonal = math.hypot(*np.multiply(reference.shape, voxel_size))
    voxel_volume = VoxelSize.from_grid(reference.shape, None if spacing is None else np.diag(voxel_size))

    scores = Scores()
    for value, overlap in overlaps.items():
        surface_metrics: dict[str, Any] = {}
        if value in shared_classes:
            predicted_surface, reference_surface = predicted_surfaces[value], reference_surfaces[value]
            if ignore is not None and ignore in counts:
                reference_surface = remove_cut_voxels(reference_surface, reference, reference, ignore)
                visible_surface = remove_cut_voxels(predicted_surface, predicted, reference, ignore)
                # If all of the predicted surface is ignored, the cut is the nearest that it can be.
                predicted_surface = visible_surface if visible_surface.size else predicted_surface
            if reference_surface.size:  # A scribble inside ignored voxels has no surface.
                surface_metrics = _compute_surface_metrics(
                    predicted_surface, reference_surface, voxel_size, tolerance
                )
        elif overlap.predicted or overlap.reference:
            surface_metrics = {"assd": diagonal, "hd": diagonal, "hd95": diagonal, "surface_dice": 0.0}
        scores[value] = ClassScores(
            dice=overlap.dice,
            iou=overlap.iou,
            slice_dice=slice_dice_by_class.get(value),
            predicted_voxels=overlap.predicted,
            reference_voxels=overlap.reference,
            **surface_metrics,
        ).add_volume_bias(voxel_volume)
    return scores


def _select_foreground_classes(counts: dict[int, Overlap], ignore: int | None) -> list[int]:
    classes = [value for value in counts if value not in (0, ignore)]
    predicted = [value for value in classes if counts[value].predicted]
    reference = [value for value in classes if counts[value].reference]
    if is_single_binary_class([predicted, reference]):
        raise FreqsegError(
            f"The prediction marks its foreground {predicted[0]} and the reference {reference[0]}. "
            "Compare `predicted > 0` with `reference > 0`, or pass classes=[1, 255] if these are two classes."
        )
    return classes


def _validate_spacing(spacing: Sequence[float] | float | None, shape: tuple[int, ...]) -> tuple[float, ...]:
    if sum(length > 1 for length in shape) > 3:
        raise FreqsegError(
            f"The masks have shape {shape}. Score one 2-D or 3-D array of label values at a time, "
            "without a batch or one-hot axis."
        )
    sizes = np.asarray(1.0 if spacing is None else spacing, dtype=float)
    if sizes.shape not in ((), (len(shape),)) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise FreqsegError(
            f"spacing must have one positive size for each axis of the shape {shape}, got {spacing}."
        )
    return tuple(np.broadcast_to(sizes, len(shape)).tolist())


def _compute_surface_metrics(
    predicted: np.ndarray, reference: np.ndarray, spacing: tuple[float, ...], tolerance: float
) -> dict[str, float]:
    directed_distances = [
        compute_nearest_distances(predicted, reference, spacing),
        compute_nearest_distances(reference, predicted, spacing),
    ]
    pooled = np.concatenate(directed_distances)
    return {
        "assd": float(pooled.mean()),
        "hd": float(pooled.max()),
        "hd95": float(max(np.percentile(distances, 95) for distances in directed_distances)),
        "surface_dice": float(np.mean(pooled <= tolerance * _TOLERANCE_SLACK)),
    }
