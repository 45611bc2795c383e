import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import PIL.Image
import pytest

from freqseg import FreqsegError, FreqsegWarning, evaluate, inspect, io
from freqseg.data.cases import Case, Dataset, load_case
from freqseg.data.checks import check_dataset
from freqseg.data.labels import Region
from freqseg.data.layouts import find_dataset
from freqseg.data.mapping import parse_label_mapping
from freqseg.data.pooling import pool_datasets


def create_ball(centre, radius, size=64):
    axes = np.ogrid[(slice(size),) * len(centre)]
    return (sum((axis - c) ** 2 for axis, c in zip(axes, centre, strict=True)) <= radius**2).astype(np.uint8)


LEFT, RIGHT = create_ball((30, 16), 10), create_ball((34, 46), 8)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".nii":
        nib.save(nib.Nifti1Image(array, np.eye(4)), path)
    else:
        PIL.Image.fromarray(array).save(path)
    return path


def create_dataset(root, masks, *, class_names=None, intensities=None, **metadata):
    """Write a case for each mask. `class_names` gives each case a labelme list of names."""
    cases, rng = [], np.random.default_rng(0)
    for index, mask in enumerate(masks):
        directory, extension = root / f"case{index}", ".png" if mask.ndim == 2 else ".nii"
        signal = 90 * (mask > 0) if intensities is None else np.take(intensities, mask)
        image = save(directory / f"img{extension}", rng.normal(40 + signal, 5).astype(np.uint8))
        if class_names:
            (directory / "label_names.txt").write_text("\r\n".join(["_background_", *class_names[index]]))
        (scan,) = io.find_scans([image])
        cases.append(Case(directory.name, scan, save(directory / f"label{extension}", mask), directory.name))
    return Dataset(root, tuple(cases), **metadata)


def check(dataset, *rules):
    """Check a data set. Without problems, a second check must change nothing."""
    dataset = replace(dataset, label_mapping=parse_label_mapping(rules))
    checked = check_dataset(dataset, lambda case, image, mask: mask)
    if not checked.problems:
        repeated = check_dataset(checked.dataset, lambda *_: None)
        assert (repeated.problems, repeated.label_spec) == ([], checked.label_spec)
        assert repeated.label_digests == checked.label_digests
        assert [c.unlabelled_values for c in repeated.cases] == [c.unlabelled_values for c in checked.cases]
        for case, mask in zip(checked.cases, checked.measurements, strict=True):
            assert np.array_equal(load_case(case)[1], mask)
    return checked


