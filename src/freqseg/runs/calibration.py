"""The end of training: score the held-out cases, also with artefacts, and calibrate the expected Dice."""

import math
import time
from collections.abc import Iterator, Sequence
from datetime import date
from importlib.metadata import version
from itertools import product
from statistics import fmean

import numpy as np

from freqseg.analysis.artefacts import ARTEFACTS
from freqseg.analysis.validation_crop import select_crop_box
from freqseg.data.cases import Case, load_case
from freqseg.data.labels import LabelSpec
from freqseg.inference.card import ValidationScores
from freqseg.inference.expected_dice import CalibrationSample, Certainties
from freqseg.inference.model import Model
from freqseg.inference.trust import compute_voxel_volume
from freqseg.metrics import Evaluation
from freqseg.metrics.encoded import compute_class_dice
from freqseg.runs.validation import score_cases

SEVERITIES = (1.0, 0.5)
MIN_STEPS_FOR_ALL_SEVERITIES = 100  # A shorter run has only the first.
MAX_CROP_VOXEL_COUNT = 1 << 21  # of a degraded volume
MAX_CROP_PIXEL_COUNT = 1 << 20  # of a degraded 2-D image, which then fits in one window
MAX_BUDGET_FRACTION = 0.05  # of `--minutes`, for the degraded cases
DEGRADED_SAMPLE_WEIGHT = 0.25  # They repeat the anatomy of the clean samples.


def estimate_calibration_seconds(case_seconds: float, case_count: int, budget_seconds: float) -> float:
    """Return the time to reserve for `validate_model`, if one prediction takes `case_seconds`."""
    degraded_count = len(ARTEFACTS) * len(SEVERITIES) if case_count else 0
    return case_seconds * case_count + min(
        case_seconds * degraded_count, MAX_BUDGET_FRACTION * budget_seconds
    )


def validate_model(
    model: Model, cases: Sequence[Case], labels: LabelSpec, *, step_count: int, deadline: float | None = None
) -> Evaluation | None:
    """Score `cases`, and set the version, date, validation scores and calibration of `model.metadata`.

    The model's current calibration is the prior, and remains if there are no cases.

    Args:
        cases: Cases that the network was not trained on.
        labels: As in `score_cases`.
        deadline: The `time.monotonic()` after which no degraded case starts. Clean cases are always scored.
    """
    metadata = model.metadata
    updates: dict[str, object] = {"version": version("freqseg"), "date": date.today().isoformat()}
    scores = None
    if cases:
        severities = SEVERITIES if step_count >= MIN_STEPS_FOR_ALL_SEVERITIES else SEVERITIES[:1]
        scores, summary, samples = measure_cases(model, cases, labels, severities, deadline or math.inf)
        updates |= {"validation": summary, "calibration": metadata.calibration.fit_samples(samples)}
    model.metadata = metadata.model_copy(update=updates)
    return scores


def measure_cases(
    model: Model,
    cases: Sequence[Case],
    labels: LabelSpec,
    severities: Sequence[float] = SEVERITIES,
    deadline: float = math.inf,
) -> tuple[Evaluation, ValidationScores | None, list[CalibrationSample]]:
    """Predict `cases` clean and degraded. A case whose mask and reference are both empty gives no sample."""
    certainties: dict[str, Certainties] = {}
    scores = score_cases(
        model,
        cases,
        labels,
        on_prediction=lambda case, result: certainties.update({case.name: result.certainties}),
    )
    if scores.mean.dice is None:
        return scores, None, []
    scored = [(case, dice) for case in cases if (dice := scores.by_case[case.name].dice) is not None]
    clean = [_create_sample(model, case, certainties[case.name], dice) for case, dice in scored]
    degraded = list(_predict_degraded(model, [case for case, _ in scored], severities, deadline))
    is_complete = len(degraded) == len(ARTEFACTS) * len(severities)
    degraded_dice = fmean(sample.dice for sample in degraded) if is_complete else None
    summary = ValidationScores(dice=scores.mean.dice, degraded_dice=degraded_dice, case_count=len(cases))
    return scores, summary, [sample for sample in (*clean, *degraded) if sample.certainties]


def _predict_degraded(
    model: Model, cases: Sequence[Case], severities: Sequence[float], deadline: float
) -> Iterator[CalibrationSample]:
    """Apply each artefact at each severity once. The cases take turns, and each is loaded once."""
    preprocessing, labels = model.metadata.preprocessing, model.metadata.labels
    conditions = list(product(severities, ARTEFACTS))
    for case_index, case in enumerate(cases[: len(conditions)]):
        if time.monotonic() > deadline:
            return
        image, reference = load_case(case)
        label = preprocessing.prepare_label(labels.encode(reference), image).numpy()
        voxel_volume = compute_voxel_volume(image, preprocessing, label.shape)
        spacing = (preprocessing.get_axes(image).spacing[0], *preprocessing.spacing)[-3:]
        box = select_crop_box(
            label, spacing, MAX_CROP_VOXEL_COUNT if len(label) > 1 else MAX_CROP_PIXEL_COUNT
        )
        volume = preprocessing.prepare_image(image)[:, *box].contiguous()
        classes = np.flatnonzero(labels.compute_class_validity(case.unlabelled_values))[1:].tolist()
        for severity, apply_artefact in conditions[case_index :: len(cases)]:
            if time.monotonic() > deadline:
                return
            predicted, certainties = model.segment_volume(apply_artefact(volume, severity), voxel_volume)
            class_dice = compute_class_dice(predicted, label[box], labels, classes)
            dice = fmean([value for value in class_dice if value is not None] or [1])
            yield _create_sample(model, case, certainties, dice, DEGRADED_SAMPLE_WEIGHT)


def _create_sample(
    model: Model, case: Case, certainties: Certainties, dice: float, weight: float = 1
) -> CalibrationSample:
    """Leave out the classes that `case` does not annotate, as `dice` does."""
    is_labelled = model.metadata.labels.compute_class_validity(case.unlabelled_values)
    return CalibrationSample({i: value for i, value in certainties.items() if is_labelled[i]}, dice, weight)
