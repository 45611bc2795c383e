"""The output directory of `predict`: naming, locking and replacing files without losing any.

A scan's files are written to a staging directory. Its previous files are then deleted, the new digests are
journalled, and the new files are moved in. After a kill at any point, every file present is therefore in the
manifest and belongs to the mask of the same name.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.inference.corrections import MaskDirectory
from freqseg.inference.digests import compute_file_digest
from freqseg.inference.manifest import MANIFEST_FILE, OutputManifest, TrustRow
from freqseg.io.names import get_stem
from freqseg.io.reading import read_file

TRUST_FILE = "trust.csv"
VOLUMES_FILE = "volumes.csv"
LABELS_FILE = "labels.csv"
REPORT_FILE = "report.html"
LOCK_FILE = ".freqseg-masks.lock"
STAGING_DIRECTORY = ".freqseg-staging"
BACKUP_DIRECTORY = "replaced"
MAX_NAME_BYTES = 255

type OutputKind = Literal["mask", "probabilities", "dicom_seg", "rtstruct"]


class OutputName(NamedTuple):
    """A case name, and the extension of its mask."""

    case: str
    extension: str

    @classmethod
    def from_scan(cls, scan: io.Scan) -> OutputName:
        return cls(scan.name, scan.output_name.removeprefix(scan.name))

    @property
    def mask(self) -> str:
        return self.case + self.extension

    @property
    def files(self) -> dict[OutputKind, str]:
        """Every file that can belong to this mask, relative to the output directory."""
        float_extension = ".tif" if self.extension.lower() == ".png" else self.extension
        return {
            "mask": self.mask,
            "probabilities": f"probabilities/{self.case}{float_extension}",
            "dicom_seg": f"dicom-seg/{self.case}.dcm",
            "rtstruct": f"rtstruct/{self.case}.dcm",
        }

    def append_digest(self, digest: str) -> OutputName:
        suffix, case = f"_{digest[:8]}", self.case
        while len(os.fsencode(case + suffix + self.extension)) > MAX_NAME_BYTES:
            case = case[:-1]
        return OutputName(case + suffix, self.extension)


class OutputDirectory:
    """Created by `open_output_directory`. With `overwrite`, the user's files are replaced like any other."""

    def __init__(self, path: Path, overwrite: bool, warn: Callable[[str], None]) -> None:
        self.path, self.staging_path = path, path / STAGING_DIRECTORY
        self.masks = MaskDirectory(path)
        self.manifest = self.masks.manifest
        self._overwrite, self._warn = overwrite, warn
        self._masks_by_case: dict[str, list[str]] = defaultdict(list)
        for mask in self.manifest.sources:
            self._masks_by_case[get_stem(Path(mask)).casefold()].append(mask)
        self._masks_by_stat = {record.stat_digest: mask for mask, record in self.manifest.predictions.items()}

    def validate_outputs(self, scans: Sequence[io.Scan], inputs: Sequence[Path]) -> None:
        """Raise if an output would replace an input, or a file in a directory that holds no predictions."""
        input_paths = (*inputs, *(path for scan in scans for path in scan.paths))
        input_ids = {_get_file_id(path) for path in input_paths if path.exists()}
        files = [file for scan in scans for file in OutputName.from_scan(scan).files.values()]
        is_protected = not self._overwrite and not (self.path / MANIFEST_FILE).exists()
        for path in (self.path / file for file in (*files, TRUST_FILE, VOLUMES_FILE, LABELS_FILE)):
            if not path.exists():
                continue
            if _get_file_id(path) in input_ids:
                raise FreqsegError(
                    f"{path} is an input, and an output would replace it. Choose another directory with -o."
                )
            if is_protected and path.name not in (VOLUMES_FILE, LABELS_FILE):  # Those are backed up instead.
                raise FreqsegError(
                    f"{path} exists, and `predict` did not write it. Choose another directory with -o."
                )

    def find_name(self, stat_digest: str | None) -> OutputName | None:
        """Return the name of the mask of a scan whose files are unchanged since an earlier call."""
        mask = self._masks_by_stat.get(stat_digest) if stat_digest else None
        if mask is None or self.manifest.predictions[mask].stat_digest != stat_digest:
            return None
        case = get_stem(Path(mask))
        return OutputName(case, mask.removeprefix(case))

    def choose_name(self, name: OutputName, scan_digest: str, image: io.Image) -> OutputName:
        """Return `name`, with the scan's digest appended if a mask of another scan already has that name."""
        unique_name = name.append_digest(scan_digest)
        for candidate in (unique_name, name):
            if self.manifest.sources.get(candidate.mask) == scan_digest and self._has_mask(candidate.mask):
                return candidate
        masks = self._masks_by_case[name.case.casefold()]
        is_taken = any(self._is_mask_of_other_scan(mask, scan_digest, image) for mask in masks)
        return unique_name if is_taken or len(os.fsencode(name.mask)) > MAX_NAME_BYTES else name

    def _is_mask_of_other_scan(self, mask: str, scan_digest: str, image: io.Image) -> bool:
        if not self._has_mask(mask):
            return False
        if (source := self.manifest.sources[mask]) is not None:
            return source != scan_digest
        try:
            previous = read_file(self.path / mask)
        except FreqsegError:
            return True
        return previous.spatial_shape != image.spatial_shape or (
            previous.has_position and not np.allclose(previous.affine, image.affine, atol=1e-2)
        )

    def find_edited_files(self, name: OutputName) -> list[Path]:
        """Return the files of `name` that must not be replaced, because the user wrote or changed them."""
        corrections = [] if self._overwrite else self.masks.list_corrections(name.mask)
        return [self.path / file for file in (*filter(self._is_protected, name.files.values()), *corrections)]

    def is_finished(self, name: OutputName, settings_digest: str) -> bool:
        """Whether all files of `name` exist, and were predicted with these settings."""
        record = self.manifest.predictions.get(name.mask)
        if self._overwrite or record is None or record.settings_digest != settings_digest:
            return False
        return all(map(self._has_file, (name.mask, *record.further_files)))

    def _is_protected(self, file: str) -> bool:
        if self._overwrite or not self._has_file(file):
            return False
        return self.manifest.files.get(file) != self.masks.get_file_digest(file)

    def _has_mask(self, mask: str) -> bool:
        return self._has_file(mask) or bool(self.masks.list_corrections(mask))

    def _has_file(self, file: str) -> bool:
        return (self.path / file).is_file()

    @contextmanager
    def stage_files(self, name: OutputName) -> Iterator[None]:
        """On exit, delete any staged files of `name` that were not committed."""
        try:
            yield
        finally:
            for file in name.files.values():
                with suppress(OSError):
                    (self.staging_path / file).unlink()

    def commit_prediction(self, name: OutputName, update: OutputManifest) -> None:
        """Replace all files of `name` with those in the staging directory, and journal `update` with them."""
        files = list(name.files.values())
        update.files = digests = self._compute_staged_digests(files)
        is_unverified = self.manifest.sources.get(name.mask, "") is None
        if (
            is_unverified
            and self._has_file(name.mask)
            and self.manifest.files.get(name.mask) != digests[name.mask]
        ):
            for file in filter(self._has_file, files):
                self._back_up_file(file, "Version 0.1.0 did not record which scan it belongs to")
        self._replace_files(files, update)
        self._masks_by_case[name.case.casefold()].append(name.mask)

    def set_failure(self, name: OutputName, row: TrustRow | None) -> None:
        """Record that the scan of `name` has failed or, if `row` is None, that it no longer does."""
        self.manifest.trust.pop(f"failed/{name.mask}", None)
        if row is not None:
            self.manifest.trust[f"failed/{name.mask}"] = row

    def commit_summary(self, file: str) -> bool:
        """Move in a staged file that describes the whole directory. Returns whether its content is new."""
        digests = self._compute_staged_digests([file])
        if self._has_file(file) and self.masks.get_file_digest(file) == digests[file]:
            self.manifest.files.update(digests)
            return False
        if self._is_protected(file):
            self._back_up_file(file, "It was edited, or `predict` did not write it")
        self._replace_files([file], OutputManifest(files=digests))
        return True

    def remove_summary(self, file: str) -> None:
        """Delete `file`, if it is as `predict` wrote it."""
        if self._has_file(file) and self.manifest.files.get(file) == self.masks.get_file_digest(file):
            self._replace_files([file], OutputManifest())

    def _compute_staged_digests(self, files: Sequence[str]) -> dict[str, str]:
        paths = {file: self.staging_path / file for file in files}
        return {file: compute_file_digest(path) for file, path in paths.items() if path.is_file()}

    def _replace_files(self, files: Sequence[str], update: OutputManifest) -> None:
        # The mask is deleted last and moved in first, so that no other file exists without it.
        for file in filter(self._has_file, reversed(files)):
            if file in update.files:
                shutil.copymode(self.path / file, self.staging_path / file)
            (self.path / file).unlink()
            self.manifest.files.pop(file, None)
        self.manifest.append_update(self.path, update)
        for file in update.files:
            (self.path / file).parent.mkdir(exist_ok=True)
            (self.staging_path / file).move(self.path / file)

    def _back_up_file(self, file: str, reason: str) -> None:
        path = self.path / file
        backup_path = self.path / BACKUP_DIRECTORY / compute_file_digest(path)[:8] / file
        backup_path.parent.mkdir(parents=True, exist_ok=True)
        path.move(backup_path)
        self._warn(f"Moved {path} to {backup_path}. {reason}.")


@contextmanager
def open_output_directory(
    path: Path, overwrite: bool, warn: Callable[[str], None]
) -> Iterator[OutputDirectory]:
    """Lock `path`, waiting for any other process that writes to it, and save its manifest on exit."""
    lock = FileLock(path / LOCK_FILE)
    with explain_write_error(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            warn(f"Another process is predicting into {path}. Waiting for it to finish.")
            lock.acquire()
    try:
        with explain_write_error(path):
            directory = OutputDirectory(path, overwrite, warn)
            with suppress(FileNotFoundError):
                shutil.rmtree(directory.staging_path)
        try:
            yield directory
        finally:
            with explain_write_error(path):
                if directory.manifest.files:
                    directory.manifest.save(path)
            shutil.rmtree(directory.staging_path, ignore_errors=True)
    finally:
        lock.release()


@contextmanager
def explain_write_error(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FreqsegError(
            f"Cannot write {error.filename or directory}: {error.strerror or error}. Check the free space "
            "and the permissions, and that no other program has it open."
        ) from error


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return an identifier that is the same for every link to a file and every spelling of its name."""
    status = path.stat()
    return status.st_dev, status.st_ino
