"""Writing DICOM RT Structure Sets."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.charset import default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from freqseg.errors import FreqsegError
from freqseg.io.contours import trace_polygons
from freqseg.io.dicom_frames import Frame, get_frame_count
from freqseg.io.dicom_grid import get_frame_axes
from freqseg.io.dicom_sources import (
    ANATOMY,
    TYPE_2_KEYWORDS,
    UTF_8,
    compute_content_digest,
    create_dataset,
    derive_uid,
    find_codes,
    open_sources,
)
from freqseg.io.files import write_atomically
from freqseg.io.image import MAX_CLASSES, Image
from freqseg.io.layers import find_bounding_box
from freqseg.io.segments import Segment

_STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"  # Detached Study Management: retired, but expected by readers.
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")

type _Headers = Mapping[Path, pydicom.Dataset]


def encode_rtstruct(
    mask: np.ndarray, like: Image, path: Path, segments: Sequence[Segment], model_hash: str
) -> None:
    with open_sources(like, "RTSTRUCT") as headers:
        if not like.has_position:
            raise FreqsegError(f"{like.path} has no position, which a DICOM RTSTRUCT needs. Use a DICOM SEG.")
        frames = like.header.frames
        layers = mask.reshape(*like.spatial_shape, -1)
        planes = layers[None] if like.ndim == 2 else layers.transpose(2, 1, 0, 3)
        digest = compute_content_digest(headers.values(), mask, segments, model_hash)
        dataset = _create_structure_set(frames, headers, digest)
        for number, segment in zip(_assign_numbers(segments), segments, strict=True):
            contours = list(_create_contours(segment.select_voxels(planes), frames, headers))
            _add_structure(dataset, number, segment, contours)
        with write_atomically(path) as temporary_path:
            dataset.save_as(temporary_path, enforce_file_format=True)


def _assign_numbers(segments: Sequence[Segment]) -> Sequence[int]:
    """Use the label values as ROI numbers where possible, so that unnamed classes keep their values."""
    values = [value for segment in segments for value in segment.values]
    are_usable = len(values) == len(set(values)) == len(segments) and all(0 < v < MAX_CLASSES for v in values)
    return values if are_usable else range(1, len(segments) + 1)


def _create_structure_set(frames: Sequence[Frame], headers: _Headers, digest: str) -> pydicom.Dataset:
    source, now = headers[frames[0].path], datetime.now()
    series = create_dataset(
        SeriesInstanceUID=source.SeriesInstanceUID,
        ContourImageSequence=[_create_image_reference(header) for header in headers.values()],
    )
    study = create_dataset(
        ReferencedSOPClassUID=_STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset = create_dataset(
        **{
            keyword: source.get(keyword)
            for keyword in (*TYPE_2_KEYWORDS, *_OPTIONAL_KEYWORDS)
            if keyword in source
        },
        SpecificCharacterSet=UTF_8,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=derive_uid(digest, "RTSTRUCT instance"),
        StudyInstanceUID=source.StudyInstanceUID,
        SeriesInstanceUID=derive_uid(digest, "RTSTRUCT series"),
        Modality="RTSTRUCT",
        SeriesNumber=301,
        SeriesDescription="freqseg structures",
        InstanceNumber=1,
        OperatorsName=None,
        Manufacturer="freqseg",
        ManufacturerModelName="freqseg",
        SoftwareVersions=version("freqseg"),
        FrameOfReferenceUID=source.FrameOfReferenceUID,
        PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
        StructureSetLabel="freqseg",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            create_dataset(FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    dataset.file_meta = pydicom.FileMetaDataset()
    # With an explicit VR, ContourData could not exceed 65,534 bytes.
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def _create_image_reference(header: pydicom.Dataset, frame: Frame | None = None) -> pydicom.Dataset:
    item = create_dataset(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )
    if frame is not None and get_frame_count(header) > 1:
        item.ReferencedFrameNumber = frame.index + 1
    return item


def _create_contours(
    planes: np.ndarray, frames: Sequence[Frame], headers: _Headers
) -> Iterator[pydicom.Dataset]:
    """Yield the contours of a boolean (slices, rows, columns) mask, each in the plane of its own slice."""
    for plane, frame in zip(planes, frames, strict=True):
        if not plane.any():
            continue
        rows, columns = find_bounding_box(plane)
        for polygon in trace_polygons(plane[rows, columns]):
            points = (
                frame.position + (polygon + np.array([columns.start, rows.start])) @ get_frame_axes(frame)[:2]
            )
            contour = create_dataset(
                ContourImageSequence=[_create_image_reference(headers[frame.path], frame)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            # Raw bytes: pydicom would create an object for each number.
            data = "\\".join(map(repr, points.round(6).ravel().tolist())).encode()
            data += b" " * (len(data) % 2)
            contour["ContourData"] = RawDataElement(Tag("ContourData"), "DS", len(data), data, 0, True, True)
            contour.set_original_encoding(True, True, default_encoding)  # Or saving would parse the bytes.
            yield contour


def _add_structure(
    dataset: pydicom.Dataset, number: int, segment: Segment, contours: list[pydicom.Dataset]
) -> None:
    category, code = find_codes(segment)
    roi = create_dataset(
        ROINumber=number,
        ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
        ROIName=segment.name,
        ROIGenerationAlgorithm="AUTOMATIC",
    )
    roi_contour = create_dataset(ReferencedROINumber=number, ROIDisplayColor=segment.rgb)
    if contours:
        roi_contour.ContourSequence = contours
    value_keyword = "CodeValue" if len(code.value) <= 16 else "LongCodeValue"
    observation = create_dataset(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType="ORGAN" if category == ANATOMY else None,
        ROIInterpreter=None,
        RTROIIdentificationCodeSequence=[
            create_dataset(
                **{value_keyword: code.value},
                CodingSchemeDesignator=code.scheme_designator,
                CodeMeaning=code.meaning,
            )
        ],
    )
    dataset.StructureSetROISequence.append(roi)
    dataset.ROIContourSequence.append(roi_contour)
    dataset.RTROIObservationsSequence.append(observation)
