"""The Dice and cross-entropy losses."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freqseg.errors import FreqsegError
from freqseg.losses.base import SegmentationLoss, clamp_to_finite, convert_logits
from freqseg.losses.targets import Target, sum_voxels


class DiceLoss(SegmentationLoss):
    """The mean over classes of 1 − (2 Σ p·y + smooth) / (Σ p + Σ y + smooth).

    From Milletari, Navab and Ahmadi, "V-Net", 3DV 2016, without the squares in its denominator.

    >>> DiceLoss(smooth=0)(torch.zeros(1, 1, 2), torch.tensor([[0, 1]]))
    tensor(0.5000)

    Args:
        batch: Sum over the whole batch, which is more stable when samples lack a class, or over each sample.
        smooth: Keeps the ratio defined for an absent class.

    `SegmentationLoss` describes the other options.
    """

    def __init__(self, *, batch: bool = True, smooth: float = 1e-5, **options: Any) -> None:
        super().__init__(**options)
        if not 0 <= smooth < math.inf:
            raise FreqsegError(f"smooth must be finite and >= 0, got {smooth}.")
        self.batch = batch
        self.smooth = smooth

    def compute_loss(self, logits: Tensor, target: Target) -> Tensor:
        first_class = self.get_first_class(logits)
        predicted = target.apply_mask(self.compute_probabilities(logits, first_class))
        reference = target.get_memberships(first_class)
        intersection = sum_voxels(predicted * reference)
        total = sum_voxels(predicted) + sum_voxels(target.apply_mask(reference))
        if self.batch:
            intersection, total = intersection.sum(0), total.sum(0)
        numerator, denominator = 2 * intersection + self.smooth, total + self.smooth
        if not self.smooth:  # A class that is neither labelled nor predicted has Dice 1, not 0/0.
            numerator, denominator = numerator + (total == 0), denominator + (total == 0)
        class_losses = self.apply_class_weights(1 - numerator / denominator)
        if not target.has_class_validity:
            return class_losses.mean()
        is_valid = target.count_valid_voxels(first_class) > 0
        return class_losses.sum() / (is_valid.any(0) if self.batch else is_valid).sum().clamp(min=1)


class CrossEntropyLoss(SegmentationLoss):
    """The mean over voxels of −Σ y·log p; under a sigmoid, the mean binary cross-entropy of the channels.

    As in Ronneberger, Fischer and Brox, "U-Net", MICCAI 2015, Eq. 1, with a weight for each class.

    >>> CrossEntropyLoss()(torch.zeros(1, 2, 4), torch.tensor([[0, 1, 1, 0]]))
    tensor(0.6931)

    `SegmentationLoss` describes the options. Class weights multiply the terms, not the divisor.
    """

    def compute_loss(self, logits: Tensor, target: Target) -> Tensor:
        first_class, logits = self.get_first_class(logits), convert_logits(logits)
        if self.is_softmax(logits):
            return self._compute_categorical_loss(logits.log_softmax(1), target)
        if self.activation == "none" and target.class_count > 1:
            min_probability = torch.finfo(logits.dtype).tiny
            return self._compute_categorical_loss(logits.clamp(min=min_probability).log(), target)
        selected, reference = logits[:, first_class:], target.get_memberships(first_class)
        if self.activation == "none":
            terms = functional.binary_cross_entropy(selected, reference, reduction="none")
        else:
            terms = functional.binary_cross_entropy_with_logits(
                clamp_to_finite(selected), reference, reduction="none"
            )
        return target.average_valid_terms(self.apply_class_weights(sum_voxels(target.apply_mask(terms))))

    def _compute_categorical_loss(self, log_probabilities: Tensor, target: Target) -> Tensor:
        first_class = self.get_first_class(log_probabilities)
        reference = target.apply_mask(target.get_memberships(first_class))
        terms = clamp_to_finite(log_probabilities[:, first_class:]) * reference
        total = self.apply_class_weights(sum_voxels(terms)).sum()
        # Class 0 is valid at every voxel that has a valid class.
        return -total / target.count_valid_voxels(0)[:, 0].sum().clamp(min=1)
