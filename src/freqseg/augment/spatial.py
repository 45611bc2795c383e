"""Rotation, scaling, mirroring and elastic deformation, composed into one resampling."""

from dataclasses import dataclass
from math import radians

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from freqseg.augment.random import sample_smooth_field

ELASTIC_CELLS = (5, 5)
MAX_INTERPOLATED_CLASSES = 5  # above this, labels are resampled by nearest neighbour


@dataclass(frozen=True)
class Warp:
    """Where each voxel of a batch of patches is read from, relative to the patch's centre.

    Planes across `axis` stay planes. That splits trilinear interpolation into a matrix product along it and
    torch's vectorised 2-D `grid_sample`, together several times faster on a CPU than its 3-D one.
    """

    axis: int
    depths: Tensor  # (B, n) along `axis`
    plane: Tensor  # (B, m, k, 2) along the other two
    half_width: np.ndarray  # along slices, rows and columns: no offset is larger

    def apply(
        self, images: Tensor, labels: Tensor, centres: Tensor, classes: int | None
    ) -> tuple[Tensor, Tensor]:
        """Patches (B, C, D, H, W) and class indices (B, 1, D, H, W), from boxes of images and labels.

        `classes` is None where labels hold a value beyond the classes, such as the ignored one.
        """
        row_axis, column_axis = _get_other_axes(self.axis)
        depths = self.depths + centres[:, self.axis, None]
        scaled = [
            (2 * (self.plane[..., component] + centres[:, axis, None, None]) + 1) / labels.shape[1 + axis] - 1
            for component, axis in ((1, column_axis), (0, row_axis))
        ]
        grid = torch.stack(scaled, -1)
        patches = self._resample(images, depths, grid, "bilinear")
        if classes is None or classes > MAX_INTERPOLATED_CLASSES:
            return patches, self._resample(labels[:, None], depths.round(), grid, "nearest")
        masks = torch.stack([labels == index for index in range(1, classes)], 1)
        coverage = self._resample(masks.view(torch.uint8), depths, grid, "bilinear")
        max_coverage = 1 - coverage.sum(1, keepdim=True)
        target = torch.zeros_like(max_coverage)
        for index, class_coverage in enumerate(coverage.split(1, 1), 1):
            target.masked_fill_(class_coverage > max_coverage, index)
            max_coverage = torch.maximum(max_coverage, class_coverage)
        return patches, target

    def _resample(self, boxes: Tensor, depths: Tensor, grid: Tensor, mode: str) -> Tensor:
        boxes = boxes.movedim(2 + self.axis, 2).to(torch.float32, memory_format=torch.contiguous_format)
        batch, channels, slices, *plane = boxes.shape
        if slices > 1 or depths.shape[1] > 1:
            weights = (1 - (depths[..., None] - torch.arange(slices, device=boxes.device)).abs()).clamp(min=0)
            boxes = weights[:, None] @ boxes.flatten(3)
        sampled = functional.grid_sample(boxes.reshape(batch, -1, *plane), grid, mode, align_corners=False)
        return sampled.unflatten(1, (channels, -1)).movedim(2, 2 + self.axis).contiguous()


@dataclass(frozen=True)
class SpatialAugment:
    """Draws warps for patches of (slices, rows, columns) voxels.

    Attributes:
        spacing: Along the same axes, so that a rotation is one in mm.
        affine: The probability of rotation and scaling. Half of those samples are also deformed.
        rotation: The maximum angle, in degrees.
        tilt: Whether each batch rotates about an axis drawn from all three, rather than within its slices.
        scale: The maximum natural logarithm of the zoom. Each axis is stretched by up to half of it more.
        elastic: The maximum typical displacement, as a fraction of the patch's width.
        mirror: Whether to reverse the columns of half of the samples.
    """

    patch: tuple[int, ...]
    spacing: tuple[float, ...]
    affine: float
    rotation: float
    tilt: bool
    scale: float
    elastic: float
    mirror: bool

    def sample_warp(self, rng: np.random.Generator, count: int, device: torch.device) -> Warp:
        axis = int(rng.integers(3)) if self.tilt and self.patch[0] > 1 else 0
        plane_axes = _get_other_axes(axis)
        is_selected = rng.random(count) < self.affine
        angle = is_selected * rng.uniform(-1, 1, count) * radians(self.rotation)
        stretch = rng.uniform(-1, 1, (count, 1)) + rng.uniform(-0.5, 0.5, (count, 3))
        zoom = np.exp(self.scale * is_selected[:, None] * stretch)
        if self.mirror:
            zoom[:, 2] *= rng.choice([-1, 1], count)
        cos, sin, aspect = (
            np.cos(angle),
            np.sin(angle),
            self.spacing[plane_axes[0]] / self.spacing[plane_axes[1]],
        )
        rotations = np.stack([cos, -sin / aspect, sin * aspect, cos], 1).reshape(count, 2, 2)
        matrices = rotations * zoom[:, None, plane_axes]
        displacement = (
            is_selected * rng.uniform(-1, 1, count).clip(0) * self.elastic * self.patch[plane_axes[1]]
        )

        half_width = (np.array(self.patch) - 1) / 2
        half_width[axis] *= np.abs(zoom[:, axis]).max()
        half_width[plane_axes] = (np.abs(matrices) @ half_width[plane_axes] + 2 * displacement[:, None]).max(
            0
        )
        depths, rows, columns = (
            torch.arange(self.patch[a], device=device) - (self.patch[a] - 1) / 2 for a in (axis, *plane_axes)
        )
        depth_zoom, linear, displacement_scale = (
            torch.from_numpy(values).float().to(device, non_blocking=True)
            for values in (zoom[:, axis, None], matrices[:, None, None], displacement[:, None, None, None])
        )
        plane = rows[:, None, None] * linear[..., 0] + columns[:, None] * linear[..., 1]
        if self.elastic:
            field = sample_smooth_field(count, 2, plane.shape[1:3], ELASTIC_CELLS, device).clamp(-2, 2)
            plane += field.movedim(1, -1) * displacement_scale
        return Warp(axis, depth_zoom * depths, plane, half_width)


def _get_other_axes(axis: int) -> list[int]:
    return [other for other in range(3) if other != axis]
