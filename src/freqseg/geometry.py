"""Voxel grid geometry. Every affine maps voxel indices to RAS millimetres."""

from itertools import permutations, product

import numpy as np

GRID_TOLERANCE = 0.01  # In voxels.

# A scan at exactly 45° has two nearest orientations. This small rotation selects the same one for every axis
# order of the file, which nibabel's `io_orientation` does not guarantee.
_TIE_BREAK_ROTATION = np.eye(3) + 1e-4 * np.array([[0.0, -1.0, 2.3], [1.0, 0.0, -3.7], [-2.3, 3.7, 0.0]])


def compute_voxel_sizes(affine: np.ndarray) -> tuple[float, ...]:
    """Return the voxel size in mm along each of the three axes."""
    return tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())


def compute_corner_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Return the corner voxels of a 2-D or 3-D grid, as the columns (i, j, k, 1)."""
    return np.array([(*corner, 1) for corner in product(*((0, size - 1) for size in pad_shape(shape)))]).T


def pad_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a 2-D or 3-D shape with three axes."""
    return (*shape, 1)[:3]


def reorient_to_canonical(array: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return a view whose three leading axes are nearest to R, A and S, and its spacing in that order."""
    order, flipped_axes = _find_nearest_axes(_TIE_BREAK_ROTATION @ affine[:3, :3])
    spacing = compute_voxel_sizes(affine)
    return _reorient_array(array, order, flipped_axes), tuple(spacing[axis] for axis in order)


def reorient_from_canonical(array: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Invert `reorient_to_canonical`: return a view in the axis order of `affine`."""
    order, flipped_axes = _find_nearest_axes(_TIE_BREAK_ROTATION @ affine[:3, :3])
    return np.flip(array, flipped_axes).transpose(*np.argsort(order), *range(3, array.ndim))


def remove_shear(affine: np.ndarray) -> np.ndarray:
    """Return the grid that ITK gives a tilted series: the third axis keeps its length, along the normal."""
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    orthogonal_affine = affine.copy()
    orthogonal_affine[:3, 2] = normal * np.sign(normal @ affine[:3, 2]) / np.linalg.norm(normal)
    orthogonal_affine[:3, 2] *= compute_voxel_sizes(affine)[2]
    return orthogonal_affine


def align_to_grid(
    array: np.ndarray, affine: np.ndarray, shape: tuple[int, ...], target: np.ndarray, *, pad: bool = False
) -> np.ndarray | None:
    """Flip and transpose `array` to the grid of `shape` and affine `target`, or return None if it is off it.

    A fourth axis of `array` is kept. A sheared grid also matches its `remove_shear` counterpart. With `pad`,
    an array that covers a part of the grid is zero-padded.
    """
    volume = array.reshape(*pad_shape(array.shape[:3]), *array.shape[3:])
    affine_pairs = [(affine, target), (affine, remove_shear(target)), (remove_shear(affine), target)]
    for source_affine, target_affine in affine_pairs:
        aligned = _align_volume(volume, np.linalg.solve(target_affine, source_affine), pad_shape(shape), pad)
        if aligned is not None:
            return aligned.reshape(*shape, *array.shape[3:])
    return None


def _align_volume(
    volume: np.ndarray, index_transform: np.ndarray, shape: tuple[int, ...], pad: bool
) -> np.ndarray | None:
    order, flipped_axes = _find_nearest_axes(index_transform[:3, :3])
    reoriented = _reorient_array(volume, order, flipped_axes)

    source_corners = compute_corner_indices(volume.shape[:3])
    actual = (index_transform @ source_corners)[:3]
    expected = source_corners[list(order)] * np.array([[-1 if a in flipped_axes else 1] for a in range(3)])
    start = np.rint(actual.min(axis=1)).astype(int)
    expected += (start - expected.min(axis=1))[:, None]
    margins = np.stack([start, np.subtract(shape, start + reoriented.shape[:3])], axis=1)
    if np.abs(actual - expected).max() >= GRID_TOLERANCE or margins.min() < 0:
        return None
    if margins.any():
        return np.pad(reoriented, [*margins, *[(0, 0)] * (volume.ndim - 3)]) if pad else None
    return reoriented


def _find_nearest_axes(matrix: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the column of `matrix` that is most parallel to each world axis, and the antiparallel axes."""
    cosines = matrix / np.linalg.norm(matrix, axis=0)
    order = max(permutations(range(3)), key=lambda columns: np.abs(cosines[range(3), columns]).sum())
    return order, tuple(row for row in range(3) if cosines[row, order[row]] < 0)


def _reorient_array(array: np.ndarray, order: tuple[int, ...], flipped_axes: tuple[int, ...]) -> np.ndarray:
    return np.flip(array.transpose(*order, *range(3, array.ndim)), flipped_axes)
