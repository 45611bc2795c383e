"""A data set, checked, measured and split: the input of the planner."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from freqseg.data.case_statistics import CaseStatistics, measure_case, measure_region_case
from freqseg.data.cases import Case, Dataset, load_case
from freqseg.data.checks import DatasetCheckResult, check_dataset
from freqseg.data.fingerprint import Fingerprint, compute_fingerprint
from freqseg.data.grouping import ImageIdentity, group_cases, identify_image
from freqseg.data.labels import LabelSpec
from freqseg.data.split import select_fold_cases, select_validation_cases
from freqseg.errors import FreqsegError
from freqseg.io import Image
from freqseg.io.names import format_names
from freqseg.parallel import map_in_threads
from freqseg.runs.base_classes import ClassAlignment
from freqseg.runs.base_model import BaseRun
from freqseg.runs.recipe import Split
from freqseg.runs.record import compute_case_digest, shorten_digest

# With a base model, each of fewer patients is worth more in training than as a noisy score.
MIN_FINE_TUNING_SPLIT_SIZE = 5


@dataclass(frozen=True)
class DatasetAnalysis:
    """The analysis of a data set, without the cases that it assigns to the test split.

    Attributes:
        fingerprint: The statistics of the training cases alone.
        digests: For each case name, a hash of its image, label, spacing and group.
        trained_images: A hash of each training image.
        seen_names: The cases of the patients that the base model trained on.
        max_voxel_count: The voxel count of the largest scan, over all its channels.
    """

    training: list[Case]
    validation: list[Case]
    fingerprint: Fingerprint
    labels: LabelSpec
    digests: dict[str, str]
    trained_images: list[str]
    seen_names: set[str]
    notes: list[str]
    max_voxel_count: int

    @classmethod
    def from_dataset(cls, dataset: Dataset, split: Split, seed: int, base: BaseRun | None = None) -> Self:
        """With `base`, the cases and `labels` have its classes, and its training cases are not held out."""
        test_cases = [case for case in dataset.cases if case.split == "test"]
        dataset = replace(dataset, cases=tuple(case for case in dataset.cases if case.split != "test"))
        _validate_stated_split(dataset, split)
        checked = check_dataset(dataset, _measure_case)
        checked.raise_problems()
        cases, labels = checked.cases, checked.label_spec
        if base:
            alignment = ClassAlignment.from_labels(base.metadata.labels, labels, checked.dataset)
            cases, labels = alignment.align_cases(cases), alignment.labels
        statistics, identities = zip(*checked.measurements, strict=True)
        groups, grouping_notes = group_cases(cases, identities, checked.digests, checked.values, test_cases)
        notes = [*checked.notes, *grouping_notes]
        if base and alignment.unlabelled_values:
            labelled = labels.select_labelled_classes(alignment.unlabelled_values)
            names = [region.name for key, region in labels.foreground_classes.items() if key not in labelled]
            notes.append(
                f"The data does not label the class {format_names(names)}, so the base model's predictions "
                "stand in for it."
            )
        if test_cases:
            notes.append(f"The {len(test_cases)} case(s) of the test split are not used.")

        validation_indices = {index for index, case in enumerate(cases) if case.split == "val"}
        if split.folds:
            validation_indices = set(select_fold_cases(groups, split.folds, split.fold))
        elif not validation_indices and not base:
            validation_indices = set(select_validation_cases(groups, checked.values, split.validation, seed))
            if split.validation != 0 and not validation_indices:
                notes.append(
                    "No patient can be held out for validation, so this run has no validation score."
                )
        is_seen = np.zeros(len(cases), bool)
        if base:
            is_seen = np.isin(groups, groups[base.find_trained_cases(checked.digests, checked.label_digests)])
            validation_indices = _select_unseen_cases(
                base, checked, groups, is_seen, validation_indices, split, seed, notes
            )
        training_indices = [index for index in range(len(cases)) if index not in validation_indices]

        training = [cases[index] for index in training_indices]
        training_statistics = [statistics[index] for index in training_indices]
        if labels.regions:  # They are known only after every label has been read.
            training_statistics = list(
                map_in_threads(lambda case: measure_region_case(*load_case(case), labels), training)
            )
        elif any(cases[index].merge != checked.cases[index].merge for index in training_indices):
            training_statistics = list(map_in_threads(lambda case: measure_case(*load_case(case)), training))
        fingerprint = compute_fingerprint(
            training_statistics, labels, [case.unlabelled_values for case in training]
        )
        digests = map(
            compute_case_digest, checked.digests, checked.label_digests, groups.tolist(), strict=True
        )
        return cls(
            training=training,
            validation=[cases[index] for index in sorted(validation_indices)],
            fingerprint=fingerprint,
            labels=labels,
            digests={case.name: digest for case, digest in zip(cases, digests, strict=True)},
            trained_images=[shorten_digest(checked.digests[index]) for index in training_indices],
            seen_names={cases[index].name for index in np.flatnonzero(is_seen)},
            notes=notes,
            max_voxel_count=fingerprint.channel_count * max(int(case.shape.prod()) for case in statistics),
        )


def _select_unseen_cases(
    base: BaseRun,
    checked: DatasetCheckResult[Any],
    groups: np.ndarray,
    is_seen: np.ndarray,
    stated_indices: set[int],
    split: Split,
    seed: int,
    notes: list[str],
) -> set[int]:
    """Return validation cases of patients that `base` did not train on, and append to `notes`."""
    if split.folds and is_seen.any():
        names = format_names([checked.cases[index].name for index in np.flatnonzero(is_seen)])
        raise FreqsegError(
            f"The base model trained on the patients of {names}, so no fold can hold them out. "
            "Remove those cases, or omit --folds."
        )
    indices = {index for index in stated_indices if not is_seen[index]}
    if seen_names := [checked.cases[index].name for index in sorted(stated_indices - indices)]:
        notes.append(
            f"The base model trained on the patients of {format_names(seen_names)}, so they are used for "
            "training instead of validation."
        )
    unseen = np.flatnonzero(~is_seen)
    unseen_groups, group_indices = np.unique(groups[unseen], return_inverse=True)
    if not stated_indices and len(unseen_groups) >= (1 if split.validation else MIN_FINE_TUNING_SPLIT_SIZE):
        values = [checked.values[index] for index in unseen]
        indices = set(unseen[select_validation_cases(group_indices, values, split.validation, seed)].tolist())
    if not indices and split.validation != 0:
        notes.append(
            f"There are too few cases to hold any out, so the run has no scores before and after. That needs "
            f"{MIN_FINE_TUNING_SPLIT_SIZE} patients that the base model did not train on, and the data has "
            f"{len(unseen_groups)}. Check the new model on other cases with `freqseg compare`."
        )
    elif indices and base.record is None:
        notes.append(
            "The base model has no run.json, so it is not known whether it trained on the held-out cases."
        )
    return indices


def _validate_stated_split(dataset: Dataset, split: Split) -> None:
    partitions = {case.split or "train" for case in dataset.cases}
    if "train" not in partitions and not dataset.problems:
        raise FreqsegError(
            f"The data set {dataset.root} has no training case. Set some rows' split to train."
        )
    if "val" in partitions and (split.folds or split.validation is not None):
        setting = "split.folds" if split.folds else "split.validation"
        raise FreqsegError(
            f"{setting} cannot apply, because the split column of the data set {dataset.root} selects the "
            "validation cases. Remove the setting, or change the val rows to train."
        )


def _measure_case(case: Case, image: Image, label: np.ndarray | None) -> tuple[CaseStatistics, ImageIdentity]:
    assert label is not None
    return measure_case(image, label), identify_image(image)
