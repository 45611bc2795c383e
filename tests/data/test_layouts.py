import json
import re

import nibabel as nib
import numpy as np
import PIL.Image
import pytest

from freqseg import FreqsegError, io
from freqseg.data.cases import load_case
from freqseg.data.checks import check_dataset
from freqseg.data.layouts import find_dataset

MASK = np.arange(60, dtype=np.uint8).reshape(3, 4, 5) % 3


def check_directory(path):
    return check_dataset(find_dataset(path), lambda case, image, label: image.channels)


def list_cases(root, **options):
    """Return each case's scan files and label files, as one string of paths relative to `root`."""
    dataset = find_dataset(root, **options)
    assert not dataset.problems
    return {
        case.name: " ".join(
            path.relative_to(root).as_posix() for path in (*case.scan.paths, *case.label_paths)
        )
        for case in dataset.cases
    }


def list_problems(root):
    try:
        return "\n".join(find_dataset(root).problems)
    except FreqsegError as error:
        return str(error)


@pytest.mark.parametrize(
    ("expected", "unused"),
    [
        (
            {"a": "images/a.nii Labels/A_seg.nii.gz", "B": "images/B.nii.gz Labels/b_mask.nii"},
            "images/._a.nii",
        ),
        ({"a_1": "imagesTr/a_1_0000.nii labelsTr/a_1.nii"}, "imagesTs/b_0000.nii labelsTs/b.nii"),
        ({f"s_000{i}": f"images/s_000{i}.nii masks/s_000{i}_gt.nii" for i in "01"}, ""),
        ({"a": "imagesTr/a_0000.nii imagesTr/a_0001.nii labelsTr/a.nii"}, ""),
        ({f"Case0{i}": f"Case0{i}.nii.gz Case0{i}_Segmentation.nii.gz" for i in "01"}, "old/Case00.nii"),
        ({f"P_{i}": f"train/P_{i}/P_{i}.nii.gz train/P_{i}/GT.nii.gz" for i in "12"}, "test/P_41.nii.gz"),
        ({f"P{i}": f"P{i}/imaging.nii P{i}/segmentation.nii" for i in "12"}, "overview.png"),
        ({f"P{i}": f"images/P{i}/scan.png labels/P{i}/scan.png" for i in "12"}, ""),
        ({"a": "images/train/a.png masks/train/a.png"}, "images/test/b.png masks/test/b.png"),
        ({f"{i}_training": f"images/{i}_training.tif 1st_manual/{i}_manual1.gif" for i in "12"}, ""),
        ({f"{c}_json": f"{c}_json/img.png {c}_json/label.png" for c in "ab"}, "a_json/label_viz.png"),
        ({c: f"{c}.nii.gz labels/final/{c}.nii.gz" for c in "ab"}, "c.nii.gz labels/original/c.nii.gz"),
        ({"a": "JPEGImages/a.jpg SegmentationClass/a.png"}, "SegmentationObject/a.png"),
        ({f"C{i}": f"C{i}.nii.gz C{i}.nii.gz.seg.nrrd" for i in "12"}, ""),
        ({f"C{i}": f"images/C{i}.nrrd labels/C{i}.nrrd_Segmentation.seg.nrrd" for i in "12"}, ""),
        ({f"C{i}": f"C{i}/3_Thorax.nrrd C{i}/Segmentation_{i}.seg.nrrd" for i in "12"}, ""),
        ({"b(1)": "b(1).png b(1)_mask.png", "b(4)": "b(4).png b(4)_mask.png b(4)_mask_1.png"}, ""),
        ({"a": "images/a.png masks/a_mask.png masks/a_mask2.png", "b": "images/b.png masks/b_mask.png"}, ""),
        ({f"p1_frame{i}": f"p1/p1_frame{i}.nii p1/p1_frame{i}_gt.nii" for i in "19"}, "p1/p1_4d.nii"),
        ({f"G-{i}": f"G-{i}/G-{i}-t1c.nii G-{i}/G-{i}-t2w.nii G-{i}/G-{i}-seg.nii" for i in "12"}, ""),
        ({c: f"{c}/FLAIR.nii {c}/T1.nii {c}/mask.nii" for c in "ab"}, ""),
        ({c: f"images/{c}_adc.mha images/{c}_t2w.mha labels/{c}.nii" for c in ("1_10", "2_20")}, ""),
        ({c: f"adc/{c}.nii t2/{c}.nii labels/{c}.nii" for c in "ab"}, ""),
        ({c: f"{c}_ct.nii {c}_seg.nii" for c in "ab"}, ""),
    ],
)
def test_layout_pairs_scans_with_labels(create_empty_files, expected, unused):
    root = create_empty_files(" ".join([*expected.values(), unused]))
    assert list_cases(root) == expected


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("{case}/ct.nii.gz", "{case}/segmentations/{structure}.nii.gz"),
        ("{case}/img.nrrd", "{case}/structures/{structure}.nrrd"),
        ("{case}/image.nii.gz", "{case}/mask_{structure}.nii.gz"),
        ("{case}.nii.gz", "{case}_seg_{structure}.nii.gz"),
        ("images/{case}.png", "labels/{case}/{structure}.png"),
        ("images/{case}.png", "masks/{structure}/{case}.png"),
        ("images/{case}.png", "masks/{case}_{structure}.png"),
    ],
)
def test_masks_of_single_structures_are_named_classes(create_empty_files, scan, mask):
    expected = {"s1": ("kidney_left", "liver"), "s10": ("liver",)}
    for case, structures in expected.items():
        masks = [mask.format(case=case, structure=structure) for structure in structures]
        root = create_empty_files([scan.format(case=case), *masks])
    dataset = find_dataset(root)
    assert not dataset.problems
    assert {case.name: case.structure_names for case in dataset.cases} == expected
    for case in dataset.cases:
        assert case.label_paths == tuple(
            root / mask.format(case=case.name, structure=s) for s in expected[case.name]
        )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.png mask/a.png 1st_manual/a.png", "1st_manual.*mask could hold the labels"),
        ("images/a.png masks/a.png vessels/a.png", "masks.*vessels could hold the labels"),
        ("a.png a_mask.png a_gt.png b.png b_mask.png", "a has several labels"),
        ("a.png a_mask_1.png a_mask_2.png", "a has several labels"),
        ("images/a.png labels/rater1/a.png labels/rater2/a.png", "a has several labels"),
        ("a/ct.nii a/masks/lesion_1.nii a/masks/lesion_2.nii", "several labels"),
        (" ".join(f"{c}.png {c}_mask.png {c}_mask_1.png" for c in "abc"), "Every case has several masks"),
        (" ".join(f"{c}/ct.nii {c}/masks/{c}xx.nii {c}/masks/{c}yy.nii" for c in "abc"), "named differently"),
        ("a_t1.nii a_t2.nii a_seg.nii b_t1.nii b_seg.nii", "b has files for the channels t1, but"),
        ("a/a_ct.nii a/a_lungs.nii a/a_seg.nii", "a_lungs.nii has no label"),
        ("images/a.nii labels/a_frame01.nii", "a.nii has no label"),
        ("images/case1.nii labels/case2.nii", "case2.nii has no image"),
        ("images/a.nii images/a_4d.nii labels/a.nii images/b_cine.nii", "b_cine.nii has no label"),
        ("images/a.png masks/a.png masks/.freqseg-masks.json", "Predicted masks are not used"),
    ],
)
def test_ambiguous_or_incomplete_layout_is_reported(create_empty_files, files, message):
    assert re.search(message, list_problems(create_empty_files(files)))


