"""Random numbers shaped like a (B, C, *spatial) batch, from torch's generator for its device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def sample_uniform(like: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """One value per sample, or per sample and channel."""
    return like.new_empty(len(like), channels, *[1] * (like.ndim - 2)).uniform_(low, high)


def sample_bernoulli_mask(like: Tensor, probability: float) -> Tensor:
    """1 for the samples that are selected, and 0 for the others."""
    return (sample_uniform(like, 0, 1) < probability).to(like.dtype)


def sample_smooth_field(
    batch: int, channels: int, shape: Sequence[int], cells: Sequence[int], device: torch.device
) -> Tensor:
    """Standard normal values at `cells` points along each axis, interpolated to (batch, channels, *shape)."""
    field = torch.randn(batch, channels, *cells, device=device)
    for axis, (size, count) in enumerate(zip(shape, cells, strict=True), 2):
        # One small matrix per axis is several times faster than trilinear interpolation.
        weights = functional.interpolate(torch.eye(count, device=device)[None], size, mode="linear")[0]
        field = (field.movedim(axis, -1) @ weights).movedim(-1, axis)
    return field.contiguous()
