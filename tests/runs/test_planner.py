from math import prod
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image as PillowImage
from scipy import ndimage

import freqseg
from freqseg.data.case_statistics import measure_case
from freqseg.data.fingerprint import compute_fingerprint, has_laterality
from freqseg.data.labels import LabelSpec
from freqseg.data.layouts import find_dataset
from freqseg.errors import FreqsegWarning
from freqseg.io import Image
from freqseg.runs import sizing
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.grid_plan import refine_spacing
from freqseg.runs.model_metadata import build_metadata, build_preprocessing
from freqseg.runs.planner import plan_recipe
from freqseg.runs.recipe import Split


@pytest.fixture
def analyse(tmp_path_factory):
    """Writes (image, label) pairs as NIfTI, or as PNG without a spacing, and analyses them."""

    def analyse_cases(cases, spacing=None):
        directory = tmp_path_factory.mktemp("data")
        for index, arrays in enumerate(cases):
            for kind, array in zip(("images", "labels"), arrays, strict=True):
                (directory / kind).mkdir(exist_ok=True)
                path = directory / kind / f"case{index}"
                if spacing is None:
                    PillowImage.fromarray(array.clip(0, 255).astype(np.uint8)).save(f"{path}.png")
                else:
                    nib.Nifti1Image(array, np.diag([*spacing, 1.0])).to_filename(f"{path}.nii")
        return DatasetAnalysis.from_dataset(find_dataset(directory), Split(validation=0.0), 0)

    return analyse_cases


def plan_model(analysis, tier=sizing.TIERS[1], overrides=None):
    recipe = plan_recipe(analysis, (), tier, overrides or {})
    return recipe, build_metadata(recipe, analysis.fingerprint, analysis.labels)


def create_cases(label, count=1):
    rng = np.random.default_rng(0)
    return [
        ((100 + 50.0 * label + rng.normal(0, 30, label.shape)).astype(np.float32), label)
        for _ in range(count)
    ]


