"""Which classes to score, and whether predictions and references agree on them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from freqseg import io
from freqseg.data.label_tables import BACKGROUND, ClassTable, LabelTable, build_class_table
from freqseg.data.labels import Region
from freqseg.data.mapping import LabelMapping, get_class_key, select_rules
from freqseg.data.mask_statistics import MaskStatistics, measure_mask
from freqseg.data.matching import ClassMatch, match_classes
from freqseg.data.plausibility import (
    Findings,
    find_dominant_value,
    find_palette_conflicts,
    resolve_edge_levels,
    review_classes,
    review_foreground,
)
from freqseg.errors import FreqsegError
from freqseg.io.label_files import ClassId
from freqseg.metrics.cases import REGION_IGNORE
from freqseg.metrics.sides import SideComparison


@dataclass(frozen=True)
class MaskSummary:
    table: LabelTable
    statistics: MaskStatistics
    palette: dict[int, int]

    @classmethod
    def from_label(cls, label: io.Label, model_classes: dict[str, list[int]]) -> Self:
        """`model_classes` names the values of a mask whose file does not, background first."""
        table = LabelTable.from_label(label)
        if model_classes and not table.classes and not table.has_arbitrary_values:
            background = next(iter(model_classes.values()))[0]
            table = replace(table, classes=build_class_table(model_classes) | {background: (BACKGROUND,)})
        return cls(table, measure_mask(label.path, label.array, table.values), dict(label.palette))


@dataclass(frozen=True)
class ClassOptions:
    """What the user and `dataset.json` specify. `named_values` are exempt from the plausibility rules."""

    declared: ClassTable
    named_values: Collection[int]
    selected: Sequence[ClassId] | None
    mapping: LabelMapping
    ignore: int | None
    binary: bool


@dataclass(frozen=True)
class ScoringPlan:
    """The `classes` to score after each case's (predicted, reference) `merges`.

    Attributes:
        unknown_names: For each case, the classes that its reference does not annotate.
    """

    classes: dict[int, Region]
    merges: list[tuple[dict[int, int], dict[int, int]]]
    unknown_names: list[set[str]]
    ignore: int | None
    notes: list[str]


def plan_scoring(
    predictions: Sequence[MaskSummary], references: Sequence[MaskSummary], options: ClassOptions
) -> ScoringPlan:
    """Match the classes of both sides. Raises if their values or names are implausible or disagree."""
    findings, case_count = Findings(), len(references)
    reference_tables = _prepare_tables(references, options, "reference", options.named_values, findings)
    reference_values = {c for t in reference_tables for value in t.values for c in t.classes[value]}
    known_values = {*options.named_values, *(c for c in reference_values if isinstance(c, int))}
    predicted_tables = _prepare_tables(predictions, options, "predicted", known_values, findings)
    _raise_problems(findings)
    binary_value = 255 if 255 in reference_values else 1
    tables = [*reference_tables, *predicted_tables]
    match = match_classes(tables, options.declared, options.ignore, binary_value=binary_value)
    findings.notes += match.notes + match.describe_unused_rules({key for t in tables for key in t.rules})
    if not options.binary:
        findings.problems += match.problems
    _review_masks([*references, *predictions], match, options, findings)
    _raise_problems(findings)

    merges = list(zip(match.merges[case_count:], match.merges[:case_count], strict=True))
    labels = match.labels
    if options.binary:
        targets = dict.fromkeys(labels.values, 1) | {labels.values[0]: 0}
        if labels.ignore is not None:
            targets[labels.ignore] = REGION_IGNORE
        composed = [
            {value: targets[merge.get(value, value)] for value in table.values}
            for table, merge in zip(tables, match.merges, strict=True)
        ]
        merges = list(zip(composed[case_count:], composed[:case_count], strict=True))
        foreground = {1: Region("foreground", (1,))}
        return ScoringPlan(foreground, merges, [set()] * case_count, REGION_IGNORE, findings.notes)

    classes = _select_classes(match, options.selected)
    comparison = SideComparison.from_match(
        match, options.declared, classes, is_selection=options.selected is not None
    )
    comparison.validate([table.path for table in tables])
    findings.extend(comparison.review())
    _raise_problems(findings)
    excluded = {match.class_names[key] for key in comparison.unlabelled}
    classes = {key: region for key, region in classes.items() if region.name not in excluded}
    if match.has_two_binary_styles:
        name = "foreground" if labels.names[-1].isdecimal() else labels.names[-1]
        classes = {1: Region(name, labels.values[-1:])}
    unknown_names = [{match.class_names[key] for key in keys} for keys in match.unknown_classes[:case_count]]
    notes = findings.notes + match.describe_unknown_classes(case_count)
    return ScoringPlan(classes, merges, unknown_names, labels.ignore, notes)


def _raise_problems(findings: Findings) -> None:
    if findings.problems:
        raise FreqsegError(findings.problems[0])


def _prepare_tables(
    masks: Sequence[MaskSummary],
    options: ClassOptions,
    side: str,
    known_values: Collection[int],
    findings: Findings,
) -> list[LabelTable]:
    rules = select_rules(options.mapping, side)
    known_values = {*known_values, *(key for key in rules if isinstance(key, int))}
    unnamed = [mask.statistics for mask in masks if not mask.table.classes]
    edge_mapping = resolve_edge_levels(unnamed, known_values, findings)
    return [replace(mask.table.merge_unnamed_values(edge_mapping), rules=rules) for mask in masks]


def _review_masks(
    masks: Sequence[MaskSummary], match: ClassMatch, options: ClassOptions, findings: Findings
) -> None:
    """Apply the rules of training to the references, which are the first half of `masks`."""
    case_count, labels = len(masks) // 2, match.labels
    statistics = [
        mask.statistics.remap_values(merge) for mask, merge in zip(masks, match.merges, strict=True)
    ]
    references, predictions = statistics[:case_count], statistics[case_count:]
    # A name that only the predictions give says nothing about the references' foreground.
    reference_keys = {c for mask in masks[:case_count] for ids in mask.table.classes.values() for c in ids}
    reference_keys.update(c for ids in options.declared.values() for c in ids)
    reference_keys.update(
        target for target in select_rules(options.mapping).values() if isinstance(target, str)
    )
    named_values = {*options.named_values, *match.find_values(set(map(get_class_key, reference_keys)))}

    dominant_value = find_dominant_value(predictions, labels)
    is_shared = dominant_value == find_dominant_value(references, labels)
    map_prefix = "" if is_shared else "reference:"
    if options.binary:
        review_foreground(references, labels, named_values, map_prefix, findings)
    else:
        model_keys = {c for mask in masks[case_count:] for ids in mask.table.classes.values() for c in ids}
        class_values = {*named_values, *match.find_values(set(map(get_class_key, model_keys)))}
        findings.extend(review_classes(references, labels, named_values, map_prefix, class_values))
        if not options.named_values and not options.mapping:
            palettes = {m.statistics.path: m.palette for m in masks[:case_count] if not m.table.classes}
            findings.problems += find_palette_conflicts(palettes)
    if dominant_value is not None and not is_shared:
        findings.notes.append(
            f"A class covers the border of {predictions[0].path} and the other predictions, unlike in the "
            "references. If they are inverted, use --map predicted:VALUE=background --map predicted:0=CLASS."
        )


def _select_classes(match: ClassMatch, selected: Sequence[ClassId] | None) -> dict[int, Region]:
    available = match.labels.foreground_classes
    if selected is None:
        return available
    by_name = {get_class_key(region.name): key for key, region in available.items()}
    classes = {}
    for class_id in selected:
        key = class_id if isinstance(class_id, int) else by_name.get(get_class_key(class_id))
        if key is None or (match.labels.regions and key not in available):
            names = ", ".join(region.name for region in available.values())
            raise FreqsegError(f"No mask has the class '{class_id}'. The classes are: {names}.")
        if key != match.labels.ignore:
            classes[key] = available.get(key, Region(io.describe_value(key), (key,)))
    return classes
