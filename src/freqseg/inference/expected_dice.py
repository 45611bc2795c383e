"""The Dice that a mask is expected to have, from its probabilities alone. See docs/concepts/trust.md."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from freqseg.inference.mask_statistics import MaskStatistics

MAX_EXPECTED_DICE = 0.97  # References are drawn by hand, so even a certain mask differs from its own.
DEFAULT_EXPONENT = 0.8
MIN_EXPONENT, MAX_EXPONENT = 0.1, 20
# The summed absolute error in Dice that a change of the exponent by a factor e must save. A decrease costs
# more: validation cases can show that a network is overconfident, but not that other sites are as easy.
INCREASE_PENALTY, DECREASE_PENALTY = 0.3, 1.0
MIN_FLAG_THRESHOLD, MAX_FLAG_THRESHOLD = 0.7, 0.8
FLAG_MARGIN = 0.07  # below the validation Dice

type Certainties = Mapping[int, float]  # by class index, in [0, 1]


class CalibrationSample(NamedTuple):
    """A prediction with a known Dice, which is the mean over the classes."""

    certainties: Certainties
    dice: float
    weight: float = 1


def compute_certainties(statistics: MaskStatistics, required_classes: Collection[int]) -> dict[int, float]:
    """Return soft Dice times confidence, for each class that is predicted or required.

    If there is no such class, the result has the lowest probability of the background, at index 0.
    """
    indices = statistics.select_classes(required_classes)
    if not indices:
        return {0: float(statistics.confidences[0])}
    certainties = (statistics.soft_dice * statistics.confidences).clip(0, 1)
    return {index: float(certainties[index]) for index in indices}


def compute_flag_threshold(validation_dice: float | None) -> float:
    """Return the lowest unflagged expected Dice. 0.75 is good for vessels, but not for organs."""
    if validation_dice is None:
        return (MIN_FLAG_THRESHOLD + MAX_FLAG_THRESHOLD) / 2
    return round(min(max(validation_dice - FLAG_MARGIN, MIN_FLAG_THRESHOLD), MAX_FLAG_THRESHOLD), 2)


class DiceCalibration(BaseModel):
    """Maps a class's certainty to `MAX_EXPECTED_DICE * certainty ** exponent`.

    An overconfident network needs a larger exponent.

    Attributes:
        sample_count: The number of predictions of the latest fit. 0 for the default exponent.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    exponent: float = Field(default=DEFAULT_EXPONENT, ge=MIN_EXPONENT, le=MAX_EXPONENT)
    sample_count: int = Field(default=0, ge=0)

    def estimate_dice(self, certainties: Certainties, max_dice: Mapping[int, float]) -> float:
        """Average over the classes, after limiting those in `max_dice`."""
        return fmean(
            min(MAX_EXPECTED_DICE * certainty**self.exponent, max_dice.get(index, 1))
            for index, certainty in certainties.items()
        )

    def fit_samples(self, samples: Sequence[CalibrationSample]) -> Self:
        """Minimise the absolute error. The current exponent is the prior, so few samples move it little."""
        if not samples:
            return self
        exponents = (self.exponent * np.exp(np.linspace(-3, 3, 121))).clip(MIN_EXPONENT, MAX_EXPONENT)
        log_ratios = np.log(exponents / self.exponent)
        costs = np.where(log_ratios > 0, INCREASE_PENALTY, DECREASE_PENALTY) * log_ratios**2
        for certainties, dice, weight in samples:
            estimates = MAX_EXPECTED_DICE * np.power.outer([*certainties.values()], exponents).mean(0)
            costs += weight * abs(estimates - dice)
        return type(self)(exponent=round(float(exponents[costs.argmin()]), 3), sample_count=len(samples))
