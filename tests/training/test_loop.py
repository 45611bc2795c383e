from types import SimpleNamespace

import pytest
import torch

from freqseg import FreqsegError
from freqseg.training import loop
from freqseg.training.budget import Budget
from freqseg.training.distributed import DistributedContext
from freqseg.training.loop import Progress, fit_network
from freqseg.training.trainer import StepResult


class FakeTrainer:
    """A trainer whose steps take a tenth of a second of simulated time."""

    def __init__(self, monkeypatch, nan_step=None):
        self.now, self.nan_step, self.save_times = 0.0, nan_step, []
        self.context, self.network = DistributedContext(), torch.nn.Linear(1, 1)
        monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: self.now))

    def finish(self):
        pass

    def run_step(self, step, fraction_done):
        self.now += 0.1
        fourier = torch.tensor(torch.nan if step == self.nan_step else 2.0)
        return StepResult({"loss": 1 + fourier, "dice": torch.tensor(1.0), "fourier": fourier}, [f"c{step}"])

    def validate(self):
        self.now += 5
        return 0.5

    def save(self, progress):
        self.save_times.append(progress.seconds)

    def fit(self, budget, progress):
        fit_network(self, budget, progress, validate=self.validate, save=self.save)


def test_time_budget_ends_on_time_and_saves_every_minute(monkeypatch):
    trainer, progress = FakeTrainer(monkeypatch), Progress()
    trainer.fit(Budget(None, 6, start_time=-20).reserve(60), progress)
    assert progress.seconds == pytest.approx(300, abs=0.2)
    assert max(b - a for a, b in zip([20, *trainer.save_times], trainer.save_times, strict=False)) < 60
    assert 1 < sum("validation_dice" in row for row in progress.log) <= 4  # Slow validation runs less often.
    assert (progress.log[-1]["loss"], progress.log[-1]["fourier"]) == (3, 2)


def test_resumed_time_budget_uses_only_the_remaining_time(monkeypatch):
    trainer, progress = FakeTrainer(monkeypatch), Progress(step=900, done=0.75, seconds=90)
    trainer.fit(Budget(None, 2, start_time=0).deduct(90), progress)
    assert trainer.now == pytest.approx(30, abs=0.2)


def test_non_finite_term_is_named_with_its_cases_and_not_saved(monkeypatch):
    trainer = FakeTrainer(monkeypatch, nan_step=400)
    with pytest.raises(
        FreqsegError, match="stopped: fourier became non-finite at step 401, on the cases c400"
    ):
        trainer.fit(Budget(1000, None, 0), Progress())
    assert len(trainer.save_times) == 1


def test_non_finite_weights_are_not_saved(monkeypatch):
    trainer = FakeTrainer(monkeypatch)
    trainer.network.bias.data.fill_(torch.inf)
    with pytest.raises(FreqsegError, match="weights became non-finite"):
        trainer.fit(Budget(5, None, 0), Progress())
    assert not trainer.save_times
