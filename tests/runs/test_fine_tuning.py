"""`train(init=...)`: what the new run keeps of its base model, and what it reports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import freqseg
from freqseg import FreqsegError, FreqsegWarning
from freqseg.data.labels import IGNORE_INDEX, LabelSpec, Region
from freqseg.data.synthetic import write_sites
from freqseg.inference.digests import compute_model_hash
from freqseg.runs.base_classes import fill_unlabelled_classes
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback
from freqseg.runs.held_out import find_held_out_cases

from .test_labels import NESTED, compute_dice, create_scan, train, write_dataset

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")

STORED = Path(__file__).parents[1] / "stored"
STORED_MODELS = [STORED / "format-1", *sorted((STORED / "version-0.1.0/networks").iterdir())]
RINGS = {"ring": 1, "rim": 2}
# A rate at which the weights stay those of the base model.
NEGLIGIBLE_RATE = {"optimizer.name": "adam", "optimizer.learning_rate": 1e-12}


def fine_tune(data, out, base, steps=1, settings=None, **options):
    options |= {"settings": {"data.batch": 4} | (settings or {}), "report": options.get("report", False)}
    return freqseg.train(data, out, init=base, steps=steps, device="cpu", **options)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_record(run):
    return RunDirectory(run).read_record()


def drop_centre(label):
    return label % 4


@pytest.fixture(scope="module")
def base_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("base-data"), RINGS, range(6), drop_centre)


@pytest.fixture(scope="module")
def base_run(base_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("base") / "run"
    train(base_data, out, steps=60)
    return out


@pytest.fixture(scope="module")
def three_cases(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("three"), RINGS, range(10, 13), drop_centre)


def test_three_cases_all_train_and_base_run_is_kept(base_run, three_cases, tmp_path):
    files, base = read_files(base_run), freqseg.load(base_run)
    with pytest.warns(FreqsegWarning, match="too few cases"):
        model = fine_tune(three_cases, tmp_path, base_run, report=True)
    for name in ("network", "preprocessing", "labels", "decoding"):
        assert getattr(model.metadata, name) == getattr(base.metadata, name)
    assert (model.metadata.calibration.sample_count, model.metadata.validation) == (3, None)
    record = read_record(tmp_path)
    assert (len(record.cases), record.validation, record.parent) == (3, [], compute_model_hash(base))
    assert record.parent in (tmp_path / "report.html").read_text()
    assert not any(str(base_run.parent).encode() in content for content in read_files(tmp_path).values())
    assert read_files(base_run) == files
    assert freqseg.plan_training(three_cases, init=base_run).train.minutes == 1


def test_weights_are_averaged_with_base_once_also_after_resuming(
    base_run, three_cases, tmp_path, step_recorder
):
    base = freqseg.load(base_run)
    trained = fine_tune(three_cases, tmp_path / "a", base_run, 3, settings={"finetune.base_fraction": 0.0})
    options = {"steps": 3, "settings": {"finetune.base_fraction": 0.25}, "resume": True}
    for _ in range(2):  # after step 2, and after the last step
        with pytest.raises(KeyboardInterrupt):
            callback = step_recorder(1 if (tmp_path / "b").exists() else 2)
            fine_tune(three_cases, tmp_path / "b", base_run, callback=callback, **options)
    for other_base in (None, tmp_path / "a"):
        with pytest.raises(FreqsegError, match="the model of --from was"):
            fine_tune(three_cases, tmp_path / "b", other_base, **options)
    actual = fine_tune(three_cases, tmp_path / "b", base_run, **options).network.state_dict()
    assert not torch.equal(trained.network.head.weight, base.network.head.weight)
    for name, initial in base.network.state_dict().items():
        if initial.is_floating_point():
            expected = 0.25 * initial + 0.75 * trained.network.state_dict()[name]
            torch.testing.assert_close(actual[name], expected)


def test_scores_before_and_after_use_renumbered_held_out_cases(base_run, tmp_path):
    swap_values = lambda label: np.uint8([0, 2, 1, 0, 0])[label]  # noqa: E731
    data = write_dataset(tmp_path / "data", {"Rim": 1, "Ring": 2}, range(10, 16), swap_values)
    model = fine_tune(data, tmp_path / "run", base_run, report=True)
    assert model.metadata.labels == freqseg.load(base_run).metadata.labels
    (case,) = find_held_out_cases(tmp_path / "run")
    assert dict(case.merge) == {1: 2, 2: 1}
    _, label = create_scan(int(case.name.removeprefix("case")))
    for run, file in ((base_run, "validation-before.json"), (tmp_path / "run", "validation.json")):
        mask = freqseg.load(run).predict(case.scan.paths[0]).array
        expected = np.mean([compute_dice(mask == value, label == value) for value in (1, 2)])
        assert expected > 0.8
        assert json.loads((tmp_path / "run" / file).read_text())["mean"]["dice"] == pytest.approx(expected)
    assert "Dice before" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("has_image_digests", [True, False])
def test_cases_that_base_trained_on_are_not_held_out(base_run, base_data, tmp_path, has_image_digests):
    base = shutil.copytree(base_run, tmp_path / "base")
    if not has_image_digests:  # as version 0.1.0 wrote it
        content = json.loads((base / "run.json").read_text())
        (base / "run.json").write_text(
            json.dumps({k: v for k, v in content.items() if k != "trained_images"})
        )
    rows = [f"{base_data}/images/case{i}.png,{base_data}/labels/case{i}.png,val" for i in range(6)]
    extra = write_dataset(tmp_path / "extra", RINGS, [20], drop_centre)
    rows.append(f"{extra}/images/case20.png,{extra}/labels/case20.png,train")
    (tmp_path / "cases.csv").write_text("\n".join(["image,label,split", *rows]))
    with pytest.warns(FreqsegWarning, match="used for training instead of validation"):
        fine_tune(tmp_path / "cases.csv", tmp_path / "run", base)
    assert read_record(tmp_path / "run").validation == read_record(base).validation


def test_cases_of_an_ancestor_are_not_held_out(base_run, base_data, three_cases, tmp_path):
    fine_tune(three_cases, tmp_path / "child", base_run)
    fine_tune(base_data, tmp_path / "grandchild", tmp_path / "child")
    assert not read_record(tmp_path / "grandchild").validation
    with pytest.raises(FreqsegError, match="no fold can hold them out"):
        fine_tune(base_data, tmp_path / "folds", tmp_path / "child", folds=2)


def test_folds_score_every_case_before_and_after(base_run, three_cases, tmp_path):
    fine_tune(three_cases, tmp_path / "folds", base_run, folds=3)
    for file in ("validation-before.json", "validation.json"):
        assert len(json.loads((tmp_path / "folds" / file).read_text())["cases"]) == 3
    with pytest.raises(FreqsegError, match="Start from one fold"):
        fine_tune(three_cases, tmp_path / "run", tmp_path / "folds")


def test_new_class_is_learned_and_unlabelled_classes_are_retained(base_run, tmp_path):
    data = write_dataset(tmp_path / "data", {"centre": 1}, range(10, 13), lambda label: label == 4)
    model = fine_tune(data, tmp_path / "run", base_run, steps=60)
    assert model.metadata.labels.class_values == {"background": [0], "ring": [1], "rim": [2], "centre": [3]}
    assert model.metadata.training.sizes.keys() == {1, 2, 3}
    image, label = create_scan(30)
    mask = freqseg.load(tmp_path / "run").predict(image).array
    assert min(compute_dice(mask == a, label == b) for a, b in ((1, 1), (2, 2), (3, 4))) > 0.8


def test_renamed_class_is_not_added_as_a_duplicate(base_run, tmp_path):
    data = write_dataset(tmp_path / "data", {"ring": 1, "edge": 2}, range(10, 13), drop_centre)
    with pytest.raises(FreqsegError, match='--map "edge=rim"'):
        fine_tune(data, tmp_path / "run", base_run)
    model = fine_tune(data, tmp_path / "run", base_run, label_mapping={"edge": "rim"})
    assert model.metadata.labels.class_names == ("background", "ring", "rim")


def test_region_is_appended_and_base_regions_keep_their_order(base_run, tmp_path):
    regions = {"core": [1], "whole": [1, 2]}
    merge_centre = lambda label: np.where(label == 4, 1, label)  # noqa: E731
    base = train(write_dataset(tmp_path / "old", regions, range(3), merge_centre), tmp_path / "base")
    data = write_dataset(tmp_path / "new", NESTED, range(10, 13))
    model = fine_tune(data, tmp_path / "run", base, settings=NEGLIGIBLE_RATE)
    assert model.metadata.labels.class_values == {
        "background": [0],
        "core": [1, 4],
        "whole": [1, 2, 4],
        "centre": [4],
    }
    torch.testing.assert_close(model.network.head.weight[:, :2], base.network.head.weight)
    with pytest.raises(FreqsegError, match="one class for each voxel"):
        fine_tune(data, tmp_path / "exclusive", base_run)


def test_fill_unlabelled_classes_prefers_reference():
    exclusive = LabelSpec((0, 5, 9), ("background", "a", "b"))
    reference, predicted = np.uint8([0, 0, 0, 1, IGNORE_INDEX]), np.uint8([0, 1, 2, 2, 2])
    assert fill_unlabelled_classes(reference, predicted, exclusive, [9]).tolist() == [
        0,
        0,
        2,
        1,
        IGNORE_INDEX,
    ]
    nested = LabelSpec(
        (0, 5, 9), ("background", "a", "a + b"), regions=(Region("a", (5, 9)), Region("b", (9,)))
    )
    assert fill_unlabelled_classes(reference, predicted, nested, [9]).tolist() == [0, 0, 0, 2, IGNORE_INDEX]


@pytest.fixture(scope="module")
def stored_model_data(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("stored"), 1, seed=0, shape=(12, 12, 8))["source"]


@pytest.mark.parametrize("stored", STORED_MODELS, ids=lambda path: path.name)
def test_class_is_added_to_model_files_of_each_release(stored, stored_model_data, tmp_path):
    (tmp_path / "base").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(stored / name, tmp_path / "base")
    options = {"label_mapping": {1: 7}, "settings": {"data.batch": 2}}
    fine_tune(stored_model_data, tmp_path / "run", tmp_path / "base", **options)
    actual, expected = freqseg.load(tmp_path / "run").metadata, freqseg.load(stored).metadata
    assert actual.labels.values == (0, 7, 2)
    assert (actual.preprocessing, actual.decoding.window) == (
        expected.preprocessing,
        expected.decoding.window,
    )


def test_custom_network_gains_a_class_only_from_a_factory(base_data, three_cases, tmp_path):
    def create_network(classes):
        return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, classes, 1))

    base = train(base_data, tmp_path / "base", network=create_network)
    with pytest.raises(FreqsegError, match="pass it as network="):
        fine_tune(three_cases, tmp_path / "a", tmp_path / "base")
    assert fine_tune(three_cases, tmp_path / "a", base).metadata.network == base.metadata.network
    data = write_dataset(tmp_path / "data", RINGS | {"centre": 4}, range(10, 13))
    with pytest.raises(FreqsegError, match="Cannot add the class centre"):
        fine_tune(data, tmp_path / "b", base)
    model = fine_tune(
        data, tmp_path / "b", tmp_path / "base", network=create_network, settings=NEGLIGIBLE_RATE
    )
    torch.testing.assert_close(model.network[2].weight[:3], base.network[2].weight)


@pytest.mark.parametrize(
    "options",
    [{"settings": {"network.width": 2.0}}, {"settings": {"data.normalise": "ct"}}, {"recipe": "lrfs-unet"}],
)
def test_settings_that_change_the_model_are_rejected(base_run, three_cases, tmp_path, options):
    with pytest.raises(FreqsegError, match="keeps the base model's network and preprocessing"):
        fine_tune(three_cases, tmp_path / "run", base_run, **options)
    assert not (tmp_path / "run").exists()


def test_recipe_of_base_run_is_accepted(base_run, three_cases):
    assert (
        freqseg.plan_training(three_cases, init=base_run, recipe=base_run / "recipe.toml").train.steps == 60
    )


def test_output_within_base_run_is_rejected(base_run, three_cases):
    for out in (base_run, base_run / "child"):
        with pytest.raises(FreqsegError, match="never modified"):
            fine_tune(three_cases, out, base_run, resume=True)


def test_2d_images_are_rejected_for_3d_model(three_cases, tmp_path):
    with pytest.raises(FreqsegError, match="the base model is 3-D"):
        fine_tune(three_cases, tmp_path / "run", STORED / "format-1")


def test_channels_are_matched_by_name_and_count(tmp_path):
    def write_channels(name, channel_names):
        directory = write_dataset(tmp_path / name, RINGS, range(3), drop_centre)
        for path in list((directory / "images").iterdir()):
            for index in range(len(channel_names)):
                shutil.copy(path, path.with_stem(f"{path.stem}_{index:04}"))
            path.unlink()
        metadata = {"labels": {"background": 0, **RINGS}, "channel_names": dict(enumerate(channel_names))}
        (directory / "dataset.json").write_text(json.dumps(metadata))
        return directory

    base = train(write_channels("old", ["T2", "ADC"]), tmp_path / "base")
    plans = []
    callback = type("PlanRecorder", (TrainingCallback,), {"on_plan": staticmethod(plans.append)})()
    model = fine_tune(write_channels("swapped", ["adc", "t2"]), tmp_path / "run", base, callback=callback)
    assert model.metadata.channel_names == ("T2", "ADC")
    assert {case.channel_order for case in plans[0].analysis.training} == {(1, 0)}
    for name, channel_names in (("renamed", ["T1", "ADC"]), ("fewer", ["T2"])):
        with pytest.raises(FreqsegError, match="has T2, ADC"):
            fine_tune(write_channels(name, channel_names), tmp_path / "rejected", base)


def test_pretrained_encoder_is_not_looked_up_again(base_data, three_cases, tmp_path, monkeypatch):
    import timm

    encoder = "test_efficientnet.r160_in1k"
    save_file(timm.create_model(encoder).state_dict(), tmp_path / "weights.safetensors")
    settings = {"network.encoder": encoder, "network.weights": str(tmp_path / "weights.safetensors")}
    base = train(base_data, tmp_path / "base", settings=settings | {"data.patch": [64, 64]})
    (tmp_path / "weights.safetensors").unlink()
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: pytest.fail("A lookup started."))
    model = fine_tune(three_cases, tmp_path / "run", base)
    change = model.network.encoder.conv_stem.weight - base.network.encoder.conv_stem.weight
    assert 0 < change.abs().max() < 1e-3


def test_training_summary_covers_both_sites(small_run, small_sites, tmp_path):
    base = freqseg.load(small_run)
    scans = {name: min((site / "images").iterdir()) for name, site in small_sites.items()}
    shifts = {name: base.predict(scan).trust.shift for name, scan in scans.items()}
    site = max(shifts, key=shifts.get)
    model = fine_tune(small_sites[site], tmp_path, base)
    assert shifts[site] > 1
    assert model.predict(scans[site]).trust.shift < 1
    assert model.predict(scans["source"]).trust.shift < 1
