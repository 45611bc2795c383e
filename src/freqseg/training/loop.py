"""The training loop, with logging, validation and checkpoints."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import isfinite
from statistics import fmean

import torch

from freqseg.errors import FreqsegError
from freqseg.training.budget import Budget
from freqseg.training.trainer import StepResult, Trainer

LOG_ROW_COUNT = 100
ROWS_PER_VALIDATION = 10
MIN_STEPS_FOR_VALIDATION = 5  # An earlier score says nothing, and on large scans costs more than the steps.
MAX_VALIDATION_FRACTION = 0.04  # of the training time
SYNC_INTERVAL_SECONDS = 0.5  # Reading the losses synchronises the host with the GPU.
CHECKPOINT_INTERVAL_SECONDS = 30


@dataclass
class Progress:
    """The position of a run. Every checkpoint stores these fields."""

    step: int = 0
    done: float = 0.0  # the completed fraction of training
    seconds: float = 0.0  # the wall-clock time of the whole command, summed over restarts
    log: list[dict[str, float]] = field(default_factory=list)


def fit_network(
    trainer: Trainer,
    budget: Budget,
    progress: Progress,
    *,
    validate: Callable[[], float | None] = lambda: None,
    save: Callable[[Progress], None] = lambda _: None,
    on_step: Callable[[Progress, float], None] = lambda *_: None,
) -> None:
    """Train from `progress` until `budget` is used up. Only rank 0 calls the three callbacks.

    `save` is called only with finite weights. `on_step` also receives the remaining seconds.
    """
    context, initial_done = trainer.context, progress.done
    start_time = last_sync_time = last_save_time = time.monotonic()
    duration = max(budget.compute_stop_time(start_time, initial_done) - start_time, 1e-9)
    validation_seconds = 0.0
    pending_results: list[StepResult] = []
    row_values: dict[str, list[float]] = defaultdict(list)
    trainer.network.train()
    while progress.done < 1:
        previous_row_index = int(progress.done * LOG_ROW_COUNT)
        pending_results.append(trainer.run_step(progress.step, progress.done))
        now = time.monotonic()
        elapsed_seconds = now - start_time
        progress.step, progress.seconds = progress.step + 1, now - budget.start_time
        if budget.steps:
            progress.done = progress.step / budget.steps
        else:  # Rank 0's clock decides, since only its budget reserves time for scoring.
            done = min(1, initial_done + (1 - initial_done) * elapsed_seconds / duration)
            progress.done = context.reduce_max(done if context.is_main_process else 0)
        if progress.done >= 1:  # Before the last checkpoint, so that resuming cannot repeat it.
            trainer.finish()
        row_index = int(progress.done * LOG_ROW_COUNT)
        if row_index == previous_row_index and now - last_sync_time < SYNC_INTERVAL_SECONDS:
            continue

        _collect_values(pending_results, row_values, progress.step)
        pending_results, last_sync_time = [], now
        if not context.is_main_process:
            row_values.clear()
            continue
        if row_index > previous_row_index:
            row = {"step": progress.step, "seconds": round(progress.seconds, 2)}
            row |= {name: fmean(values) for name, values in row_values.items()}
            row_values.clear()
            if (
                row_index // ROWS_PER_VALIDATION > previous_row_index // ROWS_PER_VALIDATION
                and row_index < LOG_ROW_COUNT
                and progress.step >= MIN_STEPS_FOR_VALIDATION
                and validation_seconds <= MAX_VALIDATION_FRACTION * elapsed_seconds
            ):
                if (dice := validate()) is not None:
                    row["validation_dice"] = dice
                trainer.network.train()
                validation_seconds += time.monotonic() - now
            progress.log.append(row)
        if now - last_save_time > CHECKPOINT_INTERVAL_SECONDS or progress.done >= 1:
            _validate_weights(trainer, progress.step)
            save(progress)
            last_save_time = now
        on_step(progress, elapsed_seconds * (1 - progress.done) / max(progress.done - initial_done, 1e-9))


def _collect_values(
    results: Sequence[StepResult], row_values: dict[str, list[float]], last_step: int
) -> None:
    """Append each result's values to `row_values` with one device transfer. Raise on a non-finite term."""
    tensors = [value.float() for result in results for value in result.values.values()]
    numbers = iter(torch.stack(tensors).tolist())
    for step, result in enumerate(results, last_step - len(results) + 1):
        values = {name: next(numbers) for name in result.values}
        if invalid_names := [
            name for name, value in values.items() if not isfinite(value) and name != "loss"
        ]:
            case_names = ", ".join(dict.fromkeys(result.case_names))
            raise _create_divergence_error(
                f"{', '.join(invalid_names)} became non-finite at step {step}, on the cases {case_names}"
            )
        for name, value in values.items():
            row_values[name].append(value)


def _validate_weights(trainer: Trainer, step: int) -> None:
    if not all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values()):
        raise _create_divergence_error(f"the weights became non-finite by step {step}")


def _create_divergence_error(cause: str) -> FreqsegError:
    return FreqsegError(
        f"Training stopped: {cause}. The run directory keeps the last finite model, if one was saved. "
        "Lower optimizer.learning_rate or the weight of that term, and train into a new directory."
    )
