"""`freqseg.train`, `freqseg.plan_training` and `freqseg.predict`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from freqseg.data.mapping import MappingSource
from freqseg.errors import emit_warning
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.files import OutputOptions, predict_files
from freqseg.inference.model import Model, StrPath, load
from freqseg.inference.results import PredictionResult, PredictionResults
from freqseg.reports.batch_page import BatchPage
from freqseg.runs.base_model import BaseSource
from freqseg.runs.cross_validation import train_folds
from freqseg.runs.custom_parts import CustomLosses, CustomParts
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback
from freqseg.runs.recipe import Recipe
from freqseg.runs.request import DataSources, TrainingRequest
from freqseg.runs.settings import RecipeSource
from freqseg.runs.train import RunOptions, RunResult, TrainingSession, open_session
from freqseg.training.batches import AugmentFunction
from freqseg.training.distributed import DistributedContext


def train(
    data: DataSources,
    out: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: RecipeSource | None = None,
    settings: Mapping[str, Any] | None = None,
    init: BaseSource | None = None,
    folds: int | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    label_mapping: MappingSource = None,
    resume: bool = False,
    network: NetworkSource | None = None,
    losses: CustomLosses | None = None,
    augment: AugmentFunction | None = None,
    report: bool = True,
    tensorboard: bool = False,
    callback: TrainingCallback | None = None,
    start_time: float | None = None,
) -> Model:
    """Train on labelled scans, write the run to the directory `out`, and return its model.

    Args:
        data: A directory or CSV file, or a list of them. Their classes and channels are matched by name.
        minutes: The wall-clock time of the whole call. Without this or `steps`, 10, or 1 with `init`.
        recipe: A built-in recipe's name, a TOML file, or the result of `plan_training`. The planner fills in
            what it leaves out.
        settings: Recipe values on top of that, such as `{"loss.fourier": 1.0}`.
        init: A run directory or a loaded model to fine-tune. It is not modified. The new model keeps its
            network, preprocessing and classes, and gains each further class of `data`.
        folds: Cross-validate with this many folds, which share `minutes`. The result is their ensemble.
        label_mapping: Classes to read as others, by name or value, such as `{"tumor": "tumour", 2: 1}`.
        resume: Continue the run in `out`, if there is one.
        network: A module from (B, C, *patch) images to (B, K, *patch) logits, which is copied; or a factory,
            which is called after seeding with those of `in_channels`, `classes` and `dims` that it names.
        losses: Further terms as `{name: (loss, weight)}`, each logged under its name. A loss maps logits
            and (B, 1, *patch) int64 class indices to a scalar.
        augment: Maps each batch's `(images, labels)` to new ones, after the built-in augmentations.
        report: Write `out/report.html` at the end, within `minutes`.
        tensorboard: Also write the log for TensorBoard, to `out/tensorboard`.
        callback: Receives the plan and the progress. Without one, nothing is printed.
        start_time: The `time.monotonic()` from which `minutes` counts, if that is before this call.
    """
    parts = CustomParts(network, {} if losses is None else losses, augment)
    request = TrainingRequest.from_arguments(
        data,
        parts,
        recipe,
        settings,
        minutes=minutes,
        steps=steps,
        seed=seed,
        label_mapping=label_mapping,
        start_time=start_time,
        init=init,
    )
    if request.base:
        request.base.validate_output_directory(Path(out))
    options = RunOptions(resume, tensorboard, report, callback or TrainingCallback())
    directory = RunDirectory(Path(out))
    with open_session(device) as session:
        if report and session.context.is_main_process:
            # Before planning, so that the budget covers it: matplotlib's first import builds a font cache.
            import_module("freqseg.reports.run_page")
        if folds is None and not (resume and directory.folds_file.exists()):
            result = session.train_run(request, directory, options)
            _conclude_run(result, session, report)
            return result.model
        with closing(train_folds(session, request, directory, options, folds)) as results:
            for result in results:
                _conclude_run(result, session, report)
        session.context.barrier()  # Rank 0 has written the last fold.
        return load(out, device=session.device, network=network)


def plan_training(
    data: DataSources,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: RecipeSource | None = None,
    settings: Mapping[str, Any] | None = None,
    init: BaseSource | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    label_mapping: MappingSource = None,
    network: NetworkSource | None = None,
    losses: CustomLosses | None = None,
) -> Recipe:
    """Check the data, and return the recipe that `train` would use with these arguments. Nothing is written.

    With `minutes`, the recipe depends on the device's measured speed. To train exactly this recipe, pass
    it to `train` as `recipe`.
    """
    parts = CustomParts(network, {} if losses is None else losses)
    request = TrainingRequest.from_arguments(
        data,
        parts,
        recipe,
        settings,
        minutes=minutes,
        steps=steps,
        seed=seed,
        label_mapping=label_mapping,
        init=init,
    )
    with open_session(device, DistributedContext()) as session:
        return session.preview_run(request).record.recipe


def predict(
    model: Model | StrPath,
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    probabilities: bool = False,
    dicom_seg: bool = False,
    rtstruct: bool = False,
    segments: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
    on_result: Callable[[PredictionResult, int], None] | None = None,
) -> PredictionResults:
    """Write `out/<input's name>` for every scan in `inputs`: files, directories, DICOM series or a CSV.

    Scans that an earlier call finished are skipped. `out/trust.csv` lists the masks, worst first, and
    `out/volumes.csv` their volumes. Each reason to review a mask, each failed scan and each edited mask that
    is kept is also issued as a `FreqsegWarning`.

    Args:
        model: A loaded model, or a run directory.
        probabilities: Also write each class's probability, under `out/probabilities`.
        dicom_seg: For DICOM inputs, also write a DICOM SEG, under `out/dicom-seg`.
        rtstruct: For DICOM inputs, also write an RT Structure Set, under `out/rtstruct`.
        segments: A TOML file with the names, colours and DICOM codes of the classes.
        overwrite: Predict every scan again, and replace files that `predict` did not write or that were
            edited since. Never an input.
        report: Write `out/report.html`.
        on_result: Called with each result and the number of scans.
    """

    def report_result(result: PredictionResult, scan_count: int) -> None:
        for message in result.messages:
            emit_warning(f"{result.name}: {message}")
        if on_result:
            on_result(result, scan_count)

    return predict_files(
        model if isinstance(model, Model) else load(model),
        [Path(inputs)] if isinstance(inputs, str | PathLike) else [Path(path) for path in inputs],
        Path(out),
        OutputOptions(probabilities, dicom_seg, rtstruct, Path(segments) if segments else None, overwrite),
        BatchPage() if report else None,
        report_result,
        emit_warning,
    )


def _conclude_run(result: RunResult, session: TrainingSession, report: bool) -> None:
    if not session.context.is_main_process:
        return
    if result.was_finished:
        emit_warning(f"The run in {result.directory.path} is already finished.")
    elif report:
        _write_report(result)


def _write_report(result: RunResult) -> None:
    from freqseg.reports.run_page import build_closing_report

    directory = result.directory
    try:
        build_closing_report(directory, result.model, result.deadline, result.held_out_cases).save(
            directory.report_file
        )
    except Exception as error:  # No error in the report may make the finished run look like a failure.
        emit_warning(
            f"The model is saved, but its report failed: {error} Try `freqseg report {directory.path}`."
        )
