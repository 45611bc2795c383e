"""Reading label files as integer arrays, with the classes that each value stands for."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from freqseg.errors import FreqsegError
from freqseg.io.colours import convert_rgb_to_values
from freqseg.io.files import read_text
from freqseg.io.formats import is_lossy
from freqseg.io.image import Image
from freqseg.io.labels import (
    ROUNDING_TOLERANCE,
    align_values,
    describe_axis_convention,
    find_label_values,
    is_single_binary_class,
    remap_values,
    select_smallest_dtype,
)
from freqseg.io.names import is_placeholder_name
from freqseg.io.reading import read_file

type ClassId = str | int  # a class's name, or its label value if it has no name
type AnnotatedClasses = Literal["all", "listed", "present"]  # "listed" includes a file's empty segments
# Planning systems create empty ROIs from a template, so an ROI without contours was not annotated.
_ANNOTATED_CLASSES: dict[str | None, AnnotatedClasses] = {"RTSTRUCT": "present", "SEG": "listed"}

_MAX_JPEG_CHROMA = 32  # the largest difference between channels that compression gives a gray pixel


@dataclass(frozen=True, eq=False)
class Label(Image):
    """A mask with one integer for each voxel. Where classes overlap, each combination has its own value.

    Attributes:
        classes: The classes at each value that the file describes. Any other value is an unnamed class.
        has_arbitrary_values: Whether the values were assigned on reading, so that only names identify them.
        annotated_classes: The classes for which the background means "absent" rather than "unknown".
    """

    classes: Mapping[int, tuple[ClassId, ...]] = field(default_factory=dict)
    has_arbitrary_values: bool = False
    annotated_classes: AnnotatedClasses = "all"

    @property
    def is_empty_placeholder(self) -> bool:
        """Whether this is the single voxel that Slicer saves for a segmentation with nothing drawn."""
        return self.array.size == 1 and not self.array.any()


def read_label(path: str | PathLike[str], grid: Image | None = None) -> Label:
    """Read a mask as integers, with the user's values. Each colour of a colour mask is one value.

    Args:
        grid: The grid on which to rasterise a DICOM RTSTRUCT or SEG. Other formats ignore it.
    """
    image = read_file(Path(path), as_label=True, grid=grid)
    names = image.label_names or _read_labelme_names(image.path)
    is_arbitrary = image.has_layers or image.modality in _ANNOTATED_CLASSES
    classes = {
        value: (_parse_class_id(name, value) if is_arbitrary else name,)
        for value, name in names.items()
        if is_arbitrary or not is_placeholder_name(name)
    }
    label = Label(
        **{item.name: getattr(image, item.name) for item in fields(Image)},
        classes=classes,
        has_arbitrary_values=is_arbitrary,
        annotated_classes=_ANNOTATED_CLASSES.get(image.modality, "all"),
    )
    if not image.has_layers:
        return _convert_to_integers(label)
    overlay = _Overlay(np.zeros_like(image.array[..., 0], np.uint16), classes.values())
    for layer in np.moveaxis(image.array, -1, 0):
        overlay.add_mask(layer, classes)
    return overlay.replace_content(label)


def read_case_label(paths: Sequence[Path], structure_names: Sequence[str], grid: Image) -> Label:
    """Read the label files of one case, and combine them into one mask on `grid`.

    Args:
        structure_names: If each file is the binary mask of one class, the class names.
    """
    first = align_label(read_label(paths[0], grid), grid)
    if len(paths) == 1 and (not structure_names or len({*find_label_values(first.array)} - {0}) > 1):
        return first
    overlay = _Overlay(np.zeros_like(first.array, np.uint16), ())
    notes, unnamed_values, is_arbitrary = list(first.notes), [], bool(structure_names)
    for index, path in enumerate(paths):
        label = align_label(read_label(path, grid), grid) if index else first
        values = [value for value in find_label_values(label.array) if value]
        classes = {value: (value,) for value in values} | dict(label.classes)
        if structure_names:
            if len(values) > 1:
                raise FreqsegError(
                    f"{path} is read as the mask of one structure, but it has {len(values)} foreground "
                    "values. Save it as a binary mask, or move it out of that directory."
                )
            classes = dict.fromkeys(values or [1], (_parse_class_id(structure_names[index], index + 1),))
        unnamed_values.append([value for value in values if value not in label.classes])
        overlay.add_mask(label.array, classes)
        notes += label.notes
        is_arbitrary |= label.has_arbitrary_values
    if not structure_names and is_single_binary_class(unnamed_values):
        overlay.rename_class(1, 255)
    combined = replace(first, notes=tuple(dict.fromkeys(notes)), has_arbitrary_values=is_arbitrary)
    if structure_names:
        combined = replace(combined, annotated_classes="listed")
    return overlay.replace_content(combined)


def align_label(label: Label, grid: Image) -> Label:
    """Return `label` with the geometry of `grid`."""
    if label.is_empty_placeholder:
        array = np.zeros(grid.spatial_shape, np.uint8)
    else:
        array = align_values(label, grid)
    return replace(
        label,
        array=array,
        affine=grid.affine,
        ndim=grid.ndim,
        has_spacing=grid.has_spacing,
        has_position=grid.has_position,
        rows_first=grid.rows_first,
        notes=label.notes + describe_axis_convention(label, grid),
    )


class _Overlay:
    """Accumulates masks that may overlap, and gives each distinct combination of classes one value."""

    def __init__(self, array: np.ndarray, combinations: Iterable[tuple[ClassId, ...]]) -> None:
        self.array = array
        self.combinations: list[tuple[ClassId, ...]] = [(), *dict.fromkeys(combinations)]
        self.values = {frozenset(classes): value for value, classes in enumerate(self.combinations)}

    def add_mask(self, mask: np.ndarray, classes: Mapping[int, tuple[ClassId, ...]]) -> None:
        for class_ids in classes.values():
            self._assign_value(class_ids)
        # Volumes are usually in Fortran order, in which the transpose is indexed fastest.
        is_foreground = mask.T != 0
        pairs = self.array.T[is_foreground].astype(np.int64) << 32 | mask.T[is_foreground]
        distinct_pairs = find_label_values(pairs)
        values = []
        for pair in distinct_pairs:
            existing, added = divmod(pair, 1 << 32)
            values.append(self._assign_value(self.combinations[existing] + classes.get(added, (added,))))
        self.array.T[is_foreground] = np.array(values, np.uint16)[np.searchsorted(distinct_pairs, pairs)]

    def rename_class(self, old: ClassId, new: ClassId) -> None:
        self.combinations = [
            tuple(dict.fromkeys(new if class_id == old else class_id for class_id in class_ids))
            for class_ids in self.combinations
        ]

    def replace_content(self, label: Label) -> Label:
        array, classes = self.array, dict(enumerate(self.combinations[1:], start=1))
        if all(len(ids) == 1 and isinstance(ids[0], int) for ids in classes.values()):
            array = remap_values(array, {value: int(ids[0]) for value, ids in classes.items()})
            return replace(label, array=array, has_layers=False, classes={}, has_arbitrary_values=False)
        array = array.astype(select_smallest_dtype([len(classes)]), copy=False)
        return replace(label, array=array, has_layers=False, classes=classes, has_arbitrary_values=True)

    def _assign_value(self, class_ids: tuple[ClassId, ...]) -> int:
        value = self.values.setdefault(frozenset(class_ids), len(self.combinations))
        if value == len(self.combinations):
            self.combinations.append(tuple(dict.fromkeys(class_ids)))
        return value


def _parse_class_id(name: str, default_value: int) -> ClassId:
    """A placeholder such as `Segment_2` is no name, but its number identifies the class."""
    if not is_placeholder_name(name):
        return name
    digits = re.search(r"[1-9]\d*", name)
    return int(digits[0]) if digits else default_value


def _read_labelme_names(path: Path) -> dict[int, str]:
    """labelme numbers the classes of each image separately, in `label_names.txt` beside `label.png`."""
    names_path = path.parent / f"{path.stem}_names.txt"
    if not path.stem.casefold().endswith("label") or not names_path.is_file():
        return {}
    return dict(enumerate(line.strip() for line in read_text(names_path).strip().splitlines()))


def _convert_to_integers(label: Label) -> Label:
    array, path, notes = label.array, label.path, label.notes
    if label.channels == 3 and array.dtype == np.uint8 and label.is_rgb:
        is_gray = is_lossy(path) and np.ptp(array, axis=-1).max() <= _MAX_JPEG_CHROMA
        array = array[..., 1] if is_gray else convert_rgb_to_values(array)
    elif label.channels > 1:
        raise FreqsegError(
            f"{path} has {label.channels} channels, which do not name their classes. Save one label map with "
            "a value for each class or, if classes overlap, one binary mask for each class."
        )
    if array.dtype.kind == "f":
        array = _round_to_integers(path, array)
    values = find_label_values(array)
    if not label.classes and (is_lossy(path) or len(values) > 2):
        from freqseg.io import gray_levels  # SciPy is slow to import, and most masks do not need it.

        if len(values) > 1 and gray_levels.is_degraded_binary_mask(array, values, is_lossy=is_lossy(path)):
            array, values = (array >= 128) * np.uint8(255), (0, 255)
            notes += ("Masks with gray levels from compression or interpolation were thresholded at 128.",)
        gray_levels.validate_gray_levels(path, array, values, is_lossy=is_lossy(path))
    return replace(label, array=array.astype(select_smallest_dtype(values), copy=False), notes=notes)


def _round_to_integers(path: Path, array: np.ndarray) -> np.ndarray:
    low, high = array.min(), array.max()
    if not max(-low, high) < 2**31:
        raise FreqsegError(f"{path} has NaN, infinite or huge label values. Set them to 0 or to a class.")
    rounded = np.rint(array)
    error = array - rounded
    np.abs(error, out=error)
    if error.max() > ROUNDING_TOLERANCE + 1e-6:
        raise FreqsegError(
            f"{path} has fractional values such as {array.flat[error.argmax()]:.4g}, so it looks like an "
            "interpolated mask, probabilities or an image. Give a label map of integers, and resample the "
            "original masks by nearest neighbour."
        )
    return rounded.astype(select_smallest_dtype((round(low), round(high))))
