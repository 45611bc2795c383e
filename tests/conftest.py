import pytest

import freqseg
from freqseg.data.synthetic import write_sites
from freqseg.runs.events import TrainingCallback
from freqseg.runs.train import train
from freqseg.training import loop


@pytest.fixture(scope="session")
def small_sites(tmp_path_factory):
    """Four simulated scanners with five coarse scans each. Tests must not modify them."""
    return write_sites(tmp_path_factory.mktemp("sites"), 5, seed=0, shape=(32, 32, 10))


@pytest.fixture(scope="session")
def small_run(small_sites, tmp_path_factory):
    """A finished run on the source scanner, trained long enough to find the organ."""
    out = tmp_path_factory.mktemp("runs") / "run"
    train(small_sites["source"], out, steps=150, settings={"data.batch": 2}, device="cpu")
    return out


@pytest.fixture(scope="session")
def small_model(small_run):
    return freqseg.load(small_run, device="cpu")


@pytest.fixture
def step_recorder(monkeypatch):
    """A callback class that records steps, and can raise KeyboardInterrupt. Every step saves a checkpoint."""
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)

    class StepRecorder(TrainingCallback):
        def __init__(self, interrupt_after=None):
            self.interrupt_after, self.steps = interrupt_after, []

        def on_step(self, progress, remaining_seconds):
            self.steps.append(progress.step)
            if len(self.steps) == self.interrupt_after:
                raise KeyboardInterrupt

    return StepRecorder
