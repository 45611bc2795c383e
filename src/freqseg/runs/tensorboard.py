"""A run's log as TensorBoard scalars."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from freqseg.errors import FreqsegError
from freqseg.runs.events import TrainingCallback
from freqseg.runs.plan import RunPlan
from freqseg.training.loop import Progress


class TensorBoardCallback(TrainingCallback):
    """Writes each log row once, and forwards every event to `delegate`."""

    def __init__(self, directory: Path, delegate: TrainingCallback) -> None:
        try:
            import tensorboard  # noqa: F401
        except ImportError:
            raise FreqsegError("TensorBoard is not installed. Run: pip install tensorboard") from None
        self.directory, self.delegate = directory, delegate

    def on_plan(self, plan: RunPlan) -> None:
        self.delegate.on_plan(plan)

    @contextmanager
    def enter_training(self, progress: Progress) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter

        self.written_row_count = len(progress.log)
        # `purge_step` hides the events that an interrupted run logged after its last checkpoint.
        self.writer = SummaryWriter(str(self.directory), purge_step=progress.step + 1, flush_secs=10)
        with self.writer, self.delegate.enter_training(progress):
            yield

    def on_step(self, progress: Progress, remaining_seconds: float) -> None:
        self.delegate.on_step(progress, remaining_seconds)
        for row in progress.log[self.written_row_count :]:
            for name in row.keys() - {"step", "seconds"}:
                self.writer.add_scalar(name, row[name], int(row["step"]))
        self.written_row_count = len(progress.log)
