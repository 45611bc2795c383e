"""The trained model from which `train --from` starts."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from freqseg.errors import FreqsegError
from freqseg.hardware import get_channels_last_format
from freqseg.inference.card import ModelCard
from freqseg.inference.custom_network import NetworkSource
from freqseg.inference.digests import compute_model_hash
from freqseg.inference.folds import find_model_directories
from freqseg.inference.model import Model, StrPath, load_model
from freqseg.runs.directory import RunDirectory
from freqseg.runs.record import RunRecord, compute_case_digest, shorten_digest

type BaseSource = StrPath | Model


@dataclass(frozen=True)
class BaseRun:
    """A model, with its `run.json` if that is available. Its files and the caller's `Model` never change."""

    model: Model
    model_hash: str
    path: Path | None = None
    record: RunRecord | None = None

    @classmethod
    def from_source(cls, source: BaseSource, network: NetworkSource | None) -> Self:
        if isinstance(source, Model):
            if source.other_members:
                raise FreqsegError(
                    "init is an ensemble, which cannot be fine-tuned. Load one of its members."
                )
            return cls(
                replace(source, network=deepcopy(source.network), warnings=()), compute_model_hash(source)
            )
        path = Path(source)
        if (directories := find_model_directories(path)) != [path]:
            raise FreqsegError(
                f"{path} is a cross-validation, whose ensemble cannot be fine-tuned. Start from one fold, "
                f"such as {directories[0]}."
            )
        model, directory = load_model(path, device="cpu", network=network), RunDirectory(path)
        record = directory.read_record() if directory.record_file.exists() else None
        if model.warnings:  # They name its directory, which must not enter run.json.
            model.warnings = ("The training of the base model was stopped early.",)
        return cls(model, compute_model_hash(model), path, record)

    @property
    def metadata(self) -> ModelCard:
        return self.model.metadata

    def move_to(self, device: torch.device) -> None:
        layout = get_channels_last_format(self.metadata.network.dims)
        self.model.network.to(device, memory_format=layout)  # type: ignore[call-overload]
        self.model.device = device

    def validate_output_directory(self, path: Path) -> None:
        if self.path and path.resolve().is_relative_to(self.path.resolve()):
            raise FreqsegError(
                f"The output directory {path} is, or is within, the base run {self.path}, which is never "
                "modified. Choose another directory with -o."
            )

    def find_trained_cases(self, image_digests: Sequence[str], label_digests: Sequence[str]) -> list[bool]:
        """Return, for each case, whether `record` shows that this model or an ancestor trained on it."""
        if (record := self.record) is None:
            return [False] * len(image_digests)
        trained_images = set(record.trained_images)
        # Version 0.1.0 stored only digests that include the label and the index of the patient's group.
        legacy_names = set() if trained_images else record.cases.keys() - set(record.validation)
        legacy_digests = {record.cases[name] for name in legacy_names}
        groups = range(len(record.cases) if legacy_digests else 0)
        return [
            shorten_digest(image) in trained_images
            or any(compute_case_digest(image, label, group) in legacy_digests for group in groups)
            for image, label in zip(image_digests, label_digests, strict=True)
        ]
