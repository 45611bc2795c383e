"""How long a run trains: a number of steps, or a wall-clock time that also covers the work around them."""

import time
from dataclasses import dataclass, replace
from typing import Self

MIN_TRAINING_FRACTION = 0.25  # of `minutes`: overrunning is better than returning an untrained model


@dataclass(frozen=True)
class Budget:
    """Exactly one of `steps` and `minutes` is set. All times are `time.monotonic()` values.

    Attributes:
        start_time: The time from which `minutes` counts.
        reserved_seconds: The time to leave after the last step.
    """

    steps: int | None
    minutes: float | None
    start_time: float
    reserved_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or 0)

    @property
    def deadline(self) -> float | None:
        return self.start_time + self.seconds if self.minutes else None

    def deduct(self, seconds: float) -> Self:
        """Return the budget of a resumed run that has already used `seconds`."""
        return replace(self, start_time=self.start_time - seconds)

    def reserve(self, seconds: float) -> Self:
        return replace(self, reserved_seconds=self.reserved_seconds + seconds)

    def reserve_report_time(self) -> Self:
        """Reserve 4 s, or 1% of a long run, or 10% of a very short one."""
        return self.reserve(min(max(4, 0.01 * self.seconds), 0.1 * self.seconds))

    def estimate_training_seconds(self) -> float:
        """Call this after checking the data. Preparing them takes about as long again."""
        elapsed_seconds = time.monotonic() - self.start_time
        return max(MIN_TRAINING_FRACTION * self.seconds, self.seconds - 2 * elapsed_seconds)

    def compute_stop_time(self, now: float, fraction_done: float) -> float:
        """Return the time at which the last step should end, if training continues from `now`."""
        min_seconds = MIN_TRAINING_FRACTION * self.seconds * (1 - fraction_done)
        return max(self._nominal_stop_time, now + min_seconds)

    def is_overrun(self, now: float, fraction_done: float) -> bool:
        return bool(self.minutes) and self.compute_stop_time(now, fraction_done) > self._nominal_stop_time

    @property
    def _nominal_stop_time(self) -> float:
        return self.start_time + self.seconds - self.reserved_seconds
