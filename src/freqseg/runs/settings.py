"""Settings: the part of a recipe that the user specifies, in files or as KEY=VALUE."""

import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from freqseg import io
from freqseg.errors import FreqsegError
from freqseg.io.schema_errors import format_validation_error
from freqseg.runs.recipe import Recipe

Settings = dict[str, Any]  # by dotted key, such as "loss.dice"
type RecipeSource = str | PathLike[str] | Recipe  # a built-in name, a TOML file, or a planned recipe

BUILT_IN_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
BUDGET_KEYS = ("train.minutes", "train.steps")
DEFAULT_MINUTES = 10.0
RECIPE_FIELDS = {
    f"{section}.{key}": field
    for section, section_field in Recipe.model_fields.items()
    if isinstance(section_field.annotation, type) and issubclass(section_field.annotation, BaseModel)
    for key, field in section_field.annotation.model_fields.items()
}
DEFAULT_SETTINGS = {key: field.default for key, field in RECIPE_FIELDS.items() if not field.is_required()}


def resolve_settings(recipe: RecipeSource | None, *overrides: Mapping[str, Any]) -> Settings:
    """Return the validated settings of `recipe`, with each of `overrides` merged on top."""
    settings = merge_settings(_read_with_base(recipe) if recipe else {}, *overrides)
    settings.pop("format_version", None)
    for key in settings:
        if key not in RECIPE_FIELDS:
            raise FreqsegError(f"Unknown recipe key {key!r}. Did you mean {_find_closest_key(key)!r}?")
    try:
        Recipe.model_validate(nest_keys(settings))
    except ValidationError as error:
        if message := format_recipe_error(error):
            raise FreqsegError(message) from error
    return settings


def merge_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge tables with nested or dotted keys. Later layers take precedence, and None is skipped.

    A budget in minutes replaces one in steps, and vice versa.
    """
    settings: Settings = {}
    for layer in layers:
        overrides = {key: value for key, value in flatten_keys(layer) if value is not None}
        if any(key in overrides for key in BUDGET_KEYS):
            settings = {key: value for key, value in settings.items() if key not in BUDGET_KEYS}
        settings |= overrides
    return settings


def read_recipe_table(recipe: RecipeSource) -> dict[str, Any]:
    """Return the content of `recipe`, in the current format. Its `base` is not applied."""
    if isinstance(recipe, Recipe):
        return recipe.model_dump(exclude_none=True)
    path = BUILT_IN_RECIPES.get(str(recipe), Path(recipe))
    if not path.is_file():
        names = ", ".join(BUILT_IN_RECIPES)
        raise FreqsegError(f"{recipe} is not a file, nor one of the built-in recipes: {names}.")
    table = Recipe.apply_migrations(io.read_toml(path))  # type: ignore[operator]
    current_version = Recipe.model_fields["format_version"].default
    if (version := table.get("format_version", current_version)) != current_version:
        raise FreqsegError(f"{path} has format version {version}, which needs a newer freqseg. Upgrade it.")
    return table


def _read_with_base(recipe: RecipeSource) -> Settings:
    table = read_recipe_table(recipe)
    if (base := table.pop("base", None)) is None:
        return table
    if not isinstance(base, str) or base not in BUILT_IN_RECIPES:
        raise FreqsegError(
            f"{recipe}: base must be one of the built-in recipes: {', '.join(BUILT_IN_RECIPES)}."
        )
    return merge_settings(_read_with_base(base), table)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE with a TOML value. An unquoted word is a string, since shells remove quotes."""
    key, separator, value = (token.strip() for token in text.partition("="))
    if not (key and separator and value):
        raise FreqsegError(f"--set takes KEY=VALUE, such as loss.fourier=1, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, {"True": True, "False": False}.get(value, value)


def flatten_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value


def flatten_recipe(recipe: Recipe) -> Settings:
    return dict(flatten_keys(recipe.model_dump(exclude={"format_version"})))


def nest_keys(settings: Settings) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for dotted_key, value in settings.items():
        section, key = dotted_key.split(".")
        table.setdefault(section, {})[key] = value
    return table


def format_recipe_error(error: ValidationError) -> str:
    """Return one line for each invalid value. Missing values are valid, since the planner fills them in."""
    return format_validation_error(error, "Recipe: ", skip_missing=True, max_depth=2)


def _find_closest_key(key: str) -> str:
    suffix = key.rpartition(".")[2]
    same_suffix_keys = [candidate for candidate in RECIPE_FIELDS if candidate.endswith(f".{suffix}")]
    matches = get_close_matches(key, RECIPE_FIELDS, 1, 0.8) if "." in key else []
    return (matches or get_close_matches(key, same_suffix_keys or RECIPE_FIELDS, 1, 0))[0]
