"""Linear filters on (B, C, *spatial) batches. They treat images as periodic, as the transform does."""

import math

import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.spectral.bands import Band
from freqseg.spectral.grids import get_spatial_shape, get_working_dtype, radial_frequency


def apply_gain(images: Tensor, gain: Tensor) -> Tensor:
    """Multiply the spectrum by a real gain that broadcasts to the rfftn layout, (B, C, ..., n // 2 + 1).

    Computes in at least float32. Floating-point images keep their dtype; others become float32.
    """
    shape = get_spatial_shape(images)
    spectrum_shape = (*images.shape[:-1], shape[-1] // 2 + 1)
    if gain.ndim > len(spectrum_shape) or any(
        size not in (1, expected)
        for size, expected in zip(gain.shape[::-1], spectrum_shape[::-1], strict=False)
    ):
        raise FreqsegError(f"A gain of shape {tuple(gain.shape)} does not broadcast to {spectrum_shape}.")
    dtype, dims = get_working_dtype(images), tuple(range(2, images.ndim))
    spectrum = torch.fft.rfftn(images.to(dtype), dim=dims) * gain.to(images.device, dtype)
    filtered = torch.fft.irfftn(spectrum, s=shape, dim=dims)
    return filtered.to(images.dtype) if images.is_floating_point() else filtered


def band_pass(images: Tensor, low: float, high: float) -> Tensor:
    """Keep the frequencies with low ≤ k < high, for k as in `radial_frequency`."""
    if not 0 <= low < high:
        raise FreqsegError(f"No frequency lies in {low} ≤ k < {high}; k runs from 0 to 1.")
    # The factor keeps a bin that lies exactly on a cutoff from rounding to below it.
    k = radial_frequency(get_spatial_shape(images), device=images.device) * (1 + 5e-7)
    return apply_gain(images, (k >= low) & (k < high))


def low_pass(images: Tensor, cutoff: float) -> Tensor:
    """Remove the frequencies with k ≥ cutoff: the LRFS paper's HFR (Arslan, Guo and Li, 2024, Eq. 2)."""
    return band_pass(images, 0, cutoff)


def high_pass(images: Tensor, cutoff: float) -> Tensor:
    """Keep exactly the frequencies that `low_pass` removes."""
    return band_pass(images, cutoff, math.inf)


def band_filter(images: Tensor, band: Band) -> Tensor:
    """Return the real part of the images reconstructed from one of the Fourier loss's bands."""
    return apply_gain(images, band.compute_gain(get_spatial_shape(images)))
