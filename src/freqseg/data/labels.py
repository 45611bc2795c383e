"""What label values mean: exclusive classes or overlapping regions, and how a network sees them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from freqseg import io
from freqseg.errors import FreqsegError

IGNORE_INDEX = 255  # the index of ignored voxels in an encoded label

type RegionIndices = Sequence[Sequence[int]]  # see `LabelSpec.region_indices`


@dataclass(frozen=True)
class Region:
    """A class that may overlap others. It consists of the voxels that have any of `values`."""

    name: str
    values: tuple[int, ...]


@dataclass(frozen=True)
class LabelSpec:
    """The meaning of a data set's label values. `model.json` stores these fields.

    A mask has one value for each voxel, and an encoded label has the index of that value in `values`. Without
    `regions`, each value is a class. With them, each value is one combination of regions that occurs.
    A class index is a position in `class_names`. Without regions, it equals the index of the class's value.

    Attributes:
        values: The user's label values. `values[0]` is the background.
        names: The name of each value, such as "liver" or "liver + tumour".
        ignore: The value that marks voxels to leave out of losses and metrics.
        regions: The foreground classes, if any of them overlap.
        is_partial: Whether some cases do not annotate some classes. See `Case.unlabelled_values`.
    """

    values: tuple[int, ...]
    names: tuple[str, ...]
    ignore: int | None = None
    regions: tuple[Region, ...] = ()
    is_partial: bool = False

    def __post_init__(self) -> None:
        if len(self.values) != len(self.names):
            raise ValueError(f"There are {len(self.values)} label values and {len(self.names)} names.")
        for region in self.regions:
            if not region.values or not set(region.values) <= set(self.values[1:]):
                raise ValueError(f"The values of region {region.name!r} must be foreground label values.")

    @property
    def activation(self) -> Literal["softmax", "sigmoid"]:
        return "sigmoid" if self.regions else "softmax"

    @property
    def channels(self) -> tuple[Region, ...]:
        """The network's output channels: the regions, or else every class including the background."""
        pairs = zip(self.names, self.values, strict=True)
        return self.regions or tuple(Region(name, (value,)) for name, value in pairs)

    @property
    def foreground_classes(self) -> dict[int, Region]:
        """The classes to score, by label value. Regions are numbered from 1 instead."""
        if self.regions:
            return dict(enumerate(self.regions, start=1))
        return {channel.values[0]: channel for channel in self.channels[1:]}

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class by class index, background first."""
        return self.names[0], *(region.name for region in self.foreground_classes.values())

    @property
    def region_indices(self) -> tuple[tuple[int, ...], ...]:
        """For each region, the indices of its values. Empty if there are no regions."""
        return tuple(tuple(map(self.values.index, region.values)) for region in self.regions)

    @property
    def class_values(self) -> dict[str, list[int]]:
        """The label values of each class by name, background first."""
        values = {self.names[0]: [self.values[0]]}
        for region in self.foreground_classes.values():
            values.setdefault(region.name, []).extend(region.values)
        return values

    @property
    def membership(self) -> np.ndarray:
        """A boolean (index, channel) table: whether the voxels with an index belong to a channel."""
        return np.stack([np.isin(self.values, channel.values) for channel in self.channels], axis=1)

    def select_labelled_classes(self, unlabelled_values: Collection[int]) -> dict[int, Region]:
        """Return the `foreground_classes` that a case with `unlabelled_values` annotates."""
        unlabelled = set(unlabelled_values)
        return {key: r for key, r in self.foreground_classes.items() if not unlabelled.issuperset(r.values)}

    def compute_channel_validity(self, unlabelled_values: Collection[int]) -> np.ndarray:
        """Return, for each channel, whether a case with `unlabelled_values` annotates it.

        Under softmax, the background is invalid if any class is: its voxels may belong to that class.
        """
        unlabelled = set(unlabelled_values)
        is_valid = np.array([not unlabelled.issuperset(channel.values) for channel in self.channels])
        if not self.regions:
            is_valid[0] = is_valid.all()
        return is_valid

    def compute_class_validity(self, unlabelled_values: Collection[int]) -> np.ndarray:
        """Return, by class index, whether a case annotates the class. The background always counts."""
        labelled = self.select_labelled_classes(unlabelled_values)
        return np.array([True, *(key in labelled for key in self.foreground_classes)])

    def encode(self, array: np.ndarray) -> np.ndarray:
        """Return the index of each voxel's value as uint8, with `IGNORE_INDEX` for the ignore label."""
        indices: Mapping[int, int] = {value: index for index, value in enumerate(self.values)}
        if self.ignore is not None:
            indices = {**indices, self.ignore: IGNORE_INDEX}
        if unknown := [
            io.describe_value(value) for value in io.find_label_values(array) if value not in indices
        ]:
            raise FreqsegError(
                f"The label has the values {', '.join(unknown)}, which are not among the classes "
                f"({', '.join(map(io.describe_value, self.values))}). Give labels with the same values."
            )
        return io.remap_values(array, indices).astype(np.uint8)

    def encode_classes(self, array: np.ndarray) -> np.ndarray:
        """`encode`, with class indices. A voxel in several regions gets the innermost one."""
        indices = self.encode(array)
        if not self.regions:
            return indices
        table = np.arange(IGNORE_INDEX + 1, dtype=np.uint8)
        # A nested region has fewer values than its parent.
        for class_index, members in sorted(enumerate(self.region_indices, 1), key=lambda item: -len(item[1])):
            table[list(members)] = class_index
        return table[indices]

    def decode(self, indices: np.ndarray) -> np.ndarray:
        """Return the user's values for `indices`, in the smallest type that holds them."""
        return np.array(self.values, io.select_smallest_dtype(self.values))[indices]

    def select_class(self, indices: np.ndarray, class_index: int) -> np.ndarray:
        """Return whether each voxel of an encoded label belongs to a foreground class."""
        return select_class(indices, class_index, self.region_indices)

    def remove_unlabelled_classes(
        self, indices: np.ndarray, unlabelled_values: Collection[int]
    ) -> np.ndarray:
        """Return an encoded prediction as a case with `unlabelled_values` would annotate it."""
        if not unlabelled_values:
            return indices
        rows = [row.tobytes() for row in self.membership[:, self.compute_channel_validity(unlabelled_values)]]
        labelled = {rows[i]: i for i, value in enumerate(self.values) if value not in unlabelled_values}
        return np.array([labelled.get(row, index) for index, row in enumerate(rows)], np.uint8)[indices]


def get_class_members(class_index: int, regions: RegionIndices) -> Sequence[int]:
    """Return the indices that a foreground class has in an encoded label."""
    return regions[class_index - 1] if regions else (class_index,)


def select_class(indices: np.ndarray, class_index: int, regions: RegionIndices) -> np.ndarray:
    """Return whether each voxel of an encoded label belongs to a foreground class."""
    members = get_class_members(class_index, regions)
    if len(members) == 1:
        return indices == members[0]
    return np.isin(np.arange(IGNORE_INDEX + 1), members)[indices]
