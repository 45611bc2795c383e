from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import freqseg
from freqseg.data import resample
from freqseg.data.labels import LabelSpec, Region
from freqseg.data.resample import FULL_BOX, resize
from freqseg.inference import probabilities as probabilities_module
from freqseg.inference.components import remove_islands
from freqseg.inference.mask_statistics import MaskStatistics
from freqseg.inference.probabilities import Probabilities, TopTwoProbabilities, combine_region_logits
from freqseg.inference.windows import predict_sliding_window

BACKGROUND, ORGAN, LESION = [0.98, 0.01, 0.01], [0.01, 0.98, 0.01], [0.01, 0.01, 0.98]
NESTED = LabelSpec((0, 1, 2), ("", "a", "a + b"), regions=(Region("a", (1, 2)), Region("b", (2,))))


@pytest.fixture(params=[Probabilities, TopTwoProbabilities])
def storage_type(request, monkeypatch):
    monkeypatch.setattr(probabilities_module, "MAX_TILE_VALUES", 3)
    return request.param


def store_probabilities(storage_type, values):
    probabilities = storage_type(len(values), values.shape[1:])
    probabilities[FULL_BOX] = values
    return probabilities


def filter_row(storage_type, voxels, min_voxel_counts):
    """Return the classes of a row of voxels after island removal, as a string of digits."""
    probabilities = store_probabilities(storage_type, torch.tensor(voxels).T.reshape(3, 1, 1, -1))
    remove_islands(probabilities, min_voxel_counts)
    assert torch.equal(probabilities[FULL_BOX].argmax(0), probabilities.predicted_classes.long())
    torch.testing.assert_close(
        probabilities[FULL_BOX].sum(0), torch.ones(probabilities.shape), atol=0.05, rtol=0
    )
    return "".join(map(str, probabilities.predicted_classes.flatten().tolist()))


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        ([ORGAN] * 3, "111"),  # confident, and of a plausible size
        ([ORGAN] * 2, "00"),  # too small
        ([[0.39, 0.6, 0.01]] * 3, "000"),  # not confident
        ([[0.39, 0.6, 0.01]] * 9, "1" * 9),  # comparable to the main component
        ([LESION], "2"),  # a class without island removal
    ],
)
def test_second_component_is_removed_only_if_small_or_uncertain(storage_type, component, expected):
    assert (
        filter_row(storage_type, [ORGAN] * 10 + [BACKGROUND] + component, {1: 3}) == "1" * 10 + "0" + expected
    )


def test_combination_probabilities_are_those_of_independent_regions():
    logits = torch.randn(1, 2, 50, generator=torch.Generator().manual_seed(0))
    outer, inner = logits[0].sigmoid()
    expected = torch.stack([(1 - outer) * (1 - inner), outer * (1 - inner), outer * inner])
    torch.testing.assert_close(
        combine_region_logits(logits, NESTED)[0].softmax(0), expected / expected.sum(0)
    )


def test_islands_and_statistics_refer_to_whole_regions(storage_type):
    # The inner region splits label 1 in two, and the island's two most probable values are both in region 1.
    voxels = [ORGAN] * 4 + [[0.0, 0.4, 0.6]] * 4 + [ORGAN, BACKGROUND, [0.1, 0.5, 0.4]]
    probabilities = storage_type(3, (1, 1, len(voxels)), NESTED.region_indices)
    probabilities[FULL_BOX] = torch.tensor(voxels).T.reshape(3, 1, 1, -1)
    assert remove_islands(probabilities, {1: 3}) == {1: 1}
    assert probabilities.predicted_classes.flatten().tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 1, 0, 0]
    statistics = MaskStatistics.from_probabilities(probabilities)
    assert statistics.voxel_counts.tolist() == [0, 9, 4]
    assert statistics.confidences[1:] == pytest.approx([0.99, 0.6], abs=0.01)
    # Region 2 has 4 voxels of probability 0.6, and no other above `MIN_SUMMED_PROBABILITY`.
    assert statistics.soft_dice[1:] == pytest.approx([2 * 0.99 / 1.99, 2 * 0.6 / 1.6], abs=0.01)
    assert statistics.edge_contacts[1:, 2].tolist() == [[1, 0], [0, 0]]


def test_island_inside_another_class_joins_that_class(storage_type):
    voxels = [LESION] * 5 + [ORGAN, [1e-9, 1e-7, 1.0], ORGAN]
    assert filter_row(storage_type, voxels, {2: 3}) == "22222111"


