"""One pass over a data set that measures every case and finds every problem."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from freqseg import io
from freqseg.data.cases import Case, Dataset, read_case_image
from freqseg.data.label_tables import BACKGROUND, LabelTable
from freqseg.data.labels import LabelSpec
from freqseg.data.mapping import WILDCARD, select_rules
from freqseg.data.mask_statistics import MaskStatistics, measure_mask
from freqseg.data.plausibility import (
    Findings,
    find_dominant_value,
    find_palette_conflicts,
    review_class_names,
    review_classes,
)
from freqseg.data.resolution import find_named_values, find_undeclared_values, resolve_classes
from freqseg.errors import FreqsegError
from freqseg.geometry import reorient_to_canonical
from freqseg.io.names import format_names, group_by
from freqseg.parallel import map_in_threads

type Measure[T] = Callable[[Case, io.Image, np.ndarray | None], T]


@dataclass(frozen=True)
class DatasetCheckResult[T]:
    """The result of `check_dataset`. The lists follow `cases`, which has every case if there is no problem.

    Attributes:
        dataset: The data set with `cases`, and with the class names from its files and from `--map`.
        cases: The readable cases, each with the `merge` that gives its label the values of `label_map`.
        measurements: The results of `measure`.
        values: Each case's label values, sorted.
        digests: A hash of the voxels, equal for copies in another format, type or axis order.
        label_digests: A hash of the label and the voxel size. With `digests`, it detects changed data.
    """

    dataset: Dataset
    cases: list[Case]
    measurements: list[T]
    values: list[tuple[int, ...]]
    digests: list[str]
    label_digests: list[str]
    label_spec: LabelSpec
    problems: list[str]
    notes: list[str]

    def raise_problems(self) -> None:
        if self.problems:
            count = f"{len(self.problems)} problems" if len(self.problems) > 1 else "a problem"
            raise FreqsegError(
                "\n- ".join([f"The data set {self.dataset.root} has {count}:", *self.problems])
            )


@dataclass(frozen=True)
class _LabelSummary:
    """`table` describes the label files, and the other fields describe the mask after `Case.merge`."""

    table: LabelTable
    statistics: MaskStatistics
    digest: str
    palette: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _CaseSummary[T]:
    """What is retained of a readable case. `measurement` is None if the mask has too many values."""

    case: Case
    measurement: T | None
    ndim: int
    channel_count: int
    digest: str
    is_constant: bool
    notes: tuple[str, ...]
    label: _LabelSummary | None


def check_dataset[T](dataset: Dataset, measure: Measure[T]) -> DatasetCheckResult[T]:
    """Read each case, resolve the classes, and call `measure` on each valid case, from several threads.

    A case is read a second time if its label values have to be renumbered.
    """
    findings = Findings(list(dataset.problems), list(dataset.notes))
    summaries = _summarise_cases(dataset.cases, measure, findings)
    findings.problems += _find_dimension_mismatches(dataset, summaries)
    findings.notes += dict.fromkeys(note for summary in summaries for note in summary.notes)
    findings.notes += _find_duplicates(summaries)

    labels = LabelSpec((0,), (BACKGROUND,), dataset.ignore_label)
    if labelled := [summary for summary in summaries if summary.label]:
        dataset, labels, labelled = _check_labels(dataset, labelled, measure, findings)
        updated = {summary.case.name: summary for summary in labelled}
        summaries = [updated.get(summary.case.name, summary) for summary in summaries]
    summaries = [s for s in summaries if not s.label or len(s.label.statistics.values) <= io.MAX_CLASSES + 1]
    cases = [summary.case for summary in summaries]
    return DatasetCheckResult(
        replace(dataset, cases=tuple(cases)),
        cases,
        measurements=[cast(T, summary.measurement) for summary in summaries],
        values=[summary.label.statistics.values if summary.label else () for summary in summaries],
        digests=[summary.digest for summary in summaries],
        label_digests=[summary.label.digest if summary.label else "" for summary in summaries],
        label_spec=labels,
        problems=findings.problems,
        notes=findings.notes,
    )


def _check_labels[T](
    dataset: Dataset, summaries: list[_CaseSummary[T]], measure: Measure[T], findings: Findings
) -> tuple[Dataset, LabelSpec, list[_CaseSummary[T]]]:
    dataset = replace(dataset, cases=tuple(summary.case for summary in summaries))
    tables = [summary.label.table for summary in summaries if summary.label]
    label_findings = Findings()
    resolved, match = resolve_classes(dataset, tables, _list_statistics(summaries), label_findings)
    labels = match.labels

    changed = [
        case for case, old in zip(resolved.cases, dataset.cases, strict=True) if case.merge != old.merge
    ]
    updated = {summary.case.name: summary for summary in _summarise_cases(changed, measure, findings)}
    summaries = [
        replace(updated.get(case.name, summary), case=case)
        for case, summary in zip(resolved.cases, summaries, strict=True)
    ]

    # Each of these is a symptom of the one before, whose advice would contradict it.
    if not label_findings.problems:
        named_values = find_named_values(dataset, match)
        label_findings.extend(review_classes(_list_statistics(summaries), labels, named_values))
        if not label_findings.problems:
            label_findings.problems += _find_inverted_datasets(summaries, labels, named_values)
    if not label_findings.problems:
        label_findings.problems += find_undeclared_values(dataset, tables, match)
        confirmed_names = [*dataset.label_names.values(), *dataset.regions]
        label_findings.extend(review_class_names(match, confirmed_names))
        if not dataset.label_names and WILDCARD not in select_rules(dataset.label_mapping):
            unnamed = [s.label for s in summaries if s.label and not s.label.table.classes]
            label_findings.problems += find_palette_conflicts({s.statistics.path: s.palette for s in unnamed})
    findings.extend(label_findings)

    if len(labels.values) < 2:
        findings.problems.append(
            "Every label is empty: there is only background. Check the export and --map."
        )
    elif empty := [
        s for s in summaries if s.label and {*labels.values[1:]}.isdisjoint(s.label.statistics.values)
    ]:
        findings.notes.append(f"The labels of {_format_cases(empty)} hold only background.")
    present = set().union(*match.present_classes)
    if absent := set().union(*match.combinations.values()) - present:
        findings.notes.append(f"No label holds {match.format_classes(absent)}, so the model cannot learn it.")
    findings.notes += match.describe_unused_rules(select_rules(dataset.label_mapping))
    return resolved, labels, summaries


def _find_inverted_datasets(
    summaries: Sequence[_CaseSummary], labels: LabelSpec, named_values: Collection[int]
) -> Iterator[str]:
    """In a pool, one data set may have another background. `--map` would change all of them."""
    for name, members in group_by(summaries, lambda summary: summary.case.dataset_name).items():
        value = find_dominant_value(_list_statistics(members), labels) if name else None
        if value is not None and value not in named_values:
            yield (
                f"The value {io.describe_value(value)} covers the border of the masks of {name}, so it may "
                "be their background. Name the background and the classes in a dataset.json there."
            )


def _list_statistics(summaries: Sequence[_CaseSummary]) -> list[MaskStatistics]:
    return [summary.label.statistics for summary in summaries if summary.label]


def _summarise_cases[T](
    cases: Sequence[Case], measure: Measure[T], findings: Findings
) -> list[_CaseSummary[T]]:
    results = list(map_in_threads(lambda case: _summarise_case(case, measure), cases)) if cases else []
    findings.problems += [result for result in results if isinstance(result, str)]
    return [result for result in results if isinstance(result, _CaseSummary)]


def _summarise_case[T](case: Case, measure: Measure[T]) -> _CaseSummary[T] | str:
    """Return the case's summary, or the message of the error that prevents one."""
    try:
        image = read_case_image(case)
        notes, mask, label_summary = image.notes, None, None
        values: tuple[int, ...] = ()
        if case.label:
            label = io.read_case_label(case.label_paths, case.structure_names, image)
            table = LabelTable.from_label(label)
            mask = io.remap_values(label.array, dict(case.merge))
            values = table.values if mask is label.array else io.find_label_values(mask)
            digest = _hash_voxels(mask, image, io.select_smallest_dtype(values))
            label_summary = _LabelSummary(
                table,
                measure_mask(case.label, mask, values, image.array),
                f"{digest}-{'x'.join(f'{size:.5g}' for size in image.spacing)}",
                label.palette,
            )
            notes += label.notes
        measurement = measure(case, image, mask) if len(values) <= io.MAX_CLASSES + 1 else None
    except FreqsegError as error:
        return str(error)
    digest = _hash_voxels(image.array, image, np.float32)
    is_constant = bool(image.array.min() == image.array.max())
    return _CaseSummary(
        case, measurement, image.ndim, image.channels, digest, is_constant, notes, label_summary
    )


