"""TIFF, including ImageJ hyperstacks and OME-TIFF, through tifffile.

The spatial axes are slices (if there are several), rows and columns.
"""

import logging
import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from freqseg.errors import FreqsegError
from freqseg.io import raster
from freqseg.io.colours import convert_values_to_rgb, is_colour
from freqseg.io.image import (
    MAX_CHANNELS,
    MAX_DEFLATE_RATIO,
    Image,
    ReadOptions,
    format_shape,
    validate_data_size,
    validate_shape,
)
from freqseg.io.samples import apply_label_palette, collapse_grey_rgb, remove_alpha, select_mask_polarity
from freqseg.io.tiff_calibration import TiffHeader, create_calibration_options, read_calibration

_MAX_COMPRESSION_RATIOS = {
    COMPRESSION.NONE: 1,
    COMPRESSION.PACKBITS: 64,
    COMPRESSION.ADOBE_DEFLATE: MAX_DEFLATE_RATIO,
    COMPRESSION.DEFLATE: MAX_DEFLATE_RATIO,
    COMPRESSION.LZW: 4096,
}
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# By the Orientation tag: the stored axes to flip (0 for rows, 1 for columns). 5 to 8 also swap them.
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}

# tifffile's log messages quote header text. Corrupt files are detected below.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode_image(path: Path, options: ReadOptions) -> Image:
    if not _is_tiff(path):
        return raster.decode_image(path, options)

    with tifffile.TiffFile(path) as file:
        all_series = _select_series(path, file)
        page = all_series[0].keyframe
        shape = (len(all_series), *all_series[0].shape)
        axes = _assign_axes(path, "I" + all_series[0].axes, shape, options)
        validate_shape(path, shape)
        _validate_data(path, file, all_series)
        if is_time_series := "T" in axes:
            options.validate_time_series(path, shape[axes.index("T")])
        arrays = [series.asarray() for series in all_series]
        array = _arrange_axes(np.stack(arrays) if len(arrays) > 1 else arrays[0][None], axes)
        ndim = 3 if "Z" in axes else 2
        spacing, header = read_calibration(path, file, ndim)
        image = Image(
            array.astype(np.uint8) if array.dtype == bool else array,
            np.diag([*(spacing or ()), 1.0, 1.0, 1.0, 1.0][:4]),
            ndim,
            path,
            has_spacing=spacing is not None,
            has_position=False,
            rows_first=True,
            is_time_series=is_time_series,
            header=header,
        )
        image = _interpret_samples(image, file, page, options)
        return _apply_orientation(image, int(page.tags.valueof("Orientation", 1)))


def has_color_header(path: Path) -> bool:
    """Whether the header allows colour. No pixels are decoded."""
    if not _is_tiff(path):
        return raster.has_color_header(path)
    with tifffile.TiffFile(path) as file:
        return file.pages.first.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


def _is_tiff(path: Path) -> bool:
    """False for a PNG or JPEG file with the wrong extension."""
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _select_series(path: Path, file: Any) -> list[Any]:
    """Return the series that form the image. A writer that appends page by page makes one for each page."""
    first, *others = file.series
    if first.kind not in ("generic", "shaped", "ome"):  # Slide scanners add thumbnails and label photographs.
        return [first]
    others = [series for series in others if not series.keyframe.is_reduced]
    if any(file.is_ome or (series.shape, series.dtype) != (first.shape, first.dtype) for series in others):
        raise FreqsegError(f"{path} holds {len(others) + 1} separate images. Save each as a separate file.")
    return [first, *others]


def _assign_axes(path: Path, tiff_axes: str, shape: tuple[int, ...], options: ReadOptions) -> str:
    """Return one of Z, Y, X, T, C and S (samples) for each axis, or `-` for a dispensable one of length 1."""
    axes = "".join(
        axis if axis in "YX" else "-" if size == 1 else axis if axis in "ZTCS" else "?"
        for axis, size in zip(tiff_axes, shape, strict=True)
    )
    if "?" in axes and not {"C", "S"} & set(axes):
        candidates = [i for i, axis in enumerate(axes) if axis == "?" and shape[i] == options.channel_count]
        if len(candidates) == 1:
            axes = f"{axes[: candidates[0]]}C{axes[candidates[0] + 1 :]}"
    if "Z" not in axes:
        axes = axes.replace("?", "Z", 1)
    channel_count = math.prod(size for axis, size in zip(axes, shape, strict=True) if axis in "CS")
    if "?" in axes or (channel_count > MAX_CHANNELS and channel_count != options.channel_count):
        raise FreqsegError(
            f"{path} has the shape {format_shape(shape[shape[0] == 1 :])}, and its metadata does not tell "
            f"slices from channels (at most {MAX_CHANNELS}) and time points. Save it as an ImageJ "
            "hyperstack or OME-TIFF with the correct axes."
        )
    return axes


def _arrange_axes(array: np.ndarray, axes: str) -> np.ndarray:
    """Transpose to Z, Y, X, T, and merge channels and samples into one last axis."""
    array = array.transpose(sorted(range(array.ndim), key=lambda index: "ZYXTCS-".index(axes[index])))
    leading_shape = array.shape[: sum(axis in "ZYXT" for axis in axes)]
    return array.reshape(*leading_shape, *([-1] if {"C", "S"} & set(axes) else []))


