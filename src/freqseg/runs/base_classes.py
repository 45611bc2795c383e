"""The classes of a fine-tuned model: those of its base model in their order, followed by new ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np

from freqseg.data.cases import Case, Dataset
from freqseg.data.label_tables import LabelTable, build_declared_table
from freqseg.data.labels import IGNORE_INDEX, LabelSpec, Region
from freqseg.data.mapping import get_class_key
from freqseg.data.matching import ClassMatch, match_classes
from freqseg.errors import FreqsegError


@dataclass(frozen=True)
class ClassAlignment:
    """A data set's classes, expressed in the values of a base model.

    Attributes:
        labels: The classes of the fine-tuned model. A base class keeps its value and its index.
        merge: The value in `labels` of each value of the data set.
        unlabelled_values: The values of the base classes that the data set neither holds nor declares.
    """

    labels: LabelSpec
    merge: dict[int, int]
    unlabelled_values: tuple[int, ...]

    @classmethod
    def from_labels(cls, base: LabelSpec, labels: LabelSpec, dataset: Dataset) -> Self:
        """`labels` and `dataset` are results of `check_dataset`."""
        table = LabelTable.from_labels("the labels", labels)
        declared = build_declared_table(dataset.label_names, dataset.regions)
        table = replace(table, classes=declared | dict(table.classes))
        # Unlike `match_labels`, this accepts disjoint classes: the data may label only a new one.
        match = match_classes(
            [LabelTable.from_labels("the base model", base), table], binary_value=base.values[-1]
        )
        if match.problems:
            raise FreqsegError(match.problems[0])
        if match.labels.regions and not base.regions:
            raise FreqsegError(
                "The classes of the labels overlap, but the base model predicts one class for each voxel. "
                "Give labels without overlap, drop a class with --map NAME=background, or omit --from."
            )
        values = _assign_values(base, match)
        unlabelled = match.find_values(match.present_classes[0] - match.listed_classes[1])
        return cls(
            replace(_order_labels(base, match.labels, values), is_partial=labels.is_partial),
            {value: values[match.merges[1].get(value, value)] for value in table.values},
            tuple(values[value] for value in unlabelled if value in values),
        )

    def align_cases(self, cases: Sequence[Case]) -> list[Case]:
        return [
            replace(case, unlabelled_values=self._extend_unlabelled_values(case.unlabelled_values))
            for case in (case.remap_values(self.merge) for case in cases)
        ]

    def _extend_unlabelled_values(self, values: Collection[int]) -> tuple[int, ...]:
        return tuple(sorted({*values, *self.unlabelled_values}))


def fill_unlabelled_classes(
    reference: np.ndarray, predicted: np.ndarray, labels: LabelSpec, unlabelled_values: Collection[int]
) -> np.ndarray:
    """Return the encoded label `reference`, with the classes that it does not annotate from `predicted`.

    Where no value has the resulting classes, as when exclusive ones overlap, `reference` takes precedence.
    """
    first_channel = 0 if labels.regions else 1
    rows = labels.membership[:, first_channel:]
    is_labelled = labels.compute_channel_validity(unlabelled_values)[first_channel:]
    indices = {row.tobytes(): index for index, row in enumerate(rows)}
    table = np.full((IGNORE_INDEX + 1, len(rows)), IGNORE_INDEX, np.uint8)
    for index, row in enumerate(rows):
        table[index] = [indices.get(merged.tobytes(), index) for merged in np.where(is_labelled, row, rows)]
    return table[reference, predicted]


def _assign_values(base: LabelSpec, match: ClassMatch) -> dict[int, int]:
    """Map the values of `match.labels` to ones among which each value of `base` keeps its meaning."""
    values = {match.merges[0].get(value, value): value for value in base.values}
    shared_values = [v for v in (*match.labels.values, match.labels.ignore) if v is not None]
    unused_values = (value for value in count(1) if value not in {*base.values, *shared_values})
    return values | {
        v: next(unused_values) if v in base.values else v for v in shared_values if v not in values
    }


def _order_labels(base: LabelSpec, shared: LabelSpec, values: dict[int, int]) -> LabelSpec:
    names = {values[value]: name for value, name in zip(shared.values, shared.names, strict=True)}
    names[base.values[0]] = base.names[0]
    ordered_values = tuple(dict.fromkeys([*base.values, *names]))
    positions = {get_class_key(region.name): index for index, region in enumerate(base.regions)}
    regions = [Region(region.name, tuple(values[v] for v in region.values)) for region in shared.regions]
    regions.sort(key=lambda region: positions.get(get_class_key(region.name), len(positions)))
    return LabelSpec(
        ordered_values,
        tuple(names[value] for value in ordered_values),
        None if shared.ignore is None else values[shared.ignore],
        tuple(regions),
    )