def halve(array):
    return np.floor(array.reshape(len(array) // 2, 2, -1, 2).mean(axis=(1, 3)) + 0.5).astype(np.uint8)


def create_instances(seed, ndim, order):
    rng = np.random.default_rng(seed)
    cell_count, size = (6, 72) if ndim == 2 else (3, 36)
    positions = np.argwhere(np.ones((cell_count,) * ndim)) * 12 + 6
    centres = rng.permutation(positions)[: rng.integers(7, 14)] + rng.uniform(-1, 1, ndim)
    mask = np.zeros((size,) * ndim, np.uint16)
    for index, centre in enumerate(sorted(map(tuple, centres)) if order == "raster" else centres, start=1):
        mask[create_ball(centre, rng.uniform(3, 4.5), size) > 0] = index + 20 * seed * (order == "unique")
    return mask


def test_duplicates_share_a_digest_across_dtype_and_orientation(tmp_path):
    volume = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    save(tmp_path / "images/a.nii", volume)
    nib.save(nib.Nifti1Image(volume[::-1].astype("f4"), np.diag([-1.0, 1, 1, 1])), tmp_path / "images/b.nii")
    for name in "cd":
        save(tmp_path / f"images/{name}.nii", 0 * volume)
    checked = check_dataset(find_dataset(tmp_path, labelled=False), lambda *_: None)
    assert checked.digests[0] == checked.digests[1] != checked.digests[2]
    assert [note for note in checked.notes if "identical" in note] == [
        "The images of a, b are duplicates: their voxels are identical."
    ]


@pytest.mark.parametrize(
    ("masks", "label_names", "values"),
    [
        ([LEFT, LEFT * 255], {}, (0, 255)),
        ([LEFT * 255], {0: "background", 1: "vessel"}, (0, 255)),
        ([LEFT, LEFT + 255 * RIGHT], {}, (0, 1, 255)),
        ([LEFT, LEFT * 255], {0: "background", 1: "artery", 255: "vein"}, (0, 1, 255)),
    ],
)
def test_1_and_255_are_one_class_unless_both_are_named_or_in_one_mask(tmp_path, masks, label_names, values):
    checked = check(create_dataset(tmp_path, masks, label_names=label_names))
    assert (checked.problems, checked.label_spec.values) == ([], values)
    assert checked.label_spec.names[1] == label_names.get(1, str(values[1]))


def test_binary_styles_are_merged_after_the_users_merge(tmp_path):
    dataset = create_dataset(tmp_path, [LEFT + 2 * RIGHT, LEFT * 255])
    checked = check(replace(dataset, cases=tuple(replace(c, merge=((2, 1),)) for c in dataset.cases)))
    assert np.array_equal(checked.measurements[0], (LEFT + RIGHT) * 255)


@pytest.mark.parametrize("foreground", [255, 100])
def test_halved_binary_masks_are_thresholded(tmp_path, foreground):
    masks = [create_ball((60 + shift, 50), 20 + shift, 128) for shift in range(3)]
    checked = check(create_dataset(tmp_path, [halve(mask * foreground) for mask in masks]))
    assert (checked.problems, checked.label_spec.values) == ([], (0, foreground))
    assert np.array_equal(checked.measurements[0] > 0, halve(masks[0] * 4) >= 2)


def test_mask_halved_along_one_axis_is_thresholded(tmp_path):
    mask = np.ceil((create_ball((30, 30), 20) * 255).reshape(32, 2, 64).mean(axis=1)).astype(np.uint8)
    assert check(create_dataset(tmp_path, [mask])).label_spec.values == (0, 255)


def test_halved_masks_of_two_classes_are_rejected(tmp_path):
    mask = create_ball((60, 30), 21, 128) * 128 + create_ball((60, 90), 21, 128) * 255
    checked = check(
        create_dataset(tmp_path, [halve(mask)], label_names={0: "background", 128: "a", 255: "b"})
    )
    assert len(checked.problems) == 1 and "interpolation" in checked.problems[0]


@pytest.mark.parametrize("values", [(128, 255), (85, 170, 255)])
def test_thin_layers_are_classes(tmp_path, values):
    mask = np.zeros((64, 64), np.uint8)
    for depth, value in enumerate(values):
        mask[10 + depth : 30 - depth, 10 + depth : 40 - depth] = value
    checked = check(create_dataset(tmp_path, [mask | np.roll(mask, 30, axis=0)]))
    assert (checked.problems, checked.label_spec.values) == ([], (0, *values))


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("order", ["random", "raster", "unique"])
def test_instance_masks_are_rejected_and_the_suggested_mapping_merges_them(tmp_path, ndim, order):
    masks = [create_instances(seed, ndim, order) for seed in range(4)]
    dataset = create_dataset(tmp_path, masks)
    (problem,) = check(replace(dataset, label_names={0: "background", 1: "cell"})).problems
    assert "instances" in problem and "--map '*=object'" in problem
    checked = check(dataset, "*=object")
    assert (checked.problems, checked.label_spec.names) == ([], ("background", "object"))
    assert np.array_equal(checked.label_spec.encode(checked.measurements[1]), masks[1] > 0)


def test_more_instances_than_the_class_limit_can_be_merged(tmp_path):
    mask = np.kron(np.arange(1, 401).reshape(20, 20), np.pad(np.ones((3, 3), int), 1)).astype(np.uint16)
    dataset = create_dataset(tmp_path, [mask])
    assert "limit of 255" in check(dataset).problems[0]
    assert check(dataset, "*=object").label_spec.values == (0, 1)


def test_classes_with_a_consistent_position_or_intensity_are_not_instances(tmp_path):
    spine = sum((level + 1) * create_ball((5 + 7 * level, 30), 3) for level in range(8))
    masks = [np.roll(spine * (spine <= count), count, axis=1) for count in (6, 8, 7)]
    assert not check(create_dataset(tmp_path / "spine", masks)).problems
    masks = [create_instances(seed, 2, "random") for seed in range(4)]
    assert not check(create_dataset(tmp_path / "stains", masks, intensities=np.arange(14) * 14)).problems


def test_white_background_is_rejected_until_it_is_named(tmp_path):
    mask = 255 - 127 * LEFT - 128 * create_ball((30, 16), 4)
    dataset = create_dataset(tmp_path, [mask, np.roll(mask, 9, axis=1)])
    assert "--map 255=background --map 0=NAME" in check(dataset).problems[0]
    for checked in (
        check(dataset, "255=background", "0=cup", "128=disc"),
        check(replace(dataset, label_names={255: "background", 0: "cup", 128: "disc"})),
    ):
        assert (checked.problems, checked.label_spec.values) == ([], (255, 0, 128))
        assert checked.label_spec.names == ("background", "cup", "disc")
    assert not check(dataset, "255=tissue").problems


def test_lowest_value_is_the_background_unless_another_covers_the_border(tmp_path):
    assert check(create_dataset(tmp_path / "a", [LEFT + 1])).label_spec.values == (1, 2)
    dataset = create_dataset(tmp_path / "b", [2 - LEFT])
    assert "--map 2=background --map 1=NAME" in check(dataset).problems[0]
    checked = check(dataset, "2=background", "1=pet")
    assert checked.label_spec.values == (2, 1)
    assert np.array_equal(checked.label_spec.encode(checked.measurements[0]), LEFT)


def test_single_inverted_mask_is_named(tmp_path):
    (problem,) = check(create_dataset(tmp_path, [LEFT, RIGHT, 1 - LEFT, 0 * LEFT])).problems
    assert "case2" in problem and "Invert" in problem


def test_field_of_view_masks_are_rejected_and_large_structures_noted(tmp_path):
    masks = [create_ball((32, 32), radius) for radius in (30, 30, 30, 27, 28)]
    assert "field-of-view" in check(create_dataset(tmp_path / "a", masks[:3])).problems[0]
    checked = check(create_dataset(tmp_path / "b", masks[2:]))
    assert not checked.problems and "fills" in checked.notes[-1]


def test_classes_numbered_file_by_file_are_matched_by_name(tmp_path):
    masks, names = [LEFT, RIGHT, 2 * LEFT + RIGHT], [["cyst"], ["solid mass"], ["Solid_Mass", "CYST"]]
    checked = check(create_dataset(tmp_path, masks, class_names=names))
    assert (checked.problems, checked.label_spec.names) == ([], ("background", "cyst", "solid mass"))
    assert np.array_equal(checked.measurements, [LEFT, 2 * RIGHT, LEFT + 2 * RIGHT])


def test_two_spellings_of_a_name_need_a_mapping(tmp_path):
    dataset = create_dataset(tmp_path, [LEFT, RIGHT], class_names=[["tumor"], ["tumour"]])
    assert "--map 'tumor=tumour'" in check(dataset).problems[0]
    checked = check(dataset, "tumor=tumour", "cyst=background")
    assert checked.label_spec.names == ("background", "tumour")
    assert "cyst=... has no effect" in checked.notes[-1]


def test_palettes_that_number_colours_differently_are_rejected(tmp_path):
    dataset = create_dataset(tmp_path, [LEFT, RIGHT])
    for case, colour in zip(dataset.cases, ([200, 0, 0], [0, 200, 0]), strict=True):
        image = PIL.Image.fromarray(LEFT)
        image.putpalette([0, 0, 0, *colour])
        image.save(case.label)
    assert "#00c800 as value 1" in check(dataset).problems[0]


def test_declared_regions_are_resolved(tmp_path):
    regions = {"whole": (1, 2, 3), "core": (2, 3), "enhancing": (3,)}
    mask = LEFT + create_ball((30, 16), 7) + create_ball((30, 16), 4)
    dataset = create_dataset(tmp_path, [mask], label_names={0: "background", 3: "enhancing"}, regions=regions)
    labels = check(dataset).label_spec
    assert (labels.values, labels.regions) == ((0, 1, 2, 3), tuple(Region(*r) for r in regions.items()))
    assert check(dataset, "core=core", "*=background").label_spec.names == ("background", "core")


def test_structure_files_are_numbered_by_name_and_may_overlap(tmp_path):
    dataset, cases = create_dataset(tmp_path, [LEFT, LEFT]), []
    structures = [{"liver": LEFT, "spleen": RIGHT}, {"cyst": create_ball((30, 16), 4), "liver": LEFT}]
    for case, masks in zip(dataset.cases, structures, strict=True):
        first, *others = (save(case.label.with_stem(name), mask) for name, mask in masks.items())
        cases.append(replace(case, label=first, extra_labels=tuple(others), structure_names=tuple(masks)))
    checked = check(replace(dataset, cases=tuple(cases)))
    labels = checked.label_spec
    for mask, masks in zip(checked.measurements, structures, strict=True):
        channels = labels.membership[labels.encode(mask)]
        for index, region in enumerate(labels.regions):
            assert np.array_equal(channels[..., index], masks.get(region.name, 0 * LEFT))
    assert len(labels.regions) == 3


@pytest.mark.parametrize("is_declared", [False, True])
def test_class_that_one_pooled_dataset_does_not_name_is_unlabelled_there(tmp_path, is_declared):
    datasets = [
        create_dataset(tmp_path / name, [mask], label_names={0: "background", 1: name})
        if is_declared
        else create_dataset(tmp_path / name, [mask], class_names=[[name]])
        for name, mask in (("gland", LEFT), ("prostate", RIGHT))
    ]
    pool = pool_datasets(datasets)
    checked = check(pool)
    assert checked.label_spec.is_partial
    assert [case.unlabelled_values for case in checked.cases] == [(2,), (1,)]
    checked = check(pool, "gland=prostate")
    assert (checked.problems, checked.label_spec.names) == ([], ("background", "prostate"))


def test_few_objects_counted_from_1_are_instances_unless_their_positions_repeat(tmp_path):
    counts, rng = (1, 2, 3, 2, 3, 1, 3, 2), np.random.default_rng(0)
    centres = np.argwhere(np.ones((4, 4))) * 15 + 9
    for name, is_rejected in (("lesions", True), ("organs", False)):
        layouts = [(rng.permutation(centres) if is_rejected else centres)[:count] for count in counts]
        masks = [sum((i + 1) * create_ball(c, 5) for i, c in enumerate(layout)) for layout in layouts]
        problems = check(create_dataset(tmp_path / name, masks)).problems
        assert ["instances" in problem for problem in problems] == [True] * is_rejected


def test_single_instance_mask_gets_a_note(tmp_path):
    checked = check(create_dataset(tmp_path, [create_instances(0, 2, "random")]))
    assert not checked.problems and "instances" in checked.notes[0]


def test_white_background_in_one_pooled_dataset_is_rejected(tmp_path):
    masks = {"dark": 128 * LEFT + 255 * RIGHT, "white": 255 - 127 * LEFT - 255 * RIGHT}
    pool = pool_datasets([create_dataset(tmp_path / name, [mask]) for name, mask in masks.items()])
    (problem,) = check(pool).problems
    assert "255 covers the border of the masks of white" in problem


def test_missing_structure_file_is_unknown_and_empty_one_is_absent(tmp_path):
    for case, spleen in (("a", RIGHT), ("b", None), ("c", 0 * RIGHT)):
        save(tmp_path / f"data/images/{case}.png", LEFT + ord(case))
        save(tmp_path / f"data/labels/{case}/liver.png", LEFT)
        save(tmp_path / f"masks/{case}/liver.png", LEFT)
        save(tmp_path / f"masks/{case}/spleen.png", RIGHT)
        if spleen is not None:
            save(tmp_path / f"data/labels/{case}/spleen.png", spleen)
    dataset = find_dataset(tmp_path / "data")
    for _ in range(2):  # A study checks the resolved data set again.
        result = check_dataset(dataset, lambda *_: None)
        assert [case.unlabelled_values for case in result.cases] == [(), (2,), ()]
        assert result.label_spec.is_partial
        dataset = result.dataset
    spleen_scores = evaluate(tmp_path / "masks", tmp_path / "data").by_class[2]
    assert (spleen_scores.dice, spleen_scores.failures, spleen_scores.not_applicable) == (0.5, 1, 1)


def test_classes_that_differ_only_in_hue_are_not_instances(tmp_path):
    rng = np.random.default_rng(0)
    colours = np.array(
        [[9, 9, 9], [200, 50, 50], [50, 200, 50], [50, 50, 200], [125, 125, 50], [50, 125, 125]]
    )
    for index in range(6):
        centres = rng.permutation([(row, column) for row in (10, 32, 54) for column in (10, 32, 54)])
        mask = sum(value * create_ball(centres[value], 7) for value in range(1, 6) if value != index)
        save(tmp_path / f"images/{index}.png", colours[mask].astype(np.uint8))
        save(tmp_path / f"labels/{index}.png", mask)
    assert not check_dataset(find_dataset(tmp_path), lambda *_: None).problems


def test_jpeg_mask_of_zeros_and_ones_is_rejected(tmp_path):
    with pytest.raises(FreqsegError, match="as JPEG"):
        io.read_label(save(tmp_path / "mask.jpg", LEFT + RIGHT))


def test_evaluate_matches_two_dataset_json_files_by_name(tmp_path):
    for rater, values in (("a", (1, 2)), ("b", (2, 1))):
        save(tmp_path / rater / "labels/case.png", values[0] * LEFT + values[1] * RIGHT)
        labels = {"background": 0, "liver": values[0], "spleen": values[1]}
        (tmp_path / rater / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert evaluate(tmp_path / "a/labels", tmp_path / "b/labels").mean.dice == 1


def test_notes_of_evaluate_are_warnings_and_are_saved_without_directories(tmp_path):
    reference = save(tmp_path / "Doe_Jane/a.nii", LEFT)
    nib.save(nib.Nifti1Image(LEFT, None), reference)
    with pytest.warns(FreqsegWarning, match="Doe_Jane.a.nii has neither"):
        evaluation = evaluate(reference.copy(tmp_path / "b.nii"), reference)
    for name in ("scores.json", "scores.html"):
        evaluation.save(tmp_path / name)
        text = (tmp_path / name).read_text()
        assert "a.nii has neither" in text and "Doe_Jane" not in text


def test_inspect_lists_overlapping_structures_and_not_their_combinations(tmp_path):
    save(tmp_path / "images/a.png", LEFT)
    save(tmp_path / "labels/a/organ.png", LEFT)
    save(tmp_path / "labels/a/lesion.png", create_ball((30, 16), 3))
    with pytest.warns(FreqsegWarning, match="Each mask file"):
        (table,) = (table for table in inspect(tmp_path).sections[0].tables if table.title == "Classes")
    assert {row[1]: row[3] for row in table.rows} == {"organ": f"{LEFT.sum()} pixels", "lesion": "29 pixels"}