def test_label_directory_is_selected_by_explicit_name_or_argument(create_empty_files):
    root = create_empty_files("images/a.png mask/a.png manual/a.png overlays/a.png")
    assert list_cases(root, labels="manual") == {"a": "images/a.png manual/a.png"}
    (root / "manual").rename(root / "labels")
    assert list_cases(root) == {"a": "images/a.png labels/a.png"}
    assert find_dataset(root).notes == (
        f"The labels are read from {root / 'labels'}, and not from {root / 'mask'}.",
    )


def test_declared_channel_names_identify_and_order_files(create_empty_files):
    root = create_empty_files("a_nuclei.tif a_actin.tif a_mask.tif")
    (root / "dataset.json").write_text(json.dumps({"channel_names": ["nuclei", "actin"]}))
    assert list_cases(root) == {"a": "a_nuclei.tif a_actin.tif a_mask.tif"}


def test_unlabelled_time_series_is_recognised_by_its_header(tmp_path, write_volumes):
    write_volumes("p1_ED.nii p1_ED_gt.nii", MASK)
    write_volumes("p1.nii", np.stack([MASK] * 6, axis=-1))
    assert list_cases(tmp_path) == {"p1_ED": "p1_ED.nii p1_ED_gt.nii"}
    write_volumes("p1.nii", MASK)
    assert "p1.nii has no label" in list_problems(tmp_path)


