"""The validated arguments of one call of `train`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from freqseg.data.cases import Dataset
from freqseg.data.layouts import find_dataset
from freqseg.data.mapping import LabelMapping, MappingSource, parse_label_mapping
from freqseg.data.pooling import pool_datasets
from freqseg.errors import FreqsegError
from freqseg.inference.model import StrPath
from freqseg.networks.spec import CUSTOM_NETWORK
from freqseg.runs.base_model import BaseRun, BaseSource
from freqseg.runs.custom_parts import CustomParts
from freqseg.runs.settings import DEFAULT_MINUTES, RecipeSource, Settings, merge_settings, resolve_settings
from freqseg.runs.unused_settings import get_explicit_settings

FINE_TUNING_MINUTES = 1.0

type DataSources = StrPath | Dataset | Sequence[StrPath | Dataset]


@dataclass(frozen=True)
class TrainingRequest:
    """What to train.

    Attributes:
        explicit_settings: The subset of `settings` that causes a warning if it has no effect.
        start_time: The `time.monotonic()` from which `train.minutes` counts.
        base: The model to fine-tune, if any.
    """

    sources: Sequence[Path | Dataset]
    settings: Settings
    explicit_settings: Settings
    parts: CustomParts
    label_mapping: LabelMapping
    start_time: float
    base: BaseRun | None = None

    @property
    def parent(self) -> str | None:
        return self.base.model_hash if self.base else None

    @property
    def settings_with_budget(self) -> Settings:
        minutes = FINE_TUNING_MINUTES if self.base else DEFAULT_MINUTES
        return merge_settings({"train.minutes": minutes}, self.settings)

    @classmethod
    def from_arguments(
        cls,
        data: DataSources,
        parts: CustomParts,
        recipe: RecipeSource | None,
        settings: Mapping[str, Any] | None,
        *,
        minutes: float | None,
        steps: int | None,
        seed: int | None,
        label_mapping: MappingSource = None,
        start_time: float | None = None,
        check_unused: bool = True,
        init: BaseSource | None = None,
    ) -> Self:
        start_time = time.monotonic() if start_time is None else start_time
        base = None if init is None else BaseRun.from_source(init, parts.network)
        if base and parts.network is None and not base.metadata.network.architecture.is_built_in:
            parts = replace(parts, network=base.model.network)  # `init` is a loaded model.
        overrides = (settings or {}, {"train.minutes": minutes, "train.steps": steps, "train.seed": seed})
        return cls(
            list_data_sources(data),
            resolve_settings(
                recipe, *overrides, {"network.name": None if parts.network is None else CUSTOM_NETWORK}
            ),
            get_explicit_settings(recipe, *overrides) if check_unused else {},
            parts,
            parse_label_mapping(label_mapping),
            start_time,
            base,
        )


def list_data_sources(data: DataSources) -> list[Path | Dataset]:
    items = [data] if isinstance(data, str | PathLike | Dataset) else data
    sources = [item if isinstance(item, Dataset) else Path(item) for item in items]
    resolved_paths = [source.resolve() for source in sources if isinstance(source, Path)]
    for path in resolved_paths:
        if resolved_paths.count(path) > 1:
            raise FreqsegError(f"The data set {path} is given twice. Give each data set once.")
    return sources


def find_pooled_dataset(sources: Sequence[Path | Dataset], label_mapping: LabelMapping) -> Dataset:
    dataset = pool_datasets([find_dataset(item) if isinstance(item, Path) else item for item in sources])
    return replace(dataset, label_mapping=label_mapping) if label_mapping else dataset
