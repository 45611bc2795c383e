"""How large a network and a batch the budget affords, and their shapes for a given grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np


@dataclass(frozen=True)
class Tier:
    """The sizes for one range of budgets, from a minute on a laptop to hours on a GPU.

    Attributes:
        flops: The minimum budget for this tier.
        voxels: In one batch.
        width: The channels of the first level.
        detail: Voxels across the thinnest class, at most. Finer scans are resampled.
        fine_width: By number of axes, the channels of a first level at full resolution, if it is affordable.
            Otherwise the network starts at half resolution, with `width`.
        view_size: The side of a square with the area of a whole image, as a pretrained encoder gets it.
        always_fine: Whether to start at full resolution for thick classes too.
    """

    flops: float
    voxels: int
    width: int
    detail: int
    fine_width: Mapping[int, int]
    view_size: int
    always_fine: bool = False

    def plan_first_level(self, dims: int, is_thin: bool) -> tuple[bool, int]:
        """Whether it halves the resolution, and its width."""
        if dims in self.fine_width and (is_thin or self.always_fine):
            return False, self.fine_width[dims]
        return True, self.width


TIERS = (
    Tier(0, 100_000, 16, 16, {}, 160),
    Tier(1e13, 200_000, 16, 18, {2: 16}, 192),
    Tier(1.2e14, 250_000, 32, 18, {2: 16, 3: 16}, 224),
    Tier(1e15, 800_000, 32, 24, {2: 32, 3: 24}, 288),
    Tier(8e15, 1_600_000, 32, 24, {2: 48, 3: 32}, 352, always_fine=True),
    Tier(6e16, 3_200_000, 48, 32, {2: 64, 3: 48}, 416, always_fine=True),
)
TIER_FOR_STEPS = {"cpu": TIERS[1], "cuda": TIERS[3]}  # a run with a step budget must not depend on timing
EFFICIENCY = {"cpu": 0.5, "cuda": 0.2}  # a step's fraction of the peak convolution rate; estimated for GPUs
MIN_MAP_SIZE = 4  # voxels along an axis of the deepest level
MAX_LEVELS = 6


def select_tier(flops: float) -> Tier:
    return [tier for tier in TIERS if tier.flops <= flops][-1]


def fit_box(shape: np.ndarray, spacing: np.ndarray, voxels: float) -> np.ndarray:
    """The largest box of `voxels` within `shape` that is as near as it can be to a cube in mm."""
    box = shape.astype(float)
    while box.prod() > voxels and box.max() > 8:
        box[np.argmax(np.where(box > 8, box * spacing, 0))] *= 0.98
    return box


def plan_level_shapes(
    patch: Sequence[float], spacing: Sequence[float], halve_first: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """Strides and kernels by level. A coarse axis is not halved until the others reach its spacing."""
    sizes, level_spacing = np.array(patch, float), np.array(spacing, float)
    strides: list[list[int]] = []
    kernels = []
    while len(strides) < MAX_LEVELS:
        is_large = sizes >= 2 * MIN_MAP_SIZE - 0.5
        halve = is_large & (level_spacing < 1.5 * level_spacing.min()) & bool(strides or halve_first)
        if strides and not halve.any():
            break
        kernels.append(np.where(level_spacing < 2 * level_spacing.min(), 3, 1).tolist())
        strides.append((1 + halve).tolist())
        sizes, level_spacing = sizes / (1 + halve), level_spacing * (1 + halve)
    return strides, kernels


def plan_level_widths(width: int, strides: Sequence[Sequence[int]]) -> list[int]:
    """Growing slower than the usual doubling, which puts most weights where few voxels train them.

    A first level that has halved every axis is cheap, and must also describe a whole block, so it is wider.
    """
    first_factor = 2 if strides and set(strides[0]) == {2} else 1
    return [width * factor for factor in range(first_factor, first_factor + len(strides))]


def estimate_step_flops(
    voxels: int, widths: Sequence[int], strides: Sequence[Sequence[int]], kernels: Sequence[Sequence[int]]
) -> float:
    """Forward and backward through the default network: about three convolutions a level."""
    total, level_voxels = 0.0, float(voxels)
    for width, stride, kernel in zip(widths, strides, kernels, strict=True):
        level_voxels /= prod(stride)
        total += level_voxels * prod(kernel) * width**2 * 2.6
    return 6 * total
