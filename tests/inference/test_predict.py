import json
import shutil
from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import freqseg
from freqseg import FreqsegError
from freqseg.inference import model as model_module

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.fixture(scope="module")
def scan_path(small_sites):
    return min((small_sites["noisy"] / "images").iterdir())


@pytest.fixture
def run_copy(small_run, tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(small_run / name, tmp_path / "model")
    return tmp_path / "model"


def test_prediction_needs_only_metadata_and_weights(run_copy, small_sites, tmp_path):
    freqseg.predict(run_copy, small_sites["noisy"] / "images", tmp_path / "masks")
    assert freqseg.evaluate(tmp_path / "masks", small_sites["noisy"] / "labels").by_class[1].dice > 0.6


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    order=st.sampled_from(list(permutations(range(3)))),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
    suffix=st.sampled_from([".nii", ".nii.gz", ".nrrd", ".mha"]),
    dtype=st.sampled_from([np.int16, np.uint16, np.int32, np.float32, np.float64]),
)
def test_mask_is_independent_of_orientation_format_and_dtype(
    small_model, scan_path, tmp_path_factory, order, signs, suffix, dtype
):
    directory = tmp_path_factory.mktemp("scans")
    original = nib.load(scan_path)
    voxels = original.get_fdata().round().clip(0)
    nib.Nifti1Image(voxels, original.affine).to_filename(directory / "original.nii")
    expected = small_model.predict(directory / "original.nii")
    assert expected.array.any()

    reoriented = nib.Nifti1Image(voxels.astype(dtype), original.affine).as_reoriented(
        np.array([order, signs]).T
    )
    reoriented.to_filename(directory / "reoriented.nii")
    sitk.WriteImage(sitk.ReadImage(directory / "reoriented.nii"), directory / f"scan{suffix}")
    (result,) = freqseg.predict(small_model, directory / f"scan{suffix}", directory / "out")
    sitk.WriteImage(sitk.ReadImage(result.mask), directory / "mask.nii")
    mask = nib.load(directory / "mask.nii")
    assert result.mask.name == f"scan{suffix}"
    assert mask.shape == reoriented.shape
    actual_image, expected_image = map(
        nib.as_closest_canonical, (mask, nib.Nifti1Image(expected.array, expected.affine))
    )
    np.testing.assert_allclose(actual_image.affine, expected_image.affine, atol=1e-3)
    np.testing.assert_array_equal(actual_image.get_fdata(), expected_image.get_fdata())


def test_probabilities_agree_with_the_mask(small_model, scan_path, tmp_path):
    freqseg.predict(small_model, scan_path, tmp_path, probabilities=True)
    probabilities = nib.load(tmp_path / "probabilities" / scan_path.name).get_fdata()
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-4)
    np.testing.assert_array_equal(probabilities.argmax(-1), nib.load(tmp_path / scan_path.name).get_fdata())


def test_ensemble_averages_probabilities(small_run, small_sites, scan_path, tmp_path):
    options = {"data.batch": 2, "data.spacing": [8.0, 4.0, 4.0], "predict.single_part": []}
    other = freqseg.train(small_sites["source"], tmp_path, steps=2, settings=options, report=False)
    individual = [model.predict(scan_path).probabilities() for model in (other, freqseg.load(small_run))]
    averaged = freqseg.load(tmp_path, small_run).predict(scan_path).probabilities()
    assert np.abs(averaged - np.mean(individual, 0)).mean() < 0.25 * np.abs(averaged - individual[0]).mean()


