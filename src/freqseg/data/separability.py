"""How well a few features of single voxels tell the classes apart, by cross-validated nearest neighbours."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

FOLD_COUNT = 3
NEIGHBOUR_COUNT = 9


class FeatureSample(NamedTuple):
    """Voxels of one class in one case."""

    voxel_fraction: float
    features: np.ndarray  # (n, feature_count)


def score_separability(
    cases: Sequence[Mapping[int, FeatureSample]], class_count: int, offset: float = 0
) -> np.ndarray:
    """(2, class_count - 1): each foreground class's Dice against all classes, and against foreground ones.

    Features are standardised. `offset` shifts those of the test voxels, up and down in turn.
    """
    entries = [(number, index, sample) for number, case in enumerate(cases) for index, sample in case.items()]
    counts = [len(sample.features) for *_, sample in entries]
    case_numbers, classes, fractions = (
        np.repeat(column, counts)
        for column in zip(*((n, i, s.voxel_fraction) for n, i, s in entries), strict=True)
    )
    weights = fractions / np.repeat(counts, counts)
    features = np.concatenate([sample.features for *_, sample in entries])
    features = features / (features.std(0) + 1e-12)
    # Ties between equal features would otherwise go to whichever class comes first.
    features = features + np.random.default_rng(0).normal(0, 1e-3, features.shape)
    folds = (case_numbers if len(cases) >= FOLD_COUNT else np.arange(len(classes))) % FOLD_COUNT
    balanced_weights = (classes > 0) * weights / np.bincount(classes, weights)[classes]
    return np.array(
        [
            _cross_validate(features, classes, w, folds, class_count, offset)[1:]
            for w in (weights, balanced_weights)
        ]
    )


def _cross_validate(
    features: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    class_count: int,
    offset: float,
) -> np.ndarray:
    confusion = np.zeros((class_count, class_count))
    for fold in range(FOLD_COUNT):
        training, test = (
            np.flatnonzero(selected & (weights > 0)) for selected in (folds != fold, folds == fold)
        )
        if len(training) < NEIGHBOUR_COUNT or not len(test):
            continue
        offsets = offset * (-1.0) ** np.arange(len(test))[:, None]
        neighbours = training[KDTree(features[training]).query(features[test] + offsets, NEIGHBOUR_COUNT)[1]]
        votes = np.zeros((len(test), class_count))
        np.add.at(votes, (np.arange(len(test))[:, None], classes[neighbours]), weights[neighbours])
        np.add.at(confusion, (classes[test], votes.argmax(1)), weights[test])
    return 2 * confusion.diagonal() / np.maximum(confusion.sum(0) + confusion.sum(1), 1e-12)
