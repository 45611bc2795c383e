import json

import numpy as np
import pytest
import torch

import freqseg
from freqseg.errors import FreqsegError, FreqsegWarning

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"class_name": "liver"}, {"class_name": "spleen"}, "classes are .*liver.*spleen"),
        ({"channel_names": ("T1", "T2")}, {"channel_names": ("T2", "T1")}, "channels are"),
        ({}, {"channel_names": ("T1", "T2")}, "1 and 2 channels"),
    ],
)
def test_members_with_other_classes_or_channels_are_rejected(
    create_model, save_model, tmp_path, first, second, message
):
    runs = [
        save_model(create_model(**options), tmp_path / name)
        for name, options in (("a", first), ("b", second))
    ]
    with pytest.raises(FreqsegError, match=message):
        freqseg.load(*runs)


def test_names_match_regardless_of_case_and_placeholders(create_model, save_model, tmp_path, model):
    runs = [
        save_model(create_model(class_name=n), tmp_path / f"run{i}")
        for i, n in enumerate(("1", "Liver", "liver"))
    ]
    assert freqseg.load(*runs, network=model.network).metadata.labels.names[1].lower() == "liver"


@pytest.mark.parametrize(("size", "is_flagged"), [(4, True), (8, False)])
def test_flag_and_mask_are_independent_of_run_order(
    create_model, save_model, write_scan, tmp_path, size, is_flagged
):
    models = [create_model(min_area=area, single_part=(1,)) for area in (50, 150)]
    runs = [save_model(model, tmp_path / name) for model, name in zip(models, "ab", strict=True)]
    write_scan(tmp_path / "scan.png", size=size)
    assert models[1].predict(tmp_path / "scan.png").trust.flagged
    forward, backward = (
        freqseg.load(*order, network=type(models[0].network)).predict(tmp_path / "scan.png")
        for order in (runs, runs[::-1])
    )
    assert forward.trust == backward.trust
    assert forward.trust.flagged == is_flagged
    np.testing.assert_array_equal(forward.probabilities(), backward.probabilities())


def test_folds_are_averaged_and_network_instance_is_copied(create_model, save_model, write_scan, tmp_path):
    models, template = (create_model(), create_model()), create_model().network
    models[1].network.weight.data[1] = -1
    template.weight.data.zero_()
    for index, model in enumerate(models):
        save_model(model, tmp_path / f"fold-{index}")
    (tmp_path / "folds.json").write_text(json.dumps({"format_version": 1, "fold_count": 2}))
    expected = 0.5 * (torch.tensor([10.0, -1])[:, None] * torch.tensor([-1, 1])).sigmoid().sum(0).numpy()
    mask = write_scan(tmp_path / "scan.png")
    actual = freqseg.load(tmp_path, network=template).predict(tmp_path / "scan.png").probabilities()
    np.testing.assert_allclose(actual[1], expected[mask], atol=1e-4)
    assert not template.weight.any()


@pytest.mark.parametrize(
    "wrap_logits",
    [
        lambda logits: (logits[..., ::2, ::2], logits),
        lambda logits: [logits.repeat(1, 3, 1, 1), logits.mean((2, 3)), logits, -logits],
        lambda logits: {"aux": -logits, "out": logits},
    ],
)
def test_full_resolution_logits_are_taken_from_any_container(model, write_scan, tmp_path, wrap_logits):
    expected = write_scan(tmp_path / "scan.png")
    model.network.register_forward_hook(lambda module, inputs, output: wrap_logits(output))
    np.testing.assert_array_equal(model.predict(tmp_path / "scan.png"), expected)


def test_invalid_network_factories_and_outputs_are_explained(model, save_model, write_scan, tmp_path):
    save_model(model, tmp_path)
    with pytest.raises(FreqsegError, match="'depth'"):
        freqseg.load(tmp_path, network=lambda classes, depth: None)
    with pytest.raises(FreqsegError, match="network that was trained"):
        freqseg.load(tmp_path, network=lambda in_channels, classes: torch.nn.Conv2d(in_channels, classes, 3))
    write_scan(tmp_path / "scan.png")
    model.network.register_forward_hook(lambda module, inputs, output: output[:, :1])
    with pytest.raises(FreqsegError, match=r"shape \(1, 2, 32, 32\)"):
        model.predict(tmp_path / "scan.png")


def test_unfinished_run_and_trust_reasons_are_python_warnings(model, save_model, write_scan, tmp_path):
    save_model(model, tmp_path, is_finished=False)
    with pytest.warns(FreqsegWarning, match="stopped early"):
        loaded = freqseg.load(tmp_path, network=model.network)
    loaded.network.weight.data /= 100
    write_scan(tmp_path / "scan.png")
    with pytest.warns(FreqsegWarning, match="scan.png: The expected Dice is under") as caught:
        loaded.predict(tmp_path / "scan.png")
    assert [warning.filename for warning in caught] == [__file__]
