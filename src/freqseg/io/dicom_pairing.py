"""Looking up the series that an RTSTRUCT or a DICOM SEG refers to, among all those of a data set."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pydicom

from freqseg.io.dicom_frames import LABEL_MODALITIES, get_raw_value
from freqseg.io.dicom_references import References

_IDENTIFIERS = ["Modality", "PatientID", "SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"]


@dataclass(frozen=True, repr=False)
class LabelReferences:
    """The identifiers by which a label file refers to its images."""

    patient_id: bytes
    series_uids: set[bytes]
    instance_uids: set[bytes]
    frame_uids: set[bytes]


def read_label_references(path: Path) -> LabelReferences | None:
    """Return None unless `path` is an RTSTRUCT or a SEG. A damaged one refers to nothing."""
    identifiers = _read_identifiers(path)
    if identifiers["Modality"].decode("latin-1") not in LABEL_MODALITIES:
        return None
    try:
        uids = References.from_header(pydicom.dcmread(path, stop_before_pixels=True, force=True)).uids
    except Exception:  # pydicom fails on damaged bytes with errors of every type.
        return LabelReferences(b"", set(), set(), set())

    return LabelReferences(
        identifiers["PatientID"],
        uids["SeriesInstanceUID"] - {identifiers["SeriesInstanceUID"]},
        uids["SOPInstanceUID"],
        uids["FrameOfReferenceUID"],
    )


class SeriesIndex:
    """Looks up series, each given as its files under a key, by the identifiers in their headers."""

    def __init__(self, series: Mapping[int, Sequence[Path]]) -> None:
        self._series = series
        self._headers = {key: _read_identifiers(paths[0]) for key, paths in series.items()}

    def find_referenced(self, references: LabelReferences) -> list[int]:
        """Return the series that a label names by series UID or by the UIDs of their slices."""
        keys = [key for key, h in self._headers.items() if h["SeriesInstanceUID"] in references.series_uids]
        if len(keys) == 1 or not references.instance_uids:
            return keys
        by_instance = {key for uid in references.instance_uids for key in self._keys_by_instance.get(uid, ())}
        return sorted(by_instance) or keys

    def find_in_frame_of_reference(self, references: LabelReferences) -> list[int]:
        return [
            key
            for key, header in self._headers.items()
            if header["FrameOfReferenceUID"] in references.frame_uids
            and len({header["PatientID"], references.patient_id} - {b""}) < 2
        ]

    @cached_property
    def _keys_by_instance(self) -> dict[bytes, set[int]]:
        """Reads every slice's header, so it is built only when series UIDs do not settle a label."""
        keys = defaultdict(set)
        for key, paths in self._series.items():
            for path in paths:
                keys[_read_identifiers(path)["SOPInstanceUID"]].add(key)
        return keys


def _read_identifiers(path: Path) -> dict[str, bytes]:
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_IDENTIFIERS, force=True)
    except Exception:  # A damaged file matches nothing, and is reported if it is read as a scan.
        return dict.fromkeys(_IDENTIFIERS, b"")
    return {keyword: get_raw_value(header, keyword) for keyword in _IDENTIFIERS}
