import csv
import hashlib
import json
import os
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from rich.console import Console
from scipy import ndimage
from scipy.spatial.distance import cdist

import freqseg
from freqseg import FreqsegError, io
from freqseg.cli.scores import print_evaluation
from freqseg.metrics import Evaluation, evaluate, score

SPACING = (0.5, 1.0, 3.0)
BOX = np.zeros((12, 10, 6), np.uint8)
BOX[2:6, 2:6, 1:4] = 1
SHIFTED = np.roll(BOX, 1, axis=0)  # Dice 0.75 with BOX
DISJOINT = np.roll(BOX, 5, axis=0)  # disjoint from both


def create_nifti(array):
    return nib.Nifti1Image(array, np.diag([*SPACING, 1]))


def compute_assd(*masks):
    surfaces = (np.argwhere((mask > 0) ^ ndimage.binary_erosion(mask)) * SPACING for mask in masks)
    distances = cdist(*surfaces)
    return np.concatenate([distances.min(0), distances.min(1)]).mean()


@pytest.fixture
def mask_writer(tmp_path):
    """Write {case: (prediction, reference)} as NIfTI, or PNG if 2-D, and return the two directories."""

    def write_masks(cases, labels=None):
        directories = tmp_path / "predicted", tmp_path / "data" / "labelsTr"
        for side, directory in enumerate(directories):
            directory.mkdir(parents=True)
            for name, pair in cases.items():
                if pair[side] is not None and pair[side].ndim == 2:
                    Image.fromarray(pair[side]).save(directory / f"{name}.png")
                elif pair[side] is not None:
                    nib.save(create_nifti(pair[side]), directory / f"{name}.nii.gz")
        if labels:
            (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": labels}))
        return directories

    return write_masks


def test_means_keep_failures_and_count_absent_classes(mask_writer):
    result = freqseg.evaluate(
        *mask_writer({"a": (SHIFTED + 2 * DISJOINT, BOX + 2 * DISJOINT), "b": (0 * BOX, BOX)})
    )
    assert [result.by_class[value].dice for value in (1, 2)] == [0.375, 1]
    assert [result.by_case[name].dice for name in "ab"] == [0.875, 0]
    mean = result.mean
    assert (mean.dice, mean.scored, mean.failures, mean.not_applicable) == (0.6875, 3, 1, 1)
    assert result.units == "mm"
    assert result.cases["a"][1].assd == pytest.approx(compute_assd(SHIFTED, BOX))
    assert result.cases["b"][1].hd == pytest.approx(np.linalg.norm([6, 10, 18]))


def test_two_files_in_any_orientation(tmp_path):
    predicted = SHIFTED.copy()
    predicted[:, :, 5] = 1
    nib.save(create_nifti(predicted), tmp_path / "predicted.nii")
    nib.save(create_nifti(BOX).as_reoriented([[2, -1], [1, 1], [0, -1]]), tmp_path / "reference.nii")
    mean = evaluate(tmp_path / "predicted.nii", tmp_path / "reference.nii", protocol="lrfs").mean
    assert (mean.dice, mean.assd) == pytest.approx((2 * 36 / (48 + 48 + 120), compute_assd(predicted, BOX)))
    assert mean.slice_dice == 0.75


@pytest.mark.parametrize("values", [(1, 255), (255, 1)])
def test_binary_raster_images_in_two_styles_are_one_class_in_pixels(mask_writer, values):
    predicted, reference = SHIFTED[..., 1] * values[0], BOX[..., 1] * values[1]
    result = evaluate(
        *mask_writer({"a": (predicted, reference), "b": (predicted, 0 * reference)}), protocol="lrfs"
    )
    assert (result.classes, result.mean.dice, result.mean.slice_dice) == ([1], 0.375, 0.75)
    assert (result.units, result.cases["a"][1].hd) == ("pixels", 1)
    assert "255" in result.notes[0]


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ({"a": (BOX, BOX + 255 * DISJOINT), "b": (BOX, BOX * 255)}, {}, "b.nii.gz marks its foreground 1"),
        ({"a": (BOX + 2 * DISJOINT, 10 * BOX + 205 * DISJOINT)}, {}, "1, 2 against 10, 205"),
        ({"a": (BOX, 10 * BOX)}, {"classes": [1]}, "1 against 10"),
        ({"a": (BOX, BOX), "b": (None, BOX)}, {}, "1 of the 2 cases.*: b.*--skip-missing"),
        ({"a": (BOX[:8], BOX)}, {}, "grid"),
        ({"a": (BOX, BOX), "b": (BOX[..., 1], BOX[..., 1])}, {}, "b.png has none"),
        ({"a": (BOX, BOX)}, {"protocol": "slices"}, "volume, lrfs"),
    ],
)
def test_inconsistent_inputs_raise(mask_writer, cases, options, message):
    with pytest.raises(FreqsegError, match=message):
        evaluate(*mask_writer(cases), **options)


