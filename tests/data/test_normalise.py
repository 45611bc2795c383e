from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from scipy import ndimage

from freqseg.data.preprocess import Channel, Method, Preprocessing
from freqseg.errors import FreqsegError
from freqseg.io import Image
from freqseg.spectral.flattening import flatten_intensity

SHAPE = (40, 36, 12)


def normalise(array, method, spacing=(1, 1, 1), **header):
    channel = Channel(method=method, window=(0, 900), mean=1, spread=100, darkest=(0, 0), brightest=(1, 1))
    preprocessing = Preprocessing(
        slice_axis=2,
        spacing=spacing,
        has_spacing=True,
        field_of_view=40,
        flatten_sigma=8,
        channels=(channel,),
    )
    return preprocessing.prepare_image(Image(array, np.eye(4), 3, Path("scan.nii"), **header))[0].numpy().T


def create_scan():
    is_tissue = np.zeros(SHAPE, bool)
    is_tissue[10:30, 8:28, 2:10] = True
    return (is_tissue * np.random.default_rng(0).normal(500, 50, SHAPE)).astype(np.float32), is_tissue


@pytest.mark.parametrize("method", get_args(Method))
@pytest.mark.parametrize("outlier", [-1, -1e9, 1500, 1e9])
def test_one_voxel_does_not_change_normalisation(method, outlier):
    scan, _ = create_scan()
    changed = scan.copy()
    changed[0, 0, 5] = outlier
    expected, actual = (normalise(array, method, (1, 1.5, 1.5)) for array in (scan, changed))
    assert abs(actual - expected)[8:, 8:].mean() < 0.03 * expected.std()
    assert abs(actual).max() < 100


@pytest.mark.parametrize("method", ["flatten", "z-score", "unit-range"])
@pytest.mark.parametrize(("value", "is_declared"), [(-32768, False), (-2000, False), (32000, True)])
def test_padding_is_normalised_like_zeros(method, value, is_declared):
    scan = np.random.default_rng(0).integers(0, 600, SHAPE, np.int16)
    scan[:6] = 0
    padded = scan.copy()
    padded[:6] = value
    actual = normalise(padded, method, padding_value=value if is_declared else None)
    np.testing.assert_allclose(actual, normalise(scan, method), atol=1e-5)


def test_small_bright_lesion_is_not_clipped():
    scan = np.random.default_rng(0).uniform(0, 1, SHAPE).astype(np.float32)
    scan[5:8, 5:7, 5:7] = 50
    values = normalise(scan, "z-score")
    assert values.max() / np.ptp(values[10:]) == pytest.approx(49.5, rel=0.02)


@pytest.mark.parametrize("variant", ["cubic resampling", "already standardised"])
def test_stripped_background_is_found_by_its_bulk(variant):
    scan, is_tissue = create_scan()
    if variant == "cubic resampling":
        scan = ndimage.shift(scan, 0.1, order=3)
    else:
        scan = (scan - 500) / 50 * is_tissue
    values = normalise(scan, "masked-z-score")
    assert not values[:3].any()
    assert abs(values[is_tissue].mean()) < 0.8


@pytest.mark.parametrize("level", [0.0, 1234.567])
@pytest.mark.parametrize("method", ["flatten", "z-score", "masked-z-score", "slice-z-score", "unit-range"])
def test_constant_image_becomes_zeros(method, level):
    assert not normalise(np.full(SHAPE, level, np.float32), method, (1, 1.3, 1.3)).any()


@pytest.mark.parametrize(("shape", "sigma"), [((96, 90), 2), ((20, 40, 44), (0, 2, 3)), ((150, 140), 12)])
def test_flatten_intensity_matches_scipy_reference(shape, sigma):
    image = np.random.default_rng(0).random(shape) ** 2

    def smooth(values):
        weights = ndimage.gaussian_filter(np.ones(shape), sigma, mode="constant")
        return ndimage.gaussian_filter(values, sigma, mode="constant") / weights

    shifted = (image - np.quantile(image, 0.005)).clip(0)
    logarithm = np.log(shifted / np.median(shifted[shifted > 0]) + 0.2)
    detail = logarithm - smooth(logarithm)
    contrast = smooth(abs(detail))
    expected = 0.8 * detail / (contrast + 0.2 * contrast.mean())
    np.testing.assert_allclose(
        flatten_intensity(torch.tensor(image)[None, None], sigma)[0, 0], expected, atol=0.03
    )


def test_flatten_intensity_removes_gain_offset_and_shading_of_each_sample():
    image = torch.rand(96, 96, generator=torch.Generator().manual_seed(0)) ** 2
    shaded = image * torch.linspace(0, 2.5, 96).exp()
    batch = torch.stack([image, 700 * image - 50, shaded])[:, None]
    original = batch.clone()
    plain, rescaled, unshaded = flatten_intensity(batch, 8)
    assert torch.equal(batch, original)
    torch.testing.assert_close(rescaled, plain, atol=1e-3, rtol=0)
    z_score_error = (
        ((shaded - shaded.mean()) / shaded.std() - (image - image.mean()) / image.std()).abs().mean()
    )
    assert (unshaded - plain).abs().mean() < 0.35 * z_score_error


def test_flatten_intensity_is_differentiable_and_keeps_floating_point_type():
    images = torch.rand(1, 2, 6, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda x: flatten_intensity(x, 4), images.requires_grad_())
    assert flatten_intensity(images.bfloat16()).dtype == torch.bfloat16
    assert flatten_intensity((255 * images).byte()).dtype == torch.float32


@pytest.mark.parametrize("sigma", [0, -1, (1, 2, 3), float("nan")])
def test_flatten_intensity_rejects_invalid_sigma(sigma):
    with pytest.raises(FreqsegError, match="sigma must be"):
        flatten_intensity(torch.rand(1, 1, 8, 8), sigma)