def test_reassigned_island_does_not_survive_in_its_second_class(storage_type):
    voxels = [ORGAN] * 9 + [LESION] * 9 + [BACKGROUND] + [[0.01, 0.39, 0.6]] * 3
    assert filter_row(storage_type, voxels, {1: 2, 2: 2}) == "1" * 9 + "2" * 9 + "0000"


def test_second_lesion_is_kept_and_flagged_but_a_speck_is_removed(create_model):
    expected = np.zeros((32, 32), np.uint8)
    expected[2:16, 2:16] = expected[22:26, 22:26] = 1
    pixels = 200 * expected
    pixels[28, 5] = 200
    image = freqseg.io.Image(pixels, np.eye(4), 2, Path("scan.png"), has_spacing=False)
    prediction = create_model(single_part=(1,)).segment(image)
    np.testing.assert_array_equal(prediction, expected)
    assert prediction.trust.reasons == ("Class lesion has 2 separate components, where one is expected.",)


@pytest.mark.parametrize("class_count", [2, 30, 255])
def test_top_two_storage_keeps_values_and_order(class_count):
    values = (2 * torch.randn(class_count, 3, 9, 9, generator=torch.Generator().manual_seed(0))).softmax(0)
    top, compact = values.topk(2, 0), store_probabilities(TopTwoProbabilities, values)
    assert torch.equal(store_probabilities(Probabilities, values).predicted_classes, top.indices[0].byte())
    assert torch.equal(compact.predicted_classes, top.indices[0].byte())
    assert torch.equal(compact[FULL_BOX].argmax(0), top.indices[0])
    expected = torch.zeros_like(values).scatter(0, top.indices, top.values)
    torch.testing.assert_close(compact[FULL_BOX], expected, atol=1.5 / 255, rtol=0)


def test_top_two_storage_accepts_float16_sums_above_one():
    def compute_logits(batch):
        return torch.tensor([0, 0, 50.0, 0]).view(1, 4, 1, 1, 1).expand(len(batch), 4, *batch.shape[2:])

    volume, probabilities, maximum = (
        torch.zeros(1, 20, 20, 20).half(),
        TopTwoProbabilities(4, (20, 20, 20)),
        0,
    )
    for box, values in predict_sliding_window(
        compute_logits, volume, (8, 8, 8), 0.5, False, torch.device("cpu")
    ):
        probabilities[box], maximum = values, max(maximum, values.max())
    assert maximum > 1
    assert (probabilities.predicted_classes == 2).all()
    assert (probabilities.get_maximum(FULL_BOX) == 1).all()


def test_voxels_outside_centre_crop_are_background(model, monkeypatch):
    monkeypatch.setattr(resample, "MAX_TILE_VALUES", 200)
    preprocessing = model.metadata.preprocessing.model_copy(update={"crop": (16, 20)})
    model.metadata = model.metadata.model_copy(update={"preprocessing": preprocessing})
    prediction = model.segment(freqseg.io.Image(np.full((75, 75), 200), np.eye(4), 2, Path("scan.png")))
    inside_crop = torch.zeros(1, 1, 32, 32)
    inside_crop[..., 8:24, 6:26] = 1
    expected = resize(inside_crop, (1, 75, 75))[0, 0].T.numpy()
    np.testing.assert_allclose(prediction.probabilities()[1], expected, atol=1e-3)
    np.testing.assert_array_equal(prediction, prediction.probabilities().argmax(0))


@pytest.mark.parametrize("member_count", [1, 2])
def test_large_scan_gets_same_mask_and_exact_probabilities(small_run, small_sites, monkeypatch, member_count):
    image = freqseg.read_image(min((small_sites["noisy"] / "images").iterdir()))
    image = replace(image, array=image.array.repeat(2, 0), affine=image.affine @ np.diag([0.5, 1, 1, 1]))
    model = freqseg.load(*[small_run] * member_count, device="cpu")
    dense = model.segment(image)
    np.testing.assert_array_equal(dense.array, dense.probabilities().argmax(0))
    monkeypatch.setattr(probabilities_module, "MAX_DENSE_VALUES", 0)
    monkeypatch.setattr(resample, "MAX_TILE_VALUES", 2000)
    assert isinstance(
        model.compute_probabilities(model.metadata.preprocessing.prepare_image(image)), TopTwoProbabilities
    )
    compact = model.segment(image)
    assert (compact.array != dense.array).sum() < 0.01 * (dense.array > 0).sum()
    assert compact.trust.confidence == pytest.approx(dense.trust.confidence, abs=0.005)
    # The compact storage lacks the probability of a class where it comes third.
    assert 0 <= compact.trust.expected_dice - dense.trust.expected_dice < 0.05
    np.testing.assert_allclose(compact.probabilities(), dense.probabilities(), atol=1e-5)
