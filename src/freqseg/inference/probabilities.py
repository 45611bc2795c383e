"""Class probabilities on the working grid: dense, or for a large scan each voxel's two largest.

With overlapping regions, these are the probabilities of the label values, which are exclusive combinations of
regions. A region's probability is the sum over its values.
"""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from freqseg.data.labels import LabelSpec, RegionIndices, get_class_members, select_class
from freqseg.data.resample import FULL_BOX, MAX_TILE_VALUES, Box, split_box

MAX_DENSE_VALUES = 1 << 27  # classes × voxels: 512 MiB
MIN_SUMMED_PROBABILITY = 0.02  # Over a large background, smaller probabilities would outweigh a small class.


def combine_region_logits(logits: Tensor, labels: LabelSpec) -> Tensor:
    """Convert a network's (B, channel, ...) logits to one logit for each of `labels.values`.

    For independent regions, a combination's log-odds against the background is the sum of their logits. Only
    the combinations in `values` can result, so a nested region never lies outside its parent.
    """
    if not labels.regions:
        return logits
    channels = logits.to(torch.float32, memory_format=torch.contiguous_format).unbind(1)
    zeros = torch.zeros_like(channels[0])
    return torch.stack(
        [sum((channels[i] for i in np.flatnonzero(row).tolist()), zeros) for row in labels.membership], 1
    )


def activate_logits(logits: Tensor) -> Tensor:
    """Convert (K, ...) logits to float32 probabilities. Prediction and export share this activation."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format).softmax(0)


def decode_probabilities(probabilities: Tensor) -> Tensor:
    """Return `argmax(0)` as uint8. A running maximum is many times faster over a short leading axis."""
    maximum = probabilities[0]
    indices = torch.zeros_like(maximum, dtype=torch.uint8)
    for index, values in enumerate(probabilities[1:], 1):
        # A comparison with a float output is vectorised.
        candidates = torch.gt(values, maximum, out=torch.empty_like(maximum)).mul_(index)
        torch.maximum(indices, candidates.to(torch.uint8), out=indices)
        maximum = torch.maximum(maximum, values)
    return indices


class Probabilities:
    """Written and read by boxes of (D, H, W), as float32 with the classes first.

    Attributes:
        class_count: The number of label values.
        regions: `LabelSpec.region_indices`.
        predicted_classes: The index of each voxel's predicted label value, as uint8.
        is_finite: Whether every value written was finite.
    """

    def __init__(self, class_count: int, shape: Sequence[int], regions: RegionIndices = ()) -> None:
        self.regions = regions
        self.class_count, self.shape, self.is_finite = class_count, tuple(shape), True
        self._allocate_storage()

    def _allocate_storage(self) -> None:
        self._values = torch.empty(self.class_count, *self.shape)
        self.predicted_classes = torch.empty(self.shape, dtype=torch.uint8)

    def __setitem__(self, box: Box, values: Tensor) -> None:
        if not values[0].sum().isfinite():
            self.is_finite, values = False, torch.zeros_like(values)
        self._write_box(box, values)

    def _write_box(self, box: Box, values: Tensor) -> None:
        self._values[:, *box], self.predicted_classes[box] = values, decode_probabilities(values)

    def __getitem__(self, box: Box) -> Tensor:
        return self._values[:, *box]

    def get_maximum(self, box: Box) -> Tensor:
        """Return the probability of each voxel's predicted class."""
        return self[box].amax(0)

    def get_class_probability(self, box: Box, index: int) -> Tensor:
        """Return the probability of class `index`. It is exact at least where that class is predicted."""
        first, *others = (self[box][member] for member in get_class_members(index, self.regions))
        return sum(others, first)

    def sum_probabilities(self, box: Box) -> Tensor:
        """Return, for each label value, the sum of its probabilities above `MIN_SUMMED_PROBABILITY`."""
        return torch.stack([torch.threshold(item, MIN_SUMMED_PROBABILITY, 0).sum() for item in self[box]])

    def suppress_class(self, box: Box, voxels: Tensor, index: int) -> None:
        """Zero the probability of class `index`, the predicted class of `voxels`, without renormalising."""
        values = self[box]
        for member in get_class_members(index, self.regions):
            values[member].masked_fill_(voxels, 0)
        self.predicted_classes[box][voxels] = decode_probabilities(values[:, voxels])

    def renormalise_box(self, box: Box) -> None:
        """Make each voxel's probabilities sum to 1. A voxel with none left becomes background."""
        values = self[box]
        values[0].add_(values.sum(0) == 0)
        values.div_(values.sum(0))

    def iterate_chunks(self, box: Box = FULL_BOX) -> Iterator[Box]:
        """Partition `box` into boxes that are small enough to copy."""
        bounds = tuple(slice(*span.indices(size)[:2]) for span, size in zip(box, self.shape, strict=True))
        return split_box(bounds, MAX_TILE_VALUES)


