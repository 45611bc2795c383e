import io
import json
import os
import shutil
import subprocess
import sys

import pytest

from freqseg.cli import main
from freqseg.cli.console import console


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line, and returns its stdout and stderr, and its exit status or error message."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["freqseg", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr("gc.freeze", lambda: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return "".join(capsys.readouterr()), exit_info.value.code

    return run_command


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "freqseg", "--help"], capture_output=True, text=True
    )
    assert "predict" in result.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "pydantic", "rich"}


def test_train_predict_and_evaluate(command, small_sites, tmp_path):
    run, masks, site = tmp_path / "run[red]", tmp_path / "masks", small_sites["shaded"]
    options = ["--steps=20", "--set=data.batch=2", "--set=loss.fourier=1", "--set=loss.lrfs=1e-3"]
    output, status = command("train", small_sites["source"], "-o", run, *options)
    assert status == 0
    for expected in (
        "4 training and 1 validation",
        "left",
        "fourier",
        "κ_mid",
        "κ_high",
        "Validation Dice",
        "run[red]",
    ):
        assert expected in output
    assert command("predict", run, site / "images", "-o", masks)[1] == 0
    assert command("evaluate", masks, site / "labels", "-o", tmp_path / "scores.json")[1] == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert {"dice", "assd", "hd95"} <= scores["mean"].keys()
    assert len(scores["cases"]) == 5


def test_invalid_data_gives_one_message_with_every_problem(command, small_sites, tmp_path):
    assert "nowhere" in command("train", tmp_path / "nowhere", "-o", tmp_path / "run")[1]
    data = shutil.copytree(small_sites["source"], tmp_path / "data")
    first, second, *_ = sorted((data / "images").iterdir())
    first.unlink()
    second.write_text("not a scan")
    _, message = command("train", data, "-o", tmp_path / "run")
    assert first.name in message
    assert second.name in message
    assert not (tmp_path / "run").exists()


def test_failed_scan_sets_the_exit_status(command, small_run, small_sites, tmp_path):
    images = shutil.copytree(small_sites["noisy"] / "images", tmp_path / "images")
    (images / "broken.nii").write_text("not a scan")
    output, status = command("predict", small_run, images, "-o", tmp_path / "masks")
    assert status == 4 and "5 of 6" in output and "broken.nii" in output
    (images / "broken.nii").unlink()
    (tmp_path / "empty").mkdir()
    output, status = command("predict", small_run, images, tmp_path / "empty", "-o", tmp_path / "masks")
    assert status == 0 and "Skipped 5 finished" in output and "holds no scans" in output
    output, status = command("predict", small_run, tmp_path / "empty", "-o", tmp_path / "masks")
    assert status == 3 and "holds no scans" in output
    assert "does not exist" in command("predict", small_run, tmp_path / "typo", "-o", tmp_path / "masks")[1]
    assert "has no model" in command("predict", images, images, "-o", tmp_path / "masks")[1]


def test_predict_collect_train_and_compare(command, small_run, small_sites, tmp_path):
    site, masks, corrections = small_sites["shaded"], tmp_path / "masks", tmp_path / "corrections.csv"
    assert command("predict", small_run, site / "images", "-o", masks)[1] == 0
    for label in sorted((site / "labels").iterdir())[:3]:
        shutil.copy(label, masks)
    output, status = command("collect", masks, site / "images", "-o", corrections)
    assert status == 0 and "3 corrected case(s)" in output
    assert command("train", corrections, "-o", tmp_path / "run", "--steps=2", "--no-report")[1] == 0
    assert (
        command("predict", tmp_path / "run", site / "images", "-o", tmp_path / "new", "--no-report")[1] == 0
    )
    options = ["--reference", site / "labels", "-o", tmp_path / "comparison.json"]
    output, status = command("compare", masks, tmp_path / "new", *options)
    assert status == 0 and "B minus A" in output and "was edited" in output
    content = json.loads((tmp_path / "comparison.json").read_text())
    dice = content["difference"]["dice"]
    assert content["case_count"] == 2 and dice["low"] <= dice["mean"] < min(0, dice["high"])


def test_predict_without_report_imports_no_matplotlib(small_run, small_sites, tmp_path):
    scan = min((small_sites["source"] / "images").iterdir())
    arguments = ["-m", "freqseg", "predict", small_run, scan, "-o", tmp_path, "--no-report"]
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and imported_modules & {"torch", "matplotlib"} == {"torch"}
    assert (tmp_path / "volumes.csv").exists() and not (tmp_path / "report.html").exists()


def test_demo(command, tmp_path):
    output, status = command("demo", "-o", tmp_path, "--minutes", 0.02)
    assert status == 0
    assert "synthetic" in output
    assert len(list((tmp_path / "scores").iterdir())) == 3
    assert "not empty" in command("demo", "-o", tmp_path)[1]


def test_dry_run_prints_the_plan_and_each_warning_once_and_writes_nothing(command, small_sites, tmp_path):
    sites = small_sites["source"], small_sites["noisy"]
    options = ["--dry-run", "--steps=7", "--folds=5", "--map=2=1", "--set=lrfs.every=2"]
    output, status = command("train", *sites, "-o", tmp_path / "run", *options)
    assert status == 0
    assert "8 training and 2 validation" in output
    assert output.splitlines().count("lrfs.every has no effect on training, because loss.lrfs is 0.") == 1
    assert not list(tmp_path.iterdir())
    assert command("train", sites[0])[1] == 2


@pytest.mark.parametrize("is_pipe_closed", [False, True])
def test_unwritable_output_does_not_end_training(command, small_sites, tmp_path, monkeypatch, is_pipe_closed):
    read_descriptor, write_descriptor = os.pipe()
    options = ["--steps=2", "--set=data.batch=2", "--set=loss.lrfs=1e-3", "--no-report"]
    with io.FileIO(read_descriptor) as reader, monkeypatch.context() as patch:
        if is_pipe_closed:
            reader.close()
        with os.fdopen(write_descriptor, "w", encoding="cp1252") as stdout:
            patch.setattr(sys, "stdout", stdout)
            assert command("train", small_sites["source"], "-o", tmp_path, *options)[1] == 0
        assert is_pipe_closed or rb"\u03ba_mid" in reader.read()
    assert json.loads((tmp_path / "run.json").read_text())["finished"]


def test_file_name_with_surrogates_is_printed_escaped(capsys):
    console.print("M\udcfcller.nii")
    assert capsys.readouterr().out == "M\\udcfcller.nii\n"
