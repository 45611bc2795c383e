"""In-memory arrays as scans."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from freqseg import io
from freqseg.data.axes import THICK_SLICE_RATIO
from freqseg.data.preprocess import Preprocessing
from freqseg.errors import FreqsegError
from freqseg.io.image import validate_shape
from freqseg.io.scans import prepare_image

ARRAY_PATH = Path("<array>")  # stands for the file name in messages


def create_image(
    array: np.ndarray | Tensor,
    affine: ArrayLike | None,
    spacing: ArrayLike | None,
    preprocessing: Preprocessing,
) -> io.Image:
    """Interpret the arguments of `Model.predict` as a file with the same content would be read."""
    if affine is not None and spacing is not None:
        raise FreqsegError("Pass affine or spacing, not both: the affine includes the spacing.")
    voxels, channel_count = _convert_to_numpy(array), len(preprocessing.channels)
    voxels = voxels.astype(np.uint8) if voxels.dtype == bool else voxels
    if spacing is None:
        is_2d = affine is None and len(preprocessing.spacing) == 2 and voxels.shape[-1:] == (3,)
    else:
        is_2d = _convert_to_numpy(spacing).size == 2
    voxels = _move_channels_last(voxels, channel_count, is_2d)
    is_rgb = voxels.shape[2:] == (3,)
    ndim = voxels.ndim - 1
    validate_shape(ARRAY_PATH, voxels.shape)
    voxels = voxels[..., 0] if voxels.shape[-1] == 1 else voxels
    if affine is not None:
        if (matrix := _convert_to_numpy(affine).astype(float)).shape != (4, 4):
            raise FreqsegError(f"affine must have shape (4, 4), from indices to RAS mm, got {matrix.shape}.")
        return prepare_image(io.Image(voxels, matrix, ndim, ARRAY_PATH, is_rgb=is_rgb), channel_count)

    if spacing is None and ndim == 3 and preprocessing.has_spacing:
        raise FreqsegError("The model was trained on scans with a voxel size. Pass affine or spacing.")
    sizes = np.ones(ndim) if spacing is None else _convert_to_numpy(spacing).astype(float)
    if sizes.shape != (ndim,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise FreqsegError(
            f"spacing must be {ndim} positive values, one per spatial axis, got {sizes.tolist()}."
        )
    is_slice_stack = ndim == 3 and spacing is not None and _is_axial_stack(sizes.tolist(), preprocessing)
    is_raster = ndim == 2 or spacing is None or is_slice_stack
    note = (
        "The array is read as (slices, rows, columns), the order of DICOM. Pass affine for any other order."
    )
    image = io.Image(
        voxels,
        np.diag([*sizes, 1, 1][:4]),
        ndim,
        ARRAY_PATH,
        has_spacing=spacing is not None,
        has_position=not is_raster,
        rows_first=is_raster,
        is_rgb=is_rgb,
        notes=(note,) if is_slice_stack else (),
    )
    return prepare_image(image, channel_count)


def _is_axial_stack(spacing: Sequence[float], preprocessing: Preprocessing) -> bool:
    """Whether thick slices come first, which in RAS order would be sagittal, for a model of axial slices."""
    return preprocessing.slice_axis == 2 and spacing[0] > THICK_SLICE_RATIO * max(spacing[1:])


def _convert_to_numpy(values: ArrayLike | Tensor) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _move_channels_last(array: np.ndarray, channel_count: int, is_2d: bool) -> np.ndarray:
    """Return (*spatial, channels). If `is_2d`, a third axis holds channels even if `channel_count` is 1."""
    if array.ndim == 2 or (array.ndim == 3 and channel_count == 1 and not is_2d):
        return array[..., None]
    if is_2d and array.shape[2:] == (3,):
        return array
    if array.ndim in (3, 4) and channel_count in (array.shape[0], array.shape[-1]):
        return array if array.shape[-1] == channel_count else np.moveaxis(array, 0, -1)
    raise FreqsegError(
        f"The array must have 2 or 3 spatial axes and, first or last, the model's {channel_count} "
        f"channel(s), got shape {array.shape}."
    )
