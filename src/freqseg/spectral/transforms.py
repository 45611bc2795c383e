"""The DFT coefficients inside a band, by the fastest algorithm for each axis."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from freqseg.spectral.bands import Band
from freqseg.spectral.grids import compute_multiplicity
from freqseg.spectral.tracing import is_traced

# A DFT matrix is faster than an FFT up to this many bins on the last axis, and twice as many on the others.
MAX_MATRIX_BIN_COUNT = 20

type Transform = Callable[[Tensor], Tensor]


def build_band_transform(
    band: Band, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Transform:
    """Build a differentiable linear map from (B, C, *shape) to real (B, C, M), to call with autocast off.

    The squares of its output sum to Σ weight · |DFT|² / N over the band, for N voxels.
    """
    if band.is_all_pass:
        return partial(torch.flatten, start_dim=2)
    if is_traced():
        # A graph cannot branch on the band's values, and a tensor made under torch.func must not be cached.
        full_transform = partial(torch.fft.rfftn, dim=tuple(range(2, 2 + len(shape))))
        return partial(
            _apply_steps, [full_transform], _interleave_scale(_compute_scale(band, shape)).to(device, dtype)
        )
    return _build_cached_transform(band, shape, device, dtype)


@lru_cache(maxsize=16)
def _build_cached_transform(
    band: Band, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Transform:
    # A tensor that is cached under inference mode could not be used in training.
    with torch.inference_mode(False):
        scale = _compute_scale(band, shape)
        *leading_bins, last_bins = (
            scale.movedim(axis, 0).reshape(n, -1).any(1).nonzero()[:, 0] for axis, n in enumerate(scale.shape)
        )
        # The contiguous axis goes first, and leaves only the band's columns for the other axes.
        steps: list[Transform] = []
        if len(last_bins) <= MAX_MATRIX_BIN_COUNT:
            matrix = torch.view_as_real(_build_dft_matrix(shape[-1], last_bins).T.contiguous()).flatten(1)
            steps.append(partial(_transform_last_axis, matrix.to(device, dtype)))
        else:
            last_bins = torch.arange(int(last_bins[-1]) + 1, device="cpu")
            bin_weights = (1 / compute_multiplicity(shape, device="cpu").flatten()[last_bins].double()).to(
                device, dtype.to_complex()
            )
            steps.append(lambda images: _TruncatedRealFFT.apply(images, bin_weights))
        scale = scale[..., last_bins]
        for axis, bins in reversed(list(enumerate(leading_bins))):
            if len(bins) <= 2 * MAX_MATRIX_BIN_COUNT:
                matrix = _build_dft_matrix(shape[axis], bins).to(device, dtype.to_complex())
                steps.append(partial(_transform_leading_axis, matrix, axis + 2))
                scale = scale.index_select(axis, bins)
            else:
                steps.append(partial(torch.fft.fft, dim=axis + 2))
        return partial(_apply_steps, steps, _interleave_scale(scale).to(device, dtype))


def _compute_scale(band: Band, shape: tuple[int, ...]) -> Tensor:
    return (band.compute_gain(shape) * compute_multiplicity(shape, device="cpu") / math.prod(shape)).sqrt()


def _interleave_scale(scale: Tensor) -> Tensor:
    """Repeat each factor for real and imaginary parts: a flat product vectorises, a broadcast does not."""
    return torch.stack([scale, scale], dim=-1).flatten()


def _apply_steps(steps: list[Transform], scale: Tensor, values: Tensor) -> Tensor:
    for step in steps:
        values = step(values)
    return torch.view_as_real(values.contiguous()).flatten(2) * scale


def _build_dft_matrix(size: int, bins: Tensor) -> Tensor:
    angle = (torch.outer(bins, torch.arange(size, device="cpu")) % size).double() * (-2 * math.pi / size)
    return torch.polar(torch.ones_like(angle), angle)


def _transform_last_axis(matrix: Tensor, images: Tensor) -> Tensor:
    """Use one real matrix product, whose columns alternate between real and imaginary parts."""
    return torch.view_as_complex((images @ matrix).unflatten(-1, (-1, 2)))


def _transform_leading_axis(matrix: Tensor, dim: int, spectrum: Tensor) -> Tensor:
    return (matrix @ spectrum.flatten(dim + 1)).unflatten(-1, spectrum.shape[dim + 1 :])


class _TruncatedRealFFT(torch.autograd.Function):
    """The first bins of a real transform. Autograd's own backward pass would be a full complex transform."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, bin_weights: Tensor) -> Tensor:
        ctx.size, ctx.bin_weights = images.shape[-1], bin_weights
        return torch.fft.rfft(images)[..., : len(bin_weights)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # irfft adds each bin's conjugate, so a bin that has one is halved.
        return torch.fft.irfft(gradient * ctx.bin_weights, n=ctx.size, norm="forward"), None
