import json

import numpy as np
import pytest
import torch

import freqseg
from freqseg.data.resample import FULL_BOX
from freqseg.inference.card import ValidationScores
from freqseg.inference.expected_dice import CalibrationSample, DiceCalibration, compute_certainties
from freqseg.inference.mask_statistics import MaskStatistics
from freqseg.inference.probabilities import Probabilities, TopTwoProbabilities


def measure_row(foreground, storage_type=Probabilities):
    values = torch.tensor(foreground, dtype=torch.float32).view(1, 1, -1)
    probabilities = storage_type(2, values.shape)
    probabilities[FULL_BOX] = torch.stack([1 - values, values])
    return MaskStatistics.from_probabilities(probabilities)


def create_square(size, intensity=200):
    pixels = np.zeros((32, 32), np.float32)
    pixels[2 : 2 + size, 2 : 2 + size] = intensity
    pixels[-1, -12:] = 90  # Keeps the 99th percentile on the training scale.
    return pixels


@pytest.mark.parametrize("storage_type", [Probabilities, TopTwoProbabilities])
def test_soft_dice_matches_dice_with_references_sampled_from_probabilities(storage_type):
    rng = np.random.default_rng(0)
    foreground = rng.uniform(0.03, 1, 20_000)
    mask, reference = foreground > 0.5, rng.random(len(foreground)) < foreground
    expected = 2 * (mask & reference).sum() / (mask.sum() + reference.sum())
    assert measure_row(foreground, storage_type).soft_dice[1] == pytest.approx(expected, abs=0.01)


def test_certainty_is_independent_of_background_size():
    small, large = (compute_certainties(measure_row([0.9] + [0.01] * count), {1}) for count in (1, 9999))
    assert small == large == {1: pytest.approx(0.9 * 1.8 / 1.9)}


def test_empty_mask_is_certain_only_if_no_class_is_required_or_nearly_predicted():
    assert compute_certainties(measure_row([0, 0.01]), {1}) == {1: 0}
    assert compute_certainties(measure_row([0, 0.01]), set()) == {0: pytest.approx(0.99)}
    assert compute_certainties(measure_row([0, 0.45]), set()) == {0: pytest.approx(0.55)}


def test_fit_recovers_exponent_despite_an_outlier():
    samples = [CalibrationSample({1: c, 2: 1}, 0.97 * (c**3 + 1) / 2) for c in np.linspace(0.7, 0.95, 30)]
    calibration = DiceCalibration().fit_samples([*samples, CalibrationSample({1: 0.99}, 0)])
    assert (calibration.exponent, calibration.sample_count) == (pytest.approx(3, rel=0.05), 31)


def test_few_samples_stay_near_the_previous_calibration():
    previous = DiceCalibration(exponent=2)
    assert previous.fit_samples([]) == previous
    assert 2 < previous.fit_samples([CalibrationSample({1: 0.9}, 0.1)]).exponent < 5


@pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning")
def test_flag_follows_expected_dice(create_model):
    sure, unsure = (create_model().predict(create_square(10, value)).trust for value in (200, 102))
    assert sure.expected_dice > 0.9 and not sure.flagged
    assert unsure.expected_dice < 0.5 and unsure.reasons == ("The expected Dice is under 0.75.",)


@pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning")
def test_implausible_volume_limits_expected_dice_of_a_single_component_class(create_model):
    trust = create_model(single_part=(1,)).predict(create_square(4)).trust
    assert trust.expected_dice == pytest.approx(2 * 16 / (16 + 50))
    assert "0.16 times its usual size" in trust.reasons[1]
    assert not create_model().predict(create_square(4)).trust.flagged


@pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning")
@pytest.mark.parametrize(("validation_dice", "expected"), [(0.3, "0.70"), (0.81, "0.74"), (0.98, "0.80")])
def test_flag_threshold_follows_validation_dice_within_limits(create_model, validation_dice, expected):
    model, validation = create_model(), ValidationScores(dice=validation_dice, case_count=1)
    model.metadata = model.metadata.model_copy(update={"validation": validation})
    assert model.predict(create_square(10, 102)).trust.reasons == (f"The expected Dice is under {expected}.",)


@pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning")
def test_blank_scan_is_flagged_though_an_empty_mask_is_not(create_model):
    model = create_model()
    summary = model.metadata.training.model_copy(update={"sizes": {}})
    model.metadata = model.metadata.model_copy(update={"training": summary})
    assert not model.predict(create_square(10, 50)).trust.flagged
    assert model.predict(np.zeros((32, 32))).trust.reasons == ("The scan is blank.",)


def test_ensemble_averages_calibrations_and_missing_one_is_the_default(create_model, save_model, tmp_path):
    runs = [save_model(create_model(), tmp_path / name) for name in "ab"]
    for run, fields in zip(runs, ({}, {"calibration": {"exponent": 2}}), strict=True):
        content = json.loads((run / "model.json").read_text())
        del content["calibration"]
        (run / "model.json").write_text(json.dumps(content | fields))
    default, calibrated, ensemble = (
        freqseg.load(*members, network=create_model().network).predict(create_square(10, 140)).trust
        for members in (runs[:1], runs[1:], runs)
    )
    assert default.expected_dice > calibrated.expected_dice
    assert ensemble.expected_dice == pytest.approx((default.expected_dice + calibrated.expected_dice) / 2)
