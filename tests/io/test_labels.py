import nibabel as nib
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from freqseg import FreqsegError, io

DISC = (np.hypot(*np.mgrid[-24:24, -28:36]) < 15).astype(np.uint8)


def save(path, array, affine=None, **options):
    if path.suffix == ".nii":
        nib.save(nib.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    else:
        PIL.Image.fromarray(array).save(path, **options)
    return path


def blur(array):
    return ndimage.gaussian_filter(array.astype(float), 1).round().astype(np.uint8)


def test_near_integers_are_rounded_and_other_fractions_raise(tmp_path):
    label = io.read_label(save(tmp_path / "a.nii", np.float32([[[0.04, 9.96, 205]]])))
    assert label.array.tolist() == [[[0, 10, 205]]] and label.array.dtype == np.uint8
    with pytest.raises(FreqsegError, match="fractional"):
        io.read_label(save(tmp_path / "a.nii", np.float32([[[0, 0.9]]])))


@pytest.mark.parametrize("quality", [50, 75, 95, 100])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_binary_jpeg_mask_is_thresholded(tmp_path, quality, channel_count):
    path = save(tmp_path / "a.jpg", np.dstack([DISC * 255] * channel_count).squeeze(), quality=quality)
    assert np.array_equal(io.read_label(path).array, DISC * 255)


def test_blurred_binary_mask_is_thresholded(tmp_path):
    label = io.read_label(save(tmp_path / "a.png", blur(DISC * 255)))
    assert io.find_label_values(label.array) == (0, 255) and "thresholded" in label.notes[0]
    assert np.count_nonzero(label.array != DISC * 255) <= 4


def test_unrecoverable_gray_levels_raise_with_their_cause(tmp_path):
    two_classes = np.hstack([DISC * 128, DISC * 255])
    photo = np.random.default_rng(0).normal(80 + 60.0 * DISC, 15).clip(0, 255).astype(np.uint8)
    padded_scan = np.pad(np.pad(photo.clip(9), 8, constant_values=5), 8)
    for name, array, cause in [
        ("a.jpg", two_classes, "JPEG"),
        ("b.png", blur(two_classes), "interpolation"),
        ("c.png", photo, "an image"),
        ("d.png", padded_scan, "an image"),
    ]:
        with pytest.raises(FreqsegError, match=f"looks like .*{cause}"):
            io.read_label(save(tmp_path / name, array))


@pytest.mark.parametrize("values", [range(256), [*range(8), 255]])
def test_solid_classes_are_not_gray_levels(tmp_path, values):
    atlas = np.resize(np.uint8(values), (16, 16)).repeat(4, 0).repeat(4, 1)
    assert np.array_equal(io.read_label(save(tmp_path / "a.png", np.pad(atlas, 40))).array, np.pad(atlas, 40))


def test_square_raster_mask_follows_the_header_orientation(tmp_path):
    square = np.arange(25, dtype=np.uint8).reshape(5, 5) // 3
    mask = io.read_label(save(tmp_path / "mask.png", square % 2))
    for array, affine in [(square.T, np.diag([-1.0, -1, 1, 1])), (square, np.eye(4))]:
        image = io.read_image(save(tmp_path / "a.nii", array, affine))
        assert np.array_equal(io.align_values(mask, image), image.array % 2)
        assert "overlay" in io.describe_axis_convention(mask, image)[0]
    with pytest.raises(FreqsegError, match="rows from columns"):
        io.align_values(mask, io.read_image(save(tmp_path / "a.nii", square, np.diag([1.0, -1, 1, 1]))))


@given(arrays(np.uint8, (4, 5, 6), elements=st.integers(0, 1)))
@settings(max_examples=20, derandomize=True, deadline=None)
def test_overlapping_structures_are_recoverable_from_the_combined_label(tmp_path_factory, masks):
    directory, names = tmp_path_factory.mktemp("masks"), ["liver", "cyst", "vessel", "tumour"]
    paths = [save(directory / f"{name}.png", mask * 255) for name, mask in zip(names, masks, strict=True)]
    label = io.read_case_label(paths, names, io.read_image(paths[0]))
    for name, mask in zip(names, masks, strict=True):
        values = [value for value, class_ids in label.classes.items() if name in class_ids]
        assert np.array_equal(np.isin(label.array, values), mask)


def test_unnamed_mask_files_are_united_across_binary_styles(tmp_path):
    shifted = np.roll(DISC, 9, axis=1)
    paths = [save(tmp_path / "a.png", DISC > 0), save(tmp_path / "b.png", shifted * 255)]
    label = io.read_case_label(paths, (), io.read_image(paths[0]))
    assert np.array_equal(label.array, (DISC | shifted) * 255)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_remap_values_is_simultaneous_and_widens_the_dtype(dtype):
    assert io.remap_values(np.array([0, 1, 2, 3], dtype), {1: 2, 2: 1, 3: 700}).tolist() == [0, 2, 1, 700]
