"""LRFS against the paper's equations, in each of its forms."""

import copy

import pytest
import torch
from torch import nn

from freqseg import LRFS, FreqsegError
from freqseg.regularizers import lrfs as lrfs_module

from .reference import assert_matches_reference, build_network, compute_reference, create_images, record_calls

LAYERS = {"plain": nn.Identity(), "batch norm": nn.BatchNorm2d(4), "dropout": nn.Dropout(0.3)}
parametrize_layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=list(LAYERS))


@parametrize_layers
@pytest.mark.parametrize(
    "options", [{}, {"gradient": "stopped"}, {"scale_free": True}, {"samples": 2}], ids=str
)
def test_penalty_kappa_and_gradient_match_equations(layer, options, monkeypatch):
    monkeypatch.setattr(lrfs_module, "CPU_CHUNK_SIZE", 500)
    model = build_network(copy.deepcopy(layer))
    assert_matches_reference(model, LRFS(model, "encoder", **options), create_images())


def test_3d_input_matches_equations():
    model = build_network(axis_count=3)
    assert_matches_reference(model, LRFS(model, "encoder"), create_images(2, 1, 6, 9, 8))


@parametrize_layers
@pytest.mark.parametrize("encoder_type", ["module", "method", "function"])
def test_encoder_argument_replaces_layer_name(layer, encoder_type):
    model = build_network(copy.deepcopy(layer))
    encoder = {
        "module": model.encoder,
        "method": model.encoder.forward,
        "function": lambda x: model.encoder(x),
    }
    forward = model if encoder_type == "module" else lambda x: (model(x), torch.manual_seed(7))
    assert_matches_reference(model, LRFS(model, encoder=encoder[encoder_type]), create_images(), forward)


def test_features_argument_saves_one_pass():
    model, images = build_network(), create_images()
    expected, calls = compute_reference(model.encoder, images)[0], record_calls(model.encoder[0])
    actual = LRFS(encoder=model.encoder.forward, weight=1)(images, model.encoder(images))
    torch.testing.assert_close(actual, expected)
    assert len(calls) == 3


def test_several_layers_give_the_mean_of_their_penalties():
    model, images = build_network(), create_images()
    lrfs = LRFS(model, ["encoder", "encoder.0"], weight=1)
    model(images)
    expected = (
        compute_reference(model.encoder, images)[0] + compute_reference(model.encoder[0], images)[0]
    ) / 2
    torch.testing.assert_close(lrfs(images), expected)


@pytest.mark.parametrize("samples", [None, 2])
def test_the_main_pass_is_reused_and_the_decoder_is_not_run_again(samples):
    model, images = build_network(), create_images()
    lrfs, encoder_calls, head_calls = (
        LRFS(model, "encoder", samples=samples),
        record_calls(model.encoder),
        record_calls(model.head),
    )
    model(images)
    assert (len(encoder_calls), len(head_calls)) == (1, 1)
    lrfs(images)
    assert (len(encoder_calls), len(head_calls)) == (3, 1)


@pytest.mark.parametrize(("factor", "gradient"), [(1e5, "stopped"), (torch.nan, "both")])
def test_divergence_raises_with_remedy(factor, gradient):
    model = build_network()
    lrfs = LRFS(model, "encoder", gradient=gradient)
    lrfs(create_images())
    model.encoder[-1].weight.data *= factor
    with pytest.raises(FreqsegError, match=r"diverged.*lower the"):
        lrfs(create_images())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "encodr"}, "no layer 'encodr'. Candidates: encoder, .*head"),
        ({}, "layer='a.submodule'"),
        ({"layer": "head.unused"}, "no features at 'head.unused'"),
        ({"layer": "encoder", "gradient": "none"}, "gradient must be"),
        ({"layer": "encoder", "cutoff_mid": 0.9}, "cutoff_mid"),
        ({"layer": "encoder", "samples": 0}, "positive"),
        ({"layer": "encoder", "weight": -1}, "weight must be"),
        ({"layer": "encoder", "reference_high": 0}, "reference_high must be"),
        ({"encoder": torch.sum}, "samples first"),
    ],
)
def test_invalid_options_raise(options, message):
    model = build_network()
    model.head.unused = nn.Identity()
    with pytest.raises(FreqsegError, match=message):
        LRFS(model, **options)(create_images())


def test_singleton_axis_does_not_change_kappa():
    model, images = build_network(), create_images()
    lrfs = LRFS(encoder=lambda volumes: model.encoder(volumes[:, :, 0]), weight=1)
    torch.testing.assert_close(lrfs(images[:, :, None]), compute_reference(model.encoder, images)[0])
