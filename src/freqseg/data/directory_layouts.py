"""The table of directory layouts. A new layout is one function and one entry in `LAYOUTS`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from freqseg.data.patients import is_examination_directory, is_patient_directory
from freqseg.errors import FreqsegError
from freqseg.io import names
from freqseg.io.directories import DirectoryTree, is_prediction_directory
from freqseg.io.formats import get_extension, is_dicom
from freqseg.io.image import MAX_CHANNELS
from freqseg.io.label_matching import LayoutEntry, is_generic_scan_name, match_scans, name_files
from freqseg.io.labels import find_label_values
from freqseg.io.reading import read_file
from freqseg.io.scan_discovery import ScanFinder
from freqseg.io.scan_grouping import CHANNEL_FILE, group_files, rename_scan
from freqseg.io.scans import Scan

TRAINING_DIRECTORIES = ("train", "training")
_NON_LABEL_DIRECTORY = re.compile(
    r"image|img|overlay|preview|visuali[sz]|viz|thumb|pred|output|result|raw|orig|backup|fov"
    r"|^(?:labelsts|train|training|val|valid|validation|test|testing)$"
)


@dataclass
class SearchContext:
    """The options and the messages of one discovery.

    Attributes:
        requires_labels: Whether a listed case without a label file is a problem.
        selects_labels: False if the caller replaces the labels, so that ambiguous ones do not matter.
        unused_paths: Files and directories that hold images and are no part of any entry.
    """

    finder: ScanFinder
    requires_labels: bool
    selects_labels: bool = True
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unused_paths: list[Path] = field(default_factory=list)

    @property
    def tree(self) -> DirectoryTree:
        return self.finder.tree

    def list_notes(self) -> list[str]:
        notes = list(self.notes)
        if self.unused_paths:
            notes.append(f"These are not used: {names.format_names(dict.fromkeys(self.unused_paths))}.")
        if directories := self.tree.prediction_directories:
            notes.append(
                f"Predicted masks are not used as labels: {names.format_names(directories)}. "
                "If you have corrected them, list them in a CSV."
            )
        return notes


# Returns the entries of a directory, or None if the directory does not have this layout.
type Layout = Callable[[SearchContext, Path], list[LayoutEntry] | None]


def list_directory_entries(search: SearchContext, directory: Path) -> list[LayoutEntry]:
    """List a directory's entries with the first of `LAYOUTS` that applies."""
    return next(entries for layout in LAYOUTS if (entries := layout(search, directory)) is not None)


def name_label_files(tree: DirectoryTree, directory: Path, case_names: Sequence[str]) -> dict[Path, str]:
    """Name the files of a label directory: `a/liver.nii` and `liver/a.nii` both become `a_liver`."""
    if files := _list_label_files(tree, directory):
        return name_files(files)
    case_keys = set(map(names.get_case_key, case_names))
    labels = {}
    for subdirectory in tree.list_subdirectories(directory):
        is_case = names.get_case_key(subdirectory.name) in case_keys
        for path, name in name_files(_list_label_files(tree, subdirectory)).items():
            if not is_case:
                name = f"{name}_{subdirectory.name}"
            elif subdirectory.name not in (name, *names.list_prefixes(name)):
                name = f"{subdirectory.name}_{name}"
            labels[path] = name
    return labels


