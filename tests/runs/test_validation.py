from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
import torch

from freqseg import io
from freqseg.data.cases import Case
from freqseg.data.labels import IGNORE_INDEX, LabelSpec, Region
from freqseg.runs.validation import compute_quick_dice, score_cases

PREDICTED = np.uint8([[0, 1, 1, 2, 2, 0]] * 2)
ORGANS = LabelSpec((0, 1, 2), ("background", "liver", "spleen"))
NESTED = replace(ORGANS, regions=(Region("whole", (1, 2)), Region("core", (2,))))


def create_model(labels):
    """Return a model that predicts `PREDICTED` for every image."""
    return SimpleNamespace(
        metadata=SimpleNamespace(labels=labels),
        segment=lambda image: SimpleNamespace(array=PREDICTED),
        compute_probabilities=lambda image, mirror: SimpleNamespace(
            predicted_classes=torch.from_numpy(PREDICTED)
        ),
    )


def create_case(path, row):
    mask = np.uint8([row] * 2)
    if path.suffix == ".png":
        PIL.Image.fromarray(mask).save(path)
    else:
        nib.save(nib.Nifti1Image(mask, np.diag([1, 5, 1, 1])), path)
    return Case(path.name, io.find_scans([path])[0], path, path.name)


@pytest.mark.parametrize(
    ("model_labels", "labels", "row", "unlabelled_values", "expected"),
    [
        (
            ORGANS,
            LabelSpec((0, 1, 2), ("background", "Spleen", "Liver")),
            [0, 2, 2, 1, 0, 0],
            (),
            {"liver": 1, "spleen": 2 / 3},
        ),
        (ORGANS, LabelSpec((0, 1), ("background", "spleen")), [0, 0, 0, 1, 1, 0], (), {"spleen": 1}),
        (ORGANS, ORGANS, [0, 1, 1, 0, 0, 0], (2,), {"liver": 1}),
        (NESTED, NESTED, [0, 1, 1, 1, 2, 0], (), {"whole": 1, "core": 2 / 3}),
    ],
)
def test_score_cases_matches_classes_by_name_and_omits_unlabelled_ones(
    tmp_path, model_labels, labels, row, unlabelled_values, expected
):
    case = replace(create_case(tmp_path / "a.png", row), unlabelled_values=unlabelled_values)
    result = score_cases(create_model(model_labels), [case], labels)
    assert {result.class_name(key): mean.dice for key, mean in result.by_class.items()} == pytest.approx(
        expected
    )


def test_score_cases_does_not_average_mm_with_pixels(tmp_path):
    cases = [create_case(tmp_path / name, [0, 1, 1, 2, 0, 0]) for name in ("a.png", "b.nii")]
    assert score_cases(create_model(ORGANS), cases[1:], ORGANS).mean.hd == 2.5
    result = score_cases(create_model(ORGANS), cases, ORGANS)
    assert (result.units, result.by_case["a.png"].hd, result.by_case["b.nii"].hd) == ("pixels", 0.5, 0.5)


def test_quick_dice_scores_regions_and_omits_unlabelled_classes():
    label = torch.tensor([[0, IGNORE_INDEX, 1, 1, 2, 0]] * 2, dtype=torch.uint8)
    case = SimpleNamespace(image=None, label=label, unlabelled_values=())
    assert compute_quick_dice(create_model(ORGANS), [case]) == pytest.approx(2 / 3)
    assert compute_quick_dice(create_model(NESTED), [case]) == pytest.approx(5 / 6)
    case.unlabelled_values = (2,)
    assert compute_quick_dice(create_model(NESTED), [case]) == 1
