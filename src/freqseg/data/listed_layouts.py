"""Data sets that list their cases: in a manifest (CSV), or in a dataset.json."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from freqseg.data.directory_layouts import SearchContext
from freqseg.errors import FreqsegError
from freqseg.io import names
from freqseg.io.dataset_json import DatasetMetadata
from freqseg.io.formats import is_dicom
from freqseg.io.label_matching import LayoutEntry, assign_structures
from freqseg.io.manifest import ManifestRow, read_manifest, resolve_listed_path
from freqseg.io.scan_grouping import create_listed_scan


def list_declared_entries(search: SearchContext, path: Path, declared: DatasetMetadata) -> list[LayoutEntry]:
    channel_count = search.finder.channel_count
    entries, absent_names = [], []
    for image_texts, label_text in declared.entries:
        images = [resolve_listed_path(path, text) for text in image_texts]
        label = resolve_listed_path(path, label_text)
        if len(images) == 1 and not images[0].exists():  # nnU-Net v1 lists a case without channel numbers.
            case_name = names.get_stem(images[0])
            extension = images[0].name[len(case_name) :]
            numbered = [
                images[0].with_name(f"{case_name}_{i:04}{extension}") for i in range(channel_count or 1)
            ]
            images = numbered if numbered[0].exists() else images
        if images[0].exists() or label.exists():
            scan = create_listed_scan(images, channel_count)
            entries.append(
                LayoutEntry(scan.name, scan, (label,) if search.requires_labels or label.exists() else ())
            )
        else:
            absent_names.append(images[0].name)
    if absent_names:
        search.notes.append(f"{path} lists cases that do not exist: {names.format_names(absent_names)}.")
    listed = {label for entry in entries for label in entry.labels}
    directories = {label.parent for label in listed if label.parent.name.lower() in names.LABEL_DIRECTORIES}
    files = {
        file for directory in directories if directory.is_dir() for file in names.list_image_files(directory)
    }
    if unlisted := sorted(files - listed):
        search.notes.append(
            f"{path} does not list these labels, so they are not used: {names.format_names(unlisted)}."
        )
    return entries


def list_manifest_entries(search: SearchContext, path: Path) -> list[LayoutEntry]:
    manifest = read_manifest(path)
    if search.requires_labels and not manifest.label_headings:
        raise FreqsegError(f"{path} has no column named label. Add one, with the path of each image's mask.")
    if search.selects_labels and len(manifest.label_headings) > 1:
        raise FreqsegError(
            f"{path} has several label columns: {', '.join(manifest.label_headings)}. If they are raters or "
            "versions, keep one. If they are classes, put each case's masks in one directory, named after "
            "their classes, and give that directory as the label."
        )
    if manifest.unused_headings:
        search.notes.append(
            f"These columns of {path} are not used: {', '.join(manifest.unused_headings)}. "
            "The columns that are read are image, label, patient, site and split."
        )
    search.problems += _find_patient_conflicts(path, manifest.rows)

    entries, incomplete_test_lines = [], []
    first_lines: dict[tuple[Path, ...], int] = {}
    for row in manifest.rows:
        location = f"{path}, line {row.line_number}"
        problem = _check_row(row, search.requires_labels)
        if problem and row.split == "test" and "patient" not in row.empty_columns:
            incomplete_test_lines.append(row.line_number)  # Training does not need these files.
        elif problem:
            search.problems.append(f"{location}: {problem}")
        elif (first_line := first_lines.setdefault(row.images, row.line_number)) != row.line_number:
            search.problems.append(f"{location}: the same image as on line {first_line}. Remove one row.")
        else:
            entries.append(_create_entry(row, search.finder.channel_count))
    if incomplete_test_lines:
        search.notes.append(
            f"The test rows of {path} on lines {names.format_names(incomplete_test_lines)} lack an image or "
            "a label, and are not used."
        )
    return entries


def _check_row(row: ManifestRow, requires_labels: bool) -> str:
    if empty_columns := [role for role in row.empty_columns if role != "label" or requires_labels]:
        return f"no {' or '.join(empty_columns)}. Fill in every cell, or remove the row."
    if missing := [str(path) for path in (*row.images, row.label) if path and not path.exists()]:
        return f"cannot find {' or '.join(missing)}. Paths are relative to the CSV's directory."
    return ""


def _create_entry(row: ManifestRow, channel_count: int | None) -> LayoutEntry:
    scan = create_listed_scan(row.images, channel_count)
    patient = row.patient or row.specimen
    entry = LayoutEntry(
        scan.name, scan, patient=patient, has_stated_patient=bool(row.patient), site=row.site, split=row.split
    )
    if row.label and row.label.is_dir():
        masks = [path for path in names.list_image_files(row.label) if not is_dicom(path)]
        if masks:
            return assign_structures(
                entry, {path: names.strip_label_words(names.get_stem(path)) for path in masks}
            )
    return replace(entry, labels=(row.label,) if row.label else ())


def _find_patient_conflicts(path: Path, rows: Sequence[ManifestRow]) -> list[str]:
    """Describe each stated patient with rows in two partitions, by line number rather than by ID."""
    conflicts = []
    for patient_rows in names.group_by(
        (row for row in rows if row.patient), lambda row: row.patient
    ).values():
        lines = {row.split or "train": row.line_number for row in reversed(patient_rows)}
        if len(lines) > 1:
            partitions = " and ".join(f"{split} (line {line})" for split, line in reversed(lines.items()))
            conflicts.append(f"{path}: one patient is in {partitions}. Give all rows of a patient one split.")
    return conflicts
