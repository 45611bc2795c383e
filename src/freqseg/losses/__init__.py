"""Segmentation losses, each called as `loss(logits, target)`. They need nothing but torch."""

from freqseg.losses.boundary import BoundaryLoss, signed_distance
from freqseg.losses.fourier import FourierLoss, fourier_loss
from freqseg.losses.regional import CrossEntropyLoss, DiceLoss

__all__ = ["BoundaryLoss", "CrossEntropyLoss", "DiceLoss", "FourierLoss", "fourier_loss", "signed_distance"]
