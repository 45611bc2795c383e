"""Which cases belong to one patient, where only the names of files and directories tell."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from freqseg.io.names import PART_PATTERN

_SUBJECT = r"(?:subject|subj|patient|pat|pt|slide|wsi|specimen|video)[-_ ]?\d+"
_PART_SUFFIX = re.compile(rf"(?:[-_. ]+|(?<=\d))(?:{PART_PATTERN})$")
_TILE_SUFFIX = re.compile(
    r"[-_. ]*\[[^\[\]]*\bx=\d+[^\[\]]*\]$"  # QuPath: `slide [x=0,y=512,w=512,h=512]`.
    r"|(?:[-_. ]+|(?<=\d))(?:(?:tile|patch|crop)[-_ ]?)?"
    r"(?:(?:[xyrc]|row|col)[-_= ]?\d+[-_, ]*){2}(?:[-_ ]?[wh]\d+)*$"
    r"|[-_. ]+(?:tile|patch|crop)[-_ ]?\d+(?:[-_ x]\d+)+$"
)
_SUBJECT_AND_SUFFIX = re.compile(
    rf"(?<![a-z0-9])(sub-[a-z0-9]+|{_SUBJECT}|slide[-_ ]?[a-z](?![a-z0-9])|tcga-\w\w-\w{{4}}).*"
)
_TWO_NUMBERS_SUFFIX = re.compile(r"(?<=.)[-_ ](\d+)[-_ x](\d+)$")
_SECOND_NUMBER_SUFFIX = re.compile(r"(?<=\d)[-_. ]+(?:scan[-_ ]?)?\d+$")
_COLLECTION_WORD = re.compile(
    r"site|cent(er|re)|hospital|vendor|scanner|domain|batch|fold\b|fold[-_ ]?\d|cohort"
)
_EXAMINATION = re.compile(r"(?:visit|session|ses|time|timepoint|tp|day|week|month|st|se|series)[-_ ]?\d+")

# A trailing number (`p07_012`) is often a slice or a tile. If removing it leaves fewer prefixes than this,
# they are more likely sites or batches than patients.
MIN_PATIENT_COUNT = 5
_MIN_TILE_STRIDE = 16


def assign_patients(names: Sequence[str], directories: Sequence[Path]) -> list[str]:
    """Infer a patient for each scan from its name and its directory, relative to the common parent."""
    top_level = [directory.parts[0] if directory.parts else "" for directory in directories]
    distinct = set(top_level)
    min_count = (
        2 if all(_SUBJECT_AND_SUFFIX.match(name.casefold()) for name in distinct) else MIN_PATIENT_COUNT
    )
    if min_count <= len(distinct) < len(names) and all(map(is_patient_directory, distinct)):
        return infer_patients(top_level)
    if len({name.casefold() for name in names}) < len(names):  # Then a name is unique only in its directory.
        names = [
            "_".join((*directory.parts, name)) for directory, name in zip(directories, names, strict=True)
        ]
    return infer_patients(names)


def infer_patients(names: Sequence[str]) -> list[str]:
    """Return a patient for each case name. Names that mark parts of one examination or slide share one."""
    patients = [name.casefold() for name in names]
    for pattern in (_TILE_SUFFIX, *[_PART_SUFFIX] * 4):
        patients = _shorten_names(patients, pattern, "", 2)
    patients = _shorten_names(patients, _SUBJECT_AND_SUFFIX, r"\1", 2)
    matches = [match for patient in patients if (match := _TWO_NUMBERS_SUFFIX.search(patient))]
    if len(matches) == len(patients):
        # Multiples of a tile stride, as in `slide_0_512`, are pixel offsets however few slides there are.
        stride = math.gcd(*(int(number) for match in matches for number in match.groups()))
        min_count = 2 if stride >= _MIN_TILE_STRIDE else MIN_PATIENT_COUNT
        patients = _shorten_names(patients, _TWO_NUMBERS_SUFFIX, "", min_count)
    return _shorten_names(patients, _SECOND_NUMBER_SUFFIX, "", MIN_PATIENT_COUNT)


def is_patient_directory(name: str) -> bool:
    """Whether a directory is named like a patient (`sub-a`, `P07`, `12`) rather than a site (`UCL`)."""
    name = name.casefold()
    if _COLLECTION_WORD.search(name) or is_examination_directory(name):
        return False
    return bool(_SUBJECT_AND_SUFFIX.search(name) or re.search(r"\d\d|\d$", name))


def is_examination_directory(name: str) -> bool:
    """Whether a directory is named like one of a patient's visits or series (`visit1`, `SE2`)."""
    return bool(_EXAMINATION.fullmatch(name.casefold()))


def _shorten_names(names: list[str], pattern: re.Pattern[str], replacement: str, min_count: int) -> list[str]:
    """Apply the substitution, unless fewer than `min_count` distinct names would remain."""
    shortened = [pattern.sub(replacement, name) or name for name in names]
    return shortened if len(set(shortened)) >= min_count else names
