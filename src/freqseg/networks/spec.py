"""The table of architectures, and the data from which a stored model is rebuilt without stored code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import nn

from freqseg.errors import FreqsegError
from freqseg.networks.basic_unet import BasicUNet
from freqseg.networks.bayeseg import BayeSeg
from freqseg.networks.cpu_layers import speed_up
from freqseg.networks.enet import ENet
from freqseg.networks.pretrained_unet import MAX_STRIDE, PretrainedUNet
from freqseg.networks.resunet import ResUNet
from freqseg.networks.resunetpp import ResUNetPlusPlus
from freqseg.networks.unet import FastUNet


@dataclass(frozen=True)
class Architecture:
    """A network's constructor, and the properties that callers need before it is built.

    Attributes:
        build: Returns a `SegmentationNetwork` with new weights.
        dims: The supported numbers of spatial axes.
        size_multiple: The divisor of every input size. Planned strides multiply it.
        has_planned_levels: Whether the planner chooses `widths`, `strides` and `kernels`.
        has_pretrained_encoder: Whether its submodule `encoder` starts from the weights of a timm model.
        has_own_losses: Whether it is a `NetworkWithLosses`.
        accepts_any_size: Whether prediction and ONNX export may use any size that is divisible by the
            network's `multiple`. Otherwise they use the training patch size.
        is_built_in: False if the user supplies the network.
    """

    build: Callable[[NetworkSpec], nn.Module]
    dims: tuple[int, ...]
    size_multiple: int
    has_planned_levels: bool = False
    has_pretrained_encoder: bool = False
    has_own_losses: bool = False
    accepts_any_size: bool = False
    is_built_in: bool = True


def _build_fast_unet(spec: NetworkSpec) -> nn.Module:
    widths = [max(1, round(spec.width * width)) for width in spec.widths]
    return FastUNet(
        spec.in_channels, spec.classes, widths, spec.strides, spec.kernels, spec.background_channel
    )


def _build_pretrained_unet(spec: NetworkSpec) -> nn.Module:
    return PretrainedUNet(
        spec.encoder, spec.in_channels, spec.classes, spec.output_stride, spec.width, spec.background_channel
    )


def _reject_custom_network(_: NetworkSpec) -> NoReturn:
    raise FreqsegError(
        "This needs a network of your own, whose code is never stored. From Python, pass it as network=."
    )


DEFAULT_NETWORK = "fast-unet"
PRETRAINED_NETWORK = "pretrained-unet"
DEFAULT_ENCODER = "efficientnet_b0.ra_in1k"
CUSTOM_NETWORK = "custom"
ARCHITECTURES = {
    DEFAULT_NETWORK: Architecture(
        _build_fast_unet, dims=(2, 3), size_multiple=1, has_planned_levels=True, accepts_any_size=True
    ),
    PRETRAINED_NETWORK: Architecture(
        _build_pretrained_unet, (2,), MAX_STRIDE, has_pretrained_encoder=True, accepts_any_size=True
    ),
    "unet": Architecture(
        lambda spec: BasicUNet(spec.dims, spec.in_channels, spec.classes, spec.width), (2, 3), 16
    ),
    "resunet": Architecture(
        lambda spec: ResUNet(spec.dims, spec.in_channels, spec.classes, spec.width), (2, 3), 16
    ),
    "resunetpp": Architecture(
        lambda spec: ResUNetPlusPlus(spec.in_channels, spec.classes, spec.width), (2,), 8
    ),
    "bayeseg": Architecture(
        lambda spec: BayeSeg(spec.in_channels, spec.classes, spec.width), (2,), 32, has_own_losses=True
    ),
    "enet": Architecture(lambda spec: ENet(spec.in_channels, spec.classes, spec.width), (2,), 8),
    # 32 is divisible by the total stride of most published encoders.
    CUSTOM_NETWORK: Architecture(_reject_custom_network, (2, 3), 32, is_built_in=False),
}

if TYPE_CHECKING:
    NetworkName = str
else:
    NetworkName = Literal[*ARCHITECTURES]

# timm would download a name with a prefix such as "hf-hub:", which a model's own files must never cause.
EncoderName = Annotated[str, Field(pattern=r"^\w+(\.[\w.-]+)?$")]


def validate_dims(name: str, dims: int) -> None:
    """Raise `FreqsegError` if the architecture `name` does not support `dims` spatial axes."""
    if dims not in (supported_dims := ARCHITECTURES[name].dims):
        names_3d = [key for key, entry in ARCHITECTURES.items() if 3 in entry.dims and entry.is_built_in]
        raise FreqsegError(
            f"The network {name!r} cannot be built in {dims}-D: it supports dims {list(supported_dims)}. "
            f"Train it on 2-D slices, or for 3-D choose one of: {', '.join(names_3d)}."
        )


class NetworkSpec(BaseModel):
    """The arguments of an architecture.

    Attributes:
        classes: The number of output channels.
        width: A factor for the channel count of every layer.
        widths, strides, kernels: One entry for each level, if the architecture has planned levels.
        encoder: The timm model, if the architecture has a pretrained encoder.
        output_stride: The stride of that architecture's last decoder level.
        background_channel: Whether channel 0 is the background of a softmax. False for sigmoid outputs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: NetworkName
    dims: Literal[2, 3]
    in_channels: int = Field(ge=1)
    classes: int = Field(ge=1)
    width: float = Field(1.0, gt=0, le=64)
    widths: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = Field((), max_length=10)
    strides: tuple[tuple[Literal[1, 2], ...], ...] = ()
    kernels: tuple[tuple[Literal[1, 3, 5], ...], ...] = ()
    encoder: EncoderName = DEFAULT_ENCODER
    output_stride: Literal[1, 2, 4] = 4
    background_channel: bool = True

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.name]

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if self.background_channel and self.classes < 2:
            raise ValueError(f"classes must be >= 2 with a background channel, got {self.classes}")
        has_equal_lengths = len(self.widths) == len(self.strides) == len(self.kernels) > 0
        has_value_per_axis = all(len(level) == self.dims for level in (*self.strides, *self.kernels))
        if self.architecture.has_planned_levels and not (has_equal_lengths and has_value_per_axis):
            raise ValueError(
                f"each of the widths needs one stride and one kernel, of {self.dims} values each"
            )
        return self

    def build(self) -> nn.Module:
        """Build the network with new weights, and with the layers of `speed_up`."""
        validate_dims(self.name, self.dims)
        return speed_up(self.architecture.build(self))
