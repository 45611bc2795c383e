"""The options and input handling that all losses share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from freqseg.errors import FreqsegError
from freqseg.losses.targets import Target, convert_tensor, parse_target
from freqseg.spectral.bands import validate_choice
from freqseg.spectral.grids import get_working_dtype
from freqseg.spectral.tracing import is_traced


class SegmentationLoss(nn.Module):
    """The base class of the losses. Subclasses implement `compute_loss`.

    Args:
        activation: "softmax", "sigmoid" (multi-label), "none" (the input holds probabilities), or "auto":
            sigmoid for one channel and softmax for more.
        ignore_index: Voxels with this target value, in any channel, are excluded.
        include_background: Whether class 0 is included. A single channel always is.
        class_weights: A factor for each of the K classes, background included.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        *,
        activation: str = "auto",
        ignore_index: int | None = None,
        include_background: bool = True,
        class_weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        validate_choice("activation", activation, ("auto", "softmax", "sigmoid", "none"))
        self.activation = activation
        self.ignore_index = ignore_index
        self.include_background = include_background
        weights = None if class_weights is None else torch.as_tensor(class_weights, dtype=torch.float32)
        if weights is not None and (weights.ndim != 1 or not ((weights >= 0) & weights.isfinite()).all()):
            raise FreqsegError(f"class_weights must be a list of finite numbers >= 0, got {class_weights}.")
        self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the loss, in float32 (float64 for float64 logits).

        Args:
            logits: (B, K, *spatial). A logit of −inf gives its class probability 0.
            target: Class indices, (B, *spatial) or (B, 1, *spatial); or one-hot or soft, (B, K, *spatial).
            mask: Zero where the label is unknown. (B, *spatial) or (B, 1, *spatial) excludes voxels.
                (B, K, *spatial), or a shape such as (B, K, 1, 1) that broadcasts to it, excludes classes:
                a sigmoid drops them, and a softmax merges them with the background. The latter is the
                marginal loss of Shi et al., "Marginal loss and exclusion loss for partially supervised
                multi-organ segmentation", Medical Image Analysis, 2021.
        """
        with torch.autocast(logits.device.type, enabled=False):
            is_softmax = self.is_softmax(logits)
            parsed = parse_target(logits, target, mask, self.ignore_index, is_softmax)
            self._validate_options(parsed)
            if is_softmax and parsed.valid is not None:
                # At an ignored voxel, every logit may be −inf.
                logits = clamp_to_finite(convert_logits(logits))
                if parsed.has_class_validity:
                    logits = merge_invalid_classes(logits, parsed.valid != 0)
            return self.compute_loss(logits, parsed)

    def _validate_options(self, target: Target) -> None:
        if self.activation == "softmax" and target.class_count == 1:
            raise FreqsegError("A softmax over one channel is always 1. Use activation='sigmoid'.")
        if self.activation == "none" and target.has_class_validity:
            raise FreqsegError(
                "A per-class mask is ambiguous with activation='none'. Pass logits, with "
                "activation='softmax' for exclusive classes or activation='sigmoid' for overlapping ones."
            )
        if self.class_weights is not None and len(self.class_weights) != target.class_count:
            raise FreqsegError(
                f"class_weights has {len(self.class_weights)} values for {target.class_count} classes."
            )

    def compute_loss(self, logits: Tensor, target: Target) -> Tensor:
        raise NotImplementedError

    def get_first_class(self, logits: Tensor) -> int:
        return 0 if self.include_background or logits.shape[1] == 1 else 1

    def is_softmax(self, logits: Tensor) -> bool:
        return self.activation in ("auto", "softmax") and logits.ndim > 1 and logits.shape[1] > 1

    def compute_probabilities(self, logits: Tensor, first_class: int) -> Tensor:
        """Return the probabilities of the classes from index `first_class` on."""
        logits = convert_logits(logits)
        if not self.is_softmax(logits):
            selected = logits[:, first_class:]
            return selected if self.activation == "none" else selected.sigmoid()
        if logits.shape[1] == 2 and first_class == 1:
            background, foreground = logits.split(1, dim=1)
            return (foreground - background).sigmoid_()
        return logits.softmax(1)[:, first_class:]

    def apply_class_weights(self, class_terms: Tensor) -> Tensor:
        """Multiply (..., C) terms by the weights of the last C classes."""
        if self.class_weights is None:
            return class_terms
        return class_terms * self.class_weights[-class_terms.shape[-1] :].to(class_terms, non_blocking=True)


def convert_logits(logits: Tensor) -> Tensor:
    return convert_tensor(logits, get_working_dtype(logits))


def clamp_to_finite(values: Tensor) -> Tensor:
    """Replace ±inf with the extreme finite values, so that a product with 0 is 0. NaN is preserved."""
    limit = torch.finfo(values.dtype).max
    return values.clamp(-limit, limit) if is_traced() else _StraightThroughClamp.apply(values, limit)


class _StraightThroughClamp(torch.autograd.Function):
    """A clamp with an identity backward pass. Autograd's own would traverse the data four times."""

    @staticmethod
    def forward(_: Any, values: Tensor, limit: float) -> Tensor:
        return values.clamp(-limit, limit)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def merge_invalid_classes(logits: Tensor, is_valid: Tensor) -> Tensor:
    """Return logits whose softmax adds the probabilities of the invalid classes to that of class 0."""
    background, foreground = logits.split([1, logits.shape[1] - 1], dim=1)
    merged = torch.cat([background, foreground.masked_fill(is_valid[:, 1:], -math.inf)], 1)
    return torch.cat([merged.logsumexp(1, keepdim=True), foreground.where(is_valid[:, 1:], -math.inf)], 1)
