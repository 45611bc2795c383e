"""Detection of settings that the user specified, but that have no effect."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import filterfalse, permutations
from typing import Any

from freqseg.errors import FreqsegError
from freqseg.networks.spec import ARCHITECTURES, CUSTOM_NETWORK
from freqseg.runs.encoder_plan import ENCODER_KEYS
from freqseg.runs.recipe import BAND_SHAPE_OPTIONS
from freqseg.runs.settings import (
    BUILT_IN_RECIPES,
    DEFAULT_SETTINGS,
    RecipeSource,
    Settings,
    merge_settings,
    read_recipe_table,
    resolve_settings,
)

BAND_EDGE_KEYS = ("fourier.divisor", "fourier.cutoff_mm")
STORED_RECIPE_KEYS = {"format_version", "network.name", "split.fold", "predict.window", "fourier.reduction"}
# Keys with a default that planning can replace.
PLANNED_KEYS = (
    "network.widths",
    "network.strides",
    "network.kernels",
    "network.output_stride",
    "data.keep_pixel_size",
    "augment.rotation",
    "augment.colour",
    "augment.noise",
    "augment.spectrum",
    "fourier.band",
)


def get_explicit_settings(recipe: RecipeSource | None, *overrides: Mapping[str, Any]) -> Settings:
    """Return the settings that the user chose, and raise if one of them cannot mean anything.

    That excludes a built-in recipe's values, and those that a run's `recipe.toml` merely repeats.
    """
    settings = resolve_settings(recipe, *overrides)
    user_tables = [read_recipe_table(recipe)] if recipe and str(recipe) not in BUILT_IN_RECIPES else []
    layers = [merge_settings(table) for table in (*user_tables, *overrides)]
    # A stored recipe is never rejected: 0.1.0 accepted meaningless values, and wrote them to such files.
    _validate_settings(settings, merge_settings(*filterfalse(_is_stored_recipe, layers)))
    layers = [_select_edited_settings(layer) if _is_stored_recipe(layer) else layer for layer in layers]
    return {key: value for key, value in merge_settings(*layers).items() if key in settings}


def _is_stored_recipe(settings: Settings) -> bool:
    return settings.keys() >= STORED_RECIPE_KEYS


def _select_edited_settings(stored_settings: Settings) -> Settings:
    """Drop the planner's values, the defaults, and the values of the built-in recipe for the same network."""
    origins = [DEFAULT_SETTINGS, *map(resolve_settings, BUILT_IN_RECIPES)]
    names = (DEFAULT_SETTINGS["network.name"], stored_settings["network.name"])
    origins = [origin for origin in origins if origin["network.name"] in names]
    return {
        key: value
        for key, value in stored_settings.items()
        if key in DEFAULT_SETTINGS
        and key not in PLANNED_KEYS
        and all(origin.get(key) != value for origin in origins)
    }


def _validate_settings(settings: Settings, explicit_settings: Settings) -> None:
    if "split.fold" in explicit_settings and "split.folds" not in settings:
        raise FreqsegError(
            f"Recipe: split.fold = {settings['split.fold']} needs split.folds, the number of folds. "
            "Set split.folds, or remove split.fold."
        )
    for key in BAND_EDGE_KEYS:
        if key in explicit_settings and settings.get("fourier.band") == "full":
            raise FreqsegError(
                f'Recipe: {key} = {settings[key]} has no effect with fourier.band = "full". '
                f'Set fourier.band to "low", "high" or "pass", or remove {key}.'
            )


def describe_unused_settings(
    settings: Settings,
    explicit_settings: Settings,
    *,
    has_spacing: bool = False,
    is_2d_data: bool = False,
    has_base: bool = False,
) -> list[str]:
    """Return one message for each reason why some of `explicit_settings` have no effect.

    `settings` may be incomplete: a rule that depends on a missing planned value does not apply.
    """
    rules = list(_iterate_rules(DEFAULT_SETTINGS | settings, explicit_settings, has_spacing, is_2d_data))
    if not has_base:
        rules.append(("the run has no --from", "finetune.*"))
    keys_by_reason = defaultdict(list)
    for key, value in explicit_settings.items():
        if not value and not key.startswith(("fourier.", "lrfs.")):
            continue  # Disabling a feature that is already inactive is not a mistake.
        if reasons := [reason for reason, *patterns in rules if any(fnmatchcase(key, p) for p in patterns)]:
            keys_by_reason[reasons[0]].append(key)
    return [
        f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect on training, because {reason}."
        for reason, keys in keys_by_reason.items()
    ]


def _iterate_rules(
    values: Settings, explicit_settings: Settings, has_spacing: bool, is_2d_data: bool
) -> Iterator[tuple[str, ...]]:
    """Yield a reason, followed by the patterns of the keys that it makes ineffective."""
    network, optimizer, dims = values["network.name"], values["optimizer.name"], values.get("data.dims")
    for name in ("fourier", "lrfs"):
        if not values[f"loss.{name}"]:
            yield f"loss.{name} is 0", f"{name}.*"
    if values["lrfs.start"] == 1:
        yield "lrfs.start is 1, the end of training", "loss.lrfs"
    if values["fourier.band"] == "full" and ("fourier.band" in explicit_settings or dims):
        yield 'fourier.band is "full"', *(f"fourier.{name}" for name in BAND_SHAPE_OPTIONS)
    if values["split.folds"]:
        yield "split.folds selects the held-out cases", "split.validation"
    else:
        yield "split.folds is not set", "split.fold"
    if network != explicit_settings.get("network.name", network):
        yield "network= replaces the network", "network.name"
    if not ARCHITECTURES[network].has_planned_levels:
        yield f'network.name is "{network}"', "network.widths", "network.strides", "network.kernels"
    is_network_known = "network.name" in explicit_settings or "data.flatten_sigma" in values
    if is_network_known and not ARCHITECTURES[network].has_pretrained_encoder:
        yield f'network.name is "{network}"', *ENCODER_KEYS, "optimizer.encoder_rate"
    if network == CUSTOM_NETWORK:
        yield f'network.name is "{network}"', "network.width"
    if "data.spacing" in explicit_settings and (dims == 3 or "data.patch" in explicit_settings):
        yield "data.spacing is set", "data.side"
    if "flatten" not in str(values.get("data.normalise", "flatten")):
        yield "data.normalise does not flatten", "data.flatten_sigma"
    if has_spacing:
        yield "the scans have a spacing", "data.keep_pixel_size"
    if is_2d_data:
        yield "the images are 2-D", "data.labelled_slices"
    if dims:
        yield f"data.dims is {dims}", "augment.tilt" if dims == 2 else "augment.frames"
    if not values["augment.affine"]:
        yield "augment.affine is 0", "augment.rotation", "augment.tilt", "augment.scale", "augment.elastic"
    for key, other_key in permutations(("augment.noise", "augment.noise_level")):
        if values.get(key) == 0:
            yield f"{key} is 0", other_key
    for name, key in (("muon", "optimizer.muon_rate"), ("sgd", "optimizer.momentum")):
        if optimizer != name:
            yield f'optimizer.name is "{optimizer}"', key
