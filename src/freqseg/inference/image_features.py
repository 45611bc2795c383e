"""Image features that distinguish scanners and protocols, measured on a scan before normalisation."""

from math import log, prod, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freqseg.data.case_statistics import compute_percentiles
from freqseg.data.preprocess import Preprocessing
from freqseg.data.resample import resize
from freqseg.io import Image
from freqseg.spectral import radial_spectrum

SAMPLE_VOXELS = 400_000
MAX_SAMPLE_SIZE = 2048  # rows or columns; larger slices are downsampled or cropped before the FFT
MAX_OVERSAMPLING = 4  # sample pixels per training pixel that are kept in such slices
OCTAVE_COUNT = 5
EPSILON = 1e-6


class FeatureSpec(NamedTuple):
    """A feature's group, its descriptions when low and when high, and the floor of its standard deviation."""

    group: str
    low_description: str
    high_description: str
    min_std: float


FEATURE_SPECS = {
    "pixel": FeatureSpec("spacing", "smaller pixels", "larger pixels", 0.08),
    "slice": FeatureSpec("spacing", "thinner slices", "thicker slices", 0.08),
    "view": FeatureSpec("spacing", "a narrower field of view", "a wider field of view", 0.08),
    "range": FeatureSpec(
        "intensities", "a narrower range of intensities", "a wider range of intensities", 0.1
    ),
    "black": FeatureSpec("intensities", "a lower black level", "a higher black level", 0.02),
    "median": FeatureSpec("intensities", "darker tissue", "brighter tissue", 0.02),
    "centre": FeatureSpec("intensities", "a darker centre", "a brighter centre", 0.02),
    "direction": FeatureSpec("spectrum", "blur in another direction", "blur in another direction", 0.05),
    "octave0": FeatureSpec("spectrum", "less fine grain", "more fine grain or noise", 0.05),
    "octave1": FeatureSpec("spectrum", "softer edges", "sharper edges or more noise", 0.05),
    "octave2": FeatureSpec("spectrum", "less small detail", "more small detail", 0.05),
    "octave3": FeatureSpec("spectrum", "less coarse structure", "more coarse structure", 0.05),
    "octave4": FeatureSpec("spectrum", "less shading", "more shading", 0.05),
}


def get_feature_spec(feature_name: str) -> FeatureSpec:
    return FEATURE_SPECS[feature_name.partition(":")[0]]


