"""Selecting validation cases, in whole groups."""

from collections.abc import Sequence

import numpy as np

from freqseg.errors import FreqsegError

DEFAULT_VALIDATION_FRACTION = 0.12
DEFAULT_MAX_VALIDATION_GROUPS = 10  # Further groups are more useful for training.


def select_validation_cases(
    groups: np.ndarray, label_values: Sequence[Sequence[int]], fraction: float | None, seed: int
) -> list[int]:
    """Return the case indices of about `fraction` of the groups. Every class keeps a training case."""
    group_count = int(groups.max()) + 1
    if fraction is None:
        fraction = min(DEFAULT_VALIDATION_FRACTION, DEFAULT_MAX_VALIDATION_GROUPS / group_count)
    remaining_count = min(max(1, round(fraction * group_count)), group_count - 1) if fraction else 0
    is_validation = np.zeros(len(groups), bool)
    class_masks = [
        np.array([value in values for values in label_values]) for value in set().union(*label_values)
    ]
    order = np.random.default_rng(seed).permutation(group_count).tolist()
    # Start with a group that has foreground, so that the score does not rest on empty labels alone.
    foreground_groups = {
        g for g, values in zip(groups.tolist(), label_values, strict=True) if len(values) > 1
    }
    first_group = [group for group in order if group in foreground_groups][:1]
    for group in dict.fromkeys(first_group + order):
        if not remaining_count:
            break
        candidate = is_validation | (groups == group)
        if all((has_class & ~candidate).any() for has_class in class_masks):
            is_validation, remaining_count = candidate, remaining_count - 1
    return np.flatnonzero(is_validation).tolist()


def select_fold_cases(groups: np.ndarray, fold_count: int, fold_index: int) -> list[int]:
    """Return the case indices of one cross-validation fold. The folds are the same for every seed."""
    group_count = int(groups.max()) + 1
    if not fold_index < fold_count <= group_count:
        raise FreqsegError(
            f"Cannot select fold {fold_index} of {fold_count} from {group_count} patients. "
            "split.fold counts from 0, and split.folds must not exceed the number of patients."
        )
    fold_indices = np.random.default_rng(0).permutation(group_count)[groups] % fold_count
    return np.flatnonzero(fold_indices == fold_index).tolist()
