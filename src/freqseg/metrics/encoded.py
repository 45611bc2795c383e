"""Dice between encoded labels, whose classes may overlap."""

from collections.abc import Collection

import numpy as np

from freqseg.data.labels import IGNORE_INDEX, LabelSpec
from freqseg.metrics.overlap import dice_by_class


def compute_class_dice(
    predicted: np.ndarray, reference: np.ndarray, labels: LabelSpec, class_indices: Collection[int]
) -> list[float | None]:
    """Return the Dice of each class between two encoded labels, or None where neither has it."""
    if not labels.regions:
        return list(dice_by_class(predicted, reference, class_indices, IGNORE_INDEX).values())
    is_valid = reference != IGNORE_INDEX
    scores = []
    for index in class_indices:
        actual, expected = (labels.select_class(mask, index) & is_valid for mask in (predicted, reference))
        scores.append(dice_by_class(actual.view(np.uint8), expected.view(np.uint8), [1])[1])
    return scores