class TopTwoProbabilities(Probabilities):
    """Four bytes per voxel for any number of classes, since a boundary separates only two of them."""

    def _allocate_storage(self) -> None:
        self._values, self._indices = torch.empty(2, 2, *self.shape, dtype=torch.uint8)
        self.predicted_classes = self._indices[0]

    def _write_box(self, box: Box, values: Tensor) -> None:
        # Non-negative floats sort like their bit patterns. With the class index in the lowest byte,
        # `amax` replaces the much slower `topk`.
        reversed_index = 255 - torch.arange(self.class_count, dtype=torch.int32, device=values.device)
        keys = (values.view(torch.int32) & ~255).bitwise_or_(reversed_index.view(-1, 1, 1, 1))
        first = keys.amax(0)
        second = keys.scatter_(0, 255 - (first.long() & 255)[None], 0).amax(0)
        top_keys = torch.stack([first, second])
        self._indices[:, *box] = 255 - (top_keys & 255)
        largest, second_largest = top_keys.view(torch.float32).mul_(255).round_()
        self._values[0][box] = largest.clamp_(1, 255)  # Blending in float16 can exceed 1.
        self._values[1][box] = second_largest.clamp_(max=largest - 1)  # Rounding must not create a tie.

    def __getitem__(self, box: Box) -> Tensor:
        values = self._values[:, *box] / 255
        dense = torch.zeros(self.class_count, *values.shape[1:])
        return dense.scatter_add_(0, self._indices[:, *box].long(), values)

    def get_maximum(self, box: Box) -> Tensor:
        return self._values[0][box] / 255

    def get_class_probability(self, box: Box, index: int) -> Tensor:
        if not self.regions:
            return self.get_maximum(box)
        return (self._values[:, *box] / 255 * self._select_class(self._indices[:, *box], index)).sum(0)

    def sum_probabilities(self, box: Box) -> Tensor:
        values = torch.threshold(self._values[:, *box].double().div_(255), MIN_SUMMED_PROBABILITY, 0)
        return self._indices[:, *box].flatten().bincount(values.flatten(), self.class_count)

    def suppress_class(self, box: Box, voxels: Tensor, index: int) -> None:
        if self.regions:  # The second value may belong to the region too.
            is_member = voxels & self._select_class(self._indices[1][box], index)
            self._indices[1][box].masked_fill_(is_member, 0)
            self._values[1][box].masked_fill_(is_member, 0)
        for first, second in (self._indices[:, *box], self._values[:, *box]):
            first[voxels] = second[voxels]
            second.masked_fill_(voxels, 0)

    def _select_class(self, indices: Tensor, class_index: int) -> Tensor:
        return torch.from_numpy(select_class(indices.numpy(), class_index, self.regions))

    def renormalise_box(self, box: Box) -> None:
        largest, second_largest = self._values[:, *box]
        largest.masked_fill_(second_largest == 0, 255)


def allocate_probabilities(labels: LabelSpec, shape: Sequence[int], exact: bool = False) -> Probabilities:
    is_dense = exact or len(labels.values) * prod(shape) <= MAX_DENSE_VALUES
    return (Probabilities if is_dense else TopTwoProbabilities)(
        len(labels.values), shape, labels.region_indices
    )
