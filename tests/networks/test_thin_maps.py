import copy

import pytest
import torch
from torch import nn

from freqseg.networks.thin_maps import register_thin_map_hooks


@pytest.mark.parametrize(("depth", "kernel"), [(2, 3), (4, 5), (6, 3)])
def test_gradient_on_thin_feature_map_matches_float64(depth, kernel):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(16, 16, kernel, padding=kernel // 2), nn.Conv3d(16, 16, 1))
    reference, features = copy.deepcopy(network).double(), torch.randn(4, 16, depth, 6, 6)
    reference(features.double()).square().sum().backward()
    with register_thin_map_hooks(network), torch.autocast("cpu", torch.bfloat16):
        output = network(features)
    output.float().square().sum().backward()
    assert output.dtype == torch.bfloat16
    assert not network[0]._forward_hooks
    expected = reference[0].weight.grad
    assert (network[0].weight.grad - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("registration_count", [1, 2])
def test_exception_in_convolution_restores_autocast(registration_count):
    layer = nn.Conv3d(4, 4, 3, padding=1)
    for _ in range(registration_count):
        register_thin_map_hooks(layer)
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(RuntimeError, match="channels"):
            layer(torch.zeros(1, 5, 2, 4, 4))
        assert torch.is_autocast_enabled("cpu")
    assert layer(torch.zeros(1, 4, 2, 4, 4)).dtype == torch.float32
    assert not torch.is_autocast_enabled("cpu")
