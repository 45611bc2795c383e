import copy

import pytest
import torch
from torch import nn

from freqseg.hardware import get_channels_last_format
from freqseg.networks.cpu_layers import speed_up
from freqseg.networks.papers import build_paper_network


@pytest.mark.parametrize("shape", [(3, 16, 6, 5), (2, 2, 6, 5), (1, 9, 4, 1), (2, 1, 4, 4), (2, 8, 3, 4, 5)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("slope", [0.25, -0.3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_values_and_gradients_match_torch(shape, affine, slope, dtype, tolerance):
    torch.manual_seed(0)
    norm = (nn.InstanceNorm2d if len(shape) == 4 else nn.InstanceNorm3d)(shape[1], affine=affine)
    for weight in norm.parameters():
        nn.init.normal_(weight)
    reference = nn.Sequential(norm, nn.PReLU(init=slope))
    optimised = speed_up(copy.deepcopy(reference))
    assert optimised.state_dict().keys() == reference.state_dict().keys()
    assert not any(isinstance(layer, type(norm) | nn.PReLU) for layer in optimised)

    features, gradient = (3 + torch.randn(2, *shape)).to(dtype)
    results = []
    for network, inputs in (
        (reference, features.float()),
        (optimised, features.to(memory_format=get_channels_last_format(len(shape) - 2))),
    ):
        output = network(inputs.requires_grad_())
        results.append([output, *torch.autograd.grad(output, [inputs, *network.parameters()], gradient)])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", ["unet", "resunet", "enet"])
def test_paper_network_has_second_derivatives(name):
    network = build_paper_network(name, dims=2, in_channels=1, classes=2, width=0.5)
    network.to(memory_format=torch.channels_last)
    images = torch.randn(2, 1, 32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (gradient,) = torch.autograd.grad(network(images).square().mean(), images, create_graph=True)
    gradient.square().sum().backward()
    assert images.grad.abs().sum() > 0


def test_norm_with_running_statistics_is_not_replaced():
    norm = nn.InstanceNorm2d(8, track_running_stats=True)
    assert speed_up(nn.Sequential(norm))[0] is norm
