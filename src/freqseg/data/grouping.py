"""Groups of cases that must stay in one partition: by patient, by DICOM header and by identical image."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from freqseg.data.cases import Case
from freqseg.data.patients import MIN_PATIENT_COUNT
from freqseg.errors import FreqsegError
from freqseg.io import Image, Scan
from freqseg.io.formats import is_dicom
from freqseg.io.names import format_names, group_by, list_directory

_MAX_PATIENTS_PER_EMPTY_IMAGE = 2
_MIN_PLACEHOLDER_CASE_COUNT = 5


@dataclass(frozen=True)
class ImageIdentity:
    """What grouping needs from a loaded image. It stays in memory."""

    patient_digest: str | None = field(repr=False)
    is_constant: bool


def identify_image(image: Image) -> ImageIdentity:
    array = image.array
    centre = array[tuple(size // 2 for size in array.shape)]  # Spares most images a pass over the voxels.
    return ImageIdentity(image.patient_digest, bool(array.flat[0] == centre and array.min() == array.max()))


def group_cases(
    cases: Sequence[Case],
    identities: Sequence[ImageIdentity],
    image_digests: Sequence[str],
    label_values: Sequence[Sequence[int]],
    test_cases: Sequence[Case] = (),
) -> tuple[np.ndarray, list[str]]:
    """Return a group index for each of `cases`, and notes. Raise if a group spans two stated partitions.

    Of `test_cases`, at most one DICOM header each is read.
    """
    all_cases = [*cases, *test_cases]
    patient_digests = [identity.patient_digest for identity in identities]
    has_dicom = any(patient_digests)
    patient_digests += [_read_patient_digest(case.scan) if has_dicom else None for case in test_cases]
    placeholders = find_placeholder_digests(all_cases, patient_digests)
    blank_digests = find_blank_digests(cases, identities, image_digests, label_values)
    groups = link_cases(
        [case.patient_key for case in all_cases],
        [None if digest in placeholders else digest for digest in patient_digests],
        [None if digest in blank_digests else digest for digest in image_digests] + [None] * len(test_cases),
    )
    if conflicts := list(_describe_split_conflicts(all_cases, groups)):
        heading = (
            "These cases are in different splits, but their patient, file name, DICOM header or image shows "
            "one patient. Give them one split or, if only the names mislead, add a patient column:"
        )
        raise FreqsegError("\n- ".join([heading, *conflicts[:10]]))
    notes = []
    if placeholders:
        names = (
            c.name for c, digest in zip(all_cases, patient_digests, strict=True) if digest in placeholders
        )
        notes.append(
            f"{format_names(names)} share a DICOM patient ID, as after anonymisation, so it does not group "
            "them. If a patient has several of these cases, list them in a CSV with a patient column."
        )
    return groups[: len(cases)], notes


def link_cases(*keys: Sequence[Hashable]) -> np.ndarray:
    """Return a group index for each case. Cases that share any key other than None share a group."""
    case_count = len(keys[0])
    linked_indices = []
    for column in keys:
        first_indices: dict[Hashable, int] = {}
        linked_indices += [
            i if key is None else first_indices.setdefault(key, i) for i, key in enumerate(column)
        ]
    indices = np.tile(np.arange(case_count), len(keys))
    graph = coo_array((np.ones(len(indices)), (indices, linked_indices)), (case_count, case_count))
    return connected_components(graph, directed=False)[1]


def find_blank_digests(
    cases: Sequence[Case],
    identities: Sequence[ImageIdentity],
    image_digests: Sequence[str],
    label_values: Sequence[Sequence[int]],
) -> set[str]:
    """Return the image digests that identify no patient: constant, or without foreground and common."""
    return {
        digest
        for digest, indices in group_by(range(len(cases)), image_digests.__getitem__).items()
        if identities[indices[0]].is_constant
        or (
            all(len(label_values[index]) <= 1 for index in indices)
            and len({cases[index].patient_key for index in indices}) > _MAX_PATIENTS_PER_EMPTY_IMAGE
        )
    }


def find_placeholder_digests(cases: Sequence[Case], patient_digests: Sequence[str | None]) -> set[str]:
    """Return the DICOM patient digests that are an anonymiser's constant rather than one patient's ID.

    Such a digest covers every case, or more than half of them, or a whole site in a data set with few
    digests; or it covers several patients that one site states to be different.
    """
    site_sizes = Counter(case.site for case in cases)
    pairs = [(case, digest) for case, digest in zip(cases, patient_digests, strict=True) if digest]
    by_digest = group_by(pairs, lambda pair: pair[1])
    placeholders = set()
    for digest, members in by_digest.items():
        by_site = group_by((case for case, _ in members), lambda case: case.site)
        covers_site = len(by_digest) < MIN_PATIENT_COUNT and any(
            len(site_cases) == site_sizes[site] for site, site_cases in by_site.items()
        )
        is_large = len(members) >= _MIN_PLACEHOLDER_CASE_COUNT and (
            covers_site or 2 * len(members) > len(cases)
        )
        is_contradicted = any(
            len({case.patient for case in site_cases if not case.patient_scope}) > 1
            for site_cases in by_site.values()
        )
        if len(members) == len(cases) > 1 or is_large or is_contradicted:
            placeholders.add(digest)
    return placeholders


def _read_patient_digest(scan: Scan) -> str | None:
    """Return a DICOM scan's `Image.patient_digest` from one header, without reading voxels."""
    import pydicom

    from freqseg.io.dicom_frames import compute_patient_digest

    files = list_directory(scan.paths[0]) if scan.paths[0].is_dir() else scan.paths
    path = next(filter(is_dicom, files), None)
    try:
        return (
            compute_patient_digest(pydicom.dcmread(path, stop_before_pixels=True, force=True))
            if path
            else None
        )
    except Exception:  # A damaged file has no patient. It is reported if it is ever read.
        return None


def _describe_split_conflicts(cases: Sequence[Case], groups: np.ndarray) -> Iterator[str]:
    for indices in group_by(range(len(cases)), groups.__getitem__).values():
        by_split = group_by((cases[index] for index in indices), lambda case: case.split or "train")
        if len(by_split) > 1:
            yield " and ".join(
                f"{format_names(c.name for c in members)} ({split})" for split, members in by_split.items()
            )
