"""Repeating a forward pass so that only the input differs, without side effects on the model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node


def _get_random_state(device: torch.device) -> list[Tensor]:
    device_state = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *device_state]


def _set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


@dataclass
class ForwardState:
    """The random state and the autocast type at the start of a pass."""

    device: torch.device
    random_state: list[Tensor]
    autocast: torch.dtype | None
    is_stochastic: bool = False  # Whether a replay has consumed random numbers.

    @classmethod
    def capture(cls, device: torch.device) -> ForwardState:
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(device, _get_random_state(device), autocast)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Apply the captured random state and autocast type, then restore the caller's."""
        caller_state = _get_random_state(self.device)
        _set_random_state(self.random_state, self.device)
        try:
            # Without the cache, a weight that is cast here under no_grad cannot reach a later pass.
            with torch.autocast(
                self.device.type, self.autocast, self.autocast is not None, cache_enabled=False
            ):
                yield
            self.is_stochastic |= not all(
                map(torch.equal, self.random_state, _get_random_state(self.device), strict=False)
            )
        finally:
            _set_random_state(caller_state, self.device)


def _list_mutable_buffers(model: nn.Module | None) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, buffer)
        for module in (model.modules() if model is not None else ())
        if module.training
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]


def _assign_buffers(buffers: Iterable[tuple[nn.Module, str, Tensor]]) -> None:
    for module, name, buffer in buffers:
        module._buffers[name] = buffer


@contextmanager
def protect_buffers(model: nn.Module | None) -> Iterator[list[Tensor]]:
    """Redirect updates of running statistics to copies. Restoring values would invalidate the main graph.

    Yields a list for the outputs of the protected passes. Activation checkpointing repeats those passes
    during the backward pass, and the buffers are protected then too.
    """
    originals = _list_mutable_buffers(model)
    copies = [(module, name, buffer.clone()) for module, name, buffer in originals]
    outputs: list[Tensor] = []
    _assign_buffers(copies)
    try:
        yield outputs
    finally:
        _assign_buffers(originals)
    nodes = _collect_graph_nodes(outputs) if originals else set()
    if any(map(_is_checkpointed, nodes)):
        for node in nodes:
            node.register_prehook(lambda _: _assign_buffers(copies))
            node.register_hook(lambda *_: _assign_buffers(originals))


def _collect_graph_nodes(outputs: list[Tensor]) -> set[Node]:
    """Return the autograd nodes under `outputs`, except the leaves, which other graphs share."""
    nodes, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending.extend(child for child, _ in node.next_functions)
    return nodes


def _is_checkpointed(node: Node) -> bool:
    """Reentrant checkpointing has its own node type. The non-reentrant form hooks each saved input."""
    saved_input = getattr(node, "_raw_saved_input", None)
    return "Checkpoint" in node.name() or getattr(saved_input, "unpack_hook", None) is not None


def has_batch_dependence(model: nn.Module | None) -> bool:
    """Whether a sample's features may depend on the rest of its batch. Assumed so if the model is unknown."""
    return model is None or any(
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        and (module.training or module.running_mean is None)
        for module in model.modules()
    )
