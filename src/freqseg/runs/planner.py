"""A whole recipe from the training data, the budget, and the settings that the user has fixed."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from pydantic import ValidationError

from freqseg.data.axes import THICK_SLICE_RATIO
from freqseg.data.fingerprint import Fingerprint
from freqseg.errors import FreqsegError
from freqseg.networks.spec import ARCHITECTURES
from freqseg.runs import sizing
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.encoder_plan import choose_network, plan_encoder_intensities, plan_encoder_view
from freqseg.runs.grid_plan import choose_spacing, refine_spacing, round_significant, warn_of_erased_classes
from freqseg.runs.intensity_plan import choose_augmentation, choose_methods
from freqseg.runs.model_metadata import build_preprocessing, expand_methods
from freqseg.runs.recipe import Recipe
from freqseg.runs.settings import Settings, format_recipe_error, nest_keys

MIN_SLICES = 8  # for a 3-D network
THIN_VOXELS = 12  # across a class; a thinner one gains from a level at full resolution
WINDOW_VOXELS = 2_000_000


def plan_recipe(
    analysis: DatasetAnalysis, channel_names: Sequence[str], tier: sizing.Tier, overrides: Settings
) -> Recipe:
    """Each choice respects those before it, so a fixed spacing changes the patch and the network too."""
    data, labels = analysis.fingerprint, analysis.labels
    settings = dict(overrides)
    choose = settings.setdefault
    if "network.name" not in settings:
        choose("network.name", choose_network(data, settings))
    architecture = ARCHITECTURES[settings["network.name"]]
    if architecture.has_pretrained_encoder:
        settings |= plan_encoder_view(data, tier, settings) | settings
    axes = [len(settings[key]) for key in ("data.patch", "data.spacing") if key in settings]
    dims = choose(
        "data.dims",
        axes[0] if axes else 2 if 3 not in architecture.dims or data.slice_count < MIN_SLICES else 3,
    )
    if dims == 3 and data.slice_count == 1:
        raise FreqsegError("The recipe is 3-D, but the images are 2-D. Leave data.dims to the planner.")
    for key in ("data.patch", "data.spacing", "predict.window"):
        if key in settings and len(settings[key]) != dims:
            raise FreqsegError(
                f"Recipe: {key} needs {dims} values for a {dims}-D network, not {settings[key]}."
            )

    build_for_spacing = partial(
        build_preprocessing,
        data,
        flatten_sigma=choose("data.flatten_sigma", _choose_flatten_sigma(data)),
        keep_pixel_size=choose("data.keep_pixel_size", data.keeps_pixel_size and "data.side" not in settings),
    )
    if side := settings.get("data.side"):
        choose("data.spacing", [*map(round_significant, (*data.spacing[-dims:-2], *data.size[-2:] / side))])
        if dims == 2:
            choose("data.patch", [side, side])
    patch_voxels = tier.voxels / (2 if dims == 3 else 12)
    if "data.spacing" in settings:
        warn_of_erased_classes(analysis, build_for_spacing(settings["data.spacing"]))
    else:
        initial_spacing = choose_spacing(data, dims, tier.detail, patch_voxels)
        choose("data.spacing", refine_spacing(analysis, initial_spacing, build_for_spacing))
    spacing = np.array(settings["data.spacing"])
    shape = data.size[-dims:] / spacing
    box = np.array(settings.get("data.patch", sizing.fit_box(shape, spacing, patch_voxels)))
    multiple = np.full(dims, architecture.size_multiple)
    if architecture.has_planned_levels:
        is_thin = data.thickness[:, 1:].min() < THIN_VOXELS * spacing[-2:].min()
        halve_first, width = tier.plan_first_level(dims, is_thin)
        strides, kernels = sizing.plan_level_shapes(box.tolist(), spacing.tolist(), halve_first)
        levels = len(settings.get("network.widths", settings.get("network.strides", strides)))
        strides = choose("network.strides", strides[:levels])
        choose("network.kernels", (kernels + [[3] * dims] * levels)[:levels])
        choose("network.widths", sizing.plan_level_widths(width, strides))
        multiple = np.prod([stride for stride in strides if len(stride) == dims] or [[1] * dims], 0)
    patch = choose("data.patch", _convert_to_sizes(np.round(box / multiple), multiple))
    choose("data.batch", min(32, max(2, round(tier.voxels / prod(patch)))))

    if "data.normalise" not in settings:
        build_for_methods = partial(build_for_spacing, settings["data.spacing"])
        methods = choose_methods(analysis, channel_names, build_for_methods)
        if architecture.has_pretrained_encoder:
            settings |= plan_encoder_intensities(data, tier, methods) | settings
        choose("data.normalise", methods)
    methods = expand_methods(settings["data.normalise"], data.channel_count)
    for key, value in choose_augmentation(data, methods).items():
        choose(f"augment.{key}", value)
    choose("augment.tilt", bool(dims == 3 and spacing.max() < THICK_SLICE_RATIO * spacing.min()))
    choose("augment.frames", 0.2 if data.slice_count == 1 else 0.0)
    is_sagittal = data.slice_axis == 0 and data.has_spacing  # its columns run from back to front
    mirror = choose(
        "augment.mirror", data.has_free_orientation or not (data.has_lateral_classes or is_sagittal)
    )
    if data.has_free_orientation:
        choose("augment.rotation", 180.0)

    if settings.get("fourier.divisor") or settings.get("fourier.cutoff_mm"):
        choose("fourier.band", "low")
    choose("predict.mirror", mirror)
    class_keys = list(labels.foreground_classes)
    choose("predict.single_part", [class_keys[index - 1] for index in data.single_component_classes])
    # Batch norm does not depend on the window's content, so larger windows waste less on overlap.
    window = np.maximum(sizing.fit_box(2 * shape, spacing, WINDOW_VOXELS), patch)
    if architecture.has_pretrained_encoder:  # Its squeeze-and-excitation layers average over the window.
        window = 2 * np.array(patch)
    choose(
        "predict.window",
        _convert_to_sizes(window // multiple, multiple) if architecture.accepts_any_size else patch,
    )
    try:
        return Recipe.model_validate(nest_keys(settings))
    except ValidationError as error:
        raise FreqsegError(format_recipe_error(error)) from error


def _choose_flatten_sigma(data: Fingerprint) -> float:
    """Half the thickness of the thinnest class, but wide enough to estimate a local contrast."""
    return round_significant(max(data.thickness[:, 1:].min() / 2, 16 * data.spacing[-2:].min()))


def _convert_to_sizes(block_counts: np.ndarray, multiple: np.ndarray) -> Any:
    return (np.clip(block_counts, 2, 4096 // multiple) * multiple).astype(int).tolist()
