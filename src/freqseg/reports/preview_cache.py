"""The previews of an output directory: for each mask, a JSON file and a compressed copy of its prediction."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from isal import isal_zlib
from pydantic import BaseModel

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.inference.class_styles import create_styles
from freqseg.inference.corrections import CurrentMask, MaskContent, MaskDirectory
from freqseg.inference.digests import compute_digest
from freqseg.reports.previews import (
    ContourLayer,
    Rendition,
    SliceSelection,
    create_axes,
    orient_for_display,
    render_renditions,
    window_slices,
)

CACHE_DIRECTORY = ".freqseg-previews"


class Preview(BaseModel):
    """`renditions` are in order of decreasing detail.

    Attributes:
        selection_key: Identifies the mask for which the slices were selected.
        contour_key: Identifies the mask and the colours of the contours.
        colors: By class name.
        has_original: Whether the contours of the prediction are drawn under those of its correction.
    """

    selection_key: str
    contour_key: str
    selection: SliceSelection
    colors: dict[str, str]
    has_original: bool
    renditions: list[Rendition]


class PreviewCache:
    """The cached files of one mask. A missing or damaged file is a cache miss."""

    def __init__(self, masks: MaskDirectory, current: CurrentMask) -> None:
        self.masks, self.current = masks, current
        self.record, self.styles = (
            masks.manifest.predictions.get(current.mask),
            masks.get_styles(current.mask),
        )
        self.selection_key = current.measurement.cache_key
        self.contour_key = compute_digest(self.selection_key, self.styles)
        self._path = masks.path / CACHE_DIRECTORY / f"{_get_cache_name(masks, current.mask)}.json"

    def read_preview(self) -> Preview | None:
        try:
            return Preview.model_validate_json(self._path.read_bytes())
        except OSError, ValueError:
            return None

    def create_preview(self, image: io.Image, content: MaskContent | None) -> None:
        """Select and encode slices of `image`. `content` saves reading the current mask."""
        content = content or self.masks.read_mask(self.current.mask, self.current.file)
        if content.frames[0].shape != image.spatial_shape:  # Version 0.1.0 recorded no grid to align it to.
            return
        axes, original = create_axes(image), self._read_original(content)
        mask = orient_for_display(axes, content.frames[0])[0]
        if self.record and not self.current.measurement.is_edited:
            self._write_original(mask, self.record.mask_digest)
        changes = None if original is None else mask != original
        foreground = mask != next(iter(content.classes.values()))[0]
        if changes is not None:
            foreground |= changes
        selection = SliceSelection.from_masks(axes, foreground, changes)
        contours = self._create_contours(selection, content, original)
        preview = Preview(
            selection_key=self.selection_key,
            contour_key=self.contour_key,
            selection=selection,
            colors=dict(contours.colors),
            has_original=original is not None,
            renditions=render_renditions(selection, window_slices(axes, selection, foreground), contours),
        )
        _write_file(self._path, preview.model_dump_json().encode())

    def refresh_preview(self) -> Preview | None:
        """Return the preview, with its contours drawn again if the mask or its colours have changed."""
        preview = self.read_preview()
        if preview is None or preview.contour_key == self.contour_key:
            return preview
        try:
            content = self.masks.read_mask(self.current.mask, self.current.file)
        except FreqsegError:
            return None
        original = self._read_original(content)
        contours = self._create_contours(preview.selection, content, original)
        for rendition in preview.renditions:
            rendition.contours = contours.render_strip(rendition.size)
        preview.contour_key, preview.colors = self.contour_key, dict(contours.colors)
        preview.has_original = original is not None
        _write_file(self._path, preview.model_dump_json().encode())
        return preview

    def _create_contours(
        self, selection: SliceSelection, content: MaskContent, original: np.ndarray | None
    ) -> ContourLayer:
        colors = {name: style.color for name, style in (create_styles(content.classes) | self.styles).items()}
        return ContourLayer(selection, content, colors, original)

    def _write_original(self, mask: np.ndarray, mask_digest: str) -> None:
        """Keep the predicted values, since a correction usually replaces their file."""
        data = mask_digest.encode() + isal_zlib.compress(
            np.ascontiguousarray(mask, self._get_dtype()).data, 1
        )
        _write_file(self._path.with_suffix(".mask"), data)

    def _read_original(self, content: MaskContent) -> np.ndarray | None:
        """Return the prediction of an edited mask in display orientation, if it is cached."""
        if not (self.record and self.current.measurement.is_edited):
            return None
        prefix, shape = self.record.mask_digest.encode(), create_axes(content.grid).shape
        with suppress(OSError, ValueError, isal_zlib.error):  # type: ignore[arg-type]
            if (data := self._path.with_suffix(".mask").read_bytes()).startswith(prefix):
                values = isal_zlib.decompress(data.removeprefix(prefix))
                return np.frombuffer(values, self._get_dtype()).reshape(shape)
        return None

    def _get_dtype(self) -> np.dtype:
        classes = self.masks.manifest.classes[self.current.mask]
        return io.select_smallest_dtype([value for values in classes.values() for value in values])


def prune_cache(masks: MaskDirectory, current_masks: Iterable[CurrentMask]) -> None:
    """Delete the slices of scans whose masks were deleted."""
    names = {_get_cache_name(masks, current.mask) for current in current_masks}
    for path in list((masks.path / CACHE_DIRECTORY).glob("*")):
        if path.stem not in names:
            path.unlink()


def _get_cache_name(masks: MaskDirectory, mask: str) -> str:
    return compute_digest(mask, masks.manifest.sources[mask])[:32]


def _write_file(path: Path, content: bytes) -> None:
    with io.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
