"""ResUNet++ (Jha et al., ISM 2019), as its released code computes it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freqseg.networks.layers import scale_channels


def _build_preactivated_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), nn.Conv2d(in_channels, out_channels, 3, stride, 1)
    )


class _Residual(nn.Module):
    """Two convolutions plus a shortcut, then squeeze and excitation."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, is_stem: bool = False) -> None:
        super().__init__()
        first = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1)
            if is_stem
            else _build_preactivated_conv(in_channels, out_channels, stride)
        )
        self.body = nn.Sequential(first, _build_preactivated_conv(out_channels, out_channels))
        # `forward` strides by slicing: on AVX2 CPUs, torch 2.16 crashes in the backward pass of a strided
        # 1×1 convolution with few channels in channels-last layout.
        self.stride = stride
        self.shortcut = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels))
        hidden_channels = max(1, out_channels // 8)
        self.excite = nn.Sequential(
            nn.Linear(out_channels, hidden_channels, bias=False),
            nn.ReLU(),
            nn.Linear(hidden_channels, out_channels, bias=False),
            nn.Sigmoid(),
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.body(features) + self.shortcut(features[:, :, :: self.stride, :: self.stride])
        return features * self.excite(features.mean((2, 3)))[..., None, None]


class _AtrousPyramid(nn.Module):
    """Four dilated convolutions, summed and not concatenated, with no activation."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation),
                nn.BatchNorm2d(out_channels),
            )
            for dilation in (1, 6, 12, 18)
        )
        self.mix = nn.Conv2d(out_channels, out_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return self.mix(sum(branch(features) for branch in self.branches))


class _DecoderStep(nn.Module):
    """Gate the features by the skip (with no sigmoid), upsample, and concatenate the skip."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.from_skip = nn.Sequential(_build_preactivated_conv(skip_channels, in_channels), nn.MaxPool2d(2))
        self.from_features = _build_preactivated_conv(in_channels, in_channels)
        self.gate = _build_preactivated_conv(in_channels, in_channels)
        self.block = _Residual(in_channels + skip_channels, out_channels)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        gated = features * self.gate(self.from_skip(skip) + self.from_features(features))
        return self.block(torch.cat([F.interpolate(gated, scale_factor=2), skip], 1))


class ResUNetPlusPlus(nn.Module):
    """A 2-D residual U-Net with squeeze and excitation, gated skips and atrous pyramids."""

    tap = "bridge"
    multiple = (8, 8)

    def __init__(self, in_channels: int, class_count: int, width: float = 1.0) -> None:
        super().__init__()
        widths = [scale_channels(16 << level, width) for level in range(5)]
        self.stem = _Residual(in_channels, widths[0], is_stem=True)
        self.encoder = nn.ModuleList(_Residual(widths[i], widths[i + 1], stride=2) for i in range(3))
        self.bridge = _AtrousPyramid(widths[3], widths[4])
        self.decoder = nn.ModuleList(_DecoderStep(widths[i + 2], widths[i], widths[i + 1]) for i in (2, 1, 0))
        self.head = nn.Sequential(_AtrousPyramid(widths[1], widths[0]), nn.Conv2d(widths[0], class_count, 1))

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.stem(images)]
        for block in self.encoder:
            skips.append(block(skips[-1]))
        features = self.bridge(skips.pop())
        for step in self.decoder:
            features = step(features, skips.pop())
        return self.head(features)
