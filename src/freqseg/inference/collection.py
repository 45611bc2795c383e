"""`freqseg.collect`: a data set of the masks that were edited since `predict` wrote them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from freqseg import io
from freqseg.data.matching import match_classes
from freqseg.errors import FreqsegError, emit_warning
from freqseg.inference.corrections import CurrentMask, MaskDirectory, create_label_table
from freqseg.inference.digests import compute_scan_digest, compute_scan_stat_digest
from freqseg.io.dataset_json import get_sidecar_path, write_dataset_metadata
from freqseg.io.directories import is_prediction_directory
from freqseg.io.manifest import is_manifest, read_manifest
from freqseg.io.names import format_names, get_stem, make_absolute
from freqseg.io.scans import read_scan_frames
from freqseg.io.writing import write_image

type StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Corrections:
    """The data set at `path`, and the names of its cases. `train` accepts it in place of the path."""

    path: Path
    cases: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.path)


def collect(masks: StrPath, scans: StrPath | Sequence[StrPath], out: StrPath) -> Corrections:
    """Write the CSV file `out`, which lists each corrected mask in `masks` with its scan.

    The class names go in `<out>.dataset.json`. A file that `train` could not read as it is, such as a mask
    that a viewer renumbered, is converted into the directory `<out>-files`.

    Args:
        masks: A directory that `predict` wrote. It is not modified.
        scans: Files, directories, DICOM series or a CSV. Scans are recognised by their voxels.
    """
    inputs = [Path(scans)] if isinstance(scans, str | os.PathLike) else [Path(path) for path in scans]
    masks, out = Path(masks), Path(out)
    _validate_paths(masks, inputs, out)
    directory = MaskDirectory(masks)
    corrections = _list_corrections(directory)
    scans_by_mask = _match_scans(directory, inputs, [current.mask for current in corrections])
    if missing := [current.file for current in corrections if current.mask not in scans_by_mask]:
        message = (
            f"{format_names(inputs)} does not hold the scans of these corrected masks: "
            f"{format_names(missing, 10)}. Give the scans that were predicted, with their voxels unchanged."
        )
        if not scans_by_mask:
            raise FreqsegError(message)
        emit_warning(message)
    corrections = [current for current in corrections if current.mask in scans_by_mask]

    # Each mask may have given another value to a class that the user added.
    tables = [create_label_table(c.file, directory.read_mask(c.mask, c.file).classes) for c in corrections]
    match = match_classes(tables)
    if match.problems:
        raise FreqsegError(match.problems[0])
    class_values = match.labels.class_values
    model_names = [directory.manifest.classes.get(current.mask, class_values) for current in corrections]
    if added_names := [name for name in class_values if any(name not in names for names in model_names)]:
        emit_warning(
            f"The corrections have classes that the model did not predict: {format_names(added_names)}. "
            "Training takes them as absent wherever they are not drawn."
        )
    _, channel_names = _get_channels(directory, corrections[0].mask)
    write_dataset_metadata(get_sidecar_path(out), class_values, channel_names)
    rows, patients, files_path = [], _read_patients(inputs), _get_files_path(out)
    has_equal_file_counts = len({1 if s.is_series else len(s.paths) for s in scans_by_mask.values()}) == 1
    for current, merge in zip(corrections, match.merges, strict=True):
        scan, label_path = scans_by_mask[current.mask], masks / current.file
        content = directory.read_mask(current.mask, current.file)
        if content.is_converted or merge:
            label_path = files_path / "labels" / current.mask
            io.write_mask(io.remap_values(content.frames[0], merge), io.read_scan(scan), label_path)
        image_paths = _list_image_paths(scan)
        if not image_paths or (len(image_paths) > 1 and not has_equal_file_counts):
            image_paths = [files_path / "images" / f"{get_stem(Path(current.mask))}.nii.gz"]
            write_image(io.read_scan(scan), image_paths[0])
        columns = ["image"] if len(image_paths) == 1 else [f"image_{i}" for i in range(len(image_paths))]
        paths = dict(zip([*columns, "label"], [*image_paths, label_path], strict=True))
        rows.append({column: _format_path(path, out) for column, path in paths.items()})
        if all(other.paths in patients for other in scans_by_mask.values()):
            rows[-1]["patient"] = patients[scan.paths]
    io.write_csv(out, rows)
    return Corrections(out, tuple(get_stem(Path(current.mask)) for current in corrections))


def _validate_paths(masks: Path, inputs: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() != ".csv":
        raise FreqsegError(f"{out} is not the name of a CSV file. End it in .csv.")
    if not is_prediction_directory(masks):
        raise FreqsegError(
            f"`predict` did not write {masks}, so its edits are unknown. Give the output directory of "
            "`predict` first, with its hidden files, and the scans second."
        )
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise FreqsegError(f"{out} is an input. Choose another name with -o.")
    for path in (out, _get_files_path(out)):
        if path.exists() and not get_sidecar_path(out).exists():
            raise FreqsegError(f"{path} exists, and `collect` did not write it. Choose another name with -o.")


def _get_files_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}-files")


def _list_corrections(directory: MaskDirectory) -> list[CurrentMask]:
    """Return the edited masks that training can read, and warn about the others."""
    if directory.unmatched_files:
        emit_warning(
            f"Left out, for being named like no mask: {format_names(directory.unmatched_files)}. "
            "Give a correction the name of its mask, in any format."
        )
    corrections = []
    for current in sorted(directory.list_current_masks(), key=lambda current: current.mask):
        for message in current.warnings:
            emit_warning(message)
        if current.measurement.is_edited and len(current.measurement.volumes) > 1:
            emit_warning(f"{current.file} is left out, because training does not read time series.")
        elif current.measurement.is_edited and not current.measurement.error:
            corrections.append(current)
    if not corrections:
        raise FreqsegError(
            f"{directory.path} has no edited mask to collect. Save each correction over its mask, or beside "
            "it under the same name."
        )
    return corrections


def _get_channels(directory: MaskDirectory, mask: str) -> tuple[int, tuple[str, ...]]:
    record = directory.manifest.predictions.get(mask)
    return (record.channel_count, record.channel_names) if record else (1, ())


def _match_scans(
    directory: MaskDirectory, inputs: Sequence[Path], masks: Sequence[str]
) -> dict[str, io.Scan]:
    """Return the scan of each of `masks` that `inputs` hold, decoding as few scans as possible."""
    manifest, (channel_count, channel_names) = directory.manifest, _get_channels(directory, masks[0])
    exclude = [directory.path, *(directory.path / file for file in manifest.files)]
    scans = io.find_scans(inputs, channel_count, exclude=exclude, channel_names=channel_names)
    known_digests = {
        r.stat_digest: manifest.sources[m] for m, r in manifest.predictions.items() if r.stat_digest
    }
    by_name = {scan.output_name: scan for scan in scans}
    matches = {mask: by_name[mask] for mask in masks if manifest.sources[mask] is None and mask in by_name}
    if matches:
        emit_warning(f"Version 0.1.0 wrote {format_names(matches)}, so their scans are matched by name.")
    pending = {mask: digest for mask in masks if (digest := manifest.sources[mask])}
    scans.sort(key=lambda scan: scan.output_name not in pending)
    for scan, scan_digest in _iterate_digests(scans, known_digests) if pending else ():
        for mask in [mask for mask, digest in pending.items() if digest == scan_digest]:
            matches[mask] = scan
            del pending[mask]
        if not pending:
            break
    return matches


def _iterate_digests(
    scans: Sequence[io.Scan], known_digests: Mapping[str, str | None]
) -> Iterator[tuple[io.Scan, str]]:
    for scan in scans:
        with suppress(FreqsegError):  # A scan that cannot be read has no mask.
            known_digest = known_digests.get(compute_scan_stat_digest(scan) or "")
            yield scan, known_digest or compute_scan_digest(read_scan_frames(scan))


def _list_image_paths(scan: io.Scan) -> Sequence[Path]:
    """Return the cells that name `scan` in a CSV. There are none for a series that shares its directory."""
    if not scan.is_series or len(scan.paths) == 1:
        return scan.paths
    with suppress(FreqsegError):
        listed = replace(scan, paths=(scan.paths[0].parent,), is_series=False)
        if compute_scan_digest([io.read_scan(listed)]) == compute_scan_digest([io.read_scan(scan)]):
            return listed.paths
    return ()


def _read_patients(inputs: Sequence[Path]) -> dict[tuple[Path, ...], str]:
    rows = [row for path in inputs if is_manifest(path) for row in read_manifest(path).rows]
    return {row.images: row.patient for row in rows if row.patient}


def _format_path(path: Path, out: Path) -> str:
    """Return `path` relative to the CSV, unless `..` would cross a symbolic link or a drive."""
    path, directory = make_absolute(path), make_absolute(out.parent)
    if path.drive != directory.drive or not (
        path.is_relative_to(directory) or directory == directory.resolve()
    ):
        return path.as_posix()
    text = path.relative_to(directory, walk_up=True).as_posix()
    return text if text[0].isalnum() or text[0] == "." else f"./{text}"  # `write_csv` would escape a formula.
