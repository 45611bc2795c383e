"""Discovery of the scans in the files, directories and manifests that a user names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from freqseg.errors import FreqsegError
from freqseg.io import names
from freqseg.io.dataset_json import read_dataset_metadata
from freqseg.io.directories import DirectoryTree
from freqseg.io.formats import FORMAT_NAMES, is_dicom, resolve_header_path
from freqseg.io.label_matching import LayoutEntry, is_sequence_name, match_scans, name_files
from freqseg.io.manifest import is_manifest, read_manifest
from freqseg.io.scan_grouping import (
    create_listed_scan,
    group_files,
    group_named_channels,
    make_names_unique,
    rename_scan,
)
from freqseg.io.scans import Scan

_IMAGE_DIRECTORY_PRECEDENCE = ("images", "imagests", *names.IMAGE_DIRECTORIES)


class NoScansError(FreqsegError):
    """Every input is a directory or a manifest without scans."""


def find_scans(
    inputs: Sequence[Path],
    channels: int = 1,
    *,
    exclude: Sequence[Path] = (),
    channel_names: Sequence[str] = (),
) -> list[Scan]:
    """Return the scans in files, directories and manifests, each once and with a unique output name.

    Args:
        channels: The channel count. Above 1, the files `case_0000`, `case_0001` and so on are one scan.
        exclude: Files and directories to skip while searching. Paths in `inputs` are never skipped.
        channel_names: The order of channels. With these, `case_t1` and `case_t2` are one scan too.
    """
    inputs = list(dict.fromkeys(map(Path, inputs)))
    for path in inputs:
        if not path.exists():
            raise FreqsegError(f"{path} does not exist. Check the path.")
    files = list(
        dict.fromkeys(resolve_header_path(p) for p in inputs if not p.is_dir() and not is_manifest(p))
    )
    scans = group_named_channels(group_files(files, channels), channel_names)
    notes = []
    for path in inputs:
        if is_manifest(path):
            scans += (listed_scans := _read_manifest_scans(path, channels))
            if not listed_scans:
                notes.append(f"{path} lists no scans. Add a row for each below the header.")
        elif path.is_dir():
            finder = ScanFinder(DirectoryTree(exclude), channels, channel_names, merges_named_channels=True)
            directory_scans = finder.find_all(path)
            if not directory_scans:
                notes.append(f"{path} holds no scans. Give {FORMAT_NAMES} files.")
            scans += directory_scans
            notes += finder.notes
    if files and not scans:
        raise FreqsegError(f"{files[0]} is a DICOM file that holds no scan. Give the images of the series.")
    if notes and not scans:
        raise NoScansError(" ".join(notes))
    by_files = {tuple(path.parent.resolve() / path.name for path in scan.paths): scan for scan in scans}
    scans = _apply_declared_channel_order(list(by_files.values()), channel_names)
    if auxiliary := find_auxiliary_scans(scans):
        notes.append(describe_auxiliary_scans(auxiliary))
        scans = [scan for scan in scans if not scan.is_auxiliary]
    if notes:
        scans[0] = replace(scans[0], notes=(*notes, *scans[0].notes))
    return make_names_unique(scans)


def find_auxiliary_scans(scans: Sequence[Scan]) -> list[Scan]:
    """Return the localisers and screen captures, unless `scans` holds nothing else."""
    auxiliary = [scan for scan in scans if scan.is_auxiliary]
    return auxiliary if len(auxiliary) < len(scans) else []


def describe_auxiliary_scans(scans: Sequence[Scan]) -> str:
    directories = dict.fromkeys(scan.paths[0].parent for scan in scans)
    return f"Localisers and screen captures were skipped: {names.format_names(directories)}."


@dataclass
class ScanFinder:
    """Finds the scans below a directory, and tells them from the labels beside them.

    Attributes:
        merges_named_channels: Whether `case_t1` and `case_t2` are merged by `channel_names` alone.
    """

    tree: DirectoryTree
    channel_count: int | None = None
    channel_names: Sequence[str] = ()
    merges_named_channels: bool = False
    _skipped_directories: list[Path] = field(default_factory=list, init=False)
    _contents: dict[Path, tuple[list[Scan], list[LayoutEntry]]] = field(default_factory=dict, init=False)

    @property
    def notes(self) -> list[str]:
        reasons = {
            "they hold predicted masks": self.tree.prediction_directories,
            "their files are named like the images beside them": self._skipped_directories,
        }
        return [
            f"These directories were skipped, because {reason}: {names.format_names(dict.fromkeys(paths))}."
            for reason, paths in reasons.items()
            if paths
        ]

    def read_directory(self, directory: Path) -> tuple[list[Scan], list[LayoutEntry]]:
        """Return a directory's own scans, and their entries if labels lie beside them."""
        if directory not in self._contents:
            files = self.tree.list_files(directory)
            labels = _select_label_files(files)
            scans = group_files([path for path in files if path not in labels], self.channel_count)
            candidates = scans
            if labels and not scans:  # A label may lie beside the directory of its series.
                candidates = self._find_below(directory, series_only=True)
            entries = match_scans(candidates, labels, self.channel_names, may_be_one_case=True)
            if not any(entry.scan and entry.labels for entry in entries):
                # No file pairs up, so a word such as `seg` in a name means nothing.
                scans, entries = group_files(files, self.channel_count) if labels else scans, []
            if self.merges_named_channels:
                scans = group_named_channels(scans, self.channel_names)
            self._contents[directory] = scans, entries
        return self._contents[directory]

    def find_all(self, directory: Path) -> list[Scan]:
        """Return the scans in a directory and all its subdirectories."""
        return self.read_directory(directory)[0] + self._find_below(directory)

    def find_top_level(self, directory: Path) -> list[Scan]:
        """Like `find_all`, but of the subdirectories beside a directory's own scans only DICOM series."""
        scans = self.read_directory(directory)[0]
        return scans + self._find_below(directory, series_only=bool(scans))

    def _find_below(self, directory: Path, *, series_only: bool = False) -> list[Scan]:
        subdirectories = [
            path
            for path in self.tree.list_unvisited_subdirectories(directory)
            if path.name.lower() not in names.LABEL_DIRECTORIES and not path.name.lower().startswith("labels")
        ]

        def find(path: Path) -> list[Scan]:
            return [scan for scan in self.find_all(path) if scan.is_series or not series_only]

        by_name = {path.name.lower(): path for path in subdirectories}
        image_directories = [
            by_name[name] for name in dict.fromkeys(_IMAGE_DIRECTORY_PRECEDENCE) if name in by_name
        ]
        image_directory, images = next(
            ((p, scans) for p in image_directories if (scans := find(p))), (None, [])
        )
        # A data set's training images are searched only if it has no others.
        below = {p: find(p) for p in subdirectories if p != image_directory and p.name.lower() != "imagestr"}
        for path, scans in list(below.items()):
            if images and scans and _is_derived_directory(path, scans, images):
                self._skipped_directories.append(path)
                del below[path]

        images += self._pop_sequence_directories(directory, below)
        name_counts = Counter(scan.name for scans in below.values() for scan in scans)
        for path, scans in below.items():
            # A directory for each case names its scan better than `DICOM/` or `imaging.nii.gz` does.
            primary = [scan for scan in scans if not scan.is_auxiliary]
            if len(primary) == 1 and (primary[0].is_series or name_counts[primary[0].name] > 1):
                scans = [rename_scan(scan, path.name) if scan is primary[0] else scan for scan in scans]
            images += scans
        return images

    def _pop_sequence_directories(self, directory: Path, below: dict[Path, list[Scan]]) -> list[Scan]:
        """Remove `t1/a` and `t2/a` from `below`, and return them as `a_t1` and `a_t2`, or merged."""
        paths = [path for path in below if below[path] and is_sequence_name(path.name, self.channel_names)]
        if (
            (self.merges_named_channels and len(self.channel_names) < 2)
            or len(paths) < 2
            or any(s.is_series for p in paths for s in below[p])
        ):
            return []
        if not set.intersection(*({scan.name for scan in below[path]} for path in paths)):
            return []
        scans = [rename_scan(scan, f"{scan.name}_{path.name}") for path in paths for scan in below.pop(path)]
        return (
            group_named_channels(scans, self.channel_names, directory)
            if self.merges_named_channels
            else scans
        )


