"""The default network: a U-Net shaped for short training on few cores.

The papers' U-Nets spend much of a CPU step on instance norm, PReLU and full-resolution layers. This one uses
batch norm and ReLU, which are fast in channels-last, adds its skips, and can start below full resolution.
"""

from collections.abc import Sequence
from math import prod

from torch import Tensor, nn

from freqseg.networks.layers import LAYER_TYPES

BACKGROUND_LOGIT = 3.0  # Most voxels are background; this initial bias saves about 100 steps.


def build_conv_block(
    in_channels: int, out_channels: int, kernel: Sequence[int], stride: Sequence[int] | int = 1
) -> nn.Sequential:
    types = LAYER_TYPES[len(kernel)]
    padding = [(size - 1) // 2 for size in kernel]
    return nn.Sequential(
        types.conv(in_channels, out_channels, kernel, stride, padding, bias=False),
        types.batch_norm(out_channels),
        nn.ReLU(inplace=True),
    )


def initialise_head_bias(head: nn.Module, background_channel: bool) -> None:
    """Favour the background: channel 0 of a softmax, or under a sigmoid the absence of every region."""
    bias = head.get_parameter("bias").data
    if background_channel:
        bias[0] += BACKGROUND_LOGIT
    else:
        bias -= BACKGROUND_LOGIT


class FastUNet(nn.Module):
    """A 2-D or 3-D U-Net with one width, stride and kernel per level.

    The first stride is undone by the head, which predicts a block of voxels from each feature vector.
    """

    def __init__(
        self,
        in_channels: int,
        class_count: int,
        widths: Sequence[int],
        strides: Sequence[Sequence[int]],
        kernels: Sequence[Sequence[int]],
        background_channel: bool = True,
    ) -> None:
        super().__init__()
        transposed_conv = LAYER_TYPES[len(strides[0])].transposed_conv
        self.multiple = tuple(prod(axis) for axis in zip(*strides, strict=True))
        self.tap = f"encoder.{len(widths) - 1}"
        self.encoder, self.up, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (width, stride, kernel) in enumerate(zip(widths, strides, kernels, strict=True)):
            if level == 0:
                # An even kernel on a halved axis centres each feature on the block that the head predicts.
                first_kernel = [size + step - 1 for size, step in zip(kernel, stride, strict=True)]
                first_block = build_conv_block(in_channels, width, first_kernel, stride)
            else:
                previous_width = widths[level - 1]
                first_block = build_conv_block(previous_width, width, kernel, stride)
                self.up.append(transposed_conv(width, previous_width, stride, stride, bias=False))
                self.decoder.append(build_conv_block(previous_width, previous_width, kernels[level - 1]))
            self.encoder.append(nn.Sequential(first_block, build_conv_block(width, width, kernel)))
        self.head = transposed_conv(widths[0], class_count, strides[0], strides[0])
        initialise_head_bias(self.head, background_channel)

    def forward(self, images: Tensor) -> Tensor:
        skips = []
        features = images
        for level in self.encoder:
            features = level(features)
            skips.append(features)
        for up, level, skip in zip(reversed(self.up), reversed(self.decoder), skips[-2::-1], strict=True):
            features = level(up(features) + skip)
        return self.head(features)
