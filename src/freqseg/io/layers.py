"""Packing of possibly overlapping structures into layers of label values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from freqseg.io.image import validate_shape


@dataclass(frozen=True, eq=False)
class Region:
    """A boolean `mask` for the voxels `array[index]`. A structure is a sequence of regions."""

    index: tuple[slice | int, ...]
    mask: np.ndarray

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Crop `mask` to its bounding box."""
        box = find_bounding_box(mask)
        return cls(box, mask[box].copy())


def find_bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the slices that enclose the nonzero voxels. They are empty for an empty mask."""
    axes = range(mask.ndim)
    occupied = (np.flatnonzero(mask.any(axis=tuple(a for a in axes if a != axis))) for axis in axes)
    return tuple(slice(indices[0], indices[-1] + 1) if indices.size else slice(0, 0) for indices in occupied)


def pack_layers(
    path: Path, shape: tuple[int, ...], values: Sequence[int], structures: Iterable[Sequence[Region]]
) -> np.ndarray:
    """Write each structure's value into the first layer where it overlaps no other.

    Returns:
        An array of `shape`, with a trailing layer axis only if structures overlap.
    """
    dtype = np.min_scalar_type(max(values, default=0))
    layers = [np.zeros(shape, dtype, order="F")]
    for value, regions in zip(values, structures, strict=True):
        for layer in layers:
            if not any(layer[region.index][region.mask].any() for region in regions):
                break
        else:
            validate_shape(path, (*shape, len(layers) + 1))
            layers.append(layer := np.zeros(shape, dtype, order="F"))
        for region in regions:
            layer[region.index][region.mask] = value
    return layers[0] if len(layers) == 1 else np.stack([layer.T for layer in layers]).T
