"""Antialiased linear resampling between grids that cover the same field of view, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

type Box = tuple[slice, ...]

MAX_TILE_VALUES = 1 << 22  # float32 values processed at a time
BLOCK_SIZE = 64  # target indices per block of the interpolation matrix
FULL_BOX: Box = (slice(None),) * 3


def _compute_weights(source: Tensor, target: Tensor, source_size: int, target_size: int) -> Tensor:
    """Return the (len(target), len(source)) interpolation matrix for integer voxel indices.

    The triangular kernel widens when downsampling. `source` must cover its support for each target index.
    """
    distance = ((2 * target[:, None] + 1) * source_size - (2 * source + 1) * target_size).abs()
    weights = (2 * max(source_size, target_size) - distance).clamp(min=0).float()
    return weights / weights.sum(1, keepdim=True)


def _find_support(span: slice, size: int, other_size: int) -> slice:
    """Return the indices of the other grid that share a nonzero weight with `span`, in either direction."""
    start, stop, _ = span.indices(size)
    radius = 2 * max(size, other_size)
    first = ((2 * start + 1) * other_size - radius - size) // (2 * size) + 1
    last = ((2 * stop - 1) * other_size + radius - size - 1) // (2 * size)
    return slice(max(0, first), min(other_size, last + 1))


@lru_cache(maxsize=32)
def _get_blocks(source_size: int, target_size: int, target: slice) -> list[tuple[slice, Tensor]]:
    """Return the matrix's nonzero band, as source spans relative to the support of `target` with weights."""
    offset, blocks = _find_support(target, target_size, source_size).start, []
    for rows in _split_span(target, BLOCK_SIZE):
        columns = _find_support(rows, target_size, source_size)
        indices = torch.arange(columns.start, columns.stop), torch.arange(rows.start, rows.stop)
        weights = _compute_weights(*indices, source_size, target_size)
        blocks.append((slice(columns.start - offset, columns.stop - offset), weights))
    return blocks


@dataclass(frozen=True)
class Tile:
    """A box of the target grid, and the box of the source grid that it is interpolated from."""

    source_shape: Sequence[int]
    target_shape: Sequence[int]
    target: Box

    @property
    def source(self) -> Box:
        return tuple(map(_find_support, self.target, self.target_shape, self.source_shape, strict=True))

    def resize(self, values: Tensor | np.ndarray) -> Tensor:
        """Map (C, *source) of any dtype to (C, *target) in float32, which may share memory with `values`.

        `F.interpolate` does not antialias in 3-D, and is slower than these matrix products.
        """
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.array(values, np.float32, order="C"))
        values = values.float()
        for axis, (source_size, target_size, span) in enumerate(
            zip(self.source_shape, self.target_shape, self.target, strict=True), 1
        ):
            if source_size != target_size:
                values = _apply_blocks(values, axis, _get_blocks(source_size, target_size, span))
        return values


def _apply_blocks(values: Tensor, axis: int, blocks: Sequence[tuple[slice, Tensor]]) -> Tensor:
    if axis == values.ndim - 1:
        matrix = values.flatten(0, -2)
        chunks = [matrix[:, span] @ weights.T for span, weights in blocks]
    else:
        matrices = values.flatten(axis + 1).flatten(0, axis - 1)
        chunks = [weights @ matrices[:, span] for span, weights in blocks]
    result = torch.cat(chunks, 1) if len(chunks) > 1 else chunks[0]
    return result.view(*values.shape[:axis], -1, *values.shape[axis + 1 :])


def iterate_tiles(
    source_shape: Sequence[int], target_shape: Sequence[int], channel_count: int, source_box: Box = FULL_BOX
) -> Iterator[Tile]:
    """Yield tiles of bounded size that cover the target voxels to which `source_box` contributes."""
    target_box = tuple(map(_find_support, source_box, source_shape, target_shape, strict=True))
    reduction = prod(
        max(1, source / target) for source, target in zip(source_shape, target_shape, strict=True)
    )
    for box in split_box(target_box, int(MAX_TILE_VALUES / (channel_count * reduction))):
        yield Tile(source_shape, target_shape, box)


def split_box(box: Box, max_voxel_count: int) -> Iterator[Box]:
    """Yield boxes that partition `box`, whose bounds are explicit. The leading axes are divided first."""
    sizes = [span.stop - span.start for span in box]
    steps = [max(1, max_voxel_count // prod(sizes[axis + 1 :])) for axis in range(len(box))]
    return product(*map(_split_span, box, steps, strict=True))


def _split_span(span: slice, step: int) -> list[slice]:
    return [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]


def shift_box(box: Box, origin: Box, sign: int = 1) -> Box:
    """Convert `box` from coordinates within `origin` to global ones, or back if `sign` is -1."""
    return tuple(
        slice(span.start + sign * offset.start, span.stop + sign * offset.start)
        for span, offset in zip(box, origin, strict=True)
    )


def resize(volume: Tensor | np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resize (C, D, H, W) of any dtype to `shape`, as a new float32 tensor."""
    resized = torch.empty(len(volume), *shape)
    for tile in iterate_tiles(volume.shape[1:], shape, len(volume)):
        resized[:, *tile.target] = tile.resize(volume[:, *tile.source])
    return resized


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Resize (D, H, W) uint8 class indices, assigning each voxel to the class with the largest coverage."""
    if labels.shape == tuple(shape):
        return torch.from_numpy(labels.copy())
    resized = torch.zeros(*shape, dtype=torch.uint8)
    if (foreground_box := find_bounding_box(labels)) is None:
        return resized
    max_coverage = torch.empty(*shape)
    for tile in iterate_tiles(labels.shape, shape, 1, foreground_box):
        max_coverage[tile.target] = tile.resize(labels[None, *tile.source] == 0)[0]
    for index, box in enumerate(ndimage.find_objects(labels[foreground_box]), 1):
        for tile in iterate_tiles(labels.shape, shape, 1, shift_box(box, foreground_box)) if box else ():
            coverage, previous = (
                tile.resize(labels[None, *tile.source] == index)[0],
                max_coverage[tile.target],
            )
            resized[tile.target].masked_fill_(coverage > previous, index)
            torch.maximum(previous, coverage, out=previous)
    return resized


def find_bounding_box(labels: np.ndarray) -> Box | None:
    """Return the smallest box that contains the nonzero voxels of (D, H, W), if there are any."""
    if not (depths := np.flatnonzero(labels.max((1, 2)))).size:
        return None
    plane = labels[depths[0] : depths[-1] + 1].max(0)
    indices = depths, np.flatnonzero(plane.max(1)), np.flatnonzero(plane.max(0))
    return tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in indices)