def test_references_may_mix_the_two_binary_styles(mask_writer):
    result = evaluate(*mask_writer({"a": (SHIFTED * 255, BOX), "b": (SHIFTED * 255, BOX * 255)}))
    assert (result.classes, result.mean.dice) == ([1], 0.75)


@pytest.mark.parametrize("binary", [False, True])
def test_nonzero_background_is_not_scored(mask_writer, binary):
    result = evaluate(*mask_writer({"a": (SHIFTED + 1, BOX + 1)}), binary=binary)
    assert result.mean.dice == 0.75 and "1 is taken as the background" in result.notes[0]


@pytest.mark.parametrize(
    ("images", "labels", "others"),
    [
        ("images/a images/b", "labels/a labels/b", ""),
        ("a b", "masks/a masks/b", ""),
        ("a b", "a_seg b_seg", ""),
        ("imagesTs/c_0000", "labelsTs/c", "imagesTr/a_0000 labelsTr/a"),
        ("p1/imaging p2/imaging", "p1/segmentation p2/segmentation", ""),
        ("train/P1/P1 train/P2/P2", "train/P1/GT train/P2/GT", ""),
        ("X/Case0 X/Case1 Y/Case0 Y/Case2", "X/Case0_seg X/Case1_seg Y/Case0_Seg Y/Case2_seg", ""),
        ("X/images/a X/images/b Y/images/a Y/images/c", "X/gt/a X/gt/b Y/gt/a Y/gt/c", ""),
    ],
)
def test_dataset_layouts_supply_references(tmp_path, images, labels, others):
    def write_nifti(path, array):
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(create_nifti(array), path)

    # Each case has its own offset, so that a wrong pairing shows.
    data, shifts = tmp_path / "data", {}
    for shift, (image, label) in enumerate(zip(images.split(), labels.split(), strict=True)):
        write_nifti(data / f"{image}.nii", DISJOINT)
        write_nifti(data / f"{label}.nii", np.roll(BOX, shift, axis=1))
        shifts[data / f"{image}.nii"] = shift
    for name in others.split():
        write_nifti(data / f"{name}.nii", DISJOINT)
    for scan in io.find_scans([data]):
        write_nifti(tmp_path / "out" / scan.output_name, np.roll(SHIFTED, shifts[scan.paths[0]], axis=1))
    result = evaluate(tmp_path / "out", data)
    assert [case.dice for case in result.by_case.values()] == [0.75] * len(shifts)


def test_binary_and_classes_options_resolve_differing_values(mask_writer):
    directories = mask_writer({"a": (SHIFTED, 10 * BOX + 9 * DISJOINT)})
    assert evaluate(*directories, binary=True, ignore=9).mean.dice == 0.75
    assert evaluate(*directories, classes=[1, 10], ignore=9).mean.failures == 2


