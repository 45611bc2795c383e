import nibabel as nib
import numpy as np
import pytest

import freqseg
from freqseg.metrics import Evaluation
from freqseg.metrics.volumes import VoxelSize


def test_volume_bias_is_the_mean_signed_difference(tmp_path):
    affine = np.diag([1.0, 2, 5, 1])
    affine[1, 2] = 3  # A gantry tilt, which leaves each voxel 0.01 mL.
    for directory, lengths in (("predicted", (8, 3)), ("reference", (4, 5))):
        (tmp_path / directory).mkdir()
        for name, length in zip("ab", lengths, strict=True):
            mask = np.zeros((16, 16, 6), np.uint8)
            mask[1 : 1 + length, 2:7, 2:4] = 1
            nib.Nifti1Image(mask, affine).to_filename(tmp_path / directory / f"{name}.nii")
    evaluation = freqseg.evaluate(tmp_path / "predicted", tmp_path / "reference")
    assert evaluation.cases["b"][1].volume_bias == pytest.approx(-0.2)
    mean = evaluation.mean
    assert (mean.volume_bias, mean.relative_volume_bias) == pytest.approx((0.1, 0.3))
    assert mean.volume_unit == "mL" and "+0.100 mL" in evaluation._repr_html_()


def test_areas_and_volumes_have_no_common_bias():
    masks = np.ones((2, 3, 3, 3), np.uint8)
    masks[1, 0] = 0
    mean = Evaluation({"a": freqseg.score(*masks, 1), "b": freqseg.score(*masks[..., 0], 1)}).mean
    assert (mean.volume_bias, mean.relative_volume_bias) == (None, 0.5)


def test_single_slice_has_an_area():
    assert VoxelSize.from_grid((1, 8, 8), np.diag([5, 2, 3])) == (pytest.approx(6), "mm²")
    assert VoxelSize.from_grid((8, 8), None) == (1, "pixels")
