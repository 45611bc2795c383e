"""Locating a run's held-out cases again, and verifying them against the hashes in `run.json`."""

from dataclasses import replace
from pathlib import Path

from freqseg.data.cases import Case, Dataset
from freqseg.data.checks import check_dataset
from freqseg.data.labels import LabelSpec
from freqseg.errors import FreqsegError
from freqseg.inference.card import read_metadata
from freqseg.runs.base_classes import ClassAlignment
from freqseg.runs.directory import RunDirectory
from freqseg.runs.record import RunRecord, compute_case_digest
from freqseg.runs.request import DataSources, find_pooled_dataset, list_data_sources


def find_held_out_cases(run_directory: Path, data: DataSources | None = None) -> list[Case]:
    """Return the run's held-out cases, from `data` or else from where they were during training.

    Raises:
        FreqsegError: A case is missing, or its image or label differs from the one that was scored.
    """
    directory = RunDirectory(run_directory)
    record = directory.read_record()
    if data:
        dataset = find_pooled_dataset(list_data_sources(data), record.label_mapping)
    else:
        dataset = _find_original_dataset(directory, record)
    dataset = replace(dataset, cases=tuple(case for case in dataset.cases if case.split != "test"))
    # The classes that a case does not annotate follow from the other data sets.
    labels = read_metadata(run_directory).labels
    needs_all_cases = labels.is_partial or record.parent
    cases = tuple(case for case in dataset.cases if needs_all_cases or case.name in record.validation)
    verified, changed_names = _verify_cases(replace(dataset, cases=cases), record, labels)
    if changed_names and len(cases) < len(dataset.cases):
        # How label values are read can depend on the other cases, as with masks valued both 1 and 255.
        verified, changed_names = _verify_cases(dataset, record, labels)
    if changed_names:
        raise FreqsegError(
            f"{len(changed_names)} held-out case(s) differ from those of the run "
            f"({', '.join(changed_names[:5])}): the hash of the image or label does not match run.json. "
            "Give the unchanged training data with --data."
        )
    if missing_names := [name for name in record.validation if name not in verified]:
        raise FreqsegError(
            f"The files of case {missing_names[0]} were not found. Give the training data with --data."
        )
    return [verified[name] for name in record.validation]


def _find_original_dataset(directory: RunDirectory, record: RunRecord) -> Dataset:
    location = directory.read_data_location()
    if location.paths and not location.cases and all(path.exists() for path in location.paths):
        try:
            return find_pooled_dataset(location.paths, record.label_mapping)
        except FreqsegError as error:  # Its message names source directories, and could enter a report.
            raise FreqsegError("The training data cannot be read any more. Give it with --data.") from error
    return Dataset(directory.path, tuple(location.cases))


def _verify_cases(
    dataset: Dataset, record: RunRecord, labels: LabelSpec
) -> tuple[dict[str, Case], list[str]]:
    """Return the readable held-out cases that match their hash, and the names of those that do not."""
    if not dataset.cases:
        return {}, []
    result = check_dataset(dataset, lambda *_: None)
    cases = result.cases
    if record.parent:
        cases = ClassAlignment.from_labels(labels, result.label_spec, result.dataset).align_cases(cases)
    verified, changed_names = {}, []
    for case, image, label in zip(cases, result.digests, result.label_digests, strict=True):
        if case.name in record.validation:
            # The hash includes the index of the patient's group, which depends on the other cases.
            digests = (compute_case_digest(image, label, group) for group in range(len(record.cases)))
            if record.cases[case.name] in digests:
                verified[case.name] = case
            else:
                changed_names.append(case.name)
    return verified, changed_names
