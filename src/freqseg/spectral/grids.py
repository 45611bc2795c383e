"""Frequency grids in the layout of `torch.fft.rfftn`, where the last axis holds only f ≥ 0."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from freqseg.errors import FreqsegError

type Device = torch.device | str | None
# A NumPy array is accepted too.
type PerAxis = float | Sequence[float] | Tensor


def convert_to_tuples(value: Any) -> Any:
    """Convert arrays, tensors and lists to nested tuples of Python numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(convert_to_tuples, value)) if isinstance(value, list | tuple) else value


def expand_per_axis(value: PerAxis, axis_count: int, name: str) -> tuple[float, ...]:
    """Validate one positive number for all axes or one for each, and return one for each."""
    converted = convert_to_tuples(value)
    values = tuple(converted) if isinstance(converted, Sequence) else (converted,) * axis_count
    if not all(isinstance(number, int | float) and 0 < number < math.inf for number in values):
        raise FreqsegError(f"{name} must be a positive finite number, or one for each axis, got {value!r}.")
    if len(values) != axis_count:
        raise FreqsegError(f"{name} has {len(values)} values, but the data has {axis_count} spatial axes.")
    return values


def get_spatial_shape(images: Tensor) -> tuple[int, ...]:
    """Return the spatial sizes of a (B, C, *spatial) batch."""
    if images.ndim < 3 or images.numel() == 0:
        raise FreqsegError(
            f"Expected a non-empty batch of shape (B, C, *spatial), not {tuple(images.shape)}. "
            "For a single image, pass image[None, None]."
        )
    return tuple(images.shape[2:])


def get_working_dtype(tensor: Tensor) -> torch.dtype:
    """Return float32, or float64 for float64 data. Half precision is too coarse for sums over an image."""
    return torch.promote_types(tensor.dtype, torch.float32)


def reshape_along_axis(values: Tensor, axis: int, axis_count: int) -> Tensor:
    """Reshape a vector to `axis_count` axes, of which all but `axis` have size 1."""
    return values.reshape([-1 if index == axis else 1 for index in range(axis_count)])


def compute_cycle_axes(shape: Sequence[int], *, device: Device = None) -> list[Tensor]:
    """Return each axis's frequencies in integer cycles per image, shaped to broadcast."""
    *leading, last = shape
    cycles = [(torch.arange(n, device=device) + n // 2) % n - n // 2 for n in leading]
    cycles.append(torch.arange(last // 2 + 1, device=device))
    return [reshape_along_axis(c, axis, len(shape)) for axis, c in enumerate(cycles)]


def frequency_axes(
    shape: Sequence[int], spacing: PerAxis | None = None, *, device: Device = None
) -> list[Tensor]:
    """Return each axis's broadcastable signed frequencies: cycles per voxel, or per mm given `spacing`."""
    steps = expand_per_axis(1 if spacing is None else spacing, len(shape), "spacing")
    cycles = compute_cycle_axes(shape, device=device)
    return [c / (n * step) for c, n, step in zip(cycles, shape, steps, strict=True)]


def compute_magnitude(components: Sequence[Tensor]) -> Tensor:
    """Return the Euclidean norm of a vector field given as one broadcastable tensor per axis."""
    return torch.stack(torch.broadcast_tensors(*(c.square() for c in components))).sum(0).sqrt()


def radial_frequency(shape: Sequence[int], *, device: Device = None) -> Tensor:
    """Return LRFS's k: the root mean square of frequency / Nyquist, over the axes of size > 1.

    It is 0 at the centre of the spectrum and 1 at its corner.
    """
    axis_count = max(1, sum(size > 1 for size in shape))
    return compute_magnitude(frequency_axes(shape, device=device)) * (2 / math.sqrt(axis_count))


def compute_multiplicity(shape: Sequence[int], *, device: Device = None) -> Tensor:
    """Return 2 for each bin of the last axis whose conjugate the rfftn layout omits, and 1 for the others."""
    cycles = compute_cycle_axes(shape, device=device)[-1]
    return 1 + (2 * cycles % shape[-1] != 0).long()
