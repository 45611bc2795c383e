"""The images of the batch page: a strip of slices for each scan, and its contours as a separate layer.

They are cached in the output directory, so that the page covers scans that have left the inbox. A correction
of such a scan's mask is drawn on the cached slices.
"""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import BytesIO
from math import isqrt
from typing import Self

import numpy as np
from PIL import Image as Raster
from pydantic import BaseModel

from freqseg import io
from freqseg.analysis.views import (
    EDGE_LABELS,
    compute_centred_box,
    compute_display_window,
    select_even_indices,
)
from freqseg.data.axes import Axes, find_acquisition_axis
from freqseg.inference.corrections import MaskContent

MAX_SLICE_COUNT = 20
MAX_TILE_SIZE = 640  # pixels along the longer axis
DETAILED_PIXEL_COUNT = 1_300_000  # over all slices
MAX_COMPACT_LENGTH = 38_000  # base64 characters: 500 of these are 19 MB
ORIGINAL_COLOR = "#ffffff"
_PIXELS_PER_LINE_WIDTH = 450  # A browser shrinks a larger tile, which would make a thin line faint.
_CROP_FACTOR = 1.8  # the crop's size, relative to the mask's
_MIN_CROP_FRACTION = 0.4  # of the field of view


class Rendition(BaseModel):
    """Base64 WebP strips with one tile for each slice, from top to bottom. `size` is a tile's (W, H)."""

    size: tuple[int, int]
    scan: str
    contours: str

    @property
    def length(self) -> int:
        return len(self.scan) + len(self.contours)


