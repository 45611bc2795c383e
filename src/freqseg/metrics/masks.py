"""Validating a pair of label arrays, and ordering their axes for fast iteration."""

import numpy as np
from numpy.typing import ArrayLike

from freqseg.errors import FreqsegError
from freqseg.io.labels import ROUNDING_TOLERANCE

# Whole volumes are processed in chunks of about this many voxels, so that temporaries stay in the cache.
CHUNK_VOXELS = 1 << 18


def validate_masks(
    predicted: ArrayLike, reference: ArrayLike, ignore: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return both masks as integer arrays of one shape, each holding `ignore` wherever the reference does."""
    predicted, reference = (
        _convert_to_integers(predicted, "prediction"),
        _convert_to_integers(reference, "reference"),
    )
    if predicted.shape != reference.shape:
        raise FreqsegError(
            f"The prediction has shape {predicted.shape} and the reference {reference.shape}. "
            "Resample the prediction onto the reference's grid."
        )
    if reference.size == 0:
        raise FreqsegError(
            f"The masks have shape {reference.shape} and so no voxels. Check how they were sliced."
        )
    if ignore is not None:
        predicted = np.where(reference == ignore, reference, predicted)
    return predicted, reference


def reorder_axes(predicted: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return both masks C-contiguous and without axes of length 1, and the input axes that remain.

    Axes are sorted by the reference's strides, so NIfTI's Fortran order costs no copy.
    """
    order = sorted(range(reference.ndim), key=lambda axis: -abs(reference.strides[axis]))
    axes = [axis for axis in order if reference.shape[axis] > 1] or order[:1]
    shape = [reference.shape[axis] for axis in axes]
    predicted, reference = (
        np.ascontiguousarray(mask.transpose(order)).reshape(shape) for mask in (predicted, reference)
    )
    return predicted, reference, axes


def _convert_to_integers(mask: ArrayLike, role: str) -> np.ndarray:
    array = np.atleast_1d(mask)
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if array.dtype.kind != "f":
        raise FreqsegError(
            f"The {role} is not an array of label values. Pass an integer array, "
            "or use freqseg.evaluate for files."
        )
    with np.errstate(invalid="ignore"):  # NaN and infinity fail the comparison below
        rounded = np.rint(array).astype(np.int32)
        is_integral = (np.abs(array - rounded) <= ROUNDING_TOLERANCE).all()
    if not is_integral:
        raise FreqsegError(
            f"The {role} holds values that are not integers. "
            "If they are probabilities, threshold them or take the argmax first."
        )
    return rounded
