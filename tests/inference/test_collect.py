import csv
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

import freqseg
from freqseg.data.cases import load_case
from freqseg.data.layouts import find_dataset
from freqseg.errors import FreqsegError, FreqsegWarning
from freqseg.inference.class_styles import create_styles, format_color_tables
from freqseg.inference.corrections import MaskDirectory
from freqseg.inference.output_directory import open_output_directory
from freqseg.inference.summaries import write_label_tables

pytestmark = pytest.mark.filterwarnings("ignore::freqseg.errors.FreqsegWarning")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predicted(model):
    """The mask of each of three scans, `a`, `b` and `c`, which are predicted into `masks`."""
    mask = np.zeros((32, 32, 5), np.uint8)
    mask[4:14, 6:14, 1:3] = 1
    Path("scans").mkdir()
    for index, name in enumerate("abc"):
        nib.Nifti1Image(200 * mask + index, np.diag([1, 1, 3, 1])).to_filename(f"scans/{name}.nii.gz")
    freqseg.predict(model, "scans", "masks", report=False)
    return mask


def save_like_slicer(mask, names, path):
    """Write a cropped and flipped segmentation, with a name for each value."""
    image = sitk.GetImageFromArray(mask.T)
    image.CopyInformation(sitk.ReadImage("scans/a.nii.gz"))
    image = sitk.DICOMOrient(image[2:24, 2:24, :4], "LPS")
    for index, (value, name) in enumerate(names.items()):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(value))
    sitk.WriteImage(image, path)


def read_labels(path):
    return {case.name: load_case(case)[1] for case in find_dataset(path).cases}


def read_volumes():
    with Path("masks/volumes.csv").open() as file:
        return [(row["mask"], row["class"], row["volume"], row["edited"]) for row in csv.DictReader(file)]


def test_only_changed_masks_are_collected_and_scans_are_found_by_content(predicted):
    with pytest.raises(FreqsegError, match="no edited mask"):
        freqseg.collect("masks", "scans", "data/fixes.csv")
    edited = np.roll(predicted, 1, 0)
    sitk.WriteImage(sitk.Cast(sitk.ReadImage("masks/a.nii.gz"), sitk.sitkInt16), "masks/a.nii.gz")
    nib.Nifti1Image(edited, np.diag([1, 1, 3, 1])).to_filename("masks/b.nii.gz")
    Path("scans/b.nii.gz").rename("scans/renamed.nii.gz")
    Path("scans/c.nii.gz").rename("scans/b.nii.gz")
    assert freqseg.collect("masks", "scans", "data/fixes.csv").cases == ("b",)
    assert Path("data/fixes.csv").read_text().split()[1] == "../scans/renamed.nii.gz,../masks/b.nii.gz"
    np.testing.assert_array_equal(read_labels("data/fixes.csv")["renamed"], edited)
    assert find_dataset("data/fixes.csv").label_names == {0: "background", 1: "lesion"}
    Path("scans/renamed.nii.gz").unlink()
    with pytest.raises(FreqsegError, match="does not hold the scans"):
        freqseg.collect("masks", "scans", "data/fixes.csv")


def test_slicer_files_count_as_corrections_and_classes_match_by_name(model, predicted):
    edited = predicted.copy()
    edited[20:22, 20:22, 1] = 2
    save_like_slicer(predicted, {1: "Segment_1"}, "masks/a.seg.nrrd")
    save_like_slicer(
        np.array([0, 2, 1], np.uint8)[edited], {1: "cyst", 2: "Lesion"}, "masks/b.nii.gz.seg.nrrd"
    )
    save_like_slicer(predicted * 0, {1: "lesion"}, "masks/b_corrected.nrrd")
    os.utime("masks/b_corrected.nrrd", (0, 0))
    save_like_slicer(edited, {1: "lesion"}, "masks/Segmentation.seg.nrrd")
    Path("masks/b.nii.gz").unlink()
    model.network.weight.data.mul_(2)
    assert [result.kept for result in freqseg.predict(model, "scans", "masks")] == [True, True, False]
    assert read_volumes() == [
        ("a.nii.gz", "lesion", "0.48", "no"),
        ("b.nii.gz.seg.nrrd", "lesion", "0.48", "yes"),
        ("b.nii.gz.seg.nrrd", "cyst", "0.012", "yes"),
        ("c.nii.gz", "lesion", "0.48", "no"),
    ]
    with pytest.warns(FreqsegWarning) as caught:
        freqseg.collect("masks", "scans", "fixes.csv")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Segmentation.seg.nrrd" in messages and "not b_corrected.nrrd" in messages
    assert "did not predict: cyst." in messages
    np.testing.assert_array_equal(read_labels("fixes.csv")["b"], edited)
    assert find_dataset("fixes.csv").label_names == {0: "background", 1: "lesion", 2: "cyst"}
    freqseg.predict(model, "scans", "masks", overwrite=True, report=False)
    assert {row[3] for row in read_volumes()} == {"no"} and Path("masks/b.nii.gz.seg.nrrd").exists()