def test_damaged_file_does_not_stop_other_scans(small_model, scan_path, tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(scan_path.read_bytes()[:400])
    failed, succeeded = freqseg.predict(small_model, [tmp_path / "a.nii.gz", scan_path], tmp_path / "out")
    assert "a.nii.gz" in failed.error
    assert succeeded.mask.exists()


def test_same_name_in_two_directories_gives_two_masks(small_model, scan_path, tmp_path):
    for directory in ("monday", "friday"):
        (tmp_path / directory).mkdir()
        shutil.copy(scan_path, tmp_path / directory / "t2.nii.gz")
    results = freqseg.predict(small_model, [tmp_path / "monday", tmp_path / "friday"], tmp_path / "out")
    assert [result.mask for result in results] == [
        tmp_path / "out" / f"{day}_t2.nii.gz" for day in ("monday", "friday")
    ]


@pytest.mark.parametrize(
    ("shape", "spacing", "message"),
    [((20, 20, 1), 3, "single slice"), ((20, 20, 8), 3000, "unit")],
)
def test_incompatible_scans_are_rejected(small_model, tmp_path, shape, spacing, message):
    voxels = np.random.default_rng(0).random(shape, np.float32)
    nib.Nifti1Image(voxels, np.diag([spacing] * 3 + [1])).to_filename(tmp_path / "scan.nii")
    with pytest.raises(FreqsegError, match=message):
        small_model.predict(tmp_path / "scan.nii")


def edit_metadata(directory, modify):
    metadata = json.loads((directory / "model.json").read_text())
    modify(metadata)
    (directory / "model.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda metadata: metadata.update(format_version=99), "newer freqseg"),
        (lambda metadata: metadata.pop("labels"), "damaged"),
        (lambda metadata: metadata["network"].update(name="os.system"), "damaged"),
        (lambda metadata: metadata["network"].update(classes=9), "damaged"),
        (lambda metadata: metadata["network"].update(width=64), "do not fit"),
        (lambda metadata: metadata["decoding"].update(window=[3, 5, 7]), "do not fit"),
    ],
)
def test_invalid_metadata_is_rejected(run_copy, modify, message):
    edit_metadata(run_copy, modify)
    with pytest.raises(FreqsegError, match=message):
        freqseg.load(run_copy)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" + data[-8:]])
def test_damaged_weights_are_rejected(run_copy, damage):
    weights = run_copy / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(FreqsegError, match="damaged"):
        freqseg.load(run_copy)


def test_pickled_weights_are_not_unpickled(run_copy, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    torch.save(Marker(), run_copy / "model.safetensors")
    with pytest.raises(FreqsegError, match="damaged"):
        freqseg.load(run_copy)
    assert not (tmp_path / "unpickled").exists()


def raise_gpu_memory_error(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("raise_error", "remedy"),
    [(raise_gpu_memory_error, "--device cpu"), (lambda *_: torch.empty(1 << 58), "not enough memory")],
)
def test_out_of_memory_error_names_remedy_and_keeps_previous_mask(
    small_model, scan_path, monkeypatch, tmp_path, raise_error, remedy
):
    (previous,) = freqseg.predict(small_model, scan_path, tmp_path)
    monkeypatch.setattr(model_module, "predict_sliding_window", raise_error)
    assert remedy in freqseg.predict(small_model, scan_path, tmp_path, overwrite=True)[0].error
    assert previous.mask.exists()


@pytest.mark.parametrize("degrees", [-55, -44, 46])
def test_oblique_thick_slices_are_not_resliced(small_model, scan_path, tmp_path, degrees):
    original, rotation = nib.load(scan_path), np.eye(4)
    voxels, affine = original.get_fdata(), original.affine @ np.diag([1, 1, 1.5, 1])
    rotation[:3, :3] = Rotation.from_euler("x", degrees, degrees=True).as_matrix()
    nib.Nifti1Image(voxels, affine).to_filename(tmp_path / "axial.nii")
    nib.Nifti1Image(voxels, rotation @ affine).to_filename(tmp_path / "oblique.nii")
    axial, oblique = (small_model.predict(tmp_path / name).array for name in ("axial.nii", "oblique.nii"))
    assert axial.any()
    np.testing.assert_array_equal(oblique, axial)
