import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from freqseg.augment.borders import add_borders
from freqseg.augment.spatial import SpatialAugment
from freqseg.augment.spectral import SpectralAugment, reshape_spectrum
from freqseg.data.sampling import Sampler
from freqseg.data.store import PreparedCase, memory_map_cases

CPU = torch.device("cpu")


def create_augment(patch, **overrides):
    options = {
        "spacing": (1, 1, 1),
        "tilt": False,
        "affine": 1,
        "rotation": 40,
        "scale": 0.3,
        "elastic": 0.05,
        "mirror": True,
    }
    return SpatialAugment(patch, **options | overrides)


@pytest.mark.parametrize("axis", range(3))
def test_warp_equals_trilinear_resampling(axis):
    torch.manual_seed(0)
    boxes, centre = torch.rand(3, 2, 19, 30, 28), torch.tensor([9.2, 15.0, 13.5])
    warps = (
        create_augment((7, 12, 16), tilt=True).sample_warp(np.random.default_rng(seed), 3, CPU)
        for seed in range(20)
    )
    warp = next(warp for warp in warps if warp.axis == axis)
    patches, _ = warp.apply(boxes, torch.zeros(3, 19, 30, 28, dtype=torch.uint8), centre.expand(3, 3), 2)
    assert patches.shape == (3, 2, 7, 12, 16)
    for sample in range(3):
        offsets = list(warp.plane[sample].unbind(-1))
        offsets.insert(axis, warp.depths[sample, :, None, None])
        positions = torch.stack(torch.broadcast_tensors(*offsets), -1).movedim(0, axis)
        assert (positions.abs().numpy() <= warp.half_width + 1e-4).all()
        expected = map_coordinates(
            boxes[sample, 1], (positions + centre).movedim(-1, 0), order=1, mode="grid-constant"
        )
        np.testing.assert_allclose(patches[sample, 1], expected, atol=1e-4)


def test_rare_class_is_oversampled(tmp_path):
    empty, rng = torch.zeros(1, 8, 8, dtype=torch.uint8), np.random.default_rng(0)
    cases = [("empty", empty[None], empty)] * 19 + [("lesion", empty[None], empty + 1)]
    with memory_map_cases([PreparedCase.from_tensors(*case) for case in cases], tmp_path) as mapped:
        names = Sampler(mapped, (1, 8, 8), 0.6).sample_crops(rng, 200, np.array([0, 4, 4])).names
    assert 100 < names.count("lesion") < 145


def test_rotation_keeps_distances_in_mm_when_pixels_are_not_square():
    warp = create_augment((1, 9, 9), spacing=(1, 2, 1), scale=0, elastic=0).sample_warp(
        np.random.default_rng(0), 4, CPU
    )
    lengths = (warp.plane[:, 0, 0] * torch.tensor([2, 1])).norm(dim=-1)
    torch.testing.assert_close(lengths, torch.full((4,), (8**2 + 4**2) ** 0.5))


@pytest.mark.parametrize("mirror", [False, True])
def test_only_mirroring_changes_handedness(mirror):
    plane = (
        create_augment((1, 8, 8), mirror=mirror, elastic=0)
        .sample_warp(np.random.default_rng(0), 50, CPU)
        .plane
    )
    steps = torch.stack([plane[:, 1, 0] - plane[:, 0, 0], plane[:, 0, 1] - plane[:, 0, 0]], 1)
    assert (steps.det() < 0).any() == mirror


@pytest.mark.parametrize("patch", [(1, 24, 24), (6, 24, 24)])
@pytest.mark.parametrize("classes", [2, None])
def test_patches_and_targets_are_aligned_and_unpadded(patch, classes, tmp_path):
    label = torch.zeros(30, 200, 190, dtype=torch.uint8)
    label[12:18, 90:110, 85:100] = 1
    rng = np.random.default_rng(0)
    with memory_map_cases(
        [PreparedCase.from_tensors("case", 1 + label[None].float(), label)], tmp_path
    ) as cases:
        warp = create_augment(patch).sample_warp(rng, 16, CPU)
        crops = Sampler(cases, patch, foreground=1).sample_crops(rng, 16, warp.half_width)
        images, target = warp.apply(crops.images, crops.labels, crops.centres, classes)
    assert images.shape == target.shape == (16, 1, *patch)
    assert images.min() > 0.999  # no padding was read
    assert target.flatten(1).any(1).all()
    assert ((images > 1.5) != target.bool()).float().mean() < 0.02
    assert not list(tmp_path.iterdir())