def test_site_directories_with_merged_labels(tmp_path, write_volumes):
    for site in ("BMC", "I2CVB"):
        write_volumes(f"{site}/Case00.nii.gz {site}/Case01.nii.gz")
        write_volumes(f"{site}/Case00_Segmentation.nii.gz {site}/Case01_segmentation.nii.gz", MASK)
    cases = find_dataset(tmp_path, merge={2: 1}).cases
    assert [case.site for case in cases] == ["BMC", "BMC", "I2CVB", "I2CVB"]
    assert len({case.patient for case in cases}) == 4
    assert np.array_equal(load_case(cases[0])[1], MASK > 0)


@pytest.mark.parametrize(
    "stems",
    [
        "P01/before P01/after P02/before",
        "Ames/visit1/scan Ames/visit2/scan Boyd/visit1/scan",
        "p01_ED/a p01_ES/a p02_ED/a",
        "slideA/0 slideA/1 slideB/0",
    ],
)
def test_cases_in_a_patient_directory_share_a_patient(create_empty_files, stems):
    cases = find_dataset(
        create_empty_files([f"{s}{end}.nii" for s in stems.split() for end in ("", "_gt")])
    ).cases
    assert cases[0].patient == cases[1].patient != cases[2].patient
    assert len({case.name for case in cases}) == 3
    assert not any(case.site for case in cases)


def test_nnunet_metadata(tmp_path, write_volumes):
    write_volumes("imagesTr/a_1_0000.nii", MASK)
    write_volumes("imagesTr/a_1_0001.nii", MASK * 2)
    write_volumes("labelsTr/a_1.nii", MASK * 10)
    labels = {"background": 0, "node": 10, "ignore": 20}
    (tmp_path / "dataset.json").write_text(
        json.dumps({"channel_names": {1: "PET", 0: "CT"}, "labels": labels})
    )
    dataset = find_dataset(tmp_path)
    assert (dataset.channel_names, dataset.ignore_label) == (("CT", "PET"), 20)
    assert (dataset.label_names, dataset.regions) == ({0: "background", 10: "node"}, {})
    assert np.array_equal(load_case(*dataset.cases)[0].array, np.stack([MASK, MASK * 2], axis=-1))

    labels = {"background": 0, "whole": [10, 20], "core": 20, "ignore": 30}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert find_dataset(tmp_path).regions == {"whole": (10, 20), "core": (20,)}


@pytest.mark.parametrize("seed", range(20))
def test_dataset_json_is_read_alike_in_every_dialect(create_empty_files, seed):
    rng = np.random.default_rng(seed)
    root = create_empty_files("imagesTr/a.nii labelsTr/a.nii")
    expected = {0: "background", 1: "PZ", int(rng.integers(2, 300)): "Übergang"}
    encode_value = (int, str, float, lambda value: [value])[rng.integers(4)]
    labels = {name: encode_value(value) for value, name in expected.items()} if rng.integers(2) else expected
    separator = rng.choice(["/", "\\"])
    content = {
        str(rng.choice(["modality", "channel_names", "Modality "])): {"1": "ADC", "0": "T2"},
        str(rng.choice(["labels", "Labels"])): labels,
        "training": [
            {"image": f".{separator}imagesTr{separator}a.nii", "Label": f"labelsTr{separator}a.nii"}
        ],
        "unknown key": None,
    }
    text = json.dumps(content, indent=int(rng.integers(3)), ensure_ascii=bool(rng.integers(2)))
    encoding, newline = str(rng.choice(["utf-8", "utf-8-sig"])), str(rng.choice(["\n", "\r\n"]))
    (root / "dataset.json").write_text(text, encoding, newline=newline)
    dataset = find_dataset(root)
    assert (dataset.label_names, dataset.channel_names) == (expected, ("T2", "ADC"))
    assert list_cases(root) == {"a": "imagesTr/a.nii labelsTr/a.nii"}


