"""Instance norm and PReLU with the same weights and values as torch's, but faster on a CPU.

In channels-last, torch's instance norm transposes every map and its gradient, and the backward pass of its
PReLU is not vectorised. On 1 AVX2 core with torch 2.16, a float32 ResUNet step takes 24% less time with
these. Other devices keep torch's kernels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from freqseg.hardware import get_channels_last_format

MIN_CHANNEL_COUNT = 8  # Batch norm vectorises over the channels; below this count, transposing is faster.


def speed_up(network: nn.Module) -> nn.Module:
    """Replace instance norm and one-parameter PReLU in place, under the same names.

    Subclasses, and norms that track running statistics, are not replaced.
    """
    for name, layer in list(network.named_modules()):
        if type(layer) in (nn.InstanceNorm2d, nn.InstanceNorm3d) and not layer.track_running_stats:
            network.set_submodule(name, InstanceNorm(layer))
        elif type(layer) is nn.PReLU and layer.num_parameters == 1:
            network.set_submodule(name, PReLU(layer))
    return network


def _is_eager_cpu(features: Tensor) -> bool:
    return features.is_cpu and not torch.compiler.is_compiling()


class InstanceNorm(nn.Module):
    def __init__(self, layer: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = layer.weight, layer.bias, layer.eps

    def forward(self, features: Tensor) -> Tensor:
        if not _is_eager_cpu(features):
            return functional.instance_norm(features, weight=self.weight, bias=self.bias, eps=self.eps)
        # A float32 weight makes the kernel keep its statistics in float32.
        dtype = torch.promote_types(features.dtype, torch.float32)
        weight = features.new_ones(features.shape[1], dtype=dtype) if self.weight is None else self.weight
        if features.shape[1] < MIN_CHANNEL_COUNT:
            normalised = functional.instance_norm(features, weight=weight, bias=self.bias, eps=self.eps)
        else:
            normalised = self._normalise_with_batch_norm(features, weight)
        return normalised.contiguous(memory_format=get_channels_last_format(features.ndim - 2))

    def _normalise_with_batch_norm(self, features: Tensor, weight: Tensor) -> Tensor:
        """Treat the voxels as the batch, and each (sample, channel) pair as one channel."""
        voxel_major = features.movedim((0, 1), (-2, -1))
        rows = voxel_major.reshape(-1, len(features) * len(weight))
        bias = None if self.bias is None else self.bias.repeat(len(features))
        rows, *_ = torch.native_batch_norm(
            rows, weight.repeat(len(features)), bias, None, None, True, 0, self.eps
        )
        return rows.view(voxel_major.shape).movedim((-2, -1), (0, 1))


class PReLU(nn.Module):
    def __init__(self, layer: nn.PReLU) -> None:
        super().__init__()
        self.weight = layer.weight

    def forward(self, features: Tensor) -> Tensor:
        return (_PReLUFunction.apply if _is_eager_cpu(features) else functional.prelu)(features, self.weight)


class _PReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        ctx.slope = slope.item()
        return functional.leaky_relu(features, ctx.slope)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (features,) = ctx.saved_tensors
        if gradient.stride() != features.stride():  # Mismatched strides are not vectorised.
            gradient = torch.empty_like(features).copy_(gradient)
        slope_gradient = features.clamp(max=0).mul_(gradient).sum().view(1)
        return torch.ops.aten.leaky_relu_backward.default(
            gradient, features, ctx.slope, False
        ), slope_gradient
