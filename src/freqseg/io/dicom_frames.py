"""The header of one DICOM file, and the geometry of each of its frames."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid

from freqseg.errors import FreqsegError
from freqseg.io.image import MAX_DEFLATE_RATIO, validate_data_size, validate_shape

LABEL_MODALITIES = ("RTSTRUCT", "SEG")

_PIXEL_SPACING_KEYWORDS = (
    "PixelSpacing",
    "ImagerPixelSpacing",
    "ImagePlanePixelSpacing",
    "NominalScannedPixelSpacing",
)
_ULTRASOUND_CM, _ULTRASOUND_2D = 3, 1  # Codes of PhysicalUnitsXDirection and RegionSpatialFormat.
_PLACEHOLDER_ID = re.compile(rb"anon(ymous|ymi[sz]ed)?|de-?identified|unknown|none|null|n/?a|[-_x?*]*", re.I)
_MAX_COMPRESSION_RATIOS = {
    **dict.fromkeys(uid.UncompressedTransferSyntaxes, 1.5),  # YBR_FULL_422 stores two of three samples.
    uid.DeflatedExplicitVRLittleEndian: MAX_DEFLATE_RATIO,
    uid.RLELossless: 64,
    **dict.fromkeys(uid.JPEGTransferSyntaxes, 3 * MAX_DEFLATE_RATIO),
}


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice. Vectors are in LPS mm, and values that the header omits are None."""

    path: Path
    index: int
    shape: tuple[int, ...]  # Rows, columns, and samples if there are several.
    position: np.ndarray | None
    directions: np.ndarray | None  # (2, 3): along a row, and down a column.
    spacing: np.ndarray | None  # Between rows, and between columns.
    thickness: float | None
    slope: float
    intercept: float

    @property
    def name(self) -> str:
        return self.path.name + (f", frame {self.index + 1}" if self.index else "")


def read_header(path: Path) -> pydicom.Dataset:
    """Read a file's data set. Large values, such as the pixel data, are read on first access."""
    header = pydicom.dcmread(path, force=True, defer_size=1024)
    if "TransferSyntaxUID" not in header.file_meta:  # Old files have no file meta information.
        is_implicit, is_little_endian = header.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    return header


def get_raw_value(header: pydicom.Dataset, keyword: str) -> bytes:
    """Return an identifier without padding, unparsed: pydicom would quote a malformed one in a warning."""
    value = getattr(header.get_item(keyword), "value", None) or b""
    return (value if isinstance(value, bytes) else str(value).encode()).strip(b" \0")


def compute_patient_digest(header: pydicom.Dataset) -> str | None:
    """Return a SHA-256 digest of PatientID and its issuer, or None for an empty or placeholder ID."""
    patient_id = get_raw_value(header, "PatientID")
    if _PLACEHOLDER_ID.fullmatch(patient_id):
        return None
    return hashlib.sha256(patient_id + b"\\" + get_raw_value(header, "IssuerOfPatientID")).hexdigest()


def get_image_type(header: pydicom.Dataset) -> tuple[str, ...]:
    value = header.get("ImageType") or ()
    return (value,) if isinstance(value, str) else tuple(value)


