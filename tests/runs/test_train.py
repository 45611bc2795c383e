import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

import freqseg
from freqseg import FreqsegError
from freqseg.runs.directory import RunDirectory
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.settings import BUILT_IN_RECIPES
from freqseg.runs.train import train

SMALL_BATCH = {"data.batch": 2}


def read_log(run):
    with (run / "log.csv").open() as file:
        return list(csv.DictReader(file))


def write_raster_dataset(directory, case_count, size, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((size, size + size // 4)) / size
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for case in range(case_count):
        row, column = rng.uniform(0.3, 0.7, 2)
        disc = np.hypot(rows - row, columns - column) < 0.2
        colours = rng.normal(90, 8, (*disc.shape, 3)) + disc[..., None] * [0, 60, 0]
        Image.fromarray(colours.astype(np.uint8)).save(directory / "images" / f"p{case}.jpg")
        Image.fromarray(disc.astype(np.uint8) * 205).save(directory / "labels" / f"p{case}_mask.png")
    return directory


def test_rgb_images_of_another_size_get_the_original_label_values(tmp_path):
    model = train(
        write_raster_dataset(tmp_path / "source", 5, 32, 0), tmp_path / "run", steps=80, settings=SMALL_BATCH
    )
    freqseg.predict(model, write_raster_dataset(tmp_path / "other", 2, 96, 1) / "images", tmp_path / "masks")
    mask = np.asarray(Image.open(tmp_path / "masks" / "p0.png"))
    assert mask.shape == (96, 120)
    assert np.unique(mask).tolist() == [0, 205]
    assert freqseg.evaluate(tmp_path / "masks", tmp_path / "other" / "labels").mean.dice > 0.8


def test_nnunet_layout_with_two_channels_and_ignore_label(tmp_path):
    rng = np.random.default_rng(0)
    for subdirectory in ("imagesTr", "labelsTr"):
        (tmp_path / subdirectory).mkdir()
    truth = np.zeros((16, 16, 16), np.uint8)
    truth[4:12, 4:12, 4:12] = 1
    label = truth.copy()
    label[:, :2] = 2
    for case in range(3):
        nib.Nifti1Image(label, np.eye(4)).to_filename(tmp_path / "labelsTr" / f"c_{case}.nii")
        for channel in range(2):
            voxels = rng.normal(channel * 5 * truth).astype(np.float32)
            nib.Nifti1Image(voxels, np.eye(4)).to_filename(
                tmp_path / "imagesTr" / f"c_{case}_000{channel}.nii"
            )
    metadata = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "cube": 1, "ignore": 2}}
    (tmp_path / "dataset.json").write_text(json.dumps(metadata))
    model = train(tmp_path, tmp_path / "run", steps=80, settings=SMALL_BATCH)
    assert model.metadata.labels.values == (0, 1)
    results = freqseg.predict(model, tmp_path / "imagesTr", tmp_path / "masks")
    assert [result.mask.name for result in results] == ["c_0.nii", "c_1.nii", "c_2.nii"]
    assert json.loads((tmp_path / "run" / "validation.json").read_text())["mean"]["dice"] > 0.7


def test_fourier_loss_alone_trains_and_lrfs_logs_both_kappas(small_sites, tmp_path):
    options = {"loss": {"dice": 0, "cross_entropy": 0, "fourier": 1, "lrfs": 1e-3}}
    options |= {"fourier": {"band": "low", "divisor": 2}, "lrfs.start": 0.5}
    train(small_sites["source"], tmp_path, steps=40, settings=SMALL_BATCH | options)
    rows = read_log(tmp_path)
    assert not {"dice", "cross_entropy"} & rows[0].keys()
    first, last = (np.mean([float(row["fourier"]) for row in chunk]) for chunk in (rows[:5], rows[-5:]))
    assert last < 0.7 * first
    assert not rows[0]["lrfs"]
    assert float(rows[-1]["kappa_mid"]) > 0 < float(rows[-1]["kappa_high"])
    assert float(rows[-1]["loss"]) == pytest.approx(float(rows[-1]["fourier"]) + float(rows[-1]["lrfs"]))


@pytest.mark.parametrize("recipe", BUILT_IN_RECIPES)
def test_built_in_recipe_trains_loads_and_predicts(recipe, small_sites, tmp_path):
    options = {"network.width": 0.125, "data.patch": [64, 64], "data.spacing": [1.0, 1.0], "loss.lrfs": 1e-4}
    train(small_sites["source"], tmp_path, steps=2, recipe=recipe, settings=SMALL_BATCH | options)
    scan = next((small_sites["noisy"] / "images").iterdir())
    assert freqseg.load(tmp_path).predict(scan).shape == nib.load(scan).shape
    assert float(read_log(tmp_path)[-1]["kappa_mid"]) >= 0


def test_stored_recipe_reproduces_weights_independently_of_held_out_cases(small_sites, tmp_path):
    data = shutil.copytree(small_sites["source"], tmp_path / "data")
    rng_state = torch.get_rng_state()
    train(data, tmp_path / "a", steps=3, seed=4, settings=SMALL_BATCH, device="cpu")
    assert torch.equal(torch.get_rng_state(), rng_state)
    (name,) = json.loads((tmp_path / "a" / "run.json").read_text())["validation"]
    (path,) = (data / "images").glob(f"{name}.*")
    image = nib.load(path)
    nib.Nifti1Image(image.get_fdata() ** 2, image.affine).to_filename(path)
    train(data, tmp_path / "b", recipe=tmp_path / "a" / "recipe.toml", device="cpu")
    first, second = (freqseg.load(tmp_path / run) for run in "ab")
    assert first.metadata.preprocessing == second.metadata.preprocessing
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data.patch": [8, 31, 32], "network.strides": [[1, 2, 2]]}, "multiples of"),
        ({"data.dims": 2, "data.patch": [8, 32, 32]}, "needs 2 values"),
        ({"network.widths": [8], "network.strides": [[1, 2, 2], [2, 2, 2]]}, "one stride"),
        ({"loss": {"dice": 0, "cross_entropy": 0, "fourier": 0}}, "no loss"),
        ({"loss.fourier": 1, "fourier.band": "middle"}, "middle"),
        ({"loss.lrfs": 1, "lrfs.layer": "encoder.9"}, "encoder.1"),
        ({"predict.single_part": [7]}, "the classes are"),
    ],
)
def test_invalid_recipe_is_rejected_and_leaves_no_directory(small_sites, tmp_path, options, message):
    with pytest.raises(FreqsegError, match=message):
        train(small_sites["source"], tmp_path / "run", steps=1, settings=options)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_step_does_not_synchronise(small_sites, tmp_path, monkeypatch):
    from freqseg.training.trainer import Trainer

    run_step = Trainer.run_step

    def run_step_without_sync(self, index, progress):
        torch.cuda.set_sync_debug_mode("error" if index > 2 else "default")
        try:
            return run_step(self, index, progress)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "run_step", run_step_without_sync)
    model = train(small_sites["source"], tmp_path, steps=150, settings=SMALL_BATCH)
    assert model.device.type == "cuda"
    assert json.loads((tmp_path / "validation.json").read_text())["mean"]["dice"] > 0.4


def test_planned_recipe_is_the_one_that_train_uses(small_sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = freqseg.plan_training(small_sites["source"], steps=1, settings=SMALL_BATCH)
    assert not list(tmp_path.iterdir())
    train(small_sites["source"], "a", steps=1, settings=SMALL_BATCH)
    train(small_sites["source"], "b", recipe=recipe)
    assert [RunDirectory(tmp_path / name).read_record().recipe for name in "ab"] == [recipe, recipe]


def test_several_datasets_are_pooled_and_mapped(small_sites, tmp_path):
    sites = [small_sites["source"], str(small_sites["noisy"])]
    model = freqseg.train(sites, tmp_path, steps=1, settings=SMALL_BATCH, label_mapping={2: 1}, report=False)
    record = RunDirectory(tmp_path).read_record()
    assert len(record.cases) == 10
    assert model.metadata.labels.values == (0, 1)
    assert [case.name for case in find_held_out_cases(tmp_path)] == record.validation
    with pytest.raises(FreqsegError, match="given twice"):
        train([sites[0], sites[0]], tmp_path / "other")
