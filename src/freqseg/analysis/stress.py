"""Perturbations that simulate another scanner, applied in-plane and before normalisation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freqseg.analysis.validation_crop import ValidationCrop
from freqseg.data.resample import resize
from freqseg.metrics.encoded import compute_class_dice
from freqseg.spectral.gaussian import apply_gaussian_low_pass

SEVERITIES = ("mild", "moderate", "severe")
_SPATIAL_AXES = (1, 2, 3)


def add_noise(volume: Tensor, relative_std: float) -> Tensor:
    noise = torch.randn(volume.shape, generator=torch.Generator().manual_seed(0))
    return volume + noise * (relative_std * volume.std(_SPATIAL_AXES, keepdim=True))


def apply_blur(volume: Tensor, sigma: float) -> Tensor:
    return apply_gaussian_low_pass(volume, (sigma, sigma))


def reduce_resolution(volume: Tensor, factor: float) -> Tensor:
    depth, *sizes = volume.shape[1:]
    return resize(
        resize(volume, (depth, *(max(1, round(size / factor)) for size in sizes))), volume.shape[1:]
    )


def apply_bias_field(volume: Tensor, ratio: float) -> Tensor:
    """Multiply by a smooth field whose maximum is `ratio` times its minimum."""
    control_points = torch.randn(1, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    field = apply_blur(resize(control_points, (1, *volume.shape[2:])), max(volume.shape[2:]) / 12)
    minimum = volume.amin(_SPATIAL_AXES, keepdim=True)
    return minimum + (volume - minimum) * ratio ** ((field - field.mean()) / (field.max() - field.min()))


def apply_gamma(volume: Tensor, gamma: float) -> Tensor:
    """Apply a power law whose fixed points are the minimum and the mean intensity."""
    minimum = volume.amin(_SPATIAL_AXES, keepdim=True)
    scale = (volume - minimum).mean(_SPATIAL_AXES, keepdim=True).clamp(min=1e-9)
    return minimum + scale * ((volume - minimum) / scale) ** gamma


class Perturbation(NamedTuple):
    apply: Callable[[Tensor, float], Tensor]
    levels: tuple[float, float, float]  # One for each of `SEVERITIES`.
    unit: str


PERTURBATIONS = {
    "Noise": Perturbation(add_noise, (0.2, 0.5, 1), "× the scan's standard deviation"),
    "Blur": Perturbation(apply_blur, (1, 2, 4), "model pixels (Gaussian σ)"),
    "Coarser pixels": Perturbation(reduce_resolution, (2, 4, 8), "× the model's pixel size"),
    "Bias field": Perturbation(apply_bias_field, (2, 5, 20), "× from darkest to brightest"),
    "Contrast": Perturbation(apply_gamma, (1.5, 2.5, 4), "as gamma"),
}


def compute_mean_dice(crop: ValidationCrop, predicted: np.ndarray) -> float:
    """Average over the classes of the label, so that every severity is scored on the same classes."""
    scores = compute_class_dice(predicted, crop.label, crop.model.metadata.labels, crop.list_classes())
    return float(np.mean([dice or 0 for dice in scores]))


def iterate_perturbed_dice(crop: ValidationCrop) -> Iterator[float]:
    """Yield the Dice at each level of each of `PERTURBATIONS`."""
    for perturbation in PERTURBATIONS.values():
        for level in perturbation.levels:
            yield compute_mean_dice(crop, crop.predict(perturbation.apply(crop.volume, level)))
