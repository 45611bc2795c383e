"""The LRFS paper's ResUNet. Its layers and parameter names match MONAI's `UNet` with two residual units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from freqseg.networks.layers import LAYER_TYPES, build_named_sequential, scale_channels


def _build_conv_block(dims: int, conv: nn.Module) -> nn.Sequential:
    norm = LAYER_TYPES[dims].instance_norm(conv.out_channels)
    return build_named_sequential(conv=conv, adn=build_named_sequential(N=norm, A=nn.PReLU()))


class _Residual(nn.Module):
    def __init__(self, conv: nn.Module, residual: nn.Module) -> None:
        super().__init__()
        self.conv, self.residual = conv, residual

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features).add_(self.residual(features))


class _Skip(nn.Module):
    def __init__(self, submodule: nn.Module) -> None:
        super().__init__()
        self.submodule = submodule

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.submodule(features)], 1)


def _build_encoder_block(dims: int, in_channels: int, out_channels: int, stride: int) -> nn.Module:
    conv = LAYER_TYPES[dims].conv
    units = build_named_sequential(
        unit0=_build_conv_block(dims, conv(in_channels, out_channels, 3, stride, 1)),
        unit1=_build_conv_block(dims, conv(out_channels, out_channels, 3, 1, 1)),
    )
    if stride > 1:
        return _Residual(units, conv(in_channels, out_channels, 3, stride, 1))
    return _Residual(
        units, nn.Identity() if in_channels == out_channels else conv(in_channels, out_channels, 1)
    )


def _build_level(
    dims: int, in_channels: int, out_channels: int, widths: Sequence[int], is_top: bool = False
) -> nn.Sequential:
    """Downsample by 2, apply the deeper levels recursively, and upsample by 2."""
    conv, transposed_conv = LAYER_TYPES[dims].conv, LAYER_TYPES[dims].transposed_conv
    width, *deeper_widths = widths
    is_deepest = len(deeper_widths) == 1
    inner_channels = deeper_widths[0] if is_deepest else width
    inner = (
        _build_encoder_block(dims, width, inner_channels, 1)
        if is_deepest
        else _build_level(dims, width, width, deeper_widths)
    )
    down = _build_encoder_block(dims, in_channels, width, 2)
    up = _build_conv_block(
        dims, transposed_conv(width + inner_channels, out_channels, 3, 2, 1, output_padding=1)
    )
    last_conv = conv(out_channels, out_channels, 3, 1, 1)
    refine = _Residual(
        build_named_sequential(
            unit0=build_named_sequential(conv=last_conv) if is_top else _build_conv_block(dims, last_conv)
        ),
        nn.Identity(),
    )
    return nn.Sequential(down, _Skip(inner), nn.Sequential(up, refine))


class ResUNet(nn.Module):
    tap = "model" + ".1.submodule" * 4

    def __init__(self, dims: int, in_channels: int, class_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.multiple = (16,) * dims
        widths = [scale_channels(channels, width) for channels in (16, 32, 64, 128, 256)]
        self.model = _build_level(dims, in_channels, class_count, widths, is_top=True)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)
