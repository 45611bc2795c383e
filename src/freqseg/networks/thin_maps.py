"""Runs 3-D convolutions on thin feature maps in float32 during CPU training under autocast.

On a CPU with bfloat16 instructions, where a feature map is smaller than the kernel on some axis, oneDNN's
backward pass has returned uninitialised memory as the weight gradient, or crashed (seen in torch 2.13).
Such feature maps are the smallest of a network, so float32 costs little.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

_DISABLED_FLAG = "_has_disabled_autocast"


def register_thin_map_hooks(network: nn.Module) -> ExitStack:
    """Register hooks on every 3-D convolution of `network`. Closing the result removes them."""
    handles = ExitStack()
    for layer in network.modules():
        is_hooked = _disable_autocast in layer._forward_pre_hooks.values()
        if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d) and not is_hooked:
            handles.enter_context(layer.register_forward_pre_hook(_disable_autocast))
            handles.enter_context(
                layer.register_forward_hook(_restore_autocast, prepend=True, always_call=True)
            )
    return handles


def _disable_autocast(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    vars(layer).pop(_DISABLED_FLAG, None)  # A KeyboardInterrupt skips even an `always_call` hook.
    if not (inputs and inputs[0].is_cpu and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")):
        return None
    axes = zip(inputs[0].shape[-3:], layer.kernel_size, layer.dilation, strict=False)
    if all(size > (kernel_size - 1) * dilation for size, kernel_size, dilation in axes):
        return None
    setattr(layer, _DISABLED_FLAG, True)
    torch.set_autocast_enabled("cpu", False)
    return inputs[0].float(), *inputs[1:]


def _restore_autocast(layer: nn.Module, _: object, output: Tensor | None) -> Tensor | None:
    """`output` is None if the layer raised an exception."""
    if not vars(layer).pop(_DISABLED_FLAG, False):
        return None
    torch.set_autocast_enabled("cpu", True)
    return None if output is None else output.to(torch.get_autocast_dtype("cpu"))
