import csv
import json
import multiprocessing
import os

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from typer.testing import CliRunner

import freqseg
from freqseg.cli.app import app
from freqseg.data.cases import load_case
from freqseg.runs.directory import RunDirectory
from freqseg.studies import worker

TWO_VARIANTS = "[variants.plain]\n[variants.other]\nsettings.loss.fourier = 1e-4\n"


def run_and_list_jobs(study):
    names = []
    study.run(ended=lambda job: names.append(job.name))
    return names


def test_command_continues_after_failure_and_reuses_finished_runs(study_factory, data, tmp_path):
    study = study_factory(
        "[variants.broken]\nsettings = { loss.lrfs = 1.0, lrfs.layer = 'absent' }\n[variants.plain]"
    )
    command = ["study", str(tmp_path / "study.toml"), "-o", str(tmp_path / "out"), "--data", str(data)]
    assert CliRunner().invoke(app, [*command, "--dry-run"]).output.count("to do  ") == 2
    assert not (tmp_path / "out").exists()
    result = CliRunner().invoke(app, [*command, "--device", "cpu"])
    assert result.exit_code == 1 and "1 of 2 runs failed" in result.output
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["finished"] == 1 and "absent" in results["failures"][0]["error"]
    assert CliRunner().invoke(app, [*command, "--tables"]).output.count("Failed: t / broken / seed 0") == 1

    record_file = study.plan.jobs[1].run_directory / "run.json"
    assert sorted(json.loads(record_file.read_text())["cases"]) == [f"source_00{index}" for index in range(4)]
    with pytest.raises(freqseg.FreqsegError, match="trained on cpu"):
        study_factory(TWO_VARIANTS, devices=["cuda"]).run()
    assert run_and_list_jobs(study_factory(TWO_VARIANTS)) == ["t / other / seed 0"]
    modification_time = record_file.stat().st_mtime_ns
    assert run_and_list_jobs(study_factory(paths={"C": data / "shaded"})) == ["t / plain / seed 0"]
    assert record_file.stat().st_mtime_ns == modification_time


def test_results_hold_cost_loss_fractions_and_examples_but_no_source_directory(study_factory, data, tmp_path):
    study = study_factory(TWO_VARIANTS, task="[tasks.t]\ntrain = 'A'\ntest = 'B'")
    with pytest.warns(freqseg.FreqsegWarning, match="in other, the fourier term is .* too small"):
        results = study.run()
    assert sum("too small" in note for note in results.notes) == 1
    row, run_directory = results.tables[0].rows[1], study.plan.jobs[1].run_directory
    [log_row] = csv.DictReader((run_directory / "log.csv").read_text().splitlines())
    parameter_count = sum(parameter.numel() for parameter in freqseg.load(run_directory).network.parameters())
    assert row.cost.model_dump() == {
        "seconds": float(log_row["seconds"]),
        "steps": 1,
        "parameters": parameter_count,
    }
    assert row.loss_fractions["fourier"] == pytest.approx(float(log_row["fourier"]) / float(log_row["loss"]))

    data.rename(tmp_path / "moved")
    report = freqseg.report(tmp_path / "out")
    assert {"t-example-b-noisy_000", "t-example-b-noisy_003", "t-dice-patients-b"} <= report.figures.keys()
    report.save(tmp_path / "out" / "report.html")
    assert "too small to have had an effect" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    shared_files = [path for path in (tmp_path / "out").rglob("[!.]*") if path.is_file()]
    assert not [path for path in shared_files if os.fsencode(data) in path.read_bytes()]


def test_failure_record_omits_source_directories(study_factory, data, tmp_path):
    study = study_factory()
    (data / "source" / "images" / "source_001.nii.gz").write_bytes(b"truncated")
    [failure] = study.run().failures
    assert "source_001.nii.gz" in failure.error
    assert str(data) not in next((tmp_path / "out" / "failures").iterdir()).read_text()


def test_noise_changes_training_labels_but_not_references(study_factory, data, tmp_path):
    study = study_factory("[variants.plain]\nnoise = { kind = 'over', mm = 12 }")
    row = study.run().tables[0].rows[0]
    [job] = study.plan.jobs
    run = RunDirectory(job.run_directory)
    with worker._prepare_training_data(job) as dataset:
        for noisy, clean in zip(dataset.cases, job.source.dataset.cases, strict=True):
            assert (load_case(noisy)[1] > 0).sum() > 1.5 * (load_case(clean)[1] > 0).sum()
    for site, cohort in (("noisy", job.tests["B"]), ("source", job.source)):
        freqseg.predict(run.path, [data / site / "images"], tmp_path / site)
        expected = freqseg.evaluate(tmp_path / site, data / site / "labels", protocol="lrfs").as_json()[
            "cases"
        ]
        if cohort is job.source:
            expected = [case for case in expected if case["case"] in run.read_record().validation]
            noisy_scores = json.loads(run.scores_file.read_text())["cases"][0]["classes"][0]
            assert noisy_scores["reference_voxels"] > expected[0]["classes"][0]["reference_voxels"]
        actual = json.loads(job.get_scores_file(cohort).read_text())["cases"]
        for metric in ("dice", "assd", "slice_dice"):
            assert [case[metric] for case in actual] == pytest.approx([case[metric] for case in expected])
    assert row.cells["dice"]["B"].patients == 4


def test_leave_one_site_out_on_raster_images_with_noise_and_masks_of_1_and_255(study_factory, data):
    rng = np.random.default_rng(0)
    mask = np.pad(np.ones((14, 20), np.uint8), 9)
    for site, value in (("p", 1), ("q", 255), ("r", 1)):
        for kind in ("images", "labels"):
            (data / site / kind).mkdir(parents=True)
            for name in ("a.png", "b.png"):
                array = rng.integers(0, 99, mask.shape, np.uint8) if kind == "images" else mask * value
                Image.fromarray(array).save(data / site / kind / name)
    results = study_factory(
        "[variants.plain]\nnoise = { kind = 'jitter', mm = 1 }",
        sites="[sites]\nA.path = 'p'\nB.path = 'q'\nC.path = 'r'",
        task="[tasks.t]\ndesign = 'leave-one-site-out'\nsites = ['A', 'B', 'C']",
    ).run()
    [table] = results.tables
    assert not results.failures and table.units == "pixels" and not table.class_names
    assert table.rows[0].cells["dice"]["mean of sites"].patients == 6


def test_run_locked_by_another_process_is_skipped(study_factory):
    study = study_factory(TWO_VARIANTS)
    study.tabulate()
    locked_job = study.plan.jobs[0]
    with FileLock(locked_job.directory.get_lock_file(locked_job.key)):
        results = study.run()
    assert (results.finished, results.failures, locked_job.run_directory.exists()) == (1, [], False)


def test_parallel_runs_get_python_parts_and_continue_after_one_is_killed(study_factory):
    variants = {
        "killed": {"augment": lambda images, labels: os._exit(9)},
        "plain": {"losses": {"energy": (lambda logits, target: logits.square().mean(), 0.5)}},
    }
    results = study_factory(variants=variants).run(jobs=2)
    assert results.finished == 1 and "code 9" in results.failures[0].error
    assert results.tables[0].rows[0].loss_fractions["energy"] > 0
    assert not multiprocessing.active_children()


def test_directory_with_other_files_is_rejected(study_factory, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "results.json").write_text("unrelated")
    with pytest.raises(freqseg.FreqsegError, match="contains other files"):
        study_factory().run()
