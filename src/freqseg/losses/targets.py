"""Validation and conversion of a loss's `target` and `mask` arguments."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.spectral.grids import get_spatial_shape, get_working_dtype, reshape_along_axis
from freqseg.spectral.tracing import is_traced


@dataclass(frozen=True)
class Target:
    """A validated target, in the loss's floating-point type.

    Attributes:
        values: (B, 1, *spatial) class indices, or (B, K, *spatial) class memberships.
        valid: 1 for a term that counts and 0 otherwise, or None if all count. It has 1 channel, or K for
            per-class validity, and its spatial axes broadcast to those of `values`.
        class_count: K.
    """

    values: Tensor
    valid: Tensor | None
    class_count: int

    @property
    def is_index(self) -> bool:
        return self.values.shape[1] != self.class_count

    @property
    def has_class_validity(self) -> bool:
        return self.valid is not None and self.valid.shape[1] > 1

    def __getitem__(self, samples: slice) -> Target:
        valid = None if self.valid is None else self.valid[samples]
        return Target(self.values[samples], valid, self.class_count)

    def get_memberships(self, first_class: int) -> Tensor:
        """Return (B, K − first_class, *spatial) memberships. Invalid terms need `apply_mask`."""
        values = self.values
        if not self.is_index:
            return values[:, first_class:]
        if self.class_count == 2 and first_class == 1:
            return values
        indices = torch.arange(first_class, self.class_count, dtype=values.dtype, device=values.device)
        indices = reshape_along_axis(indices, 1, values.ndim)
        if is_traced():
            return (values == indices).to(values.dtype)
        # Comparing into a float tensor is vectorised; `one_hot` goes through int64 with the classes last.
        output = values.new_empty(len(values), indices.shape[1], *values.shape[2:])
        return torch.eq(values, indices, out=output)

    def apply_mask(self, terms: Tensor) -> Tensor:
        """Zero the invalid entries of `terms`, whose C channels belong to the last C classes."""
        return terms if self.valid is None else terms * self.valid[:, -terms.shape[1] :]

    def count_valid_voxels(self, first_class: int) -> Tensor:
        """Return the voxel counts: (B, 1), or (B, K − first_class) with per-class validity."""
        voxel_count = prod(self.values.shape[2:])
        if self.valid is None:
            return self.values.new_full((len(self.values), 1), voxel_count)
        valid = self.valid[:, first_class - self.class_count :]
        return sum_voxels(valid) * (voxel_count // prod(valid.shape[2:]))

    def average_valid_terms(self, class_sums: Tensor) -> Tensor:
        """Divide the total of (B, C) sums over voxels by the number of valid (voxel, class) terms."""
        voxel_counts = self.count_valid_voxels(self.class_count - class_sums.shape[1])
        return class_sums.mean(1).sum() / voxel_counts.mean(1).sum().clamp(min=1 / self.class_count)


def sum_voxels(values: Tensor) -> Tensor:
    """Reduce (B, C, *spatial) to (B, C)."""
    return values.flatten(2).sum(2)


def convert_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to a contiguous `Tensor` of `dtype`, without the overhead of a subclass such as MetaTensor."""
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def parse_target(
    logits: Tensor, target: Tensor, mask: Tensor | None, ignore_index: int | None, is_softmax: bool
) -> Target:
    """Validate the arguments of a loss. Under a softmax, invalid classes are relabelled as background."""
    shape, (batch_size, class_count) = get_spatial_shape(logits), logits.shape[:2]
    if not logits.is_floating_point():
        raise FreqsegError(f"logits must be floating-point, got {logits.dtype}. The order is logits, target.")
    index_shapes = (batch_size, *shape), (batch_size, 1, *shape)
    if target.shape not in (*index_shapes, logits.shape):
        raise FreqsegError(
            f"logits of shape {tuple(logits.shape)} need class indices of shape {index_shapes[0]} or "
            f"{index_shapes[1]}, or a one-hot or soft target of their own shape, not {tuple(target.shape)}."
        )
    values = convert_tensor(target, get_working_dtype(logits)).reshape(batch_size, -1, *shape)
    valid = None if ignore_index is None else _find_labelled_voxels(values, class_count, ignore_index)
    if mask is not None:
        mask = convert_tensor(_reshape_mask(mask, logits.shape) != 0, values.dtype)
        valid = mask if valid is None else valid * mask
    if valid is not None:
        is_multi_label = values.shape[1] > 1 and not is_softmax
        value_mask = valid if is_multi_label or valid.shape[1] == 1 else valid.amax(1, keepdim=True)
        values = values * value_mask if mask is None else values.where(value_mask != 0, 0)
    parsed = Target(values, valid, class_count)
    _validate_values(parsed, may_have_fractions=target.is_floating_point())
    return _relabel_invalid_classes(parsed) if is_softmax and parsed.has_class_validity else parsed


