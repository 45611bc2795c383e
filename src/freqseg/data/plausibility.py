"""Rules for label values that do not mean what they appear to: edges, instances, an inverted background.

A value that the user named, in `dataset.json`, in the file or with `--map`, is never rejected here.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from statistics import fmean, pstdev

from freqseg import io
from freqseg.data.instances import has_instance_numbering
from freqseg.data.labels import LabelSpec
from freqseg.data.mapping import get_class_key
from freqseg.data.mask_statistics import MaskStatistics
from freqseg.data.matching import ClassMatch
from freqseg.io.colours import is_colour
from freqseg.io.names import format_names

_MIN_MASK_FRACTION = 0.9  # of the masks, for a property of "every" mask


@dataclass
class Findings:
    """`problems` stop a command, and `notes` are shown as warnings."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def extend(self, other: Findings | ClassMatch) -> None:
        self.problems += other.problems
        self.notes += other.notes


def resolve_edge_levels(
    masks: Sequence[MaskStatistics], named_values: Collection[int], findings: Findings
) -> dict[int, int]:
    """Return the mapping that thresholds interpolated binary masks. Several classes cannot be recovered."""
    mask_counts = Counter(value for mask in masks for value in mask.values)
    edge_counts = Counter(value for mask in masks for value in mask.edge_levels)
    levels = {v for v, count in edge_counts.items() if 2 * count >= mask_counts[v] and v not in named_values}
    if not levels:
        return {}
    low, high = min(mask_counts), max(mask_counts)
    example = next(mask.path for mask in masks if mask.edge_levels & levels)
    description = (
        f"{example} and other masks have the values {_format_values(levels)} only along edges, "
        "so they were resized with interpolation"
    )
    if mask_counts.keys() - levels - {low, high, 1} or is_colour(high):
        findings.problems.append(
            f"{description}, and the classes there cannot be recovered. Resize the original masks by nearest "
            "neighbour."
        )
        return {}
    findings.notes.append(f"{description}. They are read as one class, thresholded halfway.")
    return {level: high if 2 * level >= low + high else low for level in levels}


def review_classes(
    masks: Sequence[MaskStatistics],
    labels: LabelSpec,
    named_values: Collection[int],
    map_prefix: str = "",
    class_values: Collection[int] = (),
) -> Findings:
    """Question the classes of `labels`, given statistics of masks that already have its values.

    Args:
        map_prefix: The side to name in a suggested `--map` option, such as "reference:".
        class_values: Further values that are known to be classes rather than instances.
    """
    findings = Findings()
    foreground = set(labels.values[1:]).intersection(value for mask in masks for value in mask.values)
    unnamed = foreground.difference(named_values, class_values)
    example = max(masks, key=lambda mask: len(mask.values)).path
    merge_advice = "read them as one class with --map '*=object'"
    if len(labels.values) > io.MAX_CLASSES:
        if labels.regions:
            advice = "Select the structures to keep, as in --map GTV=GTV --map '*=background'"
        else:
            advice = f"If they number instances, {merge_advice}. If these are images, give the labels instead"
        findings.problems.append(
            f"{example} and the other masks have {len(labels.values)} different values or overlaps in all, "
            f"above the limit of {io.MAX_CLASSES} classes. {advice}."
        )
        return findings
    if 2 * len(unnamed) > len(foreground) and has_instance_numbering(masks, foreground):
        # The number of instances varies between masks, so the same values everywhere may well be classes.
        is_certain = len({mask.values for mask in masks if len(mask.values) > 1}) > 1
        (findings.problems if is_certain else findings.notes).append(
            f"{example} appears to number instances, not classes: each of the {len(foreground)} values is "
            f"one object, with no consistent position, size or intensity. If the objects are of one kind, "
            f"{merge_advice}. If each value is a kind, name the values in a dataset.json."
        )
    if not findings.problems:
        review_foreground(masks, labels, named_values, map_prefix, findings)
    return findings


def find_dominant_value(masks: Sequence[MaskStatistics], labels: LabelSpec) -> int | None:
    """Return the class that behaves like a background, by covering the border of almost every mask."""
    candidates = {value for mask in masks for value, border in mask.border_fractions.items() if border > 0.5}
    for value in candidates.intersection(labels.values[1:]):
        is_dominant = [
            (border := mask.border_fractions.get(value, 0)) >= 0.9
            or (border > 0.7 and mask.fractions[value] > 0.5)
            for mask in masks
        ]
        if fmean(is_dominant) >= _MIN_MASK_FRACTION and any(len(mask.values) > 1 for mask in masks):
            return value
    return None


