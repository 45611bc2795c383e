"""The voxel grid of a stack of DICOM frames.

ITK's series reader only warns about a missing slice, and ignores gantry tilt. So the grid is computed here
from each slice's position, and rejected if no affine describes it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.io.dicom_frames import Frame
from freqseg.io.image import LPS_TO_RAS

ROUNDING_TOLERANCE_MM = 0.11  # Positions may be stored to a tenth of a millimetre.
_DUPLICATE_TOLERANCE_MM = 1e-3
_DIRECTION_TOLERANCE = 2e-3
_MAX_ROUNDING_TILT_DEGREES = 0.1  # Direction cosines with three decimals are off by up to 0.05°.


def validate_uniform_frames(path: Path, frames: Sequence[Frame]) -> None:
    def is_close(a: np.ndarray | None, b: np.ndarray | None) -> bool:
        return a is b if a is None or b is None else bool(np.abs(a - b).max() < _DIRECTION_TOLERANCE)

    first = frames[0]
    for frame in frames:
        is_rotated = not is_close(frame.directions, first.directions)
        if is_rotated or frame.shape != first.shape or not is_close(frame.spacing, first.spacing):
            raise FreqsegError(
                f"The slices in {path} have mixed {'orientations' if is_rotated else 'sizes'} (compare "
                f"{first.name} and {frame.name}). Keep only the slices of one stack together."
            )


def get_frame_axes(frame: Frame) -> np.ndarray:
    """Return the LPS steps to the next column and the next row, and the unit normal, as matrix rows.

    Rounded direction cosines are orthonormalised as in ITK, so that both give the same grid.
    """
    along_row, down_column = np.asarray(frame.directions)
    normal = np.cross(along_row, down_column)
    axes = np.array([np.cross(down_column, normal), down_column, normal])
    row_spacing, column_spacing = (1.0, 1.0) if frame.spacing is None else frame.spacing
    return axes / np.linalg.norm(axes, axis=1, keepdims=True) * [[column_spacing], [row_spacing], [1.0]]


def group_by_position(path: Path, frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return the frames at each position, along the normal. Several at every position are a time series."""
    normal = get_frame_axes(frames[0])[2]
    heights = np.array([frame.position for frame in frames]) @ normal
    order = np.argsort(heights, kind="stable")
    boundaries = np.flatnonzero(np.diff(heights[order]) >= _DUPLICATE_TOLERANCE_MM) + 1
    groups = [[frames[index] for index in indices] for indices in np.split(order, boundaries)]
    if len({len(group) for group in groups}) > 1:
        first, second, *_ = max(groups, key=len)
        raise FreqsegError(
            f"In {path}, {first.name} and {second.name} lie at the same position. "
            "Keep only the slices of one volume together."
        )
    return groups


def compute_affine(path: Path, frames: Sequence[Frame]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the affine of sorted frames, and warnings.

    A volume's axes are columns, rows and slices. A single slice is rows by columns.
    """
    column_step, row_step, normal = get_frame_axes(frames[0])
    positions = np.array([frame.position for frame in frames])
    notes: tuple[str, ...] = ()
    if len(frames) == 1:
        axes = [row_step, column_step, normal * (frames[0].thickness or 1.0)]
    else:
        step = (positions[-1] - positions[0]) / (len(frames) - 1)
        _validate_even_spacing(path, frames, positions, normal, step)
        shear = np.linalg.norm(np.cross(step, normal))
        tilt = np.degrees(np.arctan2(shear, step @ normal))
        if tilt < _MAX_ROUNDING_TILT_DEGREES or shear * (len(frames) - 1) < 1.5 * ROUNDING_TOLERANCE_MM:
            step = normal * np.linalg.norm(step)
        elif tilt > 0.5:
            notes = (f"{path} has a gantry tilt of {tilt:.1f}°, which is kept in its affine as a shear.",)
        axes = [column_step, row_step, step]
    lps = np.eye(4)
    lps[:3] = np.column_stack([*axes, positions[0]])
    return LPS_TO_RAS @ lps, notes


def _validate_even_spacing(
    path: Path, frames: Sequence[Frame], positions: np.ndarray, normal: np.ndarray, step: np.ndarray
) -> None:
    heights = positions @ normal
    gaps = np.diff(heights)
    deviations = positions - positions[0] - np.outer(range(len(frames)), step)
    if np.abs(deviations).max() <= min(ROUNDING_TOLERANCE_MM, 0.2 * gaps.min()):
        return
    median_gap = np.sort(gaps)[(len(gaps) - 1) // 2]
    index = int(np.abs(gaps - median_gap).argmax())
    if abs(gaps[index] - median_gap) < _DUPLICATE_TOLERANCE_MM:
        distances = np.linalg.norm(deviations, axis=1)
        raise FreqsegError(
            f"In {path}, {frames[distances.argmax()].name} lies {distances.max():.3g} mm to the side of the "
            "other slices. Resample the series to a regular grid."
        )
    raise FreqsegError(
        f"{path} has a missing slice or uneven spacing: the gap between {frames[index].name} (at "
        f"{heights[index]:.2f} mm) and {frames[index + 1].name} (at {heights[index + 1]:.2f} mm) is "
        f"{gaps[index]:.3g} mm, not {median_gap:.3g} mm. Export the whole series again, or resample it."
    )
