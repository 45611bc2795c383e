"""Training and prediction with overlapping regions, and with data sets that label different classes."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import freqseg
from freqseg.data.labels import IGNORE_INDEX
from freqseg.data.layouts import find_dataset
from freqseg.data.pooling import pool_datasets
from freqseg.errors import FreqsegError
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.recipe import Split

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")

ROWS, COLUMNS = np.indices((32, 32))
# The order of the values differs from that of the nesting, as in BraTS.
NESTED = {"whole": [1, 2, 4], "core": [1, 4], "centre": 4}
SETTINGS = {"data.batch": 4, "data.patch": [32, 32], "data.normalise": "z-score", "augment.frames": 0}


def create_scan(seed):
    """Return an image, and a label of three concentric discs: 2 around 1 around 4."""
    rng = np.random.default_rng(seed)
    distance = np.hypot(ROWS - rng.uniform(13, 18), COLUMNS - rng.uniform(13, 18))
    depth = sum(distance < radius for radius in (12, 8, 4))
    image = np.array([20, 200, 90, 160])[depth] + rng.normal(0, 4, depth.shape)
    return image.astype(np.uint8), np.uint8([0, 2, 1, 4])[depth]


def write_dataset(directory, labels, seeds, convert_label=lambda label: label):
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
    for seed in seeds:
        image, label = create_scan(seed)
        Image.fromarray(image).save(directory / "images" / f"case{seed}.png")
        Image.fromarray(np.uint8(convert_label(label))).save(directory / "labels" / f"case{seed}.png")
    (directory / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **labels}}))
    return directory


def train(data, directory, steps=1, settings=None, **options):
    settings = SETTINGS | (settings or {})
    return freqseg.train(
        data, directory, steps=steps, settings=settings, device="cpu", report=False, **options
    )


def compute_dice(actual, expected):
    return 2 * (actual & expected).sum() / (actual.sum() + expected.sum())


@pytest.fixture(scope="module")
def nested_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("nested"), NESTED, range(10))


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    root = tmp_path_factory.mktemp("halves")
    return [
        write_dataset(root / "first", {"rim": 1}, range(5), lambda label: label == 2),
        write_dataset(root / "second", {"centre": 1}, range(5, 10), lambda label: label == 4),
    ]


@pytest.fixture(scope="module")
def nested_run(nested_data, tmp_path_factory):
    train(nested_data, directory := tmp_path_factory.mktemp("runs") / "nested", 60)
    return directory


@pytest.fixture(scope="module")
def partial_run(halves, tmp_path_factory):
    train(halves, directory := tmp_path_factory.mktemp("runs") / "partial", 60)
    return directory


def test_nested_regions_are_learned_in_the_values_of_the_dataset(nested_run):
    image, label = create_scan(99)
    prediction = freqseg.load(nested_run, device="cpu").predict(image)
    assert np.unique(prediction.array).tolist() == [0, 1, 2, 4]
    for probabilities, (name, values) in zip(prediction.probabilities(), NESTED.items(), strict=True):
        expected = np.isin(label, values)
        assert compute_dice(prediction.select_class(name), expected) > 0.85
        assert compute_dice(probabilities > 0.5, expected) > 0.85
    with pytest.raises(FreqsegError, match="no class 'rim'"):
        prediction.select_class("rim")


def test_planner_and_trust_measure_whole_regions(nested_run):
    metadata = freqseg.load(nested_run, device="cpu").metadata
    # The rings between the discs are neither compact nor of these areas.
    assert metadata.decoding.single_part == (1, 2, 3)
    areas = [size.typical for size in metadata.training.sizes.values()]
    assert areas == pytest.approx([np.pi * radius**2 for radius in (12, 8, 4)], rel=0.05)


def test_slight_overlap_does_not_count_as_a_thin_class(tmp_path):
    label = np.zeros((32, 32), np.uint8)
    label[6:26, 4:16], label[6:26, 16], label[6:26, 17:29] = 1, 3, 2
    data = write_dataset(tmp_path, {"a": [1, 3], "b": [2, 3]}, range(2), lambda _: label)
    analysis = DatasetAnalysis.from_dataset(find_dataset(data), Split(validation=0.0), 0)
    assert np.sort(analysis.fingerprint.thickness[:, 1:]).tolist() == [[13, 20]] * 2


def test_each_half_teaches_its_class_without_penalising_the_other(partial_run):
    model, (image, label) = freqseg.load(partial_run, device="cpu"), create_scan(99)
    prediction = model.predict(image)
    for name, value in (("rim", 2), ("centre", 4)):
        assert compute_dice(prediction.select_class(name), label == value) > 0.85
    assert [size.presence for size in model.metadata.training.sizes.values()] == ["always"] * 2
    assert all(case.unlabelled_values for case in find_held_out_cases(partial_run))


def test_classes_of_different_datasets_are_not_taken_for_left_and_right(halves):
    pool = pool_datasets([find_dataset(directory) for directory in halves])
    assert not DatasetAnalysis.from_dataset(pool, Split(validation=0.0), 0).fingerprint.has_lateral_classes


@pytest.mark.parametrize("run_name", ["nested_run", "partial_run"])
def test_report_has_the_sections_that_need_the_model(run_name, request, tmp_path):
    freqseg.report(request.getfixturevalue(run_name)).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Stress test" in page and "centre" in page


def test_region_losses_get_memberships_and_ignored_voxels(tmp_path):
    data = write_dataset(
        tmp_path / "data", NESTED | {"ignore": 5}, range(3), lambda label: np.where(ROWS < 14, 5, label)
    )
    targets = []

    def record_target(logits, target):
        targets.append(target)
        return logits.mean()

    settings = {"loss.fourier": 1, "loss.boundary": 0.01}
    train(data, tmp_path / "run", settings=settings, losses={"custom": (record_target, 1)})
    (target,) = targets
    assert (target.shape, target.dtype) == ((4, 3, 32, 32), torch.float32)
    whole, core, centre = target.unbind(1)
    assert whole.unique().tolist() == [0, 1, IGNORE_INDEX]
    assert torch.equal(whole == IGNORE_INDEX, centre == IGNORE_INDEX)
    assert (whole >= core).all() and (core >= centre).all() and (whole > core).any()


def test_custom_loss_on_partial_labels_equals_the_marginal_loss(halves, tmp_path):
    losses = {"custom": (lambda logits, target: functional.cross_entropy(logits, target[:, 0]), 1)}
    train(halves, tmp_path, 2, losses=losses)
    for row in np.atleast_1d(np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)):
        assert row["custom"] == pytest.approx(row["cross_entropy"], rel=1e-3)


def test_parts_that_cannot_respect_the_labels_are_rejected(nested_data, halves, tmp_path):
    for data in (nested_data, halves):
        with pytest.raises(FreqsegError, match="its own losses"):
            freqseg.plan_training(data, steps=1, settings={"network.name": "bayeseg"}, device="cpu")
    with pytest.raises(FreqsegError, match="activation='sigmoid'"):
        train(nested_data, tmp_path / "loss", losses={"custom": (freqseg.FourierLoss(), 1)})
    with pytest.raises(FreqsegError, match="order of the samples"):
        train(halves, tmp_path / "augment", augment=lambda images, labels: (images[:1], labels[:1]))


def test_regions_are_not_averaged_with_exclusive_classes(nested_run, tmp_path):
    data = write_dataset(tmp_path / "data", {"1": 1, "2": 2, "4": 4}, range(2))
    train(data, tmp_path / "run")
    with pytest.raises(FreqsegError, match="overlapping regions"):
        freqseg.load(nested_run, tmp_path / "run", device="cpu")


def test_onnx_example_removes_islands_of_whole_regions():
    script = Path(__file__).parents[2] / "examples" / "onnx_predict.py"
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    decode_probabilities = runpy.run_path(str(script))["decode_probabilities"]
    probabilities = (0.01 + 0.97 * np.eye(3)[[1, 1, 1, 1, 2, 2, 1, 0, 2]]).T.reshape(3, 1, 1, -1)
    thresholds = {"min_mass_fraction": 0.5, "min_confidence": 0.8, "min_relative_confidence": 0.9}
    indices = decode_probabilities(probabilities, 1, thresholds | {"min_volumes": [[1, 3]]}, [[1, 2], [2]])
    assert indices.ravel().tolist() == [1, 1, 1, 1, 2, 2, 1, 0, 0]
