"""The link from a DICOM RTSTRUCT or SEG to the series that it labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pydicom
from pydicom.filereader import read_partial

from freqseg.errors import FreqsegError
from freqseg.io.dicom_frames import LABEL_MODALITIES, get_raw_value
from freqseg.io.dicom_series import find_series
from freqseg.io.formats import is_dicom
from freqseg.io.image import translate_decoder_errors
from freqseg.io.names import list_directory

_IDENTITY_GROUP = 0x0020  # The last tag group that holds an identifying UID of an image.
_REFERENCE_KEYWORDS = {
    "ReferencedSOPInstanceUID": "SOPInstanceUID",
    "SeriesInstanceUID": "SeriesInstanceUID",
    "FrameOfReferenceUID": "FrameOfReferenceUID",
    "ReferencedFrameOfReferenceUID": "FrameOfReferenceUID",
}
_REFERENCE_SEQUENCES = (
    *("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
    *("StructureSetROISequence", "ROIContourSequence", "ContourSequence", "ContourImageSequence"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "DerivationImageSequence"),
    *("ReferencedSeriesSequence", "ReferencedInstanceSequence", "SourceImageSequence"),
)
_MAX_SEARCH_DEPTH = 2


@dataclass(frozen=True)
class References:
    """The UIDs that a label mentions, by the keyword that holds them in an image, strongest first."""

    uids: dict[str, set[bytes]]

    @classmethod
    def from_header(cls, header: pydicom.Dataset) -> Self:
        uids: dict[str, set[bytes]] = {keyword: set() for keyword in _REFERENCE_KEYWORDS.values()}
        datasets = [header]
        while datasets:
            dataset = datasets.pop()
            datasets += [item for keyword in _REFERENCE_SEQUENCES for item in dataset.get(keyword) or ()]
            for keyword, image_keyword in _REFERENCE_KEYWORDS.items():
                uids[image_keyword] |= {get_raw_value(dataset, keyword)} - {b""}
        return cls(uids)

    def rank_series(self, paths: Sequence[Path]) -> int:
        """Return 3 for a match of instances, 2 of the series, 1 of the frame of reference, or else 0."""
        headers = [_read_identity(path) for path in paths]
        for rank, (keyword, uids) in zip((3, 2, 1), self.uids.items(), strict=True):
            if any(get_raw_value(header, keyword) in uids for header in headers):
                return rank
        return 0

    def is_incompatible(self, paths: Sequence[Path]) -> bool:
        """Whether both sides state a frame of reference, and no UID links them."""
        image_uid = get_raw_value(_read_identity(paths[0]), "FrameOfReferenceUID")
        label_uids = self.uids["FrameOfReferenceUID"]
        return bool(image_uid and label_uids and image_uid not in label_uids and not self.rank_series(paths))


def is_dicom_label(path: Path) -> bool:
    """Whether a file is an RTSTRUCT or a SEG. Only the start of its header is parsed."""
    return is_dicom(path) and path.is_file() and _read_identity(path).get("Modality") in LABEL_MODALITIES


def find_referenced_series(path: Path, references: References) -> tuple[Path, ...]:
    """Return the files of the labelled series, or an empty tuple.

    The search covers the directory of `path` and its subdirectories, and then those of its parent.
    """
    visited: set[Path] = set()
    for root in path.absolute().parents[:2]:
        ranks: dict[tuple[Path, ...], int] = {}
        for directory in _iterate_directories(root, _MAX_SEARCH_DEPTH):
            if directory in visited:
                continue
            visited.add(directory)
            files = filter(is_dicom, list_directory(directory))
            first_file = next(files, None)
            # One file stands for a directory elsewhere, or each label would read a whole data set.
            if first_file and (directory == root or references.rank_series([first_file])):
                all_series = find_series([first_file, *files])
                ranks |= {s.paths: references.rank_series(s.paths) for s in all_series if not s.is_auxiliary}
        best_rank = max(ranks.values(), default=0)
        matches = [paths for paths, rank in ranks.items() if rank == best_rank > 0]
        if len(matches) > 1:
            raise FreqsegError(
                f"{path} could label any of {len(matches)} series, such as those of {matches[0][0]} and "
                f"{matches[1][0]}. Move it and its series into a separate directory."
            )
        if matches:
            return matches[0]
    return ()


def _iterate_directories(root: Path, max_depth: int) -> Iterator[Path]:
    if os.access(root, os.R_OK | os.X_OK):
        yield root
        for child in list_directory(root) if max_depth else ():
            if child.is_dir():
                yield from _iterate_directories(child, max_depth - 1)


def _read_identity(path: Path) -> pydicom.Dataset:
    with translate_decoder_errors(path), path.open("rb") as file:
        return read_partial(file, stop_when=lambda tag, *_: tag.group > _IDENTITY_GROUP, force=True)