@pytest.mark.parametrize("segment_name", ["gland", "Class_1"])
def test_naming_an_unnamed_class_in_a_viewer_is_no_edit(create_model, predicted, segment_name):
    model = create_model(class_name="1")
    freqseg.predict(model, "scans", "masks", report=False)
    save_like_slicer(predicted, {1: segment_name}, "masks/a.seg.nrrd")
    save_like_slicer(np.roll(predicted, 1, 0), {1: segment_name}, "masks/b.seg.nrrd")
    freqseg.predict(model, "scans", "masks", report=False)
    assert read_volumes()[:2] == [("a.nii.gz", "1", "0.48", "no"), ("b.seg.nrrd", "1", "0.48", "yes")]


def test_overlapping_classes_are_measured_and_collected_by_region(predicted):
    classes = {"background": [0], "whole gland": [1, 2], "core": [2]}
    directory = MaskDirectory(Path("masks"))
    directory.manifest.classes["a.nii.gz"] = classes
    predicted[4:9, 6:14, 1] = 2
    nib.Nifti1Image(predicted, np.diag([1, 1, 3, 1])).to_filename("masks/a.nii.gz")
    (volumes,) = directory.find_current_mask("a.nii.gz").measurement.volumes
    assert {name: v[0] for name, v in volumes.items()} == pytest.approx({"whole gland": 0.48, "core": 0.12})
    directory.manifest.save(directory.path)
    dataset = find_dataset(freqseg.collect("masks", "scans", "fixes.csv"))
    assert dataset.regions == {"whole gland": (1, 2), "core": (2,)}
    assert (
        "\n2 whole_gland_+_core "
        in format_color_tables(classes, create_styles(classes))["slicer-colors.ctbl"]
    )


def test_labels_table_explains_the_values_of_overlapping_classes(tmp_path):
    classes = {"background": [0], "liver": [1, 3], "tumour": [3]}
    with open_output_directory(tmp_path / "out", False, pytest.fail) as directory:
        write_label_tables(directory, classes, create_styles(classes))
    assert Path("out/labels.csv").read_text().splitlines() == ["value,classes", "1,liver", "3,liver + tumour"]


def test_channel_files_patients_and_masks_saved_as_255(create_model, write_scan):
    for name, start in (("a", 4), ("b", 8)):
        for channel in ("t1", "t2"):
            write_scan(f"-scans/{name}_{channel}.png", start=start)
    Path("scans.csv").write_text(
        "image1,image2,patient\n" + "".join(f"-scans/{n}_t1.png,-scans/{n}_t2.png,p7\n" for n in "ab")
    )
    first, second = freqseg.predict(create_model(channel_names=("t1", "t2")), "scans.csv", "masks")
    Image.fromarray(255 * freqseg.read_image(first.mask).array).save(first.mask)
    expected = write_scan("unused.png", start=12)
    Image.fromarray(255 * expected).save(second.mask)
    dataset = find_dataset(freqseg.collect("masks", "scans.csv", "fixes.csv"))
    (case,) = dataset.cases
    image, label = load_case(case)
    assert (dataset.channel_names, image.channels, case.patient) == (("t1", "t2"), 2, "p7")
    np.testing.assert_array_equal(label, expected)


def test_collect_replaces_no_other_file(predicted):
    shutil.copy("masks/trust.csv", "notes.csv")
    with pytest.raises(FreqsegError, match="did not write it"):
        freqseg.collect("masks", "scans", "notes.csv")
    with pytest.raises(FreqsegError, match="did not write scans"):
        freqseg.collect("scans", "masks", "fixes.csv")
