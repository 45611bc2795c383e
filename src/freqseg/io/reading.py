"""The entry point for reading any format."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from freqseg.errors import FreqsegError, emit_warning
from freqseg.io.formats import DICOM, FORMAT_NAMES, detect_format, is_dicom, resolve_header_path
from freqseg.io.image import Image, ReadOptions, translate_decoder_errors
from freqseg.io.names import list_directory


def read_image(path: str | PathLike[str]) -> Image:
    """Read a NIfTI, Analyze, NRRD, MetaImage, DICOM or raster image file, or a directory with one series.

    The result's `array` is in the file's axis order, and its `affine` maps those indices to RAS mm.
    """
    image = read_file(Path(path))
    for note in image.notes:
        emit_warning(note)
    return image


def read_file(
    path: Path,
    *,
    channel_count: int | None = None,
    as_label: bool = False,
    allow_time_series: bool = False,
    grid: Image | None = None,
) -> Image:
    """`read_image` with the fields of `ReadOptions`."""
    options = ReadOptions(channel_count, as_label, allow_time_series, grid)
    if not path.exists():
        raise FreqsegError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return _read_directory(path, options)
    path = resolve_header_path(path)
    file_format = detect_format(path)
    if file_format is None:
        raise FreqsegError(f"{path} is not in a format that freqseg reads. Convert it to {FORMAT_NAMES}.")
    with translate_decoder_errors(path):
        return validate_image(file_format.load_codec().decode_image(path, options))


def read_series(paths: Sequence[Path], options: ReadOptions | None = None) -> Image:
    """Read the DICOM files of one volume."""
    from freqseg.io.dicom import decode_series

    with translate_decoder_errors(paths[0].parent):
        return validate_image(decode_series(paths, options or ReadOptions()))


def is_rgb_image(path: Path) -> bool:
    """Whether a file is an RGB image whose channels differ. False for a corrupt file."""
    file_format = detect_format(path)
    if file_format is None or not (file_format.is_raster or file_format is DICOM):
        return False
    codec = file_format.load_codec()
    try:
        with translate_decoder_errors(path):
            return codec.has_color_header(path) and read_file(path).is_rgb
    except FreqsegError:
        return False


def _read_directory(directory: Path, options: ReadOptions) -> Image:
    from freqseg.io.dicom_series import find_series

    paths = [path for path in list_directory(directory) if is_dicom(path)]
    all_series = find_series(paths)
    if options.as_label and not all_series and len(paths) == 1:  # An RTSTRUCT or SEG is a series of one file.
        return read_file(paths[0], as_label=True, grid=options.grid)
    if not all_series:
        raise FreqsegError(f"{directory} holds no DICOM images. Give a file, or the directory of one series.")
    if len(all_series) > 1:
        raise FreqsegError(
            f"{directory} holds {len(all_series)} DICOM series or separate files: "
            f"{'; '.join(map(str, all_series))}. Move the one to read into a separate directory."
        )
    image = read_series(all_series[0].paths, options)
    return replace(image, notes=(*all_series[0].notes, *image.notes))


def validate_image(image: Image) -> Image:
    """Reject an unusable dtype or affine, and convert the voxels to native byte order."""
    if image.array.dtype.kind not in "uif":
        raise FreqsegError(f"{image.path} holds {image.array.dtype} voxels. Save real numbers (a magnitude).")
    if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
        raise FreqsegError(
            f"{image.path} has no usable geometry: a voxel size is zero or not a number, or two axes "
            "coincide. Correct its header, or export it again."
        )
    return replace(image, array=image.array.astype(image.array.dtype.newbyteorder("="), copy=False))
