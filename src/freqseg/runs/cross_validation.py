"""Cross-validation: one ordinary run for each fold, within one budget, and their combined scores."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from freqseg.data.mapping import LabelMapping
from freqseg.errors import FreqsegError
from freqseg.inference.folds import FoldIndex
from freqseg.io.records import read_record, write_record
from freqseg.metrics import Evaluation
from freqseg.runs.directory import RunDirectory
from freqseg.runs.request import TrainingRequest
from freqseg.runs.resume import (
    ResumeError,
    describe_changes,
    describe_mapping_changes,
    describe_parent_change,
    describe_part_changes,
)
from freqseg.runs.settings import DEFAULT_SETTINGS, resolve_settings
from freqseg.runs.train import RunOptions, RunResult, TrainingSession, explain_os_error


class CrossValidationRecord(FoldIndex):
    """`folds.json`: the arguments of the whole command, which the folds that have not begun still need."""

    settings: dict[str, Any]
    parent: str | None = None
    custom_parts: dict[str, str] = {}
    label_mapping: LabelMapping = ()


def train_folds(
    session: TrainingSession,
    request: TrainingRequest,
    directory: RunDirectory,
    options: RunOptions,
    fold_count: int | None,
) -> Generator[RunResult]:
    """Train and yield each fold. The time until the next is requested counts towards the budget.

    `fold_count` is None to resume with the stored one.
    """
    if fold_count is not None:
        create_fold_request(request, fold_count, 0)  # Validates the arguments before anything is written.
    if not session.context.is_main_process:
        for index in range(fold_count or _read_record(directory).fold_count):
            yield session.train_run(request, directory.get_fold(index), options)
        return
    with explain_os_error(directory), directory.claim(options.resume):
        with _open_record(request, directory, options.resume, fold_count) as record:
            request = replace(request, settings=record.settings, label_mapping=record.label_mapping)
            for index in range(record.fold_count):
                fold_request = create_fold_request(request, record.fold_count, index)
                result = session.train_run(fold_request, directory.get_fold(index), options)
                yield result
                if result.deadline:  # An overrun is charged to the next fold.
                    request = replace(request, start_time=min(result.deadline, time.monotonic()))
        folds = [directory.get_fold(index) for index in range(record.fold_count)]
        if record.parent:
            Evaluation.from_files([fold.base_scores_file for fold in folds]).save(directory.base_scores_file)
        Evaluation.from_files([fold.scores_file for fold in folds]).save(directory.scores_file)


def create_fold_request(request: TrainingRequest, fold_count: int, index: int) -> TrainingRequest:
    """Each fold gets an equal part of a budget in minutes, or the whole of a budget in steps."""
    if not isinstance(fold_count, int) or fold_count < 2:
        raise FreqsegError(f"folds must be an integer >= 2, got {fold_count!r}.")
    if key := next((key for key in request.explicit_settings if key.startswith("split.")), None):
        raise FreqsegError(f"--folds selects the held-out cases, so it cannot be combined with {key}.")
    settings = request.settings_with_budget
    if minutes := settings.get("train.minutes"):
        settings = settings | {"train.minutes": minutes / fold_count}
    return replace(
        request, settings=resolve_settings(None, settings, {"split.folds": fold_count, "split.fold": index})
    )


@contextmanager
def _open_record(
    request: TrainingRequest, directory: RunDirectory, resume: bool, fold_count: int | None
) -> Iterator[CrossValidationRecord]:
    """Yield the stored record, or write a new one. That is removed if the first fold rejects its input."""
    if resume and directory.folds_file.exists():
        record = _read_record(directory)
        changes = describe_changes({"folds": record.fold_count}, {"folds": fold_count or record.fold_count})
        changes += describe_changes(DEFAULT_SETTINGS | record.settings, request.settings)
        changes += describe_part_changes(record.custom_parts, request.parts)
        changes += describe_parent_change(record.parent, request)
        changes += describe_mapping_changes(record.label_mapping, request.label_mapping)
        fold_count = fold_count or record.fold_count
        if not changes:
            yield record
            return
    else:
        changes = ["it is not a cross-validation"]
    if directory.has_progress():
        raise ResumeError(directory, changes)
    assert fold_count is not None
    record = CrossValidationRecord(
        fold_count=fold_count,
        settings=request.settings_with_budget,
        parent=request.parent,
        custom_parts=request.parts.get_names(),
        label_mapping=request.label_mapping,
    )
    directory.remove_unstarted_run()
    write_record(directory.folds_file, record)
    try:
        yield record
    finally:
        if not directory.get_fold(0).has_run():
            directory.remove_unstarted_run()


def _read_record(directory: RunDirectory) -> CrossValidationRecord:
    return read_record(directory.folds_file, CrossValidationRecord)