def test_skipped_cases_and_one_sided_classes_are_reported(mask_writer):
    result = evaluate(*mask_writer({"a": (BOX, BOX + 2 * DISJOINT), "b": (None, BOX)}), skip_missing=True)
    assert (list(result.cases), result.skipped) == (["a"], ("b",))
    assert "No prediction has the class 2" in result.notes[0]


@pytest.mark.parametrize(
    ("labels", "dice"),
    [({"background": 0, "gland": 1, "ignore": 2}, 1), ({"0": "background", "1": "gland"}, 2 / 3)],
    ids=["nnunet", "decathlon"],
)
def test_dataset_json_gives_names_and_the_ignore_label(mask_writer, labels, dice):
    predicted, reference = mask_writer({"a": (BOX + DISJOINT, BOX + 2 * DISJOINT)}, labels)
    for pair in [
        (predicted, reference),
        (predicted, reference.parent),
        (predicted / "a.nii.gz", reference / "a.nii.gz"),
    ]:
        result = evaluate(*pair)
        assert (result.class_name(1), result.by_class[1].dice) == ("gland", dice)


@pytest.fixture
def evaluation():
    cases = {"=[red]a[/b]": score(SHIFTED + 2 * DISJOINT, BOX, SPACING), "b": score(BOX, BOX, SPACING)}
    return Evaluation(cases, class_names={1: "[/]gland"}, notes=("[/note]",), skipped=("c",))


def test_json_and_csv_hold_every_score(evaluation, tmp_path):
    evaluation.save(tmp_path / "scores.json")
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert (saved["format_version"], saved["mean"]["dice"], saved["skipped"]) == (1, 0.4375, ["c"])
    assert [entry["dice"] for entry in saved["cases"][1]["classes"]] == [1, None]

    evaluation.save(tmp_path / "scores.csv")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["dice"] for row in rows] == ["0.75", "0.0", "1.0", ""]
    assert rows[0]["case"].startswith("'=")
    with pytest.raises(FreqsegError, match=r"\.json, \.csv or \.html"):
        evaluation.save(tmp_path / "scores.txt")


def capture_tables(evaluation):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        print_evaluation(evaluation, console)
    return capture.get()


def test_terminal_tables_escape_markup_and_show_every_warning(evaluation):
    text = capture_tables(evaluation)
    for expected in [
        "=[red]a[/b]",
        "[/]gland",
        "[/note]",
        "0.438",
        "1/3",
        "Not applicable",
        "left out",
        "diagonal",
    ]:
        assert expected in text
    assert "None of the masks" in capture_tables(Evaluation({"a": {}}))


def test_long_case_table_is_truncated_to_lowest_dice():
    text = capture_tables(
        Evaluation({f"good{i}": score(BOX, BOX) for i in range(30)} | {"poor": score(SHIFTED, BOX)})
    )
    assert "poor" in text
    assert text.count("good") == 9


def test_html_escapes_user_text_and_saved_page_lists_every_case(tmp_path):
    cases = {f"<b>{index}": score(BOX, BOX) for index in range(30)}
    evaluation = Evaluation(cases, class_names={1: "<script>"}, notes=("<img>",))
    html = evaluation._repr_html_()
    assert not any(tag in html for tag in ("<b>", "<script>", "<img>"))
    assert "&lt;script&gt;" in html and html.count("&lt;b&gt;") == 10
    evaluation.save(tmp_path / "scores.html")
    assert (tmp_path / "scores.html").read_text().count("&lt;b&gt;") == 30


def test_from_files_concatenates_saved_evaluations(evaluation, tmp_path):
    paths = tmp_path / "a.json", tmp_path / "b.json"
    evaluation.save(paths[0])
    Evaluation({"d": score(BOX, BOX)}).save(paths[1])
    assert Evaluation.from_files(paths[:1]).as_json() == evaluation.as_json()
    assert Evaluation.from_files(paths).by_class[1].dice == pytest.approx(2.75 / 3)
    Evaluation({"d": score(BOX, BOX)}, "pixels").save(paths[1])
    with pytest.raises(FreqsegError, match="units"):
        Evaluation.from_files(paths)


