"""Padding and isolated extreme voxels, which are replaced before resampling can spread them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from freqseg.data.normalise import compute_inlier_bounds
from freqseg.spectral.order_statistics import SAMPLE_SIZE, get_quantile, get_sample_indices

MAX_ISOLATED_VOXELS = 8  # more extreme voxels than this may be a structure, such as a PET lesion


def sample_voxels(volume: np.ndarray, sample_size: int = SAMPLE_SIZE) -> np.ndarray:
    """(..., D, H, W) of any type and memory layout to (..., n) in float32."""
    shape = volume.shape[-3:]
    indices = get_sample_indices(int(np.prod(shape)), sample_size).numpy()
    return volume[..., *np.unravel_index(indices, shape)].astype(np.float32)


def remove_outliers(channels: np.ndarray, padding_value: float | None, min_value: float = 0) -> np.ndarray:
    """(C, D, H, W) without padding and isolated outliers. The input is returned if it has none.

    Padding becomes the lowest other intensity, or `min_value` if that is lower.
    """
    volumes = list(channels)
    cleaned = [_clip_isolated(_fill_padding(volume, padding_value, min_value)) for volume in volumes]
    if all(new is old for new, old in zip(cleaned, volumes, strict=True)):
        return channels
    return cleaned[0][None] if len(cleaned) == 1 else np.stack(cleaned)


def find_padding(sample: Tensor, padding_value: float | None, min_value: float) -> tuple[Tensor, Tensor]:
    """Return the padding's intensity and its replacement, which are equal if the (n,) `sample` has none."""
    value = sample.amin(0, keepdim=True) if padding_value is None else sample.new_full((1,), padding_value)
    others = sample.masked_fill(sample == value, torch.inf).sort().values
    count = (sample != value).sum(0, keepdim=True)
    low, high = get_quantile(others, 0.005, count), get_quantile(others, 0.995, count)
    # A declared value may also occur in tissue. An undeclared one must lie far below all tissue.
    if padding_value is None:
        is_padding = (value < 0) & (low - value > (high - low) / 2)
    else:
        is_padding = (value < low) | (value > high)
    fill_value = low.clamp(max=min_value)
    is_padding &= (count > 0) & (count < sample.shape[0]) & ((value < fill_value) | (value > low))
    return value, fill_value.where(is_padding, value)


def find_clip_bounds(values: Tensor, sorted_sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inlier bounds of (n,) `values`, widened so that at most `MAX_ISOLATED_VOXELS` lie beyond."""
    low, high = compute_inlier_bounds(sorted_sample)
    count = torch.sym_min(values.shape[0], MAX_ISOLATED_VOXELS + 1)
    return low.minimum(values.topk(count, largest=False).values.max()), high.maximum(
        values.topk(count).values.min()
    )


def _fill_padding(volume: np.ndarray, padding_value: float | None, min_value: float) -> np.ndarray:
    sample = sample_voxels(volume)
    if padding_value is None and sample.min() >= 0:
        return volume
    value, fill_value = map(float, find_padding(torch.from_numpy(sample), padding_value, min_value))
    return (
        volume if value == fill_value else np.where(volume == value, _cast(fill_value, volume.dtype), volume)
    )


def _clip_isolated(volume: np.ndarray) -> np.ndarray:
    sorted_sample = torch.from_numpy(np.sort(sample_voxels(volume)))
    low, high = map(float, compute_inlier_bounds(sorted_sample))
    min_value, max_value = float(volume.min()), float(volume.max())
    if low <= min_value and max_value <= high:
        return volume
    # The outliers and a few inliers give the same bounds as the whole volume, without copying it.
    outliers = torch.from_numpy(volume[(volume < low) | (volume > high)].astype(np.float32))
    inliers = get_quantile(sorted_sample, 0.5).expand(MAX_ISOLATED_VOXELS + 1)
    low, high = map(float, find_clip_bounds(torch.cat([outliers, inliers]), sorted_sample))
    return volume.clip(_cast(max(low, min_value), volume.dtype), _cast(min(high, max_value), volume.dtype))


def _cast(value: float, dtype: np.dtype) -> Any:
    return dtype.type(max(value, 0) if dtype.kind == "u" else value)
