import threading

import huggingface_hub as hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import freqseg
from freqseg import FreqsegError, FreqsegWarning
from freqseg.networks import encoder_weights
from freqseg.networks.spec import DEFAULT_ENCODER, NetworkSpec

SMALL_ENCODER = "test_efficientnet.r160_in1k"


def write_images(directory, size=192, radii=(30, 30), channel_count=3, noise_range=200):
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
    for index in range(6):
        rows, columns = np.indices((size, size)) - (0.5 + 0.1 * (-1) ** index) * size
        mask = np.hypot(rows / radii[0], columns / radii[1]) < 1
        image = (rng.integers(0, noise_range, (size, size, channel_count)) + 30 * mask[..., None]).astype(
            np.uint8
        )
        Image.fromarray(image.squeeze()).save(directory / "images" / f"case{index}.png")
        Image.fromarray(mask).save(directory / "labels" / f"case{index}.png")
    return directory


@pytest.fixture
def offline(monkeypatch):
    """An empty cache, and a hub that never answers."""
    release = threading.Event()
    monkeypatch.setattr(encoder_weights, "HUB_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda *_, **__: release.wait())
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: pytest.fail("A download was started."))
    yield
    release.set()


@pytest.fixture
def cached_weights(offline, monkeypatch, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(timm.create_model(DEFAULT_ENCODER).state_dict(), path)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_: str(path))
    return path


@pytest.mark.parametrize(
    ("options", "network", "rotation"),
    [
        ({}, "pretrained-unet", 180),
        ({"channel_count": 1}, "pretrained-unet", 25),
        ({"radii": (15, 50)}, "pretrained-unet", 25),
        ({"radii": (4, 4)}, "pretrained-unet", 180),
        ({"radii": (1.5, 1.5)}, "fast-unet", 180),
        ({"noise_range": 10}, "fast-unet", 180),
        ({"size": 96, "radii": (20, 20)}, "fast-unet", 180),
    ],
    ids=["colour", "grey", "always horizontal", "thin class", "dots", "found by a threshold", "small image"],
)
def test_planner_chooses_encoder_and_rotation_from_data(cached_weights, tmp_path, options, network, rotation):
    recipe = freqseg.plan_training(write_images(tmp_path / "data", **options), steps=1)
    assert (recipe.network.name, recipe.augment.rotation) == (network, rotation)
    if network == "pretrained-unet":
        is_thin = options.get("radii") == (4, 4)
        assert (recipe.data.patch == [192, 192]) != is_thin
        assert set(recipe.data.normalise) == {"flatten" if is_thin else "z-score"}


def test_bright_field_tiles_keep_their_contrast(cached_weights, tmp_path):
    data, rng = write_images(tmp_path / "data"), np.random.default_rng(0)
    for path in (data / "images").iterdir():
        mask = np.kron(rng.random((32, 32)) < 0.1, np.ones((6, 6), bool))
        image = rng.integers(120, 250, (192, 192, 3)) - 10 * mask[..., None]
        Image.fromarray(image.astype(np.uint8)).save(path)
        Image.fromarray(mask).save(data / "labels" / path.name)
    assert freqseg.plan_training(data, steps=1).data.normalise == ["relative"] * 3


def test_default_falls_back_without_network_but_named_encoder_does_not(offline, tmp_path):
    data = write_images(tmp_path / "data")
    with pytest.warns(FreqsegWarning, match="network.weights=PATH"):
        assert freqseg.plan_training(data, steps=1).network.name == "fast-unet"
    with pytest.raises(FreqsegError, match=f"{SMALL_ENCODER} are not cached"):
        freqseg.plan_training(data, steps=1, settings={"network.encoder": SMALL_ENCODER})


def test_local_weights_are_fine_tuned_and_stored_whole(offline, tmp_path):
    data, weights = (
        write_images(tmp_path / "data", 64, (12, 12)),
        timm.create_model(SMALL_ENCODER).state_dict(),
    )
    path = tmp_path / f"{SMALL_ENCODER}.safetensors"
    save_file(weights, path)
    settings = {"network.encoder": SMALL_ENCODER, "network.weights": str(tmp_path), "data.batch": 2}
    model = freqseg.train(data, tmp_path / "run", steps=2, settings=settings, report=False)
    path.unlink()
    change = (
        load_file(tmp_path / "run" / "model.safetensors")["encoder.conv_stem.weight"]
        - weights["conv_stem.weight"]
    )
    assert 0 < change.abs().max() < 3e-3  # Two AdamW steps at a rate of at most 1e-3.
    scan = data / "images" / "case0.png"
    np.testing.assert_array_equal(
        freqseg.load(tmp_path / "run").predict(scan).probabilities(), model.predict(scan).probabilities()
    )


@pytest.mark.parametrize(
    ("file_name", "encoder", "message"),
    [
        ("model.safetensors", "resnet18.a1_in1k", "does not hold the weights"),
        ("model.pth", SMALL_ENCODER, "Pickled weights"),
        ("model.safetensors", "no_such_model", "not a timm model"),
        ("model.safetensors", "test_vit.r160_in1k", "not supported"),
    ],
)
def test_unsuitable_encoder_or_weights_are_rejected(offline, tmp_path, file_name, encoder, message):
    save_file({"conv1.weight": torch.zeros(64, 3, 7, 7)}, tmp_path / file_name)
    settings = {"network.encoder": encoder, "network.weights": str(tmp_path / file_name)}
    with pytest.raises(FreqsegError, match=message):
        freqseg.plan_training(write_images(tmp_path / "data", 64, (12, 12)), steps=1, settings=settings)


def test_stored_metadata_cannot_name_a_download():
    with pytest.raises(ValueError, match="encoder"):
        NetworkSpec(name="pretrained-unet", dims=2, in_channels=3, classes=2, encoder="hf-hub:someone/model")


def test_default_weights_are_found_by_name():
    try:
        path = encoder_weights.find_encoder_weights(DEFAULT_ENCODER)
    except encoder_weights.WeightsUnavailableError:
        pytest.skip("needs Hugging Face or its cache")
    assert load_file(path)["conv_stem.weight"].shape == (32, 3, 3, 3)
