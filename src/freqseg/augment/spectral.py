"""Simulated scanner differences: contrast, shading, noise and the amplitude spectrum."""

from dataclasses import dataclass
from math import inf, tau

import torch
from torch import Tensor

from freqseg.augment.random import sample_bernoulli_mask, sample_smooth_field, sample_uniform
from freqseg.errors import FreqsegError
from freqseg.spectral import apply_gain, radial_frequency
from freqseg.spectral.grids import get_spatial_shape, get_working_dtype

FIELD_CELLS = 5


def remap_contrast(images: Tensor, strength: Tensor) -> Tensor:
    """Pass each channel through its own smooth, nearly monotone curve."""
    channels = images.shape[1]
    remapped = images
    for _ in range(2):
        frequency = sample_uniform(images, 0.5, 2, channels)
        wave = torch.addcmul(sample_uniform(images, 0, tau, channels), images, frequency).sin_()
        remapped = torch.addcmul(
            remapped, wave, strength * sample_uniform(images, 0, 0.6, channels) / frequency
        )
    return remapped


def mix_channels(images: Tensor, strength: Tensor) -> Tensor:
    """Add a random fraction of each channel to every channel, which changes hue, saturation and stains."""
    channel_count = images.shape[1]
    mixing = sample_uniform(images, -1, 1, channel_count**2) * strength
    matrices = mixing.view(-1, channel_count, channel_count)
    return images + (matrices @ images.flatten(2)).view(images.shape)


def apply_shading(images: Tensor, strength: Tensor) -> Tensor:
    """A smooth field on the contrast, and another on the brightness."""
    shape = images.shape[2:]
    cells = [min(FIELD_CELLS, max(2, size // 5)) for size in shape]
    gain, offset = (sample_smooth_field(len(images), 2, shape, cells, images.device) * strength).split(1, 1)
    return torch.addcmul(0.7 * offset, images, (0.5 * gain).exp_())


def reshape_spectrum(images: Tensor, strength: Tensor) -> Tensor:
    """A random gain by frequency within each slice: a tilt, which blurs or sharpens, and a roll-off."""
    k = radial_frequency(images.shape[-2:], device=images.device) * 2**0.5  # 1 at an axis's Nyquist
    tilt = sample_uniform(images, -0.7, 0.7) * k.clamp(max=1).sqrt() + sample_uniform(images, -0.5, 0.5) * k
    gain = (strength * (tilt - (sample_uniform(images, 0, 1.7) * k) ** 2)).exp()
    return apply_gain(images.flatten(1, -3), gain.flatten(1, -3)).reshape(images.shape)


@dataclass(frozen=True)
class SpectralAugment:
    """Random scanner differences for a (B, C, *spatial) batch of 2-D or 3-D images with about unit variance.

    Nothing moves, so labels stay valid. The defaults are those of freqseg's default recipe, which applies
    them after `flatten_intensity`. Random numbers come from torch's generator for the images' device.

    >>> SpectralAugment()(torch.randn(2, 1, 32, 32)).shape
    torch.Size([2, 1, 32, 32])

    Attributes:
        contrast: The probability, for each sample, of a smooth intensity curve.
        shading: The probability of a smooth field on the contrast and on the brightness.
        noise: The probability of Gaussian noise.
        spectrum: The probability of a gain by frequency over the last two axes, which blurs or sharpens.
        noise_level: The maximum standard deviation of the noise.
        jitter: The maximum change to each channel's brightness, and to the logarithm of its contrast.
        colour: The maximum fraction of each channel that is added to each other, in half of the samples.
    """

    contrast: float = 0.5
    shading: float = 0.5
    noise: float = 0.5
    spectrum: float = 0.5
    noise_level: float = 0.4
    jitter: float = 0.25
    colour: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            max_value = inf if name in ("noise_level", "jitter") else 1
            if not 0 <= value <= max_value:
                raise FreqsegError(f"{name} must be in [0, {max_value}], got {value}.")

    def __call__(self, images: Tensor) -> Tensor:
        if len(get_spatial_shape(images)) not in (2, 3) or not images.is_floating_point():
            raise FreqsegError(
                "images must be normalised floating-point values of shape (B, C, H, W) or (B, C, D, H, W), "
                f"got {images.dtype} of shape {tuple(images.shape)}."
            )
        with torch.autocast(images.device.type, enabled=False):
            return self._augment(images.to(get_working_dtype(images))).to(images.dtype)

    def _augment(self, images: Tensor) -> Tensor:
        if self.colour:
            images = mix_channels(images, self.colour * sample_bernoulli_mask(images, 0.5))
        if self.contrast:
            images = remap_contrast(images, sample_bernoulli_mask(images, self.contrast))
        if self.shading:
            images = apply_shading(
                images, sample_bernoulli_mask(images, self.shading) * sample_uniform(images, 0, 1)
            )
        if self.noise:
            level = sample_bernoulli_mask(images, self.noise) * sample_uniform(images, 0, self.noise_level)
            images = torch.addcmul(images, torch.randn_like(images), level)
        if self.spectrum:
            images = reshape_spectrum(images, sample_bernoulli_mask(images, self.spectrum))
        if self.jitter:
            gain, offset = (
                sample_uniform(images, -self.jitter, self.jitter, images.shape[1]) for _ in range(2)
            )
            images = torch.addcmul(offset, images, gain.exp())
        return images
