"""The source headers and the coded concepts that a written DICOM SEG or RTSTRUCT refers to."""

import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_OID, uuid5

import numpy as np
import pydicom
from pydicom.sr.coding import Code
from pydicom.uid import UID
from pydicom.valuerep import DA, TM

from freqseg.errors import FreqsegError
from freqseg.io.dicom import DicomSource
from freqseg.io.image import Image, translate_decoder_errors
from freqseg.io.segments import Segment

UTF_8 = "ISO_IR 192"
# Type 2 attributes may be empty but not absent. Anonymisers often remove them nonetheless.
TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
ABNORMALITY = Code("49755003", "SCT", "Morphologically Abnormal Structure")
ANATOMY = Code("91723000", "SCT", "Anatomical Structure")

_TISSUE = Code("85756007", "SCT", "Tissue")
_SYNONYMS = dict.fromkeys(("tumor", "tumour", "cancer", "gtv"), "neoplasm")


def create_dataset(**elements: Any) -> pydicom.Dataset:
    dataset = pydicom.Dataset()
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def compute_content_digest(
    sources: Iterable[pydicom.Dataset], mask: np.ndarray, segments: Sequence[Segment], model_hash: str
) -> str:
    """Identify a written object by the instances that it refers to, its content and its model."""
    keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", *TYPE_2_KEYWORDS)
    identifiers = [[str(source.get(keyword)) for keyword in keywords] for source in sources]
    digest = hashlib.sha256(ascii((identifiers, list(segments), model_hash, mask.shape)).encode())
    digest.update(np.ascontiguousarray(mask.T).data)
    return digest.hexdigest()


def derive_uid(content_digest: str, role: str) -> UID:
    """Return a name-based UID, so that an archive recognises an object that is written again."""
    return UID(f"2.25.{uuid5(NAMESPACE_OID, f'freqseg/{role}/{content_digest}').int}")


@contextmanager
def open_sources(like: Image, object_name: str) -> Iterator[dict[Path, pydicom.Dataset]]:
    """Yield the sanitised header of each file of `like`, and suppress warnings that would quote them."""
    if not isinstance(like.header, DicomSource):
        raise FreqsegError(
            f"{like.path} is not a single DICOM volume or image, so a DICOM {object_name} cannot refer to "
            "it. Use the mask instead."
        )
    required_keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID"]
    required_keywords += ["FrameOfReferenceUID"] if like.has_position else []
    with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        sources = {path: _read_source(path) for path in like.header.paths}
        if missing := [name for name in required_keywords if not all(s.get(name) for s in sources.values())]:
            raise FreqsegError(
                f"{like.path} has no {' or '.join(missing)}, which a DICOM {object_name} must refer to. "
                "Use the mask instead, or export the series again."
            )
        try:
            yield sources
        except FreqsegError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FreqsegError(
                f"The headers of {like.path} hold a value from which no DICOM {object_name} can be made. "
                "Use the mask instead, or export the series again."
            ) from error


def _read_source(path: Path) -> pydicom.Dataset:
    with translate_decoder_errors(path):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        header.decode()  # highdicom rejects some of the character sets that scanners declare.
    header.SpecificCharacterSet = UTF_8
    for keyword in TYPE_2_KEYWORDS:
        header.setdefault(keyword, None)
    # Anonymisers leave invalid placeholders, such as the date 00000000.
    for keyword, parse in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse(header.get(keyword))
        except ValueError:
            setattr(header, keyword, None)
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = None
    return header


def find_codes(segment: Segment) -> tuple[Code, Code]:
    """Return the category and the type: as given, or else DICOM's concept of the same name, or Tissue."""
    from pydicom.sr.codedict import codes  # Its tables take a while to load.

    abnormalities = {*codes.cid7159.concepts.values(), *codes.cid7194.concepts.values()}
    if segment.code:
        code = _parse_code(segment.code)
    else:
        concepts = {_normalize_name(c.meaning): c for c in (*codes.cid7192.concepts.values(), *abnormalities)}
        code = concepts.get(_normalize_name(segment.name), _TISSUE)
    default_category = _TISSUE if code == _TISSUE else ABNORMALITY if code in abnormalities else ANATOMY
    return _parse_code(segment.category) if segment.category else default_category, code


def _parse_code(text: str) -> Code:
    scheme, value, meaning = text.split(":", maxsplit=2)
    return Code(value, scheme, meaning)


def _normalize_name(name: str) -> str:
    """Join the words of a name in lower case. Laterality is a modifier in DICOM, except in the heart."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    modifiers = () if {"ventricle", "atrium"} & set(words) else ("left", "right", "l", "r")
    return "".join(_SYNONYMS.get(word, word) for word in words if word not in modifiers)
