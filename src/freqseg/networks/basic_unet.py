"""The LRFS paper's UNet. Its layers, parameter names and initialisation match MONAI's `BasicUNet`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freqseg.networks.layers import LAYER_TYPES, build_named_sequential, scale_channels


def _build_double_conv(dims: int, in_channels: int, out_channels: int) -> nn.Sequential:
    types = LAYER_TYPES[dims]
    first, second = (
        build_named_sequential(
            conv=types.conv(channel_count, out_channels, 3, padding=1),
            adn=build_named_sequential(
                N=types.instance_norm(out_channels, affine=True), A=nn.LeakyReLU(0.1, inplace=True)
            ),
        )
        for channel_count in (in_channels, out_channels)
    )
    return build_named_sequential(conv_0=first, conv_1=second)


def _build_encoder_level(dims: int, in_channels: int, out_channels: int) -> nn.Sequential:
    return build_named_sequential(
        max_pooling=LAYER_TYPES[dims].max_pool(2), convs=_build_double_conv(dims, in_channels, out_channels)
    )


class _DecoderLevel(nn.Module):
    def __init__(self, dims: int, in_channels: int, up_channels: int, out_channels: int) -> None:
        """The skip connection has `out_channels` channels too."""
        super().__init__()
        deconv = LAYER_TYPES[dims].transposed_conv(in_channels, up_channels, 2, stride=2)
        self.upsample = build_named_sequential(deconv=deconv)
        self.convs = _build_double_conv(dims, out_channels + up_channels, out_channels)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        features = self.upsample(features)
        if features.shape[2:] != skip.shape[2:]:  # Max pooling drops the last index of an odd size.
            axes = range(skip.ndim - 1, 1, -1)
            padding = [size for axis in axes for size in (0, skip.shape[axis] - features.shape[axis])]
            features = F.pad(features, padding, "replicate")
        return self.convs(torch.cat([skip, features], 1))


class BasicUNet(nn.Module):
    """A 2-D or 3-D U-Net of five levels, with instance normalisation and concatenated skip connections."""

    tap = "down_4"

    def __init__(self, dims: int, in_channels: int, class_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.multiple = (16,) * dims
        widths = [scale_channels(channel_count, width) for channel_count in (32, 32, 64, 128, 256)]
        self.conv_0 = _build_double_conv(dims, in_channels, widths[0])
        self.down_1, self.down_2, self.down_3, self.down_4 = (
            _build_encoder_level(dims, widths[level], widths[level + 1]) for level in range(4)
        )
        self.upcat_4, self.upcat_3, self.upcat_2 = (
            _DecoderLevel(dims, widths[level], widths[level] // 2, widths[level - 1]) for level in (4, 3, 2)
        )
        self.upcat_1 = _DecoderLevel(dims, widths[1], widths[1], widths[0])
        self.final_conv = LAYER_TYPES[dims].conv(widths[0], class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.conv_0(images)]
        for encoder_level in (self.down_1, self.down_2, self.down_3, self.down_4):
            skips.append(encoder_level(skips[-1]))
        features = skips.pop()
        for decoder_level in (self.upcat_4, self.upcat_3, self.upcat_2, self.upcat_1):
            features = decoder_level(features, skips.pop())
        return self.final_conv(features)
