"""Island removal, for classes that are one connected component in every training case."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from scipy import ndimage

from freqseg.data.labels import get_class_members, select_class
from freqseg.data.resample import Box, find_bounding_box, shift_box
from freqseg.inference.probabilities import Probabilities

MIN_MASS_FRACTION = 0.5  # of the main component's summed probability; a larger component is always kept
MIN_CONFIDENCE = 0.8  # mean probability of a confident component
MIN_RELATIVE_CONFIDENCE = 0.9  # of the main component's mean probability, if that gives a lower threshold


def remove_islands(probabilities: Probabilities, min_voxel_counts: Mapping[int, float]) -> dict[int, int]:
    """Reassign islands to their next most probable class, in place. Return each class's component count.

    Args:
        min_voxel_counts: By class index, the size from which a confident component is always kept.
    """
    component_counts, modified_boxes = {}, []
    pending, regions = deque(min_voxel_counts), probabilities.regions
    while pending:
        index = pending.popleft()
        box = find_bounding_box(select_class(probabilities.predicted_classes.numpy(), index, regions))
        if box is None:
            continue
        component_counts[index], recipients = _filter_components(
            probabilities, index, box, min_voxel_counts[index]
        )
        if recipients:
            modified_boxes.append(box)
        # Reassigned voxels can form an island of the class that received them.
        affected = {i for i in min_voxel_counts if recipients.intersection(get_class_members(i, regions))}
        pending.extend(sorted(affected - {*pending}))
    # Renormalising earlier would make such an island look confident.
    for box in modified_boxes:
        for chunk in probabilities.iterate_chunks(box):
            probabilities.renormalise_box(chunk)
    return component_counts


def _filter_components(
    probabilities: Probabilities, index: int, box: Box, min_voxel_count: float
) -> tuple[int, set[int]]:
    """Return the number of components kept, and the label indices that received the voxels of the others."""
    predicted = probabilities.predicted_classes.numpy()
    components, count = ndimage.label(
        select_class(predicted[box], index, probabilities.regions), np.ones((3, 3, 3))
    )
    if count == 1:
        return 1, set()
    chunks = [(chunk, components[shift_box(chunk, box, -1)]) for chunk in probabilities.iterate_chunks(box)]
    masses, voxel_counts = np.zeros((2, count + 1))
    for chunk, component_ids in chunks:
        inside = component_ids > 0
        values = probabilities.get_class_probability(chunk, index).numpy()
        masses += np.bincount(component_ids[inside], values[inside], count + 1)
        voxel_counts += np.bincount(component_ids[inside], minlength=count + 1)
    confidences = masses / voxel_counts.clip(1)
    min_confidence = min(MIN_CONFIDENCE, MIN_RELATIVE_CONFIDENCE * confidences[masses.argmax()])
    is_plausible = (confidences >= min_confidence) & (voxel_counts >= min_voxel_count)
    is_island = ~is_plausible & (masses < MIN_MASS_FRACTION * masses.max())
    is_island[0] = False
    recipients: set[int] = set()
    for chunk, component_ids in chunks:
        voxels = is_island[component_ids]
        probabilities.suppress_class(chunk, torch.from_numpy(voxels), index)
        recipients.update(np.unique(predicted[chunk][voxels]).tolist())
    return count - int(is_island.sum()), recipients
