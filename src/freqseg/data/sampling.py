"""Sampling of training patches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from freqseg.data.store import PreparedCase


@dataclass(frozen=True)
class Crops:
    """Crops of one size, each large enough to resample a patch from."""

    images: Tensor  # (B, C, d, h, w)
    labels: Tensor  # (B, d, h, w)
    centres: Tensor  # (B, 3): the position of each patch's centre in its crop
    names: list[str]
    unlabelled_values: list[tuple[int, ...]]


@dataclass(frozen=True)
class Sampler:
    """Draws patch centres.

    Attributes:
        patch: Slices, rows and columns.
        foreground: The probability that a centre is near a class. The class is drawn uniformly.
        labelled_slices: Whether to centre patches only on slices that contain foreground.
    """

    cases: Sequence[PreparedCase]
    patch: tuple[int, ...]
    foreground: float
    labelled_slices: bool = False

    def sample_crops(
        self, rng: np.random.Generator, count: int, radius: np.ndarray, pin_memory: bool = False
    ) -> Crops:
        """Return `count` crops that extend `radius` voxels from their centres, or to the scan's edge."""
        cases, points = zip(*(self._sample_centre(rng) for _ in range(count)), strict=True)
        shapes = np.array([case.label.shape for case in cases])
        centres = np.array(points)
        size = np.minimum(np.ceil(2 * radius + 2 * (radius > 0)).clip(1).astype(int), shapes.max(0))
        starts = np.minimum(np.floor(centres - radius).astype(int), shapes - size).clip(0)
        images = torch.zeros(count, len(cases[0].image), *size, dtype=torch.float16, pin_memory=pin_memory)
        labels = torch.zeros(count, *size, dtype=torch.uint8, pin_memory=pin_memory)
        for index, (case, start) in enumerate(zip(cases, starts, strict=True)):
            source = tuple(map(slice, start, start + size, strict=True))
            label = case.label[source]
            destination = tuple(map(slice, label.shape))
            labels[index][destination] = label
            images[index][:, *destination] = case.image[:, *source]
            case.release_pages()
        names, unlabelled_values = [case.name for case in cases], [case.unlabelled_values for case in cases]
        return Crops(images, labels, torch.from_numpy(centres - starts).float(), names, unlabelled_values)

    @cached_property
    def _cases_by_class(self) -> list[tuple[int, list[PreparedCase]]]:
        cases_by_class = defaultdict(list)
        for case in self.cases:
            for class_index in case.classes.tolist():
                cases_by_class[class_index].append(case)
        return sorted(cases_by_class.items())

    def _sample_centre(self, rng: np.random.Generator) -> tuple[PreparedCase, np.ndarray]:
        extent = np.array(self.patch) - 1
        if self._cases_by_class and rng.random() < self.foreground:
            class_index, candidates = self._cases_by_class[rng.integers(len(self._cases_by_class))]
            case = candidates[rng.integers(len(candidates))]
            landmark = rng.choice(case.landmarks[case.classes.searchsorted(class_index)])
            centre = np.unravel_index(landmark, case.label.shape) + rng.uniform(-0.3, 0.3, 3) * extent
        else:
            case = self.cases[int(rng.integers(len(self.cases)))]
            centre = rng.uniform(0, case.label.shape) - 0.5
        shape = np.array(case.label.shape)
        if self.labelled_slices and len(case.labelled_slices):
            centre[0] = rng.choice(case.labelled_slices)
        # A patch may extend slightly beyond the scan, so that the edge's position in the patch varies.
        margin = np.minimum(extent, shape - 1) / 2 - rng.uniform(0, 0.1, 3) * extent
        centre = centre.clip(margin, shape - 1 - margin)
        # Aligned with the voxel grid, so that an unwarped patch is not blurred by interpolation.
        return case, (centre - extent / 2).round() + extent / 2