def test_predictions_without_a_reference_are_left_out_with_a_note(mask_writer):
    result = evaluate(*mask_writer({"a": (SHIFTED, BOX), "b": (BOX, None)}))
    assert list(result.cases) == ["a"]
    assert "no reference (1): b" in result.notes[0]


def test_declared_regions_are_scored_unless_values_are_selected(mask_writer):
    labels = {"background": 0, "whole tumour": [1, 2], "core": [2], "ignore": 3}
    reference = BOX + 2 * DISJOINT
    reference[:, 9] = 3
    predicted = 2 * (BOX + DISJOINT)
    predicted[:, 9] = 1
    directories = mask_writer({"a": (predicted, reference)}, labels)
    result = evaluate(*directories)
    assert {result.class_name(key): row.dice for key, row in result.by_class.items()} == {
        "whole tumour": 1,
        "core": pytest.approx(2 / 3),
    }
    assert evaluate(*directories, classes=["Whole_Tumour"]).mean.dice == 1
    assert evaluate(*directories, classes=[1]).mean.dice == 0


@pytest.mark.parametrize(
    ("predicted", "reference", "mapping", "classes"),
    [
        (BOX + 2 * DISJOINT, 10 * BOX + 205 * DISJOINT, ["1=10", "2=205"], [10, 205]),
        (BOX + 2 * DISJOINT, 2 * BOX + DISJOINT, {1: 2, 2: 1}, [1, 2]),
        (BOX + DISJOINT, BOX + 2 * DISJOINT, {2: 1}, [1]),
        (BOX, BOX + 2 * DISJOINT, {2: "background"}, [1]),
        (BOX + DISJOINT, BOX + 2 * DISJOINT, {2: "ignore"}, [1]),
        (BOX, 2 * BOX + DISJOINT, ["reference:2=1", "reference:1=0"], [1]),
    ],
)
def test_label_mapping_renumbers_merges_and_drops_classes(
    mask_writer, predicted, reference, mapping, classes
):
    result = evaluate(*mask_writer({"a": (predicted, reference)}), label_mapping=mapping)
    assert (result.classes, result.mean.dice) == (classes, 1)


@pytest.mark.parametrize(
    ("predicted", "prefix"),
    [(255 - 255 * SHIFTED, ""), (255 * SHIFTED, "reference:"), (SHIFTED, "reference:")],
)
@pytest.mark.parametrize("binary", [False, True])
def test_suggested_mapping_corrects_inverted_references(mask_writer, predicted, prefix, binary):
    directories = mask_writer({"a": (predicted, 255 - 255 * BOX)})
    with pytest.raises(FreqsegError, match=f"--map {prefix}255=background --map {prefix}0=NAME"):
        evaluate(*directories, binary=binary)
    mapping = [f"{prefix}255=background", f"{prefix}0=gland"]
    assert evaluate(*directories, label_mapping=mapping, binary=binary).mean.dice == 0.75


def write_manifest(directory, classes):
    paths = list(directory.glob("*.nii.gz"))
    content = {
        "files": {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths},
        "classes": {path.name: classes for path in paths},
    }
    (directory / ".freqseg-masks.json").write_text(json.dumps(content))


def test_model_classes_are_matched_to_declared_classes_by_name(mask_writer):
    labels = {"background": 0, "Spleen": 1, "Liver": 2}
    directories = mask_writer({"a": (SHIFTED + 2 * DISJOINT, 2 * BOX + DISJOINT)}, labels)
    write_manifest(directories[0], {"background": [0], "liver": [1], "spleen": [2]})
    result = evaluate(*directories)
    assert (result.by_class[1].dice, result.by_class[2].dice, result.class_name(2)) == (1, 0.75, "Liver")
    write_manifest(directories[0], {"background": [0], "Leber": [1], "spleen": [2]})
    with pytest.raises(FreqsegError, match=r"Leber.*against.*Liver.*--map"):
        evaluate(*directories)
    assert evaluate(*directories, label_mapping={"leber": "liver"}).mean.dice == 0.875


