import math
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial.distance import cdist

import freqseg
from freqseg import FreqsegError
from freqseg.metrics import dice_by_class, overlap, score, surfaces


def create_mask_pair(shape, seed):
    """Return two masks of three classes that touch each other and the border, and agree only in part."""
    rng = np.random.default_rng(seed)
    common, noise = (
        ndimage.gaussian_filter(rng.normal(size=(4, *shape)), 2, axes=range(1, len(shape) + 1)) for _ in "ab"
    )
    return (common + 0.7 * noise).argmax(0), common.argmax(0)


def test_worked_example():
    reference, predicted = np.zeros((2, 16, 48, 48), np.uint8)
    reference[4:10, 8:24, 8:24] = 1
    predicted[4:10, 10:26, 8:24] = predicted[5:8, 36:42, 36:42] = 1
    actual = freqseg.score(predicted, reference, spacing=(3, 1, 1))[1]
    assert (actual.dice, actual.assd, actual.hd, actual.hd95, actual.surface_dice) == pytest.approx(
        (0.8453, 1.6888, 25.4558, 22.2036, 0.7619), abs=5e-5
    )


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((12, 30, 26), (3.3, 0.6, 0.7)), ((20, 20, 20), (1, 1, 1)), ((70, 90), (0.5, 1.25))],
)
def test_metrics_equal_scipy_distance_transform(shape, spacing):
    predicted, reference = create_mask_pair(shape, seed=0)
    scores = score(predicted, reference, spacing, tolerance=1.5)
    assert list(scores) == [1, 2, 3]
    for value, actual in scores.items():
        masks = predicted == value, reference == value
        first, second = (mask ^ ndimage.binary_erosion(mask) for mask in masks)
        directed = [
            ndimage.distance_transform_edt(~b, spacing)[a] for a, b in ((first, second), (second, first))
        ]
        pooled, iou = np.concatenate(directed), (masks[0] & masks[1]).sum() / (masks[0] | masks[1]).sum()
        assert (actual.iou, actual.dice) == pytest.approx((iou, 2 * iou / (1 + iou)))
        assert (actual.assd, actual.hd, actual.surface_dice) == pytest.approx(
            (pooled.mean(), pooled.max(), np.mean(pooled <= 1.5))
        )
        assert actual.hd95 == pytest.approx(max(np.percentile(distances, 95) for distances in directed))


@st.composite
def draw_mask_pair(draw):
    shape = draw(array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=11))
    masks = arrays(np.int16, shape, elements=st.sampled_from([0, 1, 300]))
    return draw(masks), draw(masks), draw(st.tuples(*[st.floats(0.1, 8) for _ in shape]))


@given(draw_mask_pair())
@settings(max_examples=80, derandomize=True, deadline=None)
def test_distances_equal_brute_force(case):
    predicted, reference, spacing = case
    for value, actual in score(predicted, reference, spacing, classes=[0, 1, 300]).items():
        masks = predicted == value, reference == value
        if all(mask.any() for mask in masks):
            distances = cdist(*(np.argwhere(mask ^ ndimage.binary_erosion(mask)) * spacing for mask in masks))
            pooled = np.concatenate([distances.min(0), distances.min(1)])
            assert (actual.assd, actual.hd) == pytest.approx((pooled.mean(), pooled.max()))


