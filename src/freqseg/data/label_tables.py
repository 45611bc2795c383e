"""The classes that a file, a `dataset.json` or a model gives to each label value."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from freqseg import io
from freqseg.data.labels import LabelSpec
from freqseg.data.mapping import get_class_key
from freqseg.io.label_files import AnnotatedClasses, ClassId
from freqseg.io.names import is_placeholder_name

BACKGROUND, IGNORED = "background", "ignore"  # class keys with a fixed meaning

type ClassTable = Mapping[int, tuple[ClassId, ...]]


@dataclass(frozen=True)
class LabelTable:
    """The values of one mask, and their classes.

    Attributes:
        values: The values that occur in the mask.
        classes: The classes at each value, also for empty segments. The default is the value itself.
        has_arbitrary_values: Whether the values were assigned on reading, and so mean nothing to the user.
        annotated_classes: As in `io.Label`.
        rules: The `--map` targets that apply to this mask, by class key.
    """

    path: Path | str
    values: tuple[int, ...]
    classes: ClassTable = field(default_factory=dict)
    has_arbitrary_values: bool = False
    annotated_classes: AnnotatedClasses = "all"
    rules: Mapping[ClassId, ClassId] = field(default_factory=dict)

    @classmethod
    def from_label(cls, label: io.Label) -> Self:
        values = io.find_label_values(label.array)
        return cls(label.path, values, label.classes, label.has_arbitrary_values, label.annotated_classes)

    @classmethod
    def from_labels(cls, source: str, labels: LabelSpec) -> Self:
        ignored = {} if labels.ignore is None else {labels.ignore: (IGNORED,)}
        classes = build_class_table(labels.class_values) | {labels.values[0]: (BACKGROUND,)} | ignored
        return cls(source, (*labels.values, *ignored), classes)

    def merge_unnamed_values(self, mapping: Mapping[int, int]) -> Self:
        """Return a copy in which each unnamed class in `mapping` is read as its target."""
        classes = {
            value: tuple(mapping.get(c, c) if isinstance(c, int) else c for c in class_ids)
            for value, class_ids in ({value: (value,) for value in self.values} | dict(self.classes)).items()
        }
        return replace(self, classes=classes)


def build_class_table(class_values: Mapping[str, Iterable[int]]) -> dict[int, tuple[ClassId, ...]]:
    """Invert a table of values by class name. A placeholder name on a value of its own is no name."""
    table: dict[int, tuple[ClassId, ...]] = defaultdict(tuple)
    for name, values in class_values.items():
        for value in values:
            table[value] += (name,)
    has_overlap = any(len(names) > 1 for names in table.values())
    for value, names in table.items():
        name = str(names[0])
        if has_overlap:
            table[value] = tuple(int(n) if str(n).isdecimal() else n for n in names)
        elif value and (is_placeholder_name(name) or name == io.describe_value(value)):
            table[value] = (value,)
    return dict(table)


def build_declared_table(
    label_names: Mapping[int, str], regions: Mapping[str, Iterable[int]]
) -> dict[int, tuple[ClassId, ...]]:
    """Return the classes that a `dataset.json` declares at each value."""
    table = {value: build_class_table({name: [value]})[value] for value, name in label_names.items()}
    return table | build_class_table(regions)


def find_inconsistent_values(tables: Sequence[LabelTable]) -> set[int]:
    """Return the values that the files give to several names, or whose name also has another value."""
    pairs = {
        (value, get_class_key(class_id))
        for table in tables
        if not table.has_arbitrary_values
        for value, class_ids in table.classes.items()
        for class_id in class_ids
        if isinstance(class_id, str)
    }
    value_counts, name_counts = Counter(value for value, _ in pairs), Counter(name for _, name in pairs)
    return {value for value, name in pairs if value_counts[value] > 1 or name_counts[name] > 1}
