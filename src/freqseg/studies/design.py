"""The tables that a study file describes: their sites, rows and settings. No data is read here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from freqseg.errors import FreqsegError, emit_warning
from freqseg.io.names import group_by
from freqseg.io.schema_errors import format_validation_error
from freqseg.metrics import METRIC_NAMES
from freqseg.runs.settings import BUDGET_KEYS, Settings, resolve_settings
from freqseg.runs.unused_settings import describe_unused_settings, get_explicit_settings
from freqseg.studies.parts import Parts
from freqseg.studies.results import AVERAGE_COLUMN, VALIDATION_COLUMN, RowDefinition
from freqseg.studies.schema import Group, Noise, RowOptions, StudyFile, Task, TrainingOptions, validate_names

_RESERVED_SETTINGS = {"train.seed": "seeds", "split.folds": "a task's folds", "split.fold": "a task's folds"}
_PART_SWEEP_PREFIXES = ("network.arguments.", "augment.arguments.", "losses.")


@dataclass(frozen=True)
class Arm:
    """One row of a table, and how its runs are trained.

    Attributes:
        unused_settings: For each message about settings without effect, whether the variant itself sets them.
    """

    row: RowDefinition
    settings: Settings
    unused_settings: dict[str, bool]
    parts: Parts
    label_directories: tuple[str, ...]
    noise: Noise | None


@dataclass(frozen=True)
class SiteSplit:
    """The training sites and the test sites of one model."""

    train: tuple[str, ...]
    test: tuple[str, ...]


@dataclass(frozen=True)
class TableDesign:
    name: str
    task: str
    splits: list[SiteSplit]
    fold_count: int | None
    arms: list[Arm]


def design_tables(study: StudyFile, directory: Path) -> list[TableDesign]:
    """Return the tables of every task. Recipe files and modules are relative to `directory`."""
    validate_names("metric", study.metrics, METRIC_NAMES)
    for options in (*study.groups.values(), *study.variants.values()):
        validate_names("task", options.tasks, study.tasks)
    for variant in study.variants.values():
        validate_names("group", variant.groups, study.groups)
    for name in study.sites.keys() & {VALIDATION_COLUMN, AVERAGE_COLUMN}:
        raise FreqsegError(f"the site name {name!r} is reserved for a column. Rename the site.")
    designs = []
    for name, task in study.tasks.items():
        validate_names("site", task.site_names, study.sites)
        if not (arms := list(_build_arms(study, name, directory))):
            raise FreqsegError(f"no variant applies to the task {name!r}. Check their tasks and groups.")
        designs += [TableDesign(title, name, s, task.folds, arms) for title, s in _split_sites(name, task)]
    _warn_of_unused_settings([arm for design in designs for arm in design.arms])
    return designs


def _warn_of_unused_settings(arms: Sequence[Arm]) -> None:
    """Warn only of settings that no row uses: a baseline, or one point of a sweep, may ignore them."""
    for variant, rows in group_by(arms, lambda arm: arm.row.variant_family).items():
        for message, is_own in rows[0].unused_settings.items():
            if all(message in arm.unused_settings for arm in (rows if is_own else arms)):
                emit_warning(f"{variant}: {message}" if is_own else message)


def _split_sites(name: str, task: Task) -> list[tuple[str, list[SiteSplit]]]:
    others = {site: tuple(other for other in task.sites if other != site) for site in task.sites}
    if task.design == "single-source":
        return [(f"{name}, from {site}", [SiteSplit((site,), test)]) for site, test in others.items()]
    if task.design == "leave-one-site-out":
        return [(name, [SiteSplit(train, (site,)) for site, train in others.items()])]
    return [(name, [SiteSplit(tuple(task.train), tuple(task.test))])]


def _expand_sweep(name: str, options: RowOptions) -> dict[str, dict[str, Any]]:
    points = [dict(zip(options.sweep, values, strict=True)) for values in product(*options.sweep.values())]
    return {" ".join([name, *(f"{key}={value}" for key, value in point.items())]): point for point in points}


def _format_row_name(group: str, variant: str) -> str:
    return f"{group}: {variant}" if group else variant


def _build_arms(study: StudyFile, task: str, directory: Path) -> Iterator[Arm]:
    for group_family, group in (study.groups or {"": Group()}).items():
        if task not in (group.tasks or [task]):
            continue
        variants = {
            name: (family, variant, point)
            for family, variant in study.variants.items()
            if task in (variant.tasks or [task]) and group_family in (variant.groups or [group_family])
            for name, point in _expand_sweep(family, variant).items()
        }
        if baseline := group.baseline or study.baseline:
            kind = f"variant, in the group {group_family!r}," if group_family else "variant"
            validate_names(f"{kind} for the baseline", [baseline], variants)
        for (group_name, group_point), name in product(_expand_sweep(group_family, group).items(), variants):
            family, variant, point = variants[name]
            row = RowDefinition(
                name=_format_row_name(group_name, name),
                group=group_name,
                variant=name,
                group_family=group_family,
                variant_family=family,
                sweep=group_point | point,
                baseline=_format_row_name(group_name, baseline) if baseline and name != baseline else None,
            )
            layers = study, study.tasks[task], group, variant
            try:
                yield Arm(
                    row,
                    *_resolve_settings(layers, row.sweep, directory),
                    _resolve_parts(layers, row.sweep, directory),
                    tuple(variant.labels or group.labels),
                    _resolve_noise(group.noise | variant.noise, row.sweep),
                )
            except FreqsegError as error:
                raise FreqsegError(f"{row.name}: {error}") from error


def _resolve_settings(
    layers: Sequence[TrainingOptions], sweep: Mapping[str, Any], directory: Path
) -> tuple[Settings, dict[str, bool]]:
    """Return the merged settings, and their `Arm.unused_settings`. The last of `layers` is the variant."""
    recipe = next((layer.recipe for layer in reversed(layers) if layer.recipe), None)
    overrides: list[dict[str, Any]] = []
    for layer in layers:
        overrides += [layer.settings, {"train.steps": layer.steps, "train.minutes": layer.minutes}]
    overrides.append({k: v for k, v in sweep.items() if not k.startswith(("noise.", *_PART_SWEEP_PREFIXES))})
    for key in _RESERVED_SETTINGS.keys() & {key for layer in overrides for key in layer}:
        raise FreqsegError(f"The study sets {key} for each run. Give {_RESERVED_SETTINGS[key]} instead.")
    source = directory / recipe if recipe and recipe.endswith(".toml") else recipe
    settings = resolve_settings(source, *overrides)
    if not any(key in settings for key in BUDGET_KEYS):
        raise FreqsegError("There is no budget. Give steps or minutes.")
    explicit_settings = get_explicit_settings(source, *overrides)
    unused_settings: dict[str, bool] = {}
    for is_own in (False, True):
        subset = {k: v for k, v in explicit_settings.items() if (k in layers[-1].settings) == is_own}
        unused_settings |= dict.fromkeys(describe_unused_settings(settings, subset), is_own)
    return settings, unused_settings


def _resolve_parts(layers: Sequence[TrainingOptions], sweep: Mapping[str, Any], directory: Path) -> Parts:
    tables: dict[str, Any] = {"network": None, "augment": None, "losses": {}}

    def copy_part(part: Any) -> dict[str, Any] | None:
        return part and dict(part) | {"arguments": dict(part.arguments)}

    for layer in layers:
        if layer.network or "network.name" in layer.settings:  # A built-in network replaces a custom one.
            tables["network"] = copy_part(layer.network)
        tables["augment"] = copy_part(layer.augment) or tables["augment"]
        tables["losses"] |= {name: copy_part(loss) for name, loss in layer.losses.items()}
    if "network.name" in sweep:
        tables["network"] = None
    for key, value in sweep.items():
        if key.startswith(_PART_SWEEP_PREFIXES):
            *parents, leaf = key.split(".")
            try:
                reduce(lambda table, name: table[name], parents, tables)[leaf] = value
            except (KeyError, TypeError) as error:
                raise FreqsegError(f"The sweep sets {key}, but that part is not defined.") from error
    try:
        options = TrainingOptions(**tables)
    except ValidationError as error:
        raise FreqsegError(format_validation_error(error)) from error
    return Parts(directory, options.network, options.losses, options.augment)


def _resolve_noise(options: dict[str, Any], sweep: Mapping[str, Any]) -> Noise | None:
    options = options | {k.removeprefix("noise."): v for k, v in sweep.items() if k.startswith("noise.")}
    try:
        return Noise(**options) if options else None
    except ValidationError as error:
        message = format_validation_error(error, "noise: ", list_valid_keys=lambda _: Noise.model_fields)
        raise FreqsegError(f'{message} An example is noise = {{ kind = "jitter", mm = 1 }}.') from error
