"""The recipe: every setting of a run. docs/reference/recipes.md describes each key.

The planner fills in the fields that have no default.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from freqseg.data.preprocess import Method
from freqseg.io.records import Record
from freqseg.networks.spec import DEFAULT_ENCODER, EncoderName, NetworkName

Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Shape = Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=3)]
PerAxis = Positive | list[Positive] | None

# Clipping bounds each step, which permits the high rate that a run of minutes needs.
SGD_DEFAULTS = {"learning_rate": 0.3, "weight_decay": 3e-5, "clip_norm": 1.0}
BAND_SHAPE_OPTIONS = ("divisor", "cutoff_mm", "window", "roll_off")  # The full band has no use for these.


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Train(Section):
    minutes: Positive | None = None
    steps: Count | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if self.minutes and self.steps:
            raise ValueError("give minutes or steps, not both")
        return self


class Split(Section):
    validation: Annotated[float, Field(ge=0, lt=1)] | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: int = Field(default=0, ge=0)


class Data(Section):
    dims: Literal[2, 3]
    spacing: Annotated[list[Positive], Field(min_length=2, max_length=3)]
    normalise: Method | list[Method]
    flatten_sigma: Positive
    patch: Shape
    batch: Count
    foreground: Fraction = 0.6
    labelled_slices: bool = False
    centre_crop: bool = False
    side: Count | None = None
    keep_pixel_size: bool = False


class Network(Section):
    name: NetworkName = "fast-unet"
    width: Positive = 1.0
    widths: list[Count] = []
    strides: list[list[Literal[1, 2]]] = []
    kernels: list[list[Literal[1, 3, 5]]] = []
    encoder: EncoderName = DEFAULT_ENCODER
    weights: str | None = None
    output_stride: Literal[1, 2, 4] = 4


class Augment(Section):
    affine: Fraction = 0.7
    rotation: float = Field(25.0, ge=0, le=180)
    tilt: bool
    scale: Fraction = 0.3
    elastic: float = Field(0.04, ge=0, le=0.25)
    mirror: bool
    frames: Fraction
    contrast: Fraction
    shading: Fraction
    noise: Fraction = 0.5
    spectrum: Fraction = 0.5
    noise_level: Weight
    jitter: Fraction
    colour: Fraction = 0.0


class Loss(Section):
    dice: Weight = 1.0
    cross_entropy: Weight = 1.0
    fourier: Weight = 0.0
    boundary: Weight = 0.0
    lrfs: Weight = 0.0


class Fourier(Section):
    band: str = "full"
    divisor: PerAxis = None
    window: str = "symmetric"
    cutoff_mm: PerAxis = None
    inner_divisor: PerAxis = None
    inner_cutoff_mm: PerAxis = None
    roll_off: Fraction = 0.0
    frequency_weights: list[list[float]] | None = None
    include_background: bool = True
    reduction: Literal["mean", "sum"] = "mean"


class Lrfs(Section):
    layer: str | list[str] | None = None
    start: Fraction = 0.1
    every: Count = 1
    samples: Count | None = None
    gradient: Literal["both", "stopped"] = "both"
    scale_free: bool = False
    cutoff_mid: Fraction = 0.3
    cutoff_high: Fraction = 0.7
    reference_mid: Positive = 1.0
    reference_high: Positive = 1.0


class Optimizer(Section):
    name: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    learning_rate: Positive = 2e-3
    muon_rate: Positive = 0.01
    encoder_rate: Positive = 1e-3
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: Weight = 0.01
    schedule: Literal["trapezoid", "polynomial", "cosine", "constant"] = "trapezoid"
    warmup: Fraction = 0.02
    clip_norm: Weight = 0.0

    @model_validator(mode="before")
    @classmethod
    def _apply_sgd_defaults(cls, content: Any) -> Any:
        return (
            SGD_DEFAULTS | content if isinstance(content, dict) and content.get("name") == "sgd" else content
        )


class Finetune(Section):
    base_fraction: float = Field(default=0.5, ge=0, lt=1)


class Predict(Section):
    window: Shape
    overlap: float = Field(0.25, ge=0, le=0.9)
    mirror: bool
    single_part: list[int]


class Recipe(Section, Record):
    """A migration also receives the partial tables of users' recipe files."""

    format_version: Literal[1] = 1
    train: Train = Train()
    split: Split = Split()
    data: Data
    network: Network = Network()
    augment: Augment
    loss: Loss = Loss()
    fourier: Fourier = Fourier()
    lrfs: Lrfs = Lrfs()
    optimizer: Optimizer = Optimizer()
    finetune: Finetune = Finetune()
    predict: Predict
