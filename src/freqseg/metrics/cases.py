"""Scoring one case on its image grid. `evaluate`, validation and studies all score through here."""

from collections.abc import Mapping

import numpy as np

from freqseg import io
from freqseg.data.labels import Region
from freqseg.metrics.scoring import ClassScores, score
from freqseg.metrics.volumes import VoxelSize

REGION_IGNORE = 2  # the value of ignored voxels in the result of `binarise_region`


def axial_axis(affine: np.ndarray) -> int:
    """Return the array axis that runs most nearly from foot to head."""
    return int(np.argmax(np.abs(affine[2, :3]) / np.linalg.norm(affine[:3, :3], axis=0)))


def find_slice_axis(image: io.Image) -> int:
    """Return the `slice_axis` of the LRFS protocol. A 2-D image counts as a volume with one slice."""
    shape = (*image.spatial_shape, 1)[:3]
    return shape.index(1) if 1 in shape else axial_axis(image.affine)


def score_case(
    predicted: np.ndarray,
    reference: np.ndarray,
    grid: io.Image,
    classes: Mapping[int, Region],
    *,
    ignore: int | None = None,
    tolerance: float = 1.0,
    by_slice: bool = False,
) -> dict[int, ClassScores]:
    """Score each of `classes` in two masks that lie on `grid` and share their label values."""
    predicted, reference = np.atleast_3d(predicted, reference)
    spacing, slice_axis = (*grid.spacing, 1.0)[:3], find_slice_axis(grid) if by_slice else None
    if all(region.values == (key,) for key, region in classes.items()):
        scores: dict[int, ClassScores] = score(
            predicted,
            reference,
            spacing,
            classes=classes,
            ignore=ignore,
            tolerance=tolerance,
            slice_axis=slice_axis,
        )
    else:
        scores = {}
        for key, region in classes.items():
            masks = binarise_region(predicted, region), binarise_region(reference, region, ignore)
            scores[key] = score(
                *masks, spacing, classes=[1], ignore=REGION_IGNORE, tolerance=tolerance, slice_axis=slice_axis
            )[1]
    voxel_size = VoxelSize.from_image(grid)  # Unlike `spacing`, the grid tells its unit and its shear.
    return {key: item.add_volume_bias(voxel_size) for key, item in scores.items()}


def binarise_region(mask: np.ndarray, region: Region, ignore: int | None = None) -> np.ndarray:
    binary = np.zeros_like(mask, np.uint8)
    for value in region.values:
        binary |= mask == value
    if ignore is not None:
        binary[mask == ignore] = REGION_IGNORE
    return binary
