import pytest

from freqseg import FreqsegError
from freqseg.data.mask_pairing import pair_masks
from freqseg.io import find_scans


def list_references(root, predicted="out", reference="data"):
    return {
        pair.name: " ".join(path.relative_to(root / "data").as_posix() for path in pair.reference.paths)
        for pair in pair_masks(root / predicted, root / reference).pairs
    }


@pytest.mark.parametrize(
    ("labels_by_scan", "others"),
    [
        ({"imagesTs/c_0000.nii": "labelsTs/c.nii"}, "imagesTr/a_0000.nii labelsTr/a.nii"),
        ({f"{c}/imaging.nii": f"{c}/segmentation.nii" for c in "ab"}, ""),
        ({"a/imaging.nii": "a/segmentation.nii"}, ""),
        ({f"{c}.nii": f"{c}_seg.nii" for c in ("X/c0", "X/c1", "Y/c0", "Y/c2")}, ""),
        ({f"{c}/ct.nii": f"{c}/masks/liver.nii {c}/masks/spleen.nii" for c in "ab"}, ""),
        ({"a.png": "a_mask.png a_mask_1.png", "b.png": "b_mask.png"}, ""),
        ({f"{s}/images/{c}.png": f"{s}/masks/{c}.png" for s, c in (("test", "a"), ("test", "b"))}, ""),
    ],
)
def test_predictions_pair_with_the_labels_of_their_scans(create_empty_files, labels_by_scan, others):
    files = " ".join([*labels_by_scan, *labels_by_scan.values(), others]).split()
    root = create_empty_files([f"data/{name}" for name in files])
    scans = find_scans([root / "data"])
    create_empty_files([f"out/{scan.output_name}" for scan in scans])
    expected = {s.name: labels_by_scan[s.paths[0].relative_to(root / "data").as_posix()] for s in scans}
    assert list_references(root) == expected


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("data", {"a": "a_gt.nii", "b": "b.nii.gz.seg.nrrd"}),
        ("data", {"a": "a/label.nii", "b": "b/label.nii"}),
        ("data", {"a": "a_mask.png a_mask_1.png", "b": "b_mask.png"}),
        ("data/labels", {"a": "labels/a/liver.nii labels/a/spleen.nii", "b": "labels/b/liver.nii"}),
        ("data/labels", {"a": "labels/final/a.nii", "b": "labels/final/b.nii"}),
    ],
)
def test_references_need_no_images(create_empty_files, reference, expected):
    root = create_empty_files(
        ["out/a.nii", "out/b.nii", *(f"data/{n}" for n in " ".join(expected.values()).split())]
    )
    assert list_references(root, reference=reference) == expected


def test_predictions_inside_the_dataset_are_not_their_own_reference(create_empty_files):
    root = create_empty_files(
        "data/imagesTr/a_0000.png data/labelsTr/a.png data/labelsTs/b.png data/masks/b_0000.png"
    )
    assert list_references(root, "data/masks") == {"b_0000": "labelsTs/b.png"}
    create_empty_files("data/masks/.freqseg-masks.json out/b.png")
    assert list_references(root) == {"b": "labelsTs/b.png"}


def test_link_to_the_reference_raises(create_empty_files):
    root = create_empty_files("data/a.nii out/b.nii")
    (root / "out/a.nii").symlink_to(root / "data/a.nii")
    with pytest.raises(FreqsegError, match="both the prediction and the reference"):
        list_references(root)


def test_equally_matching_partitions_raise(create_empty_files):
    root = create_empty_files(
        "out/1.png data/train/1.png data/train/1_gt.png data/test/1.png data/test/1_gt.png"
    )
    with pytest.raises(FreqsegError, match=r"train and in .*test equally"):
        list_references(root)


def test_images_are_not_taken_for_references(create_empty_files):
    root = create_empty_files("out/a.nii data/images/a.nii")
    with pytest.raises(FreqsegError, match="holds no masks"):
        list_references(root)


def test_manifest_reference_and_unpaired_names(create_empty_files):
    root = create_empty_files("out/a.nii out/c.nii data/a.nii data/b.nii data/17.nii data/18.nii")
    (root / "data/cases.csv").write_text("image,label,patient\na.nii,17.nii,P1\nb.nii,18.nii,P2\n")
    pairing = pair_masks(root / "out", root / "data/cases.csv")
    assert [(pair.reference.paths[0].name, pair.reference.patient) for pair in pairing.pairs] == [
        ("17.nii", "p1")
    ]
    assert (pairing.missing_predictions, pairing.missing_references) == (("b",), ("c",))


def test_predictions_of_one_split_need_no_others(create_empty_files):
    root = create_empty_files("out/a.nii data/a.nii data/b.nii data/c.nii data/m.nii")
    rows = ["image,label,split", "a.nii,m.nii,test", "b.nii,m.nii,test", "c.nii,m.nii,train"]
    (root / "data/cases.csv").write_text("\n".join(rows))
    assert pair_masks(root / "out", root / "data/cases.csv").missing_predictions == ("b",)
