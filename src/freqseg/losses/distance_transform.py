"""An exact Euclidean distance transform in O(N log n), for N voxels and axes of size n.

It is written in torch, with no data-dependent shape or branch, so that it stays on the device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# On a CPU, lines are processed in chunks of about this many values, so that temporaries stay in the cache.
CPU_CHUNK_SIZE = 2**17


def compute_squared_distances(regions: Tensor, spacing: Sequence[float]) -> Tensor:
    """Return each voxel's squared distance to the nearest voxel of the opposite value, or inf if none.

    `regions` is boolean, and its last `len(spacing)` axes are spatial. One transform serves both values:
    along a line, a candidate beyond a change of value is never nearer than that change.
    """
    squared = None
    # The first axis needs no lower envelope, so it is the longest.
    for axis in sorted(range(-len(spacing), 0), key=lambda axis: -regions.shape[axis]):
        lines, step = regions.movedim(axis, -1), spacing[axis]
        size = lines.shape[-1]
        chunk_size = max(1, CPU_CHUNK_SIZE // size) if regions.is_cpu else lines.numel()
        chunks = [_measure_along_lines(chunk, step) for chunk in lines.reshape(-1, size).split(chunk_size)]
        if squared is not None:
            costs = squared.movedim(axis, -1).reshape(-1, size).contiguous().split(chunk_size)
            chunks = [
                torch.minimum(chunk, _compute_lower_envelope(cost, step))
                for chunk, cost in zip(chunks, costs, strict=True)
            ]
        squared = torch.cat(chunks).view(lines.shape).movedim(-1, axis)
    assert squared is not None
    return squared


def _measure_along_lines(lines: Tensor, step: float) -> Tensor:
    """Return the squared distance to the nearest opposite value within each row of `lines`."""
    index = torch.arange(lines.shape[1], device=lines.device, dtype=torch.float32)
    is_change = lines[:, 1:] != lines[:, :-1]
    previous = functional.pad(torch.where(is_change, index[:-1], -math.inf), (1, 0), value=-math.inf)
    following = functional.pad(torch.where(is_change, index[1:], math.inf), (0, 1), value=math.inf)
    previous, following = previous.cummax(1).values, following.flip(1).cummin(1).values.flip(1)
    return (torch.minimum(index - previous, following - index) * step).square()


def _compute_lower_envelope(costs: Tensor, step: float) -> Tensor:
    """Return min over j of costs[:, j] + (step · (i − j))² for each i, by divide and conquer.

    The minimising j is non-decreasing in i. Each level solves the positions i midway between those already
    solved, whose minimisers split the row into one segment of candidates j for each new position.
    """
    size = costs.shape[1]
    index = torch.arange(size, device=costs.device)
    coordinate = index.float()
    last_index = torch.full_like(costs[:, :1], size - 1, dtype=torch.long)
    minimisers = last_index[:, :0]  # of the positions i with (i + 1) % (2 * stride) == 0

    def encode_candidates(cost: Tensor, offset: Tensor, candidate: Tensor) -> Tensor:
        # Non-negative floats sort as their bit patterns do, so one integer minimum also gives the argmin.
        total = torch.addcmul(cost, offset, offset, value=step**2)
        return torch.add(candidate, total.view(torch.int32), alpha=1 << 32)

    for stride in (1 << level for level in reversed(range(size.bit_length()))):
        segment_starts = torch.zeros_like(costs, dtype=torch.long)
        segment = segment_starts.scatter_add(1, minimisers, torch.ones_like(minimisers)).cumsum(1)
        offset = torch.add((stride - 1) - coordinate, segment.float(), alpha=2 * stride)
        # A segment's upper bound starts the next segment, so it is evaluated separately.
        bounds = torch.cat([minimisers, last_index], 1)
        positions = coordinate[: bounds.shape[1]] * (2 * stride) + (stride - 1)
        best = encode_candidates(costs.gather(1, bounds), positions - bounds, bounds)
        best = best.scatter_reduce(1, segment, encode_candidates(costs, offset, index), "amin")
        minimisers = torch.stack([best & 0xFFFFFFFF, bounds], 2).flatten(1)[:, : size // stride]
    return costs.gather(1, minimisers) + ((index - minimisers).float() * step).square()
