"""The in-plane energy that the Fourier loss's low bands retain of a label or an error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freqseg.analysis.views import compute_foreground_mask
from freqseg.inference.image_features import sample_slices
from freqseg.spectral import Band, band_filter

DIVISORS = (2, 4, 8, 16)


def filter_low_band(slices: Tensor, divisor: int) -> Tensor:
    """Reconstruct (N, H, W) slices from the band of `FourierLoss(band="low", divisor=divisor)`."""
    return band_filter(slices[None].float(), Band("low", divisor))[0]


def compute_energy_fractions(slices: Tensor) -> np.ndarray:
    """Return the fraction of the energy of (N, H, W) slices that each of `DIVISORS` retains."""
    total = slices.float().square().sum()
    return np.array([float(filter_low_band(slices, divisor).square().sum() / total) for divisor in DIVISORS])


def compute_class_energy_fractions(labels: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """Return the mean energy fractions of (D, H, W) labels by class index, on slices with the class."""
    fractions: dict[int, list[np.ndarray]] = {}
    for label in labels:
        for index in np.unique(label[compute_foreground_mask(label)]).tolist():
            mask = label == index
            slices = sample_slices(mask[None, mask.any((1, 2))])[0]
            fractions.setdefault(index, []).append(compute_energy_fractions(slices))
    return {index: np.mean(fractions[index], 0) for index in sorted(fractions)}


def compute_centred_amplitude(plane: Tensor) -> Tensor:
    """Return the amplitude spectrum of an (H, W) plane, with frequency zero at the centre."""
    return torch.fft.fftshift(torch.fft.fft2(plane.float()).abs())
