"""Arrays of label values, and their alignment to the grid of an image."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.geometry import align_to_grid, compute_corner_indices
from freqseg.io.image import Image, format_shape

ROUNDING_TOLERANCE = 0.05  # the largest distance from an integer at which a float is a label value
# The directions of the columns and rows of displayed axial, coronal and sagittal slices.
_DISPLAY_ORIENTATIONS = ("LP", "LI", "PI")


def find_label_values(array: np.ndarray) -> tuple[int, ...]:
    """Return the distinct values of a mask, sorted. Sorting only the start of each run is much faster."""
    flat = array.ravel(order="K")
    return tuple(np.union1d(flat[:1], flat[1:][flat[1:] != flat[:-1]]).tolist())


def remap_values(array: np.ndarray, mapping: Mapping[int, int]) -> np.ndarray:
    """Replace all keys of `mapping` by their values simultaneously. Other values are unchanged."""
    if all(source == target for source, target in mapping.items()):
        return array
    values = find_label_values(array)
    targets = [mapping.get(value, value) for value in values]
    lookup_table = np.array(targets, select_smallest_dtype(targets))
    if array.dtype not in (np.uint8, np.uint16):
        return lookup_table[np.searchsorted(values, array)]
    dense_table = np.zeros(values[-1] + 1, lookup_table.dtype)
    dense_table[list(values)] = lookup_table
    return dense_table[array]


def is_single_binary_class(masks: Iterable[Collection[int | str]]) -> bool:
    """Whether masks, each given by its foreground classes, mark a single class in different ways.

    That is the case if no mask has two classes, and each has the value 1, the value 255 or one common name.
    """
    class_sets = {frozenset(classes) for classes in masks}
    classes = frozenset().union(*class_sets)
    names = classes - {1, 255}
    is_binary = len(names) <= 1 and all(isinstance(name, str) for name in names)
    return is_binary and len(classes) > 1 and max(map(len, class_sets)) == 1


def select_smallest_dtype(values: Collection[int]) -> np.dtype:
    """Return the smallest integer type that holds `values` and that viewers read."""
    low, high = min(values), max(values)
    for dtype in (np.uint8, np.uint16, np.int16, np.int32):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return np.dtype(dtype)
    return np.dtype(np.int64)


def align_values(label: Image, grid: Image) -> np.ndarray:
    """Return the array of `label` in the axis order of `grid`. Raises if that would need resampling."""
    if label.has_position and grid.has_position:
        # Slicer can crop a segmentation to its segments, on the same voxels as the scan.
        pad = bool(label.label_names)
        array = align_to_grid(label.array, label.affine, grid.spatial_shape, grid.affine, pad=pad)
    else:
        array = _match_by_shape(label, grid)
    if array is None:
        raise FreqsegError(
            f"{label.path} is not on the grid of {grid.path}: {_describe_difference(label, grid)}. Resample "
            "it onto that grid (by nearest neighbour, for a mask), or copy the header if only that is wrong."
        )
    return array


def describe_axis_convention(label: Image, grid: Image) -> tuple[str, ...]:
    """Return a warning if `align_values` can match the axes only by convention."""
    if label.rows_first == grid.rows_first or (label.has_position and grid.has_position):
        return ()
    # The text names no file, so that a data set reports it once.
    return (
        "Raster images are paired with files of another format, so their rows and columns are matched by "
        "convention. Check on an overlay that they line up.",
    )


def _match_by_shape(label: Image, grid: Image) -> np.ndarray | None:
    """A raster image has no world position, so its shape determines its orientation."""
    array = label.array.squeeze()
    expected_shape = tuple(size for size in grid.spatial_shape if size > 1)
    orientations = (array,) if label.rows_first == grid.rows_first else (array, array.T)
    candidates = [candidate for candidate in orientations if candidate.shape == expected_shape]
    if len(candidates) > 1 and not np.array_equal(array, array.T):
        candidates = [array.T if _has_columns_first(label, grid) else array]
    return candidates[0].reshape(grid.spatial_shape) if candidates else None


def _has_columns_first(label: Image, grid: Image) -> bool:
    """For a square raster image and a file of another format: whether that file's axis 0 is the columns."""
    volume = grid if label.rows_first else label
    steps = volume.affine[:3, np.flatnonzero(np.greater(volume.spatial_shape, 1))].T
    orientation = "".join("LRPAIS"[2 * np.abs(s).argmax() + (s[np.abs(s).argmax()] > 0)] for s in steps)
    is_bare_array = orientation == "RA" and not volume.affine[:3, 3].any()  # as nibabel saves a 2-D array
    is_display_order = orientation in _DISPLAY_ORIENTATIONS
    if volume.has_spacing and (
        is_bare_array or is_display_order or orientation[::-1] in _DISPLAY_ORIENTATIONS
    ):
        return is_display_order
    raise FreqsegError(
        f"Only one of {label.path} and {grid.path} is a raster image, and neither their shape nor the header "
        "distinguishes rows from columns. Save both in the same format."
    )


def _describe_difference(label: Image, grid: Image) -> str:
    has_positions = label.has_position and grid.has_position
    if sorted(label.spatial_shape) != sorted(grid.spatial_shape) or not has_positions:
        return f"its shape is {format_shape(label.spatial_shape)}, not {format_shape(grid.spatial_shape)}"
    if not np.allclose(sorted(label.spacing), sorted(grid.spacing), rtol=1e-3):
        return f"its spacing is {format_shape(label.spacing)} mm, not {format_shape(grid.spacing)} mm"
    actual, expected = (image.affine @ compute_corner_indices(image.spatial_shape) for image in (label, grid))
    distance = np.linalg.norm(actual[:, :, None] - expected[:, None, :], axis=0).min(axis=1).max()
    return f"it is shifted or rotated by up to {distance:.3g} mm"
