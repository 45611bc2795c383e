"""Simulated annotation errors. They are generated slice by slice, as contours are drawn."""

from collections.abc import Sequence

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from freqseg.studies.schema import Noise

_SPACING_TOLERANCE = 1 + 1e-6  # Headers store the spacing in float32.


def add_label_noise(
    label: np.ndarray,
    spacing: Sequence[float],
    noise: Noise,
    seed: int,
    *,
    slice_axis: int = -1,
    background: int = 0,
    ignore: int | None = None,
) -> np.ndarray:
    """Return a noisy copy of a 2-D or 3-D label. Voxels with the value `ignore` are unchanged."""
    rng, max_distance = np.random.default_rng(seed), noise.mm * _SPACING_TOLERANCE
    is_ignored = label == ignore
    noisy = np.where(is_ignored, background, label).astype(label.dtype)
    planes, pixel_spacing = noisy[None], np.array(spacing, float)
    if label.ndim == 3:
        planes, pixel_spacing = np.moveaxis(noisy, slice_axis, 0), np.delete(pixel_spacing, slice_axis)
    for plane in planes:
        if (is_background := plane == background).all():
            continue
        match noise.kind:
            case "jitter":
                plane[:] = _warp_plane(plane, noise.mm / pixel_spacing, rng)
            case "polygon":
                plane[:] = _approximate_by_polygons(plane, pixel_spacing, noise.mm, background, rng)
            case "over":
                distance, nearest = ndimage.distance_transform_edt(
                    is_background, pixel_spacing, return_indices=True
                )
                plane[:] = np.where(distance <= max_distance, plane[tuple(nearest)], plane)
            case "under" if is_background.any():
                plane[ndimage.distance_transform_edt(~is_background, pixel_spacing) <= max_distance] = (
                    background
                )
    return np.where(is_ignored, label, noisy)


def _warp_plane(plane: np.ndarray, rms_pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a smooth random displacement with a root mean square of `rms_pixels` along each axis."""
    field = ndimage.gaussian_filter(
        rng.standard_normal((2, *plane.shape)), 2 * rms_pixels, mode="wrap", axes=(1, 2)
    )
    field *= rms_pixels[:, None, None] / np.sqrt((field**2).mean((1, 2), keepdims=True))
    return ndimage.map_coordinates(plane, np.indices(plane.shape) + field, order=0, mode="nearest")


def _approximate_by_polygons(
    plane: np.ndarray, spacing: np.ndarray, edge_length: float, background: int, rng: np.random.Generator
) -> np.ndarray:
    """Replace each contour with a polygon of at least three vertices, about `edge_length` apart."""
    result = np.full_like(plane, background)
    for value in np.setdiff1d(plane, [background]):
        edges: list[tuple[np.ndarray, np.ndarray]] = []
        for line in contour_generator(z=np.pad(plane == value, 1).T.astype(float)).lines(0.5):
            points = np.asarray(line) - 1
            arc_lengths = np.r_[0, np.cumsum(np.linalg.norm(np.diff(points, axis=0) * spacing, axis=1))]
            vertex_count = max(3, round(arc_lengths[-1] / edge_length))
            positions = (np.arange(vertex_count) + rng.random()) * arc_lengths[-1] / vertex_count
            vertices = np.stack([np.interp(positions, arc_lengths, axis) for axis in points.T], 1)
            edges += zip(vertices, np.roll(vertices, 1, 0), strict=True)
        result[_fill_polygons(edges, plane.shape)] = value
    return result


def _fill_polygons(edges: Sequence[tuple[np.ndarray, np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
    """Mark the pixel centres inside, by the even-odd rule. Pillow's fill would add the outline too."""
    crossings = np.zeros((shape[0], shape[1] + 1), int)
    for start, end in edges:
        (top, left), (bottom, right) = (start, end) if start[0] < end[0] else (end, start)
        rows = np.arange(np.ceil(top), bottom).astype(int)
        crossings[rows, np.ceil(np.interp(rows, (top, bottom), (left, right))).astype(int)] += 1
    return crossings.cumsum(1)[:, :-1] % 2 == 1