def test_labelled_slices_restricts_sampling(tmp_path):
    label = torch.zeros(10, 8, 8, dtype=torch.uint8)
    label[3:6, 2, 2] = 1
    depth = torch.arange(10.0)[None, :, None, None].expand(1, 10, 8, 8)
    with memory_map_cases([PreparedCase.from_tensors("case", depth, label)], tmp_path) as cases:
        crops = Sampler(cases, (1, 8, 8), 0, True).sample_crops(
            np.random.default_rng(0), 50, np.array([0, 4, 4])
        )
    assert crops.images.unique().tolist() == [3, 4, 5]


@pytest.mark.parametrize("shape", [(40, 3, 16, 18), (40, 1, 4, 15, 16)])
@pytest.mark.parametrize("transform", ["contrast", "shading", "noise", "spectrum"])
def test_each_transform_is_applied_with_its_probability(shape, transform):
    torch.manual_seed(0)
    images = torch.randn(shape)
    disabled = {"contrast": 0, "shading": 0, "noise": 0, "spectrum": 0, "noise_level": 0.4, "jitter": 0}
    changed = SpectralAugment(**disabled | {transform: 0.5})(images)
    assert 10 <= ((changed - images).flatten(1).abs().amax(1) > 1e-4).sum() <= 30


def test_spectral_gain_has_zero_phase():
    torch.manual_seed(0)
    images = torch.randn(4, 1, 16, 16)
    gain = torch.fft.fft2(reshape_spectrum(images, torch.ones(4, 1, 1, 1))) / torch.fft.fft2(images)
    assert gain.imag.abs().max() < 1e-3
    assert gain.real.min() > 0


def test_borders_cover_one_edge_and_are_background():
    torch.manual_seed(0)
    images, target = add_borders(torch.full((60, 3, 32, 40), 9.0), torch.ones(60, 1, 32, 40), 0.5)
    covered = target == 0
    assert torch.equal((images != 9).all(1, keepdim=True), covered)
    assert 15 < covered.flatten(1).any(1).sum() < 45
    assert not covered[:, :, 16, 20].any()
    corners = covered[:, 0, ::31, ::39].flatten(1)
    assert len(corners.unique(dim=0)) == 5  # no edge, and each of the four


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_spectral_augment_keeps_dtype_and_input_and_follows_seed(dtype):
    images = torch.randn(4, 2, 15, 18).to(dtype, memory_format=torch.channels_last)
    original, results = images.clone(), []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            results.append(SpectralAugment()(images))
    assert results[0].dtype == dtype
    assert torch.equal(*results) and torch.equal(images, original) and not torch.equal(results[0], images)


def test_spectral_augment_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="noise must be"):
        SpectralAugment(noise=2)
    with pytest.raises(ValueError, match="floating-point"):
        SpectralAugment()(torch.zeros(1, 1, 8, 8, dtype=torch.uint8))


def test_colour_augmentation_is_one_linear_map_for_each_sample():
    torch.manual_seed(0)
    images = torch.randn(40, 3, 8, 8)
    mixed = SpectralAugment(0, 0, 0, 0, jitter=0, colour=0.2)(images)
    solution = torch.linalg.lstsq(images.flatten(2).mT, mixed.flatten(2).mT).solution
    torch.testing.assert_close(images.flatten(2).mT @ solution, mixed.flatten(2).mT, atol=1e-4, rtol=0)
    deviations = (solution - torch.eye(3)).abs().amax((1, 2))
    assert 10 < (deviations > 1e-3).sum() < 30
    assert 0.15 < deviations.max() < 0.201
