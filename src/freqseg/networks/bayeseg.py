"""BayeSeg (Gao et al., arXiv:2303.01710): split an image into shape and appearance, and segment the shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from freqseg.errors import FreqsegError
from freqseg.networks.bayeseg_loss import Gaussian, compute_balanced_cross_entropy, compute_variational_loss
from freqseg.networks.efficient_unet import EfficientUNet
from freqseg.networks.layers import scale_channels

_VARIATIONAL_WEIGHT = 100.0


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, norm: type[nn.Module]) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.body = nn.Sequential(first, norm(channels), nn.ReLU(inplace=True), second, norm(channels))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.body(features)


def _build_decomposition_net(
    in_channels: int, channels: int, block_count: int, norm: type[nn.Module]
) -> nn.Sequential:
    head = nn.Conv2d(in_channels, channels, 3, padding=1)
    tail = nn.Conv2d(channels, 2 * in_channels, 3, padding=1)
    with torch.no_grad():
        for conv in (head, tail):
            nn.init.kaiming_normal_(conv.weight).mul_(0.1)
            conv.get_parameter("bias").zero_()
    body = (_ResidualBlock(channels, norm) for _ in range(block_count))
    return nn.Sequential(head, nn.LeakyReLU(0.1), *body, nn.LeakyReLU(0.1), tail)


class _TrainingPass(NamedTuple):
    error: Tensor
    shape: Gaussian
    appearance: Gaussian
    label: Gaussian


class BayeSeg(nn.Module):
    """The whole 2-D model. Training samples the shape; evaluation uses its mean, and so is deterministic.

    With `double_softmax`, as in the released code, the cross-entropy takes sampled probabilities as if
    they were logits. Without it, it takes their logarithms.
    """

    tap = "segmenter.bottom"
    multiple = (32, 32)

    def __init__(
        self, in_channels: int, class_count: int, width: float = 1.0, *, double_softmax: bool = True
    ) -> None:
        super().__init__()
        self.double_softmax = double_softmax
        self.channel_repeats = (
            3 if in_channels == 1 else 1
        )  # The published encoder takes grayscale images as RGB.
        self.shape_net = _build_decomposition_net(in_channels, scale_channels(64, width), 10, nn.Identity)
        self.appearance_net = _build_decomposition_net(
            in_channels, scale_channels(64, width), 6, nn.BatchNorm2d
        )
        self.segmenter = EfficientUNet(in_channels * self.channel_repeats, 2 * class_count, width)
        self._latest_pass: _TrainingPass | None = None

    def forward(self, images: Tensor) -> Tensor:
        shape = Gaussian.from_channels(self.shape_net(images))
        x = shape.sample() if self.training else shape.mean
        label = Gaussian.from_channels(self.segmenter(x.repeat(1, self.channel_repeats, 1, 1)))
        # After the feature layer, so that LRFS's extra passes neither run it nor overwrite `_latest_pass`.
        if self.training:
            appearance = Gaussian.from_channels(self.appearance_net(images) + images.repeat(1, 2, 1, 1))
            self._latest_pass = _TrainingPass(images - x - appearance.sample(), shape, appearance, label)
        return label.mean

    def own_losses(self, target: Tensor) -> dict[str, Tensor]:
        """Return the weighted terms of the published objective, for the latest training forward pass."""
        if self._latest_pass is None:
            raise FreqsegError("own_losses needs a previous forward pass in training mode.")
        label = self._latest_pass.label
        p, q = F.gumbel_softmax(label.sample(), dim=1), F.gumbel_softmax(label.mean, dim=1)
        logits = p if self.double_softmax else p.clamp_min(1e-30).log()
        return {
            "balanced_ce": compute_balanced_cross_entropy(logits, target),
            "variational": _VARIATIONAL_WEIGHT * compute_variational_loss(*self._latest_pass, q),
        }

    def __getstate__(self) -> dict[str, Any]:
        # Tensors inside an autograd graph cannot be deep-copied.
        return {**super().__getstate__(), "_latest_pass": None}
