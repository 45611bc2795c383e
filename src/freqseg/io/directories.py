"""Listing directories for discovery, without exclusions, predictions, previews and symbolic link cycles."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from freqseg.io.formats import get_extension, is_dicom
from freqseg.io.names import EXPLICIT_LABEL_DIRECTORIES, get_stem, list_directory

MANIFEST_FILE = ".freqseg-masks.json"  # `predict` writes these two in its output directory.
JOURNAL_FILE = ".freqseg-masks.journal"
_LABELME_PREVIEW = "label_viz"


def is_prediction_directory(directory: Path) -> bool:
    return os.path.isfile(directory / MANIFEST_FILE)  # noqa: PTH113


class DirectoryTree:
    """A cached view of the file system for one search.

    Attributes:
        prediction_directories: The subdirectories that were skipped because `predict` wrote them.
    """

    def __init__(self, exclude: Iterable[Path] = ()) -> None:
        exclude = list(exclude)
        self._excluded_directories = {os.path.realpath(path) for path in exclude if path.is_dir()}
        self._excluded_files = {(os.path.realpath(path.parent), path.name) for path in exclude}
        self._listings: dict[Path, tuple[list[Path], list[Path]]] = {}
        self._first_paths: dict[str, Path] = {}
        self.prediction_directories: list[Path] = []

    def list_files(self, directory: Path) -> list[Path]:
        """Return the image files, including DICOM files without an extension."""
        return self._list(directory)[0]

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return self._list(directory)[1]

    def list_unvisited_subdirectories(self, directory: Path) -> list[Path]:
        """Return the subdirectories, without those that this method already returned under another path."""
        subdirectories = self.list_subdirectories(directory)
        for path in sorted(subdirectories, key=Path.is_symlink):
            self._first_paths.setdefault(os.path.realpath(path), path)
        return [path for path in subdirectories if self._first_paths[os.path.realpath(path)] == path]

    def find_subdirectory(self, directory: Path, names: Sequence[str]) -> Path | None:
        """Return the subdirectory with the first of the lower-case `names` that exists, in any case."""
        by_name = {path.name.lower(): path for path in self.list_subdirectories(directory)}
        return next((by_name[name] for name in names if name in by_name), None)

    def walk_files(self, directory: Path) -> Iterator[Path]:
        yield from self.list_files(directory)
        for subdirectory in self.list_unvisited_subdirectories(directory):
            yield from self.walk_files(subdirectory)

    def _list(self, directory: Path) -> tuple[list[Path], list[Path]]:
        if directory not in self._listings:
            files, subdirectories = self._listings[directory] = [], []
            real_directory = os.path.realpath(directory)
            for path in list_directory(directory):
                if path.is_dir():
                    if self._is_searchable(path):
                        subdirectories.append(path)
                elif (
                    get_stem(path) == _LABELME_PREVIEW or (real_directory, path.name) in self._excluded_files
                ):
                    continue
                elif get_extension(path) or is_dicom(path):
                    files.append(path)
        return self._listings[directory]

    def _is_searchable(self, directory: Path) -> bool:
        real_path = os.path.realpath(directory)
        if real_path in self._excluded_directories:
            return False
        # Predictions that the user has corrected and put in `labels` are labels.
        if is_prediction_directory(directory) and directory.name.lower() not in EXPLICIT_LABEL_DIRECTORIES:
            self.prediction_directories.append(directory)
            return False
        return not directory.is_symlink() or not any(
            Path(os.path.realpath(parent)).is_relative_to(real_path) for parent in directory.parents
        )