def test_all_problems_are_reported_together(tmp_path, write_volumes):
    write_volumes("images/good.nii images/lone.nii images/coarse.nii images/broken.nii")
    write_volumes("labels/good.nii labels/orphan.nii labels/broken.nii", MASK)
    write_volumes("labels/coarse.nii", MASK, spacing=2.0)
    (tmp_path / "images/broken.nii").write_text("not a scan")
    expected = r"(?s)4 problems.*lone.nii has no label.*orphan.nii has no image.*broken.nii.*coarse.nii"
    with pytest.raises(FreqsegError, match=expected):
        check_directory(tmp_path).raise_problems()


@pytest.mark.parametrize("channel_count", [2, 3, 4])
def test_declared_channels_are_not_read_as_time(tmp_path, write_volumes, channel_count):
    write_volumes("labelsTr/a.nii", MASK)
    channels = np.stack([MASK + index for index in range(channel_count)], axis=-1)
    volume = nib.Nifti1Image(channels, np.eye(4))
    volume.header.set_xyzt_units("mm", "sec")
    volume.header.set_zooms((1, 1, 1, 1000))
    (tmp_path / "imagesTr").mkdir()
    nib.save(volume, tmp_path / "imagesTr/a.nii")
    assert "time series" in check_directory(tmp_path).problems[0]
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": dict(enumerate("ABCD"[:channel_count]))}))
    assert np.array_equal(load_case(*check_directory(tmp_path).cases)[0].array, channels)
    assert np.array_equal(io.read_scan(*io.find_scans([tmp_path], channel_count)).array, channels)


def test_nnunet_v1_lists_cases_without_channel_numbers(create_empty_files):
    files = "imagesTr/a_1_0000.nii.gz imagesTr/a_1_0001.nii.gz labelsTr/a_1.nii.gz"
    root = create_empty_files(f"{files} labelsTr/unlisted.nii.gz")
    listed = [
        {"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in ("a_1", "absent")
    ]
    (root / "dataset.json").write_text(json.dumps({"modality": {0: "T1", 1: "T2"}, "training": listed}))
    assert list_cases(root) == {"a_1": files}
    absent_note, unlisted_note = find_dataset(root).notes
    assert "absent.nii.gz" in absent_note and "unlisted.nii.gz" in unlisted_note


def test_greyscale_image_among_rgb_images_has_three_channels(tmp_path):
    for name, image in {"a": MASK[..., 1], "b": MASK[..., :3], "c": np.dstack([MASK[..., 2]] * 3)}.items():
        PIL.Image.fromarray(image).save(tmp_path / f"{name}.png")
        PIL.Image.fromarray(MASK[..., 0]).save(tmp_path / f"{name}_mask.png")
    checked = check_directory(tmp_path)
    assert (checked.problems, checked.measurements) == ([], [3, 3, 3])
    assert np.array_equal(load_case(checked.cases[0])[0].array, np.dstack([MASK[..., 1]] * 3))


def test_numbered_anatomy_is_one_class_for_each_file(create_empty_files):
    root = create_empty_files("a/ct.nii a/segmentations/rib_1.nii a/segmentations/rib_2.nii")
    assert find_dataset(root).cases[0].structure_names == ("rib_1", "rib_2")


def test_pet_and_ct_files_are_channels_of_their_msk_label(create_empty_files):
    dataset = find_dataset(create_empty_files("a__CT.nii a__PT.nii a_msk.nii"))
    assert (dataset.channel_names, dataset.problems) == (("CT", "PT"), ())


def test_binary_files_beside_a_scan_are_its_structures(tmp_path, write_volumes):
    write_volumes("a/ct.nii b/ct.nii")
    write_volumes("a/liver.nii a/spleen.nii b/liver.nii", np.eye(3, 20, dtype=np.uint8).reshape(3, 4, 5))
    cases = find_dataset(tmp_path).cases
    assert {case.name: case.structure_names for case in cases} == {"a": ("liver", "spleen"), "b": ("liver",)}
    write_volumes("b/liver.nii")
    assert len(find_dataset(tmp_path).problems) == 2
