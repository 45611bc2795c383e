import shutil
from xml.etree import ElementTree

import nibabel
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import freqseg
from freqseg.cli.app import app
from freqseg.errors import FreqsegError


def test_inspect_states_the_sizes_in_the_files(sites):
    labels = [nibabel.load(path) for path in (sites["noisy"] / "labels").iterdir()]
    ml = np.median(
        [(np.asarray(label.dataobj) == 1).sum() * np.prod(label.header.get_zooms()) for label in labels]
    )
    report = freqseg.inspect(sites["noisy"], sites["blurred"] / "images")
    assert report.facts == {"Cases": "12", "Labelled": "6", "Sites": "2", "Problems": "0"}
    site, _, cases, size, _ = report.sections[0].tables[2].rows[0]
    assert (site, cases) == ("noisy", "6 of 6") and float(size.split()[0]) == pytest.approx(ml / 1000, 0.01)
    assert {"spectra", "spectra-ratio", "removed-above-0-3", "label-band-16"} <= report.figures.keys()


def test_inspect_writes_its_page_and_fails_on_problems(sites, tmp_path):
    data = shutil.copytree(sites["noisy"], tmp_path / "data")
    (data / "images" / "noisy_000.nii.gz").write_bytes(b"truncated")
    (data / "labels" / "noisy_001.nii.gz").unlink()
    result = CliRunner().invoke(app, ["inspect", str(data), "-o", str(tmp_path / "page.html")])
    assert isinstance(result.exception, FreqsegError)
    for text in (str(result.exception), (tmp_path / "page.html").read_text()):
        assert "noisy_000.nii.gz" in text and "noisy_001 has no label" in text
    assert str(data) in str(result.exception) and str(data) not in text


def test_inspect_accepts_a_constant_image_without_label(tmp_path):
    Image.new("L", (20, 12)).save(tmp_path / "blank.png")
    report = freqseg.inspect(tmp_path)
    assert "constant" in report.notes[0] and "too uniform" in report.render_html()
    assert report.sections[0].tables[0].rows[0][2:] == ["12", "20", "not given"]


def test_page_of_a_thousand_cases_is_under_ten_megabytes(tmp_path):
    for index, array in enumerate(np.random.default_rng(0).integers(0, 255, (1000, 8, 8), np.uint8)):
        Image.fromarray(array).save(tmp_path / f"case{index}.png")
    html = freqseg.inspect(tmp_path).render_html()
    assert "case999" in html and len(html.encode()) < 10e6


def test_study_page_shows_means_differences_patients_and_sweep(study):
    report = freqseg.report(study)
    (section,) = report.sections
    means, differences = section.tables
    assert [row[2] for row in means.rows] == ["80.0 ± 5.0", "70.0 ± 5.0", "85.0 ± 5.0", "n/a"]
    assert differences.rows[1] == ["low", "2", "+5.0 (+2.0, +8.0) *"]
    assert report.problems == ["unfinished failed: It diverged."]
    sweep, baseline = section.figures[-1].figure.axes[0].lines
    assert sweep.get_ydata() == pytest.approx([85, 70, np.nan], nan_ok=True) and baseline.get_ydata()[0] == 80
    points = report.figures["task-dice-patients-far"].axes[0].collections[1].get_offsets()
    assert points[:, 0].tolist() == pytest.approx([65, 75])


def test_notebook_display_embeds_the_page_in_a_frame(study):
    report = freqseg.report(study)
    frame = ElementTree.fromstring(report._repr_html_().replace("<iframe sandbox", '<iframe sandbox=""'))
    assert (
        frame.tag == "iframe" and "85.0 ± 5.0" in frame.get("srcdoc") and frame.get("title") == report.title
    )


def test_figures_are_written_as_png_and_svg(study, tmp_path):
    report = freqseg.report(study)
    assert [Image.open(path).format for path in report.save_figures(tmp_path)] == ["PNG"] * 3
    assert all(
        ElementTree.parse(path).getroot().tag.endswith("svg") for path in report.save_figures(tmp_path, "svg")
    )


def test_invalid_arguments_are_rejected(study, tmp_path):
    with pytest.raises(FreqsegError, match=r"holds no run\.json"):
        freqseg.report(tmp_path)
    with pytest.raises(FreqsegError, match=r"End it in \.html"):
        freqseg.report(study).save(tmp_path / "scan.nii")
    (tmp_path / "results.json").write_text((study / "results.json").read_text().replace('"cells"', '"other"'))
    with pytest.raises(FreqsegError, match="damaged"):
        freqseg.report(tmp_path)
