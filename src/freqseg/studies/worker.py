"""One run of a study: training, then scoring. A worker reports through files alone."""

import shutil
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import fmean

from filelock import FileLock, Timeout

from freqseg import io
from freqseg.data.cases import Dataset, load_case
from freqseg.errors import FreqsegError
from freqseg.hardware import select_device
from freqseg.inference.model import Model
from freqseg.io.records import write_record
from freqseg.io.redaction import DirectoryRedactor
from freqseg.metrics import find_slice_axis
from freqseg.runs.directory import RunDirectory
from freqseg.runs.train import train
from freqseg.runs.validation import score_cases
from freqseg.studies.directory import FailureRecord, JobRecord
from freqseg.studies.examples import write_examples
from freqseg.studies.jobs import Job, hash_named_code
from freqseg.studies.noise import add_label_noise
from freqseg.studies.results import Cost


def execute_job(job: Job, device: str | None) -> None:
    """Complete `job`, unless another process holds its lock. A failure is recorded instead of raised."""
    with suppress(Timeout), FileLock(job.directory.get_lock_file(job.key), blocking=False):
        job.directory.get_failure_file(job.key).unlink(missing_ok=True)
        try:
            if job.unscored_cohorts:
                _train_and_score(job, device)
        except FreqsegError as error:
            _record_failure(job, str(error))
        except Exception as error:  # No error in one run may stop the others.
            _record_failure(
                job, " ".join(traceback.format_exception_only(error)).strip(), traceback.format_exc()
            )


def record_process_exit(job: Job, message: str, details: str = "") -> None:
    """Record a failure for a job whose process left neither scores nor an error, unless it is locked."""
    with suppress(Timeout), FileLock(job.directory.get_lock_file(job.key), blocking=False):
        if job.unscored_cohorts and job.error is None:
            _record_failure(job, message, details)


def _record_failure(job: Job, message: str, details: str = "") -> None:
    datasets = [cohort.dataset for cohort in (job.training, job.source, *job.tests.values())]
    redactor = DirectoryRedactor(path for dataset in datasets for path in dataset.source_paths)
    message, details = map(redactor.remove_directories, (message, details))
    record = FailureRecord(error=message, details=details)
    write_record(job.directory.get_failure_file(job.key), record)


def _train_and_score(job: Job, device_name: str | None) -> None:
    if changed_names := [
        name for name, digest in hash_named_code([job.parts]).items() if digest != job.code[name]
    ]:
        raise FreqsegError(
            f"The code of {', '.join(changed_names)} changed after the study started. Start it again."
        )
    device, run = select_device(device_name), RunDirectory(job.run_directory)
    record_file = job.directory.get_record_file(job.key)
    record = job.directory.read_job_record(job.key)
    if not (record and run.has_progress()):
        record = JobRecord(
            name=job.name, configuration=job.configuration, code=job.code, device_type=device.type
        )
        write_record(record_file, record)
    with job.parts.load() as parts:
        with _prepare_training_data(job) as dataset:
            model = train(dataset, run.path, settings=job.settings, device=device, resume=True, **parts)
        write_record(record_file, record.model_copy(update=_measure_run(job, run, model)))
        held_out_names = set(run.read_record().validation)
        for cohort in job.unscored_cohorts:
            cases = [c for c in cohort.dataset.cases if cohort is not job.source or c.name in held_out_names]
            # The classes are the reference's, so a class that noise erased from training counts as missed.
            scores = score_cases(model, cases, cohort.labels, by_slice=True)
            write_examples(job.directory.get_examples_file(job.key, cohort.key), model, cohort, cases)
            scores.save(job.get_scores_file(cohort))


def _measure_run(job: Job, run: RunDirectory, model: Model) -> dict[str, object]:
    log = run.read_log()
    parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
    weights = run.read_record().recipe.loss.model_dump() | {
        name: loss.weight for name, loss in job.parts.losses.items()
    }
    total = _average_magnitude(log, "loss") or 1
    return {
        "cost": Cost(seconds=log[-1]["seconds"], steps=log[-1]["step"], parameters=parameter_count),
        "loss_fractions": {term: _average_magnitude(log, term) / total for term, w in weights.items() if w},
    }


def _average_magnitude(log: Sequence[Mapping[str, float]], column: str) -> float:
    return fmean([abs(row[column]) for row in log if column in row] or [0])


@contextmanager
def _prepare_training_data(job: Job) -> Iterator[Dataset]:
    """Yield the training cases. With `job.noise`, their labels are temporary files."""
    cohort = job.training
    if job.noise is None:
        yield cohort.dataset
        return
    directory, cases = job.run_directory.with_name(f".{job.key}-labels"), []
    try:
        for index, case in enumerate(cohort.dataset.cases):
            image, label = load_case(case)
            noisy_label = add_label_noise(
                label,
                image.spacing,
                job.noise,
                seed=int(cohort.summaries[case.name].image_digest, 16),
                slice_axis=find_slice_axis(image),
                background=cohort.labels.values[0],
                ignore=cohort.labels.ignore,
            )
            is_raster_image = image.rows_first and not image.has_position
            path = directory / f"{index}{'.tif' if is_raster_image else '.nii.gz'}"
            io.write_mask(noisy_label, image, path)
            cases.append(replace(case, label=path, merge=(), extra_labels=(), structure_names=()))
        yield replace(cohort.dataset, cases=tuple(cases))
    finally:
        shutil.rmtree(directory, ignore_errors=True)