class SliceSelection(BaseModel):
    """The slices and the crop that a preview shows, in display orientation.

    Attributes:
        slice_numbers: The position of each of `slice_indices` in the scan's file, from 1.
        start: The index in `slice_indices` that is shown first.
        aspect_ratio: The crop's width over its height, in mm.
    """

    slice_indices: list[int]
    slice_numbers: list[int]
    slice_count: int
    start: int
    rows: tuple[int, int]
    columns: tuple[int, int]
    aspect_ratio: float
    edge_labels: tuple[str, str] | None

    @classmethod
    def from_masks(cls, axes: Axes, foreground: np.ndarray, changes: np.ndarray | None) -> Self:
        """Span the (D, H, W) `foreground` and one slice beyond it, and prefer slices with `changes`."""
        slice_count, shape, spacing = len(foreground), foreground.shape[1:], np.array(axes.spacing[1:])
        areas = np.count_nonzero(foreground, axis=(1, 2))
        occupied = np.flatnonzero(areas)
        candidates = (
            np.flatnonzero(np.convolve(areas, [1, 1, 1])[1:-1]) if occupied.size else np.arange(slice_count)
        )
        start = int(areas.argmax()) if occupied.size else slice_count // 2
        required = {start}
        if changes is not None and changes.any():
            changed_areas = np.count_nonzero(changes, axis=(1, 2))
            start = int(changed_areas.argmax())
            required = {start, *_select_evenly(np.flatnonzero(changed_areas), MAX_SLICE_COUNT // 2)}
        remaining = np.setdiff1d(candidates, list(required))
        indices = sorted({*required, *_select_evenly(remaining, MAX_SLICE_COUNT - len(required))})

        box = tuple(slice(0, size) for size in shape)
        if occupied.size and slice_count > 1:
            projection = foreground.any(0)
            bounds = np.array([np.flatnonzero(projection.any(axis))[[0, -1]] + (0, 1) for axis in (1, 0)])
            extent = (np.diff(bounds)[:, 0] * spacing).max()
            length = max(_CROP_FACTOR * extent, _MIN_CROP_FRACTION * (shape * spacing).max())
            box = compute_centred_box(
                bounds.mean(1).tolist(), np.ceil(length / spacing).astype(int).tolist(), shape
            )
        rows, columns = (axis.indices(size)[:2] for axis, size in zip(box, shape, strict=True))
        height, width = np.diff([rows, columns])[:, 0] * spacing
        numbers = _list_slice_numbers(axes)
        return cls(
            slice_indices=indices,
            slice_numbers=numbers[indices].tolist(),
            slice_count=slice_count,
            start=indices.index(start),
            rows=rows,
            columns=columns,
            aspect_ratio=width / height,
            edge_labels=EDGE_LABELS[axes.order[0]] if axes.image.has_position else None,
        )

    def crop_slices(self, volume: np.ndarray) -> np.ndarray:
        """Select from the last three axes of `volume`."""
        return volume[..., slice(*self.rows), slice(*self.columns)][..., self.slice_indices, :, :]

    def fit_tile_size(self, max_size: int) -> tuple[int, int]:
        scale = max_size / max(self.aspect_ratio, 1)
        return max(1, round(scale * self.aspect_ratio)), max(1, round(scale))


def create_axes(grid: io.Image) -> Axes:
    return Axes.from_image(grid, find_acquisition_axis(grid))


def orient_for_display(axes: Axes, array: np.ndarray) -> np.ndarray:
    """Return (C, D, H, W), with anterior or superior up and the patient's right on the left."""
    return axes.to_working_order(array)[..., ::-1, ::-1]


def window_slices(axes: Axes, selection: SliceSelection, foreground: np.ndarray) -> np.ndarray:
    """Return the selected slices of the scan as (N, H, W, 1 or 3) uint8, in one intensity window."""
    image = axes.image
    is_color = image.channels == 3 and (image.is_rgb or image.rows_first)
    channels = selection.crop_slices(orient_for_display(axes, image.array)[: 3 if is_color else 1])
    pixels = np.moveaxis(channels, 0, -1)
    if is_color and pixels.dtype == np.uint8:
        return pixels
    stride = max(1, isqrt(pixels.size // 100_000))
    sample = pixels[:, ::stride, ::stride].astype(np.float32)
    is_inside = selection.crop_slices(foreground)[:, ::stride, ::stride]
    low, high = compute_display_window(sample, is_inside)
    return ((pixels.astype(np.float32) - low) * (255 / max(high - low, 1e-9))).clip(0, 255).astype(np.uint8)


def render_renditions(
    selection: SliceSelection, pixels: np.ndarray, contours: ContourLayer
) -> list[Rendition]:
    """Return a detailed rendition and, unless that is short enough, one within `MAX_COMPACT_LENGTH`."""

    def render(max_size: int, quality: int) -> Rendition:
        size = selection.fit_tile_size(max_size)
        scan_size = min(size[0], pixels.shape[2]), min(size[1], pixels.shape[1])  # The browser enlarges it.
        planes = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
        tiles = [np.asarray(Raster.fromarray(p).resize(scan_size, Raster.Resampling.HAMMING)) for p in planes]
        scan = _encode_webp(np.concatenate(tiles), quality=quality, method=1)
        return Rendition(size=size, scan=scan, contours=contours.render_strip(size))

    max_size = min(MAX_TILE_SIZE, isqrt(DETAILED_PIXEL_COUNT // len(pixels)))
    renditions = [last := render(max_size, 65)]
    while last.length > MAX_COMPACT_LENGTH:
        scale = min(0.85, 1.1 * (MAX_COMPACT_LENGTH / last.length) ** 0.5)
        max_size = int(scale * min(max_size, 2 * max(pixels.shape[1:3])))
        renditions[1:] = [last := render(max_size, 45)]
    return renditions


class ContourLayer:
    """The contours of a mask on the selected slices, over those of the prediction if it was edited."""

    def __init__(
        self,
        selection: SliceSelection,
        content: MaskContent,
        colors: Mapping[str, str],
        original: np.ndarray | None,
    ) -> None:
        axes = create_axes(content.grid)
        self.mask = selection.crop_slices(orient_for_display(axes, content.frames[0])[0])
        self.original = None if original is None else selection.crop_slices(original)
        self.classes, self.colors = content.classes, colors

    def render_strip(self, size: tuple[int, int]) -> str:
        strip = np.zeros((len(self.mask), size[1], size[0], 4), np.uint8)
        (background,), *_ = self.classes.values()
        if self.original is not None:
            original = _resize_labels(self.original, size)
            strip[_find_boundaries(original) & (original != background)] = _parse_color(ORIGINAL_COLOR)
        mask = _resize_labels(self.mask, size)
        is_boundary = _find_boundaries(mask)
        values, pixels = mask[is_boundary], strip[is_boundary]
        for name, class_values in sorted(list(self.classes.items())[1:], key=lambda item: -len(item[1])):
            pixels[np.isin(values, class_values)] = _parse_color(self.colors[name])
        strip[is_boundary] = pixels
        return _encode_webp(np.concatenate(strip), lossless=True, quality=20, method=1)


def _select_evenly(indices: np.ndarray, max_count: int) -> list[int]:
    return indices[select_even_indices(len(indices), max_count)].tolist()


def _list_slice_numbers(axes: Axes) -> np.ndarray:
    """Return the position of each displayed slice along the file's own axis, from 1."""
    shape = axes.image.spatial_shape
    for positions in np.indices(shape, sparse=True):
        numbers = axes.to_working_order(np.broadcast_to(positions, shape))[0, :, 0, 0] + 1
        if numbers[0] != numbers[-1]:
            break
    return numbers if len(numbers) > 1 else np.ones(1, int)


def _resize_labels(planes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    rows, columns = (
        ((np.arange(target) + 0.5) * source / target).astype(int)
        for source, target in zip(planes.shape[1:], size[::-1], strict=True)
    )
    return planes.take(rows, 1).take(columns, 2)


def _find_boundaries(planes: np.ndarray) -> np.ndarray:
    """Mark the pixels within a line width of another value or of the tile's border."""
    is_boundary = np.zeros(planes.shape, bool)
    for distance in range(1, 2 + max(planes.shape[1:]) // _PIXELS_PER_LINE_WIDTH):
        for values, marks in ((planes, is_boundary), (planes.mT, is_boundary.mT)):
            is_different = values[:, distance:] != values[:, :-distance]
            marks[:, distance:] |= is_different
            marks[:, :-distance] |= is_different
            marks[:, :distance] = marks[:, -distance:] = True
    return is_boundary


def _parse_color(color: str) -> list[int]:
    return [*bytes.fromhex(color[1:]), 255]


def _encode_webp(pixels: np.ndarray, **options: int) -> str:
    Raster.fromarray(pixels).save(buffer := BytesIO(), "webp", **options)
    return b64encode(buffer.getvalue()).decode()
