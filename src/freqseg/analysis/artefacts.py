"""Artefacts that training's augmentation does not simulate. They apply in-plane, to the network's input."""

from collections.abc import Callable

import torch
from torch import Tensor

from freqseg.analysis.stress import apply_blur, reduce_resolution
from freqseg.data.resample import resize

MOTTLE_SIZE = 6  # pixels


def add_ghost(volume: Tensor, severity: float) -> Tensor:
    """Blend with a displaced copy, as motion does."""
    return volume.lerp(volume.roll(max(1, volume.shape[-2] // 12), -2), 0.4 * severity)


def add_mottle(volume: Tensor, severity: float) -> Tensor:
    """Add noise that is correlated over `MOTTLE_SIZE` pixels. The augmentation's noise is white."""
    shape = (*volume.shape[:2], *(size // MOTTLE_SIZE + 1 for size in volume.shape[2:]))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return resize(noise, volume.shape[1:]).mul_(severity).add_(volume)


def coarsen_pixels(volume: Tensor, severity: float) -> Tensor:
    return reduce_resolution(volume, 1 + 5 * severity)


def quantise_intensities(volume: Tensor, severity: float) -> Tensor:
    step = 1.5 * severity
    return volume.div(step).round_().mul_(step)


def enhance_edges(volume: Tensor, severity: float) -> Tensor:
    """Apply an unsharp mask, which leaves halos."""
    return volume.lerp(apply_blur(volume, 4), -2.5 * severity)


# Each takes (C, D, H, W) with about unit variance, and a severity in (0, 1].
ARTEFACTS: tuple[Callable[[Tensor, float], Tensor], ...] = (
    add_mottle,
    coarsen_pixels,
    add_ghost,
    enhance_edges,
    quantise_intensities,
)
