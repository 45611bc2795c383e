import numpy as np
import pytest
from matplotlib.path import Path as MatplotlibPath

from freqseg.io.contours import rasterize_polygons, trace_polygons

SHAPE = (24, 30)
CENTRES = np.argwhere(np.ones(SHAPE))[:, ::-1]


def create_square(start, stop):
    return np.array([(start, start), (stop, start), (stop, stop), (start, stop)], float)


def create_square_mask(start, stop):
    mask = np.zeros(SHAPE, bool)
    mask[start:stop, start:stop] = True
    return mask


def compute_path_distances(polygon):
    steps = np.roll(polygon, -1, axis=0) - polygon
    offsets = CENTRES[:, None] - polygon
    fractions = ((offsets * steps).sum(-1) / (steps**2).sum(-1)).clip(0, 1)
    return np.linalg.norm(offsets - fractions[..., None] * steps, axis=-1).min(axis=1).reshape(SHAPE)


def fill_with_matplotlib(polygon):
    return MatplotlibPath(polygon).contains_points(CENTRES).reshape(SHAPE)


@pytest.mark.parametrize("seed", range(30))
def test_random_polygon_matches_matplotlib(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.uniform(-8, 38, (rng.integers(3, 12), 2))  # Self-intersecting, and partly outside.
    actual = rasterize_polygons([polygon], SHAPE, xor=False)
    is_decided = compute_path_distances(polygon) > 0.02
    assert np.array_equal(actual[is_decided], fill_with_matplotlib(polygon)[is_decided])
    assert np.array_equal(actual, rasterize_polygons([np.roll(polygon[::-1], seed, 0)], SHAPE, xor=False))


@pytest.mark.parametrize("seed", range(10))
def test_pixels_on_path_are_inside(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.permutation(CENTRES)[:6].astype(float)
    expected = fill_with_matplotlib(polygon) | (compute_path_distances(polygon) < 1e-9)
    assert np.array_equal(
        rasterize_polygons([polygon + rng.uniform(-1e-4, 1e-4, (6, 2))], SHAPE, xor=False), expected
    )


@pytest.mark.parametrize("xor", [False, True])
def test_nested_polygons_alternate_between_hole_and_island(xor):
    polygons = [create_square(8.5, 10.5), create_square(1.5, 19.5), create_square(5, 15)]
    expected = create_square_mask(2, 20) & ~create_square_mask(6, 15) | create_square_mask(9, 11)
    assert np.array_equal(rasterize_polygons(polygons, SHAPE, xor=xor), expected)


def test_overlapping_polygons_are_united_unless_xor():
    polygons = [create_square(1.5, 9.5), create_square(5.5, 14.5)]
    first, second = create_square_mask(2, 10), create_square_mask(6, 15)
    assert np.array_equal(rasterize_polygons(polygons, SHAPE, xor=False), first | second)
    assert np.array_equal(rasterize_polygons(polygons, SHAPE, xor=True), first ^ second)
    assert np.array_equal(rasterize_polygons([polygons[0], polygons[0][::-1]], SHAPE, xor=False), first)


def test_keyhole_leaves_a_hole():
    outline, hole = create_square(1.5, 19.5), create_square(5.5, 9.5)
    keyhole = np.concatenate([outline, outline[:1], hole[:1], hole[::-1]])
    expected = create_square_mask(2, 20) & ~create_square_mask(6, 10)
    assert np.array_equal(rasterize_polygons([keyhole], SHAPE, xor=False), expected)


@pytest.mark.parametrize("seed", range(30))
def test_traced_polygons_reproduce_random_mask(seed):
    mask = np.random.default_rng(seed).random(SHAPE) < seed / 29
    polygons = trace_polygons(mask)
    for xor in (False, True):
        assert np.array_equal(rasterize_polygons(polygons, SHAPE, xor=xor), mask)
    assert np.array_equal(sum(map(fill_with_matplotlib, polygons), np.zeros(SHAPE)), mask)