def review_foreground(
    masks: Sequence[MaskStatistics],
    labels: LabelSpec,
    named_values: Collection[int],
    map_prefix: str,
    findings: Findings,
) -> None:
    """Question a class that covers the border, or fills most of every mask."""
    names = dict(zip(labels.values, labels.names, strict=True))
    unnamed = names.keys() - set(named_values)
    background = io.describe_value(labels.values[0])
    if (value := find_dominant_value(masks, labels)) is not None:
        text = io.describe_value(value)
        remedy = f"--map {map_prefix}{text}=background --map {map_prefix}{background}=NAME"
        message = (
            f"The value {text} covers the border of {masks[0].path} and the other masks, so it may be the "
            f"background, and not {background}. If it is, say so with {remedy}, or name {text} "
            '"background" in a dataset.json.'
        )
        if value in unnamed:
            findings.problems.append(
                f"{message} If it is a class, name it with --map {text}=NAME. If it marks unlabelled voxels, "
                f"use --map {map_prefix}{text}=ignore."
            )
        else:
            findings.notes.append(f"{message} It is read as the class {names[value]}.")
        return

    candidates = {value for mask in masks for value, fraction in mask.fractions.items() if fraction > 0.5}
    for value in candidates.intersection(labels.values[1:]):
        fractions = [mask.fractions.get(value, 0) for mask in masks]
        if fmean(fraction > 0.5 for fraction in fractions) < _MIN_MASK_FRACTION:
            continue
        message = (
            f"The class {names[value]} fills {fmean(fractions):.0%} of {masks[0].path} and the other masks. "
            "Check that they are the labels, and not field-of-view masks or inverted masks."
        )
        is_constant = len(masks) >= 3 and pstdev(fractions) < 0.02 and len(labels.values) == 2
        if is_constant and value in unnamed:
            findings.problems.append(f"{message} If they are, name the class: --map {names[value]}=NAME.")
        else:
            findings.notes.append(message)

    if len(labels.values) == 2 and labels.values[1] in unnamed:
        value = labels.values[1]
        inverted = [m for m in masks if m.border_fractions.get(value, 0) > 0.99 and m.fractions[value] > 0.5]
        upright_count = sum(mask.border_fractions.get(value, 0) < 0.25 for mask in masks)
        # Tiles have every degree of border coverage, whereas two conventions give only the extremes.
        if upright_count + len(inverted) == len(masks) and (
            paths := [str(mask.path) for mask in inverted if len(mask.values) > 1]
        ):
            findings.problems.append(
                f"{format_names(paths)}: the value {names[value]} covers the whole border, where the other "
                "masks have the background. Invert these masks or, if they are right, name the class: "
                f"--map {names[value]}=NAME."
            )


def find_palette_conflicts(palettes: Mapping[Path, Mapping[int, int]]) -> Iterator[str]:
    """Image editors number the colours of each file separately."""
    first_uses: dict[int, tuple[int, Path]] = {}
    for path, palette in palettes.items():
        for value, colour in palette.items():
            other_colour, other_path = first_uses.setdefault(value, (colour, path))
            if other_colour != colour:
                yield (
                    f"{path} has the colour #{colour:06x} as value {value}, but {other_path} has the "
                    f"colour #{other_colour:06x}. If each colour is a class, save the masks as RGB. If each "
                    "value is a class, name the values in a dataset.json."
                )
                break


def review_class_names(match: ClassMatch, confirmed_names: Collection[str]) -> Findings:
    """Question classes that no file lists together, since they may be one class under two names."""
    findings = Findings()
    listings = {frozenset(keys) for keys in match.listed_classes}
    confirmed = set(map(get_class_key, confirmed_names))
    names = sorted(key for key in set().union(*listings) if isinstance(key, str))
    separate = [
        pair
        for pair in combinations(names[: io.MAX_CLASSES], 2)
        if not confirmed.issuperset(pair) and not any(listing.issuperset(pair) for listing in listings)
    ]
    for first, second in separate:
        if _is_spelling_variant(first, second):
            first, second = match.class_names[first], match.class_names[second]
            findings.problems.append(
                f"Some masks name a class '{first}' and others '{second}'. If it is one class, use --map "
                f"'{first}={second}'. If they are two, name both in a dataset.json."
            )
    if separate and not findings.problems and not any(match.unknown_classes):
        classes = match.format_classes({key for pair in separate for key in pair})
        findings.notes.append(
            f"Classes are matched by name, and only some masks name each of {classes}. A class that a mask "
            "does not name is read as absent. Merge two names of one class with --map FROM=TO."
        )
    return findings


def _is_spelling_variant(first: str, second: str) -> bool:
    """Whether inserting one letter turns one name into the other, as with `tumor` and `tumour`."""
    shorter, longer = sorted((first, second), key=len)
    return len(shorter) >= 5 and any(
        letter.isalpha() and longer[:index] + longer[index + 1 :] == shorter
        for index, letter in enumerate(longer)
    )


def _format_values(values: Collection[int]) -> str:
    return format_names([io.describe_value(value) for value in sorted(values)])
