"""Conversion between closed polygons and 2-D masks. A vertex is (x, y) = (column, row) in pixels.

The rule is that of DICOM PS3.3 C.8.8.6: a pixel belongs to a polygon if its centre is inside or on the path.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from contourpy import contour_generator

PATH_TOLERANCE = 0.01  # Pixels. Files store rounded coordinates.
_CHANNEL_OFFSET = 0.25  # Keeps a keyhole's channel off the pixel centres, where readers disagree.
_CHAMFER = 0.05  # Pixels. Keeps a polygon from touching itself where pixels meet diagonally.


def rasterize_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, int], *, xor: bool) -> np.ndarray:
    """Return the mask of all polygons of one structure in one plane.

    With `xor`, interiors are combined by exclusive or. Otherwise they are united, except that a polygon that
    lies entirely within the mask of larger ones is a hole, which is how planning systems export holes.
    """
    mask, path_mask = np.zeros(shape, bool), np.zeros(shape, bool)
    if not xor:
        unique_polygons = {np.unique(polygon, axis=0).tobytes(): polygon for polygon in polygons}
        polygons = sorted(unique_polygons.values(), key=_compute_area, reverse=True)
    for polygon in polygons:
        start = np.clip(np.floor(polygon.min(axis=0)), 0, shape[::-1]).astype(int)
        stop = np.clip(np.ceil(polygon.max(axis=0)) + 1, 0, shape[::-1]).astype(int)
        box = np.s_[start[1] : stop[1], start[0] : stop[0]]
        if not mask[box].size:
            continue
        interior = _fill_interior(polygon - start, mask[box].shape)
        on_path = _trace_path(polygon - start, mask[box].shape)
        path_mask[box] |= on_path
        if xor or mask[box][interior & ~on_path].all():
            mask[box] ^= interior
        else:
            mask[box] |= interior
    return mask | path_mask


def _compute_area(polygon: np.ndarray) -> float:
    x, y = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def _expand_ranges(starts: np.ndarray, stops: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (i, n) for every integer n with starts[i] <= n < stops[i] and 0 <= n < size."""
    starts, stops = (np.clip(np.ceil(bounds), 0, size).astype(int) for bounds in (starts, stops))
    counts = stops - starts
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts - starts)[indices]


def _fill_interior(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Apply the even-odd rule: each crossing of an edge with a row toggles the pixels to its right."""
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    edges, rows = _expand_ranges(np.minimum(y0, y1), np.maximum(y0, y1), shape[0])
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    toggles = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(toggles, (rows, np.clip(np.ceil(crossings), 0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(toggles, axis=1)[:, :-1].astype(bool)


def _trace_path(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Mark the pixels whose centres are within `PATH_TOLERANCE` of an edge."""
    on_path = np.zeros(shape, bool)
    steps = np.roll(polygon, -1, axis=0) - polygon
    major_axes = np.abs(steps).argmax(axis=1)
    for axis, view in enumerate((on_path.T, on_path)):  # `u` is the coordinate along the major axis.
        u0, v0 = polygon[major_axes == axis][:, [axis, 1 - axis]].T
        du, dv = steps[major_axes == axis][:, [axis, 1 - axis]].T
        low, high = np.minimum(u0, u0 + du) - PATH_TOLERANCE, np.maximum(u0, u0 + du) + PATH_TOLERANCE
        edges, u = _expand_ranges(low, high, view.shape[0])
        v = v0[edges] + (u - u0[edges]) * (dv / np.where(du == 0, 1, du))[edges]
        nearest = np.rint(v)
        is_hit = (np.abs(v - nearest) <= PATH_TOLERANCE) & (nearest >= 0) & (nearest < view.shape[1])
        view[u[is_hit], nearest[is_hit].astype(int)] = True
    return on_path


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return one polygon for each component, along the edges of its pixels.

    Holes are joined to the outline as keyholes, so that readers that unite polygons and readers that apply
    exclusive or both reproduce `mask`.
    """
    padded = np.pad(mask, 1)
    generator = contour_generator(z=padded.astype(float), fill_type="OuterOffset")
    return [
        _follow_pixel_edges(_join_holes(np.split(points, offsets[1:-1]), padded)) - 1
        for points, offsets in zip(*generator.filled(0.5, 1.5), strict=True)
    ]


def _join_holes(rings: Sequence[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Connect the top of each hole to the boundary straight above it. `rings` are closed, outline first."""
    if len(rings) == 1:
        return rings[0][:-1]
    vertices = [(x, y) for ring in rings for x, y in ring[:-1].tolist()]
    index_by_vertex = {vertex: index for index, vertex in enumerate(vertices)}
    ring_starts = np.cumsum([0, *(len(ring) - 1 for ring in rings)]).tolist()
    successors = list(range(1, len(vertices) + 1))
    for start, stop in pairwise(ring_starts):
        successors[stop - 1] = start
    for start, ring in zip(ring_starts[1:], rings[1:], strict=False):
        hole_index = start + int(ring[:-1, 1].argmin())
        x, y = vertices[hole_index]
        top = float(np.flatnonzero(~mask[: int(y) + 1, int(x)])[-1]) + 0.5
        top_index = index_by_vertex[x, top]
        # The path runs down to a copy of the hole's vertex, round the hole, and up to a copy of the top.
        successors += [successors[hole_index], successors[top_index]]
        successors[top_index], successors[hole_index] = len(vertices), len(vertices) + 1
        vertices += [(x, y), (x, top)]
    order = [0]
    while index := successors[order[-1]]:
        order.append(index)
    return np.array(vertices)[order]


def _follow_pixel_edges(midpoints: np.ndarray) -> np.ndarray:
    """Convert the pixel edge midpoints of marching squares to the corners between them.

    Its diagonals would shrink the area, and readers differ on vertices that lie on a row of pixel centres.
    """
    following = np.roll(midpoints, -1, axis=0)
    is_diagonal = (midpoints != following).all(axis=1)
    corner_points = np.where(midpoints % 1, midpoints, following)
    chamfers = [corner_points + np.sign(end - corner_points) * _CHAMFER for end in (midpoints, following)]
    shifted = midpoints + (midpoints % 1 == 0) * _CHANNEL_OFFSET
    is_selected = np.stack([np.ones_like(is_diagonal), is_diagonal, is_diagonal], axis=1)
    polygon = np.stack([shifted, *chamfers], axis=1)[is_selected]
    directions = np.sign(polygon - np.roll(polygon, 1, axis=0))
    return polygon[(directions != np.roll(directions, -1, axis=0)).any(axis=1)]
