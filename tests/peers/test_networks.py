"""The papers' networks against the MONAI classes that the papers used."""

import pytest
import torch
from monai.networks.nets import BasicUNet, UNet
from monai.networks.nets.efficientnet import MBConvBlock

from freqseg.networks.efficient_unet import MBConv
from freqseg.networks.papers import build_paper_network


def scale_widths(widths, factor):
    return [max(2, round(width * factor)) for width in widths]


def build_seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs).double()


def assert_training_step_close(network, reference, images):
    """Compare the parameter order (which optimiser states follow), outputs, gradients and buffers."""
    assert list(dict(network.named_parameters())) == list(dict(reference.named_parameters()))
    results = []
    for module in (network, reference):
        output = module(images)
        gradients = torch.autograd.grad(output.sin().sum(), list(module.parameters()))
        results.append((output, gradients, module.state_dict(), module.eval()(images)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("shape", "width"), [((32, 32), 1.0), ((37, 50), 0.005), ((32, 48), 0.1), ((16, 35, 32), 0.125)]
)
def test_unet_matches_monai_from_same_seed(shape, width):
    dims = len(shape)
    network = build_seeded(build_paper_network, "unet", dims=dims, in_channels=3, classes=4, width=width)
    reference = build_seeded(BasicUNet, dims, 3, 4, scale_widths((32, 32, 64, 128, 256, 32), width))
    assert_training_step_close(network, reference, torch.randn(2, 3, *shape, dtype=torch.float64))


@pytest.mark.parametrize(("dims", "width"), [(2, 1.0), (2, 0.005), (3, 0.25)])
def test_resunet_matches_monai(dims, width):
    network = build_seeded(build_paper_network, "resunet", dims=dims, in_channels=3, classes=4, width=width)
    widths = scale_widths((16, 32, 64, 128, 256), width)
    reference = build_seeded(UNet, dims, 3, 4, widths, (2, 2, 2, 2), num_res_units=2)
    network.load_state_dict(reference.state_dict())
    assert_training_step_close(network, reference, torch.randn(2, 3, *[32] * dims, dtype=torch.float64))


@pytest.mark.parametrize("kernel_size", [3, 5])
@pytest.mark.parametrize("expansion", [1, 6])
@pytest.mark.parametrize(("stride", "has_shortcut"), [(1, True), (1, False), (2, False)])
@pytest.mark.parametrize("channel_count", [3, 14])
def test_mbconv_matches_monai_from_same_seed(kernel_size, expansion, stride, has_shortcut, channel_count):
    arguments = channel_count, channel_count, kernel_size, stride
    block = build_seeded(MBConv, *arguments, expansion, 0.0 if has_shortcut else None)
    reference = build_seeded(
        MBConvBlock, 2, *arguments, [32, 32], expansion, 0.25, id_skip=has_shortcut, drop_connect_rate=0
    )
    assert_training_step_close(block, reference, torch.randn(2, channel_count, 8, 12, dtype=torch.float64))


def test_mbconv_drops_samples_at_same_rate_and_scale_as_monai():
    block = build_seeded(MBConv, 4, 4, 3, 1, 6, 0.2)
    reference = build_seeded(MBConvBlock, 2, 4, 4, 3, 1, [2, 2], 6, 0.25, drop_connect_rate=0.2)
    images = torch.randn(4000, 4, 2, 2, dtype=torch.float64)
    actual, expected = block(images), reference(images)
    is_dropped, is_dropped_by_reference = (
        (output == images).flatten(1).all(1) for output in (actual, expected)
    )
    for dropped in (is_dropped, is_dropped_by_reference):
        assert dropped.float().mean().item() == pytest.approx(0.2, abs=0.02)
    is_kept = ~(is_dropped | is_dropped_by_reference)
    torch.testing.assert_close(actual[is_kept], expected[is_kept])