def test_class_that_the_references_do_not_label_is_not_scored(mask_writer):
    directories = mask_writer({"a": (2 * SHIFTED + DISJOINT, BOX)}, {"background": 0, "liver": 1})
    write_manifest(directories[0], {"background": [0], "spleen": [1], "liver": [2]})
    result = evaluate(*directories)
    assert (result.classes, result.mean.dice) == ([1], 0.75)
    assert "do not label spleen" in result.notes[0]


def test_links_and_copies_of_predictions_are_not_references(mask_writer, tmp_path):
    predicted, _ = mask_writer({"a": (BOX, None), "b": (SHIFTED, None)})
    write_manifest(predicted, {})
    shutil.copytree(predicted, tmp_path / "hard-links", copy_function=os.link)
    shutil.copytree(predicted, tmp_path / "copies", ignore=shutil.ignore_patterns(".*"))
    for name in ("hard-links", "copies"):
        with pytest.raises(FreqsegError, match=r"own reference|both the prediction and the reference"):
            evaluate(predicted, tmp_path / name)
    nib.save(create_nifti(BOX), tmp_path / "copies/b.nii.gz")
    assert "1 of 2 references" in evaluate(predicted, tmp_path / "copies").notes[0]
    assert "against itself" in evaluate(predicted, predicted).notes[-1]


def write_segmentation(path, layers, segments, *, crop=False):
    """Write a Slicer file. `segments` are (name, value, layer index)."""
    array, start = np.stack(layers), np.zeros(3)
    if crop:
        box = ndimage.find_objects(array.any(axis=0).astype(int)) or [(slice(0, 1),) * 3]
        array, start = array[:, *box[0]], np.array([axis.start for axis in box[0]])
    is_layered = len(layers) > 1
    array = array if is_layered else array[0]
    origin = start * SPACING if array.any() else (0.3, 0.3, 0.3)
    header = (
        f"NRRD0004\ntype: uchar\nencoding: raw\ndimension: {array.ndim}\nspace: RAS\n"
        f"sizes: {' '.join(map(str, array.shape))}\nkinds: {'list ' * is_layered}domain domain domain\n"
        f"space directions: {'none ' * is_layered}(0.5,0,0) (0,1,0) (0,0,3)\n"
        f"space origin: ({','.join(map(str, origin))})\n"
    )
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=True):
            header += f"Segment{index}_{key}:={value}\n"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(f"{header}\n".encode() + array.tobytes("F"))
    return path


def test_segments_are_matched_by_name_across_raters_and_cases(tmp_path):
    first, second = [("liver", 1, 0), ("left kidney", 2, 0)], [("Left_Kidney", 1, 0), ("Liver", 2, 0)]
    write_segmentation(tmp_path / "x/a.seg.nrrd", [SHIFTED + 2 * DISJOINT], first)
    write_segmentation(tmp_path / "x/b.seg.nrrd", [2 * SHIFTED + DISJOINT], second)
    write_segmentation(tmp_path / "y/a.seg.nrrd", [2 * BOX + DISJOINT], second)
    write_segmentation(tmp_path / "y/b.seg.nrrd", [BOX + 2 * DISJOINT], first)
    result = evaluate(tmp_path / "x", tmp_path / "y")
    scores = {result.class_name(key): row.dice for key, row in result.by_class.items()}
    assert scores == {"Left_Kidney": 1, "Liver": 0.75}


def test_unnamed_predictions_against_inconsistently_numbered_references_need_a_mapping(mask_writer):
    predicted, reference = mask_writer(dict.fromkeys("ab", (SHIFTED, None)))
    write_segmentation(reference / "a.seg.nrrd", [BOX], [("liver", 1, 0), ("spleen", 2, 0)])
    write_segmentation(reference / "b.seg.nrrd", [2 * BOX + DISJOINT], [("spleen", 1, 0), ("liver", 2, 0)])
    with pytest.raises(FreqsegError, match="--map 1=NAME"):
        evaluate(predicted, reference)
    result = evaluate(predicted, reference, label_mapping=["1=liver"])
    assert [row.dice for row in result.by_class.values()] == [0.75, 0]


