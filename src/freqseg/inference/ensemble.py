"""Which models can be averaged, and the averaging of their probabilities."""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from pathlib import Path

from freqseg.data.resample import iterate_tiles
from freqseg.errors import FreqsegError
from freqseg.inference.card import ModelCard
from freqseg.inference.probabilities import Probabilities
from freqseg.io.names import is_placeholder_name, normalize_name


def sort_members(members: Sequence[tuple[Path, ModelCard]]) -> list[tuple[Path, ModelCard]]:
    """Order the members independently of the arguments. The first gives the class names and working grid."""

    def get_sort_key(member: tuple[Path, ModelCard]) -> tuple[int, float, str, Path]:
        directory, metadata = member
        unnamed_count = sum(map(is_placeholder_name, (*metadata.labels.names, *metadata.channel_names)))
        pixel_area = prod(metadata.preprocessing.spacing[-2:])
        return unnamed_count - len(metadata.channel_names), pixel_area, repr(metadata), directory.absolute()

    return sorted(members, key=get_sort_key)


def validate_members(members: Sequence[tuple[Path, ModelCard]]) -> None:
    for (first_directory, first), (second_directory, second) in combinations(members, 2):
        if difference := _describe_difference(first, second):
            raise FreqsegError(
                f"{first_directory} and {second_directory} cannot be averaged: {difference}. "
                "Predict with each on its own."
            )


def _describe_difference(first: ModelCard, second: ModelCard) -> str | None:
    classes = [dict(zip(item.labels.values, item.labels.names, strict=True)) for item in (first, second)]
    if first.labels.values != second.labels.values or _has_conflict(
        first.labels.names[1:], second.labels.names[1:]
    ):
        return f"their classes are {classes[0]} and {classes[1]}"
    regions = [{region.name: region.values for region in item.labels.regions} for item in (first, second)]
    if first.labels.region_indices != second.labels.region_indices:
        return f"their overlapping regions are {regions[0] or 'none'} and {regions[1] or 'none'}"
    if first.network.in_channels != second.network.in_channels:
        return f"they take {first.network.in_channels} and {second.network.in_channels} channels"
    if first.network.in_channels > 1 and _has_conflict(first.channel_names, second.channel_names):
        return f"their channels are {list(first.channel_names)} and {list(second.channel_names)}"
    grids = first.preprocessing, second.preprocessing
    if len({(grid.slice_axis, grid.crop and (grid.crop, grid.spacing)) for grid in grids}) > 1:
        return "they differ in slice direction or centre crop"
    return None


def _has_conflict(first_names: Sequence[str], second_names: Sequence[str]) -> bool:
    """Whether two names at one index differ. A placeholder matches any name."""
    return any(
        normalize_name(first) != normalize_name(second)
        for first, second in zip(first_names, second_names, strict=False)
        if not is_placeholder_name(first) and not is_placeholder_name(second)
    )


def update_mean(mean: Probabilities, addition: Probabilities, member_count: int) -> None:
    """Resample `addition` to the grid of `mean`, and make `mean` that of `member_count` members."""
    mean.is_finite &= addition.is_finite
    for tile in iterate_tiles(addition.shape, mean.shape, mean.class_count):
        mean[tile.target] = mean[tile.target].lerp(tile.resize(addition[tile.source]), 1 / member_count)