def measure_features(image: Image, preprocessing: Preprocessing, pixel_size: float) -> dict[str, float]:
    """Return features by "name" or "name:channel". Octaves descend from near `pixel_size`'s Nyquist limit."""
    axes = preprocessing.get_axes(image)
    spacing = preprocessing.get_spacing(axes)
    features = {"pixel": log(sqrt(prod(spacing[1:])))}
    features["view"] = features["pixel"] + log(sqrt(prod(axes.shape[1:])))
    if axes.shape[0] > 1 and image.has_spacing:
        features["slice"] = log(spacing[0])

    channels, max_frequency = axes.to_working_order(image.array), 0.45 / pixel_size
    sample, sample_spacing = _sample_bounded_slices(channels, spacing[1:], pixel_size)
    strides = [slice(None, None, 1 + (size - 1) // MAX_SAMPLE_SIZE) for size in axes.shape[1:]]
    overview = sample if max(axes.shape[1:]) <= MAX_SAMPLE_SIZE else sample_slices(channels[:, :, *strides])
    spectra = compute_slice_spectrum(sample, sample_spacing, max_frequency, 2 ** (OCTAVE_COUNT + 1))
    is_unresolved = max_frequency / 2 ** torch.arange(OCTAVE_COUNT) > 0.5 / max(sample_spacing)
    for channel, (low, median, high) in enumerate(compute_percentiles(channels).tolist()):
        intensity_range = max(high - low, EPSILON)
        channel_features = {
            "range": log(intensity_range),
            "black": low / intensity_range,
            "median": (median - low) / intensity_range,
            "centre": _measure_centre_offset(overview[channel]) / intensity_range,
            "direction": _measure_blur_direction(sample[channel], intensity_range),
            **_measure_octaves(spectra[channel], is_unresolved),
        }
        features |= {f"{name}:{channel}": value for name, value in channel_features.items()}
    return {name: value for name, value in features.items() if np.isfinite(value)}


def _sample_bounded_slices(
    channels: np.ndarray, spacing: tuple[float, ...], pixel_size: float
) -> tuple[Tensor, tuple[float, ...]]:
    """Return `sample_slices` with at most `MAX_SAMPLE_SIZE` rows and columns, and its in-plane spacing."""
    if max(channels.shape[2:]) <= MAX_SAMPLE_SIZE:
        return sample_slices(channels), spacing
    spans, shape, sample_spacing = [], [], []
    for size, step in zip(channels.shape[2:], spacing, strict=True):
        factor = max(1, pixel_size / MAX_OVERSAMPLING / step)
        crop_size = min(size, int(MAX_SAMPLE_SIZE * factor))
        spans.append(slice((size - crop_size) // 2, (size + crop_size) // 2))
        shape.append(max(1, round(crop_size / factor)))
        sample_spacing.append(step * crop_size / shape[-1])
    return resize(channels[:, channels.shape[1] // 2, None, *spans], (1, *shape)), tuple(sample_spacing)


def _measure_centre_offset(slices: Tensor) -> float:
    """A surface coil brightens nearby tissue."""
    rows, columns = (slice(size // 4, size - size // 4) for size in slices.shape[1:])
    return float(slices[:, rows, columns].mean() - slices.mean())


def _measure_blur_direction(slices: Tensor, intensity_range: float) -> float:
    """MRI is blurred along its phase-encoding direction."""
    vertical, horizontal = (float(slices.diff(2, axis).abs().mean()) for axis in (1, 2))
    return log((vertical + EPSILON * intensity_range) / (horizontal + EPSILON * intensity_range))


def _measure_octaves(spectrum: Tensor, is_unresolved: Tensor) -> dict[str, float]:
    """Return log amplitudes relative to the coarse octaves, which every usable scan resolves."""
    log_spectrum = spectrum.clamp(min=EPSILON).log()
    octaves = [log_spectrum[2**exponent : 2 ** (exponent + 1)] for exponent in range(OCTAVE_COUNT, 0, -1)]
    levels = torch.stack([octave.nanmean() for octave in octaves]).masked_fill(is_unresolved, torch.nan)
    return {f"octave{index}": level for index, level in enumerate((levels - levels[2:].nanmean()).tolist())}


def sample_slices(channels: np.ndarray) -> Tensor:
    """Return evenly spaced slices of (C, D, H, W), as float32."""
    channel_count, depth, row_count, column_count = channels.shape
    slice_count = int(np.clip(SAMPLE_VOXELS // (channel_count * row_count * column_count), 1, depth))
    indices = ((np.arange(slice_count) + 0.5) * depth / slice_count).astype(int)
    return torch.from_numpy(np.ascontiguousarray(channels[:, indices], np.float32))


def compute_slice_spectrum(
    sample: Tensor, spacing: tuple[float, ...], max_frequency: float, bin_count: int
) -> Tensor:
    """Return the (C, bin_count) in-plane amplitude density of (C, D, H, W), by cycles per unit of `spacing`.

    Each channel is scaled to unit variance. The result is NaN beyond the scan's Nyquist frequency, and below
    that does not depend on the pixel size.
    """
    row_count, column_count = sample.shape[2:]
    # Without a taper, the discontinuity between opposite edges would leak into every bin.
    taper = torch.hann_window(row_count)[:, None] * torch.hann_window(column_count)
    sample = (sample - sample.mean((2, 3), keepdim=True)) * taper
    sample /= sample.std((1, 2, 3), correction=0, keepdim=True).clamp(min=1e-30)
    frequency, amplitude = radial_spectrum(sample, bin_count, spacing=spacing, max_frequency=max_frequency)
    density = amplitude.mean(1) * sqrt(prod(spacing))
    return density.masked_fill(frequency > 0.5 / max(spacing), torch.nan)
