"""ENet, in the variant that the partial Fourier loss's author teaches with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freqseg.networks.layers import scale_channels

_LOW_DROPOUT, _HIGH_DROPOUT = 0.01, 0.1


def _build_conv_block(
    in_channels: int, out_channels: int, kernel: int | tuple[int, int], **options: Any
) -> nn.Sequential:
    options.setdefault("padding", "same")
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, **options), nn.BatchNorm2d(out_channels), nn.PReLU()
    )


def _build_branch(
    first: nn.Module, middle: nn.Module, hidden_channels: int, out_channels: int, dropout: float
) -> nn.Sequential:
    return nn.Sequential(
        first, middle, _build_conv_block(hidden_channels, out_channels, 1), nn.Dropout(dropout)
    )


class _Bottleneck(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dropout: float,
        dilation: int = 1,
        is_asymmetric: bool = False,
    ) -> None:
        super().__init__()
        hidden_channels = in_channels // 2
        if is_asymmetric:
            middle = nn.Sequential(
                nn.Conv2d(hidden_channels, hidden_channels, (5, 1), padding="same"),
                _build_conv_block(hidden_channels, hidden_channels, (1, 5)),
            )
        else:
            middle = _build_conv_block(hidden_channels, hidden_channels, 3, dilation=dilation)
        self.branch = _build_branch(
            _build_conv_block(in_channels, hidden_channels, 1), middle, hidden_channels, out_channels, dropout
        )
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else _build_conv_block(in_channels, out_channels, 1)
        )
        self.activation = nn.PReLU()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.branch(features) + self.shortcut(features))


class _Down(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = in_channels // 2
        strided = _build_conv_block(in_channels, hidden_channels, 2, stride=2, padding=0)
        self.branch = _build_branch(
            strided,
            _build_conv_block(hidden_channels, hidden_channels, 3),
            hidden_channels,
            out_channels,
            _LOW_DROPOUT,
        )
        self.activation = nn.PReLU()
        self.padding_channels = out_channels - in_channels

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        pooled, indices = F.max_pool2d(features, 2, return_indices=True)
        padded = F.pad(pooled, (0, 0, 0, 0, 0, self.padding_channels))
        return self.activation(self.branch(features) + padded), indices


class _Up(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        fusion, middle = (
            _build_conv_block(2 * channels, channels, 3),
            _build_conv_block(channels, channels, 3),
        )
        self.branch = _build_branch(fusion, middle, channels, channels, _LOW_DROPOUT)
        self.activation = nn.PReLU()

    def forward(self, features: Tensor, indices: Tensor, skip: Tensor) -> Tensor:
        unpooled = F.max_unpool2d(features, indices, (2, 2))
        return self.activation(self.branch(torch.cat([unpooled, skip], 1)) + unpooled)


def _build_dilated_stage(channels: int, out_channels: int) -> nn.Sequential:
    """Plain, dilated 2, asymmetric, dilated 4, plain, dilated 8, asymmetric, dilated 16."""
    stage = nn.Sequential()
    for dilation in (2, 4, 8, 16):
        stage.append(_Bottleneck(channels, channels, _HIGH_DROPOUT, is_asymmetric=dilation in (4, 16)))
        stage.append(
            _Bottleneck(channels, out_channels if dilation == 16 else channels, _LOW_DROPOUT, dilation)
        )
    return stage


class ENet(nn.Module):
    """A small 2-D network of bottlenecks. Width 1 is the SegTHOR setting: base width 8, reduction 2."""

    tap = "stage3"
    multiple = (8, 8)

    def __init__(self, in_channels: int, class_count: int, width: float = 1.0) -> None:
        super().__init__()
        base = scale_channels(8, width)
        self.stem = nn.Conv2d(in_channels, base - 1, 3, stride=2, padding=1)
        self.down1 = _Down(base, 4 * base)
        self.stage1 = nn.Sequential(*(_Bottleneck(4 * base, 4 * base, _LOW_DROPOUT) for _ in range(4)))
        self.down2 = _Down(4 * base, 8 * base)
        self.stage2 = _build_dilated_stage(8 * base, 8 * base)
        self.stage3 = _build_dilated_stage(8 * base, 4 * base)
        self.up4 = _Up(4 * base)
        self.stage4 = nn.Sequential(*(_Bottleneck(4 * base, out, _HIGH_DROPOUT) for out in (4 * base, base)))
        self.up5 = _Up(base)
        self.stage5 = _Bottleneck(base, base, _HIGH_DROPOUT)
        self.head = nn.Sequential(
            nn.Upsample(scale_factor=2),
            _build_conv_block(base, base, 3, bias=False),
            _build_conv_block(base, base, 3, bias=False),
            nn.Conv2d(base, class_count, 1),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.normal_(module.weight, 1, 0.02)

    def forward(self, images: Tensor) -> Tensor:
        # The original takes one channel. Pooling the channel mean accepts more, with unchanged widths.
        skip0 = torch.cat([self.stem(images), F.max_pool2d(images.mean(1, keepdim=True), 2)], 1)
        skip1, pool1_indices = self.down1(skip0)
        skip1 = self.stage1(skip1)
        features, pool2_indices = self.down2(skip1)
        features = self.stage3(self.stage2(features))
        features = self.stage4(self.up4(features, pool2_indices, skip1))
        return self.head(self.stage5(self.up5(features, pool1_indices, skip0)))