def _list_datastore(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """MONAI Label's store: scans, and `labels/final/` with the labels that a person has submitted."""
    labels = search.tree.find_subdirectory(directory, ["labels"])
    final = labels and search.tree.find_subdirectory(labels, ["final"])
    if not labels or not final or search.tree.list_files(labels):
        return None
    search.unused_paths += [path for path in search.tree.list_subdirectories(labels) if path != final]
    entries = _pair_directories(search, _find_image_directory(search, directory), final)
    pending = [entry.location for entry in entries if not entry.labels]
    if not (pending and search.requires_labels):
        return entries
    search.notes.append(
        f"These scans have no label in {final}, and are not used: {names.format_names(pending)}."
    )
    return [entry for entry in entries if entry.labels]


def _list_label_directory(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """`images/` beside `labels/`, or scans beside a directory of their masks."""
    images = _find_image_directory(search, directory)
    labels = _select_label_directory(search, directory, images)
    if labels and is_prediction_directory(labels):
        search.notes.append(f"{labels} was written by `freqseg predict`. Its masks are used as labels.")
    return _pair_directories(search, images, labels) if labels else None


def _list_adjacent_labels(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """`a.nii.gz` beside `a_seg.nii.gz`."""
    images = _find_image_directory(search, directory)
    entries = search.finder.read_directory(images)[1] or search.finder.read_directory(directory)[1]
    used = {parent for entry in entries if entry.scan for parent in entry.scan.paths[0].parents}
    for path in search.tree.list_subdirectories(images) if entries else ():
        if path not in used and any(search.tree.walk_files(path)):
            search.unused_paths.append(path)
    return entries or None


def _list_adjacent_structures(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """`ct.nii.gz` beside `liver.nii.gz` and `spleen.nii.gz`."""
    files = name_files(search.tree.list_files(directory))
    scan_paths = [path for path, name in files.items() if is_generic_scan_name(name)]
    masks = {path: name for path, name in files.items() if path not in scan_paths}
    if not scan_paths or not masks or any(map(is_dicom, files)) or search.tree.list_subdirectories(directory):
        return None
    # A name such as `liver` does not show that a file is a mask, so one file of each kind is read.
    if not _is_binary_mask(next(iter(masks))) or _is_binary_mask(scan_paths[0]):
        return None
    scans = group_files(scan_paths, search.finder.channel_count)
    return match_scans(scans, masks, search.finder.channel_names, may_be_one_case=True)


def _is_binary_mask(path: Path) -> bool:
    try:
        return len(find_label_values(read_file(path, as_label=True).array)) <= 2
    except FreqsegError:
        return False


def _list_image_directory(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """`images/` without a label directory. Labels may lie in its subdirectories."""
    images = _find_image_directory(search, directory)
    return None if images == directory else list_directory_entries(search, images)


def _list_training_directory(search: SearchContext, directory: Path) -> list[LayoutEntry] | None:
    """`train/` beside other partitions, which are not used."""
    training = search.tree.find_subdirectory(directory, TRAINING_DIRECTORIES)
    if not training:
        return None
    search.notes.append(f"Only {training} is used of the directories in {directory}.")
    return list_directory_entries(search, training)


def _list_subdirectories(search: SearchContext, directory: Path) -> list[LayoutEntry]:
    """A directory for each case, patient or site. This layout always applies."""
    subdirectories = search.tree.list_unvisited_subdirectories(directory)
    entries = _merge_subdirectories(
        search, {path: list_directory_entries(search, path) for path in subdirectories}
    )
    top_level_entries = [LayoutEntry(scan.name, scan) for scan in search.finder.read_directory(directory)[0]]
    if any(entry.labels for entry in entries):
        search.unused_paths += [entry.location for entry in top_level_entries]
        return entries
    return top_level_entries + entries


LAYOUTS: tuple[Layout, ...] = (
    _list_datastore,
    _list_label_directory,
    _list_adjacent_labels,
    _list_adjacent_structures,
    _list_image_directory,
    _list_training_directory,
    _list_subdirectories,
)


def _list_label_files(tree: DirectoryTree, directory: Path) -> list[Path]:
    return [path for path in tree.list_files(directory) if get_extension(path)]


def _find_image_directory(search: SearchContext, directory: Path) -> Path:
    return search.tree.find_subdirectory(directory, names.IMAGE_DIRECTORIES) or directory


def _select_label_directory(search: SearchContext, directory: Path, images: Path) -> Path | None:
    """Return the subdirectory that holds the labels. Raise if its name does not settle a choice of two."""
    tree = search.tree
    default = tree.find_subdirectory(directory, names.LABEL_DIRECTORIES)
    if not search.selects_labels or not (default or images != directory or tree.list_files(directory)):
        return default
    candidates = []
    case_names: list[str] = []
    for path in tree.list_subdirectories(directory):
        if path == images or (
            _NON_LABEL_DIRECTORY.search(path.name.lower()) and not names.has_label_word(path.name)
        ):
            continue
        if path.name.lower() in names.LABEL_DIRECTORIES:
            if any(tree.walk_files(path)):
                candidates.append(path)
        elif label_names := [names.get_stem(file) for file in tree.list_files(path) if not is_dicom(file)]:
            case_names = case_names or [scan.name for scan in search.finder.read_directory(images)[0]]
            if case_names and 2 * len(names.match_names(case_names, label_names)) >= len(case_names):
                candidates.append(path)
    if default not in candidates:
        default = next((path for path in candidates if names.has_label_word(path.name)), default)
        if default not in candidates:
            return default
    assert default is not None
    if alternatives := [path for path in candidates if path != default]:
        name = default.name.lower()
        # `masks_rater2` is a variant of `masks`, but `1st_manual` beside `mask` is an alternative.
        has_only_variants = all(name in names.list_prefixes(path.name.lower()) for path in alternatives)
        if name not in names.EXPLICIT_LABEL_DIRECTORIES and not has_only_variants:
            raise FreqsegError(
                f"Each of {names.format_names(candidates)} could hold the labels of {images}. Rename the one "
                "that outlines the structures to `labels`, or list its files in a CSV."
            )
        search.notes.append(
            f"The labels are read from {default}, and not from {names.format_names(alternatives)}."
        )
    return default


def _pair_directories(search: SearchContext, images: Path, labels: Path) -> list[LayoutEntry]:
    tree, finder = search.tree, search.finder
    label_subdirectories = tree.list_subdirectories(labels)
    if _list_label_files(tree, labels):
        search.unused_paths += [path for path in label_subdirectories if any(tree.walk_files(path))]
    elif any(tree.find_subdirectory(images, [path.name.lower()]) for path in label_subdirectories):
        return _pair_parallel_trees(search, images, labels)
    scans = finder.find_top_level(images)
    label_names = name_label_files(tree, labels, [scan.name for scan in scans])
    if finder.channel_count is None and (
        channel_count := _infer_channel_count(scans, list(label_names.values()))
    ):
        scans = ScanFinder(tree, channel_count).find_top_level(images)
    # A sole file in `labels/` that is not named after the sole scan in `images/` is a mistake.
    may_be_one_case = images.name.lower() not in names.IMAGE_DIRECTORIES or len(label_names) > 1
    return match_scans(scans, label_names, finder.channel_names, may_be_one_case=may_be_one_case)


def _pair_parallel_trees(search: SearchContext, images: Path, labels: Path) -> list[LayoutEntry]:
    """Pair `images/x/` with `labels/x/` for each case, patient, site or partition `x`."""
    tree = search.tree
    subdirectories = tree.list_unvisited_subdirectories(images)
    if training := tree.find_subdirectory(images, TRAINING_DIRECTORIES):
        search.notes.append(f"Only {training} is used of the directories in {images}.")
        subdirectories = [training]
    label_directories = {path.name.lower(): path for path in tree.list_subdirectories(labels)}
    entries = {}
    for path in subdirectories:
        if label_directory := label_directories.pop(path.name.lower(), None):
            entries[path] = _pair_directories(search, path, label_directory)
        elif path != labels:
            entries[path] = [LayoutEntry(scan.name, scan) for scan in search.finder.find_all(path)]
    if training:
        return entries[training]
    unpaired = [LayoutEntry(scan.name, scan) for scan in search.finder.read_directory(images)[0]]
    for directory in label_directories.values():
        unpaired += [LayoutEntry(names.get_stem(path), None, (path,)) for path in tree.walk_files(directory)]
    return _merge_subdirectories(search, entries) + unpaired


def _infer_channel_count(scans: Sequence[Scan], label_names: Sequence[str]) -> int | None:
    """Suffixes such as `_0001` number channels if every scan has one and no label has."""
    if not scans or not all(CHANNEL_FILE.fullmatch(scan.name) for scan in scans):
        return None
    channel_count = 1 + max(int(scan.name[-4:]) for scan in scans)
    is_plausible = 1 < channel_count <= MAX_CHANNELS and not any(map(CHANNEL_FILE.search, label_names))
    return channel_count if is_plausible else None


def _merge_subdirectories(
    search: SearchContext, entries_by_directory: dict[Path, list[LayoutEntry]]
) -> list[LayoutEntry]:
    """A directory with one case names it. A directory with several is a site, or one patient."""
    merged = []
    for directory, entries in entries_by_directory.items():
        cases = [entry for entry in entries if entry.scan and not entry.scan.is_auxiliary]
        examinations = [is_examination_directory(p.name) for p in search.tree.list_subdirectories(directory)]
        is_patient = len(entries_by_directory) > 1 and (
            is_patient_directory(directory.name) or (bool(examinations) and all(examinations))
        )
        for entry in entries:
            if entry.scan and len(cases) == 1 and entry is cases[0]:
                entry = _rename_entry(entry, directory.name)
            elif entry.scan:
                if not entry.name.startswith(directory.name):
                    entry = _rename_entry(entry, f"{directory.name}_{entry.name}")
                entry = (
                    replace(entry, patient=directory.name)
                    if is_patient
                    else replace(entry, site=directory.name)
                )
            merged.append(entry)
    return merged


def _rename_entry(entry: LayoutEntry, name: str) -> LayoutEntry:
    return replace(entry, name=name, scan=entry.scan and rename_scan(entry.scan, name))
