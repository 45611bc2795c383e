"""Grouping files into scans (DICOM slices by series, channel files by case), and naming the scans."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from freqseg.io.formats import get_mask_extension, is_dicom
from freqseg.io.names import get_stem, group_by, list_prefixes, make_absolute, normalize_name
from freqseg.io.reading import is_rgb_image
from freqseg.io.scans import Scan

CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")


def group_files(files: Sequence[Path], channel_count: int | None) -> list[Scan]:
    """Group files into scans. With `channel_count` above 1, `a_0000` and `a_0001` are channels of `a`."""
    by_is_dicom = group_by(files, is_dicom)
    scans = []
    for directory, paths in group_by(by_is_dicom.get(True, ()), lambda path: path.parent).items():
        scans += _group_series(directory, paths, channel_count)

    def get_case(path: Path) -> tuple[Path, str]:
        match = CHANNEL_FILE.fullmatch(get_stem(path))
        return (path.parent, match[1]) if match and (channel_count or 1) > 1 else (path, "")

    for (_, name), paths in group_by(by_is_dicom.get(False, ()), get_case).items():
        is_numbered = len(paths) > 1 and all(
            int(get_stem(path)[-4:]) < (channel_count or 1) for path in paths
        )
        if is_numbered and not is_rgb_image(paths[0]):
            scans.append(create_scan(name, sorted(paths), channel_count))
        else:
            scans += [create_scan(get_stem(path), [path], channel_count) for path in paths]
    return scans


def group_named_channels(
    scans: Sequence[Scan], channel_names: Sequence[str], directory: Path | None = None
) -> list[Scan]:
    """Merge the scans `a_t1` and `a_t2` into one scan `a`, in the order of `channel_names`.

    The files of one scan must be in one directory, unless all `scans` are below the given `directory`.
    """
    indices = {normalize_name(name): index for index, name in enumerate(channel_names)}
    if len(indices) < max(2, len(channel_names)):
        return list(scans)
    others = []
    cases: dict[tuple[Path, str], list[tuple[int, Scan]]] = {}
    for scan in scans:
        prefixes = ["", *reversed(list_prefixes(scan.name))]  # Longest suffix first: `post_t1` before `t1`.
        prefix = next((p for p in prefixes if normalize_name(scan.name[len(p) :]) in indices), None)
        if prefix is None or scan.is_series or len(scan.paths) > 1:
            others.append(scan)
        else:
            index = indices[normalize_name(scan.name[len(prefix) :])]
            cases.setdefault((directory or scan.paths[0].parent, prefix), []).append((index, scan))
    for (parent, prefix), channels in cases.items():
        if len(dict(channels)) == len(channels):
            paths = [scan.paths[0] for _, scan in sorted(dict(channels).items())]
            others.append(create_scan(prefix or make_absolute(parent).name, paths, len(indices)))
        else:
            others += [scan for _, scan in channels]
    return others


def create_scan(name: str, paths: Sequence[Path], channel_count: int | None) -> Scan:
    """Create a scan from one file for each channel."""
    return Scan(name, tuple(paths), name + get_mask_extension(paths[0]), channel_count)


def create_listed_scan(paths: Sequence[Path], channel_count: int | None) -> Scan:
    """Create a scan from the paths in a manifest or a dataset.json."""
    if len(paths) > 1:
        return create_scan(get_stem(paths[0]).removesuffix("_0000"), paths, len(paths))
    return create_scan(get_stem(make_absolute(paths[0])), paths, channel_count)


def rename_scan(scan: Scan, name: str) -> Scan:
    return replace(scan, name=name, output_name=name + scan.output_name[len(scan.name) :])


def make_names_unique(scans: Sequence[Scan]) -> list[Scan]:
    """Prefix scans of equal name with the directory in which they differ, or else append a number."""
    scans = list(scans)

    def find_collisions() -> list[list[int]]:
        groups = group_by(range(len(scans)), lambda index: scans[index].name.casefold())
        return [indices for indices in groups.values() if len(indices) > 1]

    for indices in find_collisions():
        parents = [make_absolute(scans[index].paths[0]).parent.parts[::-1] for index in indices]
        if prefixes := next((names for names in zip(*parents, strict=False) if len(set(names)) > 1), None):
            for index, prefix in zip(indices, prefixes, strict=True):
                scans[index] = rename_scan(scans[index], f"{prefix.strip('/')}_{scans[index].name}")
    used_names = {scan.name.casefold() for scan in scans}
    for indices in find_collisions():
        numbered_names = (f"{scans[indices[1]].name}_{number}" for number in count(2))
        for index in indices[1:]:
            name = next(name for name in numbered_names if name.casefold() not in used_names)
            used_names.add(name.casefold())
            scans[index] = rename_scan(scans[index], name)
    return scans


def _group_series(directory: Path, paths: Sequence[Path], channel_count: int | None) -> list[Scan]:
    from freqseg.io.dicom_series import find_series  # Importing pydicom would slow down every start.

    all_series = find_series(paths)
    scans = []
    for series in all_series:
        name = make_absolute(directory).name
        if len(series.paths) == 1:
            name = get_stem(series.paths[0])
        elif len(all_series) > 1:
            name += f"_series{'' if series.number is None else series.number}"
        name += series.suffix
        output_name = name + (".png" if series.is_raster_image else ".nii.gz")
        scans.append(
            Scan(
                name,
                series.paths,
                output_name,
                channel_count,
                is_series=True,
                notes=series.notes,
                is_auxiliary=series.is_auxiliary,
            )
        )
    return scans
