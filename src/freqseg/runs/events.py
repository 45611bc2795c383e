"""Callbacks through which a run reports its progress."""

from contextlib import AbstractContextManager, nullcontext

from freqseg.runs.plan import RunPlan
from freqseg.training.loop import Progress


class TrainingCallback:
    """Every method is a no-op. Subclass this to display or record progress. Only rank 0 calls it."""

    def on_plan(self, plan: RunPlan) -> None:
        """Called after planning, before the data is prepared."""

    def enter_training(self, progress: Progress) -> AbstractContextManager[object]:
        """Return a context to enter around the steps, which start from `progress`."""
        return nullcontext()

    def on_step(self, progress: Progress, remaining_seconds: float) -> None:
        """Called a few times a second."""
