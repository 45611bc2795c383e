"""Resampling of probabilities from the working grid to the scan's native grid."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from freqseg.data.axes import Axes
from freqseg.data.preprocess import Preprocessing
from freqseg.data.resample import Box, Tile, find_bounding_box, iterate_tiles, shift_box
from freqseg.inference.probabilities import Probabilities, decode_probabilities
from freqseg.io import Image


def compute_native_classes(
    probabilities: Probabilities, preprocessing: Preprocessing, image: Image
) -> np.ndarray:
    """Return the predicted class index of each voxel of `image`, after interpolation."""
    axes, predicted = preprocessing.get_axes(image), probabilities.predicted_classes.numpy()
    if probabilities.shape == axes.shape == preprocessing.get_working_shape(axes):
        return axes.to_file_order(predicted[None])[0]
    indices = torch.zeros(axes.shape, dtype=torch.uint8)
    # Interpolation between background voxels gives only background.
    if foreground_box := find_bounding_box(predicted):
        for tile, values in _iterate_sources(probabilities, preprocessing, axes, foreground_box):
            # A class below 1 / K throughout the tile cannot be the maximum anywhere in it.
            is_candidate = values.amax((1, 2, 3)) >= 1 / probabilities.class_count
            is_candidate[0] = True
            if is_candidate.all():
                indices[tile.target] = decode_probabilities(tile.resize(values))
            else:
                candidates = is_candidate.nonzero()[:, 0].to(torch.uint8).numpy()
                positions = decode_probabilities(tile.resize(values[is_candidate]))
                indices[tile.target] = torch.from_numpy(candidates[positions.numpy()])
    return axes.to_file_order(indices.numpy()[None])[0]


def compute_native_probabilities(
    probabilities: Probabilities, preprocessing: Preprocessing, image: Image
) -> np.ndarray:
    """Return (K, *image.spatial_shape) probabilities of the classes, or of the regions if there are any."""
    axes, regions = preprocessing.get_axes(image), probabilities.regions
    native = torch.zeros(len(regions) or probabilities.class_count, *axes.shape)
    if not regions:
        native[0] = 1
    full_box = tuple(slice(0, size) for size in probabilities.shape)
    for tile, values in _iterate_sources(probabilities, preprocessing, axes, full_box):
        if regions:
            values = torch.stack([values[list(members)].sum(0) for members in regions])
        native[:, *tile.target] = tile.resize(values)
    return axes.to_file_order((native.clamp_(max=1) if regions else native).numpy())


def _iterate_sources(
    probabilities: Probabilities, preprocessing: Preprocessing, axes: Axes, box: Box
) -> Iterator[tuple[Tile, Tensor]]:
    """Yield each native tile that `box` contributes to, with its source probabilities."""
    working_shape, class_count = preprocessing.get_working_shape(axes), probabilities.class_count
    crop_box = preprocessing.get_crop_box(working_shape)
    for tile in iterate_tiles(working_shape, axes.shape, class_count, shift_box(box, crop_box)):
        source = shift_box(tile.source, crop_box, -1)
        inside = tuple(
            slice(max(0, span.start), max(0, min(size, span.stop)))
            for span, size in zip(source, probabilities.shape, strict=True)
        )
        if inside == source:
            yield tile, probabilities[source]
            continue
        padded = torch.zeros(class_count, *(span.stop - span.start for span in source))
        padded[0] = 1  # Voxels outside the centre crop are background.
        padded[:, *shift_box(inside, source, -1)] = probabilities[inside]
        yield tile, padded