def test_placeholder_names_are_matched_by_value(tmp_path):
    predicted = write_segmentation(tmp_path / "a.seg.nrrd", [SHIFTED], [("Segment_3", 1, 0)])
    reference = write_segmentation(tmp_path / "b.seg.nrrd", [BOX], [("gland", 1, 0)])
    result = evaluate(predicted, reference)
    assert (result.class_name(1), result.mean.dice) == ("gland", 0.75)


@pytest.mark.parametrize("crop_prediction", [False, True])
def test_cropped_segmentations_are_scored_on_a_grid_that_holds_both(tmp_path, crop_prediction):
    predicted = write_segmentation(
        tmp_path / "a.seg.nrrd", [SHIFTED], [("gland", 1, 0)], crop=crop_prediction
    )
    reference = write_segmentation(tmp_path / "b.seg.nrrd", [BOX], [("gland", 1, 0)], crop=True)
    mean = evaluate(predicted, reference).mean
    assert (mean.dice, mean.assd) == pytest.approx((0.75, compute_assd(SHIFTED, BOX)))


def test_empty_slicer_reference_counts_the_prediction_as_false(tmp_path):
    nib.save(create_nifti(BOX), tmp_path / "a.nii")
    reference = write_segmentation(tmp_path / "a.seg.nrrd", [0 * BOX], [("gland", 1, 0)], crop=True)
    scores = evaluate(tmp_path / "a.nii", reference).cases["a"][1]
    assert (scores.predicted_voxels, scores.reference_voxels) == (48, 0)


def test_overlapping_segments_are_scored_by_region(tmp_path):
    segments = [("organ", 1, 0), ("tumour", 1, 1)]
    predicted = write_segmentation(tmp_path / "a.seg.nrrd", [BOX + DISJOINT, SHIFTED], segments)
    reference = write_segmentation(
        tmp_path / "b.seg.nrrd", [BOX, BOX + DISJOINT], [("tumour", 1, 0), ("organ", 1, 1)]
    )
    result = evaluate(predicted, reference)
    assert {result.class_name(key): row.dice for key, row in result.by_class.items()} == {
        "organ": 1,
        "tumour": 0.75,
    }


def test_csv_supplies_the_references(mask_writer, tmp_path):
    predicted, reference = mask_writer({"a": (SHIFTED, None), "x": (None, BOX)})
    nib.save(create_nifti(DISJOINT), tmp_path / "a.nii.gz")
    (tmp_path / "cases.csv").write_text(f"image,label\na.nii.gz,{reference / 'x.nii.gz'}\n")
    assert evaluate(predicted, tmp_path / "cases.csv").by_case["a"].dice == 0.75


def test_structure_masks_are_matched_to_a_label_map_by_name(mask_writer, tmp_path):
    predicted, _ = mask_writer(dict.fromkeys(("s1", "s2"), (2 * SHIFTED + DISJOINT, None)))
    for name in ("s1", "s2"):
        (directory := tmp_path / "site" / name / "segmentations").mkdir(parents=True)
        nib.save(create_nifti(DISJOINT), directory.parent / "ct.nii.gz")
        nib.save(create_nifti(BOX), directory / "liver.nii.gz")
        nib.save(create_nifti(DISJOINT), directory / "spleen.nii.gz")
    with pytest.raises(FreqsegError, match=r"only names \(liver, spleen\).*--map 1=NAME"):
        evaluate(predicted, tmp_path / "site")
    result = evaluate(predicted, tmp_path / "site", label_mapping={1: "spleen", 2: "liver"})
    assert {result.class_name(k): row.dice for k, row in result.by_class.items()} == {
        "liver": 0.75,
        "spleen": 1,
    }
