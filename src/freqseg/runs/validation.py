"""Scores on the validation cases: approximate ones during training, and full ones at the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from freqseg import io
from freqseg.data.cases import Case, load_case
from freqseg.data.labels import LabelSpec
from freqseg.data.matching import match_labels
from freqseg.data.store import PreparedCase
from freqseg.geometry import compute_voxel_sizes
from freqseg.inference.model import Model
from freqseg.inference.prediction import Prediction
from freqseg.metrics import ClassScores, Evaluation, score_case
from freqseg.metrics.encoded import compute_class_dice


@dataclass(frozen=True)
class _ScoredCase:
    scores: dict[int, ClassScores]
    is_in_mm: bool


def compute_quick_dice(model: Model, cases: Sequence[PreparedCase]) -> float | None:
    """Return the labelled classes' mean Dice on the working grid, without mirroring or post-processing."""
    labels = model.metadata.labels
    scores: list[float | None] = []
    for case in cases:
        predicted = model.compute_probabilities(case.image, mirror=False).predicted_classes.numpy()
        classes = np.flatnonzero(labels.compute_class_validity(case.unlabelled_values))[1:].tolist()
        scores += compute_class_dice(predicted, case.label.numpy(), labels, classes)
    applicable = [dice for dice in scores if dice is not None]
    return fmean(applicable) if applicable else None


def score_cases(
    model: Model,
    cases: Sequence[Case],
    labels: LabelSpec,
    *,
    by_slice: bool = False,
    on_prediction: Callable[[Case, Prediction], None] | None = None,
) -> Evaluation:
    """Predict and score cases as `predict` and `evaluate` would, without writing files.

    Args:
        labels: The classes of the cases' data set, which are matched to the model's by name or value.
        by_slice: Whether to add the LRFS paper's Dice.
        on_prediction: Called with each case and its prediction.
    """
    match = match_labels(model.metadata.labels, labels)
    predicted_merge, reference_merge = match.merges
    # A data set that names its classes does not label the model's other classes.
    model_keys, reference_keys = match.present_classes
    is_named = labels.names[1:] != tuple(map(io.describe_value, labels.values[1:]))
    unknown_values = match.find_values(model_keys - reference_keys) if is_named else ()

    def predict_and_score(case: Case, *, in_pixels: bool) -> _ScoredCase:
        image, reference = load_case(case)
        prediction = model.segment(image)
        unlabelled_values = [reference_merge.get(value, value) for value in case.unlabelled_values]
        scores = score_case(
            io.remap_values(prediction.array, predicted_merge),
            io.remap_values(reference, reference_merge),
            replace(image, affine=image.affine / [*compute_voxel_sizes(image.affine), 1])
            if in_pixels
            else image,
            match.labels.select_labelled_classes([*unlabelled_values, *unknown_values]),
            ignore=match.labels.ignore,
            by_slice=by_slice,
        )
        if on_prediction:
            on_prediction(case, prediction)
        return _ScoredCase(scores, image.has_spacing and not in_pixels)

    results = {case.name: predict_and_score(case, in_pixels=False) for case in cases}
    units, notes = "mm" if all(result.is_in_mm for result in results.values()) else "pixels", []
    if units == "pixels" and (calibrated := [case for case in cases if results[case.name].is_in_mm]):
        # Raising here would discard a finished run, so the other cases are measured in pixels too.
        results |= {case.name: predict_and_score(case, in_pixels=True) for case in calibrated}
        notes.append("Only some cases have a voxel size, so all distances are in pixels.")
    return Evaluation(
        {name: result.scores for name, result in results.items()},
        units,
        class_names={key: region.name for key, region in match.labels.foreground_classes.items()},
        notes=tuple(notes),
    )
