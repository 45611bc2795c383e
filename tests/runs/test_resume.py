import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import pytest

import freqseg
from freqseg import FreqsegError, FreqsegWarning
from freqseg.runs.directory import RunDirectory
from freqseg.runs.events import TrainingCallback

train = partial(freqseg.train, report=False, device="cpu")
OPTIONS = {"steps": 4, "seed": 3, "settings": {"data.batch": 2, "loss.lrfs": 0.01}}
pytestmark = pytest.mark.usefixtures("step_recorder")


@pytest.fixture(scope="module")
def expected_weights(small_sites, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    train(small_sites["source"], out, **OPTIONS)
    return (out / "model.safetensors").read_bytes()


@pytest.fixture
def interrupted_run(small_sites, tmp_path, step_recorder):
    data = shutil.copytree(small_sites["source"], tmp_path / "data")
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", callback=step_recorder(2), **OPTIONS)
    return data, tmp_path / "run"


def test_resumed_run_is_bit_identical(interrupted_run, expected_weights, step_recorder):
    data, run = interrupted_run
    with pytest.warns(FreqsegWarning, match="--resume"):
        freqseg.load(run)
    callback = step_recorder()
    assert not train(data, run, resume=True, callback=callback).warnings
    assert (run / "model.safetensors").read_bytes() == expected_weights
    assert [row["step"] for row in RunDirectory(run).read_log()] == [1, 2, 3, 4]
    with pytest.warns(FreqsegWarning, match="already finished"):
        train(data, run, resume=True, callback=callback)
    assert callback.steps == [3, 4]


def test_resumed_sgd_run_is_bit_identical(small_sites, tmp_path, step_recorder):
    run_sgd = partial(
        train, small_sites["source"], steps=3, settings={"data.batch": 2, "optimizer.name": "sgd"}
    )
    run_sgd(tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        run_sgd(tmp_path / "b", callback=step_recorder(1))
    run_sgd(tmp_path / "b", resume=True)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("file_name", "write_index"),
    [
        (".data-location.json", 0),
        ("run.json", 0),
        ("model.json", 0),
        ("recipe.toml", 0),
        ("checkpoint.safetensors", 0),
        ("model.safetensors", 1),
        ("model.json", 2),
        ("validation.json", 0),
        ("run.json", 1),
    ],
)
def test_full_disk_names_the_file_and_is_resumable(
    small_sites, expected_weights, tmp_path, monkeypatch, file_name, write_index
):
    replace_file, write_indices = Path.replace, itertools.count()

    def replace_or_fail(path, target):
        if target.name == file_name and next(write_indices) == write_index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace_file(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(FreqsegError, match=f"{file_name}: No space left"):
        train(small_sites["source"], tmp_path / "run", **OPTIONS)
    train(small_sites["source"], tmp_path / "run", resume=True, **OPTIONS)
    assert (tmp_path / "run" / "model.safetensors").read_bytes() == expected_weights
    assert (tmp_path / "run" / "validation.json").exists()


def test_os_error_names_its_file_and_cause(small_sites, tmp_path):
    def read_missing_file(images, labels):
        (tmp_path / "atlas.bin").read_bytes()

    with pytest.raises(FreqsegError, match=r"atlas\.bin: No such file"):
        train(small_sites["source"], tmp_path / "run", augment=read_missing_file, **OPTIONS)


@pytest.mark.parametrize(("failure_count", "log_name"), [(2, "log.csv"), (99, "log-complete.csv")])
def test_locked_log_warns_and_is_retried(
    small_sites, expected_weights, tmp_path, monkeypatch, failure_count, log_name
):
    replace_file, attempt_indices = Path.replace, itertools.count()

    def replace_or_fail(path, target):
        if target.name == "log.csv" and next(attempt_indices) < failure_count:
            assert (tmp_path / "checkpoint.safetensors").exists()
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace_file(path, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.warns(FreqsegWarning, match="log.csv"):
        train(small_sites["source"], tmp_path, **OPTIONS)
    assert (tmp_path / "model.safetensors").read_bytes() == expected_weights
    assert [path.name for path in tmp_path.glob("*.csv")] == [log_name]
    assert len(RunDirectory(tmp_path).read_log()) == 4


@pytest.mark.skipif(os.name != "posix", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_during_a_write_is_resumable(small_sites, expected_weights, tmp_path, step_recorder, name):
    script = f"""
import itertools, os, signal
from freqseg.cli import main
from freqseg.training import loop
loop.CHECKPOINT_INTERVAL_SECONDS, write_indices = 0, itertools.count()
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda _: next(write_indices) == 12 and os.kill(os.getpid(), {getattr(signal, name):d})
main()
"""
    options = ["--steps=4", "--seed=3", "--device=cpu", "--set=data.batch=2", "--set=loss.lrfs=0.01"]
    command = [sys.executable, "-c", script, "train", small_sites["source"], "-o", tmp_path, "--no-report"]
    result = subprocess.run([*command, *options], capture_output=True, text=True)
    assert result.returncode != 0
    assert not result.stderr.strip()
    assert ("--resume" in result.stdout) == (name == "SIGINT")
    callback = step_recorder()
    train(small_sites["source"], tmp_path, resume=True, callback=callback)
    assert callback.steps[0] > 1
    assert (tmp_path / "model.safetensors").read_bytes() == expected_weights
    assert not [path for path in tmp_path.glob(".*-*") if path.name != ".data-location.json"]


def test_slow_restart_still_trains_and_warns_of_overrun(small_sites, tmp_path, step_recorder):
    with pytest.raises(KeyboardInterrupt):
        train(small_sites["source"], tmp_path, minutes=0.1, callback=step_recorder(1))
    callback = step_recorder()
    with pytest.warns(FreqsegWarning, match="overrun"):
        train(
            small_sites["source"], tmp_path, resume=True, callback=callback, start_time=time.monotonic() - 99
        )
    assert callback.steps
    assert "overrun" in RunDirectory(tmp_path).read_record().warnings[-1]


def test_resume_rejects_changed_arguments(interrupted_run):
    data, run = interrupted_run
    with pytest.raises(FreqsegError, match=r"train.steps was 4 and is now 9"):
        train(data, run, resume=True, steps=9)
    with pytest.raises(FreqsegError, match=r"--map was not set and is now 2=1"):
        train(data, run, resume=True, label_mapping={2: 1})
    with pytest.raises(FreqsegError, match="not a cross-validation"):
        train(data, run, resume=True, folds=2)
    recipe = run / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("batch = 2", "batch = 3"))
    with pytest.raises(FreqsegError, match=r"data.batch was 2 and is now 3"):
        train(data, run, resume=True)


@pytest.mark.parametrize("subdirectory", ["images", "labels"])
def test_resume_rejects_one_changed_voxel(interrupted_run, subdirectory):
    data, run = interrupted_run
    path = sorted((data / subdirectory).iterdir())[1]
    image = nib.load(path)
    voxels = image.get_fdata()
    voxels[0, 0, 0] += 1
    nib.Nifti1Image(voxels, image.affine).to_filename(path)
    with pytest.raises(FreqsegError, match=path.name.split(".")[0]):
        train(data, run, resume=True)


def test_existing_run_or_other_directory_is_not_overwritten(interrupted_run):
    data, run = interrupted_run
    with pytest.raises(FreqsegError, match="--resume"):
        train(data, run, **OPTIONS)
    with pytest.raises(FreqsegError, match="other files"):
        train(data, data, resume=True, **OPTIONS)


@pytest.mark.filterwarnings("ignore:The run had saved no step")
@pytest.mark.parametrize(("failed_folds", "resume"), [(None, False), (None, True), (2, False)])
def test_run_without_a_step_is_replaced(small_sites, expected_weights, tmp_path, failed_folds, resume):
    with pytest.raises(FreqsegError, match="augment must return"):
        train(small_sites["source"], tmp_path, steps=9, folds=failed_folds, augment=lambda images, _: images)
    train(small_sites["source"], tmp_path, resume=resume, **OPTIONS)
    assert (tmp_path / "model.safetensors").read_bytes() == expected_weights
    assert "steps = 4" in (tmp_path / "recipe.toml").read_text()
    assert not list(tmp_path.glob("fold*"))


def test_concurrent_training_in_one_directory_is_rejected(small_sites, tmp_path):
    class ConcurrentTrainer(TrainingCallback):
        def on_step(self, progress, remaining_seconds):
            train(small_sites["source"], tmp_path, resume=True)

    with pytest.raises(FreqsegError, match="Another process"):
        train(small_sites["source"], tmp_path, callback=ConcurrentTrainer(), **OPTIONS)


@pytest.mark.filterwarnings("ignore::freqseg.FreqsegWarning")
def test_divergence_keeps_the_last_finite_model(small_sites, tmp_path):
    with pytest.raises(FreqsegError, match="non-finite"):
        train(
            small_sites["source"],
            tmp_path,
            steps=50,
            settings={"data.batch": 2, "optimizer.learning_rate": 1e8},
        )
    assert all(tensor.isfinite().all() for tensor in freqseg.load(tmp_path).network.state_dict().values())
