from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import torch
from scipy import ndimage

from freqseg.analysis import stress
from freqseg.analysis.bands import DIVISORS, compute_energy_fractions
from freqseg.analysis.model_diagnostics import CUTOFFS, compute_kappas
from freqseg.analysis.site_spectra import compare_spectra
from freqseg.analysis.sites import inspect_data
from freqseg.analysis.views import SliceStack
from freqseg.io import Image, read_image


def test_energy_fraction_equals_a_sum_over_the_spectrum():
    mask = np.zeros((40, 37))
    mask[5:19, 8:30] = 1
    power = np.abs(np.fft.fft2(mask)) ** 2
    max_frequency = np.maximum(np.abs(np.fft.fftfreq(40))[:, None], np.abs(np.fft.fftfreq(37)))
    expected = [power[max_frequency < 0.5 / divisor].sum() / power.sum() for divisor in DIVISORS]
    assert compute_energy_fractions(torch.from_numpy(mask)[None]) == pytest.approx(expected, rel=1e-4)


def test_sensitivity_of_a_linear_encoder_is_its_gain():
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1))
    torch.nn.init.constant_(network[0].weight, -3)
    assert compute_kappas(network, "0", torch.randn(2, 1, 32, 32), False) == pytest.approx(
        [3] * len(CUTOFFS), 1e-4
    )
    assert not network[0]._forward_hooks


def test_each_perturbation_has_its_stated_magnitude():
    volume = torch.rand(1, 2, 64, 64, generator=torch.Generator().manual_seed(1)) * 100
    volume[0, 0, 0, 0] = 0
    assert float((stress.add_noise(volume, 0.5) - volume).std() / volume.std()) == pytest.approx(
        0.5, rel=0.03
    )
    blurred = ndimage.gaussian_filter(volume.numpy(), (0, 0, 2, 2))
    assert np.allclose(
        stress.apply_blur(volume, 2)[..., 10:-10, 10:-10], blurred[..., 10:-10, 10:-10], atol=0.02
    )
    field = (stress.apply_bias_field(volume, 5) / volume)[0, 1]
    assert float(field.max() / field.min()) == pytest.approx(5, rel=1e-3)
    powers = stress.apply_gamma(volume, 2)[0, 1] / volume[0, 1] ** 2
    assert np.allclose(powers, 1 / volume.mean(), rtol=1e-3)
    stripes = (torch.arange(64.0) % 2).expand(1, 1, 64, 64)
    assert stress.reduce_resolution(stripes, 4).std() < 0.02


def write_site(directory, seed, pixel=1.0, band_gain=1.0):
    """Noise whose amplitude is multiplied by `band_gain` from 0.2 to 0.3 cycles per mm."""
    directory.mkdir()
    rng, size = np.random.default_rng(seed), round(96 / pixel)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(size, pixel)] * 2))
    gain = np.where((frequency > 0.2) & (frequency < 0.3), band_gain, 1) * np.exp(
        -((frequency / 0.15) ** 1.5)
    )
    for case in range(8):
        array = np.fft.ifft2(np.fft.fft2(rng.normal(size=(6, size, size))) * gain).real.T.astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(array, np.diag([pixel, pixel, 4, 1])), directory / f"case{case}.nii")
    return directory


def test_sites_differ_in_the_amplified_band_and_not_by_pixel_size(tmp_path):
    paths = [
        write_site(tmp_path / "first", 0),
        write_site(tmp_path / "finer", 1, pixel=0.75),
        write_site(tmp_path / "boosted", 2, band_gain=1.5),
    ]
    spectra = compare_spectra(inspect_data(paths).sites)
    _, finer, boosted = spectra.sites
    assert spectra.is_per_mm and not finer.find_bands()
    (band,) = boosted.find_bands()
    assert spectra.frequency[band][[0, -1]] == pytest.approx([0.2, 0.3], abs=0.025)
    assert np.median(boosted.ratio[band]) == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("flip", [1, -1])
def test_right_anterior_corner_is_at_the_top_left(flip):
    array = np.zeros((8, 6, 3))
    array[-2:, -2:] = 1  # The maximum of R and A.
    pixels = (
        SliceStack(Image(array[::flip], np.diag([flip, 1, 4, 1.0]), 3, Path())).select_largest_slice().pixels
    )
    assert pixels.shape == (6, 8, 1) and pixels[:2, :2].all() and pixels.sum() == 4


def test_raster_image_is_shown_as_stored(tmp_path):
    array = np.zeros((6, 10, 3), np.uint8)
    array[:3, :2, 0] = 255
    PIL.Image.fromarray(array).save(tmp_path / "image.png")
    assert np.array_equal(
        SliceStack(read_image(tmp_path / "image.png")).select_largest_slice().pixels, array / 255
    )
