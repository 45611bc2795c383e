"""LRFS's arithmetic: κ and its hinges, from features that are already computed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from freqseg.spectral import high_pass
from freqseg.spectral.grids import get_working_dtype

# A change below this fraction of the image norm is float32 rounding error, and is treated as zero.
MIN_RELATIVE_CHANGE = 1e-5
# A relative change of this many machine epsilons exceeds a network's own rounding noise.
MIN_EPSILON_MULTIPLE = 10


class Hinge(NamedTuple):
    penalty: Tensor
    kappa: Tensor  # The mean over the samples that the filter changed.
    active: Tensor  # The fraction of those samples that violate the bound.


def filter_images(images: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    """Return x_ν in the memory layout of `images`, and each sample's ‖x − x_ν‖, or 0 if negligible."""
    converted = images.detach().to(get_working_dtype(images))
    removed = high_pass(converted, cutoff)
    distance = _compute_norm(removed)
    filtered_images = torch.sub(converted, removed, out=torch.empty_like(converted))
    is_negligible = distance <= MIN_RELATIVE_CHANGE * _compute_norm(converted)
    return filtered_images, torch.where(is_negligible, 0, distance)


def is_lost_in_rounding(filtered_images: Tensor, distance: Tensor, dtype: torch.dtype) -> bool:
    """Whether some sample changed so little that a pass in this type would inflate its κ."""
    threshold = MIN_EPSILON_MULTIPLE * torch.finfo(dtype).eps * _compute_norm(filtered_images)
    return bool(((distance > 0) & (distance < threshold)).any())


def compute_hinge(
    clean_features: list[Tensor],
    filtered_features: list[Tensor],
    distance: Tensor,
    reference: float,
    *,
    is_lower_bound: bool,
    relative_to: Tensor | None,
) -> Hinge:
    """Average relu(κ / reference − 1), or relu(1 − κ / reference) for a lower bound, over layers and samples.

    With the images as `relative_to`, each norm in κ is divided by the centred norm of its own signal.
    """
    clean_features = [f[: len(distance)].to(get_working_dtype(f)) for f in clean_features]
    is_changed = distance != 0
    change = torch.stack(
        [_compute_norm(a - b) for a, b in zip(clean_features, filtered_features, strict=True)]
    )
    kappa = change / torch.where(is_changed, distance, 1) * is_changed
    if relative_to is not None:
        feature_norm = torch.stack([_compute_centred_norm(f) for f in clean_features])
        image_norm = _compute_centred_norm(relative_to.detach().to(distance.dtype))
        kappa = kappa * image_norm / torch.where(feature_norm > 0, feature_norm, 1)
    excess = kappa / reference - 1
    penalty = (-excess if is_lower_bound else excess).relu() * is_changed
    active = penalty > 0
    if penalty.device.type == "cpu" and not active.any():
        # An inactive hinge has no gradient, and on a CPU the check is free, so skip its backward passes.
        # The lower bound keeps a zero gradient through Φ(x), so that the penalty alone is differentiable.
        penalty = penalty.detach()
        if is_lower_bound:
            penalty = penalty + 0 * sum(features.sum() for features in clean_features)
    term_count = (is_changed.sum() * len(clean_features)).clamp(min=1)
    return Hinge(penalty.mean(), kappa.detach().sum() / term_count, active.sum() / term_count)


def _compute_norm(values: Tensor) -> Tensor:
    """Return each sample's Euclidean norm. Its gradient at zero is zero."""
    return torch.linalg.vector_norm(values.unsqueeze(-1), dim=tuple(range(1, values.ndim + 1)))


def _compute_centred_norm(values: Tensor) -> Tensor:
    """Return the norm after subtracting each channel's mean, which a bias could set to any value."""
    if math.prod(values.shape[2:]) > 1:
        values = values - values.mean(tuple(range(2, values.ndim)), keepdim=True)
    return _compute_norm(values)
