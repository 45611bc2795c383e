"""Slices in radiological orientation: anterior or superior up, and the patient's right on the left."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
from scipy import ndimage

from freqseg.data.axes import Axes, find_acquisition_axis
from freqseg.data.labels import IGNORE_INDEX
from freqseg.io import Image

MAX_VIEW_SIZE = 1024  # Pixels along each axis.
MIN_CROP_SIZE = 48  # Pixels.
EDGE_LABELS = (("A", "P"), ("R", "L"), ("R", "L"))  # Of the left and right edge, by slice axis.


@dataclass(frozen=True)
class SliceView:
    """One slice for display.

    Attributes:
        pixels: (H, W, 1 or 3), windowed to [0, 1].
        masks: Class indices.
        edge_labels: The anatomical directions of the left and right edge, if the file states them.
        position: Such as "slice 3 of 20"; empty for a 2-D image.
    """

    pixels: np.ndarray
    masks: tuple[np.ndarray, ...]
    spacing: tuple[float, float]
    edge_labels: tuple[str, str] | None = None
    position: str = ""

    def crop_around(self, region: np.ndarray, margin: float = 0.45) -> Self:
        """Return a square around the true pixels of `region`. `margin` is a fraction of their extent."""
        if not region.any():
            return self
        (bounds,) = ndimage.find_objects(region.astype(np.uint8))
        extent = max((axis.stop - axis.start) * step for axis, step in zip(bounds, self.spacing, strict=True))
        length = max(extent * (1 + 2 * margin), MIN_CROP_SIZE * min(self.spacing))
        centre = [(axis.start + axis.stop) / 2 for axis in bounds]
        box = compute_centred_box(centre, [ceil(length / step) for step in self.spacing], region.shape)
        return replace(self, pixels=self.pixels[box], masks=tuple(mask[box] for mask in self.masks))


def compute_centred_box(
    centre: Sequence[float], sizes: Sequence[int], shape: Sequence[int]
) -> tuple[slice, ...]:
    """Return a box of `sizes` around `centre`, shifted or clipped to lie within `shape`."""
    starts = np.clip(np.round(centre - np.divide(sizes, 2)), 0, np.subtract(shape, sizes).clip(0)).astype(int)
    return tuple(slice(start, start + size) for start, size in zip(starts.tolist(), sizes, strict=True))


def compute_foreground_mask(indices: np.ndarray) -> np.ndarray:
    return (indices != 0) & (indices != IGNORE_INDEX)


def select_even_indices(length: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from 0 to `length - 1`."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int).tolist()


class SliceStack:
    """An image and its masks of class indices, as (C, D, H, W) and (D, H, W) in display orientation."""

    def __init__(self, image: Image, *masks: np.ndarray) -> None:
        self.axes = Axes.from_image(image, find_acquisition_axis(image))
        self.channels = self.axes.to_working_order(image.array)[..., ::-1, ::-1]
        self.masks = [self.axes.to_working_order(mask)[0, :, ::-1, ::-1] for mask in masks]

    def select_largest_slice(self, region: np.ndarray | None = None) -> SliceView:
        """Return the slice with most of `region` (default: the first mask), or else the central slice."""
        if region is None and self.masks:
            region = compute_foreground_mask(self.masks[0])
        if region is None or not region.any():
            return self.get_slice(self.channels.shape[1] // 2)
        return self.get_slice(int(region.sum((1, 2)).argmax()))

    def get_slice(self, index: int) -> SliceView:
        image, slice_count = self.axes.image, self.channels.shape[1]
        stride = ceil(max(self.channels.shape[2:]) / MAX_VIEW_SIZE)
        channel_count = 3 if image.channels == 3 and image.rows_first else 1
        pixels = np.moveaxis(self.channels[:channel_count, index, ::stride, ::stride], 0, -1).astype(float)
        masks = tuple(mask[index, ::stride, ::stride] for mask in self.masks)
        row_spacing, column_spacing = self.axes.spacing[-2:]
        low, high = compute_display_window(pixels, compute_foreground_mask(masks[0]) if masks else None)
        return SliceView(
            ((pixels - low) / max(high - low, 1e-9)).clip(0, 1),
            masks,
            (row_spacing * stride, column_spacing * stride),
            EDGE_LABELS[self.axes.order[0]] if image.has_position else None,
            f"slice {index + 1} of {slice_count}" if slice_count > 1 else "",
        )


def compute_display_window(pixels: np.ndarray, foreground: np.ndarray | None) -> tuple[float, float]:
    """Return nearly the full range, narrowed where the foreground would have no contrast, as in CT."""
    low, high = np.percentile(pixels[::2, ::2], [0.5, 99.5])
    if foreground is not None and foreground.any() and pixels.shape[-1] == 1:
        lower_quartile, upper_quartile = np.percentile(pixels[foreground], [25, 75])
        margin = max(3.5 * (upper_quartile - lower_quartile), 0.14 * (high - low))
        low, high = max(low, lower_quartile - margin), min(high, upper_quartile + margin)
    return low, high
