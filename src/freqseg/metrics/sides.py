"""Whether the predictions and the references agree on their classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from freqseg.data.label_tables import BACKGROUND, ClassTable
from freqseg.data.labels import Region
from freqseg.data.mapping import get_class_key
from freqseg.data.matching import ClassMatch
from freqseg.data.plausibility import Findings, review_class_names
from freqseg.errors import FreqsegError
from freqseg.io.label_files import ClassId


@dataclass(frozen=True)
class SideComparison:
    """Sets of class keys, from a match whose first half is the references and second half the predictions.

    Attributes:
        predicted, referenced: The classes that occur on each side.
        only_predicted, only_referenced: Those that the other side neither has nor names.
        scored: The classes to score.
        distinct: The classes that the user has declared or selected, and so knows to differ.
        unlabelled: Predicted classes that the references, which name all of theirs, do not annotate.
    """

    match: ClassMatch
    predicted: set[ClassId]
    referenced: set[ClassId]
    only_predicted: set[ClassId]
    only_referenced: set[ClassId]
    scored: set[ClassId]
    distinct: set[ClassId]
    unlabelled: set[ClassId]

    @classmethod
    def from_match(
        cls, match: ClassMatch, declared: ClassTable, classes: Mapping[int, Region], *, is_selection: bool
    ) -> Self:
        referenced, predicted = (set().union(*side) for side in _split_sides(match.present_classes))
        reference_listing, predicted_listing = (set().union(*s) for s in _split_sides(match.listed_classes))
        declared_keys = {get_class_key(c) for value, ids in declared.items() for c in ids if value}
        declared_keys.discard(BACKGROUND)
        scored_names = {region.name for region in classes.values()}
        scored = {key for key, name in match.class_names.items() if name in scored_names}
        labelled = reference_listing | declared_keys
        is_named = labelled & predicted_listing and all(isinstance(key, str) for key in labelled)
        unlabelled = predicted - labelled if is_named and not is_selection else set()
        return cls(
            match,
            predicted,
            referenced,
            only_predicted=predicted - reference_listing,
            only_referenced=referenced - predicted_listing,
            scored=scored,
            distinct=declared_keys | scored if is_selection else declared_keys,
            unlabelled={key for key in unlabelled if isinstance(key, str)},
        )

    def validate(self, paths: Sequence[Path | str]) -> None:
        """Raise if the sides appear to identify one class differently, which would score 0 unnoticed."""
        format_classes = self.match.format_classes
        reference_paths, predicted_paths = _split_sides(paths)
        cases = zip(predicted_paths, *_split_sides(self.match.present_classes), strict=True)
        for path, referenced, predicted in cases:
            if (referenced, predicted) in (({1}, {255}), ({255}, {1})) and not self.distinct >= {1, 255}:
                raise FreqsegError(
                    f"{path} marks its foreground {format_classes(predicted)} and its reference "
                    f"{format_classes(referenced)}, unlike other cases. Use --binary if they are one class, "
                    "or --class 1 --class 255 if they are two."
                )
        unmatched = self.only_predicted | self.only_referenced
        is_mismatch = self.only_predicted and self.only_referenced and not unmatched <= self.distinct
        if is_mismatch and unmatched & self.scored:
            raise FreqsegError(
                f"Predictions such as {predicted_paths[0]} and references such as {reference_paths[0]} have "
                f"different classes: {format_classes(self.predicted)} against "
                f"{format_classes(self.referenced)}. Match them with --map FROM=TO, list the classes to "
                "score with --class, or score them all as one with --binary."
            )

    def review(self) -> Findings:
        """Report the classes that fail in every case, which is seldom the model's fault."""
        format_classes = self.match.format_classes
        listed_classes, unknown_classes = (
            list(_split_sides(classes)[0])
            for classes in (self.match.listed_classes, self.match.unknown_classes)
        )
        references = replace(self.match, listed_classes=listed_classes, unknown_classes=unknown_classes)
        findings = review_class_names(references, [key for key in self.distinct if isinstance(key, str)])
        if self.unlabelled:
            findings.notes.append(
                f"The references do not label {format_classes(self.unlabelled)}, so that is not scored. "
                "If it is part of another class there, merge it with --map FROM=TO."
            )
        if missed := (self.referenced - self.predicted) & self.scored:
            findings.notes.append(
                f"No prediction has the class {format_classes(missed)}, which counts as missed. If it marks "
                "unlabelled voxels, use --ignore. If the model never learnt it, list the others with --class."
            )
        unknown = set.intersection(*unknown_classes)
        if spurious := (self.predicted - self.referenced - self.unlabelled - unknown) & self.scored:
            findings.notes.append(
                f"No reference has the class {format_classes(spurious)}, which counts as falsely predicted. "
                "If it was not annotated, list the others with --class."
            )
        return findings


def _split_sides[T](items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]
