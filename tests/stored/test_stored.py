"""Runs written by released formats must keep opening. Never regenerate these directories: add new ones."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import freqseg
from freqseg import hardware
from freqseg.runs.directory import RunDirectory
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.settings import resolve_settings

STORED_RUNS = sorted(Path(__file__).parent.glob("format-*"))


def write_ball_scan(path, centre):
    """Write a shaded ball and return its mask. The stored runs were trained on these, with label value 7."""
    x, y, z = np.indices((40, 36, 12))
    inside = (x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (3 * (z - centre[2])) ** 2 < 64
    voxels = (100 + 80 * inside + 10 * np.sin(x * y + z)) * np.exp(x / 40)
    nib.Nifti1Image(voxels.astype(np.float32), np.diag([-1.0, 1, 3, 1])).to_filename(path)
    return inside


@pytest.fixture(params=STORED_RUNS, ids=lambda path: path.name)
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_stored_model_reproduces_its_prediction(run, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    inside = write_ball_scan(tmp_path / "scan.nii", (15, 20, 6))
    prediction = freqseg.load(run, device="cpu").predict(tmp_path / "scan.nii")
    assert freqseg.score(prediction.array, 7 * inside)[7].dice > 0.8
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(prediction.probabilities()[1, :, 20, 6], expected["profile"], atol=1e-3)
    assert prediction.trust.shift == pytest.approx(expected["shift"], abs=1e-3)


def test_stored_run_opens_without_its_data(run, tmp_path):
    assert resolve_settings(run / "recipe.toml")["network.widths"] == [4, 8]
    freqseg.report(run).save(tmp_path / "report.html")
    assert "Dice" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_interrupted_run_of_0_1_0_resumes_and_loses_its_paths(tmp_path, step_recorder):
    data = tmp_path / "data"
    for subdirectory in ("images", "labels"):
        (data / subdirectory).mkdir(parents=True)
    for i in range(5):
        mask = write_ball_scan(data / f"images/ball{i}.nii", (12 + 3 * i, 14 + i, 5 + i % 2))
        label = nib.Nifti1Image((7 * mask).astype(np.uint8), np.diag([-1.0, 1, 3, 1]))
        label.to_filename(data / f"labels/ball{i}.nii")
    run = shutil.copytree(Path(__file__).parent / "version-0.1.0/interrupted", tmp_path / "run")
    record_file = run / "run.json"
    record_file.write_text(record_file.read_text().replace("/data/source", data.as_posix()))
    assert [case.label for case in find_held_out_cases(run)] == [data / "labels/ball2.nii"]
    stored_state, stored_progress = RunDirectory(run).read_checkpoint()

    with pytest.raises(KeyboardInterrupt):
        freqseg.train(data, run, resume=True, device="cpu", report=False, callback=step_recorder(1))
    state, _ = RunDirectory(run).read_checkpoint()
    assert state.keys() == stored_state.keys()
    assert state["optimizer0/0/step"] == 11
    freqseg.train(data, run, resume=True, device="cpu", report=False)
    log = RunDirectory(run).read_log()
    assert log[:10] == stored_progress.log
    assert [row["step"] for row in log] == list(range(1, 21))
    assert json.loads(record_file.read_text())["format_version"] == 2
    assert data.as_posix() not in record_file.read_text()
    assert [case.name for case in find_held_out_cases(run)] == ["ball2"]
