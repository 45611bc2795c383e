"""Reading a prediction and its reference onto one grid that holds all of both."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from freqseg import io
from freqseg.data.mask_pairing import LabelFiles, MaskPair
from freqseg.errors import FreqsegError
from freqseg.geometry import compute_corner_indices
from freqseg.io.formats import is_dicom
from freqseg.io.label_files import align_label


def read_mask_pair(pair: MaskPair) -> tuple[io.Label, io.Label]:
    """Return the prediction and the reference on the reference's grid, extended if that is cropped."""
    sides = pair.predicted, pair.reference
    labels = [None if _is_dicom_label(side.paths[0]) else io.read_label(side.paths[0]) for side in sides]
    grid: io.Image | None = next((x for x in reversed(labels) if x and not _may_be_cropped(x)), None)
    if grid is None and (scan := pair.reference.scan or pair.predicted.scan):
        grid = io.read_scan(scan)
    if grid is None:
        predicted, reference = labels
        reference = reference or io.read_label(pair.reference.paths[0])
        with suppress(FreqsegError):  # Without its series, a structure set is read on the reference's grid.
            predicted = predicted or io.read_label(pair.predicted.paths[0])
        grid = _enclose_grids(reference, predicted) if predicted else reference
    predicted, reference = (_read_on_grid(*item, grid) for item in zip(sides, labels, strict=True))
    return predicted, reference


def _is_dicom_label(path: Path) -> bool:
    if not is_dicom(path):
        return False
    from freqseg.io.dicom_references import is_dicom_label  # pydicom is slow to import.

    return is_dicom_label(path)


def _may_be_cropped(label: io.Label) -> bool:
    """Slicer crops a segmentation to its segments."""
    return label.is_empty_placeholder or (label.has_position and bool(label.label_names))


def _enclose_grids(reference: io.Label, predicted: io.Label) -> io.Image:
    """Return the smallest grid with the voxel lattice of `reference` that holds both masks."""
    if reference.is_empty_placeholder or predicted.is_empty_placeholder:
        return predicted if reference.is_empty_placeholder else reference
    predicted_corners = np.linalg.solve(reference.affine, predicted.affine) @ compute_corner_indices(
        predicted.spatial_shape
    )
    indices = np.rint(
        np.hstack([compute_corner_indices(reference.spatial_shape), predicted_corners])[:3]
    ).astype(int)
    start = indices.min(axis=1)
    shape = tuple((indices.max(axis=1) + 1 - start).tolist()[: reference.ndim])
    if np.prod(shape, dtype=float) > io.MAX_VOXELS:
        return reference  # They are not masks of one scan, which aligning them will report.
    affine = reference.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ start
    return replace(reference, array=np.broadcast_to(np.uint8(0), shape), affine=affine)


def _read_on_grid(files: LabelFiles, first: io.Label | None, grid: io.Image) -> io.Label:
    if first is None or len(files.paths) > 1 or files.structure_names:
        return io.read_case_label(files.paths, files.structure_names, grid)
    return first if first is grid else align_label(first, grid)