def _validate_data(path: Path, file: Any, all_series: list[Any]) -> None:
    """tifffile only logs missing pages and strips, and fills them with zeros."""
    series, page = all_series[0], all_series[0].keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise FreqsegError(
            f"{path} uses the unsupported TIFF compression {page.compression}. Save it with LZW."
        )
    max_byte_count = file.filehandle.size * _MAX_COMPRESSION_RATIOS.get(page.compression, math.inf)
    if not series.is_multifile:
        validate_data_size(path, series.shape, np.min(page.bitspersample) / 8, max_byte_count)
    page_count = (file.imagej_metadata or {}).get("images", 1)
    if series.size < page_count * page.size or len(page.dataoffsets) < math.prod(page.chunked):
        raise EOFError
    if series.dataoffset is None and any(frame is None for frame in series.pages):
        raise EOFError
    if series.kind in ("generic", "uniform", "shaped"):
        file.filehandle.seek(file.pages.next_page_offset)
        if struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0]:
            raise EOFError  # The last readable page points to a further one.


def _interpret_samples(image: Image, file: Any, page: Any, options: ReadOptions) -> Image:
    """Apply the photometric interpretation, and remove alpha."""
    photometric, array = page.photometric, image.array
    if page.extrasamples and image.channels == page.samplesperpixel != options.channel_count:
        last_sample = array[..., -1]
        is_opaque = array.dtype.kind == "u" and last_sample.min() == np.iinfo(array.dtype).max
        # tifffile declares the fourth channel of any array as alpha, unless it is told otherwise.
        holds_data = file.is_shaped and not options.as_label and last_sample.min() != last_sample.max()
        is_alpha = page.extrasamples[-1] in _ALPHA_TYPES and not holds_data
        if is_alpha or (is_opaque and photometric == PHOTOMETRIC.RGB):
            image = remove_alpha(image, as_label=options.as_label)
            array = image.array

    if photometric == PHOTOMETRIC.PALETTE and not image.has_channel_axis:
        palette = page.colormap.T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        if options.as_label:
            return apply_label_palette(image, palette)
        return collapse_grey_rgb(replace(image, array=palette[array], is_rgb=True))
    if photometric == PHOTOMETRIC.MINISWHITE:
        max_value = {"u": 2**page.bitspersample - 1, "i": -1, "f": array.max()}[array.dtype.kind]
        inverted = max_value - array
        if not options.as_label:
            return replace(image, array=inverted)
        if file.is_imagej or file.is_shaped:  # These writers store a mask's values unchanged.
            return image
        return replace(
            image, array=select_mask_polarity(array, inverted, prefer_stored=page.bitspersample > 1)
        )
    if photometric == PHOTOMETRIC.SEPARATED and image.channels == 4 and array.dtype.kind == "u":
        max_value = np.iinfo(array.dtype).max
        rgb = (max_value - array[..., :3]) * (1 - array[..., 3:] / np.float32(max_value))
        return collapse_grey_rgb(replace(image, array=np.rint(rgb).astype(array.dtype), is_rgb=True))
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)  # Its decoder converts YCbCr to RGB.
    if photometric == PHOTOMETRIC.RGB or (photometric == PHOTOMETRIC.YCBCR and is_jpeg):
        return collapse_grey_rgb(replace(image, is_rgb=image.channels == 3))
    if photometric == PHOTOMETRIC.YCBCR and array.dtype == np.uint8:
        ycbcr = PIL.Image.frombytes("YCbCr", (array.size // 3, 1), array.tobytes())
        rgb = np.array(ycbcr.convert("RGB")).reshape(array.shape)
        return collapse_grey_rgb(replace(image, array=rgb, is_rgb=True))
    return image


def _apply_orientation(image: Image, orientation: int) -> Image:
    if orientation not in _FLIPPED_AXES:
        return image
    row_axis = image.ndim - 2
    array = np.flip(image.array, tuple(row_axis + axis for axis in _FLIPPED_AXES[orientation]))
    spacing = image.affine.diagonal().copy()
    if orientation >= 5:
        array = array.swapaxes(row_axis, row_axis + 1)
        spacing[[row_axis, row_axis + 1]] = spacing[[row_axis + 1, row_axis]]
    note = f"{image.path} was rotated upright, as its orientation tag specifies."
    return replace(image, array=array.copy(), affine=np.diag(spacing), notes=(*image.notes, note))


def encode_image(image: Image, path: Path) -> None:
    """Write the axes in ImageJ's order, TZCYX, with the voxel size in the unit of the source file."""
    axes = "ZYX"[-image.ndim :] + "T" * image.is_time_series + "C" * image.has_channel_axis
    stored_axes = "".join(axis for axis in "TZCYX" if axis in axes)
    array = image.array.transpose([axes.index(axis) for axis in stored_axes])
    if is_rgb := array.dtype.kind != "f" and is_colour(int(array.max())):
        array, stored_axes = convert_values_to_rgb(array), f"{stored_axes}S"
    header = image.header if isinstance(image.header, TiffHeader) else TiffHeader()
    is_ome = header.is_ome or ".ome." in path.name.lower()[-9:] or array.dtype.char not in "BHhf"
    write_options = create_calibration_options(image, header, stored_axes, is_ome=is_ome)
    photometric = "rgb" if is_rgb else "minisblack"
    tifffile.imwrite(path, array, photometric=photometric, compression="zlib", **write_options)
