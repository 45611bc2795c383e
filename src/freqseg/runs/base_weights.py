"""Copying a base model's weights into a network that may have more output channels."""

import torch
from torch import Tensor

from freqseg.errors import FreqsegError
from freqseg.inference.custom_network import extract_logits
from freqseg.inference.model import Model

MAX_RELATIVE_ERROR = 0.02  # A GPU may compute convolutions in TF32.


def load_base_weights(model: Model, base: Model, patch: list[int]) -> None:
    """Give `model` the weights of `base`. The channels of new classes keep their initial weights."""
    base_count, class_count = base.metadata.network.classes, model.metadata.network.classes
    weights, base_weights = model.network.state_dict(), base.network.state_dict()
    if class_count == base_count:
        model.network.load_state_dict(base_weights)
        return
    try:
        model.network.load_state_dict(
            {
                name: _extend_tensor(base_weights[name], weights[name], base_count, class_count)
                for name in weights
            }
        )
        actual, expected = (
            _compute_probe_logits(candidate, patch)[:, :base_count] for candidate in (model, base)
        )
        is_equal = bool((actual - expected).abs().max() <= MAX_RELATIVE_ERROR * expected.abs().max())
    except KeyError, RuntimeError, FreqsegError:
        is_equal = False
    if not is_equal:
        names = ", ".join(model.metadata.labels.class_names[len(base.metadata.labels.class_names) :])
        raise FreqsegError(
            f"Cannot add the class {names} to this network. Pass as network= a factory with a `classes` "
            "parameter that only sets the number of output channels, or drop the class with "
            "--map NAME=background."
        )


def _extend_tensor(base: Tensor, initial: Tensor, base_count: int, class_count: int) -> Tensor:
    """Return `initial` with `base` at the positions of the base classes.

    An axis whose size differs holds one or more consecutive blocks, each with one entry per class.
    """
    axes = [axis for axis, size in enumerate(base.shape) if size != initial.shape[axis]]
    if not axes:
        return base
    extended = initial.to("cpu", copy=True)
    indices = [torch.arange(size) for size in extended.shape]
    for axis in axes:
        indices[axis] = indices[axis].view(-1, class_count)[:, :base_count].flatten()
    if len(axes) > 1:  # A layer from classes to classes: the new inputs must not change the base outputs.
        extended[indices[0]] = 0
    extended[torch.meshgrid(indices, indexing="ij")] = base.cpu()
    return extended


@torch.no_grad()
def _compute_probe_logits(model: Model, patch: list[int]) -> Tensor:
    spec = model.metadata.network
    images = torch.randn(1, spec.in_channels, *patch, generator=torch.Generator().manual_seed(0))
    images = images.to(model.device)
    return extract_logits(model.network.eval()(images), images, spec.classes).cpu()
