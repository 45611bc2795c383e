"""One model input: its files, and reading them into an image with finite voxels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.io.image import Image, ReadOptions, validate_shape
from freqseg.io.labels import align_values
from freqseg.io.reading import read_file, read_series, validate_image
from freqseg.io.samples import convert_nearly_grey_rgb


@dataclass(frozen=True)
class Scan:
    """The files of one input.

    Attributes:
        name: The case name, from the name of its file or directory.
        paths: One file for each channel, or the files of a DICOM series.
        output_name: The file name for its mask.
        channels: The expected channel count, if known.
        is_series: Whether `paths` are DICOM files.
        notes: Warnings about how the files were selected.
        is_auxiliary: Whether it is a localiser or a screen capture.
    """

    name: str
    paths: tuple[Path, ...]
    output_name: str
    channels: int | None = None
    is_series: bool = False
    notes: tuple[str, ...] = ()
    is_auxiliary: bool = False


def read_scan(scan: Scan) -> Image:
    """Read a scan with its channels stacked, as integers or finite float32."""
    return _load_scan(scan, allow_time_series=False)


def read_scan_frames(scan: Scan) -> list[Image]:
    """Like `read_scan`, but return one image for each frame of a time series, and else a single one."""
    image = _load_scan(scan, allow_time_series=True)
    if not image.is_time_series:
        return [image]
    frames = np.moveaxis(image.array, image.ndim, 0)
    notes = (*image.notes, f"{image.path} is read as a time series of {len(frames)} frames.")
    return [replace(image, array=frame, is_time_series=False, notes=notes) for frame in frames]


def prepare_image(image: Image, channel_count: int | None) -> Image:
    """Validate a decoded or in-memory image, make its voxels finite, and adapt it to `channel_count`."""
    image = _replace_non_finite(validate_image(image))
    if image.array.min() == image.array.max():
        note = f"{image.path} is constant: every voxel is {image.array.flat[0]:g}."
        image = replace(image, notes=(*image.notes, note))
    return _adapt_channels(image, channel_count)


def _adapt_channels(image: Image, channel_count: int | None) -> Image:
    """Convert between grey and RGB where that gives `channel_count` channels and loses no image content."""
    if channel_count == 1:
        return convert_nearly_grey_rgb(image)
    if channel_count == 3 and image.channels == 1 and image.rows_first:
        note = f"{image.path} is grey where colour is expected, so its one channel is repeated."
        array = np.repeat(image.array[..., None], 3, axis=-1)
        return replace(image, array=array, is_rgb=True, notes=(*image.notes, note))
    return image


def _load_scan(scan: Scan, *, allow_time_series: bool) -> Image:
    if scan.is_series:
        image = read_series(scan.paths, ReadOptions(scan.channels, allow_time_series=allow_time_series))
    elif len(scan.paths) == 1:
        image = read_file(scan.paths[0], channel_count=scan.channels, allow_time_series=allow_time_series)
    else:
        image = _stack_channels(scan)
    return prepare_image(replace(image, notes=(*scan.notes, *image.notes)), scan.channels)


def _stack_channels(scan: Scan) -> Image:
    if scan.channels not in (None, len(scan.paths)):
        raise FreqsegError(
            f"{scan.name} has {len(scan.paths)} channel files in {scan.paths[0].parent}, not "
            f"{scan.channels}. Give one file for each channel, ending in _0000, _0001 and so on."
        )
    images: list[Image] = []
    for path in scan.paths:
        images.append(_replace_non_finite(read_file(path)))
        validate_shape(path, (*images[0].spatial_shape, len(scan.paths)))
        if images[-1].channels > 1:
            raise FreqsegError(f"{path} has {images[-1].channels} channels. Give one in each channel file.")
    arrays = [align_values(image, images[0]) for image in images]
    dtype = arrays[0].dtype if len({array.dtype for array in arrays}) == 1 else np.float32
    return replace(
        images[0],
        # Planar in memory, as in a 4-D file: interleaving the channels is several times slower.
        array=np.stack([array.T for array in arrays], dtype=dtype).T,
        notes=tuple(note for image in images for note in image.notes),
        modality=_get_common_value([image.modality for image in images]),
        padding_value=_get_common_value([image.padding_value for image in images]),
    )


def _get_common_value[T](values: list[T]) -> T | None:
    return values[0] if len(set(values)) == 1 else None


def _replace_non_finite(image: Image) -> Image:
    """Replace NaN and -inf by the channel's minimum, and +inf by its maximum."""
    if image.array.dtype.kind != "f":
        return image
    with np.errstate(over="ignore"):
        array = image.array.astype(np.float32, copy=False)
    if np.isfinite([array.min(), array.max()]).all():
        return replace(image, array=array)
    array, replaced_count = array.copy(order="K"), 0
    for channel in np.moveaxis(array, -1, 0) if image.has_channel_axis else [array]:
        finite = channel[np.isfinite(channel)]
        if not finite.size:
            raise FreqsegError(f"{image.path} has only NaN or infinite voxels in a channel. Export it again.")
        replaced_count += channel.size - finite.size
        np.nan_to_num(channel, copy=False, nan=finite.min(), neginf=finite.min(), posinf=finite.max())
    note = f"{image.path} has {replaced_count} NaN or infinite voxels, set to its minimum (+inf: maximum)."
    return replace(image, array=array, notes=(*image.notes, note))
