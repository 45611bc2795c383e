"""Training batches: sampling, transfer to the device, and augmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from freqseg.augment.borders import add_borders
from freqseg.augment.spatial import SpatialAugment
from freqseg.data.labels import IGNORE_INDEX, LabelSpec
from freqseg.data.sampling import Sampler
from freqseg.errors import FreqsegError
from freqseg.hardware import get_channels_last_format

type AugmentFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Batch:
    images: Tensor  # (B, C, *patch)
    target: Tensor  # (B, 1, *patch) class indices, or (B, K, *patch) memberships of regions
    case_names: list[str]
    mask: Tensor | None = None  # (B, K, 1, ...): whether a sample annotates a channel, for partial labels


@dataclass(frozen=True)
class BatchGenerator:
    """Maps a random generator to a batch.

    Attributes:
        custom_augment: Applied after the built-in augmentations, to the images and the encoded labels.
    """

    sampler: Sampler
    spatial_augment: SpatialAugment
    appearance_augment: Callable[[Tensor], Tensor]
    frame_probability: float
    batch_size: int
    dims: int
    labels: LabelSpec
    device: torch.device
    custom_augment: AugmentFunction | None = None

    def __call__(self, rng: np.random.Generator) -> Batch:
        warp = self.spatial_augment.sample_warp(rng, self.batch_size, self.device)
        crops = self.sampler.sample_crops(
            rng, self.batch_size, warp.half_width, pin_memory=self.device.type == "cuda"
        )
        images, labels, centres = (
            tensor.to(self.device, non_blocking=True)
            for tensor in (crops.images, crops.labels, crops.centres)
        )
        # The ignore value must not be interpolated.
        value_count = len(self.labels.values) if self.labels.ignore is None else None
        images, target = warp.apply(images, labels, centres, value_count)
        if self.dims == 2:
            images, target = images[:, :, 0], target[:, :, 0]
            if self.frame_probability:
                images, target = add_borders(images, target, self.frame_probability)
        images = self.appearance_augment(images)
        if self.custom_augment is not None:
            images, target = self.custom_augment(images, target)
        if self.labels.regions:
            target = self._membership_table[:, target[:, 0].long()].transpose(0, 1).contiguous()
        mask = self._build_mask(crops.unlabelled_values, len(images)) if self.labels.is_partial else None
        # Unlike `contiguous`, `to` also sets the strides of a single channel, which determine the layout.
        return Batch(images.to(memory_format=get_channels_last_format(self.dims)), target, crops.names, mask)

    @cached_property
    def _membership_table(self) -> Tensor:
        """(region, label index). An ignored voxel has `IGNORE_INDEX` in every region."""
        table = torch.full((len(self.labels.regions), IGNORE_INDEX + 1), float(IGNORE_INDEX))
        table[:, : len(self.labels.values)] = torch.from_numpy(self.labels.membership.T)
        return table.to(self.device, non_blocking=True)

    def _build_mask(self, unlabelled_values: list[tuple[int, ...]], sample_count: int) -> Tensor:
        if sample_count != len(unlabelled_values):
            raise FreqsegError(
                f"augment returned {sample_count} samples for {len(unlabelled_values)}. The data sets label "
                "different classes, so it must keep the number and the order of the samples."
            )
        validity = np.stack([self.labels.compute_channel_validity(values) for values in unlabelled_values])
        mask = torch.from_numpy(validity).view(*validity.shape, *[1] * self.dims)
        return mask.to(self.device, non_blocking=True)
