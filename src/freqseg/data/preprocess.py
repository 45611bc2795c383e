"""From a scan to the network's input."""

from collections.abc import Iterator, Sequence
from math import prod, sqrt
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from freqseg.data import normalise
from freqseg.data.axes import Axes
from freqseg.data.case_statistics import AIR_HU, compute_percentiles
from freqseg.data.outliers import remove_outliers
from freqseg.data.resample import Box, resize, resize_labels
from freqseg.errors import FreqsegError
from freqseg.io import MAX_VOXELS, Image
from freqseg.spectral.flattening import apply_flattening

Method = Literal[
    "flatten", "z-score", "masked-z-score", "slice-z-score", "unit-range", "relative", "fixed", "ct"
]
MAX_MAGNITUDE = 1e4  # of the network's input, which is stored in float16
Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Channel(BaseModel):
    """One channel's normalisation. The training statistics apply to "relative", "fixed" and "ct"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: Method
    window: tuple[float, float]  # intensities are clipped to it
    mean: float
    spread: Length
    darkest: tuple[float, float]  # the range of the cases' 1st percentiles
    brightest: tuple[float, float]  # and of their 99th

    def is_on_training_scale(self, low: float, high: float) -> bool:
        """For a scan whose 1st and 99th percentiles are `low` and `high`."""
        darkest = self.darkest
        if self.method == "ct":  # scanners fill the corners outside their field of view with values below air
            low, darkest = max(low, AIR_HU), (max(darkest[0], AIR_HU), max(darkest[1], AIR_HU))
        training_range = self.brightest[1] - darkest[0]
        return bool(
            abs(low - np.clip(low, *darkest)) < 0.3 * training_range
            and abs(high - np.clip(high, *self.brightest)) < 0.6 * training_range
        )


class Preprocessing(BaseModel):
    """Part of a stored model: a change to what any field means needs a new format version.

    Attributes:
        slice_axis: Which of R, A and S (0 to 2) comes first in the working order.
        spacing: The working voxel size. With two values, slices stay as they are.
        has_spacing: Whether `spacing` is in mm, or else in the pixels of a typical training image.
        field_of_view: The width of a typical training slice. A scan without a spacing is scaled to it.
        pixel_size: If set, a scan without a spacing is assumed to have this pixel size instead.
        flatten_sigma: The standard deviation of the low-pass that "flatten" removes.
        crop: Rows and columns to keep around the middle of each slice. The rest counts as background.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    slice_axis: int = Field(ge=0, le=2)
    spacing: tuple[Length, ...] = Field(min_length=2, max_length=3)
    has_spacing: bool
    field_of_view: Length
    pixel_size: Length | None = None
    flatten_sigma: Length
    channels: tuple[Channel, ...] = Field(min_length=1)
    crop: tuple[PositiveInt, PositiveInt] | None = None

    def get_axes(self, image: Image) -> Axes:
        return Axes.from_image(image, self.slice_axis)

    def get_spacing(self, axes: Axes) -> tuple[float, ...]:
        """The scan's spacing in the model's unit, in the working order."""
        if self.has_spacing and axes.image.has_spacing:
            return axes.spacing
        pixel_size = self.pixel_size or self.field_of_view / sqrt(prod(axes.shape[1:]))
        return tuple(step * pixel_size / sqrt(prod(axes.spacing[1:])) for step in axes.spacing)

    def get_working_shape(self, axes: Axes) -> tuple[int, ...]:
        sizes = np.multiply(axes.shape, self.get_spacing(axes))
        dims = len(self.spacing)
        # The offset makes a size at x.5 round up regardless of the header's precision.
        shape = (*axes.shape[:-dims], *(max(1, round(n + 1e-3)) for n in sizes[-dims:] / self.spacing))
        if prod(shape) * len(self.channels) > MAX_VOXELS // 4:
            raise FreqsegError(
                f"{axes.image.path} would have {' × '.join(map(str, shape))} voxels at the model's "
                "resolution. Check the spacing and its unit in the header, or crop the scan."
            )
        return shape

    def prepare_image(self, image: Image) -> Tensor:
        """The network's input, (C, D, H, W)."""
        volume = self.resample(image)
        for values, channel in zip(volume, self.channels, strict=True):
            values.copy_(self.normalise_channel(values, channel))
        return volume

    def resample(self, image: Image) -> Tensor:
        """Return (C, D, H, W) on the working grid, without outliers and before normalisation."""
        axes = self.get_axes(image)
        if image.channels != len(self.channels):
            raise FreqsegError(
                f"{image.path} has {image.channels} channel(s), but the model takes {len(self.channels)}. "
                "Give the same channels as in training, in the same order."
            )
        if len(self.spacing) == 3 and axes.shape[0] == 1:
            raise FreqsegError(f"{image.path} is a single slice, but the model is 3-D. Give a whole volume.")
        shape = self.get_working_shape(axes)
        cleaned = remove_outliers(
            axes.to_working_order(image.array), image.padding_value, self.background_intensity
        )
        return resize(cleaned, shape)[:, *self.get_crop_box(shape)].contiguous()

    @property
    def background_intensity(self) -> float:
        """The highest intensity that may replace padding."""
        return AIR_HU if all(channel.method == "ct" for channel in self.channels) else 0

    def normalise_channel(self, values: Tensor, channel: Channel) -> Tensor:
        """Return the normalised (D, H, W) `values`, which may be overwritten. The ONNX export traces this."""
        match channel.method:
            case "ct" | "fixed" | "relative":
                if channel.method == "relative":
                    normalise.divide_by_median(values.view(-1))
                values.clamp_(*channel.window).sub_(channel.mean).div_(channel.spread)
            case "flatten":
                sigmas = [0, *(self.flatten_sigma / step for step in self.spacing)][-3:]
                values = apply_flattening(values[None, None], sigmas)[0, 0]
            case "masked-z-score":
                normalise.apply_masked_z_score(values.view(-1))
            case "slice-z-score":
                normalise.apply_z_score(values.flatten(1))
            case "unit-range":
                normalise.scale_to_unit_range(values.view(-1))
            case "z-score":
                normalise.apply_z_score(values.view(-1))
        return values.clamp_(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    def prepare_label(self, indices: np.ndarray, image: Image) -> Tensor:
        """Class indices on the grid of `image`, as (D, H, W) on the working grid."""
        axes = self.get_axes(image)
        shape = self.get_working_shape(axes)
        return resize_labels(axes.to_working_order(indices)[0], shape)[self.get_crop_box(shape)]

    def get_crop_box(self, shape: Sequence[int]) -> Box:
        """The part of a working grid of this `shape` that is kept."""
        crop_shape = (shape[0], *(self.crop or shape[1:]))
        starts = [
            torch.sym_max(0, size - crop_size) // 2 for size, crop_size in zip(shape, crop_shape, strict=True)
        ]
        return tuple(slice(start, start + size) for start, size in zip(starts, crop_shape, strict=True))

    def find_warnings(self, image: Image) -> Iterator[str]:
        """The properties of a scan that make its mask unreliable, regardless of the network."""
        if self.has_spacing and not image.has_spacing:
            assumption = (
                f"have pixels of {self.pixel_size:.3g}"
                if self.pixel_size
                else f"span {self.field_of_view:.0f}"
            )
            yield f"{image.path} gives no spacing; it is assumed to {assumption} mm."
        if not any(channel.method in ("ct", "fixed") for channel in self.channels):
            return
        percentiles = compute_percentiles(self.get_axes(image).to_working_order(image.array))
        for channel, (low, _, high) in zip(self.channels, percentiles, strict=True):
            if channel.method in ("ct", "fixed") and not channel.is_on_training_scale(low, high):
                unit = "Hounsfield units" if channel.method == "ct" else "the unit of the training scans"
                yield (
                    f"{image.path} has intensities on another scale than in training: {low:.4g} to "
                    f"{high:.4g}, against {channel.darkest[0]:.4g} to {channel.brightest[1]:.4g}. "
                    f"Check that it is in {unit}; its mask is not to be trusted."
                )
