"""A data set and its cases, as paths, and the functions that load one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.io.manifest import SplitName


@dataclass(frozen=True)
class Case:
    """One scan with its label. `run.json` stores these fields, so a new one needs a default.

    Attributes:
        label: The label file, or the first of several.
        merge: (value in the file, value that it is read as) pairs, applied simultaneously.
        patient_scope: Empty if `patient` is a stated ID, which is global across data sets. Otherwise
            `patient` was inferred from file names and is unique only below this directory. Never stored.
        split: The partition that the data set assigns to the case, if any.
        channel_order: For each channel of the loaded image, its index in the scan. Empty for the identity.
        unlabelled_values: Classes (values after `merge`) that the case or its data set does not annotate.
            Its background may contain them.
        extra_labels: Further label files that are combined with `label`.
        structure_names: If each of `label_paths` is the binary mask of one class, the class names.
        dataset_name: The data set that the case came from, if several were pooled.
        has_resolved_classes: Whether `merge` already accounts for the class names inside the label files.
    """

    name: str
    scan: io.Scan
    label: Path | None
    patient: str
    site: str | None = None
    merge: tuple[tuple[int, int], ...] = ()
    patient_scope: Annotated[str, Field(exclude=True)] = ""
    split: SplitName | None = None
    channel_order: tuple[int, ...] = ()
    unlabelled_values: tuple[int, ...] = ()
    extra_labels: tuple[Path, ...] = ()
    structure_names: tuple[str, ...] = ()
    dataset_name: str = ""
    has_resolved_classes: bool = False

    @property
    def patient_key(self) -> tuple[str, str]:
        """Equal for the cases of one patient, also across data sets."""
        return self.patient_scope, self.patient

    @property
    def label_paths(self) -> tuple[Path, ...]:
        return (self.label, *self.extra_labels) if self.label else ()

    def remap_values(self, mapping: Mapping[int, int]) -> Self:
        """Return a copy that applies `mapping` to the label values after the existing `merge`."""
        composed = {**mapping, **{value: mapping.get(target, target) for value, target in self.merge}}
        return replace(
            self,
            merge=tuple((value, target) for value, target in composed.items() if value != target),
            unlabelled_values=tuple(mapping.get(value, value) for value in self.unlabelled_values),
        )


@dataclass(frozen=True)
class Dataset:
    """The cases found at `root`, and the metadata that the data set declares.

    Attributes:
        problems: Errors in the layout, such as unpaired files. `check_dataset` reports them together with
            the errors inside the files.
        merged_values: The targets of the user's `merge`. Their declared names no longer describe them, so
            pooling matches them by value.
        regions: The values of each foreground class, if the classes overlap (nnU-Net's regions).
        label_mapping: The user's (source, target) pairs of class names or values, for `check_dataset`.
    """

    root: Path
    cases: tuple[Case, ...]
    label_names: dict[int, str] = field(default_factory=dict)
    channel_names: tuple[str, ...] = ()
    ignore_label: int | None = None
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    merged_values: frozenset[int] = frozenset()
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    label_mapping: tuple[tuple[str, str], ...] = ()

    @property
    def source_paths(self) -> list[Path]:
        """A file in each directory that a message about the data set may name."""
        paths = [path for case in self.cases for path in (*case.scan.paths, *case.label_paths)]
        return [self.root / "dataset.json" if self.root.is_dir() else self.root, *paths]


def read_case_image(case: Case) -> io.Image:
    """Read a case's scan, with its channels in `case.channel_order`."""
    image = io.read_scan(case.scan)
    if not case.channel_order:
        return image
    if image.channels != len(case.channel_order):
        raise FreqsegError(
            f"{image.path} has {image.channels} channel(s), but its data set names "
            f"{len(case.channel_order)}. Name each channel once in dataset.json."
        )
    # Indexing the transpose keeps each channel contiguous in memory.
    return replace(image, array=image.array.T[list(case.channel_order)].T)


def load_case(case: Case) -> tuple[io.Image, np.ndarray]:
    """Read the image of a labelled case, and its label on the image's grid."""
    if case.label is None:
        raise ValueError(f"Case {case.name} has no label; read it with read_case_image.")
    image = read_case_image(case)
    label = io.read_case_label(case.label_paths, case.structure_names, image)
    return image, io.remap_values(label.array, dict(case.merge))