@pytest.mark.parametrize("chunk_size", [50, 1000])
def test_scores_are_independent_of_chunk_size(monkeypatch, chunk_size):
    pair = create_mask_pair((11, 18, 17), seed=1)
    expected = score(*pair)
    monkeypatch.setattr(overlap, "CHUNK_VOXELS", chunk_size)
    monkeypatch.setattr(surfaces, "CHUNK_VOXELS", chunk_size)
    monkeypatch.setattr(surfaces, "_CHUNK_POINTS", chunk_size)
    assert score(*pair) == expected


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda a: a.astype(">i2"),
        lambda a: a + 0.01,
        lambda a: a[::-1].copy()[::-1],
        torch.tensor,
    ],
)
def test_scores_are_independent_of_dtype_and_memory_layout(convert):
    predicted, reference = create_mask_pair((9, 14, 19), seed=2)
    expected = astuple(score(predicted, reference, (3, 1, 0.5))[2])
    for pair in [(convert(predicted), reference), (predicted, convert(reference))]:
        assert astuple(score(*pair, (3, 1, 0.5))[2]) == pytest.approx(expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_single_slice_is_scored_as_2d(axis):
    pair = create_mask_pair((30, 40), seed=3)
    spacing = np.insert([0.5, 2], axis, 7)
    assert score(*(np.expand_dims(mask, axis) for mask in pair), spacing) == score(*pair, (0.5, 2))


def test_one_empty_mask_fails_and_two_are_not_applicable():
    empty, full = np.zeros((3, 4), int), np.ones((3, 4), int)
    for pair in [(empty, full), (full, empty)]:
        failed, absent = score(*pair, (2, 2), classes=[1, 2]).values()
        assert (failed.dice, failed.iou, failed.surface_dice) == (0, 0, 0)
        assert failed.assd == failed.hd == failed.hd95 == 10
        assert failed.failed and failed.applicable
        assert absent.dice is absent.assd is absent.surface_dice is None
        assert not absent.failed and not absent.applicable


def test_ignored_voxels_are_excluded_from_all_metrics():
    predicted, reference = create_mask_pair((10, 20, 20), seed=4)
    reference[:, :8] = 9
    expected, scores = score(predicted[:, 8:], reference[:, 8:]), score(predicted, reference, ignore=9)
    assert [row.iou for row in scores.values()] == [row.iou for row in expected.values()]
    predicted[:, :8] = 1
    assert score(predicted, reference, ignore=9) == scores
    assert dice_by_class(predicted, reference, [1, 2, 5], ignore=9) == {
        1: expected[1].dice,
        2: expected[2].dice,
        5: None,
    }


def test_slice_dice_skips_slices_without_the_reference():
    predicted, reference = np.zeros((2, 4, 4, 4), int)
    reference[:2, :2, 0] = predicted[:2, :2, 0] = 1  # Dice 1
    reference[:2, :2, 1] = predicted[:1, :2, 1] = 1  # Dice 2/3
    reference[0, 0, 2] = 1  # Dice 0
    predicted[:, :, 3] = 1  # never counted
    assert score(predicted, reference, slice_axis=2)[1].slice_dice == pytest.approx(5 / 9)
    assert score(predicted, reference)[1].slice_dice is None


def test_surface_dice_tolerates_float32_spacing():
    reference = np.pad(np.ones((5, 5), int), 3)
    assert score(np.roll(reference, 1, 0), reference, (1 + 1.2e-7, 1))[1].surface_dice == 1


MASK = np.eye(4, dtype=np.uint8)


@pytest.mark.parametrize(
    ("predicted", "options", "message"),
    [
        (MASK[:3], {}, "shape"),
        (MASK * 255, {}, "foreground 255 and the reference 1"),
        (MASK * 0.7, {}, "probabilities"),
        (MASK * math.nan, {}, "not integers"),
        ("mask.nii.gz", {}, "freqseg.evaluate"),
        (MASK, {"spacing": (1, 1, 1)}, "each axis"),
        (MASK, {"spacing": (1, 0)}, "positive"),
        (MASK, {"tolerance": -1}, "tolerance"),
        (MASK, {"slice_axis": 2}, "slice_axis"),
    ],
)
def test_invalid_arguments_raise(predicted, options, message):
    with pytest.raises(FreqsegError, match=message):
        score(predicted, MASK, **options)


def test_batch_axis_raises():
    with pytest.raises(FreqsegError, match="batch"):
        score(*np.ones((2, 2, 3, 3, 3), int))


def test_metrics_do_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, freqseg.metrics; assert 'torch' not in sys.modules"], check=True
    )


def test_scores_render_as_an_html_table():
    html = score(MASK, MASK)._repr_html_()
    assert "<th>1</th><td>1.000</td>" in html and "<th>HD95</th>" in html


def test_distances_on_one_labelled_slice_equal_those_in_its_plane():
    predicted, reference = np.zeros((2, 5, 40, 40), np.uint8)
    reference[:, 5:30, 5:30], predicted[:, 9:34, 5:30] = 1, 1
    reference[[0, 1, 3, 4]] = 9
    actual, expected = score(predicted, reference, ignore=9)[1], score(predicted[2], reference[2])[1]
    assert (actual.assd, actual.hd95, actual.surface_dice) == (
        expected.assd,
        expected.hd95,
        expected.surface_dice,
    )


def test_scribble_has_dice_and_no_distances():
    scores = score([9, 1, 0, 9, 0], [9, 1, 1, 9, 0], ignore=9)[1]
    assert (scores.dice, scores.hd) == (pytest.approx(2 / 3), None)
