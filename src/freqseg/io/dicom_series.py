"""Grouping of DICOM files into volumes, from their headers alone."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pydicom

from freqseg.io.dicom_frames import get_frame_count, get_image_type, get_raw_value
from freqseg.io.dicom_grid import ROUNDING_TOLERANCE_MM
from freqseg.io.names import format_names, group_by

# Slices that differ in one of these never belong to one stack.
_STACK_KEYWORDS = ("PatientID", "Modality", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns")
_KEYWORDS = [
    *_STACK_KEYWORDS,
    *("SOPClassUID", "SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "ImageType", "NumberOfFrames"),
    *("ImagePositionPatient", "EchoNumbers", "EchoTime", "DiffusionBValue"),
]
_AUXILIARY_IMAGE_TYPES = {"LOCALIZER", "SCREEN SAVE", "SCREENSAVE", "DOSE_INFO", "DRR", "PORTAL"}
# MR localisers rarely have the image type LOCALIZER.
_LOCALIZER_DESCRIPTION = re.compile(
    rb"locali[sz]er|scout|survey|surview|topogram|(?<![a-z])loc(?![a-z])|3.?pl(ane)?(?![a-z])", re.I
)
_TOMOGRAPHIC_MODALITIES = (b"CT", b"MR", b"PT")
_CAPTURE_MODALITIES = (b"OT", b"SC", b"DOC")


@dataclass(frozen=True)
class Series:
    """The files of one volume, or one self-contained file such as a radiograph.

    Attributes:
        number: The SeriesNumber.
        is_raster_image: Whether it is a single frame without a position.
        suffix: Distinguishes the volumes of one series, such as "_echo2". Empty if there is only one.
        is_auxiliary: Whether it is a localiser or a screen capture.
    """

    paths: tuple[Path, ...]
    number: int | None = None
    is_raster_image: bool = False
    notes: tuple[str, ...] = ()
    suffix: str = ""
    is_auxiliary: bool = False

    def __str__(self) -> str:
        files = self.paths[0].name + (f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else "")
        return files if self.number is None else f"series {self.number}{self.suffix} ({files})"


@dataclass(frozen=True)
class _FileSummary:
    path: Path
    series_key: Hashable  # Equal for the slices of one series.
    stack_key: Hashable = None  # Equal for slices that could form a stack.
    position: tuple[float, ...] = ()  # Empty unless the file is one slice with a position.
    number: int | None = None
    is_raster_image: bool = False
    is_auxiliary: bool = False
    echo: tuple[float, float] = (0, 0)  # EchoTime and EchoNumbers.
    b_value: float = 0
    image_type: tuple[str, ...] = ()
    orientation: tuple[float, ...] = ()


def find_series(paths: Sequence[Path]) -> list[Series]:
    """Return the volumes among the DICOM files of one directory.

    Reports and labels are omitted. So are localisers and screen captures, unless there is nothing else.
    """
    files = [file for path in paths if (file := _summarize_file(path))]
    reference_paths = _find_reference_images(files)
    files = [replace(file, is_auxiliary=True) if file.path in reference_paths else file for file in files]
    selected = [file for file in files if not file.is_auxiliary] or files
    notes: tuple[str, ...] = ()
    if len(selected) < len(files):
        listing = format_names(file.path.name for file in files if file.is_auxiliary)
        notes = (f"Localisers or screen captures in {paths[0].parent} were left out: {listing}.",)
    return [
        Series(
            tuple(file.path for file in volume),
            volume[0].number,
            volume[0].is_raster_image,
            notes,
            suffix,
            volume[0].is_auxiliary,
        )
        for series in _group_by_series(selected)
        for suffix, volume in _split_by_contrast(series).items()
    ]


def _find_reference_images(files: Sequence[_FileSummary]) -> set[Path]:
    """A reformatted series may include one image, of another type and plane, that locates its slices."""
    paths = set()
    for series in group_by(files, lambda file: file.series_key).values():
        *stacks, largest = sorted(group_by(series, lambda file: file.orientation).values(), key=len)
        if len(largest) >= 3 and list(map(len, stacks)) == [1]:
            ((file,),) = stacks
            if all(file.image_type != other.image_type for other in largest):
                paths.add(file.path)
    return paths


def _group_by_series(files: Sequence[_FileSummary]) -> list[list[_FileSummary]]:
    """Group by series UID, but join slices that form a stack although an anonymiser varied their UID."""
    groups = group_by(files, lambda file: file.series_key).values()
    single_slices = [group[0] for group in groups if len(group) == 1 and group[0].position]
    stack_paths = {
        file.path
        for stack in group_by(single_slices, lambda file: file.stack_key).values()
        if _compute_regularity(stack) > 0.5  # A missing slice is reported on reading.
        for file in stack
    }
    for series in group_by((g for g in groups if g[0].position), lambda group: group[0].stack_key).values():
        stack = [file for group in series for file in group]
        has_unique_positions = len({file.position for file in stack}) == len(stack)
        if len(series) > 1 and has_unique_positions and _compute_regularity(stack) == 1:
            stack_paths.update(file.path for file in stack)
    keys = {group[0].series_key: group[0].stack_key for group in groups if group[0].path in stack_paths}
    files = [replace(file, series_key=keys.get(file.series_key, file.series_key)) for file in files]
    return list(group_by(files, lambda file: file.series_key).values())


def _compute_regularity(stack: Sequence[_FileSummary]) -> float:
    """Return the fraction of the steps between distinct positions that equal the median step."""
    positions = np.unique([file.position for file in stack], axis=0)
    if len(positions) < 3:
        return 0
    steps = np.diff(positions[np.argsort(positions[:, np.ptp(positions, axis=0).argmax()])], axis=0)
    is_regular = np.abs(steps - np.median(steps, axis=0)).max(axis=1) <= ROUNDING_TOLERANCE_MM
    return float(is_regular.mean())


def _split_by_contrast(files: list[_FileSummary]) -> dict[str, list[_FileSummary]]:
    """Split a series with repeated positions by echo, b-value and image type. The keys are name suffixes."""
    if len({file.position for file in files}) == len(files):
        return {"": files}
    echoes = sorted({file.echo for file in files})
    has_several_b_values = len({file.b_value for file in files}) > 1
    common_types = set.intersection(*({*file.image_type} for file in files))

    def create_suffix(file: _FileSummary) -> str:
        words = [f"echo{echoes.index(file.echo) + 1}"] if len(echoes) > 1 else []
        words += [f"b{file.b_value:g}"] if has_several_b_values else []
        words += [re.sub(r"\W", "", word).lower() for word in file.image_type if word not in common_types]
        return "".join(f"_{word}" for word in dict.fromkeys(words))

    volumes = dict(sorted(group_by(files, create_suffix).items()))
    # A value that varies from slice to slice, or only in a stray file, identifies no volume.
    position_sets = {frozenset(file.position for file in volume) for volume in volumes.values()}
    return volumes if len(position_sets) == 1 else {"": files}


def _summarize_file(path: Path) -> _FileSummary | None:
    """Return None for a DICOM object that is not an image."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_KEYWORDS, force=True)
        sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        class_name = sop_class.keyword if sop_class else ""
        modality = get_raw_value(header, "Modality")
        if modality in (b"SEG", b"RTSTRUCT") or (class_name and not re.search("Image|Volume", class_name)):
            return None
        is_single_frame, image_type = get_frame_count(header) == 1, get_image_type(header)
        position = tuple(map(float, header.get("ImagePositionPatient") or ())) if is_single_frame else ()
        is_raster_image = is_single_frame and not position
        number = None if header.get("SeriesNumber") is None else int(header.SeriesNumber)
        description = get_raw_value(header, "SeriesDescription")
        is_tomographic = modality in _TOMOGRAPHIC_MODALITIES
        is_capture = is_raster_image and "Capture" in class_name
        is_auxiliary = (
            not _AUXILIARY_IMAGE_TYPES.isdisjoint(image_type)
            or (is_tomographic and bool(_LOCALIZER_DESCRIPTION.search(description)))
            or (is_capture and (is_tomographic or modality in _CAPTURE_MODALITIES))
        )
        return _FileSummary(
            path,
            series_key=get_raw_value(header, "SeriesInstanceUID") if position else path,
            stack_key=(number, description, *(get_raw_value(header, keyword) for keyword in _STACK_KEYWORDS)),
            position=position,
            number=number,
            is_raster_image=is_raster_image,
            is_auxiliary=is_auxiliary,
            echo=(_get_number(header, "EchoTime"), _get_number(header, "EchoNumbers")),
            b_value=_get_number(header, "DiffusionBValue"),
            image_type=image_type,
            orientation=tuple(round(float(v), 1) for v in header.get("ImageOrientationPatient") or ()),
        )
    except Exception:  # A corrupt file forms its own series, and is reported when it is read.
        return _FileSummary(path, series_key=path)


def _get_number(header: pydicom.Dataset, keyword: str) -> float:
    value = header.get(keyword)
    return float(value) if isinstance(value, int | float) else 0.0