def _is_derived_directory(directory: Path, scans: Sequence[Scan], images: Sequence[Scan]) -> bool:
    """Whether a sibling of `images/` holds files about those images, such as masks or overlays."""
    pairs = names.match_names([scan.name for scan in scans], [scan.name for scan in images])
    return 2 * len(pairs) > len(scans) or names.has_label_word(directory.name)


def _select_label_files(files: Sequence[Path]) -> dict[Path, str]:
    """Return the files named like labels: `a_mask`, `mask_a`, or `a_mask_liver` if there is a file `a`."""
    file_names = name_files(files)
    stems = {name.casefold() for name in file_names.values()}

    def is_label(name: str) -> bool:
        return names.has_label_word(name) and (
            names.is_label_name(name) or not stems.isdisjoint(names.list_prefixes(name.casefold()))
        )

    return {path: name for path, name in file_names.items() if is_label(name) and not is_dicom(path)}


def _read_manifest_scans(path: Path, channel_count: int) -> list[Scan]:
    rows = read_manifest(path).rows
    for row in rows:
        if "image" in row.empty_columns:
            raise FreqsegError(
                f"{path}, line {row.line_number}: no image. Fill in the cell, or remove the row."
            )
    return [create_listed_scan(row.images, channel_count) for row in rows]


def _apply_declared_channel_order(scans: list[Scan], channel_names: Sequence[str]) -> list[Scan]:
    """Reorder channel files if the dataset.json beside them lists `channel_names` in another order."""
    expected = [names.normalize_name(name) for name in channel_names]
    if len(set(expected)) < max(2, len(expected)):
        return scans
    reordered = []
    for directory, members in names.group_by(scans, lambda scan: scan.paths[0].parent).items():
        candidates = (parent / "dataset.json" for parent in (directory, directory.resolve().parent))
        path = next(filter(Path.is_file, candidates), None)
        declared = (
            [names.normalize_name(name) for name in read_dataset_metadata(path).channel_names] if path else []
        )
        for scan in members:
            if declared != expected and sorted(declared) == sorted(expected):
                if len(scan.paths) == 1 or scan.is_series:
                    raise FreqsegError(
                        f"{path} lists the channels in another order than the model's, "
                        f"{', '.join(channel_names)}. Save {scan.paths[0]} in that order, or as one file for "
                        "each channel."
                    )
                if len(scan.paths) == len(expected) and names.get_stem(scan.paths[0]).endswith("_0000"):
                    scan = replace(scan, paths=tuple(scan.paths[declared.index(key)] for key in expected))
            reordered.append(scan)
    return reordered
