import re
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

import freqseg
from freqseg.errors import FreqsegError, FreqsegWarning

STORED_RUN = Path(__file__).parents[1] / "stored" / "format-1"

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.fixture(scope="module")
def volume_model():
    return freqseg.load(STORED_RUN, device="cpu")


def create_ball(centre=(15, 20, 6)):
    x, y, z = np.indices((40, 36, 12))
    inside = (x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (3 * (z - centre[2])) ** 2 < 64
    return (100 + 80 * inside + 10 * np.sin(x * y + z)).astype(np.float32)


def predict_file(model, path, voxels, affine):
    nib.Nifti1Image(voxels, affine).to_filename(path)
    prediction = model.predict(path)
    assert prediction.array.any()
    return prediction


@pytest.mark.parametrize(
    "convert", [np.asarray, lambda x: x[..., None], lambda x: torch.tensor(x[None], requires_grad=True)]
)
def test_array_with_affine_matches_file(volume_model, tmp_path, convert):
    voxels, affine = create_ball(), np.diag([-1.0, 1, 3, 1])[[1, 0, 2, 3]]
    voxels[0, 0, 0] = np.nan
    expected = predict_file(volume_model, tmp_path / "scan.nii", voxels, affine)
    actual = volume_model.predict(convert(voxels), affine=torch.from_numpy(affine))
    np.testing.assert_array_equal(actual.probabilities(), expected.probabilities())
    assert actual.trust == expected.trust and np.isnan(voxels[0, 0, 0])
    actual.save(tmp_path / "mask.nii")
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii").affine, affine)


def test_array_with_spacing_matches_file_in_nibabel_and_simpleitk_order(volume_model, tmp_path):
    path = tmp_path / "scan.nii"
    expected = predict_file(volume_model, path, create_ball(), np.diag([1.0, 1, 3, 1]))
    np.testing.assert_array_equal(volume_model.predict(create_ball(), spacing=(1, 1, 3)), expected)
    expected = predict_file(volume_model, path, create_ball(), np.diag([-1.0, -1, 3, 1]))
    with pytest.warns(FreqsegWarning, match="slices, rows, columns"):
        actual = volume_model.predict(sitk.GetArrayFromImage(sitk.ReadImage(path)), spacing=(3, 1, 1))
    np.testing.assert_array_equal(actual.array.T, expected)


@pytest.mark.parametrize(
    ("channel_names", "convert", "spacing"),
    [
        ((), np.asarray, None),
        ((), lambda x: x[None], (1, 1)),
        ((), lambda x: np.stack([x] * 3, -1), None),
        (("R", "G", "B"), np.asarray, None),
        (("R", "G", "B"), lambda x: torch.tensor(np.stack([x, 0 * x, 0 * x])), None),
    ],
)
def test_2d_array_may_have_channels_first_or_last(
    create_model, write_scan, tmp_path, channel_names, convert, spacing
):
    expected = write_scan(tmp_path / "scan.png")
    actual = create_model(channel_names=channel_names).predict(convert(200 * expected), spacing=spacing)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("scan", "options", "message"),
    [
        (np.ones((8, 8, 8)), {}, "Pass affine or spacing"),
        (np.ones((8, 8, 8)), {"spacing": (1, 0, 1)}, "3 positive values"),
        (np.ones((8, 8, 8)), {"spacing": (1, 1, 1), "affine": np.eye(4)}, "not both"),
        (np.ones((8, 8, 8)), {"affine": np.eye(3)}, r"shape \(4, 4\)"),
        (np.ones((8, 8, 8)), {"affine": np.zeros((4, 4))}, "geometry"),
        (np.ones((2, 8, 8, 8)), {"affine": np.eye(4)}, "1 channel"),
        ("scan.nii", {"spacing": (1, 1, 1)}, "only to"),
    ],
)
def test_invalid_array_arguments_are_rejected(volume_model, scan, options, message):
    with pytest.raises(FreqsegError, match=message):
        volume_model.predict(scan, **options)


def test_time_series_is_predicted_frame_by_frame(volume_model, tmp_path):
    frames, affine = (
        [create_ball(), create_ball((24, 14, 5)), create_ball((99, 0, 0))],
        np.diag([1.0, 1, 3, 1]),
    )
    cine = nib.Nifti1Image(np.stack(frames, -1), affine)
    cine.header.set_xyzt_units("mm", "sec")
    cine.header.set_zooms((1, 1, 3, 0.05))
    cine.to_filename(tmp_path / "cine.nii")
    expected = [volume_model.predict(frame, affine=affine) for frame in frames]
    (result,) = freqseg.predict(volume_model, tmp_path / "cine.nii", tmp_path / "masks", probabilities=True)
    np.testing.assert_array_equal(nib.load(result.mask).get_fdata(), np.stack(expected, -1))
    probabilities = nib.load(tmp_path / "masks" / "probabilities" / "cine.nii").get_fdata()
    np.testing.assert_allclose(probabilities[..., 1, 1], expected[1].probabilities()[1])
    assert "of 3 frames are flagged" in result.trust.reasons[0]
    np.testing.assert_array_equal(volume_model.predict(tmp_path / "cine.nii"), np.stack(expected, -1))


def read_overlay(prediction):
    pixels = np.array(
        Image.open(BytesIO(b64decode(re.search(r'base64,([^"]+)', prediction._repr_html_())[1])))
    )
    return pixels[..., 0] != pixels[..., 2]


def test_notebook_overlay_shows_the_slice_with_most_foreground(model, volume_model, write_scan, tmp_path):
    expected = write_scan(tmp_path / "scan.png")
    np.testing.assert_array_equal(read_overlay(model.predict(tmp_path / "scan.png")), expected)
    prediction = volume_model.predict(create_ball((15, 20, 8)), spacing=(1, 1, 3))
    assert read_overlay(prediction).sum() == np.count_nonzero(prediction.array, (0, 1)).max() > 0


def test_notebook_html_escapes_user_text(create_model, write_scan, tmp_path):
    model, path = create_model(class_name="<script>"), tmp_path / "<script>.png"
    write_scan(path, size=3)
    for result in (model, model.predict(path), freqseg.predict(model, path, tmp_path / "masks")):
        assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
