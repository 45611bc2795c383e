from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid


@pytest.fixture(scope="session")
def dicom_samples():
    """The directory of the sample files that pydicom installs."""
    return Path(pydicom.__file__).parent / "data/test_files"


@pytest.fixture
def slices():
    """The default pixels of `write_series`, as (slices, rows, columns)."""
    return np.random.default_rng(0).integers(0, 1000, (5, 6, 7)).astype(np.int16)


@pytest.fixture
def write_series(dicom_samples, slices):
    """Writes a CT series with shuffled instance numbers and file names, which have no extension."""

    def write(directory, heights=(0, 2, 4, 6, 8), prefix="s", get_tags=lambda _: {}, pixels=slices, **tags):
        directory.mkdir(parents=True, exist_ok=True)
        header = pydicom.dcmread(dicom_samples / "CT_small.dcm")
        header.remove_private_tags()
        header.Rows, header.Columns = pixels.shape[1:]
        header.update({"SeriesInstanceUID": generate_uid(), "PixelSpacing": [0.5, 0.8]})
        header.update({"PatientName": "Doe^Jane", "RescaleIntercept": 0, **tags})
        for index, height in enumerate(heights):
            header.SOPInstanceUID, header.InstanceNumber = generate_uid(), 3 * index % 5
            header.ImagePositionPatient, header.PixelData = [10, 20, height], pixels[index].tobytes()
            header.update(get_tags(index))
            header.save_as(directory / f"{prefix}{2 * index % 5}")
        return directory

    return write


@pytest.fixture
def write_oblique_series(write_series):
    """Writes a double-oblique series whose positions and direction cosines are rounded."""

    def write(directory, decimals=6, shape=(5, 24, 20), **tags):
        axes = np.array([[2, 2, 1], [-2, 1, 2], [1, -2, 2]]) / 3

        def get_tags(index):
            return {"ImagePositionPatient": ([10, 20, 30] + axes[2] * 2.9 * index).round(decimals).tolist()}

        orientation = axes[:2].round(6).ravel().tolist()
        pixels = np.zeros(shape, np.int16)
        return write_series(
            directory, get_tags=get_tags, pixels=pixels, ImageOrientationPatient=orientation, **tags
        )

    return write


@pytest.fixture
def write_nifti_as_series(dicom_samples):
    """Writes a nibabel image as DICOM files, whose columns, rows and slices are its three axes."""

    def write(directory, volume):
        directory.mkdir()
        lps, spacing = np.diag([-1, -1, 1, 1]) @ volume.affine, volume.header.get_zooms()
        header = pydicom.dcmread(dicom_samples / "CT_small.dcm")
        header.Columns, header.Rows, header.RescaleIntercept = *volume.shape[:2], 0
        header.PixelSpacing = [f"{spacing[1]:.6f}", f"{spacing[0]:.6f}"]
        header.ImageOrientationPatient = [f"{cosine:.6f}" for cosine in (lps[:3, :2] / spacing[:2]).T.flat]
        for index, pixels in enumerate(np.asarray(volume.dataobj, np.int16).T):
            header.SOPInstanceUID, header.PixelData = generate_uid(), pixels.tobytes()
            header.ImagePositionPatient = [f"{mm:.4f}" for mm in (lps @ [0, 0, index, 1])[:3]]
            header.save_as(directory / f"{index}.dcm")
        return directory

    return write
