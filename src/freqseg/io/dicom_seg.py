"""Writing DICOM SEG, through highdicom."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from freqseg.errors import FreqsegError
from freqseg.io.dicom_frames import Frame
from freqseg.io.dicom_grid import get_frame_axes
from freqseg.io.dicom_sources import (
    UTF_8,
    compute_content_digest,
    create_dataset,
    derive_uid,
    find_codes,
    open_sources,
)
from freqseg.io.files import write_atomically
from freqseg.io.image import Image
from freqseg.io.segments import Segment

_ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")


def encode_seg(
    mask: np.ndarray, like: Image, path: Path, segments: Sequence[Segment], model_hash: str
) -> None:
    with open_sources(like, "SEG") as headers:
        if like.ndim == 3 and not like.has_position:
            raise FreqsegError(f"The frames of {like.path} have no positions, which a DICOM SEG needs.")
        frames = like.header.frames
        # highdicom pairs planes with the frames of a multi-frame source in their stored order.
        order = np.argsort([frame.index for frame in frames], kind="stable")
        sources = list(headers.values())
        digest = compute_content_digest(sources, mask, segments, model_hash)
        for source_path, source in headers.items():
            source_frames = [frames[index] for index in order if frames[index].path == source_path]
            _replace_geometry(source, source_frames, _compute_slice_spacing(frames), frames[0])
            source.SeriesInstanceUID = sources[0].SeriesInstanceUID  # An anonymiser may have varied it.
        layers = mask.reshape(*like.spatial_shape, -1)
        planes = layers[None] if like.ndim == 2 else layers.transpose(2, 1, 0, 3)
        pixel_array = _create_pixel_array(planes[order], segments)
        segmentation = _create_segmentation(sources, pixel_array, segments, digest)
        for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
            item.DimensionOrganizationUID = derive_uid(digest, "SEG dimensions")
        if not like.has_position:  # The standard then requires this attribute, which may be empty.
            segmentation.PatientOrientation = sources[0].get("PatientOrientation")
        with write_atomically(path) as temporary_path:
            segmentation.save_as(temporary_path)


def _compute_slice_spacing(frames: Sequence[Frame]) -> float:
    if len(frames) == 1:
        return frames[0].thickness or 1.0
    extent = np.asarray(frames[-1].position) - np.asarray(frames[0].position)
    return float(extent @ get_frame_axes(frames[0])[2] / (len(frames) - 1))


def _replace_geometry(
    source: pydicom.Dataset, frames: Sequence[Frame], slice_spacing: float, first_frame: Frame
) -> None:
    """Store the measured grid in `source`, where highdicom looks for it.

    SpacingBetweenSlices often contradicts the positions, Philips repeats shared values in every frame, and
    SPECT keeps them with the detector.
    """
    measures = create_dataset(
        PixelSpacing=_format_numbers((1.0, 1.0) if first_frame.spacing is None else first_frame.spacing),
        SliceThickness=format_number_as_ds(round(slice_spacing, 6)),
        SpacingBetweenSlices=format_number_as_ds(round(slice_spacing, 6)),
    )
    shared_group = create_dataset(PixelMeasuresSequence=[measures])
    if first_frame.directions is None:
        source.pop("FrameOfReferenceUID", None)
    else:
        source.ImageOrientationPatient = _format_numbers(first_frame.directions.flat)
        orientation = create_dataset(ImageOrientationPatient=source.ImageOrientationPatient)
        shared_group.PlaneOrientationSequence = [orientation]
    if not hd.spatial.is_multiframe_image(source):
        source.update(measures)
        if first_frame.spacing is None and first_frame.position is None:
            del source.PixelSpacing
        return
    source.NumberOfFrames = len(frames)
    source.SharedFunctionalGroupsSequence = [shared_group]
    source.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=_format_numbers(f.position))]
        )
        for f in frames
        if f.position is not None
    ]


def _format_numbers(values: Any) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _create_pixel_array(planes: np.ndarray, segments: Sequence[Segment]) -> np.ndarray:
    """Return segment numbers or, if segments overlap, a last axis with one binary mask for each."""
    numbers = np.zeros(planes.shape[:-1], np.min_scalar_type(len(segments)))
    for number, segment in enumerate(segments, start=1):
        voxels = segment.select_voxels(planes)
        if numbers[voxels].any():
            return np.stack([segment.select_voxels(planes) for segment in segments], axis=-1)
        numbers[voxels] = number
    return numbers


def _create_segmentation(
    sources: list[pydicom.Dataset], pixel_array: np.ndarray, segments: Sequence[Segment], digest: str
) -> Any:
    release = version("freqseg")
    algorithm = hd.AlgorithmIdentificationSequence("freqseg", _ALGORITHM_FAMILY, release)
    descriptions = [
        hd.seg.SegmentDescription(
            number,
            segment.name,
            *find_codes(segment),
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*segment.rgb),
        )
        for number, segment in enumerate(segments, start=1)
    ]
    return hd.seg.Segmentation(
        sources,
        pixel_array,
        "BINARY",
        descriptions,
        series_instance_uid=derive_uid(digest, "SEG series"),
        series_number=300,
        sop_instance_uid=derive_uid(digest, "SEG instance"),
        instance_number=1,
        manufacturer="freqseg",
        manufacturer_model_name="freqseg",
        software_versions=release,
        device_serial_number="0",
        series_description="freqseg segmentation",
        content_label="FREQSEG",
        specific_character_set=UTF_8,  # For class names in any language.
        omit_empty_frames=bool(pixel_array.any()),
    )
