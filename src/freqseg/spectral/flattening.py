"""Intensity flattening: removing the lowest frequencies, where coil shading and illumination are."""

from collections.abc import Sequence
from math import ceil, prod
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from freqseg.errors import FreqsegError
from freqseg.spectral.gaussian import apply_gaussian_low_pass
from freqseg.spectral.grids import PerAxis, get_spatial_shape, get_working_dtype
from freqseg.spectral.order_statistics import get_quantile, sort_sample

FLOOR = 0.2  # of the typical level, added so that dark or flat regions do not amplify their noise
OUTPUT_SCALE = 0.8  # gives roughly unit variance
EPSILON = 1e-6
CHUNK_SIZE = 256


def flatten_intensity(images: Tensor, sigma: PerAxis = 16) -> Tensor:
    """Remove smooth shading, gain and offset from each sample and channel of (B, C, *spatial) images.

    With x = log(image) and G a Gaussian low-pass, the result is d / G(|d|), where d = x − G(x). The logarithm
    turns multiplicative shading into a sum, which the high-pass removes. Absolute brightness and colour are
    removed too. Apply it to whole images, before cropping patches, in training and in prediction alike.

    >>> images = 1 + torch.rand(2, 1, 32, 32)
    >>> torch.allclose(flatten_intensity(images), flatten_intensity(50 * images + 7), atol=1e-3)
    True

    Args:
        sigma: The standard deviation of G in voxels: one value, or one for each axis. 0 skips an axis.
    """
    shape = get_spatial_shape(images)
    sigmas = torch.as_tensor(sigma, dtype=torch.float64).flatten().tolist()
    sigmas *= len(shape) if len(sigmas) == 1 else 1
    if len(sigmas) != len(shape) or not (all(0 <= value < torch.inf for value in sigmas) and any(sigmas)):
        raise FreqsegError(f"sigma must be 1 or {len(shape)} values >= 0, not all 0, got {sigma}.")
    with torch.autocast(images.device.type, enabled=False):
        flattened = apply_flattening(images.to(get_working_dtype(images)), sigmas)
    return flattened.to(images.dtype) if images.is_floating_point() else flattened


def apply_flattening(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    """`flatten_intensity` for float images and one valid sigma per axis. It exports with symbolic shapes."""
    detail = _compute_logarithm(images)
    detail -= smooth_images(detail, sigmas)
    contrast = smooth_images(detail.abs(), sigmas)
    contrast += FLOOR * contrast.mean(tuple(range(2, images.ndim)), keepdim=True) + EPSILON
    return contrast.pow_(-1).mul_(detail).mul_(OUTPUT_SCALE)


def _compute_logarithm(images: Tensor) -> Tensor:
    """Of the intensity above the black level, relative to the median of the voxels that are above it."""
    rows = images.flatten(2)
    sample = sort_sample(rows)
    black_level = get_quantile(sample, 0.005)
    last_index = sample.shape[-1] - 1
    median_index = ((sample <= black_level).sum(-1, keepdim=True) + last_index) // 2
    level = sample.gather(-1, median_index) - black_level
    # Resampling leaves rounding noise in a constant image, which must not be amplified.
    is_constant = level <= 10 * EPSILON * black_level.abs()
    scale = is_constant.logical_not() / (FLOOR * level.masked_fill(is_constant, 1))
    return (rows - black_level).clamp_(min=0).mul_(scale).log1p_().view(images.shape)


def smooth_images(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    """The Gaussian low-pass, computed at three samples per sigma, which hold all that it passes."""
    sizes = images.shape[2:]
    axes = [(axis, sizes[axis], sigma) for axis, sigma in enumerate(sigmas) if sigma]
    for axis, size, sigma in axes:
        coarse_size = cast(int, torch.sym_min(size, ceil(3 * size / sigma)))
        images = _resize_axis(images, 2 + axis, coarse_size, antialias=True)
    for axis, size, sigma in reversed(axes):
        coarse = images.movedim(2 + axis, -1)
        images = _smooth_last_axis(coarse, sigma * coarse.shape[-1] / size).movedim(-1, 2 + axis)
    for axis, size, _ in reversed(axes):
        images = _resize_axis(images, 2 + axis, size, antialias=False)
    return images


def _smooth_last_axis(images: Tensor, sigma: float) -> Tensor:
    """`apply_gaussian_low_pass` in overlapping chunks, since its time is quadratic in the axis length."""
    size = images.shape[-1]
    if torch.compiler.is_exporting() or size <= CHUNK_SIZE:
        return apply_gaussian_low_pass(images, [sigma])
    margin, chunks = ceil(8 * sigma), []
    for start in range(0, size, CHUNK_SIZE):
        offset = min(start, margin)
        smoothed = apply_gaussian_low_pass(images[..., start - offset : start + CHUNK_SIZE + margin], [sigma])
        chunks.append(smoothed[..., offset : offset + CHUNK_SIZE])
    return torch.cat(chunks, -1)


def _resize_axis(images: Tensor, axis: int, size: int, *, antialias: bool) -> Tensor:
    """Linear. `interpolate` antialiases only 2-D images, so the other axes are merged."""
    before, old_size, after = images.shape[:axis], images.shape[axis], images.shape[axis + 1 :]
    planes = images.reshape(1, prod(before), old_size, prod(after))
    resized = functional.interpolate(planes, (size, prod(after)), mode="bilinear", antialias=antialias)
    return resized.view(*before, size, *after)
