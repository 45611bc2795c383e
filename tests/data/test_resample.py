import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from freqseg.data import resample
from freqseg.data.resample import iterate_tiles, resize, resize_labels
from freqseg.spectral.flattening import smooth_images
from freqseg.spectral.gaussian import apply_gaussian_low_pass


def create_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("max_tile_values", [2, 50, 1 << 24])
def test_upsampling_is_trilinear_for_any_tile_size(max_tile_values, monkeypatch):
    monkeypatch.setattr(resample, "MAX_TILE_VALUES", max_tile_values)
    volume = create_noise(2, 5, 7, 6)
    expected = functional.interpolate(volume[None], (6, 9, 17), mode="trilinear")[0]
    torch.testing.assert_close(resize(volume, (6, 9, 17)), expected)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(2, 300), min_size=4, max_size=4))
def test_resize_matches_antialiased_interpolate(sizes):
    volume = create_noise(2, 3, *sizes[:2])
    expected = functional.interpolate(volume, sizes[2:], mode="bilinear", antialias=True)
    torch.testing.assert_close(resize(volume, (3, *sizes[2:])), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("axis", range(3))
def test_long_axis_needs_no_dense_matrix(axis):
    ramp = torch.linspace(0, 1, 200_000)  # A dense matrix would take 120 GB.
    resized = resize(ramp.view(1, *np.roll([-1, 1, 1], axis)), np.roll([150_000, 1, 1], axis).tolist())
    torch.testing.assert_close(resized.flatten(), torch.linspace(0, 1, 150_000), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "shapes", [((1, 500, 500), (1, 40_000, 40_000)), ((1, 40_000, 40_000), (1, 500, 500))]
)
def test_tiles_of_a_large_2d_image_are_bounded(shapes):
    tiles = list(iterate_tiles(*shapes, channel_count=4))
    sizes = np.array(
        [[[span.stop - span.start for span in box] for box in (t.source, t.target)] for t in tiles]
    )
    assert 4 * sizes.prod(-1).max() <= 3 * resample.MAX_TILE_VALUES
    assert sizes[:, 1].prod(-1).sum() == np.prod(shapes[1])


def test_label_voxel_takes_the_class_with_largest_coverage():
    labels = torch.tensor([0, 255, 7], dtype=torch.uint8).repeat_interleave(4).expand(2, 4, 12)
    assert resize_labels(labels.numpy(), (1, 1, 3)).flatten().tolist() == [0, 255, 7]


@pytest.mark.parametrize("shape", [(5, 9, 31), (12, 30, 7), (20, 20, 20)])
def test_resized_labels_equal_argmax_of_resized_masks(monkeypatch, shape):
    monkeypatch.setattr(resample, "MAX_TILE_VALUES", 500)
    rng, labels = np.random.default_rng(0), np.zeros((12, 20, 20), np.uint8)
    for index in range(1, 12):
        labels[tuple(slice(start, start + 5) for start in rng.integers(2, (8, 15, 15)))] = index
    coverages = resize(labels == np.arange(12).reshape(-1, 1, 1, 1), shape)
    actual = coverages.gather(0, resize_labels(labels, shape)[None].long())[0]
    torch.testing.assert_close(actual, coverages.amax(0))


def test_smoothing_a_long_axis_in_chunks_equals_the_dense_filter():
    images = create_noise(1, 1, 3, 700)
    torch.testing.assert_close(smooth_images(images, [0, 2]), apply_gaussian_low_pass(images, [2]))
