"""Execution of a planned run: prepare the data, fit the network within the budget, and score it."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import prod, sqrt

import torch

from freqseg import io
from freqseg.data.cases import Case, load_case
from freqseg.data.store import PreparedCase, map_cases, memory_map_cases, write_cases
from freqseg.inference.card import read_metadata
from freqseg.inference.model import Model
from freqseg.inference.trust import CaseMeasurements, TrainingSummaryBuilder
from freqseg.networks.thin_maps import register_thin_map_hooks
from freqseg.parallel import MAX_WORKERS, map_in_threads
from freqseg.runs.base_classes import fill_unlabelled_classes
from freqseg.runs.base_model import BaseRun
from freqseg.runs.base_summary import merge_summaries
from freqseg.runs.base_weights import load_base_weights
from freqseg.runs.builders import build_model, build_objective, build_trainer
from freqseg.runs.calibration import estimate_calibration_seconds, measure_cases, validate_model
from freqseg.runs.custom_parts import CustomParts
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback
from freqseg.runs.plan import RunPlan
from freqseg.runs.record import RunRecord
from freqseg.runs.request import TrainingRequest
from freqseg.runs.validation import compute_quick_dice, score_cases
from freqseg.training.budget import Budget
from freqseg.training.distributed import DistributedContext
from freqseg.training.loop import Progress, fit_network
from freqseg.training.objective import Objective
from freqseg.training.threads import ThreadGovernor
from freqseg.training.trainer import Trainer

MAX_MONITORED_CASE_COUNT = 8  # validated during training; the final scores cover every held-out case
MAX_RECALIBRATION_CASE_COUNT = 5  # Each costs a prediction, within a budget of a minute.
MAX_PREPARED_VOXEL_COUNT = 1 << 28  # over the cases that are prepared concurrently: about 4 GiB


@dataclass(frozen=True)
class Execution:
    """The work of rank 0, which is the only process without torchrun."""

    directory: RunDirectory
    plan: RunPlan
    objective: Objective
    parts: CustomParts
    context: DistributedContext
    callback: TrainingCallback

    def run(self, budget: Budget) -> float | None:
        """Train and score. Return the `time.monotonic()` at which the minutes end, if there are any."""
        model, analysis, recipe = self.plan.model, self.plan.analysis, self.plan.record.recipe
        labels, base = model.metadata.labels, self.plan.base
        base_summary = base.metadata.training if base else None
        pixel_size = base_summary.pixel if base_summary else sqrt(prod(analysis.fingerprint.spacing[1:]))
        summariser = TrainingSummaryBuilder(
            model.metadata.preprocessing, pixel_size, len(labels.class_names), labels.region_indices
        )
        with ExitStack() as stack:
            start_time = time.monotonic()
            training_cases = stack.enter_context(self._store(self._prepare(analysis.training, summariser)))
            monitored_cases = stack.enter_context(
                memory_map_cases(
                    self._prepare(analysis.validation[:MAX_MONITORED_CASE_COUNT]), self.directory.path
                )
            )
            case_count = len(training_cases) + len(monitored_cases)
            preparation_seconds = self._worker_count * (time.monotonic() - start_time) / case_count
            summary = summariser.build_summary()
            if base_summary:
                summary = merge_summaries(base_summary, summary, summariser.cases)
            self._update_metadata(training=summary)
            if base:
                self._assess_base(base)

            trainer = build_trainer(
                recipe, model, self.objective, self.parts, training_cases, self.context, base is not None
            )
            progress = _restore_checkpoint(trainer, self.directory)
            budget = budget.deduct(progress.seconds)
            scoring_seconds = 0.0
            if budget.minutes and monitored_cases:
                scoring_seconds = self._estimate_scoring_seconds(
                    monitored_cases[0], preparation_seconds, budget
                )
            budget = budget.reserve(scoring_seconds)
            if budget.is_overrun(time.monotonic(), progress.done):
                self.plan.warning_log.emit(
                    "Preparing and scoring the data take most of the time budget, so this run will overrun."
                )
            self._fit(trainer, budget, progress, monitored_cases)
        deadline = time.monotonic() + scoring_seconds if budget.minutes else None
        scores = validate_model(
            model, analysis.validation, labels, step_count=progress.step, deadline=deadline
        )
        self.directory.write_metadata(model.metadata)
        self._write_final_log(progress)
        self.directory.finalize(get_record_with_warnings(self.plan), scores)
        return budget.deadline

    def _fit(
        self, trainer: Trainer, budget: Budget, progress: Progress, monitored_cases: Sequence[PreparedCase]
    ) -> None:
        model = self.plan.model
        with (
            self.callback.enter_training(progress),
            closing(ThreadGovernor(progress.step)) as governor,
            register_thin_map_hooks(model.network),
        ):

            def on_step(progress: Progress, remaining_seconds: float) -> None:
                if budget.minutes and model.device.type == "cpu":
                    governor.update(progress.step)
                self.callback.on_step(progress, remaining_seconds)

            fit_network(
                trainer,
                budget,
                progress,
                validate=partial(compute_quick_dice, model, monitored_cases),
                save=partial(self._save, trainer),
                on_step=on_step,
            )

    def _save(self, trainer: Trainer, progress: Progress) -> None:
        self.directory.write_checkpoint(progress, trainer.get_state(), trainer.network.state_dict())
        if not self.directory.write_log(progress.log):
            self.plan.warning_log.emit(
                f"Cannot write {self.directory.log_file.name}, which another program may have open. "
                "Training continues, and tries again at each checkpoint."
            )

    def _write_final_log(self, progress: Progress) -> None:
        if not self.directory.write_log(progress.log):
            path = self.directory.fallback_log_file
            io.write_csv(path, progress.log)
            self.plan.warning_log.emit(
                f"{self.directory.log_file.name} is locked: the log is in {path.name}."
            )

    @property
    def _worker_count(self) -> int:
        max_by_memory = MAX_PREPARED_VOXEL_COUNT // self.plan.analysis.max_voxel_count
        return max(1, min(MAX_WORKERS, torch.get_num_threads(), max_by_memory))

    def _prepare(
        self, cases: Sequence[Case], summariser: TrainingSummaryBuilder | None = None
    ) -> Iterator[PreparedCase]:
        preprocessing, labels = self.plan.model.metadata.preprocessing, self.plan.model.metadata.labels
        base = self.plan.base if summariser else None
        # The base model labels the classes that no training case annotates, so they are not unlearned.
        retained_values = set.intersection(*(set(case.unlabelled_values) for case in cases)) if base else None

        def prepare_case(case: Case) -> tuple[PreparedCase, CaseMeasurements | None]:
            image, label = load_case(case)
            for message in preprocessing.find_warnings(image) if base else ():
                self.plan.warning_log.emit(message)
            indices = preprocessing.prepare_label(labels.encode(label), image)
            is_labelled = labels.compute_class_validity(case.unlabelled_values)
            measures = summariser.measure_case(image, indices, is_labelled) if summariser else None
            volume, unlabelled_values = preprocessing.prepare_image(image), case.unlabelled_values
            if base and retained_values and retained_values == set(unlabelled_values):
                predicted = base.metadata.labels.encode(base.model.segment(image).array)
                filled = fill_unlabelled_classes(labels.encode(label), predicted, labels, unlabelled_values)
                indices, unlabelled_values = preprocessing.prepare_label(filled, image), ()
            return PreparedCase.from_tensors(
                case.name, volume, indices, labels.region_indices, unlabelled_values
            ), measures

        for prepared_case, measures in map_in_threads(prepare_case, cases, self._worker_count):
            if summariser and measures:
                summariser.add_case(measures)
            yield prepared_case

    @contextmanager
    def _store(self, cases: Iterable[PreparedCase]) -> Iterator[list[PreparedCase]]:
        """Like `memory_map_cases`, but under torchrun `run_worker` maps the same file."""
        if self.context.world_size == 1:
            with memory_map_cases(cases, self.directory.path) as mapped_cases:
                yield mapped_cases
            return
        path = self.directory.shared_cases_file
        try:
            with path.open("w+b") as file:
                write_cases(cases, file, self.directory.path)
                mapped_cases = map_cases(file)
            self.context.barrier()  # The file is complete.
            self.context.barrier()  # Every rank has mapped it.
            if self.context.is_single_host:  # On a network file system, other hosts would lose their mapping.
                with suppress(PermissionError):  # Windows cannot remove a mapped file.
                    path.unlink()
            yield mapped_cases
        finally:
            with suppress(OSError):
                path.unlink()

    def _update_metadata(self, **fields: object) -> None:
        model = self.plan.model
        model.metadata = model.metadata.model_copy(update=fields)
        self.directory.write_metadata(model.metadata)

    def _assess_base(self, base: BaseRun) -> None:
        """Score the base model on the held-out cases, and recalibrate its expected Dice on training cases.

        The new model cannot be calibrated on its own training cases, which the base model has not seen.
        """
        analysis, calibration = self.plan.analysis, base.metadata.calibration
        if analysis.validation:
            score_cases(base.model, analysis.validation, analysis.labels).save(
                self.directory.base_scores_file
            )
        cases = [case for case in analysis.training if case.name not in analysis.seen_names]
        if cases and analysis.labels.values == base.metadata.labels.values:
            # The deadline has passed, so no case is degraded.
            *_, samples = measure_cases(
                base.model, cases[:MAX_RECALIBRATION_CASE_COUNT], analysis.labels, deadline=0
            )
            calibration = calibration.fit_samples(samples)
        self._update_metadata(calibration=calibration)

    def _estimate_scoring_seconds(
        self, sample: PreparedCase, preparation_seconds: float, budget: Budget
    ) -> float:
        start_time = time.monotonic()
        compute_quick_dice(self.plan.model, [sample])
        case_seconds = 2 * (preparation_seconds + time.monotonic() - start_time)
        return estimate_calibration_seconds(case_seconds, len(self.plan.analysis.validation), budget.seconds)


def run_worker(
    directory: RunDirectory, request: TrainingRequest, context: DistributedContext, device: torch.device
) -> Model | None:
    """Do the work of a rank other than 0, which reads no scan. Return None if the run is finished."""
    context.barrier()
    record = directory.read_record()
    if record.finished:
        return None
    recipe, parts, base = record.recipe, request.parts, request.base
    model = build_model(recipe, read_metadata(directory.path), parts, device)
    if base:
        load_base_weights(model, base.model, recipe.data.patch)
    with directory.shared_cases_file.open("r+b") as file:
        cases = map_cases(file)
    context.barrier()
    with closing(build_objective(recipe, model, parts)) as objective, register_thin_map_hooks(model.network):
        trainer = build_trainer(recipe, model, objective, parts, cases, context, base is not None)
        budget = Budget(recipe.train.steps, recipe.train.minutes, time.monotonic())
        progress = _restore_checkpoint(trainer, directory)
        fit_network(trainer, budget, progress)
    return model


def get_record_with_warnings(plan: RunPlan) -> RunRecord:
    return plan.record.model_copy(update={"warnings": plan.warning_log.messages})


def _restore_checkpoint(trainer: Trainer, directory: RunDirectory) -> Progress:
    state, progress = directory.read_checkpoint()
    if state is not None:
        trainer.load_state(state)
    return progress
