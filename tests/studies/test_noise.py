import numpy as np
import pytest

from freqseg import score
from freqseg.studies.noise import add_label_noise
from freqseg.studies.schema import Noise

SPACING = (0.5, 1.0)


def compute_radius():
    return np.hypot(*((np.indices((160, 80)).T - (79.5, 39.5)) * SPACING).T)


def apply_noise(label, kind, mm, seed=0, spacing=SPACING, **options):
    return add_label_noise(label, spacing, Noise(kind=kind, mm=mm), seed, **options)


@pytest.mark.parametrize(("kind", "expected"), [("over", 23), ("under", 17)])
def test_disc_is_dilated_or_eroded_in_mm(kind, expected):
    area = apply_noise((compute_radius() < 20).astype(np.uint8), kind, 3).sum() * 0.5
    assert np.sqrt(area / np.pi) == pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize("mm", [1, 2])
def test_jitter_displaces_the_boundary_by_mm_and_preserves_the_area(mm):
    disc = (compute_radius() < 25).astype(np.uint8)
    samples = np.array([apply_noise(disc, "jitter", mm, seed) for seed in range(6)])
    displacement = (samples != disc).mean(0).sum() * 0.5 / (2 * np.pi * 25)
    assert displacement == pytest.approx(
        mm * np.sqrt(2 / np.pi), rel=0.2
    )  # The mean of a half-normal variable.
    assert samples.mean() == pytest.approx(disc.mean(), rel=0.05)


@pytest.mark.parametrize("vertex_count", [4, 6])
def test_disc_becomes_a_regular_polygon(vertex_count):
    area = apply_noise((compute_radius() < 30).astype(np.uint8), "polygon", 200 / vertex_count).sum() * 0.5
    assert area == pytest.approx(vertex_count / 2 * 30**2 * np.sin(2 * np.pi / vertex_count), rel=0.03)


def test_fine_polygon_preserves_holes_and_classes():
    label = np.select([compute_radius() < 8, compute_radius() < 18, compute_radius() < 28], [0, 7, 3]).astype(
        np.uint8
    )
    label[:10, :20] = 3
    assert all(scores.dice > 0.98 for scores in score(apply_noise(label, "polygon", 1), label).values())


@pytest.mark.parametrize("kind", ["jitter", "over", "under", "polygon"])
def test_noise_is_deterministic_in_plane_and_preserves_ignored_voxels(kind):
    label = np.zeros((160, 3, 80), np.uint8)
    label[:, 1] = np.where(compute_radius() < 20, 5, 0)
    label[75:85, 1] = 9
    before = label.copy()
    mm = 25 if kind == "polygon" else 2
    first, second = (
        apply_noise(label, kind, mm, spacing=(0.5, 1, 1), slice_axis=1, ignore=9) for _ in range(2)
    )
    assert (label == before).all() and (first == second).all() and (first != label).any()
    assert not first[:, [0, 2]].any()
    assert ((first == 9) == (label == 9)).all() and set(np.unique(first)) == {0, 5, 9}
