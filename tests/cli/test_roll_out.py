"""The whole roll-out through the command line: predict, correct, collect, fine-tune, predict and compare."""

import json
import shutil

import nibabel as nib
import numpy as np
from typer.testing import CliRunner

from freqseg.cli.app import app


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


def test_three_corrections_improve_the_other_cases(small_run, small_sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    site = shutil.copytree(small_sites["noisy"], tmp_path / "site")
    labels = sorted((site / "labels").iterdir())
    # This hospital's protocol draws class 1 one voxel wider.
    for path in labels:
        image = nib.load(path)
        label = np.asarray(image.dataobj).copy()
        neighbours = [
            np.roll(label, shift, axis) for shift in (-1, 1) for axis in np.argsort(label.shape)[1:]
        ]
        label[(label == 0) & np.any(neighbours, axis=0)] = 1
        nib.save(nib.Nifti1Image(label, image.affine, image.header), path)

    run_command("predict", small_run, site / "images", "-o", "masks", "--no-report")
    for path in labels[:3]:
        shutil.copy(path, "masks")
    run_command("collect", "masks", site / "images", "-o", "corrections.csv")
    plan = run_command("train", "corrections.csv", "--from", small_run, "--steps", 1, "--dry-run")
    assert "From the model" in plan
    assert "3 training and 0 validation cases" in plan
    run_command(
        "train",
        "corrections.csv",
        "-o",
        "run",
        "--from",
        small_run,
        "--steps",
        40,
        "--set",
        "data.batch=2",
        "--no-report",
    )
    run_command("predict", "run", site / "images", "-o", "masks-2", "--no-report")
    run_command("compare", "masks", "masks-2", "--reference", site / "labels", "-o", "comparison.json")
    assert json.loads((tmp_path / "comparison.json").read_text())["difference"]["dice"]["mean"] > 0.01
