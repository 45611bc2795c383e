"""Resolving a data set's label values into one `LabelSpec`, and recording the result on its cases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from freqseg import io
from freqseg.data.cases import Case, Dataset
from freqseg.data.label_tables import LabelTable, build_declared_table
from freqseg.data.mapping import get_class_key, select_rules
from freqseg.data.mask_statistics import MaskStatistics
from freqseg.data.matching import ClassMatch, match_classes
from freqseg.data.plausibility import Findings, resolve_edge_levels
from freqseg.io.label_files import ClassId
from freqseg.io.names import group_by


def resolve_classes(
    dataset: Dataset,
    tables: Sequence[LabelTable],
    statistics: Sequence[MaskStatistics],
    findings: Findings,
) -> tuple[Dataset, ClassMatch]:
    """Return `dataset` with one numbering of classes. Resolving the result again changes nothing.

    `tables` describes the label files of `dataset.cases`, and `statistics` their masks after `Case.merge`.
    """
    rules = select_rules(dataset.label_mapping)
    declared = build_declared_table(dataset.label_names, dataset.regions)
    named_values = {*declared, *(key for key in rules if isinstance(key, int))}
    unnamed_masks = [mask for mask, table in zip(statistics, tables, strict=True) if not table.classes]
    edge_mapping = resolve_edge_levels(unnamed_masks, named_values, findings)
    merged_tables = [
        replace(_apply_merge(table, case, dataset).merge_unnamed_values(edge_mapping), rules=rules)
        for case, table in zip(dataset.cases, tables, strict=True)
    ]
    match = match_classes(merged_tables, declared, dataset.ignore_label)
    findings.extend(match)
    findings.notes += match.describe_unknown_classes(len(tables))

    unlabelled_values = _find_unlabelled_values(dataset, tables, match)
    cases = []
    for case, table, merge, values in zip(
        dataset.cases, tables, match.merges, unlabelled_values, strict=True
    ):
        existing_merge = {value: target for value, target in case.merge if value in table.values}
        cases.append(
            replace(
                case,
                merge=case.merge if merge == existing_merge else tuple(merge.items()),
                unlabelled_values=values,
                has_resolved_classes=bool(table.classes),
            )
        )
    labels = replace(match.labels, is_partial=any(unlabelled_values))
    names = {labels.values[0]: labels.names[0]}
    if not labels.regions:
        names |= {v: match.format_classes(keys) for v, keys in match.combinations.items() if len(keys) == 1}
    has_names = (
        declared or labels.values[0] or any(isinstance(k, str) for k in set().union(*match.listed_classes))
    )
    resolved = replace(
        dataset,
        cases=tuple(cases),
        label_names=names if has_names else {},
        ignore_label=labels.ignore,
        regions={region.name: region.values for region in labels.regions},
        label_mapping=(),
    )
    return resolved, replace(match, labels=labels)


def find_named_values(dataset: Dataset, match: ClassMatch) -> set[int]:
    """Return the shared values that the user identified as classes, by a name or in `dataset.json`."""
    keys = {key for key in match.class_names if isinstance(key, str)}.union(dataset.label_names)
    return set(match.find_values(keys))


def find_undeclared_values(
    dataset: Dataset, tables: Sequence[LabelTable], match: ClassMatch
) -> Iterator[str]:
    """Yield a problem for each mask with an unnamed value that its data set does not declare."""
    declared = build_declared_table(dataset.label_names, dataset.regions)
    if not declared:
        return
    accepted = {c for class_ids in declared.values() for c in class_ids}
    accepted.update(select_rules(dataset.label_mapping).values())
    for case, table, keys in zip(dataset.cases, tables, match.present_classes, strict=True):
        values = {key for key in keys if isinstance(key, int) and key not in accepted}
        if not table.classes:  # In a pool, another data set may have given this value to one of its classes.
            values |= {dict(case.merge).get(v, v) for v in table.values}.intersection(case.unlabelled_values)
        if values:
            yield (
                f"{table.path} has the values {', '.join(map(io.describe_value, sorted(values)))}, which "
                "dataset.json does not list. Add them to its labels if they are classes, or correct the file."
            )


def _apply_merge(table: LabelTable, case: Case, dataset: Dataset) -> LabelTable:
    """A name in the file identifies its class, unless the user merged its value or it is already resolved."""
    merge = dict(case.merge)
    if case.has_resolved_classes:
        table = replace(table, classes={}, has_arbitrary_values=False, annotated_classes="all")
    classes = {v: ids for v, ids in table.classes.items() if merge.get(v) not in dataset.merged_values}
    return replace(table, classes=classes).merge_unnamed_values(merge)


def _find_unlabelled_values(
    dataset: Dataset, tables: Sequence[LabelTable], match: ClassMatch
) -> list[tuple[int, ...]]:
    """For each case, return the shared values of the classes that its data set or its files do not name."""
    rules = select_rules(dataset.label_mapping)
    declared = build_declared_table(dataset.label_names, dataset.regions)
    present = set().union(*match.present_classes)
    unlabelled_values: list[tuple[int, ...]] = [()] * len(tables)
    group_keys = [(case.dataset_name, case.unlabelled_values) for case in dataset.cases]
    for (_, unlabelled), indices in group_by(range(len(tables)), group_keys.__getitem__).items():
        listed = set().union(*(match.listed_classes[index] for index in indices))
        is_named_by_files = all(
            tables[i].classes and not dataset.cases[i].has_resolved_classes for i in indices
        )
        candidates: set[ClassId] = set()
        if unlabelled:
            for value, class_ids in declared.items():
                keys = {get_class_key(rules.get(get_class_key(c), rules.get(value, c))) for c in class_ids}
                (candidates if value in unlabelled else listed).update(keys)
        elif is_named_by_files:
            candidates = {key for key in present if isinstance(key, str)}
        for index in indices:
            values = match.find_values(((candidates & present) - listed) | match.unknown_classes[index])
            unlabelled_values[index] = tuple(value for value in values if value in match.labels.values)
    return unlabelled_values
