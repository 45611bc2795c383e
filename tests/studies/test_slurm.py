"""Slurm is simulated by replacing submitit's calls to sbatch, sacct and scancel."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import freqseg
from freqseg.studies import slurm

submitit = pytest.importorskip("submitit")
pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX signals."),
    pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning"),
]


class FakeSlurm:
    """Each submitted job passes through the next list of `state_sequences`, one state for each sacct call."""

    def __init__(self):
        self.state_sequences, self.scripts, self.cancelled, self.on_completion = [], [], [], None
        self.query_count = 0

    def submit(self, command):
        self.scripts.append(Path(command.command[-1]).read_text())
        return f"Submitted batch job {len(self.scripts)}"

    def query_states(self, command, **options):
        self.query_count += 1
        if self.query_count > 100:
            pytest.fail("The study keeps waiting for a job that has ended.")
        lines = ["JobID|State|NodeList"]
        for job_id, states in enumerate(self.state_sequences[: len(self.scripts)], 1):
            if str(job_id) in command:
                state = states.pop(0) if len(states) > 1 else states[0]
                lines.append(f"{job_id}|{state}|node")
                if state == "COMPLETED":
                    self.on_completion()
        return "\n".join(lines).encode()


@pytest.fixture
def fake_slurm(monkeypatch):
    fake = FakeSlurm()
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    monkeypatch.setattr(slurm, "STATE_POLL_SECONDS", 0)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(submitit.helpers.CommandFunction, "__call__", lambda command: fake.submit(command))
    monkeypatch.setattr(subprocess, "check_output", fake.query_states)
    monkeypatch.setattr(subprocess, "call", lambda command, **options: fake.cancelled.append(command[-1]))
    return fake


@pytest.mark.parametrize(
    "state_sequences",
    [
        [["CONFIGURING", "SUSPENDED", "RUNNING", "COMPLETED"]],
        [["RUNNING", "PREEMPTED", "PENDING", "COMPLETED"]],
        [["RUNNING", "PREEMPTED"], ["TIMEOUT"], ["PENDING", "COMPLETED"]],
    ],
)
def test_interrupted_job_is_awaited_or_resubmitted(study_factory, score_writer, fake_slurm, state_sequences):
    study = study_factory()
    fake_slurm.state_sequences = state_sequences
    fake_slurm.on_completion = lambda: score_writer(study.plan.jobs[0])
    results = study.submit()
    assert (results.finished, results.failures) == (1, [])
    assert len(fake_slurm.scripts) == len(state_sequences) == len(fake_slurm.cancelled) + 1


@pytest.mark.parametrize(
    ("state", "submission_count"), [("OUT_OF_MEMORY", 1), ("CANCELLED by 0", 1), ("TIMEOUT", 4)]
)
def test_final_state_is_reported_as_failure(study_factory, fake_slurm, state, submission_count):
    fake_slurm.state_sequences = [[state]] * 4
    [failure] = study_factory().submit().failures
    assert f"ended as {state.split()[0]}" in failure.error and len(fake_slurm.scripts) == submission_count


def test_resources_follow_the_recipe_and_overrides(study_factory, fake_slurm):
    fake_slurm.state_sequences = [["FAILED"]] * 2
    header = "minutes = 100\nseeds = [0]\nsettings.data = { batch = 2, patch = [128, 128, 128] }"
    study_factory(header=header, devices=[]).submit()
    study_factory(devices=["cuda:1"]).submit({"timeout_min": 7, "slurm_mem_per_cpu": "2G"})
    large, small = fake_slurm.scripts
    assert all(f"#SBATCH --{option}\n" in large for option in ("time=141", "cpus-per-task=8", "mem=21GB"))
    assert all(f"#SBATCH --{option}\n" in small for option in ("time=7", "gpus-per-node=1", "mem-per-cpu=2G"))
    assert "gpus" not in large and "--mem=" not in small
    with pytest.raises(freqseg.FreqsegError, match="timeout_mn"):
        study_factory().submit({"timeout_mn": 5})


def test_job_is_requeued_after_the_timeout_signal_and_leaves_no_pickles(study_factory, tmp_path):
    (tmp_path / "interrupt.py").write_text(
        "import pathlib, signal\n"
        "def signal_once(images, labels):\n"
        "    if not (marker := pathlib.Path(__file__).with_name('signalled')).exists():\n"
        "        marker.touch()\n"
        "        signal.raise_signal(signal.SIGUSR2)\n"
        "    return images, labels\n"
    )
    study = study_factory("[variants.plain]\naugment = 'interrupt:signal_once'", devices=[])
    results = study.submit({"timeout_min": 5}, cluster="local")
    assert (results.finished, results.failures) == (1, []) and (tmp_path / "signalled").exists()
    assert not list((tmp_path / "out").rglob("*.pkl"))
