"""Gray levels that compression or interpolation adds to a mask, as distinct from its classes."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from freqseg.errors import FreqsegError

MAX_FEW_VALUES = 6  # With no more values than this, one file cannot tell edge levels from thin classes.
_MIN_MANY_VALUES = 65
_SAMPLED_SLICE_COUNT = 16
_MIN_SOLID_FRACTION = 0.2
_MAX_EDGE_WIDTH = 4  # pixels on either side of a blurred edge
_JPEG_OFFSET = 8  # Quantisation shifts a flat area by up to this many levels.


def sample_slices(array: np.ndarray) -> np.ndarray:
    """Return non-empty slices across the shortest axis, as (rows, columns, slices)."""
    array = np.atleast_3d(array)
    array = np.moveaxis(array, int(np.argmin(array.shape)), -1)
    occupied = np.flatnonzero((array != array.flat[0]).any(axis=(0, 1)))
    return array[..., occupied[:: max(1, len(occupied) // _SAMPLED_SLICE_COUNT)]]


def _count_voxels(slices: np.ndarray, values: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Count each value's voxels, and those among them that equal the next voxel along both slice axes."""
    corner = slices[:-1, :-1]
    interior = corner[(corner == slices[1:, :-1]) & (corner == slices[:-1, 1:])]
    voxel_counts, interior_counts = (
        np.bincount(np.searchsorted(values, voxels.ravel()), minlength=len(values))
        for voxels in (slices, interior)
    )
    return voxel_counts, interior_counts


def is_degraded_binary_mask(array: np.ndarray, values: tuple[int, ...], *, is_lossy: bool) -> bool:
    """Whether `array` is a 0/255 mask whose other values are compression noise or blurred edges."""
    if values[0] < 0 or not 224 <= values[-1] <= 255 or (len(values) <= MAX_FEW_VALUES and not is_lossy):
        return False
    slices = sample_slices(array)
    voxel_counts, interior_counts = _count_voxels(slices, values)
    levels = np.array(values)
    is_extreme = np.minimum(levels, 255 - levels) <= (_JPEG_OFFSET if is_lossy else 0)
    if voxel_counts[is_extreme].sum() < 0.5 * slices.size:
        return False
    # Any other level that forms an area of its own is a third class.
    if ((interior_counts > _MIN_SOLID_FRACTION * voxel_counts) & (interior_counts > 16))[~is_extreme].any():
        return False
    window = (2 * _MAX_EDGE_WIDTH + 1, 2 * _MAX_EDGE_WIDTH + 1, 1)
    is_near_edge = (ndimage.maximum_filter(slices, window) >= 160) & (
        ndimage.minimum_filter(slices, window) < 96
    )
    is_intermediate = (slices > 32) & (slices < 224)
    return bool((is_intermediate & ~is_near_edge).sum() <= 0.1 * is_intermediate.sum())


def validate_gray_levels(path: Path, array: np.ndarray, values: tuple[int, ...], *, is_lossy: bool) -> None:
    """Raise if most values are scattered voxel by voxel. The values of an atlas form solid areas."""
    if len(values) <= MAX_FEW_VALUES:
        if is_lossy and len(values) > 2 and values[-1] - values[0] < len(values):
            raise FreqsegError(
                f"{path} stores consecutive label values as JPEG, whose compression changes them. "
                "Export the original masks again as PNG."
            )
        return
    voxel_counts, interior_counts = _count_voxels(sample_slices(array), values)
    is_solid = interior_counts > _MIN_SOLID_FRACTION * voxel_counts
    is_scattered = ~is_solid & (voxel_counts > 0)
    is_plateau = is_solid & (voxel_counts > 10 * np.median(voxel_counts[voxel_counts > 0]))
    is_suspect = is_lossy or len(values) >= _MIN_MANY_VALUES or is_plateau.sum() > 1
    if not is_suspect or is_scattered.sum() <= 2 * is_solid.sum():
        return
    # Compression leaves values next to the true ones, and interpolation fills the range between them.
    level = (np.array(values, float) - values[0]) / (values[-1] - values[0])
    low_count, high_count = (voxel_counts[is_scattered & end].sum() for end in (level < 0.15, level > 0.85))
    is_near_ends = low_count + high_count > 0.9 * voxel_counts[is_scattered].sum()
    # A scan's flat air is a plateau too, but a dark one.
    has_bright_plateau = voxel_counts[is_plateau & (level > 0.5)].sum() > 0.02 * voxel_counts[1:].sum()
    is_mostly_flat = voxel_counts.max() > 0.75 * voxel_counts.sum()
    is_compressed_mask = is_lossy and (is_near_ends or has_bright_plateau or is_mostly_flat)
    if (is_near_ends and high_count > 0.1 * low_count) or is_compressed_mask:
        cause = "a mask damaged by JPEG compression. Export the original masks again as PNG"
    elif has_bright_plateau:
        cause = "a mask resized with interpolation. Resize the original masks by nearest neighbour"
    else:
        cause = "an image given as a label. Check that images and labels are not swapped"
    raise FreqsegError(f"{path} has {len(values)} different values, and looks like {cause}.")


def find_edge_levels(array: np.ndarray, values: tuple[int, ...]) -> frozenset[int]:
    """Return the values that appear to be interpolated between the classes of a mask.

    Such values have no interior, touch other foreground values, and are broken into fragments.
    """
    if not 3 <= len(values) <= 256 or values[-1] - values[0] < max(16, 4 * len(values)):
        return frozenset()  # Classes are numbered densely, while gray levels leave gaps.
    slices = sample_slices(array)
    voxel_counts, interior_counts = _count_voxels(slices, values)
    is_thin = (interior_counts <= _MIN_SOLID_FRACTION * voxel_counts) & (voxel_counts > 0)
    is_thin[0] = False
    is_thin[-1] &= values[-1] > 0xFFFF  # The highest gray level is a class, but colours have no order.
    thin_values = np.array(values)[is_thin]
    if 2 * len(thin_values) < len(values) - 1:
        return frozenset()

    background = values[int(voxel_counts.argmax())]
    is_foreground = slices != background
    highest = ndimage.maximum_filter(np.where(is_foreground, slices, values[0]), (3, 3, 1))
    lowest = ndimage.minimum_filter(np.where(is_foreground, slices, values[-1]), (3, 3, 1))
    is_edge = np.isin(slices, thin_values)
    if (highest != lowest)[is_edge].mean() < 0.5:
        return frozenset()
    if len(thin_values) == 1:
        # An outline class encloses its object, whereas a midpoint level leaves gaps in the edge.
        contact_count = sum(
            (np.abs(np.diff(slices.astype(np.int64), axis=axis)) == values[-1] - values[0]).sum()
            for axis in (0, 1)
        )
        is_midpoint = abs(2 * int(thin_values[0]) - values[0] - values[-1]) <= 2
        is_interpolated = is_midpoint and contact_count >= 0.2 * is_edge.sum()
    else:
        in_plane = np.pad(np.ones((3, 3, 1), bool), ((0, 0), (0, 0), (1, 1)))
        object_count = ndimage.label(is_foreground, in_plane)[1]
        # A thin layer has one component in each object.
        is_interpolated = sum(ndimage.label(slices == value, in_plane)[1] for value in thin_values[:8]) > (
            1.25 * object_count * len(thin_values[:8])
        )
    return frozenset(thin_values.tolist() if is_interpolated else ())
