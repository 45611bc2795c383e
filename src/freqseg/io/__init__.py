"""Reading and writing scans, labels and text files. docs/reference/files.md says what is accepted."""

from freqseg.io.colours import describe_value
from freqseg.io.files import read_json, read_text, read_toml, write_atomically, write_csv
from freqseg.io.image import MAX_CLASSES, MAX_VOXELS, Image
from freqseg.io.label_files import Label, read_case_label, read_label
from freqseg.io.labels import (
    align_values,
    describe_axis_convention,
    find_label_values,
    is_single_binary_class,
    remap_values,
    select_smallest_dtype,
)
from freqseg.io.reading import read_image
from freqseg.io.scan_discovery import find_scans
from freqseg.io.scans import Scan, read_scan
from freqseg.io.writing import write_dicom_seg, write_mask, write_probabilities

__all__ = [
    "MAX_CLASSES",
    "MAX_VOXELS",
    "Image",
    "Label",
    "Scan",
    "align_values",
    "describe_axis_convention",
    "describe_value",
    "find_label_values",
    "find_scans",
    "is_single_binary_class",
    "read_case_label",
    "read_image",
    "read_json",
    "read_label",
    "read_scan",
    "read_text",
    "read_toml",
    "remap_values",
    "select_smallest_dtype",
    "write_atomically",
    "write_csv",
    "write_dicom_seg",
    "write_mask",
    "write_probabilities",
]
