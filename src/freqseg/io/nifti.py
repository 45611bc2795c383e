"""NIfTI-1, NIfTI-2 and Analyze, through nibabel, which also reads the skewed grids that ITK rejects."""

import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip  # Twice as fast as zlib, which dominates the time to read a scan.
from numpy.lib.recfunctions import structured_to_unstructured

from freqseg.errors import FreqsegError
from freqseg.geometry import (
    GRID_TOLERANCE,
    compute_corner_indices,
    compute_voxel_sizes,
    pad_shape,
    remove_shear,
)
from freqseg.io.image import (
    MAX_DEFLATE_RATIO,
    MAX_SEQUENCE_COUNT,
    Image,
    ReadOptions,
    format_shape,
    validate_data_size,
    validate_shape,
)

_SPACE_UNIT_MASK, _TIME_UNIT_MASK = 0x07, 0x38  # Bits of xyzt_units.
_MM_PER_UNIT_CODE = {0: 1.0, 1: 1000.0, 2: 1.0, 3: 0.001}
_CHUNK_SIZE = 1 << 20
_QUATERNION_ERROR = 7e-4  # nibabel reads a smaller first component as zero.
_GRID_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "dim_info"),
)


def decode_image(path: Path, options: ReadOptions) -> Image:
    file: Any = nib.load(path)
    header, proxy = file.header, file.dataobj
    validate_shape(path, file.shape)
    data_path = _find_data_file(path, Path(file.file_map["image"].filename))
    max_byte_count = data_path.stat().st_size * (MAX_DEFLATE_RATIO if _is_compressed(data_path) else 1)
    validate_data_size(path, file.shape, proxy.dtype.itemsize, max_byte_count)
    spatial_shape, extra_shape = file.shape[:3], [size for size in file.shape[3:] if size > 1]
    if len(spatial_shape) < 2 or len(extra_shape) > 2:
        raise FreqsegError(f"{path} has the shape {format_shape(file.shape)}. Give a 2-D or 3-D image.")
    is_time_series = len(extra_shape) == 2 or any(
        options.is_time_axis(length, is_marked=_has_time_unit(header, length)) for length in extra_shape
    )
    if is_time_series:
        options.validate_time_series(path, extra_shape[0])

    array = _read_voxels(data_path, proxy).reshape(*spatial_shape, *extra_shape, order="F")
    if is_rgb := bool(array.dtype.names):
        array = structured_to_unstructured(array)[..., :3]
    elif (proxy.slope, proxy.inter) != (1, 0):
        array = array.astype(np.float32)
        array *= proxy.slope
        array += proxy.inter

    if isinstance(header, nib.Nifti1Header):
        to_mm = np.diag([*[_get_mm_per_unit(path, header)] * 3, 1.0])
        affine, notes = to_mm @ header.get_best_affine(), _check_transforms(path, header, to_mm)
    else:
        affine = file.affine
        notes = ("Analyze headers do not tell left from right. Check the orientation on an overlay.",)
    return Image(
        array,
        affine,
        len(spatial_shape),
        path,
        notes=notes,
        is_rgb=is_rgb,
        is_time_series=is_time_series,
        header=header,
    )


def _find_data_file(path: Path, data_path: Path) -> Path:
    """An Analyze data file may be compressed while its header is not."""
    for candidate in (data_path, data_path.with_name(f"{data_path.name}.gz")):
        if candidate.exists():
            return candidate
    raise FreqsegError(f"{path} is only a header, and {data_path.name} is missing. Copy that file beside it.")


def _read_voxels(path: Path, proxy: Any) -> np.ndarray:
    """nibabel would hold the data twice, and stop before the checksum that reveals a corrupt .gz file."""
    data = np.empty(math.prod(proxy.shape) * proxy.dtype.itemsize, np.uint8)
    file: BufferedIOBase = igzip.open(path) if _is_compressed(path) else path.open("rb")
    with file:
        file.seek(proxy.offset)
        for start in range(0, data.size, _CHUNK_SIZE):
            chunk = data[start : start + _CHUNK_SIZE]
            if file.readinto(chunk.data) < chunk.size:
                raise EOFError
        file.read(1)
    return data.view(proxy.dtype)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _get_mm_per_unit(path: Path, header: Any) -> float:
    code = int(header["xyzt_units"]) & _SPACE_UNIT_MASK
    if code not in _MM_PER_UNIT_CODE:
        raise FreqsegError(f"{path} has the unknown unit code {code} in xyzt_units. Correct its header.")
    return _MM_PER_UNIT_CODE[code]


def _has_time_unit(header: Any, length: int) -> bool:
    """Converters set a time unit on any file, so it counts only with a real interval or many volumes."""
    has_unit = header["dim"][4] > 1 and int(header.get("xyzt_units", 0)) & _TIME_UNIT_MASK
    return bool(has_unit and (header["pixdim"][4] not in (0, 1) or length > MAX_SEQUENCE_COUNT))


def _check_transforms(path: Path, header: Any, to_mm: np.ndarray) -> tuple[str, ...]:
    """Return warnings about a missing, invalid or inconsistent qform and sform."""
    if not (header["sform_code"] or header["qform_code"]):
        return (f"{path} has neither an sform nor a qform, so its axes are taken to run left, front and up.",)
    if not (header["sform_code"] and header["qform_code"]):
        return ()
    sform = to_mm @ header.get_sform()
    try:
        qform = to_mm @ header.get_qform()
    except ValueError:
        return (f"{path} has an invalid qform; the sform is used.",)
    grid_corners = compute_corner_indices(header.get_data_shape()[:3])
    distances = [  # A qform cannot represent the shear of a tilted gantry.
        np.linalg.norm((affine - qform) @ grid_corners, axis=0).max()
        for affine in (sform, remove_shear(sform))
    ]
    # A qform derives its first quaternion component from three in float32, which is imprecise near zero.
    angle_error = _QUATERNION_ERROR**2 / max(header.get_qform_quaternion()[0], _QUATERNION_ERROR / 2)
    rounding_error = angle_error * np.linalg.norm(sform[:3, :3] @ grid_corners[:3], axis=0).max()
    if min(distances) < GRID_TOLERANCE * min(compute_voxel_sizes(sform)) + rounding_error:
        return ()
    return (f"{path}: the qform and sform disagree by up to {distances[0]:.2f} mm; the sform is used.",)


def encode_image(image: Image, path: Path) -> None:
    """Copy only the geometry of a NIfTI source header, and none of its free text."""
    source: Any = image.header if isinstance(image.header, nib.Nifti1Header) else None
    array = image.array
    if array.ndim > image.ndim:
        array = array.reshape(*pad_shape(image.spatial_shape), *array.shape[image.ndim :])
    if source is not None and math.prod(source.get_data_shape()) == array.size and not image.has_channel_axis:
        array = array.reshape(source.get_data_shape())  # Restores axes of length 1.

    image_type = nib.Nifti2Image if isinstance(source, nib.Nifti2Header) else nib.Nifti1Image
    file: Any = image_type(array, None, dtype=array.dtype)
    if source is None:
        file.header.set_xyzt_units("mm", "sec" if image.is_time_series else None)
        file.header.set_sform(image.affine, code="scanner")
        # ITK rejects a sheared sform and falls back to the qform.
        file.header.set_qform(remove_shear(image.affine), code="scanner")
    else:
        for name in _GRID_FIELDS:
            file.header[name] = source[name]
        if image.has_channel_axis and not image.is_time_series:
            file.header["xyzt_units"] &= _SPACE_UNIT_MASK
    file.to_filename(path)
