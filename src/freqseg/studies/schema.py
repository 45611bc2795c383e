"""The schema of a study file, and the merging of a scale into it."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from freqseg.errors import FreqsegError
from freqseg.io.manifest import SplitName
from freqseg.io.schema_errors import format_validation_error
from freqseg.runs.recipe import Count, Positive
from freqseg.runs.settings import flatten_keys
from freqseg.studies.parts import Part, WeightedPart


def _wrap_name(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


Names = Annotated[list[str], BeforeValidator(_wrap_name)]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Noise(StrictModel):
    kind: Literal["jitter", "over", "under", "polygon"]
    mm: Positive


class Site(StrictModel):
    path: Annotated[str, BeforeValidator(str)]
    first: Count | None = None
    last: Count | None = None
    split: Annotated[list[SplitName], BeforeValidator(_wrap_name)] = []
    labels: str | None = None
    merge: dict[int, int] = {}


class TrainingOptions(StrictModel):
    """The keys that the study, a task, a group and a variant share. Later ones in that order override."""

    recipe: str | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    settings: dict[str, Any] = {}
    network: Part | None = None
    losses: dict[str, WeightedPart] = {}
    augment: Part | None = None


class Task(TrainingOptions):
    train: Names = []
    test: Names = []
    design: Literal["single-source", "leave-one-site-out"] | None = None
    sites: Names = []
    folds: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def validate_sites(self) -> Self:
        is_explicit = self.train and not self.design and not self.sites
        is_generated = self.design and len(self.sites) > 1 and not self.train and not self.test
        if not (is_explicit or is_generated):
            raise ValueError("give either train and test, or a design and two or more sites")
        if len({*self.site_names}) < len(self.site_names):
            raise ValueError("a site is named twice, but a run must not train on its test sites")
        return self

    @property
    def site_names(self) -> list[str]:
        return self.train + self.test + self.sites


class RowOptions(TrainingOptions):
    """The keys that groups and variants share."""

    labels: Names = []
    noise: dict[str, Any] = {}  # Validated later, because a sweep may supply the missing keys.
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    tasks: Names = []


class Group(RowOptions):
    baseline: str | None = None


class Variant(RowOptions):
    groups: Names = []


class StudyFile(TrainingOptions):
    format_version: Literal[1] = 1
    title: str
    scale: str | None = None
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = [0, 1, 2]
    baseline: str | None = None
    metrics: Annotated[Names, Field(min_length=1)] = ["dice"]
    spread: Literal["patients", "seeds"] = "patients"
    confidence: float = Field(0.95, gt=0, lt=1)
    map: dict[str, str | int] = {}
    sites: dict[str, Site]
    tasks: Annotated[dict[str, Task], Field(min_length=1)]
    groups: dict[str, Group] = {}
    variants: Annotated[dict[str, Variant], Field(min_length=1)]


def parse_study(content: Mapping[str, Any], scale: str | None, overrides: Mapping[str, Any]) -> StudyFile:
    """Validate a study file's `content` at `scale`, or at its default scale, with `overrides` on top."""
    content = dict(content)
    scales = content.pop("scales", {})
    if not isinstance(scales, dict) or not all(isinstance(table, dict) for table in scales.values()):
        raise FreqsegError("scales must contain tables. Write each as [scales.NAME].")
    if scale := scale or content.get("scale") or next(iter(scales), None):
        validate_names("scale", [str(scale)], scales)
        content = _merge_tables(content, scales[str(scale)]) | {"scale": scale}
    try:
        return StudyFile.model_validate(_merge_tables(_merge_tables({}, content), overrides))
    except ValidationError as error:
        raise FreqsegError(format_validation_error(error, list_valid_keys=_list_valid_keys)) from error


def validate_names(kind: str, names: Collection[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            matches = get_close_matches(name, valid_names, 1, 0)
            remedy = f"Did you mean {matches[0]!r}?" if matches else "Define it, or remove the reference."
            raise FreqsegError(f"there is no {kind} {name!r}. {remedy}")


def _merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge tables key by key and replace other values. A budget replaces one of either unit."""
    replaced_keys = ("steps", "minutes") if "steps" in overrides or "minutes" in overrides else ()
    merged = {key: value for key, value in base.items() if key not in replaced_keys}
    for key, value in overrides.items():
        if isinstance(value, dict) and key != "arguments":
            table = merged[key] if isinstance(merged.get(key), dict) else {}
            is_dotted = key in ("settings", "sweep")
            value = (
                dict(flatten_keys(table)) | dict(flatten_keys(value))
                if is_dotted
                else _merge_tables(table, value)
            )
        merged[key] = value
    return merged


def _list_valid_keys(location: Sequence[str]) -> list[str]:
    if len(location) == 1:
        return [*StudyFile.model_fields, "scales"]
    if len(location) == 3 and location[0] in ("sites", "tasks", "groups", "variants"):
        return list(get_args(StudyFile.model_fields[location[0]].annotation)[1].model_fields)
    return list((WeightedPart if "losses" in location else Part).model_fields)
