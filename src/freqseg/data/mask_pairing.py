"""Pairing predicted masks with their references. Either side may be a file, a directory or a manifest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from freqseg.data.directory_layouts import TRAINING_DIRECTORIES, name_label_files
from freqseg.data.discovery import discover_entries
from freqseg.errors import FreqsegError
from freqseg.io import Scan, find_scans, names
from freqseg.io.directories import DirectoryTree, is_prediction_directory
from freqseg.io.formats import FORMAT_NAMES, is_dicom, resolve_header_path
from freqseg.io.label_matching import LayoutEntry, assign_structures, match_labels
from freqseg.io.manifest import is_manifest
from freqseg.io.scan_discovery import ScanFinder
from freqseg.io.scan_grouping import make_names_unique

_PARTITIONS = (*TRAINING_DIRECTORIES, "val", "valid", "validation", "test", "testing", "labelsts")


@dataclass(frozen=True)
class LabelFiles:
    """The label files of one case. `structure_names` is as in `Case`; `patient` is a stated ID, or empty."""

    paths: tuple[Path, ...]
    structure_names: tuple[str, ...] = ()
    scan: Scan | None = None
    patient: str = ""
    site: str | None = None


@dataclass(frozen=True)
class MaskPair:
    name: str
    predicted: LabelFiles
    reference: LabelFiles

    @property
    def source_paths(self) -> list[Path]:
        sides = self.predicted, self.reference
        return [path for side in sides for path in (*side.paths, *(side.scan.paths[:1] if side.scan else ()))]


@dataclass(frozen=True)
class MaskPairing:
    """The pairs, and the names of the references and of the predictions that have no counterpart."""

    pairs: list[MaskPair]
    missing_predictions: tuple[str, ...] = ()
    missing_references: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _MaskSet:
    """One reading of `source` as labelled entries."""

    source: Path
    entries: list[LayoutEntry]
    notes: Sequence[str] = ()


def pair_masks(predicted: Path, reference: Path) -> MaskPairing:
    """Pair masks by case name. Of a data set's partitions, the one that matches most predictions is used."""
    for path in (predicted, reference):
        if not path.exists():
            raise FreqsegError(f"{path} does not exist. Check the path.")
    if _is_mask_file(predicted) and _is_mask_file(reference):
        entry, reference_entry = _create_file_entry(predicted), _create_file_entry(reference)
        return MaskPairing([_create_pair(entry, reference_entry, allows_same_file=True)])

    predictions = _select_predictions(predicted)
    exclude = [predicted] if predicted.is_dir() else []
    mask_sets = list(_list_mask_sets(reference, [entry.name for entry in predictions], exclude))
    if not mask_sets:
        is_nested = predicted.resolve().is_relative_to(reference.resolve())
        besides = f" besides the predictions in {predicted}" if is_nested else ""
        raise FreqsegError(f"{reference} holds no masks{besides}. Give a directory of {FORMAT_NAMES} files.")
    references, indices = _select_references(predictions, mask_sets)
    if not indices:
        raise FreqsegError(
            f"No mask in {predicted} ({names.format_names(entry.name for entry in predictions)}) is named "
            f"like a case in {reference} ({names.format_names(entry.name for entry in references.entries)}). "
            "Give each prediction the name of its reference."
        )
    paired = set(indices.values())
    # Predictions for a manifest's test rows are complete without its training rows.
    splits = {references.entries[j].split for j in paired}
    missing_predictions = [
        e.name for j, e in enumerate(references.entries) if j not in paired and e.split in splits
    ]
    is_same_path = predicted.samefile(reference)  # Then the comparison with itself is deliberate.
    return MaskPairing(
        [
            _create_pair(predictions[i], references.entries[j], allows_same_file=is_same_path)
            for i, j in sorted(indices.items())
        ],
        () if _is_mask_file(predicted) else tuple(missing_predictions),
        tuple(entry.name for i, entry in enumerate(predictions) if i not in indices),
        tuple(references.notes),
    )


def _is_mask_file(path: Path) -> bool:
    return not path.is_dir() and not is_manifest(path) and path.suffix.lower() != ".json"


def _create_file_entry(path: Path) -> LayoutEntry:
    path = resolve_header_path(path)
    return LayoutEntry(names.get_stem(path), None, (path,))


def _create_pair(predicted: LayoutEntry, reference: LayoutEntry, *, allows_same_file: bool) -> MaskPair:
    if problem := predicted.problem or reference.problem:
        raise FreqsegError(problem)
    for path in () if allows_same_file else predicted.labels:
        if path.exists() and any(other.exists() and path.samefile(other) for other in reference.labels):
            raise FreqsegError(
                f"{path} is both the prediction and the reference of {predicted.name}. "
                "Give the predicted masks first, and the reference labels second."
            )
    predicted_files, reference_files = (
        LabelFiles(e.labels, e.structure_names, e.scan, e.patient if e.has_stated_patient else "", e.site)
        for e in (predicted, reference)
    )
    return MaskPair(predicted.name, predicted_files, reference_files)


def _select_predictions(path: Path) -> list[LayoutEntry]:
    """Return a directory's own masks or, if it has none, the labels of the data set that it holds."""
    files = names.list_image_files(path) if path.is_dir() else []
    if files and not any(map(is_dicom, files)):
        entries = [] if is_prediction_directory(path) else ScanFinder(DirectoryTree()).read_directory(path)[1]
        return [entry for entry in entries if entry.labels] or list(map(_create_file_entry, files))
    mask_set = next(_list_mask_sets(path, [], []), None)
    if mask_set is None:
        raise FreqsegError(f"{path} holds no masks. Give a directory of {FORMAT_NAMES} files.")
    return mask_set.entries


