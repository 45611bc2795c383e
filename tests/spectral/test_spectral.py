"""Grids, filters and spectra, against NumPy and analytic cases."""

import numpy as np
import pytest
import torch

from freqseg import FreqsegError, spectral
from freqseg.spectral import Band

SHAPES = [(9,), (12, 7), (5, 6, 8)]


def create_noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def compute_numpy_radial_frequency(shape):
    axes = np.meshgrid(*(2 * np.fft.fftfreq(n) for n in shape), indexing="ij")
    return np.sqrt(np.mean(np.square(axes), axis=0))


def filter_with_numpy(images, gain):
    axes = tuple(range(2, images.ndim))
    return np.fft.ifftn(np.fft.fftn(images.numpy(), axes=axes) * gain, axes=axes).real


def test_frequency_axes_match_numpy():
    rows, columns = spectral.frequency_axes((6, 9), spacing=(2.0, 0.5))
    np.testing.assert_allclose(rows, np.fft.fftfreq(6, 2.0)[:, None], rtol=1e-6)
    np.testing.assert_allclose(columns, np.fft.rfftfreq(9, 0.5)[None], rtol=1e-6)


@pytest.mark.parametrize(("cutoff", "bins"), [(0.3, 5209), (0.7, 28377)])
def test_low_pass_keeps_the_known_number_of_bins(cutoff, bins):
    impulse = torch.zeros(1, 1, 192, 192)
    impulse[0, 0, 0, 0] = 192**2
    assert round(spectral.low_pass(impulse, cutoff)[0, 0, 0, 0].item()) == bins


@pytest.mark.parametrize("shape", SHAPES)
def test_radial_filters_match_complex_transforms(shape):
    images, k = create_noise(2, 3, *shape), compute_numpy_radial_frequency(shape)
    np.testing.assert_allclose(
        spectral.low_pass(images, 0.31), filter_with_numpy(images, k < 0.31), atol=1e-12
    )
    np.testing.assert_allclose(
        spectral.high_pass(images, 0.31), filter_with_numpy(images, k >= 0.31), atol=1e-12
    )
    ring = (k >= 0.21) & (k < 0.71)
    np.testing.assert_allclose(
        spectral.band_pass(images, 0.21, 0.71), filter_with_numpy(images, ring), atol=1e-12
    )


@pytest.mark.parametrize("cycles", range(1, 10))
def test_low_pass_removes_frequency_equal_to_cutoff(cycles):
    position = torch.arange(20.0)
    wave = torch.cos(2 * torch.pi * cycles * (position[:, None] + position) / 20)[None, None]
    assert spectral.low_pass(wave, cycles / 10).abs().max() < 1e-4


def test_apply_gain_accepts_per_sample_gain_and_keeps_dtype():
    images = create_noise(2, 1, 6, 7)
    gain = torch.tensor([2.0, -1.0]).view(2, 1, 1, 1)
    torch.testing.assert_close(spectral.apply_gain(images, gain), images * gain)
    assert spectral.apply_gain(images.bfloat16(), gain).dtype == torch.bfloat16
    assert spectral.apply_gain(images.short(), gain).dtype == torch.float32


def test_band_filter_returns_real_part_for_corner_window():
    images, gain = create_noise(1, 1, 12, 9), np.zeros((12, 9))
    gain[:4, :3] = 1
    actual = spectral.band_filter(images, Band("low", 3, "corner"))
    np.testing.assert_allclose(actual, filter_with_numpy(images, gain), atol=1e-12)


@pytest.mark.parametrize("shape", [(12, 7), (9, 10, 8)])
def test_radial_spectrum_is_the_mean_amplitude_of_each_ring(shape):
    images = create_noise(2, 1, *shape)
    amplitude = np.abs(np.fft.fftn(images[1, 0].numpy(), norm="ortho"))
    ring = np.minimum((compute_numpy_radial_frequency(shape) * 5 + 1e-9).astype(int), 4)
    spectrum = spectral.radial_spectrum(images, 5)
    np.testing.assert_allclose(spectrum.amplitude[1, 0], [amplitude[ring == i].mean() for i in range(5)])
    np.testing.assert_allclose(spectrum.frequency, [0.1, 0.3, 0.5, 0.7, 0.9], rtol=1e-6)


@pytest.mark.parametrize("spacing", [0.5, 1.0])
def test_spectrum_peaks_at_physical_frequency_for_any_spacing(spacing):
    position = torch.arange(0, 64, spacing)
    wave = torch.cos(2 * torch.pi * position / 8).expand(1, 1, len(position), -1)
    spectrum = spectral.radial_spectrum(wave, 8, spacing=spacing, max_frequency=0.4)
    assert spectrum.frequency[spectrum.amplitude.argmax()].item() == pytest.approx(1 / 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spectral.low_pass(torch.zeros(8, 8), 0.3), r"\(B, C, \*spatial\)"),
        (lambda: spectral.low_pass(torch.zeros(1, 1, 8), 0), "No frequency"),
        (lambda: spectral.apply_gain(torch.zeros(1, 1, 8, 8), torch.ones(8, 8)), "does not broadcast"),
        (lambda: spectral.frequency_axes((4, 4), (1, 1, 1)), "3 values"),
        (lambda: spectral.frequency_axes((4, 4), (1, 0)), "positive"),
        (lambda: spectral.radial_spectrum(torch.zeros(1, 1, 8), 0), "positive"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(FreqsegError, match=message):
        call()


@pytest.mark.parametrize("axis", [2, 3, 4])
@pytest.mark.parametrize(
    "apply_filter",
    [
        lambda images: spectral.low_pass(images, 0.7),
        lambda images: spectral.high_pass(images, 0.7),
        lambda images: spectral.band_pass(images, 0.3, 0.9),
        lambda images: spectral.radial_spectrum(images, 4).amplitude,
        lambda images: spectral.band_filter(images, Band("high", 2)),
        lambda images: spectral.band_filter(images, Band("high", 2, "radial", roll_off=0.5)),
        lambda images: spectral.band_filter(images, Band("high", cutoff_mm=4, spacing=1)),
        lambda images: spectral.band_filter(images, Band("low", 2, "corner")),
        lambda images: spectral.band_filter(images, Band("high", 4, "shifted")),
        lambda images: spectral.band_filter(images, Band("pass", 2, inner_divisor=4)),
    ],
)
def test_singleton_axis_does_not_change_result(apply_filter, axis):
    images = create_noise(2, 1, 12, 15)
    torch.testing.assert_close(apply_filter(images.unsqueeze(axis)).flatten(), apply_filter(images).flatten())


@pytest.mark.parametrize("spacing", [np.float32([2, 0.5]), torch.tensor([2, 0.5]), [np.int64(2), 0.5]])
def test_spacing_accepts_arrays(spacing):
    images = create_noise(1, 1, 12, 15)
    actual, expected = (spectral.radial_spectrum(images, 3, spacing=value) for value in (spacing, (2, 0.5)))
    torch.testing.assert_close(actual, expected)
