"""The DICOM codec: assembles frames into a volume or a time series."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement

from freqseg.errors import FreqsegError
from freqseg.io.dicom_frames import (
    LABEL_MODALITIES,
    Frame,
    compute_patient_digest,
    find_frame_value,
    get_raw_value,
    is_cine,
    iterate_frames,
    read_header,
)
from freqseg.io.dicom_grid import compute_affine, group_by_position, validate_uniform_frames
from freqseg.io.dicom_pixels import get_padding_value, read_pixels
from freqseg.io.dicom_references import References, find_referenced_series, is_dicom_label
from freqseg.io.image import Image, ReadOptions, translate_decoder_errors, validate_shape
from freqseg.io.names import group_by
from freqseg.io.samples import collapse_grey_rgb

# In order of precedence, with the functional group that holds each in an enhanced file.
_TIME_KEYWORDS = (
    ("FrameContentSequence", "TemporalPositionIndex", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime", "TriggerTime"),
    ("FrameContentSequence", "FrameAcquisitionNumber", "AcquisitionNumber"),
    ("FrameContentSequence", "InstanceNumber"),
)
_UNDEFINED_LENGTH = 0xFFFFFFFF

type _Headers = Mapping[Path, pydicom.Dataset]


@dataclass(frozen=True)
class DicomSource:
    """The frames of an image, in slice order."""

    frames: tuple[Frame, ...]

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for frame in self.frames))


def decode_image(path: Path, options: ReadOptions) -> Image:
    if options.as_label and is_dicom_label(path):
        return _decode_label(path, options.grid)
    return decode_series([path], options)


def has_color_header(path: Path) -> bool:
    """Whether the header allows colour. No pixels are decoded."""
    return not read_header(path).PhotometricInterpretation.startswith("MONOCHROME")


def _decode_label(path: Path, grid: Image | None) -> Image:
    """Rasterise an RTSTRUCT or SEG on `grid`, or else on the series that it references."""
    from freqseg.io.dicom_labels import decode_label

    header = read_header(path)
    # pydicom parses a truncated sequence as far as it goes, which would drop contours silently.
    last_element = header.get_item(max(header.keys()), keep_deferred=True)
    if isinstance(last_element, RawDataElement) and last_element.length != _UNDEFINED_LENGTH:
        is_deflated = header.file_meta.TransferSyntaxUID == pydicom.uid.DeflatedExplicitVRLittleEndian
        if last_element.value_tell + last_element.length > path.stat().st_size and not is_deflated:
            raise EOFError
    references = References.from_header(header)
    if grid is None:
        series_paths = find_referenced_series(path, references)
        grid = decode_series(series_paths, ReadOptions()) if series_paths else None
    elif isinstance(grid.header, DicomSource) and references.is_incompatible(grid.header.paths):
        raise FreqsegError(
            f"{path} was drawn on another scan than {grid.path}: their frames of reference differ. "
            "Pair it with the series that it was drawn on."
        )
    return decode_label(path, header, grid)


def decode_series(paths: Sequence[Path], options: ReadOptions) -> Image:
    """Read one file, or the files of one series.

    A volume's axes are columns, rows and slices, as converters write them. A single slice is rows by
    columns, and frames without positions are frames by rows by columns, like the pages of a TIFF file.
    """
    path = paths[0] if len(paths) == 1 else paths[0].parent
    headers, frames = _read_frames(paths)
    first, header = frames[0], headers[frames[0].path]
    validate_shape(path, (*first.shape, len(frames)))
    validate_uniform_frames(path, frames)

    has_position = all(frame.position is not None for frame in frames)
    if has_position:
        slices = group_by_position(path, frames)
    elif len(paths) > 1:
        raise FreqsegError(f"The slices in {path} have no positions. Export the series again.")
    else:
        slices = [frames] if is_cine(header) else [[frame] for frame in frames]
    slice_count, time_count = len(slices), len(slices[0])
    if time_count > 1:
        options.validate_time_series(path, time_count)
        slices = [sorted(group, key=lambda frame: _get_time_key(frame, headers)) for group in slices]
    first_volume = [group[0] for group in slices]
    affine, notes = (compute_affine if has_position else _compute_pixel_affine)(path, first_volume)

    array = _stack_frames([frame for group in slices for frame in group], headers)
    array = np.moveaxis(array.reshape(slice_count, time_count, *first.shape), 1, 3)
    if time_count == 1:
        array = array[:, :, :, 0]
    if slice_count == 1:
        array = array[0]
    elif has_position:
        array = array.swapaxes(0, 2)
    padding_value = get_padding_value(header)
    if padding_value is not None:
        padding_value = float(np.float32(padding_value) * first.slope + first.intercept)
    image = Image(
        array,
        affine,
        ndim=2 if slice_count == 1 else 3,
        path=path,
        has_spacing=first.spacing is not None and (has_position or slice_count == 1 or bool(first.thickness)),
        has_position=has_position,
        rows_first=slice_count == 1 or not has_position,
        notes=notes,
        modality=str(header.get("Modality") or "").upper() or None,
        padding_value=padding_value,
        patient_digest=compute_patient_digest(header),
        is_rgb=first.shape[2:] == (3,),
        is_time_series=time_count > 1,
        header=DicomSource(tuple(first_volume)) if time_count == 1 else None,
    )
    return collapse_grey_rgb(image) if image.rows_first else image


def _read_frames(paths: Sequence[Path]) -> tuple[_Headers, list[Frame]]:
    headers = {}
    frames: list[Frame] = []
    identities = set()
    for path in paths:
        with translate_decoder_errors(path):
            header = read_header(path)
            if header.get("Modality") in LABEL_MODALITIES:
                raise FreqsegError(f"{path} is a DICOM {header.Modality}, which is a label. Give the scan.")
            # A file that was copied twice is one slice. Some anonymisers give every slice the same UID.
            keywords = ("SOPInstanceUID", "ImagePositionPatient", "InstanceNumber")
            identity = tuple(get_raw_value(header, keyword) for keyword in keywords)
            if not identity[0] or identity not in identities:
                identities.add(identity)
                headers[path] = header
                frames += iterate_frames(path, header)
    return headers, frames


def _get_time_key(frame: Frame, headers: _Headers) -> tuple[float, ...]:
    values = (find_frame_value(headers[frame.path], frame.index, *keywords) for keywords in _TIME_KEYWORDS)
    return (*(float(value or 0) for value in values), frame.index)


def _compute_pixel_affine(path: Path, frames: Sequence[Frame]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the affine of frames without positions, and warnings."""
    spacing, thickness = frames[0].spacing, frames[0].thickness
    if len(frames) == 1:
        return np.diag([*((1.0, 1.0) if spacing is None else spacing), 1.0, 1.0]), ()
    affine = np.diag([thickness, *spacing, 1.0]) if spacing is not None and thickness else np.eye(4)
    return affine, (f"The frames of {path} have no positions, so they are taken as slices, in order.",)


def _stack_frames(frames: Sequence[Frame], headers: _Headers) -> np.ndarray:
    """Decode file by file into one array of (frames, rows, columns), applying each frame's rescale."""
    is_rescaled = any((frame.slope, frame.intercept) != (1, 0) for frame in frames)
    volume = np.empty(0)
    for path, indices in group_by(range(len(frames)), lambda index: frames[index].path).items():
        with translate_decoder_errors(path):
            pixels = read_pixels(path, headers[path]).reshape(len(indices), *frames[0].shape)
        if not volume.size:
            volume = np.empty((len(frames), *frames[0].shape), np.float32 if is_rescaled else pixels.dtype)
        volume = volume.astype(np.float32 if is_rescaled else np.result_type(volume, pixels), copy=False)
        for index in indices:
            frame = frames[index]
            volume[index] = pixels[frame.index]
            if is_rescaled:
                volume[index] *= frame.slope
                volume[index] += frame.intercept
    return volume