def _list_mask_sets(path: Path, case_names: Sequence[str], exclude: Sequence[Path]) -> Iterator[_MaskSet]:
    """Yield the labels of the data set at `path`, or else its plain masks; then those of its partitions."""
    if _is_mask_file(path):
        yield _MaskSet(path, [_create_file_entry(path)])
        return
    tree = DirectoryTree(exclude)
    labelled = []
    if not is_prediction_directory(path):
        discovery = discover_entries(path, requires_labels=False, exclude=exclude)
        if discovery.problems:
            raise FreqsegError("\n- ".join([f"Cannot list the masks in {path}:", *discovery.problems[:10]]))
        labelled = _make_entry_names_unique([entry for entry in discovery.entries if entry.labels])
        if labelled:
            yield _MaskSet(path, labelled, discovery.notes if is_manifest(path) else ())
    if not path.is_dir():
        return
    if not labelled and (entries := _list_plain_masks(tree, path, case_names)):
        yield _MaskSet(path, entries)
    for subdirectory in tree.list_subdirectories(path):
        if subdirectory.name.lower() in _PARTITIONS:
            yield from _list_mask_sets(subdirectory, case_names, exclude)


def _list_plain_masks(tree: DirectoryTree, directory: Path, case_names: Sequence[str]) -> list[LayoutEntry]:
    """List masks that have no images beside them: as files, or in a subdirectory for each case."""
    if tree.find_subdirectory(directory, (*names.IMAGE_DIRECTORIES, "imagests")):
        return []
    labels = name_label_files(tree, directory, case_names)
    if not tree.list_files(directory):
        subdirectories = [p for p in tree.list_subdirectories(directory) if p.name.lower() not in _PARTITIONS]
        # Elsewhere than in a label directory, a file that is not named like a label is an image.
        is_label_directory = not case_names or names.has_label_word(names.make_absolute(directory).name)
        files = {
            path: [
                f
                for f in names.list_image_files(path)
                if is_label_directory or names.is_label_name(names.get_stem(f))
            ]
            for path in subdirectories
        }
        if not case_names or names.match_names(case_names, [path.name for path in subdirectories]):
            return [_create_directory_entry(path, masks) for path, masks in files.items() if masks]
        labels = {
            path: labels[path] if is_label_directory else names.get_stem(path)
            for masks in files.values()
            for path in masks
        }
    entries = match_labels([LayoutEntry(name, None) for name in case_names], labels)
    return [entry for entry in entries if entry.labels]


def _create_directory_entry(directory: Path, masks: Sequence[Path]) -> LayoutEntry:
    suffixes = {
        path: names.strip_label_words(names.get_stem(path).removeprefix(directory.name)) for path in masks
    }
    return assign_structures(LayoutEntry(directory.name, None), suffixes)


def _make_entry_names_unique(entries: Sequence[LayoutEntry]) -> list[LayoutEntry]:
    scans = [entry.scan or Scan(entry.name, entry.labels, entry.name) for entry in entries]
    return [
        replace(entry, name=scan.name) for entry, scan in zip(entries, make_names_unique(scans), strict=True)
    ]


def _select_references(
    predictions: Sequence[LayoutEntry], mask_sets: Sequence[_MaskSet]
) -> tuple[_MaskSet, dict[int, int]]:
    """Return the mask set with the most matches, and each matched prediction's index in it."""
    matches = [(mask_set, _match_entries(predictions, mask_set)) for mask_set in mask_sets]
    best_set, best_indices = max(matches, key=lambda match: len(match[1]))
    best_files = {i: best_set.entries[j].labels for i, j in best_indices.items()}
    for mask_set, indices in matches:
        files = {i: mask_set.entries[j].labels for i, j in indices.items()}
        if len(files) == len(best_files) and files != best_files:
            directories = [next(iter(paths.values()))[0].parent for paths in (best_files, files)]
            raise FreqsegError(
                f"The predictions match the labels in {directories[0]} and in {directories[1]} equally well. "
                "Give the directory of the right ones as the reference."
            )
    return best_set, best_indices


def _match_entries(predictions: Sequence[LayoutEntry], references: _MaskSet) -> dict[int, int]:
    """Match by case name, by label file name, or by the name that `predict` gives the case's scan."""
    entries = references.entries
    predicted_names = [entry.name for entry in predictions]
    best = names.match_names(predicted_names, [entry.name for entry in entries])
    if len(best) < min(len(predictions), len(entries)):
        aliases = [[names.get_stem(entry.labels[0]) for entry in entries]]
        if any(entry.scan for entry in entries):
            aliases.append([names.get_stem(entry.location) for entry in entries])
            aliases.append([entry.location.parent.name for entry in entries])
        if references.source.is_dir() and any(entry.scan for entry in entries):
            output_names = {
                path: scan.name for scan in find_scans([references.source]) for path in scan.paths
            }
            aliases.insert(
                0, [output_names.get(e.scan.paths[0], e.name) if e.scan else e.name for e in entries]
            )
        best = max([best, *(names.match_names(predicted_names, alias) for alias in aliases)], key=len)
    return best
