"""Layer types by number of spatial axes, and the helpers that the networks share."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from torch import nn


class LayerTypes(NamedTuple):
    conv: Callable[..., nn.Conv2d | nn.Conv3d]
    transposed_conv: Callable[..., nn.ConvTranspose2d | nn.ConvTranspose3d]
    batch_norm: Callable[..., nn.Module]
    instance_norm: Callable[..., nn.Module]
    max_pool: Callable[..., nn.Module]


LAYER_TYPES = {
    2: LayerTypes(nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.InstanceNorm2d, nn.MaxPool2d),
    3: LayerTypes(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.InstanceNorm3d, nn.MaxPool3d),
}


def scale_channels(channel_count: int, width: float) -> int:
    """Multiply a published channel count by `width`. Every block needs at least 2 channels."""
    return max(2, round(channel_count * width))


def build_named_sequential(**layers: nn.Module) -> nn.Sequential:
    """Build a `Sequential` whose state-dict keys are the argument names."""
    return nn.Sequential(OrderedDict(layers))
