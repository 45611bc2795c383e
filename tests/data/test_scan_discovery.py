import json
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from freqseg import FreqsegError
from freqseg.data.layouts import find_dataset
from freqseg.io import find_scans


def list_scans(path, *arguments, **options):
    root = path if path.is_dir() else path.parent
    return {
        scan.output_name: " ".join(file.relative_to(root).as_posix() for file in scan.paths)
        for scan in find_scans([path], *arguments, **options)
    }


@pytest.mark.parametrize(
    ("expected", "skipped"),
    [
        ({"overview.png": "overview.png", "P1.png": "P1/scan.png", "P2.png": "P2/scan.png"}, ""),
        ({"a.nii": "a.nii", "b.nii": "2024/b.nii", "c.nii": "2024/may/c.nii"}, "a_seg.nii masks/b.nii"),
        ({"a.png": "images/a.png", "b.png": "new/b.png"}, "1st_manual/a.png overlays/a.png"),
        ({"b_0000.nii": "imagesTs/b_0000.nii"}, "imagesTr/a_0000.nii labelsTr/a.nii"),
        ({"a.png": "a.png"}, "a_mask.png a_mask_1.png out/a.png out/.freqseg-masks.json"),
        ({f"{c}.nii": f"{c}/ct.nii" for c in "ab"}, "a/segmentations/liver.nii b/mask_liver.nii"),
        ({"X_a.nii": "X/a.nii", "X_b.nii": "X/b.nii", "Y_a.nii": "Y/a.nii", "Y_b.nii": "Y/b.nii"}, ""),
    ],
)
def test_subdirectories_are_searched_without_labels_and_predictions(create_empty_files, expected, skipped):
    assert list_scans(create_empty_files(" ".join([*expected.values(), skipped]))) == expected


def test_exclusions_apply_to_searches_but_not_to_named_inputs(create_empty_files):
    root = create_empty_files("a.nii b.nii out/c.nii")
    exclude = [root / "out", root / "b.nii", root]
    assert list_scans(root, exclude=exclude) == {"a.nii": "a.nii"}
    assert list_scans(root / "out", exclude=exclude) == {"c.nii": "c.nii"}
    assert list_scans(root / "b.nii", exclude=exclude) == {"b.nii": "b.nii"}


def test_each_directory_is_visited_once(create_empty_files):
    root = (
        create_empty_files("data/p/a.nii data/p/a_seg.nii data/q/b.nii data/q/b_seg.nii outside.nii") / "data"
    )
    links = {"p/up": "..", "q/top": "../..", "p/q": "../q", "q/p": "../p", "latest": "q", "p/images": "."}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert list_scans(root) == {"a.nii": "p/a.nii", "b.nii": "q/b.nii"}
    assert [case.name for case in find_dataset(root).cases] == ["p", "q"]


def test_scan_is_named_after_the_link_and_not_its_target(tmp_path, write_series, monkeypatch):
    write_series("Doe_Jane")
    link = tmp_path / "case09"
    link.symlink_to("Doe_Jane")
    monkeypatch.chdir(link)
    monkeypatch.setenv("PWD", str(link))
    assert [scan.output_name for path in (link, Path()) for scan in find_scans([path])] == [
        "case09.nii.gz"
    ] * 2


def test_localiser_directory_is_skipped_unless_it_is_the_only_input(tmp_path, write_series):
    write_series("cd/SE1", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series("cd/SE2")
    (scan,) = find_scans([tmp_path / "cd"])
    assert scan.name == "SE2" and "SE1" in scan.notes[0]
    assert [case.name for case in find_dataset(tmp_path / "cd", labelled=False).cases] == ["SE2"]
    assert len(find_scans([tmp_path / "cd/SE1"])) == 1


def test_sequence_files_are_ordered_by_channel_names(create_empty_files):
    root = create_empty_files("a/a-adc.nii a/a-t2.nii a/a-seg.nii b/ADC.nii b/T2.nii adc/c.nii t2/c.nii")
    expected = {
        "a.nii": "a/a-t2.nii a/a-adc.nii",
        "b.nii": "b/T2.nii b/ADC.nii",
        "c.nii": "t2/c.nii adc/c.nii",
    }
    assert list_scans(root, 2, channel_names=("T2", "ADC")) == expected


def test_numbered_channels_follow_the_declared_names(create_empty_files):
    root = create_empty_files("imagesTs/a_0000.nii imagesTs/a_0001.nii")
    (root / "dataset.json").write_text(json.dumps({"channel_names": {0: "ADC", 1: "T2"}}))
    assert list_scans(root / "imagesTs", 2, channel_names=("T2", "ADC")) == {"a.nii": "a_0001.nii a_0000.nii"}
    create_empty_files("imagesTs/stacked.nii")
    with pytest.raises(FreqsegError, match="another order"):
        list_scans(root, 2, channel_names=("T2", "ADC"))


def test_manifest_lists_the_scans(create_empty_files):
    root = create_empty_files("x/a.nii y/a.nii unlisted.nii")
    (root / "scans.csv").write_text("Image;Age\r\nx\\a.nii;50\r\ny\\a.nii;60\r\n")
    assert list_scans(root / "scans.csv") == {"x_a.nii": "x/a.nii", "y_a.nii": "y/a.nii"}


def test_screen_capture_and_reference_image_are_not_scans(tmp_path, write_series, write_dicom):
    pixels, header = np.zeros((4, 3), np.uint16), write_series("a")
    write_dicom("b/capture", pixels, SOPClassUID=uid.SecondaryCaptureImageStorage, Modality="OT")
    plane = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": [0, 0, 0]}
    tags = {keyword: header.get(keyword) for keyword in ("SOPClassUID", "SeriesInstanceUID")}
    write_dicom("a/reference", pixels, ImageType=["DERIVED", "SECONDARY"], **tags, **plane)
    assert [len(scan.paths) for scan in find_scans([tmp_path])] == [5]


@pytest.mark.parametrize(("offset", "slice_counts"), [(5, [8]), (9, [5, 3]), (0, [5, 3])])
def test_series_uids_are_joined_only_if_they_form_one_stack(
    tmp_path, write_series, write_dicom, offset, slice_counts
):
    header = write_series("a")
    tags = {k: header.get(k) for k in ("SOPClassUID", "Modality", "ImageOrientationPatient", "PixelSpacing")}
    for index in range(3):
        position = [0, 0, offset + index]
        write_dicom(
            f"a/X{index}",
            np.zeros((4, 3), np.uint16),
            SeriesInstanceUID="1.2",
            ImagePositionPatient=position,
            **tags,
        )
    assert [len(scan.paths) for scan in find_scans([tmp_path])] == slice_counts
