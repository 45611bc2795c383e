"""`predict` as a repeated job: skipping, the worklist, volumes, colour tables, the page and DICOM UIDs."""

import csv
import os
import re
import shutil
from base64 import b64decode
from dataclasses import replace
from datetime import datetime
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.uid import generate_uid

import freqseg
from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.inference import corrections, files
from freqseg.inference.digests import compute_model_hash
from freqseg.inference.model import Model
from freqseg.reports import batch_page

pytestmark = [
    pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning"),
    pytest.mark.filterwarnings("error:.*report.html failed"),
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_page_images():
    page = Path("masks/report.html").read_text()
    return [np.asarray(Image.open(BytesIO(b64decode(s)))) for s in re.findall(r'webp;base64,([^"]+)', page)]


def write_series(directory):
    """Write three CT slices with a bright box, and return the box as (slices, rows, columns)."""
    box = np.zeros((3, 32, 32), bool)
    box[:2, 4:14, 6:20] = True
    header = pydicom.dcmread(get_testdata_file("CT_small.dcm", download=False))
    header.update({"Rows": 32, "Columns": 32, "RescaleIntercept": 0, "PatientName": "Doe^Jane"})
    header.SeriesInstanceUID = generate_uid()
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, plane in enumerate(box):
        header.SOPInstanceUID, header.ImagePositionPatient = generate_uid(), [0, 0, 2 * index]
        header.PixelData = (200 * plane).astype(np.int16).tobytes()
        header.save_as(Path(directory, f"{index}.dcm"))
    return box


def test_rerun_decodes_nothing_and_rewrites_no_file(model, write_scan, monkeypatch):
    write_scan("scans/a.png")
    write_scan("scans/b.png", size=3)
    first_results = freqseg.predict(model, "scans", "masks")
    times = {path: path.stat().st_mtime_ns for path in Path("masks").glob("[!.]*")}
    for target, name in ((files, "read_scan_frames"), (corrections.MaskDirectory, "read_mask")):
        monkeypatch.setattr(target, name, lambda *_: pytest.fail("A file was decoded."))
    results = freqseg.predict(model, "scans", "masks")
    assert all(result.skipped for result in results)
    assert [result.trust for result in results] == [result.trust for result in first_results]
    assert times == {path: path.stat().st_mtime_ns for path in Path("masks").glob("[!.]*")}


def test_only_a_changed_scan_model_or_option_is_predicted_again(model, write_scan):
    def is_skipped(path="scans", **options):
        (result,) = freqseg.predict(model, path, "masks", report=False, **options)
        return result.skipped

    write_scan("scans/a.tif")
    assert not is_skipped()
    assert is_skipped(shutil.copytree("scans", "copy")) and is_skipped()
    assert not is_skipped(overwrite=True)
    model.network.weight.data.mul_(2)
    assert not is_skipped()
    assert not is_skipped(probabilities=True) and is_skipped(probabilities=True)
    Path("masks/probabilities/a.tif").unlink()
    assert not is_skipped(probabilities=True)
    status = Path("scans/a.tif").stat()
    write_scan("scans/a.tif", start=9)
    os.utime("scans/a.tif", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Path("scans/a.tif").stat().st_size == status.st_size and not is_skipped(probabilities=True)


def test_model_hash_covers_weights_and_metadata_but_not_member_order(create_model):
    first, renamed, retrained = create_model(), create_model(class_name="cyst"), create_model()
    assert compute_model_hash(first) == compute_model_hash(retrained)
    retrained.network.weight.data.mul_(2)
    ensembles = [replace(a, other_members=[b]) for a, b in ((first, retrained), (retrained, first))]
    assert len(set(map(compute_model_hash, [first, renamed, retrained, *ensembles]))) == 4


@pytest.mark.parametrize("has_estimate", [False, True])
def test_worklist_is_worst_first(create_model, write_scan, monkeypatch, has_estimate):
    model = create_model(single_part=(1,))

    def segment(image):
        prediction = Model.segment(model, image)
        estimate = {"a": 0.9, "b": 0.7, "c": 0.4}[image.path.stem] if has_estimate else None
        return replace(prediction, trust=replace(prediction.trust, expected_dice=estimate))

    for name, size in (("a", 10), ("b", 3), ("c", 11)):
        write_scan(f"scans/{name}.png", size=size)
    Path("scans/d.png").write_text("not a scan")
    monkeypatch.setattr(model, "segment", segment)
    freqseg.predict(model, "scans", "masks")
    rows = read_rows("masks/trust.csv")
    assert list(rows[0])[:6] == ["case", "mask", "flagged", "shift", "confidence", "reasons"]
    if has_estimate:
        assert [(r["case"], r["expected_dice"]) for r in rows[1:]] == [
            ("c", "0.4"),
            ("b", "0.7"),
            ("a", "0.9"),
        ]
    else:
        assert [row["flagged"] for row in rows] == ["failed", "yes", "no", "no"]
    for row in rows:
        assert (row["model_hash"], row["version"]) == (compute_model_hash(model), version("freqseg"))
        assert datetime.fromisoformat(row["time"]).tzinfo
    names = re.findall(r"<h3><span>(.*?)<", Path("masks/report.html").read_text())
    assert names == [row["case"] for row in rows]


def test_volumes_follow_the_masks_on_disk(model):
    array, affine = np.zeros((32, 32, 5), np.float32), np.diag([0.5, 1, 4, 1])
    array[4:14, 4:14, 1:3] = 200
    Path("scans").mkdir()
    for name in "abcd":
        nib.Nifti1Image(array, affine).to_filename(f"scans/{name}.nii")
    freqseg.predict(model, "scans", "masks")
    mask = (array > 0).astype(np.int16)
    nib.Nifti1Image(mask, affine).to_filename("masks/b.nii")
    mask[4:14, 4:14, 0] = 1
    nib.Nifti1Image(mask, affine).to_filename("masks/a.nii")
    Path("masks/c.nii").unlink()
    Path("masks/d.nii").write_text("not a mask")
    shutil.rmtree("scans")
    Path("scans").mkdir()
    with pytest.raises(FreqsegError, match="no scans"), pytest.warns(FreqsegWarning, match="read d.nii"):
        freqseg.predict(model, "scans", "masks")
    assert [list(row.values())[:6] for row in read_rows("masks/volumes.csv")] == [
        ["a", "lesion", "0.6", "mL", "yes", "yes"],
        ["b", "lesion", "0.4", "mL", "no", "no"],
        ["d", "lesion", "", "", "yes", ""],
    ]
    assert len(list(Path("masks/.freqseg-previews").glob("*.json"))) == 3


def test_time_series_has_a_volume_for_each_frame(model):
    array = np.zeros((32, 32, 3, 6), np.float32)
    for frame in range(6):
        array[4:14, 4 : 9 + frame, 1, frame] = 200
    nib.Nifti1Image(array, np.eye(4)).to_filename("cine.nii")
    freqseg.predict(model, "cine.nii", "masks")
    array[..., 5] = 0
    nib.Nifti1Image(array / 200, np.eye(4)).to_filename("masks/cine.nii")
    freqseg.predict(model, "cine.nii", "masks")
    volumes = {row["frame"]: float(row["volume"]) for row in read_rows("masks/volumes.csv")}
    assert volumes == {"1": 0.05, "2": 0.06, "3": 0.07, "4": 0.08, "5": 0.09, "6": 0}
    assert len(read_page_images()) == 2


def test_segments_name_classes_everywhere_without_predicting_again(model, write_scan):
    write_scan("a.png")
    freqseg.predict(model, "a.png", "masks")
    Path("segments.toml").write_text('[1]\nname = "=left <b>"\ncolor = "#0a141e"\n')
    assert freqseg.predict(model, "a.png", "masks", segments="segments.toml")[0].skipped
    (row,) = read_rows("masks/volumes.csv")
    assert (row["class"], row["volume"], row["unit"]) == ("'=left <b>", "100", "pixels")
    assert "1 =left_<b> 10 20 30 255" in Path("masks/slicer-colors.ctbl").read_text().splitlines()
    assert '1 10 20 30 1 1 1 "=left <b>"' in Path("masks/itksnap-labels.txt").read_text().splitlines()
    assert "=left &lt;b&gt;" in Path("masks/report.html").read_text()
    contours = read_page_images()[1]
    assert np.unique(contours[contours[..., 3] > 0], axis=0).tolist() == [[10, 20, 30, 255]]


def test_page_draws_an_edit_after_its_scan_has_left_the_inbox(create_model, write_scan):
    model = create_model(single_part=(1,))

    def find_extent(is_selected):
        rows, columns = np.nonzero(is_selected)
        return (
            np.array([rows.min(), rows.max(), columns.min(), columns.max()]) * 32 // len(is_selected)
        ).tolist()

    write_scan("a.png")
    freqseg.predict(model, "a.png", "masks")
    Image.fromarray(write_scan("b.png", start=20, size=3)).save("masks/a.png")
    freqseg.predict(model, "b.png", "masks")
    scan, contours = read_page_images()[2:]
    is_original = (contours == 255).all(-1)
    assert find_extent(scan[..., 0] > 100) == find_extent(is_original) == [4, 13, 2, 11]
    assert find_extent((contours[..., 3] > 0) & ~is_original) == [20, 22, 2, 4]


def test_page_stays_within_its_size_and_covers_scans_predicted_without_it(model, monkeypatch):
    Path("scans").mkdir()
    for index in range(3):
        noise = np.random.default_rng(index).integers(0, 256, (96, 96, 12), np.uint8)
        nib.Nifti1Image(noise, np.diag([1, 1, 3, 1])).to_filename(f"scans/{index}.nii")
    freqseg.predict(model, "scans", "masks", report=False)
    assert not list(Path("masks").glob("*.html"))
    for max_bytes, image_count in ((3 * 48_000, 6), (60_000, 2)):
        monkeypatch.setattr(batch_page, "MAX_PAGE_BYTES", max_bytes)
        assert all(result.skipped for result in freqseg.predict(model, "scans", "masks"))
        assert Path("masks/report.html").stat().st_size <= max_bytes
        assert len(read_page_images()) >= image_count
    assert "have no images" in Path("masks/report.html").read_text()


def test_foreign_summary_files_are_not_lost(model, write_scan):
    write_scan("a.png")
    Path("masks").mkdir()
    Path("masks/report.html").write_text("notes")
    freqseg.predict(model, "a.png", "masks")
    assert [path.read_text() for path in Path("masks/replaced").rglob("*.html")] == ["notes"]
    Path("masks/volumes.csv").write_text("image\n../a.png\n")
    with pytest.raises(FreqsegError, match="is an input"):
        freqseg.predict(model, "masks/volumes.csv", "masks")


def test_dicom_outputs_hold_the_mask_and_have_stable_uids(model):
    highdicom = pytest.importorskip("highdicom")

    def predict_uids(directory):
        (result,) = freqseg.predict(model, "Doe Jane/ct", directory, dicom_seg=True, rtstruct=True)
        assert result.error is None
        datasets = [pydicom.dcmread(f"{directory}/{kind}/ct.dcm") for kind in ("dicom-seg", "rtstruct")]
        return [uid for dataset in datasets for uid in (dataset.SeriesInstanceUID, dataset.SOPInstanceUID)]

    expected = write_series("Doe Jane/ct")
    uids = predict_uids("masks")
    source_uids = [pydicom.dcmread(path).SOPInstanceUID for path in sorted(Path("Doe Jane/ct").iterdir())]
    actual = highdicom.seg.segread("masks/dicom-seg/ct.dcm").get_pixels_by_source_instance(
        source_uids, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(actual[..., 0], expected)
    for path in Path("masks").rglob("*"):
        assert path.is_dir() or path.suffix == ".dcm" or not re.search(b"Doe.Jane", path.read_bytes())
    assert predict_uids("elsewhere") == uids and all(uid.is_valid for uid in uids)
    write_series("Doe Jane/ct")  # The same voxels, as another series.
    uids += predict_uids("masks")
    model.network.weight.data.mul_(2)
    assert len({*uids, *predict_uids("masks")}) == 12


def test_collected_series_are_read_as_they_were_predicted(model):
    from freqseg.data.cases import load_case
    from freqseg.data.layouts import find_dataset

    write_series("scans/single")
    write_series("scans/shared")
    for path in list(Path("scans/shared").iterdir()):
        header = pydicom.dcmread(path)
        header.update({"SeriesInstanceUID": "1.2.3", "SeriesNumber": 9, "SOPInstanceUID": generate_uid()})
        header.RescaleIntercept = 5
        header.save_as(path.with_stem(f"other{path.stem}"))
    for result in freqseg.predict(model, "scans", "masks", report=False):
        mask = nib.load(result.mask)
        nib.Nifti1Image(np.roll(mask.dataobj, 2, 0), mask.affine).to_filename(result.mask)
    cases = find_dataset(freqseg.collect("masks", "scans", "corrections.csv")).cases
    assert len(cases) == 3
    for image, label in map(load_case, cases):
        np.testing.assert_array_equal(np.roll(image.array > 100, 2, 0), label)
