"""The networks of the LRFS and partial Fourier loss papers, by name."""

from math import inf

from torch import nn

from freqseg.errors import FreqsegError
from freqseg.networks.spec import ARCHITECTURES, NetworkSpec, validate_dims
from freqseg.networks.thin_maps import register_thin_map_hooks

PAPER_NETWORKS = tuple(
    name
    for name, entry in ARCHITECTURES.items()
    if entry.is_built_in and not (entry.has_planned_levels or entry.has_pretrained_encoder)
)


def build_paper_network(
    name: str, *, dims: int, in_channels: int, classes: int, width: float = 1.0
) -> nn.Module:
    """Build one of `PAPER_NETWORKS`, with `width` times the published channel count in each layer.

    The result is a `SegmentationNetwork` with `classes` output channels. BayeSeg also has `own_losses`.
    """
    if name not in PAPER_NETWORKS:
        raise FreqsegError(f"There is no network {name!r}. Choose one of: {', '.join(PAPER_NETWORKS)}.")
    if not 0 < width < inf:
        raise FreqsegError(f"width must be positive and finite, got {width}. The published size is 1.")
    validate_dims(name, dims)
    spec = NetworkSpec.model_construct(
        name=name, dims=dims, in_channels=in_channels, classes=classes, width=width
    )
    network = spec.architecture.build(spec)
    register_thin_map_hooks(network)  # The hooks stay registered: the caller's loop may use autocast.
    return network
