import csv
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import freqseg
from freqseg.analysis.validation_crop import ValidationCrop
from freqseg.cli.app import app
from freqseg.data.cases import load_case
from freqseg.errors import FreqsegError
from freqseg.reports import run_page
from freqseg.runs.directory import RunDirectory
from freqseg.runs.held_out import find_held_out_cases


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def get_tables(report):
    return {table.title: table for section in report.sections for table in section.tables}


def test_run_report_has_every_figure_and_the_stored_scores(run):
    report = freqseg.report(run)
    assert set(report.figures) == {
        *("worst-case", "median-case", "best-case", "stress-test", "sensitivity", "error-spectrum"),
        *("losses", "validation-dice", "kappa"),
    }
    scores = json.loads((run / "validation.json").read_text())
    validation = json.loads((run / "model.json").read_text())["validation"]
    assert report.facts["Validation Dice"] == f"{validation['dice']:.3f}"
    assert report.facts["Dice with artefacts"] == f"{validation['degraded_dice']:.3f}"
    worst = min(scores["cases"], key=lambda case: case["dice"])
    assert get_tables(report)["By case, worst first"].rows[0][:2] == [worst["case"], f"{worst['dice']:.3f}"]
    assert report.sections[1].figures[0].caption.startswith(f"Worst case: {worst['case']}")
    assert sum(int(row[1]) for row in get_tables(report)["By site"].rows) == 3
    noise = report.figures["stress-test"].axes[0].lines[0].get_ydata()
    assert noise[0] == pytest.approx(scores["mean"]["dice"], abs=0.1) and noise[-1] < noise[0]


def test_no_file_of_the_run_names_a_patient(run):
    assert not [path for path in run.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]


def test_validation_crop_is_centred_on_the_label(run):
    model = freqseg.load(run)
    image, label = load_case(find_held_out_cases(run)[0])
    whole, crop = (ValidationCrop.from_image(model, image, label.astype(np.uint8), n) for n in (10**6, 3500))
    assert crop.label.size <= 3500 < whole.label.size
    assert np.count_nonzero(crop.label) > 0.9 * np.count_nonzero(whole.label)
    assert (crop.predict(crop.volume) == crop.label).mean() > 0.85


def test_validation_crop_applies_the_centre_crop_to_image_and_label(run):
    model = freqseg.load(run)
    image, label = load_case(find_held_out_cases(run)[0])
    preprocessing = model.metadata.preprocessing.model_copy(update={"crop": (16, 20)})
    model.metadata = model.metadata.model_copy(update={"preprocessing": preprocessing})
    indicator = replace(image, array=(label > 0).astype(np.float32))
    crop = ValidationCrop.from_image(model, indicator, label.astype(np.uint8), 10**6)
    assert crop.label.shape[1:] == (16, 20)
    assert ((crop.volume[0].numpy() > 0.5) == (crop.label > 0)).mean() > 0.98
    assert crop.predict(crop.volume).shape == crop.label.shape


def test_moved_or_changed_data_is_omitted_and_the_existing_page_kept(sites, tmp_path):
    data, run = shutil.copytree(sites["noisy"], tmp_path / "data"), tmp_path / "run"
    freqseg.train(data, run, steps=1, settings={"data.batch": 2})
    page = (run / "report.html").read_bytes()
    moved = shutil.copytree(data, tmp_path / "moved")
    for path in data.glob("*/*"):
        shutil.copy(sites["blurred"] / path.parent.name / path.name.replace("noisy", "blurred"), path)
    with pytest.raises(FreqsegError, match="differ"):
        freqseg.report(run, data=data)
    for expected_cause in ("differ", "not found"):
        result = CliRunner().invoke(app, ["report", str(run)])
        assert result.exit_code == 0 and "Left out" in result.output and expected_cause in result.output
        html = (run / "report-without-cases.html").read_text(encoding="utf-8")
        assert "By class" in html and "Stress test" not in html and str(tmp_path) not in html
        shutil.rmtree(data, ignore_errors=True)
    assert (run / "report.html").read_bytes() == page
    assert "stress-test" in freqseg.report(run, data=moved).figures


def test_worst_case_is_drawn_after_the_deadline(run):
    report = run_page.build_closing_report(
        RunDirectory(run), freqseg.load(run), 1e-9, find_held_out_cases(run)
    )
    assert "worst-case" in report.figures and "stress-test" not in report.figures


def test_cross_validation_page_scores_every_case(sites, tmp_path):
    freqseg.train(
        sites["noisy"], tmp_path / "run", steps=1, folds=2, report=False, settings={"data.batch": 2}
    )
    assert len(get_tables(freqseg.report(tmp_path / "run"))["By case, worst first"].rows) == 6


def test_report_of_a_thousand_cases_is_under_ten_megabytes(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    scores = json.loads((run / "validation.json").read_text())
    others = [scores["cases"][0] | {"case": f"{n:064}", "dice": None} for n in range(997)]
    (copy / "validation.json").write_text(json.dumps(scores | {"cases": scores["cases"] + others}))
    html = freqseg.report(copy).render_html()
    assert f"{996:064}" in html and "Worst case" in html and len(html.encode()) < 10e6


def test_report_failure_leaves_the_run_finished(sites, tmp_path, monkeypatch):
    monkeypatch.setattr(run_page, "_plot_curves", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="The model is saved, but its report failed"):
        model = freqseg.train(sites["noisy"], tmp_path / "run", steps=2, settings={"split.validation": 0.0})
    assert RunDirectory(tmp_path / "run").read_record().finished and model.metadata.training.sizes.keys() == {
        1,
        2,
    }
    monkeypatch.undo()
    assert "No case was held out" in freqseg.report(tmp_path / "run").notes[0]


def test_report_can_be_disabled(sites, tmp_path):
    freqseg.train(sites["noisy"], tmp_path / "run", steps=1, report=False)
    assert not (tmp_path / "run" / "report.html").exists()


def test_tensorboard_events_match_the_log(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    rows = read_rows(run / "log.csv")
    assert [event.step for event in events] == [int(row["step"]) for row in rows]
    assert [event.value for event in events] == pytest.approx([float(row["loss"]) for row in rows])


def test_missing_tensorboard_is_rejected_before_training(sites, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(FreqsegError, match="pip install tensorboard"):
        freqseg.train(sites["noisy"], tmp_path / "run", steps=1, tensorboard=True)
    assert not (tmp_path / "run").exists()
