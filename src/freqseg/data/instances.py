"""Recognising masks that number objects, such as cells, instead of classes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median

import numpy as np

from freqseg.data.mask_statistics import MIN_OBJECT_COUNT, MaskStatistics

_MIN_SINGLE_MASK_OBJECT_COUNT = 10
_MIN_LAYOUT_OBJECT_COUNT = 4  # gives six distances to correlate


def has_instance_numbering(masks: Sequence[MaskStatistics], foreground: Collection[int]) -> bool:
    """Whether each value is one object, all are of similar size, and no value keeps its identity.

    A class keeps its size, its intensity or its position from mask to mask.
    """
    samples = [(mask, [value for value in mask.objects if value in foreground]) for mask in masks]
    samples = [(mask, values) for mask, values in samples if len(values) >= MIN_OBJECT_COUNT]
    if not samples or len(foreground) < 3:
        return False
    log_sizes = [{value: np.log(mask.fractions[value]) for value in values} for mask, values in samples]
    if (
        fmean(mask.objects[value].is_connected for mask, values in samples for value in values) < 0.8
        or median(np.std(list(sizes.values())) for sizes in log_sizes) > 1.5
        or median(sum(mask.fractions[value] for value in values) for mask, values in samples) > 0.97
    ):
        return False
    if len(samples) == 1:
        return len(masks) == 1 and len(foreground) >= _MIN_SINGLE_MASK_OBJECT_COUNT
    intensities = (
        [{value: mask.objects[value].intensities[channel] for value in values} for mask, values in samples]
        for channel in range(min(len(mask.objects[values[0]].intensities) for mask, values in samples))
    )
    if _is_repeatable(log_sizes, min_std=0.15) or any(_is_repeatable(i, min_std=0.15) for i in intensities):
        return False
    correlations = [
        _correlate_layouts(first, second, shared)
        for (first, first_values), (second, second_values) in pairwise(samples)
        if len(shared := sorted({*first_values} & {*second_values})) >= _MIN_LAYOUT_OBJECT_COUNT
    ]
    if correlations:
        return median(correlations) < 0.8
    if len(foreground) >= max(_MIN_SINGLE_MASK_OBJECT_COUNT, 0.8 * sum(len(v) for _, v in samples)):
        return True  # Objects are numbered through the whole data set.
    # With few objects, the sign is that every mask counts from 1, up to a number that varies.
    value_lists = {tuple(value for value in mask.values if value in foreground) for mask in masks} - {()}
    if len(value_lists) < 3 or any(values != tuple(range(1, len(values) + 1)) for values in value_lists):
        return False
    return not any(
        _is_repeatable(
            [{v: mask.objects[v].centre[axis] for v in values} for mask, values in samples], 1, 0.2
        )
        for axis in range(min(len(mask.objects[values[0]].centre) for mask, values in samples))
    )


def _is_repeatable(
    masks: Sequence[Mapping[int, float]], min_std: float, max_unexplained: float = 0.4
) -> bool:
    """Whether a feature differs more between label values than between the masks of one value."""
    by_value = defaultdict(list)
    for features in masks:
        for value, feature in features.items():
            by_value[value].append(feature)
    groups = [group for group in by_value.values() if len(group) > 1]
    if len(groups) < MIN_OBJECT_COUNT:
        return False
    total_variance = np.var(np.concatenate(groups), ddof=1)
    within_variance = np.average([np.var(g, ddof=1) for g in groups], weights=[len(g) - 1 for g in groups])
    return bool(total_variance > min_std**2 and within_variance < max_unexplained * total_variance)


def _correlate_layouts(first: MaskStatistics, second: MaskStatistics, values: Sequence[int]) -> float:
    """Correlate the distances between objects, which do not depend on a mask's orientation or offset."""
    distances = []
    for mask in (first, second):
        centres = np.array([mask.objects[value].centre for value in values])
        distances.append(np.linalg.norm(centres[:, None] - centres, axis=-1)[np.triu_indices(len(values), 1)])
    return float(np.corrcoef(distances)[0, 1]) if np.ptp(distances, axis=1).all() else 1.0
