from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from freqseg.geometry import align_to_grid, reorient_from_canonical, reorient_to_canonical

VOLUME = np.arange(60, dtype=np.int16).reshape(3, 4, 5)


@pytest.mark.parametrize("degrees", [0, 20, 45])
def test_all_48_orientations_give_one_canonical_array(degrees):
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    original = nib.Nifti1Image(VOLUME, nib.affines.from_matvec(rotation * [1, 2, 3], [5, -7, 9]))
    expected, spacing = reorient_to_canonical(VOLUME, original.affine)
    if degrees < 45:
        assert np.array_equal(expected, VOLUME) and spacing == pytest.approx((1, 2, 3))
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        reoriented = original.as_reoriented(np.column_stack([order, signs]))
        array = np.asarray(reoriented.dataobj)
        canonical, actual_spacing = reorient_to_canonical(array, reoriented.affine)
        assert np.array_equal(canonical, expected) and actual_spacing == pytest.approx(spacing)
        assert np.array_equal(reorient_from_canonical(canonical, reoriented.affine), array)
        assert np.array_equal(align_to_grid(array, reoriented.affine, VOLUME.shape, original.affine), VOLUME)


@pytest.mark.parametrize(("shift", "is_match"), [(0.009, True), (0.011, False), (1, False)])
def test_grids_match_within_tolerance(shift, is_match):
    shifted = nib.affines.from_matvec(np.eye(3), [0, shift, 0])
    assert (align_to_grid(VOLUME, shifted, VOLUME.shape, np.eye(4)) is not None) == is_match


def test_cropped_layers_are_padded_to_grid():
    layers = np.stack([VOLUME, -VOLUME], axis=-1)[1:]
    cropped_affine = nib.affines.from_matvec(np.eye(3), [1, 0, 0])
    actual = align_to_grid(layers, cropped_affine, VOLUME.shape, np.eye(4), pad=True)
    assert np.array_equal(actual[1:], layers) and not actual[0].any()
