"""PNG, JPEG, BMP and GIF, through Pillow: rows by columns, with no spacing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageOps, ImageSequence

from freqseg.errors import FreqsegError
from freqseg.io.colours import convert_values_to_rgb, is_colour
from freqseg.io.image import MAX_DEFLATE_RATIO, Image, ReadOptions, validate_data_size, validate_shape
from freqseg.io.samples import apply_label_palette, collapse_grey_rgb, remove_alpha

_DECODERS = ("PNG", "JPEG", "TIFF", "BMP", "GIF")  # Files with the wrong extension are common.


def decode_image(path: Path, options: ReadOptions) -> Image:
    """Read a file in the orientation in which viewers display it."""
    with _open_file(path) as file:
        # The further frames of an MPO (JPEG) file are previews.
        frame_count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
        if frame_count > 1:
            options.validate_time_series(path, frame_count)
        validate_shape(path, (frame_count, file.height, file.width, len(file.getbands())))
        if file.format != "TIFF":
            max_byte_count = path.stat().st_size * MAX_DEFLATE_RATIO
            validate_data_size(path, (file.height, file.width), _get_min_pixel_size(file), max_byte_count)
        is_rotated = file.format != "PNG" and file.getexif().get(ExifTags.Base.Orientation, 1) != 1
        keep_indices = options.as_label and file.mode == "P"
        palette = np.reshape(file.getpalette(), (-1, 3)) if keep_indices else None
        if frame_count > 1:
            frames = [_read_frame(frame.convert("RGB"), False) for frame in ImageSequence.Iterator(file)]
            array = np.stack(frames, axis=2)
        elif file.format == "PNG" and file.mode in ("RGB", "RGBA") and ";16" in str(file.tile[0].args):
            import imagecodecs  # Pillow would keep only the high byte of 16-bit colour.

            array = imagecodecs.png_decode(path.read_bytes())
        else:
            array = _read_frame(file, keep_indices)

    image = Image(
        array,
        np.eye(4),
        2,
        path,
        has_spacing=False,
        has_position=False,
        rows_first=True,
        notes=(f"{path} was rotated upright, as its EXIF orientation specifies.",) if is_rotated else (),
        is_time_series=frame_count > 1,
    )
    if palette is not None:
        return apply_label_palette(image, palette)
    if image.channels in (2, 4):
        image = remove_alpha(image, as_label=options.as_label)
    return collapse_grey_rgb(replace(image, is_rgb=image.channels == 3))


def has_color_header(path: Path) -> bool:
    """Whether the header allows colour. No pixels are decoded."""
    with _open_file(path) as file:
        return PIL.Image.getmodebase(file.mode) != "L"


def _open_file(path: Path) -> Any:
    try:
        return PIL.Image.open(path, formats=_DECODERS)
    except PIL.Image.DecompressionBombError as error:
        raise FreqsegError(
            f"{path} claims more pixels than the limit of {2 * (PIL.Image.MAX_IMAGE_PIXELS or 0):,} "
            "for this format. Save it as TIFF, cut it into tiles, or downsample it."
        ) from error


def _get_min_pixel_size(file: Any) -> float:
    """Return a lower bound of the bytes per pixel before compression. JPEG needs a bit per 8×8 block."""
    if file.format == "PNG" and file.mode in ("LA", "RGB", "RGBA", "I;16"):
        return 2
    return (
        1 if file.format in ("JPEG", "MPO") or (file.format == "PNG" and file.tile[0].args == "L") else 1 / 8
    )


def _read_frame(frame: Any, keep_indices: bool) -> np.ndarray:
    ImageOps.exif_transpose(frame, in_place=True)
    if frame.mode in ("CMYK", "YCbCr", "PA") or (frame.mode == "P" and not keep_indices):
        frame = frame.convert("RGBA")
    array = np.array(frame)
    return array.astype(np.uint8) if frame.mode == "1" else array


def encode_image(image: Image, path: Path) -> None:
    """Write a 2-D mask as PNG, or a time series of them as animated PNG."""
    array = image.array
    min_value, max_value = int(array.min()), int(array.max())
    is_representable = min_value >= 0 and (max_value < 2**16 or is_colour(max_value))
    if image.ndim != 2 or array.dtype.kind == "f" or not is_representable:
        raise FreqsegError(
            f"{image.path} cannot hold this result: PNG is for 2-D masks with values from 0 to 65535. "
            "Name it .tif or .nii.gz."
        )
    if image.is_time_series:
        import imagecodecs  # Pillow would merge consecutive identical frames.

        frames = np.moveaxis(array, 2, 0)
        frames = convert_values_to_rgb(frames) if is_colour(max_value) else frames[..., None]
        path.write_bytes(imagecodecs.apng_encode(np.ascontiguousarray(frames)))
    else:
        pixels = convert_values_to_rgb(array) if is_colour(max_value) else array
        PIL.Image.fromarray(np.ascontiguousarray(pixels)).save(path, "PNG", compress_level=1)
