"""A labelled scan on the model's working grid, cropped so that it can be predicted many times."""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from freqseg.analysis.views import compute_centred_box, compute_foreground_mask
from freqseg.data.axes import Axes
from freqseg.data.resample import Box
from freqseg.inference.model import Model
from freqseg.io import Image


@dataclass(frozen=True)
class ValidationCrop:
    """`volume` is (C, D, H, W) before normalisation, `label` is encoded, `axes` is their grid."""

    model: Model
    volume: Tensor
    label: np.ndarray
    axes: Axes
    unlabelled_values: tuple[int, ...] = ()

    @classmethod
    def from_image(
        cls,
        model: Model,
        image: Image,
        indices: np.ndarray,
        max_voxel_count: int,
        unlabelled_values: tuple[int, ...] = (),
    ) -> Self:
        """Crop the model's input to at most `max_voxel_count` voxels around the centre of the label."""
        metadata, preprocessing = model.metadata, model.metadata.preprocessing
        native_axes = preprocessing.get_axes(image)
        label = preprocessing.prepare_label(indices, image).numpy()
        spacing = np.array((native_axes.spacing[0], *preprocessing.spacing)[-3:])
        box = select_crop_box(label, spacing, max_voxel_count)
        volume = preprocessing.resample(image)[:, *box].clone()

        # The crop states the working spacing, or a model without spacings would resample it again.
        ras_order = np.argsort(native_axes.order)
        array = np.moveaxis(volume.numpy(), 0, -1).transpose(*ras_order, 3)
        affine = np.diag([*spacing[ras_order], 1])
        crop = Image(array, affine, 3, image.path, modality=image.modality)
        overrides = {
            "preprocessing": preprocessing.model_copy(update={"has_spacing": True}),
            "decoding": metadata.decoding.model_copy(update={"mirror": False}),
            "training": None,
        }
        crop_model = replace(model, metadata=metadata.model_copy(update=overrides))
        return cls(crop_model, volume, label[box], preprocessing.get_axes(crop), unlabelled_values)

    def predict(self, volume: Tensor) -> np.ndarray:
        """Return the encoded mask of the labelled classes for `volume`, a perturbed copy of `self.volume`."""
        mask = self.model.segment(self._build_image(volume)).array
        labels = self.model.metadata.labels
        indices = self.axes.to_working_order(labels.encode(mask))[0]
        return labels.remove_unlabelled_classes(indices, self.unlabelled_values)

    def list_classes(self) -> list[int]:
        """Return the indices of the foreground classes in `label`."""
        labels = self.model.metadata.labels
        present = np.flatnonzero(np.bincount(self.label.ravel()))
        return [i for i in range(1, len(labels.class_names)) if labels.select_class(present, i).any()]

    def extract_batch(self, patch: tuple[int, ...]) -> Tensor:
        """Return a batch as in training, centred on the label: one 3-D patch, or three 2-D patches."""
        normalised = self.model.metadata.preprocessing.prepare_image(self._build_image(self.volume))
        box = compute_centred_box(_find_centre(self.label), (3, *patch)[-3:], self.label.shape)
        batch = normalised[:, *box]
        margins = [(0, size - actual) for size, actual in zip(patch, batch.shape[-len(patch) :], strict=True)]
        batch = torch.nn.functional.pad(batch, [amount for margin in margins[::-1] for amount in margin])
        return batch[None] if len(patch) == 3 else batch.transpose(0, 1)

    def _build_image(self, volume: Tensor) -> Image:
        return replace(self.axes.image, array=np.moveaxis(self.axes.to_file_order(volume.numpy()), 0, -1))


def select_crop_box(label: np.ndarray, spacing: ArrayLike, max_voxel_count: int) -> Box:
    """Return a box around the centre of the (D, H, W) `label`. The physically longest axis shrinks first."""
    sizes = np.array(label.shape, float)
    while prod(sizes.round()) > max_voxel_count:
        sizes[np.argmax(np.where(sizes > 8, sizes * np.asarray(spacing), 0))] *= 0.97
    return compute_centred_box(_find_centre(label), sizes.round().astype(int).tolist(), label.shape)


def _find_centre(label: np.ndarray) -> list[float]:
    coordinates = np.nonzero(compute_foreground_mask(label))
    return [
        float(np.median(axis)) if len(axis) else size / 2
        for axis, size in zip(coordinates, label.shape, strict=True)
    ]
