"""The bars that cameras, collimators and exports leave along the edges of a 2-D image."""

import torch
from torch import Tensor

from freqseg.augment.random import sample_bernoulli_mask, sample_uniform

MAX_WIDTH_FRACTION = 0.25  # of the patch, for a bar and for the padding beyond it


def add_borders(images: Tensor, target: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """With `probability`, cover one edge of each (B, C, H, W) sample with a constant bar of background.

    Normalisation gives such a bar full contrast, and a network that has seen none predicts it as a structure.
    """
    height, width = images.shape[2:]
    rows, columns = ((torch.arange(n, device=images.device) + 0.5) / n for n in (height, width))
    edge_distance = torch.lerp(rows[:, None], columns, sample_bernoulli_mask(images, 0.5))
    edge_distance = torch.lerp(edge_distance, 1 - edge_distance, sample_bernoulli_mask(images, 0.5))
    padding = sample_uniform(images, -MAX_WIDTH_FRACTION / 2, MAX_WIDTH_FRACTION).clamp(min=0)
    is_covered = edge_distance < (
        padding + sample_uniform(images, 0, MAX_WIDTH_FRACTION)
    ) * sample_bernoulli_mask(images, probability)
    level = sample_uniform(images, -2, 2) + sample_uniform(images, -0.5, 0.5, images.shape[1])
    return torch.where(is_covered, level * (edge_distance > padding), images), target.masked_fill(
        is_covered, 0
    )
