"""The training summary of a fine-tuned model, which covers the base model's scans and the new ones."""

from collections.abc import Sequence
from math import exp, sqrt

import numpy as np

from freqseg.inference.trust import (
    MIN_LOG_VOLUME_STD,
    CaseMeasurements,
    MeanStd,
    TrainingSummary,
    VolumeRange,
)

VOLUME_MARGIN = exp(2 * MIN_LOG_VOLUME_STD)  # a factor beyond the extreme volumes of the new cases


def merge_summaries(
    base: TrainingSummary, new: TrainingSummary, cases: Sequence[CaseMeasurements]
) -> TrainingSummary:
    """`new` summarises `cases`, with the `pixel` of `base`. Both sites have the same weight.

    The limits of `new` are not used: those of a few cases are too wide to flag anything.
    """
    traits = {
        name: _mix_distributions(distribution, new.traits.get(name, distribution))
        for name, distribution in base.traits.items()
    }
    sizes = new.sizes | base.sizes
    for index in base.sizes.keys() & new.sizes.keys():
        volumes = np.array([case.volumes[index] for case in cases if case.volumes is not None])
        sizes[index] = _extend_range(base.sizes[index], new.sizes[index], volumes[volumes > 0])
    return base.model_copy(update={"traits": traits, "sizes": sizes})


def _mix_distributions(first: MeanStd, second: MeanStd) -> MeanStd:
    variance = (first.spread**2 + second.spread**2) / 2 + ((first.mean - second.mean) / 2) ** 2
    return MeanStd(mean=(first.mean + second.mean) / 2, spread=sqrt(variance))


def _extend_range(base: VolumeRange, new: VolumeRange, volumes: np.ndarray) -> VolumeRange:
    contacts = base.max_edge_contacts
    if contacts is not None and new.max_edge_contacts is not None:
        contacts = np.maximum(contacts, new.max_edge_contacts).tolist()
    return VolumeRange(
        typical=sqrt(base.typical * new.typical),
        low=min(base.low, volumes.min() / VOLUME_MARGIN),
        high=max(base.high, volumes.max() * VOLUME_MARGIN),
        presence="always" if base.presence == new.presence == "always" else "sometimes",
        max_edge_contacts=contacts,
    )
