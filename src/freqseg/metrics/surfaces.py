"""Surface voxels, and the distances between two surfaces.

MONAI gives the same values from an erosion and a k-d tree for each class, but far more slowly:
see docs/reference/speed.md.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from freqseg.metrics.masks import CHUNK_VOXELS

# The nearest offsets are tested in these batches before the k-d tree. A test is one array look-up,
# and most of an accurate prediction's surface lies within them.
_BATCH_ENDS = (1, 9, 33, 129)
_CHUNK_POINTS = 4096


def find_surfaces(mask: np.ndarray, classes: Sequence[int]) -> dict[int, np.ndarray]:
    """Return each class's voxels that have a face neighbour outside it, as (axes, points) indices."""
    plane_size = mask[0].size
    step = max(1, CHUNK_VOXELS // plane_size)
    chunks = [np.empty(0, np.intp)]
    for start in range(0, len(mask), step):
        slab = mask[start : start + step]
        is_surface = np.ones(slab.shape, bool) if 0 in classes else slab != 0
        if is_surface.any():
            is_surface &= ~_find_interior(mask, start, start + len(slab))
            chunks.append(np.flatnonzero(is_surface) + start * plane_size)
    indices = np.concatenate(chunks)
    values = mask.ravel()[indices]
    return {value: np.array(np.unravel_index(indices[values == value], mask.shape)) for value in classes}


def remove_cut_voxels(
    surface: np.ndarray, mask: np.ndarray, reference: np.ndarray, ignore: int
) -> np.ndarray:
    """Remove the voxels that are on a class's `surface` only because `reference` ignores a neighbour."""
    values, is_surface = mask[tuple(surface)], np.zeros(surface.shape[1], bool)
    for axis, shift in product(range(mask.ndim), (-1, 1)):
        neighbours = surface.copy()
        neighbours[axis] = (surface[axis] + shift).clip(0, mask.shape[axis] - 1)
        is_surface |= neighbours[axis] == surface[axis]  # The array's border.
        is_surface |= (mask[tuple(neighbours)] != values) & (reference[tuple(neighbours)] != ignore)
    return surface[:, is_surface]


def _find_interior(mask: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Mark the voxels of mask[start:stop] that equal all their face neighbours and are not on the border."""
    interior = np.zeros((stop - start, *mask.shape[1:]), bool)
    flat, plane_size = mask.ravel(), mask[0].size
    low, high = max(start, 1) * plane_size, min(stop, len(mask) - 1) * plane_size
    if low < high:
        inner = interior.ravel()[low - start * plane_size : high - start * plane_size]
        inner[:] = True
        for stride in mask.strides:
            for shift in (-stride // mask.itemsize, stride // mask.itemsize):
                inner &= flat[low:high] == flat[low + shift : high + shift]
    for axis in range(1, mask.ndim):  # the flat shifts wrapped around at these faces
        faces = interior.swapaxes(0, axis)
        faces[0] = faces[-1] = False
    return interior


def compute_nearest_distances(
    sources: np.ndarray, targets: np.ndarray, spacing: tuple[float, ...]
) -> np.ndarray:
    """Return the exact distance from each source voxel to the nearest target voxel."""
    distances = _search_nearby_offsets(sources, targets, spacing)
    is_distant = np.isnan(distances)
    if is_distant.any():
        # Balancing the tree costs more than it saves on one batch of queries.
        tree = KDTree(targets.T * spacing, leafsize=32, balanced_tree=False)
        distances[is_distant] = tree.query(sources[:, is_distant].T * spacing)[0]
    return distances


def _search_nearby_offsets(
    sources: np.ndarray, targets: np.ndarray, spacing: tuple[float, ...]
) -> np.ndarray:
    """Search around each source voxel in order of distance. The result is NaN if no target is in range."""
    offsets, lengths = _list_nearest_offsets(spacing)
    margin = np.abs(offsets).max(axis=1)
    corner = np.minimum(sources.min(axis=1), targets.min(axis=1)) - margin
    box = np.maximum(sources.max(axis=1), targets.max(axis=1)) + margin + 1 - corner
    strides = np.append(np.cumprod(box[:0:-1])[::-1], 1)
    is_target = np.zeros(box.prod(), bool)
    is_target[strides @ targets - strides @ corner] = True
    positions, shifts = strides @ sources - strides @ corner, strides @ offsets

    distances = np.full(len(positions), np.nan)
    for start in range(0, len(positions), _CHUNK_POINTS):
        pending = np.arange(start, min(start + _CHUNK_POINTS, len(positions)))
        for first, last in zip((0, *_BATCH_ENDS), _BATCH_ENDS, strict=False):
            hits = is_target.take(shifts[first:last, None] + positions[pending])
            has_hit = hits.any(axis=0)
            distances[pending[has_hit]] = lengths[first:last][hits[:, has_hit].argmax(axis=0)]
            pending = pending[~has_hit]
    return distances


@lru_cache(maxsize=32)
def _list_nearest_offsets(spacing: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the shortest voxel offsets as (axes, offsets), in order of length, and their lengths."""
    count, radius = _BATCH_ENDS[-1], min(spacing)
    while True:
        half_width = (radius / np.array(spacing)).astype(int) + 1
        offsets = np.indices(2 * half_width + 1).reshape(len(spacing), -1) - half_width[:, None]
        lengths = np.linalg.norm(offsets.T * spacing, axis=1)
        # The box holds every offset up to the radius, so none that is shorter can be missing.
        if np.count_nonzero(lengths <= radius) >= count:
            nearest = np.argsort(lengths)[:count]
            return offsets[:, nearest], lengths[nearest]
        radius *= 2
