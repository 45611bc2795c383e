from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import freqseg
from freqseg import FreqsegError
from freqseg.runs.directory import RunDirectory


class TwoLayerNetwork(nn.Sequential):
    def __init__(self, in_channels=1, classes=3):
        super().__init__(nn.Conv3d(in_channels, 4, (1, 3, 3), padding=(0, 1, 1)), nn.Conv3d(4, classes, 1))


class MultiOutputNetwork(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.body = pack, TwoLayerNetwork()
        self.auxiliary_head, self.unused_head = nn.Conv3d(1, 3, 2, stride=2), nn.Linear(2, 2)

    def forward(self, images):
        return self.pack(self.body(images), self.auxiliary_head(images))


def compute_cross_entropy(logits, target):
    return functional.cross_entropy(logits, target[:, 0])


@pytest.fixture
def train(small_sites, tmp_path):
    def train_briefly(name="run", settings=None, **options):
        settings = {"data.batch": 2, "data.patch": [8, 16, 16]} | (settings or {})
        options = {"steps": 2, "report": False, "device": "cpu"} | options
        return freqseg.train(small_sites["source"], tmp_path / name, settings=settings, **options)

    return train_briefly


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_network_instance_is_copied(train):
    network, untouched = TwoLayerNetwork(), TwoLayerNetwork()
    untouched.load_state_dict(network.state_dict())
    first, second = train("a", network=network), train("b", network=network)
    assert_equal_weights(network, untouched)
    assert_equal_weights(first.network, second.network)
    assert not torch.equal(first.network[0].weight, network[0].weight)


def test_network_factory_is_called_after_seeding(train):
    initial_weights = []

    def create_network(in_channels, classes):
        network = TwoLayerNetwork(in_channels, classes)
        initial_weights.append(network[0].weight.detach().clone())
        return network

    for index, seed in enumerate((5, 5, 6)):
        train(str(index), network=create_network, seed=seed, steps=1)
    assert torch.equal(initial_weights[0], initial_weights[1])
    assert not torch.equal(initial_weights[0], initial_weights[2])


def test_custom_network_trains_with_lrfs_and_loads_only_when_named(train, small_sites, tmp_path):
    model = train(settings={"loss.lrfs": 1e-3, "lrfs.layer": "0"}, network=TwoLayerNetwork)
    image = freqseg.read_image(next((small_sites["source"] / "images").iterdir()))
    loaded = freqseg.load(tmp_path / "run", network=TwoLayerNetwork, device="cpu")
    np.testing.assert_array_equal(loaded.segment(image).probabilities(), model.segment(image).probabilities())
    with pytest.raises(FreqsegError, match="network="):
        freqseg.load(tmp_path / "run")


@pytest.mark.parametrize(
    "pack",
    [
        lambda main, auxiliary: (main, auxiliary),
        lambda main, auxiliary: {"aux": [auxiliary], "out": main},
        lambda main, auxiliary: torch.stack([main, functional.interpolate(auxiliary, main.shape[2:])], 1),
    ],
    ids=["tuple", "dict", "stacked"],
)
def test_deep_supervision_trains_the_auxiliary_head(train, tmp_path, pack):
    network = MultiOutputNetwork(pack)
    model = train(
        settings={"loss.fourier": 1, "fourier.divisor": 2, "optimizer.weight_decay": 0}, network=network
    )
    assert not torch.equal(model.network.auxiliary_head.bias, network.auxiliary_head.bias)
    assert_equal_weights(model.network.unused_head, network.unused_head)
    assert RunDirectory(tmp_path / "run").scores_file.exists()


def test_custom_loss_is_weighted_and_logged_under_its_name(train, tmp_path):
    train(losses={"reference": (compute_cross_entropy, 0.5), "disabled": (compute_cross_entropy, 0)})
    for row in RunDirectory(tmp_path / "run").read_log():
        assert row["reference"] == pytest.approx(0.5 * row["cross_entropy"], rel=1e-4)
        assert row["loss"] == pytest.approx(row["dice"] + row["cross_entropy"] + row["reference"])
        assert "disabled" not in row


def test_custom_augment_changes_what_the_loss_receives(train):
    targets = []

    def record_target(logits, target):
        targets.append(target)
        return logits.square().mean()

    train(
        settings={"loss.dice": 0, "loss.cross_entropy": 0},
        losses={"dice": (record_target, 1)},
        augment=lambda images, labels: (images, torch.full_like(labels, 2)),
    )
    torch.testing.assert_close(targets, [torch.full((2, 1, 8, 16, 16), 2)] * 2)


def test_resume_requires_the_same_custom_parts(train, tmp_path, step_recorder):
    parts = {"network": partial(TwoLayerNetwork, 1), "losses": {"extra": (compute_cross_entropy, 0.5)}}
    with pytest.raises(KeyboardInterrupt):
        train(callback=step_recorder(1), **parts)
    expected_names = {"network": "TwoLayerNetwork", "losses.extra": "0.5 × compute_cross_entropy"}
    assert RunDirectory(tmp_path / "run").read_record().custom_parts == expected_names
    for change, message in [
        ({"losses": None}, "losses.extra was 0.5 × compute_cross_entropy and is now not set"),
        ({"losses": {"extra": (compute_cross_entropy, 1)}}, "is now 1 ×"),
        ({"network": MultiOutputNetwork(tuple)}, "is now MultiOutputNetwork"),
        ({"network": partial(TwoLayerNetwork, 1, 4)}, "checkpoint does not fit"),
        ({"augment": lambda *batch: batch}, "augment was not set"),
    ]:
        with pytest.raises(FreqsegError, match=message):
            train(resume=True, **parts | change)
    assert_equal_weights(train(resume=True, **parts).network, train("uninterrupted", **parts).network)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"losses": [compute_cross_entropy]}, "must be a dict"),
        ({"losses": {"a": compute_cross_entropy}}, r"\(callable, weight\) pair"),
        ({"losses": {"a": (nn.MSELoss, 1)}}, "got the class MSELoss"),
        ({"losses": {"a": (compute_cross_entropy, -1)}}, ">= 0"),
        ({"losses": {"step": (compute_cross_entropy, 1)}}, "other than"),
        ({"losses": {"dice": (compute_cross_entropy, 1)}}, "set loss.dice=0"),
        ({"losses": {"a": (lambda logits, _: logits, 1)}}, "scalar tensor"),
        ({"augment": lambda images, labels: (images, labels[:, 0])}, "augment must return"),
        ({"network": "unet"}, "must be callable"),
        ({"network": TwoLayerNetwork(classes=5)}, "one channel per class"),
        ({"network": TwoLayerNetwork().requires_grad_(False)}, "nothing to train"),
    ],
)
def test_invalid_custom_part_is_rejected(train, parts, message):
    with pytest.raises(FreqsegError, match=message):
        train(**parts)
