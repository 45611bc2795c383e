"""The size of a voxel, and the volume of each class of a mask."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from freqseg import io
from freqseg.metrics.overlap import count_overlaps


class VoxelSize(NamedTuple):
    """The volume of one voxel in mL, or its area in mm² if the grid is a plane. Without a spacing, 1."""

    size: float
    unit: str

    @classmethod
    def from_grid(cls, shape: Sequence[int], axes: np.ndarray | None) -> Self:
        """Column `i` of `axes` is the step along array axis `i`, in mm."""
        indices = [axis for axis, length in enumerate(shape) if length > 1]
        if axes is None:
            return cls(1.0, "voxels" if len(indices) == 3 else "pixels")
        steps = axes[:, indices]
        size = float(np.sqrt(np.linalg.det(steps.T @ steps)))  # Exact for the sheared grid of a gantry tilt.
        return cls(size / 1000, "mL") if len(indices) == 3 else cls(size, "mm²")

    @classmethod
    def from_image(cls, image: io.Image) -> Self:
        return cls.from_grid(image.spatial_shape, image.affine[:3, :3] if image.has_spacing else None)


class ClassVolume(NamedTuple):
    """`touches_edge`: the class reaches the first or last plane of an axis, so it may extend beyond it."""

    volume: float
    touches_edge: bool


def measure_volumes(
    mask: np.ndarray, classes: Mapping[str, Collection[int]], voxel_size: float
) -> dict[str, ClassVolume]:
    """Return the volume of each class, which consists of the voxels that have any of its values."""
    counts = count_overlaps(mask, mask)
    faces = [np.moveaxis(mask, a, 0)[end] for a in range(mask.ndim) if mask.shape[a] > 1 for end in (0, -1)]
    edge_values = {value for face in faces for value in io.find_label_values(face)}
    return {
        name: ClassVolume(
            voxel_size * sum(counts[value].predicted for value in values if value in counts),
            not edge_values.isdisjoint(values),
        )
        for name, values in classes.items()
    }
