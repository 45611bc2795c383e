"""A Gaussian low-pass for whole scans, whose opposite edges must not wrap around."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freqseg.spectral.grids import get_working_dtype


def apply_gaussian_low_pass(images: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Return the Gaussian-weighted mean around each voxel, over the last axes; `sigmas` is in voxels.

    Near an edge it averages the voxels that exist. Each axis costs a square matrix: it suits coarse grids.
    """
    for axis, sigma in enumerate(sigmas, -len(sigmas)):
        positions = torch.arange(images.shape[axis], dtype=get_working_dtype(images), device=images.device)
        # The clamp avoids denormal weights, which slow a CPU a hundredfold.
        weights = (-0.5 * ((positions[:, None] - positions) / sigma) ** 2).clamp(min=-30).softmax(0)
        images = (images.movedim(axis, -1) @ weights.to(images.dtype)).movedim(-1, axis)
    return images
