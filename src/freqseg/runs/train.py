"""One training run, new or resumed, from a request to its model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from freqseg.data.cases import Case
from freqseg.errors import FreqsegError, format_os_error
from freqseg.hardware import explain_out_of_memory, tune_process
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.model import Model, StrPath, load_model
from freqseg.runs.builders import build_objective
from freqseg.runs.custom_parts import CustomLosses, CustomParts
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback
from freqseg.runs.execution import Execution, get_record_with_warnings, run_worker
from freqseg.runs.plan import RunPlan, create_plan
from freqseg.runs.record import DataLocation
from freqseg.runs.request import DataSources, TrainingRequest
from freqseg.runs.settings import RecipeSource
from freqseg.runs.tensorboard import TensorBoardCallback
from freqseg.training.batches import AugmentFunction
from freqseg.training.budget import Budget
from freqseg.training.distributed import DistributedContext, init_process_group

OUT_OF_MEMORY_REMEDY = "Free some and use --resume, or train with a smaller data.batch or data.patch."


@dataclass(frozen=True)
class RunOptions:
    """How to execute a request. None of these affects the weights of a run with a budget in steps."""

    resume: bool = False
    tensorboard: bool = False
    reserve_report_time: bool = False
    callback: TrainingCallback = field(default_factory=TrainingCallback)


@dataclass(frozen=True)
class RunResult:
    """The result of `TrainingSession.train_run`.

    Attributes:
        was_finished: Whether the run was complete before this call.
        deadline: The `time.monotonic()` at which a budget in minutes ends.
    """

    directory: RunDirectory
    model: Model
    was_finished: bool
    held_out_cases: Sequence[Case] = ()
    deadline: float | None = None


@dataclass(frozen=True)
class TrainingSession:
    """This process's rank and device, which the runs of a cross-validation share."""

    context: DistributedContext
    device: torch.device

    def preview_run(self, request: TrainingRequest, resumed: RunDirectory | None = None) -> RunPlan:
        """Make every check that `train_run` makes before its first step, and write nothing."""
        plan = create_plan(request, self.device, resumed)
        build_objective(plan.record.recipe, plan.model, request.parts).close()
        return plan

    def train_run(self, request: TrainingRequest, directory: RunDirectory, options: RunOptions) -> RunResult:
        with explain_os_error(directory):
            if self.context.is_main_process:
                result = self._train_on_main_process(request, directory, options)
            elif model := run_worker(directory, request, self.context, self.device):
                result = RunResult(directory, model, was_finished=False)
            else:
                result = self._load_finished_run(request, directory)
        result.model.network.eval()
        return result

    def _train_on_main_process(
        self, request: TrainingRequest, directory: RunDirectory, options: RunOptions
    ) -> RunResult:
        callback = options.callback
        if options.tensorboard:
            callback = TensorBoardCallback(directory.path / "tensorboard", callback)
        with directory.claim(options.resume):
            plan = create_plan(request, self.device, directory if options.resume else None)
            if plan.record.finished:
                self.context.barrier()
                return self._load_finished_run(request, directory)
            recipe, held_out_cases = plan.record.recipe, plan.analysis.validation
            with closing(build_objective(recipe, plan.model, request.parts)) as objective:
                location = DataLocation.from_sources(request.sources, held_out_cases)
                directory.initialize(get_record_with_warnings(plan), plan.model.metadata, location)
                callback.on_plan(plan)
                budget = Budget(recipe.train.steps, recipe.train.minutes, request.start_time)
                execution = Execution(directory, plan, objective, request.parts, self.context, callback)
                deadline = execution.run(
                    budget.reserve_report_time() if options.reserve_report_time else budget
                )
        return RunResult(directory, plan.model, False, held_out_cases, deadline)

    def _load_finished_run(self, request: TrainingRequest, directory: RunDirectory) -> RunResult:
        model = load_model(directory.path, device=self.device, network=request.parts.network)
        return RunResult(directory, model, was_finished=True)


@contextmanager
def open_session(
    device: str | torch.device | None, context: DistributedContext | None = None
) -> Iterator[TrainingSession]:
    """Join torchrun's process group, if there is one. The caller's random state is restored on exit."""
    tune_process()
    context = context or DistributedContext.from_environment()
    with (
        init_process_group(context, device) as selected_device,
        torch.random.fork_rng([selected_device] if selected_device.type == "cuda" else []),
        explain_out_of_memory(OUT_OF_MEMORY_REMEDY, OUT_OF_MEMORY_REMEDY),
    ):
        yield TrainingSession(context, selected_device)


@contextmanager
def explain_os_error(directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FreqsegError(
            f"Training in {directory.path} stopped: {format_os_error(error)}. Fix that, and use --resume."
        ) from error


def train(
    data: DataSources,
    out: StrPath,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    recipe: RecipeSource | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    resume: bool = False,
    network: NetworkSource | None = None,
    losses: CustomLosses | None = None,
    augment: AugmentFunction | None = None,
) -> Model:
    """Like `freqseg.train`, for a study's runs: without a report or a check for unused settings."""
    parts = CustomParts(network, losses or {}, augment)
    request = TrainingRequest.from_arguments(
        data, parts, recipe, settings, minutes=minutes, steps=steps, seed=seed, check_unused=False
    )
    with open_session(device) as session:
        return session.train_run(request, RunDirectory(Path(out)), RunOptions(resume)).model