def create_boxes(shape, *spans):
    """Class i + 1 over spans[i] of the left-right axis, and the middle half of the other axes."""
    label = np.zeros(shape, np.uint8)
    for value, span in enumerate(spans, 1):
        label[slice(*span), *(slice(n // 4, n - n // 4) for n in shape[1:])] = value
    return label


def create_image(array, spacing=(1, 1, 3), **header):
    return Image(array, np.diag([*spacing, 1]), 3, Path("scan.nii"), **header)


@pytest.mark.parametrize(
    ("spans", "mirror"),
    [
        ([(20, 44)], True),
        ([(16, 48), (26, 38)], True),
        ([(8, 24), (40, 56)], False),
        ([(16, 32), (32, 48)], False),
        ([(40, 56)], False),
    ],
)
def test_mirroring_never_swaps_sides(analyse, spans, mirror):
    recipe, _ = plan_model(analyse(create_cases(create_boxes((64, 64, 16), *spans)), (1, 1, 3)))
    assert recipe.augment.mirror == recipe.predict.mirror == mirror


@pytest.mark.parametrize(
    "name", ["Left knee", "kidney_right", "RightLung", "Parotid_L", "RT hip", "leftlung"]
)
def test_lateral_class_name_disables_mirroring(name):
    label = create_boxes((16, 16, 4), (4, 12))
    statistics = [measure_case(create_image(label), label)]
    assert compute_fingerprint(statistics, LabelSpec((0, 1), ("background", name))).has_lateral_classes
    assert not compute_fingerprint(statistics, LabelSpec((0, 1), ("background", "organ"))).has_lateral_classes


@pytest.mark.parametrize("name", ["bright lesion", "cleft", "UprightPost", "liver", "L1", "hyperbright"])
def test_laterality_matches_whole_words(name):
    assert not has_laterality(name)


@pytest.mark.parametrize(("second", "mirror"), [(np.s_[10:30, 40:50], False), (np.s_[32:38, 20:40], True)])
def test_raster_image_is_mirrored_along_its_columns(analyse, second, mirror):
    label = np.zeros((40, 60), np.uint8)
    label[10:30, 22:38], label[second] = 1, 2
    fingerprint = analyse(create_cases(label)).fingerprint
    assert fingerprint.has_lateral_classes != mirror
    assert fingerprint.size.tolist() == [1, 40, 60]


def test_island_removal_is_planned_only_for_compact_single_components(analyse):
    label = create_boxes((64, 64, 16), (2, 10), (20, 30), (50, 60))
    label[label == 3] = 1
    label[40:42, 2:62, 7:9] = 3  # one component, but thin
    assert plan_model(analyse(create_cases(label, 8), (1, 1, 3)))[0].predict.single_part == [2]
    assert plan_model(analyse(create_cases(label, 2), (1, 1, 3)))[0].predict.single_part == []


def test_thick_class_gets_coarser_grid_and_thin_class_keeps_native_grid(analyse):
    thick, thin = (
        plan_model(analyse(create_cases(create_boxes((160, 160, 12), span)), (0.5, 0.5, 5)))[0].data.spacing
        for span in ((40, 120), (78, 82))
    )
    assert thick[1] > 0.75
    assert thin == [5, 0.5, 0.5]


@pytest.mark.parametrize("axis", range(3))
def test_plate_survives_on_working_grid_in_any_orientation(analyse, axis):
    label = np.zeros((112, 112, 112), np.uint8)
    np.moveaxis(label, axis, 0)[57, 10:100, 10:100] = 1
    _, metadata = plan_model(analyse(create_cases(label), (1, 1, 1)), sizing.TIERS[0])
    working_label = metadata.preprocessing.prepare_label(label, create_image(label, (1, 1, 1)))
    assert working_label.float().mean() == pytest.approx(label.mean(), rel=0.1)


def test_round_trip_check_refines_spacing_that_erases_class(analyse):
    label = np.zeros((96, 96), np.uint8)
    label[10:40, 10:40], label[51::8, 51::8] = 1, 2
    analysis = analyse(create_cases(label))

    def build(spacing):
        return build_preprocessing(analysis.fingerprint, spacing, flatten_sigma=16, keep_pixel_size=True)

    assert refine_spacing(analysis, [4.0, 4.0], build) == [1, 1]
    with pytest.warns(FreqsegWarning, match="class 2 is mostly erased"):
        plan_model(analysis, overrides={"data.spacing": [4.0, 4.0]})


def test_few_slices_are_trained_in_2d_and_slice_axis_comes_first(analyse):
    assert plan_model(analyse(create_cases(create_boxes((64, 64, 4), (20, 44))), (1, 1, 8)))[0].data.dims == 2
    recipe, _ = plan_model(analyse(create_cases(create_boxes((64, 16, 64), (30, 34))), (1, 6, 1)))
    assert recipe.data.spacing == [6, 1, 1]
    assert recipe.network.kernels[0] == [1, 3, 3]


def test_step_cost_increases_with_budget(analyse):
    analysis, costs = analyse(create_cases(create_boxes((200, 200, 60), (96, 104))), (1, 1, 2)), []
    for tier in sizing.TIERS:
        recipe, _ = plan_model(analysis, tier)
        network, voxel_count = recipe.network, recipe.data.batch * prod(recipe.data.patch)
        costs.append(
            sizing.estimate_step_flops(voxel_count, network.widths, network.strides, network.kernels)
        )
    assert costs == sorted(set(costs))


@pytest.mark.parametrize("shape", [(5, 5, 1), (9, 300, 1), (12, 12, 9), (31, 17, 120), (130, 7, 50)])
@pytest.mark.parametrize("tier", [sizing.TIERS[0], sizing.TIERS[-1]])
def test_patch_and_window_are_multiples_of_network_stride(analyse, shape, tier):
    recipe, metadata = plan_model(analyse(create_cases(create_boxes(shape, (2, 4))), (0.7, 1.1, 2.5)), tier)
    with torch.device("meta"):
        multiple = metadata.network.build().multiple
    assert not (np.array([recipe.data.patch, recipe.predict.window]) % multiple).any()


def create_ct(outside_value, dtype=np.float32):
    label = create_boxes((64, 64, 16), (20, 44))
    image = np.where(label, 80, 30) + np.random.default_rng(0).normal(0, 10, label.shape)
    image[:8] = outside_value
    return image.astype(dtype), label


@pytest.mark.parametrize("outside_value", [-1000, -3024, -32768, -100], ids=["air", "padding", "deep", "fat"])
def test_ct_keeps_hounsfield_units(analyse, outside_value):
    image, label = create_ct(outside_value, np.int16)
    recipe, metadata = plan_model(analyse([(image, label)], (1, 1, 3)))
    assert recipe.data.normalise == ["ct"]
    assert not list(metadata.preprocessing.find_warnings(create_image(image)))
    (warning,) = metadata.preprocessing.find_warnings(create_image(image.clip(-1024) + 1024))
    assert "another scale" in warning


@pytest.mark.parametrize(("modality", "outside_value", "is_ct"), [("CT", 30, True), ("MR", -1000, False)])
def test_dicom_modality_overrides_intensity_heuristic(analyse, modality, outside_value, is_ct):
    image, label = create_ct(outside_value)
    analysis = analyse([(image, label)], (1, 1, 3))
    fingerprint = compute_fingerprint(
        [measure_case(create_image(image, modality=modality), label)], analysis.labels
    )
    object.__setattr__(analysis, "fingerprint", fingerprint)
    assert (plan_model(analysis)[0].data.normalise == ["ct"]) == is_ct


def test_ignored_voxels_do_not_set_ct_window():
    image, label = create_ct(-1000)
    label[:8] = 2
    fingerprint = compute_fingerprint(
        [measure_case(create_image(image), label)], LabelSpec((0, 1), ("0", "1"), ignore=2)
    )
    (channel,) = build_preprocessing(
        fingerprint, [3, 1, 1], "ct", flatten_sigma=16, keep_pixel_size=False
    ).channels
    assert (channel.mean, channel.spread) == pytest.approx((80, 10), abs=2)


def test_stripped_volume_is_normalised_within_tissue(analyse):
    label = create_boxes((64, 64, 16), (28, 36))
    is_tissue = create_boxes((64, 64, 16), (10, 54)) > 0
    image = (is_tissue * np.random.default_rng(0).normal(100 + 40 * label, 5)).astype(np.float32)
    _, metadata = plan_model(analyse([(image, label)], (1, 1, 3)))
    values = metadata.preprocessing.prepare_image(create_image(image))[0].numpy().T
    expected = (image[is_tissue] - image[is_tissue].mean()) / image[is_tissue].std()
    np.testing.assert_allclose(values[is_tissue], expected, atol=0.03)
    assert not values[~is_tissue].any()


def create_disc_cases(colours, values, gains):
    """Two discs for each case, each with one of `colours` and its label value, on a dark background."""
    rng, cases = np.random.default_rng(0), []
    rows, columns = np.ogrid[:96, :96]
    palette = np.array([np.full_like(colours[0], 60), *colours], float)
    for gain in gains:
        kinds = np.zeros((96, 96), np.uint8)
        for centre in (24, 72):
            distance = np.hypot(rows - centre, columns - rng.uniform(24, 72))
            kinds[distance < rng.uniform(10, 18)] = rng.integers(1, 3)
        image = gain * (palette[kinds] + rng.normal(0, 3, palette[kinds].shape))
        cases.append((image, np.array([0, *values], np.uint8)[kinds]))
    return cases


@pytest.mark.parametrize(
    ("colours", "values", "gains", "expected"),
    [
        ([130, 170], (1, 2), [1] * 18, "relative"),
        ([130, 170], (1, 2), np.linspace(0.6, 1.4, 18), "relative"),
        ([130, 170], (1, 0), [1] * 18, "relative"),
        ([(150, 120, 120), (120, 150, 120)], (1, 2), [1] * 18, "relative"),
        ([130, 170], (1, 1), [1] * 18, "flatten"),
        ([20, 170], (1, 2), [1] * 18, "flatten"),
    ],
    ids=["brightness", "varying gain", "unlabelled look-alike", "colour", "one class", "opposite contrast"],
)
def test_flattening_is_replaced_only_where_it_loses_a_class(analyse, colours, values, gains, expected):
    recipe, _ = plan_model(analyse(create_disc_cases(colours, values, gains)))
    assert set(recipe.data.normalise) == {expected}


def test_jitter_is_smaller_than_gap_between_classes(analyse):
    recipe, metadata = plan_model(analyse(create_disc_cases([130, 142], (1, 2), [1] * 18)))
    normalised_gap = 12 / 60 / metadata.preprocessing.channels[0].spread
    assert 0 < recipe.augment.jitter < normalised_gap / 3


def create_tile(size, radius=3.0):
    seeds = np.ones((size, size), bool)
    seeds[tuple(np.random.default_rng(size).integers(0, size, (2, int((size / radius) ** 2 / 30))))] = False
    return (ndimage.distance_transform_edt(seeds) < radius).astype(np.uint8)


def create_disc(size, radius):
    return (np.hypot(*(np.indices((size, size)) - size / 2)) < radius).astype(np.uint8)


@pytest.mark.parametrize(
    ("labels", "keeps_pixel_size"),
    [
        ([create_tile(size) for size in (48, 64, 96, 128, 192)], True),
        ([create_tile(96)] * 3, True),
        ([create_disc(size, 12) for size in (48, 64, 96, 128, 192)], True),
        ([create_disc(size, size / 5) for size in (48, 64, 96, 128, 192)], False),
        ([create_tile(size, size / 24) for size in (48, 64, 96, 128, 192)], False),
        ([create_disc(96, 20)] * 3, False),
    ],
    ids=["tiles", "equal tiles", "crops", "whole views", "resized tiles", "equal views"],
)
def test_scale_without_spacing_follows_training_data(analyse, labels, keeps_pixel_size, tmp_path):
    recipe, metadata = plan_model(analyse([create_cases(label)[0] for label in labels]))
    assert recipe.data.keep_pixel_size == keeps_pixel_size
    widths = []
    for size in (100, 300):
        PillowImage.new("L", (size, size)).save(tmp_path / "new.png")
        widths.append(
            metadata.preprocessing.prepare_image(freqseg.read_image(tmp_path / "new.png")).shape[-1]
        )
    assert widths[1] / widths[0] == pytest.approx(3 if keeps_pixel_size else 1, rel=0.02)


@pytest.mark.parametrize(
    ("overrides", "band"), [({}, "full"), ({"fourier.divisor": 4}, "low"), ({"fourier.cutoff_mm": 6}, "low")]
)
def test_divisor_or_cutoff_alone_selects_low_band(analyse, overrides, band):
    analysis = analyse(create_cases(create_boxes((64, 64, 4), (24, 36))), (1, 1, 8))
    assert plan_model(analysis, overrides=overrides)[0].fourier.band == band


def test_centre_crop_is_taken_around_image_centre(analyse):
    label = create_boxes((64, 64, 4), (24, 36))
    overrides = {"data.centre_crop": True, "data.spacing": [1.0, 1.0], "data.patch": [48, 32]}
    _, metadata = plan_model(analyse(create_cases(label), (1, 1, 8)), overrides=overrides)
    image = create_image(label, (1, 1, 8))
    assert metadata.preprocessing.prepare_image(image).shape[1:] == (4, 48, 32)
    np.testing.assert_array_equal(metadata.preprocessing.prepare_label(label, image), label.T[:, 8:56, 16:48])
