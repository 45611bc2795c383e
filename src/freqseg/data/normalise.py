"""Intensity normalisation with robust statistics. Each function overwrites its tensor, to save memory."""

import torch
from torch import Tensor

from freqseg.spectral.order_statistics import get_quantile, sort_sample

EPSILON = 1e-6
OUTLIER_FRACTION = 0.001  # at each end of the histogram
OUTLIER_MARGIN = 2  # beyond those quantiles, in multiples of the range between them
MIN_BACKGROUND_FRACTION = 0.1
BACKGROUND_TOLERANCE = 1e-3  # of the intensity range


def compute_inlier_bounds(sorted_sample: Tensor) -> tuple[Tensor, Tensor]:
    """Intensities outside these bounds are outliers. Nearly constant images have none."""
    low, high = _get_robust_range(sorted_sample)
    margin = (OUTLIER_MARGIN * (high - low)).masked_fill(high - low <= EPSILON * high.abs(), torch.inf)
    return low - margin, high + margin


def _get_robust_range(sorted_sample: Tensor) -> tuple[Tensor, Tensor]:
    return get_quantile(sorted_sample, OUTLIER_FRACTION), get_quantile(sorted_sample, 1 - OUTLIER_FRACTION)


def _sample_winsorised(rows: Tensor) -> Tensor:
    sample = sort_sample(rows)
    return sample.clamp(*compute_inlier_bounds(sample))


def find_background(sorted_sample: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of the constant value around a stripped or padded volume, or else of its lowest value.

    It extends to −inf if tissue lies above it, since cubic resampling undershoots next to the cut edge.
    """
    low, high = _get_robust_range(sorted_sample)
    tolerance = BACKGROUND_TOLERANCE * (high - low)
    sample_size = sorted_sample.shape[0]
    run_length = torch.sym_max(1, sample_size // round(1 / MIN_BACKGROUND_FRACTION))
    starts = torch.arange(sample_size - run_length + 1)
    width, index = (sorted_sample[starts + run_length - 1] - sorted_sample[starts]).min(0, keepdim=True)
    value = torch.where(width <= tolerance, sorted_sample[index] + width / 2, low)
    below_count, above_count = (
        (sorted_sample < value - tolerance).sum(),
        (sorted_sample > value + tolerance).sum(),
    )
    return (value - tolerance).masked_fill(2 * below_count <= above_count, -torch.inf), value + tolerance


def apply_z_score(rows: Tensor) -> Tensor:
    """Standardise each row of (..., n)."""
    sample = _sample_winsorised(rows)
    return _standardise(rows, sample, torch.ones_like(sample))


def apply_masked_z_score(values: Tensor) -> Tensor:
    """Standardise (n,) values outside the background. The background becomes 0."""
    sample = _sample_winsorised(values)
    low, high = find_background(sample)
    is_background = (values >= low) & (values <= high)
    weights = ((sample < low) | (sample > high)).to(sample.dtype)
    return _standardise(values, sample, weights).masked_fill_(is_background, 0)


def _standardise(rows: Tensor, sample: Tensor, weights: Tensor) -> Tensor:
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
    mean = (sample * weights).sum(-1, keepdim=True)
    std = ((sample - mean).square() * weights).sum(-1, keepdim=True).sqrt()
    # Resampling leaves rounding noise in a constant image, which must not be amplified.
    return rows.sub_(mean).div_(std.masked_fill(std <= 10 * EPSILON * mean.abs(), torch.inf))


def scale_to_unit_range(values: Tensor) -> Tensor:
    """Map (n,) values to [0, 1]. A few extreme voxels saturate instead of setting the range."""
    sample = sort_sample(values)
    low, high = _get_robust_range(sample)
    is_sparse = high <= low
    low, high = torch.where(is_sparse, sample[:1], low), torch.where(is_sparse, sample[-1:], high)
    return (
        values.sub_(low)
        .div_((high - low).masked_fill(high - low <= 10 * EPSILON * low.abs(), torch.inf))
        .clamp_(0, 1)
    )


def divide_by_median(values: Tensor) -> Tensor:
    """Remove the gain of (n,) positive values, and keep the ratios between tissues."""
    median = get_quantile(sort_sample(values), 0.5)
    return values.div_(median.masked_fill(median <= 0, 1))
