"""A user's network: how it is instantiated, and which of its outputs are logits."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy

from torch import Tensor, nn

from freqseg.errors import FreqsegError
from freqseg.networks.spec import NetworkSpec

type NetworkSource = nn.Module | Callable[..., nn.Module]

MAIN_OUTPUT_KEYS = ("out", "logits")  # torchvision's and Hugging Face's


def create_network(source: NetworkSource, spec: NetworkSpec) -> nn.Module:
    """Return a module that shares no state with `source`, which is an instance or a factory.

    A factory receives those of `in_channels`, `classes` and `dims` that its signature names.
    """
    if isinstance(source, nn.Module):
        return deepcopy(source)
    if not callable(source):
        raise FreqsegError(f"network must be a torch.nn.Module or a factory, got {type(source).__name__}.")
    signature = inspect.signature(source)
    available = {"in_channels": spec.in_channels, "classes": spec.classes, "dims": spec.dims}
    arguments = {name: value for name, value in available.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise FreqsegError(
            f"The network factory cannot be called: {error}. It may require only in_channels, classes and "
            "dims; bind its other parameters with functools.partial or a lambda."
        ) from error
    network = source(**arguments)
    if not isinstance(network, nn.Module):
        raise FreqsegError(
            f"The network factory must return a torch.nn.Module, got {type(network).__name__}."
        )
    return deepcopy(network)  # A factory such as `lambda: network` returns the caller's instance.


def collect_logits(output: object, images: Tensor, class_count: int) -> list[Tensor]:
    """Return each (B, class_count, *spatial) tensor in a network's `output`, the main logits first.

    `output` is a tensor, or a nested tuple, list or dict. The main logits are the first at the resolution
    of `images`; the others are deep supervision outputs. Tensors of any other shape are skipped.
    """
    tensors = list(_iterate_tensors(output, images.ndim))
    logits = [tensor for tensor in tensors if tensor.ndim == images.ndim and tensor.shape[1] == class_count]
    for index, tensor in enumerate(logits):
        if tensor.shape[2:] == images.shape[2:]:
            return [logits.pop(index), *logits]
    raise FreqsegError(
        f"The network must return logits of shape {(len(images), class_count, *images.shape[2:])}, with one "
        f"channel per class including the background, got {[tuple(tensor.shape) for tensor in tensors]}."
    )


def extract_logits(output: object, images: Tensor, class_count: int) -> Tensor:
    """Return the main logits of `collect_logits`."""
    return collect_logits(output, images, class_count)[0]


def _iterate_tensors(output: object, ndim: int) -> Iterator[Tensor]:
    match output:
        case Tensor():
            # MONAI's DynUNet stacks its deep supervision outputs along axis 1.
            yield from output.unbind(1) if output.ndim == ndim + 1 else [output]
        case Mapping():
            for key in sorted(output, key=lambda key: key not in MAIN_OUTPUT_KEYS):
                yield from _iterate_tensors(output[key], ndim)
        case tuple() | list():
            for item in output:
                yield from _iterate_tensors(item, ndim)
