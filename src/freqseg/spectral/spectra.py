"""Radially averaged amplitude spectra."""

from typing import NamedTuple

import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.spectral.grids import (
    PerAxis,
    compute_magnitude,
    compute_multiplicity,
    frequency_axes,
    get_spatial_shape,
    get_working_dtype,
    radial_frequency,
)


class RadialSpectrum(NamedTuple):
    frequency: Tensor  # (bins,), the centre of each ring
    amplitude: Tensor  # (B, C, bins); NaN where a ring holds no frequency


def radial_spectrum(
    images: Tensor, bins: int = 64, *, spacing: PerAxis | None = None, max_frequency: float | None = None
) -> RadialSpectrum:
    """Return the mean amplitude in equal rings of frequency (the LRFS paper's Fig. 3).

    Frequency is the k of `radial_frequency`, or cycles per mm given `spacing`. The rings end at
    `max_frequency`: by default 1 for k, or the highest frequency present. Set it to compare scanners.
    The transform is orthonormal, so white noise has the same level at any image size.
    """
    shape, device = get_spatial_shape(images), images.device
    if bins < 1 or (max_frequency is not None and max_frequency <= 0):
        raise FreqsegError(f"bins and max_frequency must be positive, not {bins} and {max_frequency}.")
    if spacing is None:
        frequency, upper_limit = radial_frequency(shape, device=device), max_frequency or 1.0
    else:
        frequency = compute_magnitude(frequency_axes(shape, spacing, device=device))
        upper_limit = max_frequency or float(frequency.max()) or 1.0
    position = frequency.flatten() * (bins / upper_limit)
    # Rings include their lower edge, and the last its upper edge too. An overflow ring takes the rest.
    ring = torch.where(position > bins * (1 + 1e-6), bins, (position * (1 + 1e-6)).long().clamp(max=bins - 1))
    spectrum = torch.fft.rfftn(
        images.to(get_working_dtype(images)), dim=tuple(range(2, images.ndim)), norm="ortho"
    )
    counts = compute_multiplicity(shape, device=device).expand_as(frequency).flatten().to(spectrum.real.dtype)
    totals = counts.new_zeros(*images.shape[:2], bins + 1).index_add(
        2, ring, spectrum.abs().flatten(2) * counts
    )
    ring_sizes = counts.new_zeros(bins + 1).index_add(0, ring, counts)
    centres = (torch.arange(bins, device=device) + 0.5) * (upper_limit / bins)
    return RadialSpectrum(centres, totals[..., :bins] / ring_sizes[:bins])
