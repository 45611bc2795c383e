"""The partial Fourier loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.losses.base import SegmentationLoss
from freqseg.losses.targets import Target
from freqseg.spectral import Band, apply_gain
from freqseg.spectral.bands import validate_choice
from freqseg.spectral.grids import PerAxis, get_spatial_shape
from freqseg.spectral.tracing import is_traced
from freqseg.spectral.transforms import Transform, build_band_transform

# On a CPU, the batch is processed in chunks of about this many values, so that temporaries stay in the cache.
CPU_CHUNK_SIZE = 2**20


class FourierLoss(SegmentationLoss):
    """Σ over a band of |DFT(label − probability)|², for each sample and class.

    From Kervadec, "Partial Fourier loss for semantic segmentation", MIDL 2025, Eq. 3–5.

    >>> loss = FourierLoss(band="low", divisor=4)
    >>> loss(torch.zeros(1, 2, 8, 8), torch.ones(1, 8, 8, dtype=torch.long))
    tensor(0.2500)

    Args:
        reduction: "mean" is scaled so that the full band is the mean squared error; "none" gives that
            for each sample and class; "sum" is the paper's unnormalised sum.

    `freqseg.spectral.Band` describes the band's options, and `SegmentationLoss` the others.
    """

    def __init__(
        self,
        band: str | None = None,
        divisor: PerAxis | None = None,
        *,
        window: str = "symmetric",
        cutoff_mm: PerAxis | None = None,
        inner_divisor: PerAxis | None = None,
        inner_cutoff_mm: PerAxis | None = None,
        spacing: PerAxis | None = None,
        roll_off: float = 0.0,
        frequency_weights: Sequence[Sequence[float]] | None = None,
        reduction: str = "mean",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        validate_choice("reduction", reduction, ("mean", "sum", "none"))
        self.reduction = reduction
        self.band = Band(
            band,
            divisor,
            window,
            cutoff_mm,
            inner_divisor,
            inner_cutoff_mm,
            spacing,
            roll_off,
            frequency_weights,
        )

    def extra_repr(self) -> str:
        return f"{self.band}, reduction={self.reduction!r}"

    def decode_logits(self, logits: Tensor, roll_off: float | None = None) -> Tensor:
        """Return the class probabilities restricted to the band, as (B, K, *spatial) scores.

        A low band leaves the higher frequencies of the output untrained. Take the argmax of these scores
        instead of the logits', or threshold them at 0.5 under a sigmoid. They can lie outside [0, 1].

        >>> ripple = torch.tensor([[[0.0] * 4, [-3.0, 0.5, -3.0, 0.5]]])
        >>> FourierLoss("low", 2).decode_logits(ripple).argmax(1)
        tensor([[0, 0, 0, 0]])

        Args:
            roll_off: Replaces the band's own `roll_off`. A soft edge reduces ringing.
        """
        shape = get_spatial_shape(logits)
        if self.band.band in ("high", "pass"):
            raise FreqsegError(
                f"decode_logits needs band='low' or 'full': band={self.band.band!r} excludes the mean "
                "probability, so its scores do not identify a class."
            )
        band = self.band if roll_off is None else replace(self.band, roll_off=roll_off)
        probabilities = self.compute_probabilities(logits, 0)
        if band.band == "full":
            return probabilities
        window = band.compute_window(shape)
        # The corner window weights a frequency by 0.5 if it holds only one of f and −f: both are trained.
        return apply_gain(probabilities, window > 0 if band.window == "corner" else window)

    def compute_loss(self, logits: Tensor, target: Target) -> Tensor:
        transform = build_band_transform(
            self.band, get_spatial_shape(logits), logits.device, target.values.dtype
        )
        chunk_size = max(1, CPU_CHUNK_SIZE // logits[0].numel()) if logits.is_cpu else len(logits)
        chunks = logits.split(chunk_size) if chunk_size < len(logits) else [logits]
        energies = [
            self._compute_energy(chunk, target[index * chunk_size : (index + 1) * chunk_size], transform)
            for index, chunk in enumerate(chunks)
        ]
        energy = self.apply_class_weights(torch.cat(energies))
        if self.reduction == "sum":
            return energy.sum() * logits[0, 0].numel()
        if self.reduction == "none":
            return energy / target.count_valid_voxels(self.get_first_class(logits)).clamp(min=1)
        return target.average_valid_terms(energy)

    def _compute_energy(self, logits: Tensor, target: Target, transform: Transform) -> Tensor:
        first_class, is_binary = self.get_first_class(logits), target.class_count == 2
        # Softmax residuals sum to zero over classes, so the background needs no transform of its own.
        has_zero_sum = first_class == 0 and self.is_softmax(logits) and target.is_index
        derive_background = has_zero_sum and (is_binary or not self.band.is_all_pass)
        first_class = 1 if derive_background else first_class
        residual = self.compute_probabilities(logits, first_class) - target.get_memberships(first_class)
        coefficients = transform(target.apply_mask(residual))
        energy = _sum_squares(coefficients)
        if not derive_background:
            return energy
        background = energy if is_binary else _sum_squares(coefficients.sum(1, keepdim=True))
        return torch.cat([background, energy], dim=1)


def _sum_squares(values: Tensor) -> Tensor:
    return values.square().sum(-1) if is_traced() else _SumOfSquares.apply(values)


class _SumOfSquares(torch.autograd.Function):
    """Reduces the last axis. Autograd's own backward pass would traverse the data three times."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.square().sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * gradient[..., None])


def fourier_loss(
    logits: Tensor,
    target: Tensor,
    band: str | None = None,
    divisor: PerAxis | None = None,
    *,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Compute `FourierLoss` with the same options, such as a `spacing` that changes between batches."""
    return FourierLoss(band, divisor, **options)(logits, target, mask)