def _reshape_mask(mask: Tensor, logits_shape: torch.Size) -> Tensor:
    batch_size, _, *shape = logits_shape
    if mask.shape == (batch_size, *shape):
        return mask[:, None]
    sizes = zip(mask.shape, logits_shape, strict=False)
    if mask.ndim != len(logits_shape) or any(size not in (1, expected) for size, expected in sizes):
        raise FreqsegError(
            f"mask must have shape {(batch_size, *shape)}, or have {len(logits_shape)} axes and broadcast to "
            f"{tuple(logits_shape)}, got {tuple(mask.shape)}."
        )
    return mask.expand(batch_size, *mask.shape[1:])


def _find_labelled_voxels(values: Tensor, class_count: int, ignore_index: int) -> Tensor:
    if values.shape[1] > 1 and 0 <= ignore_index < class_count:
        return (values[:, ignore_index, None] <= 0.5).to(values.dtype)
    if is_traced():
        is_labelled = (values != ignore_index).to(values.dtype)
    else:
        is_labelled = values.detach().clone().ne_(ignore_index)
    return is_labelled.amin(1, keepdim=True) if values.shape[1] > 1 else is_labelled


def _relabel_invalid_classes(target: Target) -> Target:
    """Merge invalid classes into class 0, which becomes valid wherever any class is."""
    assert target.valid is not None
    values, valid_foreground = target.values, target.valid[:, 1:]
    valid = torch.cat([target.valid.amax(1, keepdim=True), valid_foreground], 1)
    if target.is_index:
        values = values * valid.expand(-1, -1, *values.shape[2:]).gather(1, values.long())
    else:
        background = values[:, :1] + (values[:, 1:] * (1 - valid_foreground)).sum(1, keepdim=True)
        values = torch.cat([background, values[:, 1:] * valid_foreground], 1)
    return Target(values, valid, target.class_count)


def _validate_values(target: Target, may_have_fractions: bool) -> None:
    values = target.values.detach()
    if not torch.compiler.is_compiling():
        values = torch.func.debug_unwrap(values)  # Under vmap, validate all samples at once.
    minimum, maximum = values.amin(), values.amax()
    if target.is_index:
        rule = f"integers from 0 to {target.class_count - 1}, as logits has {target.class_count} channels"
        is_valid = (minimum >= 0) & (maximum < target.class_count)
        if may_have_fractions:
            is_valid = is_valid & (values.frac().amax() == 0)
    else:
        rule = "between 0 and 1, as target has one channel for each channel of logits"
        is_valid = (minimum > -0.01) & (maximum < 1.01)  # Resampling in half precision overshoots slightly.
    message = f"target values must be {rule}. Set ignore_index for a value that marks unlabelled voxels."
    if values.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(is_valid, message)  # Reading `is_valid` would synchronise the host.
    elif not is_valid:
        raise FreqsegError(f"{message} Found values from {minimum:g} to {maximum:g}.")
