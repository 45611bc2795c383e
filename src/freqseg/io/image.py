"""A voxel array with its geometry, and the limits that every codec enforces."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.geometry import compute_voxel_sizes

MAX_VOXELS = 2**31  # Over all channels and frames: 1024 × 1024 × 2048.
MAX_CHANNELS = 32
MAX_CLASSES = 255  # Including the background. The remaining uint8 value marks ignored voxels.
MAX_DEFLATE_RATIO = 1032
MAX_SEQUENCE_COUNT = 4  # A longer unmarked fourth axis is more likely time than MR sequences.

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Its own inverse.


@dataclass(frozen=True, eq=False)
class Image:
    """A scan or a label, as its file stores it.

    Attributes:
        array: The spatial axes in the file's order, then a time axis if `is_time_series`, then a channel
            axis if there are several channels.
        affine: 4×4, from voxel indices to RAS mm.
        ndim: The number of spatial axes, 2 or 3.
        path: The file, or the directory of a DICOM series.
        has_spacing: Whether the file gives a voxel size. If not, the spacing is 1.
        has_position: Whether the file gives world coordinates.
        rows_first: Whether the last spatial axes are known to be rows and columns, as in a raster image.
        notes: Warnings about how the file was read.
        label_names: Names that the file gives to label values, such as Slicer's segments.
        palette: The colour of each label value in a palette image, as 0xRRGGBB.
        modality: The DICOM modality, such as "CT", if the file states one.
        padding_value: The intensity that the header declares for voxels outside the field of view.
        patient_digest: A digest of the DICOM patient ID, for grouping cases in memory. Never stored.
        is_rgb: Whether the channels are red, green and blue.
        is_time_series: Whether `array` has a time axis. Only `ReadOptions.allow_time_series` gives one.
        has_layers: Whether the last axis holds layers of overlapping segments. Each label value then occurs
            in one layer only.
        header: What the format's encoder needs to reproduce the grid exactly.
    """

    array: np.ndarray = field(repr=False)
    affine: np.ndarray
    ndim: int
    path: Path
    has_spacing: bool = True
    has_position: bool = True
    rows_first: bool = False
    notes: tuple[str, ...] = ()
    label_names: Mapping[int, str] = field(default_factory=dict)
    palette: Mapping[int, int] = field(default_factory=dict)
    modality: str | None = None
    padding_value: float | None = None
    patient_digest: str | None = field(default=None, repr=False)
    is_rgb: bool = False
    is_time_series: bool = False
    has_layers: bool = False
    header: Any = field(default=None, repr=False)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.array.shape[: self.ndim]

    @property
    def has_channel_axis(self) -> bool:
        return self.array.ndim > self.ndim + self.is_time_series

    @property
    def channels(self) -> int:
        """The channel count."""
        return self.array.shape[-1] if self.has_channel_axis else 1

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size along each spatial axis, in mm."""
        return compute_voxel_sizes(self.affine)[: self.ndim]


class TimeSeriesError(FreqsegError):
    """A file holds several frames where a single volume is required."""


@dataclass(frozen=True)
class ReadOptions:
    """What the caller knows about a file.

    Attributes:
        channel_count: The expected number of channels, which resolves ambiguous axes.
        as_label: Keep label values and palette indices, and accept DICOM RTSTRUCT and SEG.
        allow_time_series: Return a time axis instead of raising `TimeSeriesError`.
        grid: The image on which to rasterise an RTSTRUCT or SEG.
    """

    channel_count: int | None = None
    as_label: bool = False
    allow_time_series: bool = False
    grid: Image | None = None

    def is_time_axis(self, length: int, *, is_marked: bool) -> bool:
        """Decide between time and channels for a fourth axis. `is_marked`: the header indicates time."""
        if length in (1, self.channel_count):
            return False
        expects_frames = self.allow_time_series and self.channel_count == 1 and length > MAX_SEQUENCE_COUNT
        return is_marked or expects_frames or length > MAX_CHANNELS

    def validate_time_series(self, path: Path, frame_count: int) -> None:
        if not self.allow_time_series:
            raise TimeSeriesError(
                f"{path} is a time series (or another series) of {frame_count} volumes. Only prediction "
                "reads those frame by frame. Save each volume as a separate file."
            )


def format_shape(sizes: Sequence[float]) -> str:
    return "×".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)


def validate_shape(path: Path, shape: Sequence[int]) -> None:
    """Reject an empty or oversized shape from a header, before memory is allocated for it."""
    if min(shape) < 1:
        raise FreqsegError(f"{path} has no voxels: its header says {format_shape(shape)}. Export it again.")
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise FreqsegError(
            f"{path} claims {format_shape(shape)} voxels, above the limit of {MAX_VOXELS:,}. "
            "Crop or downsample it; if that size is wrong, the header is damaged."
        )


def validate_data_size(
    path: Path, shape: Sequence[int], bytes_per_voxel: float, max_byte_count: float
) -> None:
    """Reject a shape that needs more than `max_byte_count`, the upper bound of the decoded data."""
    if math.prod(map(int, shape)) * bytes_per_voxel > max_byte_count:
        raise FreqsegError(
            f"{path} is damaged or cut short: it cannot hold the {format_shape(shape)} voxels that its "
            "header claims. Copy or export it again."
        )


@contextmanager
def translate_decoder_errors(path: Path) -> Iterator[None]:
    """Convert a decoder's exception to a `FreqsegError`. Its text is omitted, as it may quote the header."""
    try:
        yield
    except FreqsegError, ImportError:
        raise
    except MemoryError as error:
        raise FreqsegError(f"{path} does not fit in memory. Crop it, or allow more memory.") from error
    except PermissionError as error:
        raise FreqsegError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except Exception as error:  # Decoders raise exceptions of every type on corrupt data.
        raise FreqsegError(
            f"Cannot read {path}: it is damaged, cut short, or not in the format that its name says. "
            "Copy or export it again."
        ) from error
