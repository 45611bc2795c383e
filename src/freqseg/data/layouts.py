"""A data set's cases, from the entries of its layout: checked for consistency, named and given patients."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from freqseg.data.cases import Case, Dataset
from freqseg.data.discovery import discover_entries
from freqseg.data.patients import assign_patients, infer_patients
from freqseg.errors import FreqsegError
from freqseg.io import Scan, names
from freqseg.io.label_matching import LayoutEntry
from freqseg.io.reading import is_rgb_image
from freqseg.io.scan_grouping import make_names_unique, rename_scan

_LAYOUT_HINT = (
    "Give a directory with images/ and labels/, a Decathlon or nnU-Net directory, a directory of files such "
    "as case1.nii.gz and case1_seg.nii.gz, or a CSV with the columns image and label. If a case has one file "
    'for each channel, list the files\' suffixes in a dataset.json, as in {"channel_names": ["t1", "t2"]}.'
)
_MIN_CASES_FOR_PATTERN = 3


def find_dataset(
    path: str | PathLike[str],
    *,
    labelled: bool = True,
    merge: Mapping[int, int] | None = None,
    labels: str | PathLike[str] | None = None,
) -> Dataset:
    """List the cases of a directory or a CSV. Unpaired files become `problems`, for `check_dataset`.

    Args:
        path: The data set's directory, its `dataset.json`, or a CSV.
        labelled: Whether every scan must have a label. Labels that exist are found either way.
        merge: Label values to read as another value: `{2: 1}` makes 1 and 2 one class.
        labels: The directory of the labels, relative to the data set, instead of the one in its layout.
    """
    label_directory = Path(labels) if labels else None
    discovery = discover_entries(Path(path), requires_labels=labelled, label_directory=label_directory)
    declared, merge = discovery.declared, merge or {}
    channel_names = declared.channel_names or _select_channel_names(discovery.entries)
    problems, entries = list(discovery.problems), []
    for entry in discovery.entries:
        if problem := _check_entry(entry, labelled, channel_names):
            problems.append(problem)
        else:
            entries.append(entry)
    if not entries:
        heading = f"Found no {'labelled ' * labelled}scans in {path}. {_LAYOUT_HINT}"
        if any(e.scan and e.location.with_suffix(".json").is_file() for e in discovery.entries[:10]):
            heading += " If the JSON files beside the images hold polygons, export them as PNG masks."
        raise FreqsegError("\n- ".join([heading, *problems[:10], *discovery.notes]))
    notes = [*discovery.notes, *_describe_conventions(entries)]
    return Dataset(
        discovery.root,
        _create_cases(entries, merge),
        label_names={value: name for value, name in declared.label_names.items() if value not in merge},
        channel_names=channel_names,
        ignore_label=declared.ignore_label,
        problems=(*problems, *_check_label_conventions(entries)),
        notes=tuple(notes),
        merged_values=frozenset(merge.values()),
        regions=declared.regions,
    )


def _select_channel_names(entries: Sequence[LayoutEntry]) -> tuple[str, ...]:
    """Return the most common set of sequence files, if any case has several."""
    counts = Counter(entry.channel_names for entry in entries if len(entry.channel_names) > 1)
    return counts.most_common(1)[0][0] if counts else ()


def _check_entry(entry: LayoutEntry, requires_label: bool, channel_names: Sequence[str]) -> str:
    if entry.problem:
        return entry.problem
    if entry.scan is None:
        return (
            f"{entry.location} has no image, or its image has another label too. "
            "Give it an image of the same name, or remove it."
        )
    if requires_label and not entry.labels:
        return f"{entry.location} has no label. Give it one of the same name, or remove it."
    actual, expected = (list(map(names.normalize_name, n)) for n in (entry.channel_names, channel_names))
    if actual and max(len(actual), len(expected)) > 1 and actual != expected:
        return (
            f"{entry.name} has files for the channels {', '.join(entry.channel_names)}, but the data set has "
            f"{', '.join(channel_names)}. Give every case one file for each channel, ending in its name."
        )
    return ""


def _check_label_conventions(entries: Sequence[LayoutEntry]) -> list[str]:
    """Find label files whose names, taken over the whole data set, do not mean what they seemed to."""
    structured = [entry for entry in entries if entry.structure_names]
    unstructured = [entry for entry in entries if entry.labels and not entry.structure_names]
    if structured and unstructured:
        return [
            f"{structured[0].labels[0]} is named like one class's mask, and {unstructured[0].labels[0]} "
            "like a map of all classes. Name the labels of every case by one convention."
        ]
    name_counts = Counter(names.normalize_name(name) for e in structured for name in e.structure_names)
    if len(structured) >= _MIN_CASES_FOR_PATTERN and max(name_counts.values()) == 1:
        return [
            f"Masks such as {structured[0].labels[0]} are named differently per case, so their names are "
            "not classes. Name each file after its class, or merge each case's masks into one label map."
        ]
    if len(unstructured) >= _MIN_CASES_FOR_PATTERN and all(len(entry.labels) > 1 for entry in unstructured):
        return [
            f"Every case has several masks, as in {names.format_names(unstructured[0].labels)}. If they are "
            "raters or versions, keep one. If they are classes, name each file after its class. If they are "
            "parts of one class, merge them."
        ]
    return []


def _describe_conventions(entries: Sequence[LayoutEntry]) -> list[str]:
    notes = []
    if structure_names := dict.fromkeys(name for entry in entries for name in entry.structure_names):
        notes.append(f"Each mask file is read as one class: {names.format_names(structure_names, 10)}.")
    if combined := [entry.name for entry in entries if len(entry.labels) > 1 and not entry.structure_names]:
        notes.append(f"The mask files of each of these cases are combined: {names.format_names(combined)}.")
    if channel_names := _select_channel_names(entries):
        notes.append(f"The files of each case are read as its channels: {', '.join(channel_names)}.")
    return notes


def _normalize_scans(scans: Sequence[Scan]) -> list[Scan]:
    if all(scan.name.endswith("_0000") for scan in scans):
        scans = [rename_scan(scan, scan.name.removesuffix("_0000")) for scan in scans]
    # A greyscale image among RGB ones, such as a blank tile, is read with three channels too.
    if any(not scan.channels and len(scan.paths) == 1 and is_rgb_image(scan.paths[0]) for scan in scans):
        scans = [replace(scan, channels=3) for scan in scans]
    return list(scans)


def _create_cases(entries: Sequence[LayoutEntry], merge: Mapping[int, int]) -> tuple[Case, ...]:
    scans = _normalize_scans([entry.scan for entry in entries if entry.scan])
    directories = [scan.paths[0].absolute().parent for scan in scans]
    common_directory = Path(os.path.commonpath(directories))
    relative_directories = [directory.relative_to(common_directory) for directory in directories]
    patients = assign_patients([scan.name for scan in scans], relative_directories)
    if any(entry.patient and not entry.has_stated_patient for entry in entries):
        # Directory names follow the same conventions as file names: `p01_ED/` and `p01_ES/`.
        patients = infer_patients([e.patient or p for e, p in zip(entries, patients, strict=True)])
    scope = os.path.realpath(common_directory)
    return tuple(
        Case(
            scan.name,
            scan,
            label=entry.labels[0] if entry.labels else None,
            patient=entry.patient if entry.has_stated_patient else patient,
            site=entry.site,
            merge=tuple(merge.items()),
            patient_scope="" if entry.has_stated_patient else scope,
            split=entry.split,
            extra_labels=entry.labels[1:],
            structure_names=entry.structure_names,
        )
        for entry, scan, patient in zip(entries, make_names_unique(scans), patients, strict=True)
    )
