"""`model.json`: everything that prediction needs besides the weights."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from freqseg.data.labels import LabelSpec
from freqseg.data.preprocess import Preprocessing
from freqseg.inference.expected_dice import DiceCalibration, compute_flag_threshold
from freqseg.inference.trust import TrainingSummary
from freqseg.io.records import Record, read_record
from freqseg.networks.spec import NetworkSpec

METADATA_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"


class Decoding(BaseModel):
    """The sliding window, and in `single_part` the class indices to which island removal applies."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    window: tuple[Annotated[int, Field(ge=1, le=4096)], ...]
    overlap: float = Field(ge=0, le=0.9)
    mirror: bool
    single_part: tuple[int, ...]


class ValidationScores(BaseModel):
    """The mean Dice of the held-out cases, as they are and with simulated artefacts.

    `degraded_dice` is None if the time budget did not cover every artefact.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    dice: float = Field(ge=0, le=1)
    degraded_dice: float | None = Field(default=None, ge=0, le=1)
    case_count: int = Field(ge=1)


class ModelCard(Record):
    """A model's metadata. The end of training sets `version`, `date`, `validation` and `calibration`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    network: NetworkSpec
    preprocessing: Preprocessing
    labels: LabelSpec
    decoding: Decoding
    channel_names: tuple[str, ...] = ()  # empty if the data set did not name its channels
    training: TrainingSummary | None = None  # None until the training cases have been measured
    version: str | None = None  # of freqseg
    date: str | None = None  # ISO 8601
    validation: ValidationScores | None = None
    calibration: DiceCalibration = DiceCalibration()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        network, class_count = self.network, len(self.labels.class_names)
        if not (
            network.dims == len(self.preprocessing.spacing) == len(self.decoding.window)
            and network.in_channels == len(self.preprocessing.channels)
            and network.classes == len(self.labels.channels)
            and network.background_channel == (not self.labels.regions)
            and all(0 < index < class_count for index in self.decoding.single_part)
            and all(0 < index < class_count for index in (self.training.sizes if self.training else ()))
        ):
            raise ValueError("its sections disagree on the number of axes, channels or classes")
        return self

    @property
    def flag_threshold(self) -> float:
        return compute_flag_threshold(self.validation.dice if self.validation else None)

    def get_min_component_volume(self, class_index: int) -> float:
        """Return the smallest plausible component: an eighth of the smallest plausible volume."""
        size = self.training.sizes.get(class_index) if self.training else None
        return size.low / 8 if size else 0


def compute_mean_degraded_dice(models: Sequence[ModelCard]) -> float | None:
    """Average over the held-out cases of one model, or of several folds. None unless each has the score."""
    validations = [model.validation for model in models if model.validation]
    scores = [item.degraded_dice for item in validations if item.degraded_dice is not None]
    return fmean(scores, [item.case_count for item in validations]) if len(scores) == len(models) else None


def read_metadata(run_directory: Path) -> ModelCard:
    return read_record(run_directory / METADATA_FILE, ModelCard)