def get_frame_count(header: pydicom.Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def is_cine(header: pydicom.Dataset) -> bool:
    """Whether the frames of a multi-frame file follow each other in time."""
    is_dynamic = not {"DYNAMIC", "GATED"}.isdisjoint(get_image_type(header))
    return get_frame_count(header) > 1 and (
        "FrameTime" in header or "FrameTimeVector" in header or is_dynamic
    )


def find_frame_value(header: pydicom.Dataset, index: int, sequence: str, *keywords: str) -> Any:
    """Look up `keywords` in the frame's functional groups, then the shared ones, then the top level."""
    per_frame_groups = header.get("PerFrameFunctionalGroupsSequence") or ()
    groups = [
        *([per_frame_groups[index]] if index < len(per_frame_groups) else ()),
        *(header.get("SharedFunctionalGroupsSequence") or ()),
    ]
    datasets = [*(item for group in groups for item in group.get(sequence) or ()), header]
    values = (dataset.get(keyword) for keyword in keywords for dataset in datasets)
    return next((value for value in values if value not in (None, "")), None)


def iterate_frames(path: Path, header: pydicom.Dataset) -> Iterator[Frame]:
    if "Rows" not in header:
        raise FreqsegError(f"{path} holds no image: it is another kind of file, or damaged. Give the scan.")
    if "MOSAIC" in get_image_type(header):
        raise FreqsegError(f"{path} is a Siemens mosaic of many slices. Convert it to NIfTI with dcm2niix.")
    frame_count, file_size = get_frame_count(header), path.stat().st_size
    sample_count = 3 if header.PhotometricInterpretation == "PALETTE COLOR" else header.SamplesPerPixel
    shape = (header.Rows, header.Columns, *([sample_count] if sample_count > 1 else []))
    is_segmentation = header.get("Modality") == "SEG"  # Its frames are decoded one at a time.
    validate_shape(path, (*shape, 1 if is_segmentation else frame_count))
    max_ratio = _MAX_COMPRESSION_RATIOS.get(header.file_meta.TransferSyntaxUID, math.inf)
    pixel_size = header.SamplesPerPixel * header.BitsAllocated / 8
    validate_data_size(path, (*shape[:2], frame_count), pixel_size, file_size * max_ratio)
    if frame_count > file_size:
        raise EOFError
    for index in range(frame_count):
        yield _create_frame(path, header, index, shape)


def _create_frame(path: Path, header: pydicom.Dataset, index: int, shape: tuple[int, ...]) -> Frame:
    def find_value(sequence: str, *keywords: str) -> Any:
        value = find_frame_value(header, index, sequence, *keywords)
        return None if value is None else np.array(value, float)

    position = find_value("PlanePositionSequence", "ImagePositionPatient")
    directions = find_value("PlaneOrientationSequence", "ImageOrientationPatient")
    if any(value.startswith("RECON") for value in get_image_type(header)) and position is None:
        detector = (header.get("DetectorInformationSequence") or [pydicom.Dataset()])[0]  # SPECT.
        if detector.get("ImagePositionPatient") and detector.get("ImageOrientationPatient"):
            position = np.array(detector.ImagePositionPatient, float)
            directions = np.array(detector.ImageOrientationPatient, float)
    if position is None or directions is None:
        position = directions = None
    else:
        directions = directions.reshape(2, 3)
        if index and not header.get("PerFrameFunctionalGroupsSequence"):
            offset = _get_frame_offset(header, index)
            position = None if offset is None else position + np.cross(*directions) * offset
    spacing = find_value("PixelMeasuresSequence", *_PIXEL_SPACING_KEYWORDS)
    thickness = find_value("PixelMeasuresSequence", "SpacingBetweenSlices", "SliceThickness")
    return Frame(
        path,
        index,
        shape,
        position,
        directions,
        spacing=spacing if spacing is not None and spacing.all() else _get_ultrasound_spacing(header),
        thickness=abs(float(thickness or 0)) or None,
        slope=float(find_value("PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(find_value("PixelValueTransformationSequence", "RescaleIntercept") or 0),
    )


def _get_frame_offset(header: pydicom.Dataset, index: int) -> float | None:
    """Return the distance along the normal from frame 0, whose position alone a classic file gives."""
    if offsets := header.get("GridFrameOffsetVector"):
        return float(offsets[index] - offsets[0])
    if header.get("Modality") == "NM" and (spacing := header.get("SpacingBetweenSlices")):  # It is signed.
        slice_numbers = header.get("SliceVector") or range(index + 1)
        return float(spacing * (slice_numbers[index] - slice_numbers[0]))
    return None


def _get_ultrasound_spacing(header: pydicom.Dataset) -> np.ndarray | None:
    """Return the spacing of the 2-D regions, if they agree. Doppler and M-mode regions have a time axis."""
    spacings = [
        10 * np.abs([region.get("PhysicalDeltaY") or 0.0, region.get("PhysicalDeltaX") or 0.0])
        for region in header.get("SequenceOfUltrasoundRegions") or ()
        if region.get("RegionSpatialFormat", _ULTRASOUND_2D) == _ULTRASOUND_2D
        and region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _ULTRASOUND_CM
    ]
    is_consistent = spacings and spacings[0].all() and np.allclose(spacings, spacings[0], rtol=1e-2)
    return spacings[0] if is_consistent else None
