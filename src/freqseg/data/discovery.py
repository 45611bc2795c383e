"""The one function that lists the scans and labels of a data set, in any layout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from freqseg.data.dicom_labels import attach_dicom_labels
from freqseg.data.directory_layouts import SearchContext, list_directory_entries, name_label_files
from freqseg.data.listed_layouts import list_declared_entries, list_manifest_entries
from freqseg.errors import FreqsegError
from freqseg.io import names
from freqseg.io.dataset_json import DatasetMetadata, get_sidecar_path, read_dataset_metadata
from freqseg.io.directories import DirectoryTree
from freqseg.io.formats import get_extension
from freqseg.io.label_matching import LayoutEntry, match_labels
from freqseg.io.manifest import is_manifest
from freqseg.io.scan_discovery import ScanFinder, describe_auxiliary_scans, find_auxiliary_scans
from freqseg.io.scan_grouping import group_files

_CINE_NAME = re.compile(r"(.+?)[-_. ]+(?:4d|cine|sequence)")


@dataclass(frozen=True)
class Discovery:
    """What `discover_entries` found. `problems` holds the errors that concern no single entry."""

    root: Path
    entries: list[LayoutEntry]
    declared: DatasetMetadata
    problems: list[str]
    notes: list[str]


def discover_entries(
    path: Path, *, requires_labels: bool, label_directory: Path | None = None, exclude: Sequence[Path] = ()
) -> Discovery:
    """List the entries of a directory, a dataset.json, a manifest or one scan.

    Args:
        requires_labels: Whether a listed case without a label file is a problem.
        label_directory: The directory of the labels, relative to the root, instead of the layout's own.
        exclude: Directories that hold neither scans nor labels.
    """
    if not path.exists():
        raise FreqsegError(f"{path} does not exist. Check the path.")
    root = path if path.is_dir() else path.parent
    metadata_path = path if path.suffix.lower() == ".json" else root / "dataset.json"
    if is_manifest(path) and get_sidecar_path(path).is_file():
        metadata_path = get_sidecar_path(path)
    declared = read_dataset_metadata(metadata_path) if metadata_path.is_file() else DatasetMetadata()
    if label_directory:
        label_directory, requires_labels = root / label_directory, False
        exclude = [*exclude, label_directory]
    finder = ScanFinder(DirectoryTree(exclude), len(declared.channel_names) or None, declared.channel_names)
    search = SearchContext(finder, requires_labels, selects_labels=label_directory is None)

    if is_manifest(path):
        entries = list_manifest_entries(search, path)
    elif path.is_file() and path != metadata_path:
        files = [path] if get_extension(path) else []
        entries = [LayoutEntry(scan.name, scan) for scan in group_files(files, None)]
    else:
        if declared.entries:
            entries = list_declared_entries(search, metadata_path, declared)
        else:
            entries = _drop_non_cases(search, list_directory_entries(search, root))
            entries = entries if label_directory else attach_dicom_labels(search, root, entries)
        search.notes += [
            f"{table} is not used. If it lists the cases and their patients, give it as the data set."
            for table in names.list_directory(root)
            if table.suffix.lower() == ".csv"
        ]
    if label_directory:
        entries = _replace_labels(search, entries, label_directory)
    return Discovery(root, entries, declared, search.problems, search.list_notes())


def _drop_non_cases(search: SearchContext, entries: Sequence[LayoutEntry]) -> list[LayoutEntry]:
    """Drop localisers, and each cine that lies unlabelled beside its labelled frames."""
    unlabelled = [entry for entry in entries if entry.scan and not entry.labels]
    auxiliary = find_auxiliary_scans(
        [e.scan for e in entries if e.scan and not (e.labels and e.scan.is_auxiliary)]
    )
    if auxiliary:
        search.notes.append(describe_auxiliary_scans(auxiliary))
    labelled = [entry.location for entry in entries if entry.scan and entry.labels]
    frame_keys = {(path.parent, "") for path in labelled} | {
        (path.parent, prefix)
        for path in labelled
        for prefix in names.list_prefixes(names.get_stem(path).casefold())
    }
    cines = {entry.location: None for entry in unlabelled if _is_cine(entry.location, frame_keys)}
    if cines:
        search.notes.append(
            f"Time series beside their labelled frames are not used: {names.format_names(cines)}."
        )
    return [
        entry
        for entry in entries
        if entry.labels
        or not (entry.location in cines or (auxiliary and entry.scan and entry.scan.is_auxiliary))
    ]


def _is_cine(path: Path, frame_keys: set[tuple[Path, str]]) -> bool:
    """Whether `path` is `p1_4d`, or `p1` with a fourth axis, beside labelled `p1_*` files."""
    name = names.get_stem(path).casefold()
    if name in ("4d", "cine"):
        return (path.parent, "") in frame_keys
    if match := _CINE_NAME.fullmatch(name):
        return (path.parent, match[1]) in frame_keys
    if get_extension(path) not in (".nii", ".nii.gz") or (path.parent, name) not in frame_keys:
        return False
    import nibabel

    try:
        shape = nibabel.load(path).shape  # type: ignore[attr-defined]
    except Exception:  # A damaged file stays an entry, and is reported as one.
        return False
    return len(shape) > 3 and shape[3] > 1


def _replace_labels(
    search: SearchContext, entries: Sequence[LayoutEntry], directory: Path
) -> list[LayoutEntry]:
    unlabelled = [replace(e, labels=(), structure_names=(), problem="") for e in entries if e.scan]
    labels = name_label_files(search.tree, directory, [entry.name for entry in unlabelled])
    return [
        entry
        if entry.labels
        else replace(entry, problem=f"{directory} has no label for {entry.name}. Add one of the same name.")
        for entry in match_labels(unlabelled, labels)
        if entry.scan
    ]
