import nibabel as nib
import numpy as np
import pytest

from freqseg import FreqsegError
from freqseg.data.synthetic import SOURCE_SITE, write_sites


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), cases_per_site=3, seed=0)


def load_cases(site):
    for path in sorted((site / "images").iterdir()):
        yield nib.load(path), nib.load(site / "labels" / path.name)


def test_sites_differ_in_grid_but_share_the_field_of_view(sites):
    assert next(iter(sites)) == SOURCE_SITE
    images = [next(load_cases(site))[0] for site in sites.values()]
    assert images[0].shape == (64, 64, 16)
    assert len({nib.aff2axcodes(image.affine) for image in images}) == 4
    assert len({image.header.get_zooms() for image in images}) == 4
    for image in map(nib.as_closest_canonical, images):
        assert np.multiply(image.shape, image.header.get_zooms()) == pytest.approx([96, 96, 64])


def test_labels_are_aligned_with_the_image(sites):
    for site in sites.values():
        for image, label in load_cases(site):
            np.testing.assert_array_equal(image.affine, label.affine)
            values, mask = image.get_fdata(), np.asarray(label.dataobj)
            assert np.unique(mask).tolist() == [0, 1, 2]
            assert values[mask == 1].mean() > 1.05 * values[mask == 2].mean()
            assert values[mask == 1].std() < values[mask == 0].std()


def test_no_intensity_interval_segments_the_organ(sites):
    image, label = next(load_cases(sites[SOURCE_SITE]))
    values, organ = image.get_fdata(), label.get_fdata() == 1
    for low in range(0, 1000, 50):
        for width in (100, 200, 400):
            band = (values >= low) & (values < low + width)
            assert 2 * (band & organ).sum() / (band.sum() + organ.sum()) < 0.6


def test_scans_are_determined_by_the_seed(tmp_path):
    def generate_scans(name, seed):
        site_directories = write_sites(tmp_path / name, 2, seed, shape=(16, 16, 8))
        return [
            image.get_fdata().tobytes() for site in site_directories.values() for image, _ in load_cases(site)
        ]

    expected = generate_scans("a", seed=1)
    assert generate_scans("b", seed=1) == expected
    assert len({*expected, *generate_scans("c", seed=2)}) == 16


def test_invalid_shape_raises(tmp_path):
    with pytest.raises(FreqsegError, match="three sizes"):
        write_sites(tmp_path, 1, 0, shape=(64, 64))
