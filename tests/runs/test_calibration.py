from dataclasses import replace
from datetime import date
from importlib.metadata import version

import pytest
import torch

from freqseg.analysis.artefacts import ARTEFACTS
from freqseg.data.layouts import find_dataset
from freqseg.inference.expected_dice import DiceCalibration
from freqseg.runs.calibration import estimate_calibration_seconds, measure_cases, validate_model


@pytest.fixture
def model(small_model):
    """A copy, since `validate_model` replaces the metadata."""
    metadata = small_model.metadata.model_copy(update={"calibration": DiceCalibration(), "validation": None})
    return replace(small_model, metadata=metadata)


@pytest.fixture
def cases(small_sites):
    return find_dataset(small_sites["noisy"]).cases[:3]


@pytest.mark.parametrize("apply_artefact", ARTEFACTS)
@pytest.mark.parametrize("shape", [(1, 3, 24, 24), (3, 1, 24, 24)])
def test_artefact_grows_with_severity_and_has_no_side_effects(apply_artefact, shape):
    volume = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    original, random_state = volume.clone(), torch.get_rng_state()
    mild, severe = ((apply_artefact(volume, severity) - original).std() for severity in (0.2, 1))
    assert 0 < mild < severe
    assert torch.equal(volume, original) and torch.equal(torch.get_rng_state(), random_state)


def test_validation_records_scores_and_calibration(model, cases):
    scores = validate_model(model, cases, model.metadata.labels, step_count=2)
    metadata = model.metadata
    assert metadata.version == version("freqseg") and date.fromisoformat(metadata.date) <= date.today()
    assert (metadata.validation.dice, metadata.validation.case_count) == (scores.mean.dice, 3)
    assert 0 < metadata.validation.degraded_dice < scores.mean.dice
    assert metadata.calibration.sample_count == 3 + len(ARTEFACTS)


def test_expired_deadline_skips_only_degraded_cases(model, cases):
    validate_model(model, cases[:1], model.metadata.labels, step_count=500, deadline=1e-9)
    assert model.metadata.validation.degraded_dice is None
    assert model.metadata.calibration.sample_count == 1


def test_model_without_validation_cases_keeps_its_calibration(model):
    model.metadata = model.metadata.model_copy(update={"calibration": DiceCalibration(exponent=3)})
    assert validate_model(model, [], model.metadata.labels, step_count=2) is None
    assert (model.metadata.calibration.exponent, model.metadata.validation) == (3, None)
    assert model.metadata.version == version("freqseg")


def test_samples_omit_classes_that_a_case_does_not_annotate(model, cases):
    case = replace(cases[0], unlabelled_values=(2,))
    *_, samples = measure_cases(model, [case], model.metadata.labels, severities=[0.5])
    assert {tuple(sample.certainties) for sample in samples} == {(1,)}


def test_degraded_cases_take_a_bounded_fraction_of_the_budget():
    assert estimate_calibration_seconds(30, 2, 600) == 2 * 30 + 30
    assert estimate_calibration_seconds(30, 0, 600) == 0
