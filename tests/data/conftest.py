import zlib

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import uid


@pytest.fixture
def create_empty_files(tmp_path):
    """Create empty files below `tmp_path`, for tests of rules that use only names."""

    def create(names):
        for name in names.split() if isinstance(names, str) else names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return create


@pytest.fixture
def write_volumes(tmp_path):
    """Write `array` to each of the NIfTI files in `names`, or else noise that is seeded by the name."""

    def write(names, array=None, spacing=1.0):
        for name in names.split():
            noise = np.random.default_rng(zlib.crc32(name.encode())).random((3, 4, 5), np.float32)
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            volume = nib.Nifti1Image(noise if array is None else array, np.diag([spacing, 1, 1, 1]))
            nib.save(volume, tmp_path / name)

    return write


@pytest.fixture
def write_dicom(tmp_path):
    """Write one DICOM file. A list of dictionaries becomes a sequence."""

    def create_dataset(tags):
        dataset = pydicom.Dataset()
        for keyword, value in tags.items():
            setattr(dataset, keyword, list(map(create_dataset, value)) if "Sequence" in keyword else value)
        return dataset

    def write(name, pixels=None, **tags):
        dataset = create_dataset({"SOPInstanceUID": uid.generate_uid(), **tags})
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        if pixels is not None:
            dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(tmp_path / name, enforce_file_format=True)
        return dataset

    return write


@pytest.fixture
def write_series(write_dicom):
    """Write an MR series of 3×4×5 voxels of noise, and return its last header."""

    def write(directory, **tags):
        rng = np.random.default_rng(zlib.crc32(directory.encode()))
        tags = {
            "SOPClassUID": uid.MRImageStorage,
            "Modality": "MR",
            "SeriesInstanceUID": uid.generate_uid(),
            "FrameOfReferenceUID": uid.generate_uid(),
            "ImageOrientationPatient": [-1, 0, 0, 0, -1, 0],
            "PixelSpacing": [1, 1],
        } | tags
        for index in range(5):
            pixels = rng.integers(0, 900, (4, 3), np.uint16)
            header = write_dicom(f"{directory}/IM{index}", pixels, ImagePositionPatient=[0, 0, index], **tags)
        return header

    return write
