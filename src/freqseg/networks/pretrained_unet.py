"""A light 2-D decoder on one of timm's encoders."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from freqseg.errors import FreqsegError
from freqseg.networks.unet import build_conv_block, initialise_head_bias

DECODER_WIDTHS = {1: 16, 2: 24, 4: 32, 8: 48, 16: 64, 32: 96}  # by stride
MAX_STRIDE = max(DECODER_WIDTHS)


def build_encoder(name: str, in_channels: int, **options: Any) -> Any:
    """Return timm's feature extractor `name`. Nothing is downloaded."""
    import timm  # On use: it takes seconds.

    try:
        timm.get_pretrained_cfg(name, allow_unregistered=False)
        encoder: Any = timm.create_model(name, features_only=True, in_chans=in_channels, **options)
    except RuntimeError as error:
        raise FreqsegError(
            f"network.encoder = {name!r} is not a timm model with a feature pyramid: {error}"
        ) from error
    strides = encoder.feature_info.reduction()
    is_pyramid = strides[-1] == MAX_STRIDE and all(coarse == 2 * fine for fine, coarse in pairwise(strides))
    if not is_pyramid or getattr(encoder, "output_fmt", "NCHW") != "NCHW":
        raise FreqsegError(
            f"network.encoder = {name!r} is not supported. It must be convolutional, with feature maps at "
            f"doubling strides up to {MAX_STRIDE}, as ResNet, ConvNeXt and EfficientNet are."
        )
    return encoder


class PretrainedUNet(nn.Module):
    """Adds the encoder's feature maps from coarse to fine down to `output_stride`, and upsamples the logits.

    Strides finer than the encoder's first come from a stem of new convolutions.
    """

    multiple = (MAX_STRIDE, MAX_STRIDE)
    tap = "bottleneck"

    def __init__(
        self,
        encoder_name: str,
        in_channels: int,
        class_count: int,
        output_stride: int,
        width: float = 1.0,
        background_channel: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = build_encoder(encoder_name, in_channels)
        self.bottleneck = nn.Identity()  # timm's stages have other names in each model.
        self.output_stride = output_stride
        widths = {s: max(2, round(width * w)) for s, w in DECODER_WIDTHS.items() if s >= output_stride}
        info = self.encoder.feature_info
        channel_counts = dict(zip(info.reduction(), info.channels(), strict=True))
        self.stem = nn.ModuleList()
        for stride in sorted(widths.keys() - channel_counts.keys()):
            step = 2 if self.stem else stride
            previous_count = widths[stride // 2] if self.stem else in_channels
            self.stem.append(build_conv_block(previous_count, widths[stride], (2 + step,) * 2, step))
            channel_counts[stride] = widths[stride]
        self.lateral = nn.ModuleList(
            build_conv_block(channel_counts[stride], count, (1, 1))[:-1] for stride, count in widths.items()
        )
        pairs = list(pairwise(widths.values()))
        self.up = nn.ModuleList(nn.Conv2d(coarse, fine, 1, bias=False) for fine, coarse in pairs)
        self.decoder = nn.ModuleList(build_conv_block(fine, fine, (3, 3)) for fine, _ in pairs)
        self.head = nn.Conv2d(widths[output_stride], class_count, 1)
        initialise_head_bias(self.head, background_channel)

    def forward(self, images: Tensor) -> Tensor:
        *encoded, deepest = self.encoder(images)
        pyramid, features = [], images
        for block in self.stem:
            pyramid.append(features := block(features))
        pyramid = [*pyramid, *encoded, self.bottleneck(deepest)][-len(self.lateral) :]
        skips = [lateral(level) for lateral, level in zip(self.lateral, pyramid, strict=True)]
        features = skips.pop().relu()
        for up, block in zip(reversed(self.up), reversed(self.decoder), strict=True):
            features = block(_upsample(up(features), 2) + skips.pop())
        return _upsample(self.head(features), self.output_stride)


def _upsample(features: Tensor, factor: int) -> Tensor:
    return functional.interpolate(features, scale_factor=factor, mode="bilinear") if factor > 1 else features
