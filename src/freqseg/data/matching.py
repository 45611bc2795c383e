"""Matching classes across masks: by name where they have names, and otherwise by value.

Training, `inspect`, studies and scoring all resolve label values here. The result gives every mask a
renumbering into one shared `LabelSpec`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from freqseg import io
from freqseg.data.label_tables import BACKGROUND, IGNORED, ClassTable, LabelTable, find_inconsistent_values
from freqseg.data.labels import LabelSpec, Region
from freqseg.data.mapping import WILDCARD, get_class_key
from freqseg.data.pooling import SHARED_IGNORE_LABEL
from freqseg.errors import FreqsegError
from freqseg.io.label_files import ClassId
from freqseg.io.names import format_names

type Combination = frozenset[ClassId]  # the keys of the classes at a voxel; empty for the background


@dataclass(frozen=True)
class ClassMatch:
    """The classes that a set of masks shares. The lists follow the order of the masks.

    Attributes:
        labels: The classes that occur in the masks.
        merges: For each mask, the shared value of each of its values that changes.
        combinations: The classes at each shared value, including classes that are named but never occur.
        source_keys: Every name and value, before mapping, that a `--map` rule could select.
        class_names: The display name of each class key.
        present_classes: For each mask, the keys of the foreground classes that occur in it.
        listed_classes: For each mask, those and the classes that its file names without using them.
        unknown_classes: For each mask, the named classes of other masks that its file does not annotate.
        has_two_binary_styles: Whether the values 1 and 255 were merged into one class.
    """

    labels: LabelSpec
    merges: list[dict[int, int]]
    combinations: dict[int, Combination]
    source_keys: set[ClassId | None]
    class_names: dict[ClassId, str]
    present_classes: list[set[ClassId]]
    listed_classes: list[set[ClassId]]
    unknown_classes: list[set[ClassId]]
    has_two_binary_styles: bool
    problems: list[str]
    notes: list[str]

    def find_values(self, class_keys: Collection[ClassId]) -> tuple[int, ...]:
        """Return the shared values that belong to any of the classes."""
        return tuple(sorted(v for v, keys in self.combinations.items() if not keys.isdisjoint(class_keys)))

    def describe_unused_rules(self, rules: Iterable[ClassId]) -> list[str]:
        unused = [key for key in rules if key not in self.source_keys and key != WILDCARD]
        return [f"--map {key}=... has no effect: no mask has that class." for key in unused]

    def describe_unknown_classes(self, mask_count: int) -> list[str]:
        """Describe the classes that some of the first `mask_count` masks do not annotate."""
        counts = Counter(self.class_names[key] for keys in self.unknown_classes[:mask_count] for key in keys)
        listing = format_names(
            [f"{name} ({total} of {mask_count})" for name, total in sorted(counts.items())], 12
        )
        note = (
            f"Some cases have no contour, segment or mask file for {listing}. In those cases the class is "
            "unknown, and left out of losses and scores. Merge two names of one class with --map FROM=TO."
        )
        return [note] if counts else []

    def format_classes(self, class_keys: Iterable[ClassId]) -> str:
        ordered = sorted(class_keys, key=lambda key: (isinstance(key, str), key))
        return format_names([self.class_names[key] for key in ordered], 12)


def match_classes(
    tables: Sequence[LabelTable],
    declared: ClassTable | None = None,
    ignore: int | None = None,
    *,
    binary_value: int = 255,
) -> ClassMatch:
    """Give each class, or combination of overlapping classes, one value across all `tables`.

    Args:
        declared: The classes at each value, for masks that do not name that value themselves.
        ignore: The value that marks ignored voxels, in masks that do not name it.
        binary_value: The shared value, if some masks mark the only class 1 and others 255.
    """
    matcher = _Matcher(tables, declared or {}, ignore)
    matcher.name_unnamed_values()
    matcher.merge_binary_styles(binary_value)
    matcher.validate_arbitrary_values()
    return matcher.assign_values()


def match_labels(predicted: LabelSpec, reference: LabelSpec) -> ClassMatch:
    """Match a model's classes to a data set's. Raises if they appear to name one class differently."""
    tables = [LabelTable.from_labels("the model", predicted), LabelTable.from_labels("the labels", reference)]
    match = match_classes(tables, binary_value=predicted.values[-1])
    predicted_keys, reference_keys = match.present_classes
    if match.problems:
        raise FreqsegError(match.problems[0])
    if predicted_keys and reference_keys and predicted_keys.isdisjoint(reference_keys):
        raise FreqsegError(
            f"The model has the classes {match.format_classes(predicted_keys)}, and the labels have "
            f"{match.format_classes(reference_keys)}. Give the same classes the same names or values."
        )
    return match


class _Matcher:
    """`self.masks[i][value]` is the set of class keys at a value of mask `i`. Each step refines these."""

    def __init__(self, tables: Sequence[LabelTable], declared: ClassTable, ignore: int | None) -> None:
        self.tables, self.declared, self.ignore = tables, declared, ignore
        self.names: dict[ClassId, str] = {}
        self.source_keys: set[ClassId | None] = set()
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.preferred_values: dict[Combination, int] = {}
        self.inconsistent_values = find_inconsistent_values(tables)
        self.background = self._find_background()
        # The rules that apply to the references, which come first, also rename the declared classes.
        self.declared_masks = self._resolve_table(
            LabelTable("", (), {v: (v,) for v in declared}, rules=tables[0].rules if tables else {})
        )
        self.masks = [self._resolve_table(table) for table in tables]

    def _find_background(self) -> int:
        """The value declared as the background, or else 0, or else the lowest if no mask has a 0."""
        for value, class_ids in self.declared.items():
            if BACKGROUND in map(get_class_key, class_ids):
                return value
        used_ids = {
            c for table in self.tables for value in table.values for c in table.classes.get(value, (value,))
        } - {self.ignore}
        values = {class_id for class_id in used_ids if isinstance(class_id, int)}
        targets = {get_class_key(target) for table in self.tables for target in table.rules.values()}
        if 0 in values or len(values) < 2 or values != used_ids or targets & {0, BACKGROUND}:
            return 0
        self.notes.append(
            f"No mask has the value 0, so {io.describe_value(min(values))} is taken as the background."
        )
        return min(values)

    def _register(self, class_id: ClassId) -> ClassId:
        key = get_class_key(class_id)
        self.names.setdefault(key, class_id if isinstance(class_id, str) else io.describe_value(class_id))
        return key

    def _look_up(self, class_id: ClassId) -> tuple[ClassId, ...]:
        if isinstance(class_id, str):
            return (IGNORED,) if get_class_key(class_id) == IGNORED else (class_id,)
        if class_id == self.ignore:
            return (IGNORED,)
        return (BACKGROUND,) if class_id == self.background else self.declared.get(class_id, (class_id,))

    def _resolve_table(self, table: LabelTable) -> dict[int, Combination]:
        """Apply the declared names and the user's rules to each value of a mask."""
        resolved, rules = {}, table.rules
        for value in sorted({*table.values, *table.classes}):
            keys: set[ClassId] = set()
            for source in table.classes.get(value, (value,)):
                # A rule selects a named class by value only if the value means that class in every file.
                is_numbered = not table.has_arbitrary_values and value not in self.inconsistent_values
                number = source if isinstance(source, int) else value if is_numbered else None
                for class_id in self._look_up(source):
                    key = get_class_key(class_id)
                    self.source_keys |= {key, number}
                    target = rules.get(key, None if number is None else rules.get(number))
                    if target is None and key not in (BACKGROUND, IGNORED):
                        is_target = not {key, number}.isdisjoint(map(get_class_key, rules.values()))
                        target = None if is_target else rules.get(WILDCARD)
                    keys.update(map(self._register, (class_id,) if target is None else self._look_up(target)))
            resolved[value] = frozenset({IGNORED} if IGNORED in keys else keys - {BACKGROUND})
        return resolved

    def _collect_keys(self, index: int, *, present_only: bool) -> set[ClassId]:
        mask = self.masks[index]
        values = self.tables[index].values if present_only else mask
        return {key for value in values for key in mask[value]} - {IGNORED}

    def _replace_keys(self, index: int, replacements: Mapping[ClassId, Combination]) -> None:
        self.masks[index] = {
            value: frozenset(new for key in keys for new in replacements.get(key, (key,)))
            for value, keys in self.masks[index].items()
        }

    def name_unnamed_values(self) -> None:
        """An unnamed value gets the name that the other masks give it, provided that they all agree."""
        meanings: dict[int, dict[Combination, Path | str]] = defaultdict(dict)
        numbers: dict[Combination, set[int]] = defaultdict(set)
        for table, mask in zip(self.tables, self.masks, strict=True):
            for value, class_ids in table.classes.items():
                is_named = any(isinstance(class_id, str) for class_id in class_ids)
                is_renumbered = table.has_arbitrary_values or isinstance(table.rules.get(value), int)
                if is_named and not is_renumbered and mask[value] - {IGNORED}:
                    meanings[value].setdefault(mask[value], table.path)
                    numbers[mask[value]].add(value)
        for index, table in enumerate(self.tables):
            replacements: dict[ClassId, Combination] = {}
            for key in self._collect_keys(index, present_only=True):
                if isinstance(key, str) or key not in meanings:
                    continue
                (combination, path), *others = meanings[key].items()
                if not others and len(numbers[combination]) == 1:
                    replacements[key] = combination
                    continue
                name = " + ".join(sorted(self.names[other] for other in combination))
                self.problems.append(
                    f"{table.path} has no name for the value {key}. In {path} that is {name}, but other "
                    f"masks number their classes differently. Name it with --map {key}=NAME."
                )
            self._replace_keys(index, replacements)

    def merge_binary_styles(self, binary_value: int) -> None:
        """1 and 255 are one class, unless a mask has both or both are declared."""
        masks = [self._collect_keys(index, present_only=False) for index in range(len(self.masks))]
        declared = {key for keys in self.declared_masks.values() for key in keys} - {IGNORED}
        if not io.is_single_binary_class([declared, *masks]):
            return
        keys = declared.union(*masks)
        named, unnamed = keys - {1, 255}, keys & {1, 255}
        numbers = {*unnamed} | {
            value
            for table, mask in [(None, self.declared_masks), *zip(self.tables, self.masks, strict=True)]
            for value, combination in mask.items()
            if combination - {IGNORED} and not (table and table.has_arbitrary_values)
        }
        target = frozenset(named or [self._register(binary_value)])
        if {1, 255} <= numbers:
            self.preferred_values[target] = binary_value
            self.notes.append(
                "Some masks mark the foreground 1 and others 255. They are read as one class. "
                "If they are two classes, name both in a dataset.json."
            )
        for index in range(len(self.masks)):
            self._replace_keys(index, dict.fromkeys(unnamed, target))

    def validate_arbitrary_values(self) -> None:
        """Structures without label values cannot be matched by number to a mask without names."""
        masks = [self._collect_keys(index, present_only=True) for index in range(len(self.masks))]
        pairs = list(zip(self.tables, masks, strict=True))
        structures = [(table, keys) for table, keys in pairs if table.has_arbitrary_values]
        shared = set().union(*(keys for _, keys in structures))
        named = next((pair for pair in structures if any(isinstance(key, str) for key in pair[1])), None)
        if named is None:
            return
        for table, keys in pairs:
            if keys and all(isinstance(key, int) for key in keys) and keys.isdisjoint(shared):
                value = min(self.names[key] for key in keys)
                names = format_names(sorted(self.names[key] for key in named[1]))
                self.problems.append(
                    f"{table.path} has no name for the value {value}, and {named[0].path} has only names "
                    f"({names}). Name each value, as in --map {value}=NAME."
                )
                return

    def _choose_values(self) -> dict[Combination, int]:
        """Each combination keeps its first value, unless another combination already has it."""
        values: dict[Combination, int] = {}
        used: set[int] = set()

        def assign(combination: Combination, value: int) -> None:
            if combination not in values and value not in used:
                values[combination] = value
                used.add(value)

        pairs = list(zip(self.tables, self.masks, strict=True))
        # The background keeps its default value unless the first mask gives that to a class, or lacks it.
        backgrounds = [value for table, mask in pairs for value in table.values if not mask[value]]
        is_default = self.background in backgrounds and not self.masks[0].get(self.background)
        assign(frozenset(), self.background if is_default or not backgrounds else backgrounds[0])
        if self.ignore is not None:
            assign(frozenset({IGNORED}), self.ignore)
        for combination, value in self.preferred_values.items():
            assign(combination, value)
        combinations = [combination for mask in self.masks for combination in mask.values()]
        for combination in combinations:
            if len(combination) == 1 and isinstance(key := next(iter(combination)), int):
                assign(combination, key)
        numbered = [self.declared_masks, *(mask for table, mask in pairs if not table.has_arbitrary_values)]
        for mask in numbered:
            for value, combination in mask.items():
                assign(combination, value)
        if frozenset({IGNORED}) in combinations:
            assign(frozenset({IGNORED}), SHARED_IGNORE_LABEL)
        unused_values = (value for value in count(1) if value not in used)
        for combination in sorted(dict.fromkeys([*combinations, *self.declared_masks.values()]), key=len):
            if combination not in values:
                assign(combination, next(unused_values))
        return values

    def assign_values(self) -> ClassMatch:
        values = self._choose_values()
        pairs = list(zip(self.tables, self.masks, strict=True))
        ignore = values.get(frozenset({IGNORED}))
        combinations = {value: keys for keys, value in values.items() if value != ignore}
        present = sorted(
            {values[mask[v]] for table, mask in pairs for v in table.values if mask[v]} - {ignore}
        )
        # Declared regions keep their declared order, and all other classes the order of their first mention.
        order = {key: index for index, key in enumerate(self.names)}
        members = {value: sorted(combinations[value], key=order.__getitem__) for value in present}
        regions: tuple[Region, ...] = ()
        if any(len(keys) > 1 for keys in members.values()):
            regions = tuple(
                Region(name, region_values)
                for key, name in self.names.items()
                if (region_values := tuple(value for value in present if key in combinations[value]))
            )
        labels = LabelSpec(
            (values[frozenset()], *present),
            (BACKGROUND, *(" + ".join(self.names[key] for key in members[value]) for value in present)),
            ignore,
            regions,
        )
        present_classes, listed_classes = (
            [self._collect_keys(index, present_only=present_only) for index in range(len(pairs))]
            for present_only in (True, False)
        )
        named: set[ClassId] = {key for keys in present_classes for key in keys if isinstance(key, str)}
        unknown_classes = [
            named - {"all": named, "listed": listed_keys, "present": present_keys}[table.annotated_classes]
            for table, listed_keys, present_keys in zip(
                self.tables, listed_classes, present_classes, strict=True
            )
        ]
        return ClassMatch(
            labels,
            merges=[{v: values[mask[v]] for v in t.values if values[mask[v]] != v} for t, mask in pairs],
            combinations=combinations,
            source_keys=self.source_keys,
            class_names=self.names,
            present_classes=present_classes,
            listed_classes=listed_classes,
            unknown_classes=unknown_classes,
            has_two_binary_styles=bool(self.preferred_values),
            problems=self.problems,
            notes=self.notes,
        )
