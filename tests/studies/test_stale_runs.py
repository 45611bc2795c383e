import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import freqseg
from freqseg.cli.app import app
from freqseg.io.records import read_record
from freqseg.studies import jobs
from freqseg.studies.results import Results

STORED_STUDY = Path(__file__).parents[1] / "stored" / "version-0.1.0" / "study"


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def stored_study(tmp_path):
    return shutil.copytree(STORED_STUDY, tmp_path / "out")


def test_changed_package_code_makes_runs_stale(study_factory, score_writer, monkeypatch):
    tasks = "[tasks.first]\ntrain = 'A'\ntest = 'B'\n[tasks.second]\ntrain = 'B'\ntest = 'C'"
    study = study_factory(task=tasks)
    for job in study.plan.jobs:
        score_writer(job)
    assert study.run().finished == 2

    monkeypatch.setattr(jobs, "hash_package", lambda: "edited")
    new_study = study_factory(task=tasks, tasks=["first"])
    [new_job] = new_study.unfinished_jobs
    score_writer(new_job, 0.1)
    with pytest.warns(freqseg.FreqsegWarning, match="2 stale run.* from other code"):
        results = new_study.run()
    assert [table.name for table in results.tables] == ["first"]
    assert results.tables[0].rows[0].cells["dice"]["source validation"].mean == pytest.approx(0.115)
    assert {run.folder for run in results.stale} == {f"runs/{job.key}" for job in study.plan.jobs}


def test_results_of_version_0_1_0_load_and_render(stored_study):
    results = read_record(stored_study / "results.json", Results)
    [table] = results.tables
    assert results.finished == 4 and [column.units for column in table.columns] == ["mm", "mm"]
    assert table.rows[1].cells["dice"]["B"].difference.seeds == 2
    means, differences = freqseg.report(stored_study).sections[0].tables
    assert means.rows == [
        ["plain †", "2", "0.0 ± 0.0", "0.0 ± 0.0"],
        ["fourier", "2", "0.0 ± 0.0", "0.0 ± 0.0"],
    ]
    assert differences.rows[0][-1] == "+0.0 (+0.0, +0.0)"
    assert "By class" in freqseg.report(stored_study / table.rows[0].runs[0]).render_html()


def test_errors_of_version_0_1_0_lose_their_directories(stored_study):
    content = json.loads((stored_study / "results.json").read_text())
    content["failures"] = [
        {"run": "a", "folder": "runs/a", "error": "Cannot read /pacs/Doe_J/scan.nii: 1/2."}
    ]
    assert Results.model_validate(content).failures[0].error == "Cannot read scan.nii: 1/2."


@pytest.mark.parametrize("option", ["--tables", "--dry-run"])
def test_study_of_version_0_1_0_is_named_as_stale_and_left_unchanged(stored_study, data, option):
    expected = read_files(stored_study)
    command = ["study", str(stored_study / "study.toml"), "-o", str(stored_study), option]
    if option == "--dry-run":
        command += ["--site", f"A={data / 'source'}", "--site", f"B={data / 'noisy'}"]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and "4 stale run(s)" in result.output and "0c9d2627a9c91e91" in result.output
    assert ("plain †" in result.output) == (option == "--tables")
    assert read_files(stored_study) == expected


@pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")
def test_new_runs_archive_the_tables_of_version_0_1_0(stored_study, study_factory, score_writer):
    expected = read_files(stored_study)
    study = study_factory()
    score_writer(study.plan.jobs[0])
    results = study.run()
    assert (results.finished, len(results.stale)) == (1, 4) and "previous/" in results.notes[-1]
    for path, content in expected.items():
        is_table = path.stem in ("tables", "results") and path.suffix
        assert (stored_study / ("previous/1" if is_table else "") / path).read_bytes() == content
    assert freqseg.report(stored_study / "previous" / "1").facts["Runs finished"] == "4 of 4"
