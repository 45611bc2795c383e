"""Pairing RTSTRUCT and DICOM SEG files with the series that their headers refer to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from freqseg.data.directory_layouts import SearchContext
from freqseg.io import names
from freqseg.io.formats import is_dicom
from freqseg.io.label_matching import LayoutEntry


def attach_dicom_labels(
    search: SearchContext, root: Path, entries: Sequence[LayoutEntry]
) -> list[LayoutEntry]:
    """Give each unlabelled series the label file below `root` that refers to it.

    An export holds more series than were contoured, so those without a label are dropped, with a note.
    """
    series = {index: e.scan.paths for index, e in enumerate(entries) if e.scan and e.scan.is_series}
    if all(entries[index].labels for index in series):
        return list(entries)
    used = {path for entry in entries if entry.scan for path in (*entry.scan.paths, *entry.labels)}
    other_files = [path for path in search.tree.walk_files(root) if path not in used and is_dicom(path)]
    labels = _pair_labels(search, other_files, series) if other_files else {}
    if not labels:
        return list(entries)

    attached, unlabelled = [], []
    dicom_labels = set(other_files)
    for index, entry in enumerate(entries):
        if index in labels and not entry.labels:
            attached.append(_attach_labels(entry, labels[index]))
        elif index in series and not entry.labels:
            unlabelled.append(entry.name)
        elif entry.scan or not dicom_labels.issuperset(entry.labels):
            search.unused_paths += labels.get(index, ())
            attached.append(entry)
    if unlabelled:
        search.notes.append(
            f"These series have no RTSTRUCT or SEG, and are not used: {names.format_names(unlabelled)}."
        )
    if len({entry.site for entry in attached}) == len(attached):  # Those directories were cases, not sites.
        attached = [replace(entry, site=None) for entry in attached]
    return attached


def _attach_labels(entry: LayoutEntry, paths: Sequence[Path]) -> LayoutEntry:
    problem = (
        f"Several label files refer to the series in {entry.location}: {names.format_names(paths)}. "
        "Keep one, or select one in a CSV."
    )
    return replace(entry, labels=tuple(paths), problem=problem if len(paths) > 1 else "")


def _pair_labels(
    search: SearchContext, files: Sequence[Path], series: Mapping[int, Sequence[Path]]
) -> dict[int, list[Path]]:
    """Return the label files among `files` for each series: by reference, or else by frame of reference."""
    from freqseg.io.dicom_pairing import SeriesIndex, read_label_references  # Imports pydicom, which is slow.

    references = {
        path: label_references for path in files if (label_references := read_label_references(path))
    }
    index = SeriesIndex(series if references else {})
    candidates = {
        path: _select_nearest(path, index.find_referenced(references[path]), series) for path in references
    }
    referenced = {key for keys in candidates.values() for key in keys}
    labels: dict[int, list[Path]] = {}
    unpaired, indirect = [], []
    for path, keys in candidates.items():
        if not keys:
            keys = _select_nearest(path, index.find_in_frame_of_reference(references[path]), series)
            if references[path].series_uids or references[path].instance_uids:  # Its own series is absent.
                keys = [] if referenced.intersection(keys) else keys
                indirect += [path] if len(keys) == 1 else []
        if len(keys) == 1:
            labels.setdefault(keys[0], []).append(path)
        elif keys:
            search.problems.append(
                f"{path} fits the series of each of {names.format_names(series[k][0] for k in keys)}. "
                "Put the right series in a directory of its own, and pair it with its label in a CSV."
            )
        else:
            unpaired.append(path)
    for paths, message in (
        (unpaired, "These label files refer to no series that is used"),
        (indirect, "These label files name a series that is absent, and are paired by frame of reference"),
    ):
        if paths:
            search.notes.append(f"{message}: {names.format_names(paths)}.")
    return labels


def _select_nearest(label: Path, keys: Sequence[int], series: Mapping[int, Sequence[Path]]) -> list[int]:
    """Of series in different case directories, to which an anonymiser gave equal UIDs, keep the label's."""
    nearby = ([key for key in keys if series[key][0].is_relative_to(parent)] for parent in label.parents)
    return next(filter(None, nearby), list(keys))
