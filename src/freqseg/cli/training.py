"""The output of `freqseg train`: the plan, live progress, and the result."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as ProgressBar

from freqseg import io
from freqseg.cli.console import console, print_warning
from freqseg.cli.heap import freeze_heap
from freqseg.hardware import has_bfloat16
from freqseg.inference.card import compute_mean_degraded_dice, read_metadata
from freqseg.inference.folds import find_model_directories
from freqseg.metrics import METRICS
from freqseg.runs.cross_validation import create_fold_request
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback
from freqseg.runs.plan import RunPlan
from freqseg.runs.request import TrainingRequest
from freqseg.runs.train import open_session
from freqseg.training.distributed import DistributedContext
from freqseg.training.loop import LOG_ROW_COUNT, ROWS_PER_VALIDATION, Progress

COLUMN_TITLES = {
    "dice": "Dice loss",
    "kappa_mid": "κ_mid",
    "kappa_high": "κ_high",
    "validation_dice": "validation Dice",
}
HIDDEN_COLUMNS = ("step", "seconds", "active_mid", "active_high")


@contextmanager
def display_training(out: Path) -> Iterator[TrainingCallback]:
    """Yield the callback for `train`, and print the run's result afterwards."""
    freeze_heap()
    if not DistributedContext.from_environment().is_main_process:
        yield TrainingCallback()
        return
    directory = RunDirectory(out)
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    try:
        with ProgressBar(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        ) as progress_bar:
            yield _ConsoleCallback(progress_bar)
    except KeyboardInterrupt:
        if directory.has_run():
            print_warning(f"Interrupted. To continue the run in {out}, repeat the command with --resume.")
        raise
    _print_result(directory)


def preview_training(
    request: TrainingRequest, device: str | None, fold_count: int | None, resumed_path: Path | None
) -> None:
    """`--dry-run`: print the plan of the run, or of its first fold."""
    resumed = RunDirectory(resumed_path) if resumed_path else None
    if fold_count is not None:
        request = create_fold_request(request, fold_count, 0)
    if resumed and resumed.folds_file.exists():
        resumed = resumed.get_fold(0)
    with open_session(device, DistributedContext()) as session:
        _print_plan(session.preview_run(request, resumed))
    console.print("This was a dry run: nothing was written.")


def _print_result(directory: RunDirectory) -> None:
    is_cross_validation = directory.folds_file.exists()
    if directory.scores_file.exists():
        title = "Cross-validated" if is_cross_validation else "Validation"
        scores = io.read_json(directory.scores_file)
        dice = scores["mean"]["dice"]
        if dice is not None and directory.base_scores_file.exists():
            base_dice = io.read_json(directory.base_scores_file)["mean"]["dice"]
            console.print(
                f"{title} Dice {METRICS['dice'].format_value(base_dice)} before and {dice:.3f} after, on "
                f"{len(scores['cases'])} held-out case(s)."
            )
        elif dice is not None:
            console.print(
                f"{title} Dice {dice:.3f} on {len(scores['cases'])} held-out case(s) of the training "
                "data. Other hospitals may score lower."
            )
        models = [read_metadata(path) for path in find_model_directories(directory.path)]
        if (degraded_dice := compute_mean_degraded_dice(models)) is not None:
            console.print(
                f"With simulated artefacts that training did not use, their Dice is {degraded_dice:.3f}."
            )
    if is_cross_validation:
        console.print(f"The folds are in {directory.path}. Predicting with it uses their ensemble.")
    else:
        console.print(f"The model, its recipe and its log are in {directory.path}.")
    if directory.report_file.exists():
        console.print(f"The report is {directory.report_file}.")


class _ConsoleCallback(TrainingCallback):
    def __init__(self, progress_bar: ProgressBar) -> None:
        self.progress_bar, self.task = progress_bar, progress_bar.add_task("checking the data", total=1)
        self.printed_line_count = 0

    def on_plan(self, plan: RunPlan) -> None:
        _print_plan(plan)
        self.printed_line_count = 0
        self.progress_bar.reset(self.task, description="preparing the data")

    def enter_training(self, progress: Progress) -> AbstractContextManager[object]:
        if progress.step:
            console.print(f"Resuming from step {progress.step}.")
        return nullcontext()

    def on_step(self, progress: Progress, remaining_seconds: float) -> None:
        status = f"step {progress.step}, {timedelta(seconds=round(remaining_seconds))} left"
        dice_scores = [row["validation_dice"] for row in progress.log if "validation_dice" in row]
        description = f"{status}, validation Dice {dice_scores[-1]:.3f}" if dice_scores else status
        self.progress_bar.update(self.task, completed=progress.done, description=description)
        line_count = int(progress.done * LOG_ROW_COUNT) // ROWS_PER_VALIDATION
        if line_count > self.printed_line_count and progress.log:
            self.printed_line_count = line_count
            cells = [
                f"{COLUMN_TITLES.get(name, name)} {value:.3g}"
                for name, value in progress.log[-1].items()
                if name not in HIDDEN_COLUMNS
            ]
            console.print(f"{status}: {', '.join(cells)}")


def _print_plan(plan: RunPlan) -> None:
    recipe, analysis, model = plan.record.recipe, plan.analysis, plan.model
    fingerprint = analysis.fingerprint
    unit = "mm" if fingerprint.has_spacing else "pixels"
    axis_count = 3 if fingerprint.slice_count > 1 else 2
    shape = (fingerprint.size / fingerprint.spacing).round()[-axis_count:]
    normalise = recipe.data.normalise
    methods = normalise if isinstance(normalise, str) else ", ".join(dict.fromkeys(normalise))
    budget = f"{recipe.train.steps} steps" if recipe.train.steps else f"{recipe.train.minutes:.3g} min"
    if recipe.train.minutes and plan.step_count:
        budget += f", roughly {plan.step_count} steps"
    terms = ["the network's own"] if hasattr(model.network, "own_losses") else []
    terms += [
        f"{weight:g} × {name}" + (f" ({recipe.fourier.band} band)" if name == "fourier" else "")
        for name, weight in recipe.loss
        if weight
    ]
    parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
    network_name = recipe.network.name
    if model.metadata.network.architecture.has_pretrained_encoder:
        network_name += f" with the pretrained encoder {recipe.network.encoder}"
    lines = {
        "Data": f"{len(analysis.training)} training and {len(analysis.validation)} validation cases, "
        f"{fingerprint.channel_count} channel(s), typically {_format_sizes(shape)} "
        f"at {_format_sizes(fingerprint.spacing[-axis_count:])} {unit}",
        "Classes": ", ".join(model.metadata.labels.class_names[1:]),
        "Input": f"{recipe.data.dims}-D at {_format_sizes(recipe.data.spacing)} {unit}, {methods}, "
        f"{recipe.data.batch} patches of {_format_sizes(recipe.data.patch)}, "
        f"{'with' if recipe.augment.mirror else 'no'} mirroring",
        "Network": f"{network_name}, {parameter_count / 1e6:.2f} M parameters",
        "Loss": " + ".join(terms),
        "Budget": f"{budget} on {model.device} in {'bfloat16' if has_bfloat16(model.device) else 'float32'}",
    }
    if plan.base:
        lines = {"From": f"the model {plan.base.model_hash}"} | lines
    if recipe.split.folds:
        lines = {"Fold": f"{recipe.split.fold} (of 0 to {recipe.split.folds - 1})"} | lines
    for title, text in lines.items():
        console.print(f"{title:<9}{text}")


def _format_sizes(sizes: Iterable[float]) -> str:
    return "×".join(f"{size:.4g}" for size in sizes)
