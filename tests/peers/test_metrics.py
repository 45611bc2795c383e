"""The metrics against MONAI's and MedPy's."""

import nibabel as nib
import numpy as np
import pytest
import torch
from medpy.metric import binary as medpy
from monai import metrics as monai
from scipy import ndimage

import freqseg


def create_masks(shape):
    """Return two partly overlapping masks of three classes, which touch each other and the border."""
    generator = np.random.default_rng(0)
    shared, error = (
        ndimage.gaussian_filter(generator.normal(size=(4, *shape)), 2, axes=range(1, len(shape) + 1))
        for _ in range(2)
    )
    return (shared + 0.7 * error).argmax(0).astype(np.uint8), shared.argmax(0).astype(np.uint8)


def compute_medpy_scores(masks, spacing):
    return medpy.dc(*masks), medpy.jc(*masks), medpy.assd(*masks, spacing), medpy.hd(*masks, spacing)


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((12, 30, 26), (3.3, 0.6, 0.7)), ((20, 20, 20), (1, 1, 1)), ((70, 90), (0.5, 1.25))],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_score_matches_monai_and_medpy(shape, spacing):
    predicted, reference = create_masks(shape)
    scores = freqseg.score(predicted, reference, spacing, tolerance=1.5)
    assert list(scores) == [1, 2, 3]
    for value, actual in scores.items():
        masks = predicted == value, reference == value
        expected = compute_medpy_scores(masks, spacing)
        assert (actual.dice, actual.iou, actual.assd, actual.hd) == pytest.approx(expected)
        tensors = [torch.from_numpy(mask)[None, None] for mask in masks]
        options = {"include_background": True, "spacing": spacing}
        expected = [
            monai.compute_average_surface_distance(*tensors, symmetric=True, **options).item(),
            monai.compute_hausdorff_distance(*tensors, percentile=95, **options).item(),
            monai.compute_surface_dice(*tensors, class_thresholds=[1.5], **options).item(),
        ]
        assert [actual.assd, actual.hd95, actual.surface_dice] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [1, 1], [0, -1]]])
def test_evaluate_matches_medpy_in_any_orientation(tmp_path, orientation):
    spacing = (0.5, 1.0, 3.0)
    masks = [(mask == 1).astype(np.uint8) for mask in create_masks((24, 20, 12))]
    predicted, reference = (nib.Nifti1Image(mask, np.diag([*spacing, 1])) for mask in masks)
    nib.save(predicted, tmp_path / "predicted.nii")
    nib.save(reference.as_reoriented(orientation), tmp_path / "reference.nii")
    actual = freqseg.evaluate(tmp_path / "predicted.nii", tmp_path / "reference.nii").mean
    expected = compute_medpy_scores(masks, spacing)
    assert (actual.dice, actual.iou, actual.assd, actual.hd) == pytest.approx(expected)
