"""The working order of axes: (channels, slices, rows, columns), the same for any file's orientation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from freqseg.geometry import compute_voxel_sizes, reorient_from_canonical, reorient_to_canonical
from freqseg.io import Image

THICK_SLICE_RATIO = 1.5  # a spacing this many times the others marks the axis along which slices were taken


def _get_linear_part(image: Image) -> np.ndarray:
    """A raster image has no world position. It is oriented as an axial slice, so columns stay columns."""
    if image.has_position or not image.rows_first:
        return image.affine[:3, :3]
    rows, columns, pages = [0, -1, 0], [-1, 0, 0], [0, 0, 1]
    directions = np.array([rows, columns, pages] if image.ndim == 2 else [pages, rows, columns]).T
    return directions * compute_voxel_sizes(image.affine)


def find_slice_normal(image: Image) -> np.ndarray | None:
    """The direction in which a scan's slices are stacked, if it is one slice or has thick ones."""
    shape, sizes = (*image.spatial_shape, 1)[:3], np.array(compute_voxel_sizes(image.affine))
    if 1 not in shape and sizes.max() <= THICK_SLICE_RATIO * np.median(sizes):
        return None
    axis = shape.index(1) if 1 in shape else sizes.argmax()
    return _get_linear_part(image)[:, axis] / sizes[axis]


def is_aligned_with_axis(normal: np.ndarray | None, slice_axis: int) -> bool:
    """Whether slices lie within 60° of those across `slice_axis`, and so need no reslicing."""
    return normal is not None and abs(normal[slice_axis]) > 0.5


def find_acquisition_axis(image: Image) -> int:
    """Which of R, A and S (0 to 2) the scan's slices are stacked along; S by default."""
    normal = find_slice_normal(image)
    return 2 if normal is None else int(np.abs(normal).argmax())


def get_working_order(slice_axis: int) -> tuple[int, ...]:
    """R, A and S as slices, rows and columns. Left-right is the columns unless the slices are sagittal."""
    return (slice_axis, *(axis for axis in (2, 1, 0) if axis != slice_axis))


@dataclass(frozen=True)
class Axes:
    """Moves arrays between the grid of `image` and the working order, without resampling."""

    image: Image
    affine: np.ndarray
    order: tuple[int, ...]
    shape: tuple[int, ...]
    spacing: tuple[float, ...]

    @classmethod
    def from_image(cls, image: Image, slice_axis: int) -> Self:
        affine, normal, shape = (
            _get_linear_part(image),
            find_slice_normal(image),
            (*image.spatial_shape, 1)[:3],
        )
        if 1 in shape and not is_aligned_with_axis(normal, slice_axis):
            slice_axis = find_acquisition_axis(image)
        if normal is not None and is_aligned_with_axis(normal, slice_axis):
            # Rotated onto the slice axis first; otherwise an oblique scan's axis order would change at 45°.
            target_normal = np.eye(3)[slice_axis] * np.sign(normal[slice_axis])
            skew = np.cross(np.eye(3), np.cross(normal, target_normal))
            affine = (np.eye(3) + skew + skew @ skew / (1 + normal @ target_normal)) @ affine
        view, spacing = reorient_to_canonical(np.broadcast_to(0, shape), affine)
        order = get_working_order(slice_axis)
        return cls(
            image, affine, order, tuple(view.shape[a] for a in order), tuple(spacing[a] for a in order)
        )

    def to_working_order(self, array: np.ndarray) -> np.ndarray:
        """An image or a label as (C, D, H, W)."""
        array = array.reshape(*(*self.image.spatial_shape, 1)[:3], -1)
        return reorient_to_canonical(array, self.affine)[0].transpose(3, *self.order)

    def to_file_order(self, array: np.ndarray) -> np.ndarray:
        """(C, D, H, W) as (C, *the file's own axes)."""
        canonical = np.moveaxis(array, 0, -1).transpose(*np.argsort(self.order), 3)
        native = np.moveaxis(reorient_from_canonical(canonical, self.affine), -1, 0)
        return native.reshape(-1, *self.image.spatial_shape)
