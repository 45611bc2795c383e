"""What a run directory keeps: its warnings, and a way back to its data, but no source directory."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import freqseg
from freqseg import FreqsegError, FreqsegWarning, io
from freqseg.data.cases import Case, Dataset
from freqseg.runs.directory import RunDirectory
from freqseg.runs.held_out import find_held_out_cases
from freqseg.runs.warning_log import WarningLog


def update_first_voxel(path, value):
    image = nib.load(path)
    voxels = image.get_fdata(dtype=np.float32)
    voxels[0, 0, 0] = value
    nib.Nifti1Image(voxels, image.affine).to_filename(path)


def test_csv_run_holds_no_patient_directory_and_finds_its_held_out_cases(small_sites, tmp_path, monkeypatch):
    rows, source = ["image,label"], small_sites["source"]
    for index, image_path in enumerate(sorted((source / "images").iterdir())):
        directory = tmp_path / "archive" / f"Roe, Ann {index}"
        directory.mkdir(parents=True)
        image = shutil.copy(image_path, directory / f"scan{index}.nii.gz")
        label = shutil.copy(source / "labels" / image_path.name, directory / f"mask{index}.nii.gz")
        update_first_voxel(image, np.nan)
        rows.append(f'"{image}","{label}"')
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    monkeypatch.chdir(tmp_path)
    with pytest.warns(FreqsegWarning) as caught:
        freqseg.train("cases.csv", "run", steps=1, settings={"data.batch": 2})
    assert any("scan3.nii.gz" in str(warning.message) and warning.filename == __file__ for warning in caught)
    run = tmp_path / "run"
    record = RunDirectory(run).read_record()
    assert any(message.startswith("scan3.nii.gz") for message in record.warnings)
    assert (run / "report.html").exists()
    assert not [path.name for path in run.iterdir() if b"Roe," in path.read_bytes()]
    assert not [path.name for path in run.glob("[!.]*") if bytes(tmp_path) in path.read_bytes()]

    monkeypatch.chdir(tmp_path.parent)
    (case,) = find_held_out_cases(run)
    assert [case.name] == record.validation
    moved_csv = (tmp_path / "cases.csv").rename(tmp_path / "moved.csv")
    with pytest.raises(FreqsegError, match="--data"):
        find_held_out_cases(run)
    assert find_held_out_cases(run, moved_csv)[0].label == case.label
    update_first_voxel(case.label, 1)
    with pytest.raises(FreqsegError, match="does not match"):
        find_held_out_cases(run, moved_csv)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("{root}/Roe Ann/a.nii is constant.", "a.nii is constant."),
        ("Skipped: {root}/Roe Ann/a.nii, {root}/Poe/x/b.nii.", "Skipped: a.nii, b.nii."),
        ("{root}/Roe Ann holds 2 series ({root}/Roe Ann).", "<directory> holds 2 series (<directory>)."),
        ("The data in data/Moe/c.nii is 1/2 and/or more.", "The data in c.nii is 1/2 and/or more."),
    ],
)
def test_stored_warning_has_no_directory(tmp_path, message, expected):
    paths = [tmp_path / "Roe Ann" / "a.nii", Path("data/Moe/c.nii")]
    cases = tuple(Case(path.stem, io.Scan(path.stem, (path,), path.name), None, "") for path in paths)
    log = WarningLog([message.format(root=tmp_path)])
    log.hide_directories(Dataset(tmp_path, cases))
    assert log.messages == [expected]
