from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from freqseg.data.labels import IGNORE_INDEX
from freqseg.data.preprocess import Channel, Preprocessing
from freqseg.data.resample import FULL_BOX
from freqseg.inference import image_features
from freqseg.inference.image_features import measure_features
from freqseg.inference.mask_statistics import MaskStatistics
from freqseg.inference.probabilities import Probabilities
from freqseg.inference.trust import (
    TrainingSummary,
    TrainingSummaryBuilder,
    combine_assessments,
    compute_voxel_volume,
)
from freqseg.io import Image

LOW_DICE_REASON = "The expected Dice is under 0.75."
CLASS_NAMES = ("background", "organ", "lesion")
CHANNEL = Channel(method="z-score", window=(0, 1), mean=0, spread=1, darkest=(0, 0), brightest=(1, 1))
PREPROCESSING = Preprocessing(
    slice_axis=2, spacing=(3, 1, 1), has_spacing=True, field_of_view=64, flatten_sigma=12, channels=(CHANNEL,)
)


def create_image(seed, *, blur=1.0, offset=0.0, pixel_size=1.0):
    rng = np.random.default_rng(seed)
    tissue = ndimage.gaussian_filter(rng.normal(size=(64, 64, 4)), (blur, blur, 0))
    array = 500 + offset + 100 * tissue / tissue.std() + rng.normal(0, 5, tissue.shape)
    return Image(array.astype(np.float32), np.diag([pixel_size, pixel_size, 3, 1]), 3, Path("scan.nii"))


def create_label(size=20, has_lesion=False):
    """The organ touches both ends of the slice axis, and the first row and column."""
    indices = torch.zeros(4, 64, 64, dtype=torch.uint8)
    indices[:, :size, :size] = 1
    indices[:, -5:, -5:] = 2 * has_lesion
    return indices


def summarise_labels(labels):
    summariser = TrainingSummaryBuilder(PREPROCESSING, 1.0, 3)
    for seed, label in enumerate(labels):
        summariser.add_case(summariser.measure_case(create_image(seed), label))
    return summariser.build_summary()


def assess_mask(summary, image, indices=None, confidence=0.97, expected_dice=0.9):
    one_hot = torch.nn.functional.one_hot((create_label() if indices is None else indices).long(), 3)
    probabilities = Probabilities(3, one_hot.shape[:3])
    probabilities[FULL_BOX] = torch.where(one_hot.movedim(-1, 0) == 1, confidence, (1 - confidence) / 2)
    features, statistics = (
        measure_features(image, PREPROCESSING, 1.0),
        MaskStatistics.from_probabilities(probabilities),
    )
    voxel_volume = compute_voxel_volume(image, PREPROCESSING, probabilities.shape)
    assessment = summary.assess_mask(features, statistics, voxel_volume, CLASS_NAMES)
    return combine_assessments([assessment], expected_dice, 0.75)


@pytest.fixture(scope="module")
def summary():
    labels = [create_label(19 + index % 3, has_lesion=index % 2 == 0) for index in range(10)]
    return summarise_labels(labels)


def test_few_unseen_source_scans_exceed_shift_limit(summary):
    assert sum(assess_mask(summary, create_image(seed)).shift > 1 for seed in range(100, 160)) <= 2


@pytest.mark.parametrize(
    ("options", "group", "description"),
    [
        ({"blur": 3}, "spectrum", "softer edges"),
        ({"offset": 1024}, "intensities", "a higher black level"),
        ({"pixel_size": 2}, "spacing", "larger pixels"),
    ],
)
def test_other_scanner_explains_a_flag_but_does_not_cause_one(summary, options, group, description):
    good, poor = (assess_mask(summary, create_image(100, **options), expected_dice=d) for d in (0.9, 0.5))
    assert good.shifts[group] > 1 and not good.flagged
    assert poor.reasons[0] == LOW_DICE_REASON and description in poor.reasons[-1]


@pytest.mark.parametrize(("factor", "max_sample_size", "tolerance"), [(2, 2048, 0.02), (8, 512, 0.05)])
def test_spectrum_is_independent_of_pixel_size(monkeypatch, factor, max_sample_size, tolerance):
    monkeypatch.setattr(image_features, "MAX_SAMPLE_SIZE", max_sample_size)
    coarse = np.random.default_rng(0).normal(size=(96, 96))
    fine = np.fft.ifft2(
        np.fft.ifftshift(np.pad(np.fft.fftshift(np.fft.fft2(coarse)), 48 * (factor - 1)))
    ).real
    expected, actual = (
        measure_features(Image(array, np.diag([pixel_size, pixel_size, 1, 1]), 2, Path()), PREPROCESSING, 1.0)
        for array, pixel_size in ((coarse, 1), (fine, 1 / factor))
    )
    for octave in range(5):
        assert actual[f"octave{octave}:0"] == pytest.approx(expected[f"octave{octave}:0"], abs=tolerance)


def test_missing_class_is_flagged_only_if_always_present(summary):
    assert not assess_mask(summary, create_image(100), create_label(has_lesion=False)).flagged
    trust = assess_mask(summary, create_image(100), create_label(0))
    assert trust.confidence == 0
    assert trust.reasons == ("Not found, though in every training case: class organ.",)


def test_unusual_volume_explains_a_flag(summary):
    assert summary.sizes[1].typical == pytest.approx(20 * 20 * 4 * 3, rel=0.02)
    trust = assess_mask(summary, create_image(100), create_label(40), expected_dice=0.5)
    assert trust.reasons == (LOW_DICE_REASON, "Class organ is 4 times its usual size.")


@pytest.mark.parametrize(
    ("shift", "is_flagged"), [((0, 0), False), ((9, 9), False), ((44, 0), True), ((9, 44), True)]
)
def test_edge_contact_is_flagged_only_where_training_has_none(summary, shift, is_flagged):
    trust = assess_mask(summary, create_image(100), create_label().roll(shift, (1, 2)))
    assert ["touches the edge" in reason for reason in trust.reasons] == [True] * is_flagged


def test_partly_labelled_cases_do_not_affect_volume_range():
    partial_label = create_label(4)
    partial_label[1:] = IGNORE_INDEX
    assert summarise_labels([create_label(), partial_label]).sizes == summarise_labels([create_label()]).sizes
    assert summarise_labels([partial_label]).sizes == {}


def test_class_that_reaches_every_edge_in_training_is_never_cut_off():
    label = create_label().roll((9, 9), (1, 2))
    label[:, 0, 0] = label[:, -1, -1] = 1
    assert not assess_mask(summarise_labels([label]), create_image(100), create_label()).flagged


def test_one_training_case_and_blank_scan_give_finite_scores():
    summary = TrainingSummary.model_validate_json(
        summarise_labels([create_label(has_lesion=True)]).model_dump_json()
    )
    assert not assess_mask(summary, create_image(100), create_label(has_lesion=True)).flagged
    trust = assess_mask(summary, Image(np.zeros((64, 64, 4)), np.diag([1.0, 1, 3, 1]), 3, Path()))
    assert 1 < trust.shift < np.inf
