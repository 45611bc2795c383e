"""BayeSeg's segmentation net: a U-Net on an EfficientNet-B2 encoder that is not pretrained."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freqseg.networks.layers import scale_channels

# Blocks, kernel, first stride, expansion and output channels of each stage.
_STAGES = (
    (2, 3, 1, 1, 16),
    (3, 3, 2, 6, 24),
    (3, 5, 2, 6, 48),
    (4, 3, 2, 6, 88),
    (4, 5, 1, 6, 120),
    (5, 5, 2, 6, 208),
    (2, 3, 1, 6, 352),
)
_SKIP_STAGE_COUNT = 4


def _build_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01)


class MBConv(nn.Module):
    """EfficientNet's inverted residual block, from timm's layers. Attribute names are stored weight keys.

    timm's own `InvertedResidual` rounds the hidden width to a multiple of 8, so it cannot load the weights
    of a network whose `width` is not 1.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        expansion: int,
        drop_probability: float | None,
    ) -> None:
        """`drop_probability` is that of stochastic depth, or None for a block with no identity shortcut."""
        super().__init__()
        from timm.layers import DropPath, create_conv2d  # Deferred: the import takes over a second.

        hidden, squeezed = in_channels * expansion, max(1, in_channels // 4)
        self._expand_conv = nn.Conv2d(in_channels, hidden, 1, bias=False) if expansion > 1 else None
        self._bn0 = _build_norm(hidden) if expansion > 1 else nn.Identity()
        self._depthwise_conv = create_conv2d(
            hidden, hidden, kernel_size, stride=stride, padding="same", depthwise=True
        )
        self._bn1 = _build_norm(hidden)
        self._se_reduce = nn.Conv2d(hidden, squeezed, 1)
        self._se_expand = nn.Conv2d(squeezed, hidden, 1)
        self._project_conv = nn.Conv2d(hidden, out_channels, 1, bias=False)
        self._bn2 = _build_norm(out_channels)
        self.drop_path = None if drop_probability is None else DropPath(drop_probability)

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs if self._expand_conv is None else F.silu(self._bn0(self._expand_conv(inputs)))
        features = F.silu(self._bn1(self._depthwise_conv(features)))
        gate = self._se_expand(F.silu(self._se_reduce(features.mean((2, 3), keepdim=True)))).sigmoid()
        features = self._bn2(self._project_conv(features * gate))
        return features if self.drop_path is None else self.drop_path(features) + inputs


class _DecoderStep(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)
        self.block = nn.Sequential()
        for channels in (out_channels + skip_channels, out_channels):
            self.block.extend(
                [
                    nn.Conv2d(channels, out_channels, 3, padding=1),
                    nn.BatchNorm2d(out_channels),
                    nn.ReLU(inplace=True),
                ]
            )

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.block(torch.cat([self.up(features), skip], 1))


class EfficientUNet(nn.Module):
    """The skip connections start after the first block of each of the first four stages."""

    def __init__(self, in_channels: int, out_channels: int, width: float) -> None:
        super().__init__()
        channels = scale_channels(32, width)
        self.stem = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)),  # TensorFlow's "same" padding, for an even size
            nn.Conv2d(in_channels, channels, 3, stride=2, bias=False),
            _build_norm(channels),
            nn.SiLU(),
        )
        self.blocks = nn.ModuleList()
        self.skip_indices: list[int] = []
        skip_channels = [in_channels]
        total_block_count = sum(stage[0] for stage in _STAGES)
        for block_count, kernel, stride, expansion, published_channels in _STAGES:
            stage_channels = scale_channels(published_channels, width)
            if len(self.skip_indices) < _SKIP_STAGE_COUNT:
                self.skip_indices.append(len(self.blocks))
                skip_channels.append(stage_channels)
            for index in range(block_count):
                drop_probability = 0.2 * len(self.blocks) / total_block_count if index else None
                self.blocks.append(
                    MBConv(
                        channels, stage_channels, kernel, 1 if index else stride, expansion, drop_probability
                    )
                )
                channels = stage_channels
        widths = [scale_channels(count, width) for count in (1408, 512, 256, 128, 64, 32)]
        self.bottom = nn.Sequential(
            nn.Conv2d(channels, widths[0], 1, bias=False), _build_norm(widths[0]), nn.SiLU()
        )
        self.decoder = nn.ModuleList(
            map(_DecoderStep, widths, reversed(skip_channels), widths[1:], strict=False)
        )
        self.head = nn.Conv2d(widths[-1], out_channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        skips = [images]
        features = self.stem(images)
        for index, block in enumerate(self.blocks):
            features = block(features)
            if index in self.skip_indices:
                skips.append(features)
        features = self.bottom(features)
        for step in self.decoder:
            features = step(features, skips.pop())
        return self.head(features)
