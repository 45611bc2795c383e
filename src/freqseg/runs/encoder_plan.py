"""The planner's choices for a pretrained encoder: whether to use one, and the view that it gets."""

import warnings
from math import sqrt

import numpy as np

from freqseg.data.fingerprint import Fingerprint
from freqseg.errors import FreqsegWarning
from freqseg.networks.encoder_weights import WeightsUnavailableError, find_encoder_weights
from freqseg.networks.spec import DEFAULT_ENCODER, DEFAULT_NETWORK, PRETRAINED_NETWORK
from freqseg.runs.grid_plan import round_significant
from freqseg.runs.intensity_plan import is_separable_by_intensity
from freqseg.runs.settings import Settings
from freqseg.runs.sizing import Tier

ENCODER_KEYS = ("network.encoder", "network.weights", "network.output_stride")
LEVEL_KEYS = ("network.widths", "network.strides", "network.kernels")
MIN_IMAGE_SIZE = 160  # pixels: the encoder's last stages need a few cells of 32
MIN_VIEW_THICKNESS = 12  # pixels across every class, with the whole image in one patch
MIN_STRIDED_THICKNESS = 4  # pixels across every class, for logits at half resolution
BATCH_SIZE = 8
# Pretrained features already tolerate most intensity changes, and strong ones slow fine-tuning.
ENCODER_AUGMENTATION = {"contrast": 0.2, "shading": 0.2, "noise": 0.2, "spectrum": 0.3}


def choose_network(data: Fingerprint, settings: Settings) -> str:
    """Pretrained for 2-D images that need shape or texture, if the weights are available."""
    if any(key in settings for key in ENCODER_KEYS):
        return PRETRAINED_NETWORK
    if any(key in settings for key in LEVEL_KEYS) or not _fits_encoder(data, settings):
        return DEFAULT_NETWORK
    if _is_too_thin_for_stride(data) or is_separable_by_intensity(data):
        return DEFAULT_NETWORK
    try:
        find_encoder_weights(DEFAULT_ENCODER)
    except WeightsUnavailableError as error:
        message = f"{error} This run trains {DEFAULT_NETWORK} instead, which is less accurate on such data."
        warnings.warn(message, FreqsegWarning, stacklevel=2)
        return DEFAULT_NETWORK
    return PRETRAINED_NETWORK


def _is_too_thin_for_stride(data: Fingerprint) -> bool:
    return bool((data.thickness / data.spacing)[:, 1:].min() < MIN_STRIDED_THICKNESS)


def _fits_encoder(data: Fingerprint, settings: Settings) -> bool:
    sizes = [
        *settings.get("data.patch", ()),
        *settings.get("predict.window", ()),
        settings.get("data.side", 0),
    ]
    is_large = (data.size / data.spacing)[1:].min() >= MIN_IMAGE_SIZE
    return bool(data.slice_count == 1 and is_large and not any(size % 32 for size in sizes))


def plan_encoder_view(data: Fingerprint, tier: Tier, settings: Settings) -> Settings:
    """Default settings for a pretrained encoder: whole images as patches, unless a class is too thin."""
    defaults: Settings = {f"augment.{key}": value for key, value in ENCODER_AUGMENTATION.items()}
    defaults["data.batch"] = BATCH_SIZE * max(1, tier.voxels // 800_000)
    spacing = _find_view_spacing(data, tier)
    if spacing is None or settings.keys() & {"data.spacing", "data.side"}:
        return defaults | {"network.output_stride": 1 if _is_too_thin_for_stride(data) else 2}
    patch = [max(64, 32 * round(size / step / 32)) for size, step in zip(data.size[1:], spacing, strict=True)]
    return defaults | {"data.spacing": spacing, "data.patch": patch, "augment.frames": 0.0}


def plan_encoder_intensities(data: Fingerprint, tier: Tier, methods: list[str]) -> Settings:
    """Default settings that keep brightness and colour where an encoder uses them, in place of `methods`."""
    if data.slice_count > 1 or set(methods) != {"flatten"}:
        return {}
    is_colour = data.channel_count == 3
    defaults: Settings = {"augment.colour": 0.1} if is_colour else {}
    if _find_view_spacing(data, tier) is not None:
        return defaults | {"data.normalise": ["z-score"] * data.channel_count}
    _, median, brightest = np.median(data.percentiles, 0).T
    if is_colour and data.keeps_pixel_size and median.mean() > brightest.mean() / 3:
        # Bright-field tiles: normalising the contrast of a nearly empty tile turns debris into objects.
        return defaults | {
            "data.normalise": ["relative"] * 3,
            "augment.jitter": 0.35,
            "augment.noise_level": 0.3,
        }
    return defaults


def _find_view_spacing(data: Fingerprint, tier: Tier) -> list[float] | None:
    """The spacing at which an image has the tier's `view_size`, or None if a class would be too thin."""
    step = max(sqrt(data.size[1:].prod()) / tier.view_size, data.spacing[1:].max())
    if data.thickness[:, 1:].min() < MIN_VIEW_THICKNESS * step:
        return None
    return [round_significant(step)] * 2
