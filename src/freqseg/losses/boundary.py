"""The boundary loss."""

from typing import Any

import torch
from torch import Tensor

from freqseg.losses.base import SegmentationLoss
from freqseg.losses.distance_transform import compute_squared_distances
from freqseg.losses.targets import Target, sum_voxels
from freqseg.spectral.grids import PerAxis, expand_per_axis, get_spatial_shape


class BoundaryLoss(SegmentationLoss):
    """The mean of φ·p, with φ the `signed_distance` to the label's boundary. It can be negative.

    From Kervadec et al., "Boundary loss for highly unbalanced segmentation", MIDL 2019. Distances are
    computed on each call, so they follow the augmentation. A soft target is thresholded at 0.5.

    >>> BoundaryLoss()(torch.zeros(1, 2, 4), torch.tensor([[0, 0, 1, 1]]))
    tensor(0.2500)

    Args:
        spacing: Voxel size, for distances in mm.

    `SegmentationLoss` describes the other options. `include_background` is False by default.
    """

    def __init__(
        self, *, spacing: PerAxis | None = None, include_background: bool = False, **options: Any
    ) -> None:
        super().__init__(include_background=include_background, **options)
        self.spacing = spacing

    def compute_loss(self, logits: Tensor, target: Target) -> Tensor:
        first_class = self.get_first_class(logits)
        regions = target.apply_mask(target.get_memberships(first_class)) > 0.5
        terms = self.compute_probabilities(logits, first_class) * signed_distance(regions, self.spacing)
        return target.average_valid_terms(self.apply_class_weights(sum_voxels(target.apply_mask(terms))))


def signed_distance(regions: Tensor, spacing: PerAxis | None = None) -> Tensor:
    """Compute the boundary loss's φ for boolean (B, C, *spatial) regions, on their device.

    Outside a region, φ is the Euclidean distance to it. Inside, φ is an offset minus the distance to the
    outside. The offset is the published 1, or the smallest spacing if that is less, so that φ ≤ 0 inside.
    A region that is empty or fills the image has no boundary, and gives zeros.

    >>> signed_distance(torch.tensor([[[0, 0, 1, 1, 1]]]), spacing=0.5)
    tensor([[[ 1.0000,  0.5000,  0.0000, -0.5000, -1.0000]]])
    """
    shape = get_spatial_shape(regions)
    spacing = expand_per_axis(1 if spacing is None else spacing, len(shape), "spacing")
    offset = min([1.0, *(step for step, size in zip(spacing, shape, strict=True) if size > 1)])
    regions = regions.bool()
    distances = compute_squared_distances(regions, spacing).sqrt()
    return torch.where(regions, (offset - distances).clamp(max=0), distances).nan_to_num(posinf=0, neginf=0)
