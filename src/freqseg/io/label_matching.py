"""Assigning label files to scans by name: one label map, several mask files, or a mask for each structure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from freqseg.io import names
from freqseg.io.formats import is_dicom
from freqseg.io.manifest import SplitName
from freqseg.io.scan_grouping import create_scan
from freqseg.io.scans import Scan

_NUMBERED_MASK = re.compile(r"(.+?)[-_ ]?\d+")
# A suffix that marks a version or a rater of one label, and so not a structure.
_VERSION = re.compile(
    r"(?:rater|reader|observer|annotator|expert|user|radiologist|doctor|version|v|r|a|segment|class|roi)?\d*"
    r"|(?:rater|reader|observer|annotator|expert)\w+|\d(?:st|nd|rd|th)\w*|[a-z]"
    r"|(?:final|original|corrected|edited|revised|consensus|staple|auto|old|new|copy|backup)\d*"
)
# Structures that anatomy numbers, so that `rib_1` and `rib_2` are classes rather than instances.
_NUMBERED_ANATOMY = re.compile(r"vertebra|rib(?!o)|disc|tooth|teeth|level|station|(?<=.)segment|^[ctls]\d+$")
# Channels are recognised by these words alone: any other file could be a mask, which would leak the label.
_SEQUENCE = re.compile(
    r"(?<![a-z])(?:t[12][a-z]{0,4}|flair|pdw?|adc|dwi|dti|fa|hbv|b\d+|swi|dce|ktrans|mprage|mp2rage|stir|mra"
    r"|ct|cta|ctres|ncct|cect|cbct|mr|mri|pet|pt$|suv|spect|cbf|cbv|mtt|tmax|ttp|water|fat|(?:in|opp|out)[-_]?phase"
    r"|(?:pre|post)(?:contrast)?|native|arterial|venous|portal|delayed|dapi|red|green|blue)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class LayoutEntry:
    """A scan and its label files, as a layout lists them. Either may be missing.

    Attributes:
        structure_names: If each of `labels` is the binary mask of one class, the class names.
        channel_names: The sequence in each of the scan's files, if the file names state it.
        patient: The patient, if the layout has a column or a directory for it.
        has_stated_patient: Whether `patient` is an ID that holds across data sets.
        problem: Why the entry cannot be used, if it cannot.
    """

    name: str
    scan: Scan | None
    labels: tuple[Path, ...] = ()
    structure_names: tuple[str, ...] = ()
    channel_names: tuple[str, ...] = ()
    patient: str = ""
    has_stated_patient: bool = False
    site: str | None = None
    split: SplitName | None = None
    problem: str = ""

    @property
    def location(self) -> Path:
        """The path that identifies the entry in a message."""
        if self.scan is None:
            return self.labels[0]
        return self.scan.paths[0].parent if self.scan.is_series else self.scan.paths[0]


def is_sequence_name(name: str, channel_names: Sequence[str]) -> bool:
    """Whether `name` is one of `channel_names`, or starts with a known sequence or modality."""
    return bool(_SEQUENCE.match(name)) or names.normalize_name(name) in map(
        names.normalize_name, channel_names
    )


def is_generic_scan_name(name: str) -> bool:
    """Whether all of `name` is a sequence, a modality or a word such as `image`, and so names no case."""
    return bool(_SEQUENCE.fullmatch(name)) or not names.get_case_key(name)


def name_files(files: Sequence[Path]) -> dict[Path, str]:
    return {path: names.get_stem(path) for path in files}


def match_scans(
    scans: Sequence[Scan],
    labels: Mapping[Path, str],
    channel_names: Sequence[str] = (),
    *,
    may_be_one_case: bool = False,
) -> list[LayoutEntry]:
    """Like `match_labels`, after merging the scans that are sequences of one case (`a_t1`, `a_t2`)."""
    entries = [LayoutEntry(scan.name, scan) for scan in scans]
    if labels:
        entries = _merge_sequences(entries, labels, channel_names, may_be_one_case)
    return match_labels(entries, labels, may_be_one_case=may_be_one_case)


def match_labels(
    entries: Sequence[LayoutEntry], labels: Mapping[Path, str], *, may_be_one_case: bool = False
) -> list[LayoutEntry]:
    """Return `entries` with their label files, followed by an entry for each file that matches none.

    Args:
        labels: The name of each label file.
        may_be_one_case: Whether a sole entry also gets the files that do not carry its name.
    """
    paths = list(labels)
    pairs = names.match_names([entry.name for entry in entries], list(labels.values()))
    matched = [replace(e, labels=(paths[pairs[i]],)) if i in pairs else e for i, e in enumerate(entries)]
    by_label_name = {labels[paths[j]].casefold(): i for i, j in pairs.items()}
    by_case_key = {names.get_case_key(e.name): i for i, e in enumerate(entries) if i not in pairs}
    if may_be_one_case and len(entries) == 1 and not pairs:
        by_case_key[""] = 0
    elif len(entries) > 1:
        by_case_key.pop("", None)

    suffixes: dict[int, dict[Path, str]] = {}
    unmatched = []
    for path in (paths[j] for j in sorted(set(range(len(paths))) - set(pairs.values()))):
        name = labels[path]
        numbered = _NUMBERED_MASK.fullmatch(name.casefold())
        if numbered and numbered[1] in by_label_name and re.search(r"masks?$", numbered[1]):
            index = by_label_name[numbered[1]]
            matched[index] = replace(matched[index], labels=(*matched[index].labels, path))
        elif not is_dicom(path) and (split_name := _split_label_name(name, by_case_key)):
            suffixes.setdefault(split_name[0], {})[path] = split_name[1]
        else:
            unmatched.append(LayoutEntry(name, None, (path,)))
    for index, files in suffixes.items():
        matched[index] = assign_structures(matched[index], files)
    return matched + unmatched


def assign_structures(entry: LayoutEntry, files: Mapping[Path, str]) -> LayoutEntry:
    """Give `entry` its label files. Each has the part of its name that does not identify the case."""
    keys = [names.normalize_name(name) for name in files.values()]
    has_versions = any(_VERSION.fullmatch(key) for key in keys)
    if len(files) == 1 and (has_versions or next(iter(files)).name.lower().endswith(".seg.nrrd")):
        return replace(entry, labels=tuple(files))
    is_numbered = len(files) > 1 and len({key.rstrip("0123456789") for key in keys}) == 1
    has_instances = is_numbered and not _NUMBERED_ANATOMY.search(keys[0])
    if has_versions or has_instances or len(set(keys)) < len(keys):
        problem = (
            f"{entry.name} has several labels: {names.format_names(files)}. If they are raters or versions, "
            "keep one, or select one in a CSV. If they are classes, name each file after its class."
        )
        return replace(entry, labels=tuple(files), problem=problem)
    return replace(entry, labels=tuple(files), structure_names=tuple(files.values()))


def _split_label_name(name: str, by_case_key: Mapping[str, int]) -> tuple[int, str] | None:
    """Split `case1_mask_liver` into the index of `case1` and "liver"."""
    name = names.strip_extension(names.strip_label_words(name))
    for prefix in (name, *names.list_prefixes(name), ""):
        if (key := names.get_case_key(prefix)) in by_case_key and (key or prefix in ("", name)):
            suffix = name[len(prefix) :].strip("-_. ")
            # `case1_frame02` is the label of another image, and so is `case2` beside the scan `case1`.
            is_other_image = re.fullmatch(names.PART_PATTERN, suffix.casefold()) or any(
                case_key and re.sub(r"\d+", "0", case_key) == re.sub(r"\d+", "0", suffix.casefold())
                for case_key in (by_case_key if not prefix else ())
            )
            return None if is_other_image else (by_case_key[key], suffix)
    return None


def _merge_sequences(
    entries: Sequence[LayoutEntry],
    labels: Mapping[Path, str],
    declared_names: Sequence[str],
    may_be_one_case: bool,
) -> list[LayoutEntry]:
    """Merge the unpaired entries whose names are a label's case followed by a sequence name."""
    pairs = names.match_names([entry.name for entry in entries], list(labels.values()))
    if len(pairs) == len(entries):
        return list(entries)
    label_keys = {names.get_case_key(name) for name in labels.values()}
    case_keys = label_keys | {prefix for key in label_keys for prefix in names.list_prefixes(key)}
    case_keys -= {names.get_case_key(entries[index].name) for index in pairs}
    declared_keys = [names.normalize_name(name) for name in declared_names]

    cases: dict[str, dict[int, str]] = {}
    for index, entry in enumerate(entries):
        if index in pairs or not entry.scan or entry.scan.is_series or len(entry.scan.paths) > 1:
            continue
        prefixes = [*names.list_prefixes(entry.name), ""]
        candidates = [prefix for prefix in prefixes if prefix and prefix.casefold() in case_keys]
        for prefix in candidates or (prefixes if may_be_one_case and not pairs else ()):
            suffix = entry.name[len(prefix) :].strip("-_. ")
            if is_sequence_name(suffix, declared_names):
                cases.setdefault(prefix, {})[index] = suffix
                break

    merged: list[LayoutEntry | None] = list(entries)
    for prefix, suffixes in cases.items():
        if len(suffixes) == 1 and prefix.casefold() not in case_keys:
            continue
        keys = {index: names.normalize_name(suffix) for index, suffix in suffixes.items()}
        order = declared_keys if sorted(keys.values()) == sorted(declared_keys) else sorted(keys.values())
        indices = sorted(keys, key=lambda index: order.index(keys[index]))
        paths = [entries[index].location for index in indices]
        name = prefix or names.make_absolute(paths[0].parent).name
        scan = create_scan(name, paths, len(paths) if len(paths) > 1 else len(declared_names) or None)
        for index in indices:
            merged[index] = None
        merged[min(indices)] = LayoutEntry(
            name, scan, channel_names=tuple(suffixes[index] for index in indices)
        )
    return [entry for entry in merged if entry]
