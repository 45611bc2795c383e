"""Order statistics of large tensors, from a sample of bounded size.

Nothing here branches on a size, so that it can be exported with symbolic shapes.
"""

import torch
from torch import Tensor

SAMPLE_SIZE = 50_000
_GOLDEN_RATIO = round(0.6180339887498949 * 2**31)  # fixed point: not every device has float64
_POSITION_SCALE = 10**6  # fixed point too


def get_sample_indices(size: int, sample_size: int, device: torch.device | None = None) -> Tensor:
    """Every index below `size`, or `sample_size` low-discrepancy ones: a stride could alias with a row."""
    indices = torch.arange(torch.sym_min(size, sample_size), device=device)
    scattered = indices * _GOLDEN_RATIO % 2**31 * size // 2**31
    return indices.where(indices.new_full((1,), size) <= sample_size, scattered)


def sort_sample(rows: Tensor, sample_size: int = SAMPLE_SIZE) -> Tensor:
    """(..., n) to (..., at most `sample_size`), ascending."""
    return rows.index_select(-1, get_sample_indices(rows.shape[-1], sample_size, rows.device)).sort().values


def get_quantile(sorted_sample: Tensor, fraction: float, count: Tensor | None = None) -> Tensor:
    """(..., n) to (..., 1), interpolated linearly. `count`, of shape (1,), selects the lowest values only."""
    if count is None:
        count = torch.full((1,), sorted_sample.shape[-1], device=sorted_sample.device)
    last_index = (count - 1).clamp(min=0)
    position = last_index * round(fraction * _POSITION_SCALE)
    index = position // _POSITION_SCALE
    lower, upper = (sorted_sample.index_select(-1, i) for i in (index, last_index.minimum(index + 1)))
    return lower.lerp(upper, (position % _POSITION_SCALE).to(lower.dtype) / _POSITION_SCALE)