def _hash_voxels(array: np.ndarray, grid: io.Image, dtype: type | np.dtype) -> str:
    volume, _ = reorient_to_canonical(array if grid.ndim == 3 else array[:, :, None], grid.affine)
    digest = hashlib.sha256(str(volume.shape).encode())
    # One slice at a time limits copying, and the last axis is outermost in the memory of most volumes.
    for plane in np.moveaxis(volume, (2, 1), (0, 1)):
        digest.update(np.ascontiguousarray(plane, dtype).data)
    return digest.hexdigest()[:32]


def _format_cases(summaries: Sequence[_CaseSummary]) -> str:
    return format_names([summary.case.name for summary in summaries])


def _find_dimension_mismatches(dataset: Dataset, summaries: Sequence[_CaseSummary]) -> Iterator[str]:
    for (ndim, channel_count), _ in Counter((s.ndim, s.channel_count) for s in summaries).most_common(1):
        if len(dataset.channel_names) not in (0, channel_count):
            yield (
                f"dataset.json names the channels {', '.join(dataset.channel_names)}, but the number of "
                f"channels in most images is {channel_count}. Name each channel once."
            )
        for summary in summaries:
            if (summary.ndim, summary.channel_count) != (ndim, channel_count):
                yield (
                    f"{summary.case.scan.paths[0]} is {summary.ndim}-D with {summary.channel_count} "
                    f"channel(s), but most images are {ndim}-D with {channel_count}. Convert or remove it."
                )


def _find_duplicates(summaries: Sequence[_CaseSummary]) -> Iterator[str]:
    """Constant images, such as blank slices, are equal without being copies."""
    for copies in group_by((s for s in summaries if not s.is_constant), lambda s: s.digest).values():
        if len(copies) > 1:
            yield f"The images of {_format_cases(copies)} are duplicates: their voxels are identical."
