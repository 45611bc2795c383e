"""Masks and probabilities, written on the grid of the scan that they were predicted for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.io.files import write_atomically
from freqseg.io.formats import get_format
from freqseg.io.image import Image
from freqseg.io.labels import find_label_values, select_smallest_dtype

if TYPE_CHECKING:  # It imports pydantic, which reading a scan does not need.
    from freqseg.io.segments import Segment, SegmentSpecs


def write_mask(mask: np.ndarray, like: Image, path: Path) -> None:
    """Write label values with the geometry of `like`, in the format that the extension of `path` selects."""
    _validate_grid(mask.shape, like)
    _write_array(_to_smallest_dtype(mask), like, path, is_time_series=False)


def write_mask_frames(masks: Sequence[np.ndarray], like: Image, path: Path) -> None:
    """Write the masks of a time series as one file. `like` is any of its frames."""
    _validate_grid(masks[0].shape, like)
    frames = np.stack([_to_smallest_dtype(mask) for mask in masks])
    _write_array(np.moveaxis(frames, 0, -1), like, path, is_time_series=True)


def write_image(image: Image, path: Path) -> None:
    """Write a scan's voxels and geometry."""
    _write_array(image.array, image, path, is_time_series=False)


def write_probabilities(probabilities: np.ndarray, like: Image, path: Path) -> None:
    """Write (classes, *spatial) as float32, with the classes as channels."""
    _validate_grid(probabilities.shape[1:], like)
    array = np.moveaxis(probabilities.astype(np.float32, copy=False), 0, -1)
    _write_array(array, like, path, is_time_series=False)


def write_probability_frames(probabilities: Sequence[np.ndarray], like: Image, path: Path) -> None:
    """Write (classes, *spatial) for each frame of a time series as one file. `like` is any of its frames."""
    _validate_grid(probabilities[0].shape[1:], like)
    array = np.moveaxis(np.stack(probabilities, dtype=np.float32), (0, 1), (-2, -1))
    _write_array(array, like, path, is_time_series=True)


def check_dicom_seg_support() -> None:
    """Raise `FreqsegError` unless the optional dependency of `write_dicom_seg` is installed."""
    if find_spec("highdicom") is None:
        raise FreqsegError(
            "Writing DICOM SEG needs highdicom, from the extra freqseg[dicom-seg]. Without a C++ compiler, "
            "run `pip install --no-deps highdicom`. DICOM RTSTRUCT (--rtstruct) needs no extra."
        )


def write_dicom_seg(
    mask: np.ndarray, like: Image, path: Path, segments: SegmentSpecs, model_hash: str = ""
) -> None:
    """Write a DICOM SEG that references the series of `like`. `mask` may have a trailing axis of layers.

    Like any DICOM file of that study, it carries the patient's name and identifiers. Its UIDs are derived
    from the series, `mask`, `segments` and `model_hash`.
    """
    check_dicom_seg_support()
    from freqseg.io.dicom_seg import encode_seg

    _validate_grid(mask.shape[: like.ndim], like)
    encode_seg(mask, like, path, _describe_segments(mask, segments), model_hash)


def write_rtstruct(
    mask: np.ndarray, like: Image, path: Path, segments: SegmentSpecs, model_hash: str = ""
) -> None:
    """Write a DICOM RT Structure Set, with the same arguments and identifiers as `write_dicom_seg`."""
    from freqseg.io.dicom_rtstruct import encode_rtstruct

    _validate_grid(mask.shape[: like.ndim], like)
    encode_rtstruct(mask, like, path, _describe_segments(mask, segments), model_hash)


def _describe_segments(mask: np.ndarray, segments: SegmentSpecs) -> tuple[Segment, ...]:
    """A mapping of names is completed with the unnamed values of `mask`."""
    from freqseg.io.segments import create_segments

    if isinstance(segments, Mapping):
        segments = {int(value): "" for value in find_label_values(mask)} | dict(segments)
    return create_segments(segments)


def _validate_grid(shape: tuple[int, ...], like: Image) -> None:
    if shape != like.spatial_shape:
        raise ValueError(f"The shape {shape} differs from that of {like.path}, {like.spatial_shape}.")


def _to_smallest_dtype(mask: np.ndarray) -> np.ndarray:
    return mask.astype(select_smallest_dtype((int(mask.min()), int(mask.max()))), copy=False)


def _write_array(array: np.ndarray, like: Image, path: Path, *, is_time_series: bool) -> None:
    file_format = get_format(path)
    if file_format is None or file_format.mask_extension:
        raise FreqsegError(f"The format of {path} cannot hold this result. Name it .nii.gz, .nrrd or .tif.")
    image = replace(like, array=array, path=path, is_time_series=is_time_series)
    with write_atomically(path) as temporary_path:
        file_format.load_codec().encode_image(image, temporary_path)
