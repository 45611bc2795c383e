"""The contract of every built-in entry of `ARCHITECTURES`, and the sizes of the papers' networks."""

import copy

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch.nn import functional as F

from freqseg import LRFS, FreqsegError
from freqseg.networks.papers import build_paper_network
from freqseg.networks.protocol import NetworkWithLosses, SegmentationNetwork
from freqseg.networks.spec import ARCHITECTURES, CUSTOM_NETWORK, DEFAULT_NETWORK, NetworkSpec

BUILT_IN_NAMES = [name for name, entry in ARCHITECTURES.items() if entry.is_built_in]
NAMES_AND_DIMS = [(name, dims) for name in BUILT_IN_NAMES for dims in ARCHITECTURES[name].dims]


def build_network(name, dims=2, in_channels=1, **options):
    torch.manual_seed(0)
    if ARCHITECTURES[name].has_pretrained_encoder:
        options |= {"encoder": "test_efficientnet"}  # timm's smallest
    if ARCHITECTURES[name].has_planned_levels:
        options |= {"widths": [64, 128], "strides": [[2] * dims] * 2, "kernels": [[3] * dims] * 2}
    return NetworkSpec(
        name=name, dims=dims, in_channels=in_channels, classes=3, width=0.125, **options
    ).build()


def create_images(network, channel_count, factors):
    shape = [factor * size for factor, size in zip(factors, network.multiple, strict=False)]
    return torch.randn(2, channel_count, *shape)


@pytest.mark.parametrize(("name", "dims"), NAMES_AND_DIMS)
@pytest.mark.parametrize(("channel_count", "use_autocast"), [(1, True), (2, False)], ids=["bf16", "float32"])
def test_network_contract(name, dims, channel_count, use_autocast, tmp_path):
    architecture, network = ARCHITECTURES[name], build_network(name, dims, channel_count)
    assert isinstance(network, SegmentationNetwork)
    assert isinstance(network, NetworkWithLosses) == architecture.has_own_losses
    planned_stride = 4 if architecture.has_planned_levels else 1
    assert network.multiple == (architecture.size_multiple * planned_stride,) * dims

    channels_last = {2: torch.channels_last, 3: torch.channels_last_3d}[dims]
    layout = channels_last if use_autocast else torch.contiguous_format
    network.to(memory_format=layout)
    images = create_images(network, channel_count, (1, 3, 1)).contiguous(memory_format=layout)
    target = torch.randint(3, (2, *images.shape[2:]))
    target[:, 0] = 255
    lrfs = LRFS(network, layer=network.tap)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
        logits = network(images)
        if architecture.has_own_losses:
            loss = sum(network.own_losses(target).values())
        else:
            loss = F.cross_entropy(logits.float(), target, ignore_index=255)
        (loss + lrfs(images)).backward()
    lrfs.remove()
    assert logits.shape == (2, 3, *images.shape[2:])
    assert lrfs.kappa_mid > 0
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())

    save_model(copy.deepcopy(network).to(memory_format=torch.contiguous_format), tmp_path / "weights")
    loaded = build_network(name, dims, channel_count).eval()
    load_model(loaded, tmp_path / "weights")
    with torch.no_grad():
        torch.testing.assert_close(loaded(images), network.eval()(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_network_exports_as_one_graph(name):
    """`torch.export` is the stage of ONNX export that depends on a network's Python code."""
    network = build_network(name).eval()
    program = torch.export.export(network, (create_images(network, 1, (1, 2)),))
    images = create_images(network, 1, (1, 2))
    torch.testing.assert_close(program.module()(images), network(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", BUILT_IN_NAMES)
def test_network_fits_two_images(name):
    network = build_network(name)
    target = torch.zeros(2, 32, 32, dtype=torch.long)
    target[0, :16], target[1, :, 16:] = 1, 2
    images = target[:, None] - 1 + 0.1 * torch.randn(2, 1, 32, 32)
    optimizer = torch.optim.Adam(network.parameters(), 1e-2, fused=True)
    for _ in range(100):
        optimizer.zero_grad()
        torch.manual_seed(0)  # With new noise in every step, BayeSeg needs hundreds of steps.
        logits = network(images)
        F.cross_entropy(logits, target).backward()
        optimizer.step()
        if (accuracy := (logits.argmax(1) == target).float().mean()) > 0.8:
            break
    assert accuracy > 0.8


@pytest.mark.parametrize(("background_channel", "expected"), [(True, [3, 0, 0]), (False, [-3, -3, -3])])
def test_initial_head_bias_favours_background(background_channel, expected):
    network = build_network(DEFAULT_NETWORK, background_channel=background_channel)
    assert network.head.bias.tolist() == pytest.approx(expected, abs=0.5)


def test_custom_network_cannot_be_built_from_spec():
    with pytest.raises(FreqsegError, match="network="):
        build_network(CUSTOM_NETWORK)


@pytest.mark.parametrize(
    ("name", "in_channels", "class_count", "expected"),
    [
        ("unet", 1, 2, 1_978_466),
        ("resunet", 1, 2, 1_625_161),
        ("resunetpp", 1, 2, 4_062_690),
        ("resunetpp", 3, 1, 4_062_993),
        ("enet", 1, 5, 284_003),
        ("bayeseg", 1, 2, 19_313_930),
    ],
)
def test_parameter_count_equals_published_count(name, in_channels, class_count, expected):
    with torch.device("meta"):
        network = build_paper_network(name, dims=2, in_channels=in_channels, classes=class_count)
    assert sum(parameter.numel() for parameter in network.parameters()) == expected


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [
        ("unet", (256, 4, 4)),
        ("resunet", (256, 4, 4)),
        ("resunetpp", (256, 8, 8)),
        ("enet", (32, 8, 8)),
        ("bayeseg", (1408, 2, 2)),
    ],
)
def test_feature_layer_is_deepest_encoder_layer(name, expected_shape):
    network = build_paper_network(name, dims=2, in_channels=1, classes=2).eval()
    shapes = []
    network.get_submodule(network.tap).register_forward_hook(
        lambda _, __, output: shapes.append(output.shape[1:])
    )
    with torch.no_grad():
        network(torch.zeros(1, 1, 64, 64))
    assert shapes == [expected_shape]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("segnet", {}, "resunetpp"),
        ("enet", {"dims": 3}, "for 3-D choose one of: fast-unet, unet, resunet"),
        ("unet", {"dims": 4}, "4-D"),
        ("unet", {"width": 0}, "positive"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(FreqsegError, match=message):
        build_paper_network(name, **{"dims": 2, "in_channels": 1, "classes": 2, **options})
