"""The `Trust` of a prediction, from the metadata of one model or of an ensemble's members."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from freqseg.inference.card import ModelCard
from freqseg.inference.expected_dice import compute_certainties
from freqseg.inference.image_features import measure_features
from freqseg.inference.mask_statistics import MaskStatistics
from freqseg.inference.trust import Trust, combine_assessments, compute_voxel_volume
from freqseg.io import Image


def find_required_classes(members: Sequence[ModelCard]) -> set[int]:
    """Return the indices of the classes that every training case of every member has."""
    class_sets = [member.training.required_classes for member in members if member.training]
    return set.intersection(*class_sets) if class_sets else set()


def assess_prediction(
    members: Sequence[ModelCard],
    image: Image,
    working_shape: Sequence[int],
    statistics: MaskStatistics,
    component_counts: Mapping[int, int],
    scan_warnings: Sequence[str],
) -> Trust | None:
    """Return None if no member has a training summary.

    Args:
        component_counts: The result of `remove_islands`, which covers the classes that are one component.
    """
    names, assessments, max_dice = members[0].labels.class_names, [], dict[int, float]()
    for member in members:
        if summary := member.training:
            features = measure_features(image, member.preprocessing, summary.pixel)
            voxel_volume = compute_voxel_volume(image, member.preprocessing, working_shape)
            assessments.append(summary.assess_mask(features, statistics, voxel_volume, names))
            # The volume of a class with many components depends on the field of view, and bounds nothing.
            for index in component_counts.keys() & summary.sizes.keys():
                limit = summary.sizes[index].compute_max_dice(statistics.voxel_counts[index] * voxel_volume)
                max_dice[index] = max(limit, max_dice.get(index, 0))
    if not assessments:
        return None
    certainties = compute_certainties(statistics, find_required_classes(members))
    expected_dice = fmean(member.calibration.estimate_dice(certainties, max_dice) for member in members)
    faults = [
        f"Class {names[index]} has {count} separate components, where one is expected."
        for index, count in component_counts.items()
        if count > 1
    ]
    if image.array.min() == image.array.max():  # The network may be certain of an empty mask.
        faults.append("The scan is blank.")
    flag_threshold = fmean(member.flag_threshold for member in members)
    return combine_assessments(assessments, expected_dice, flag_threshold, [*scan_warnings, *faults])
