"""A generated PACS export: for each patient, an MR series, a localiser and a structure set."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from pydicom.uid import generate_uid

from freqseg import read_image
from freqseg.io.segments import Segment
from freqseg.io.writing import write_rtstruct

TEMPLATE_FILE = Path(pydicom.__file__).parent / "data/test_files/MR_small.dcm"
STRUCTURE_NAMES = [("BODY", "Prostate", "GTV"), ("Body", "PROSTATE", "GTV_1")]


def write_pacs_export(site, directory, patient_prefix):
    """Convert a site of `write_sites`. Its structures are nested, and their names vary between patients."""
    for index, image_path in enumerate(sorted((site / "images").iterdir())):
        patient_directory = directory / f"{patient_prefix}{index + 1:03}"
        header = pydicom.dcmread(TEMPLATE_FILE)
        header.PatientID = header.PatientName = patient_directory.name
        header.StudyInstanceUID, header.FrameOfReferenceUID = generate_uid(), generate_uid()
        volume = nib.load(image_path)
        write_series(patient_directory / "MR", volume, header)
        header.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        write_series(patient_directory / "SCOUT", volume.slicer[:, :, :1], header)

        mask = np.asarray(nib.load(site / "labels" / image_path.name).dataobj).copy()
        interior = mask[2:-2, 2:-2]
        interior[interior == 0] = 3
        names = STRUCTURE_NAMES[index % len(STRUCTURE_NAMES)]
        segments = [Segment(*item) for item in zip(names, [(1, 2, 3), (1, 2), (2,)], strict=True)]
        scan = read_image(patient_directory / "MR")
        assert np.allclose(scan.affine, volume.affine, atol=1e-3)
        write_rtstruct(mask, scan, patient_directory / "RS.dcm", segments)


def write_series(directory, volume, header):
    directory.mkdir(parents=True)
    lps, spacing = np.diag([-1, -1, 1, 1]) @ volume.affine, volume.header.get_zooms()
    header.SeriesInstanceUID = generate_uid()
    header.Columns, header.Rows = volume.shape[:2]
    header.PixelSpacing = [f"{spacing[1]:.6f}", f"{spacing[0]:.6f}"]
    header.ImageOrientationPatient = [f"{cosine:.6f}" for cosine in (lps[:3, :2] / spacing[:2]).T.flat]
    for index, pixels in enumerate(np.asarray(volume.dataobj, np.int16).T):
        header.SOPInstanceUID, header.PixelData = generate_uid(), pixels.tobytes()
        header.ImagePositionPatient = [f"{mm:.4f}" for mm in (lps @ [0, 0, index, 1])[:3]]
        header.save_as(directory / f"{index}.dcm")
