"""A model's metadata, from its recipe and the fingerprint of its training cases."""

from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import numpy as np
from pydantic import ValidationError

from freqseg.data.fingerprint import Fingerprint
from freqseg.data.labels import LabelSpec
from freqseg.data.preprocess import Channel, Preprocessing
from freqseg.errors import FreqsegError
from freqseg.inference.card import Decoding, ModelCard
from freqseg.networks.spec import NetworkSpec
from freqseg.runs.recipe import Recipe
from freqseg.runs.settings import format_recipe_error

FOREGROUND_SAMPLES_PER_CASE = 256


def build_metadata(
    recipe: Recipe, data: Fingerprint, labels: LabelSpec, channel_names: Sequence[str] = ()
) -> ModelCard:
    decoding = build_decoding(recipe, labels)
    try:
        network = NetworkSpec(
            **recipe.network.model_dump(exclude={"weights"}),
            dims=recipe.data.dims,
            in_channels=data.channel_count,
            classes=len(labels.channels),
            background_channel=not labels.regions,
        )
    except ValidationError as error:
        raise FreqsegError(format_recipe_error(error)) from error
    rows, columns = recipe.data.patch[-2:]
    return ModelCard(
        network=network,
        preprocessing=build_preprocessing(
            data,
            recipe.data.spacing,
            recipe.data.normalise,
            flatten_sigma=recipe.data.flatten_sigma,
            keep_pixel_size=recipe.data.keep_pixel_size,
            crop=(rows, columns) if recipe.data.centre_crop else None,
        ),
        labels=labels,
        channel_names=tuple(channel_names),
        decoding=decoding,
    )


def build_decoding(recipe: Recipe, labels: LabelSpec) -> Decoding:
    predict, class_keys = recipe.predict, tuple(labels.foreground_classes)
    if unknown := set(predict.single_part) - set(class_keys):
        raise FreqsegError(
            f"Recipe: predict.single_part lists {sorted(unknown)}, but the classes are {class_keys}."
        )
    return Decoding(
        window=tuple(predict.window),
        overlap=predict.overlap,
        mirror=predict.mirror,
        single_part=tuple(1 + class_keys.index(key) for key in predict.single_part),
    )


def expand_methods(normalise: str | Sequence[str], channel_count: int) -> list[str]:
    methods = [normalise] * channel_count if isinstance(normalise, str) else list(normalise)
    if len(methods) != channel_count:
        raise FreqsegError(
            f"Recipe: data.normalise needs one method, or one for each of {channel_count} channels."
        )
    return methods


def build_preprocessing(
    data: Fingerprint,
    spacing: Sequence[float],
    normalise: str | Sequence[str] = "flatten",
    *,
    flatten_sigma: float,
    keep_pixel_size: bool,
    crop: tuple[int, int] | None = None,
) -> Preprocessing:
    methods = expand_methods(normalise, data.channel_count)
    return Preprocessing(
        slice_axis=data.slice_axis,
        spacing=tuple(spacing),
        has_spacing=data.has_spacing,
        field_of_view=sqrt(prod(data.size[1:])),
        pixel_size=sqrt(prod(data.spacing[1:])) if keep_pixel_size else None,
        flatten_sigma=flatten_sigma,
        channels=tuple(_build_channel(method, data, channel) for channel, method in enumerate(methods)),
        crop=crop,
    )


def collect_foreground_intensities(data: Fingerprint) -> np.ndarray:
    """(n, channels): equally many from each case, and within a case in proportion to the classes' sizes."""
    collected = []
    for case in data.intensities:
        samples = [sample for index, sample in case.items() if index]
        total_fraction = sum(sample.voxel_fraction for sample in samples)
        for sample in samples:
            count = round(FOREGROUND_SAMPLES_PER_CASE * sample.voxel_fraction / total_fraction)
            collected.append(sample.values[np.arange(count) % len(sample.values)])
    return np.concatenate(collected or [data.percentiles[..., 1]])


def _build_channel(method: Any, data: Fingerprint, channel: int) -> Channel:
    darkest, medians, brightest = data.percentiles[:, channel].T.astype(float)
    divisors = np.where(medians > 0, medians, 1) if method == "relative" else np.ones_like(medians)
    by_class: dict[int, list[np.ndarray]] = {}
    for case, divisor in zip(data.intensities, divisors, strict=True):
        for index, sample in case.items():
            by_class.setdefault(index, []).append(sample.values[:, channel] / divisor)
    class_values = {index: np.concatenate(parts) for index, parts in by_class.items()}
    if method == "ct":
        class_values.pop(0, None)
        values = collect_foreground_intensities(data)[:, channel].astype(float)
    else:
        values = np.concatenate(list(class_values.values()) or [medians])
    # Each class's own range counts, so that the window cannot cut off a small class.
    ranges = np.array([np.percentile(sample, [0.5, 99.5]) for sample in (values, *class_values.values())])
    clipped = values.clip(*ranges[0])
    # A class of constant intensity would give a window so narrow that noise fills it.
    min_std = max(0.01 * ((brightest / divisors).max() - (darkest / divisors).min()), 1e-6)
    std = max(clipped.std(), min_std)
    return Channel(
        method=method,
        window=(min(ranges[0, 0] - 2 * std, ranges.min()), max(ranges[0, 1] + 2 * std, ranges.max())),
        mean=clipped.mean(),
        spread=std,
        darkest=(darkest.min(), darkest.max()),
        brightest=(brightest.min(), brightest.max()),
    )
