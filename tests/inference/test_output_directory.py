import csv
import json
import os
import shutil
import threading
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file
from typer.testing import CliRunner

import freqseg
from freqseg.cli.app import app
from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.inference import manifest
from freqseg.inference.manifest import MANIFEST_FILE
from freqseg.inference.model import Model

STORED = Path(__file__).parents[1] / "stored"
SUMMARY_FILES = ("volumes.csv", "report.html", "slicer-colors.ctbl", "itksnap-labels.txt")

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_array(path):
    return freqseg.read_image(path).array


def read_trust_rows(directory="masks"):
    with Path(directory, "trust.csv").open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def list_visible_files(directory="masks"):
    paths = (path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())
    return sorted(path for path in paths if not path.startswith(".") and path not in SUMMARY_FILES)


@pytest.mark.parametrize("second_path", ["b/case.png", "a/case.png", "b/CASE.tif"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_other_scan_with_same_name_gets_its_own_mask(model, write_scan, second_path, overwrite):
    first_mask = write_scan("a/case.png")
    freqseg.predict(model, "a", "masks", probabilities=True)
    second_mask = write_scan(second_path, start=15)
    for _ in range(2):
        with pytest.warns(FreqsegWarning, match="belongs to another scan"):
            (result,) = freqseg.predict(model, second_path, "masks", overwrite=overwrite)
    np.testing.assert_array_equal(read_array("masks/case.png"), first_mask)
    np.testing.assert_array_equal(read_array(result.mask), second_mask)
    assert sorted(row["mask"] for row in read_trust_rows()) == sorted(["case.png", result.mask.name])
    assert set(list_visible_files()) == {"case.png", result.mask.name, "probabilities/case.tif", "trust.csv"}


def test_moved_scan_replaces_its_mask_and_removes_stale_files(model, write_scan):
    write_scan("a/case.png")
    freqseg.predict(model, "a", "masks", probabilities=True)
    Path("a").rename("b")
    Path("masks/case.png").chmod(0o600)
    model.network.weight.data.neg_()
    freqseg.predict(model, "b", "masks")
    assert read_array("masks/case.png")[0, 0] == 1
    assert Path("masks/case.png").stat().st_mode & 0o777 == 0o600
    assert list_visible_files() == ["case.png", "trust.csv"]


def test_edited_files_are_kept_and_other_scans_are_predicted(model, write_scan):
    write_scan("scans/a.png")
    freqseg.predict(model, "scans", "masks")
    write_scan("masks/a.png", start=20)
    edited_mask = Path("masks/a.png").read_bytes()
    Path("masks/trust.csv").write_text("reviewed")
    write_scan("scans/b.png", start=9)
    with pytest.warns(FreqsegWarning) as caught:
        results = freqseg.predict(model, "scans", "masks")
    assert [(result.kept, result.error) for result in results] == [(True, None), (False, None)]
    assert Path("masks/a.png").read_bytes() == edited_mask
    assert [path.read_text() for path in Path("masks/replaced").rglob("*.csv")] == ["reviewed"]
    assert [row["case"] for row in read_trust_rows()] == ["a", "b"]
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Kept" in messages and "overwrite" not in messages
    assert not freqseg.predict(model, "scans", "masks", overwrite=True)[0].kept
    assert Path("masks/a.png").read_bytes() != edited_mask


def test_mask_edited_during_prediction_is_kept(model, write_scan, monkeypatch):
    write_scan("a.png")
    freqseg.predict(model, "a.png", "masks")

    model.network.weight.data.neg_()

    def edit_and_segment(image):
        Path("masks/a.png").write_bytes(b"edit")
        return Model.segment(model, image)

    monkeypatch.setattr(model, "segment", edit_and_segment)
    assert freqseg.predict(model, "a.png", "masks")[0].kept
    assert Path("masks/a.png").read_bytes() == b"edit"


def test_inputs_and_label_directories_are_rejected_as_output(model, write_scan):
    write_scan("scans/a.png")
    write_scan("labels/a.png")
    with pytest.raises(FreqsegError, match="is an input"):
        freqseg.predict(model, "scans", "scans", overwrite=True)
    with pytest.raises(FreqsegError, match="did not write it"):
        freqseg.predict(model, "scans", "labels")
    with pytest.raises(FreqsegError, match="the scan itself"):
        model.predict("scans/a.png").save("scans/a.png")
    assert not Path("labels", MANIFEST_FILE).exists()
    assert read_array("scans/a.png").max() == read_array("labels/a.png").max() == 200


def test_call_can_be_repeated_after_a_kill_at_any_file_operation(model, write_scan, monkeypatch):
    expected = {f"{index}.png": write_scan(f"scans/{index}.png", start=index) for index in range(2)}
    snapshots = []

    def snapshot_before(function):
        def wrapper(*args, **kwargs):
            if Path("masks").exists():
                snapshots.append(shutil.copytree("masks", Path(f"snapshot{len(snapshots)}")))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("move", "unlink"):
            patch.setattr(Path, name, snapshot_before(getattr(Path, name)))
        model.network.weight.data.neg_()
        freqseg.predict(model, "scans", "masks", probabilities=True, report=False)
        model.network.weight.data.neg_()
        freqseg.predict(model, "scans", "masks", report=False)
    assert len(snapshots) > 20
    for snapshot in snapshots:
        for path in snapshot.glob("probabilities/*.tif"):  # Only the negated network wrote these.
            assert read_array(snapshot / f"{path.stem}.png")[-1, -1] == 1
        with (snapshot / manifest.JOURNAL_FILE).open("a") as journal:
            journal.write('\n{"files": {"0.p')
        results = freqseg.predict(model, "scans", snapshot, report=False)
        assert not any(result.kept or result.error for result in results)
        assert list_visible_files(snapshot) == ["0.png", "1.png", "trust.csv"]
        assert all((read_array(snapshot / name) == mask).all() for name, mask in expected.items())


def test_manifest_is_written_a_constant_number_of_times(model, write_scan, monkeypatch):
    for index in range(8):
        write_scan(f"scans/{index}.png", start=index)
    calls, write_record = [], manifest.write_record
    monkeypatch.setattr(manifest, "write_record", lambda *args: calls.append(write_record(*args)))
    freqseg.predict(model, "scans", "masks")
    assert len(calls) == 2
    assert json.loads(Path("masks", MANIFEST_FILE).read_text())["classes"]["0.png"]["lesion"] == [1]


def test_concurrent_calls_list_every_mask(model, write_scan):
    for name in "abcd":
        write_scan(f"{name}.png")
    thread = threading.Thread(target=freqseg.predict, args=(model, ["c.png", "d.png"], "masks"))

    def start_second_call(result, _):
        if result.name == "a":
            thread.start()
            thread.join(0.3)

    freqseg.predict(model, ["a.png", "b.png"], "masks", on_result=start_second_call)
    thread.join()
    assert [row["case"] for row in read_trust_rows()] == list("abcd")


def test_failed_scan_loses_no_mask_and_records_no_directory(model, write_scan):
    for name in "ab":
        write_scan(f"Doe Jane/scans/{name}.png")
    freqseg.predict(model, "Doe Jane/scans", "masks")
    content = Path("Doe Jane/scans/a.png").read_bytes()
    Path("Doe Jane/scans/a.png").write_bytes(content[:40])
    with pytest.warns(FreqsegWarning, match="damaged"):
        failed, succeeded = freqseg.predict(model, "Doe Jane/scans", "masks")
    assert failed.mask is None and "Doe Jane" in failed.error and succeeded.error is None
    assert list_visible_files() == ["a.png", "b.png", "trust.csv"]
    assert read_trust_rows()[0]["reasons"].startswith("Cannot read a.png: ")
    assert b"Jane" not in Path("masks", MANIFEST_FILE).read_bytes()
    Path("Doe Jane/scans/a.png").write_bytes(content)
    freqseg.predict(model, "Doe Jane/scans", "masks")
    assert [row["flagged"] for row in read_trust_rows()] == ["no", "no"]


@pytest.mark.parametrize("name", [os.fsdecode(b"M\xfcller"), "x" * 251], ids=["latin-1", "long"])
def test_unusual_file_names_get_masks(model, write_scan, name):
    for start in (4, 4, 12):
        expected = write_scan(f"scans/{name}.png", start=start)
        (result,) = freqseg.predict(model, "scans", "masks", probabilities=True)
        assert result.error is None and not result.kept
        np.testing.assert_array_equal(read_array(result.mask), expected)
    assert len(read_trust_rows()) == 2


@pytest.mark.parametrize("output_directory", ["scans/predictions", "scans"])
def test_masks_are_not_read_as_scans(model, write_scan, output_directory):
    write_scan("scans/a.jpg")
    for _ in range(2):
        results = freqseg.predict(model, "scans", output_directory, probabilities=True)
        assert [result.mask for result in results] == [Path(output_directory, "a.png")]


def test_directory_of_version_0_1_0_is_continued_without_loss():
    shutil.copytree(STORED / "version-0.1.0" / "masks", "masks")
    previous = {name: nib.load(f"masks/{name}.nii") for name in ("ball0", "ball1")}
    previous_contents = {Path(f"masks/{name}.nii").read_bytes() for name in previous}
    content = json.loads(Path("masks", MANIFEST_FILE).read_text())
    content["trust"]["c.nii"] = {
        "case": "c",
        "mask": None,
        "reasons": "Cannot read /pacs/Doe Jane/c.nii: damaged.",
    }
    Path("masks", MANIFEST_FILE).write_text(json.dumps(content))
    voxels = np.random.default_rng(0).random(previous["ball0"].shape, np.float32)
    nib.Nifti1Image(voxels, previous["ball0"].affine).to_filename("ball0.nii")
    nib.Nifti1Image(voxels[1:], previous["ball1"].affine).to_filename("ball1.nii")

    same_grid, other_grid = freqseg.predict(STORED / "format-1", ["ball0.nii", "ball1.nii"], "masks")
    assert same_grid.mask == Path("masks/ball0.nii") and not same_grid.kept
    assert other_grid.mask.name.startswith("ball1_")
    assert previous_contents <= {path.read_bytes() for path in Path("masks").rglob("*.nii")}
    rows = read_trust_rows()
    assert sorted(row["case"] for row in rows) == ["ball0", "ball1", "ball1", "c"]
    assert rows[0]["reasons"] == "Cannot read c.nii: damaged."


def test_command_prints_each_warning_once_and_lists_kept_masks(recwarn):
    nib.Nifti1Image(np.zeros((20, 20, 8), np.float32), np.eye(4)).to_filename("blank.nii")
    arguments = ["predict", str(STORED / "format-1"), "blank.nii", "-o", "masks"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0 and result.output.count("is constant") == 1
    assert not any(warning.category is FreqsegWarning for warning in recwarn)
    Path("masks/blank.nii").write_bytes(b"edit")
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0 and "Kept the edited files of 1 scan(s): blank." in result.output


def test_csv_lists_the_scans(model, write_scan):
    expected = write_scan("scans/b.png")
    write_scan("scans/unlisted.png")
    Path("scans/list.csv").write_text("image\nmissing.png\nb.png\n")
    results = {result.name: result for result in freqseg.predict(model, "scans/list.csv", "masks")}
    assert results.keys() == {"missing", "b"} and "missing.png" in results["missing"].error
    np.testing.assert_array_equal(read_array(results["b"].mask), expected)


def test_rtstruct_is_written_with_described_segments_and_removed_when_stale(model):
    shutil.copy(get_testdata_file("CT_small.dcm", download=False), "scan.dcm")
    Path("segments.toml").write_text('[lesion]\nname = "GTV"\n')
    (result,) = freqseg.predict(model, "scan.dcm", "masks", rtstruct=True, segments="segments.toml")
    assert result.error is None and read_array(result.mask).any()
    structure_set = pydicom.dcmread("masks/rtstruct/scan.dcm")
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == ["GTV"]
    assert structure_set.ROIContourSequence[0].ContourSequence
    freqseg.predict(model, "scan.dcm", "masks")
    assert list_visible_files() == [result.mask.name, "trust.csv"]


def test_masks_in_an_input_directory_are_not_scans(model, write_scan):
    write_scan("scans/images/a.png")
    freqseg.predict(model, "scans", "scans", report=False)
    assert [result.name for result in freqseg.predict(model, "scans", "masks", report=False)] == ["a"]
