"""DICOM RTSTRUCT and SEG, rasterised on the grid of a scan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import as_pixel_options
from scipy import ndimage

from freqseg.errors import FreqsegError
from freqseg.geometry import pad_shape
from freqseg.io.contours import rasterize_polygons
from freqseg.io.dicom_frames import Frame, find_frame_value, get_raw_value, iterate_frames
from freqseg.io.dicom_grid import get_frame_axes
from freqseg.io.dicom_pixels import select_decoder
from freqseg.io.image import LPS_TO_RAS, MAX_CLASSES, Image, format_shape, validate_shape
from freqseg.io.layers import Region, find_bounding_box, pack_layers

_MAX_PLANE_DISTANCE = 0.25  # From the nearest slice, in slices.
_MIN_REGULAR_PLANE_COUNT = 4
_XOR_TYPE = "CLOSEDPLANAR_XOR"

type _Plane = tuple[int, int]  # A grid axis, and an index along it.


@dataclass
class _LabelGrid:
    """Assigns planar shapes to the slices of `image`, and records the slices that they occupy."""

    path: Path
    image: Image
    planes: set[_Plane] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.shape = pad_shape(self.image.spatial_shape)
        self.lps_to_index = np.linalg.solve(self.image.affine, LPS_TO_RAS)

    def find_planes(self, shapes: Sequence[np.ndarray]) -> list[_Plane]:
        """Return the slice of each of several parallel shapes, given as (n, 3) voxel indices."""
        extents = sum((np.ptp(indices, axis=0) for indices in shapes), np.zeros(3))
        axis = 2 if extents[2] < _MAX_PLANE_DISTANCE else int(extents.argmin())
        planes = [(axis, round(indices[:, axis].mean())) for indices in shapes]
        for indices, (_, index) in zip(shapes, planes, strict=True):
            if np.abs(indices[:, axis] - index).max() > _MAX_PLANE_DISTANCE:
                raise self.create_mismatch_error("its planes lie between or across the slices")
        return planes

    def add_plane(self, plane: _Plane) -> bool:
        """Record a plane that holds a shape, and return whether it is inside the grid."""
        self.planes.add(plane)
        return self.has_plane(plane)

    def has_plane(self, plane: _Plane) -> bool:
        return 0 <= plane[1] < self.shape[plane[0]]

    def get_plane_shape(self, axis: int) -> tuple[int, int]:
        row_count, column_count = np.delete(self.shape, axis).tolist()
        return row_count, column_count

    def create_mismatch_error(self, cause: str) -> FreqsegError:
        return FreqsegError(
            f"{self.path} does not fit the slices of {self.image.path}: {cause}. Pair it with the series "
            "that it was drawn on, or resample it onto this one in the program that made it."
        )

    def check_coverage(self) -> tuple[str, ...]:
        """Reject a label from a coarser or displaced series, and warn of planes outside the grid."""
        outside_count = sum(not self.has_plane(plane) for plane in self.planes)
        if outside_count and outside_count == len(self.planes):
            raise self.create_mismatch_error("all of it lies outside the scan")
        gaps = set(np.diff(sorted(index for _, index in self.planes)).tolist())
        if len(self.planes) >= _MIN_REGULAR_PLANE_COUNT and len(gaps) == 1 and min(gaps) > 1:
            raise self.create_mismatch_error(f"it labels only one slice in {min(gaps)}")
        note = f"{self.path} labels {outside_count} slices beyond {self.image.path}, which are left out."
        return (note,) if outside_count else ()


def decode_label(path: Path, header: pydicom.Dataset, grid: Image | None) -> Image:
    """Return the structures as label values, in layers if they overlap. Those of one name are merged."""
    is_rtstruct = header.Modality == "RTSTRUCT"
    frames = [] if is_rtstruct else list(iterate_frames(path, header))
    if grid is None and is_rtstruct:
        raise FreqsegError(
            f"{path} is a DICOM RTSTRUCT, and the series that it was drawn on is not in or beside its "
            "directory. Copy the series there."
        )
    grid = grid or _create_seg_grid(path, header, frames)
    if not grid.has_position and (is_rtstruct or not grid.rows_first):
        raise FreqsegError(f"{path} cannot be placed on {grid.path}, which has no position. Give its series.")
    label_grid = _LabelGrid(path, grid)
    if is_rtstruct:
        names, regions = _rasterize_structures(header, label_grid)
    else:
        names, regions = _place_segments(header, frames, label_grid)
    notes = label_grid.check_coverage()

    # ROI and segment numbers are kept where they are valid values, as unnamed classes are matched by value.
    are_numbers_valid = all(0 < number < MAX_CLASSES for number in names)
    value_by_name: dict[str, int] = {}
    regions_by_name: dict[str, list[Region]] = defaultdict(list)
    for number, name in names.items():
        value_by_name.setdefault(name, number if are_numbers_valid else len(value_by_name) + 1)
        regions_by_name[name] += regions.get(number, [])
    array = pack_layers(path, label_grid.shape, list(value_by_name.values()), regions_by_name.values())
    return Image(
        array.reshape(*grid.spatial_shape, *array.shape[3:]),
        grid.affine,
        grid.ndim,
        path,
        has_spacing=grid.has_spacing,
        has_position=grid.has_position,
        rows_first=grid.rows_first,
        notes=notes,
        label_names={value: name for name, value in value_by_name.items()},
        modality=header.Modality,
        has_layers=array.ndim > 3,
    )


def _create_region(plane: _Plane, mask: np.ndarray, start: Sequence[int] = (0, 0)) -> Region:
    box = find_bounding_box(mask)
    index: list[slice | int] = [slice(s.start + i, s.stop + i) for s, i in zip(box, start, strict=True)]
    index.insert(*plane)
    return Region(tuple(index), mask[box].copy())


def _rasterize_structures(
    header: pydicom.Dataset, grid: _LabelGrid
) -> tuple[dict[int, str], Mapping[int, list[Region]]]:
    """Return the name and the regions of each ROI number. ROIs of points or open lines only are omitted."""
    names = {
        int(roi.ROINumber): _get_name(roi, "ROIName", roi.ROINumber) for roi in header.StructureSetROISequence
    }
    regions: dict[int, list[Region]] = defaultdict(list)
    for roi in header.ROIContourSequence:
        number, contours = int(roi.ReferencedROINumber), roi.get("ContourSequence") or ()
        closed_contours = [c for c in contours if c.ContourGeometricType in ("CLOSED_PLANAR", _XOR_TYPE)]
        if contours and not closed_contours:
            names.pop(number, None)
        polygons = defaultdict(list)
        all_indices = [_read_contour_indices(contour, grid) for contour in closed_contours]
        all_indices = [indices for indices in all_indices if len(indices)]
        for indices, plane in zip(all_indices, grid.find_planes(all_indices), strict=True):
            polygons[plane].append(np.delete(indices, plane[0], axis=1)[:, ::-1])
        is_xor = any(contour.ContourGeometricType == _XOR_TYPE for contour in closed_contours)
        for plane in filter(grid.add_plane, polygons):
            mask = rasterize_polygons(polygons[plane], grid.get_plane_shape(plane[0]), xor=is_xor)
            regions[number].append(_create_region(plane, mask))
    return names, regions


def _get_name(item: pydicom.Dataset, keyword: str, number: int) -> str:
    return str(item.get(keyword) or "").strip() or str(number)


def _read_contour_indices(contour: pydicom.Dataset, grid: _LabelGrid) -> np.ndarray:
    """Parse ContourData from its bytes: pydicom would create an object for each of millions of numbers."""
    text = get_raw_value(contour, "ContourData")
    points = np.array(text.split(b"\\") if text else [], float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("ContourData is not finite")
    return points @ grid.lps_to_index[:3, :3].T + grid.lps_to_index[:3, 3]


def _place_segments(
    header: pydicom.Dataset, frames: Sequence[Frame], grid: _LabelGrid
) -> tuple[dict[int, str], Mapping[int, list[Region]]]:
    """Return the name and the regions of each segment number."""
    names = {
        int(s.SegmentNumber): _get_name(s, "SegmentLabel", s.SegmentNumber) for s in header.SegmentSequence
    }
    is_label_map = header.get("SegmentationType") == "LABELMAP"
    if is_label_map:
        names.pop(header.get("PixelPaddingValue", 0), None)  # The background.
    threshold = 1.0
    if header.get("SegmentationType") == "FRACTIONAL":
        # Some writers store 0 and 1 although they declare a maximum of 255.
        is_scaled = any(pixels.max() > 1 for pixels in _iterate_pixels(grid.path, header, frames))
        threshold = header.get("MaximumFractionalValue", 255) / 2 if is_scaled else 1.0
    regions: dict[int, list[Region]] = defaultdict(list)
    for frame, pixels in zip(frames, _iterate_pixels(grid.path, header, frames), strict=True):
        if is_label_map:
            masks = {number: pixels == number for number in np.unique(pixels).tolist() if number in names}
        else:
            keywords = ("SegmentIdentificationSequence", "ReferencedSegmentNumber")
            number = find_frame_value(header, frame.index, *keywords)
            if number not in names and len(names) > 1:
                raise ValueError("a frame belongs to no segment")
            masks = {number if number in names else min(names): pixels >= threshold}
        for number, mask in masks.items():
            if mask.any():
                regions[number] += _place_frame(frame, mask, grid)
    return names, regions


def _iterate_pixels(path: Path, header: pydicom.Dataset, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Decode one frame at a time: a SEG of many segments has far more frames than its scan has slices."""
    if header.BitsAllocated != 1 or header.file_meta.TransferSyntaxUID.is_encapsulated:
        for pixels, _ in select_decoder(path, header).iter_array(header, **as_pixel_options(header)):
            yield pixels
        return
    data, pixel_count = np.frombuffer(header.PixelData, np.uint8), header.Rows * header.Columns
    for frame in frames:  # A frame need not start at a byte boundary.
        offset, bit_offset = divmod(frame.index * pixel_count, 8)
        bits = np.unpackbits(data[offset : offset + pixel_count // 8 + 2], bitorder="little")
        yield bits[bit_offset : bit_offset + pixel_count].reshape(frame.shape)


def _place_frame(frame: Frame, mask: np.ndarray, grid: _LabelGrid) -> list[Region]:
    """Sample a frame at the nearest pixels of its slice. Without positions, the shapes must be equal."""
    if frame.position is None or not grid.image.has_position:
        if (*mask.shape, 1) != grid.shape or not grid.image.rows_first:
            shapes = f"{format_shape(mask.shape)}, not {format_shape(grid.image.spatial_shape)}"
            raise grid.create_mismatch_error(f"one of them has no position, and its frames are {shapes}")
        return [_create_region((2, 0), mask)]
    box = find_bounding_box(mask)
    mask = mask[box]
    steps = grid.lps_to_index[:3, :3] @ get_frame_axes(frame)[[1, 0]].T  # For one row, and one column.
    origin = (grid.lps_to_index @ [*frame.position, 1])[:3] + steps @ [box[0].start, box[1].start]
    corner_indices = origin + list(product(*((-0.5, size - 0.5) for size in mask.shape))) @ steps.T
    (plane,) = grid.find_planes([corner_indices])
    if not grid.add_plane(plane):
        return []
    steps, origin, corner_indices = (
        np.delete(array, plane[0], axis=0) for array in (steps, origin, corner_indices.T)
    )
    bounds = np.ceil([corner_indices.min(axis=1), corner_indices.max(axis=1)])
    start, stop = np.clip(bounds, 0, grid.get_plane_shape(plane[0])).astype(int)
    inverse = np.linalg.inv(steps)
    sampled = ndimage.affine_transform(
        mask, inverse, inverse @ (start - origin), tuple(stop - start), order=0, mode="grid-constant"
    )
    return [_create_region(plane, sampled, start)]


def _create_seg_grid(path: Path, header: pydicom.Dataset, frames: Sequence[Frame]) -> Image:
    """Return the grid that spans the frames of a SEG whose series is unavailable."""
    first = frames[0]
    if first.position is None:
        affine = np.diag([*((1.0, 1.0) if first.spacing is None else first.spacing), 1.0, 1.0])
        array, has_spacing = np.broadcast_to(0, first.shape), first.spacing is not None
        return Image(array, affine, 2, path, has_spacing=has_spacing, has_position=False, rows_first=True)
    column_step, row_step, normal = get_frame_axes(first)
    positions = np.array([frame.position for frame in frames])
    heights = np.unique((positions @ normal).round(2))
    # Empty frames are omitted, so the smallest gap may span several slices.
    spacing = np.diff(heights).min() if len(heights) > 1 else first.thickness or 1.0
    declared_spacing = find_frame_value(header, 0, "PixelMeasuresSequence", "SpacingBetweenSlices")
    spacing = min(spacing, abs(float(declared_spacing or spacing)))
    gap_count = round(np.ptp(heights) / spacing)
    start, end = positions[(positions @ normal).argmin()], positions[(positions @ normal).argmax()]
    lps = np.eye(4)
    slice_step = (end - start) / gap_count if gap_count else normal * spacing
    lps[:3] = np.column_stack([column_step, row_step, slice_step, start])
    shape = (*first.shape[::-1], gap_count + 1)
    validate_shape(path, shape)
    return Image(np.broadcast_to(0, shape), LPS_TO_RAS @ lps, 3, path)
