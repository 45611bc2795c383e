"""Prediction from a scan to its log-probabilities, as stages that export with symbolic shapes.

Normalisation, outlier bounds and window placement are traced from the functions that `predict` calls. Each
stage is traced on its own, with new size symbols: torch cannot trace interpolation to a data-dependent size,
and takes minutes to simplify the nested size expressions of a single trace.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from freqseg.data.outliers import find_clip_bounds, find_padding
from freqseg.inference.card import ModelCard
from freqseg.inference.probabilities import activate_logits
from freqseg.inference.windows import compute_gaussian_weights, compute_window_starts, fit_window_size
from freqseg.spectral.order_statistics import sort_sample

PLACEHOLDER_DOMAIN = "freqseg"  # of the node that stands for the network, applied to each window
MIN_PROBABILITY = 1e-30


class Stage(NamedTuple):
    """A function to export. The graphs of stages are connected by the names of their inputs and outputs."""

    function: Callable[..., Tensor | tuple[Tensor, ...]]
    input_names: Sequence[str]
    output_names: Sequence[str]


class Example(NamedTuple):
    tensor: Tensor
    dynamic_axes: Sequence[int]


@dataclass(frozen=True)
class ScanPipeline:
    """Maps "images" and "scan_spacing" to "scan_logits", on the scan's grid in the working order.

    The layout is (slices, C, rows, columns) for a 2-D network, and else (1, C, slices, rows, columns).

    Attributes:
        multiple: What each size of the network's input must be a multiple of.
    """

    metadata: ModelCard
    multiple: Sequence[int]

    @property
    def stages(self) -> list[Stage]:
        positions = ["slice_positions", "row_positions", "column_positions"]
        return [
            Stage(self._plan_grid, ["images", "scan_spacing"], ["grid"]),
            Stage(self._resample_scan, ["images", "grid"], ["resampled"]),
            Stage(self._normalise_volume, ["resampled"], ["volume"]),
            Stage(self._place_windows, ["volume"], positions),
            Stage(self._blend_windows, ["volume", *positions], ["probabilities"]),
            Stage(self._restore_grid, ["probabilities", "grid", "images"], ["scan_logits"]),
        ]

    def create_examples(self) -> dict[str, Example]:
        """Return the stages' inputs. Sizes differ and exceed 1, so that none is traced as a special case."""
        spec, window = self.metadata.network, (1, *self.metadata.decoding.window)[-3:]
        shape = [size + 5 + 2 * axis for axis, size in enumerate(window)]
        volume = Example(torch.zeros(spec.in_channels, *shape), (1, 2, 3))
        if is_2d := spec.dims == 2:
            images = Example(torch.zeros(37, spec.in_channels, 41, 43), (0, 2, 3))
        else:
            images = Example(torch.zeros(1, spec.in_channels, 37, 41, 43), (2, 3, 4))
        return {
            "images": images,
            "scan_spacing": Example(torch.ones(3), ()),
            "grid": Example(torch.zeros(shape, dtype=torch.bool), (0, 1, 2)),
            "resampled": volume,
            "volume": volume,
            "slice_positions": Example(torch.zeros(3, 1 if is_2d else 4).long(), (0,) if is_2d else (0, 1)),
            "row_positions": Example(torch.zeros(5, 6).long(), (0, 1)),
            "column_positions": Example(torch.zeros(7, 8).long(), (0, 1)),
            "probabilities": Example(torch.zeros(len(self.metadata.labels.values), *shape), (1, 2, 3)),
        }

    def _plan_grid(self, images: Tensor, spacing: Tensor) -> Tensor:
        """Return an empty tensor of `Preprocessing.working_shape`. A `spacing` of zeros means unknown."""
        preprocessing, dims = self.metadata.preprocessing, self.metadata.network.dims
        shape = _get_scan_shape(images)
        sizes = torch.cat([torch.full((1,), size) for size in shape]).double()
        has_spacing = spacing.min() > 0
        spacing = spacing.double().where(has_spacing, 1)
        pixel_size = preprocessing.pixel_size or preprocessing.field_of_view / (sizes[1] * sizes[2]).sqrt()
        assumed_spacing = spacing * pixel_size / (spacing[1] * spacing[2]).sqrt()
        spacing = (
            spacing.where(has_spacing, assumed_spacing) if preprocessing.has_spacing else assumed_spacing
        )
        working_sizes = (sizes * spacing)[-dims:] / torch.tensor(preprocessing.spacing, dtype=torch.float64)
        counts = (working_sizes + 1e-3).round().clamp(min=1).long()
        return torch.zeros(*shape[:-dims], *counts.tolist(), dtype=torch.bool)

    def _resample_scan(self, images: Tensor, grid: Tensor) -> Tensor:
        """`Preprocessing.resample`."""
        channels = []
        for values in images.transpose(0, 1).flatten(1).unbind():
            background_intensity = self.metadata.preprocessing.background_intensity
            padding_value, fill_value = find_padding(sort_sample(values), None, background_intensity)
            filled = fill_value.where(values == padding_value, values)
            channels.append(filled.clamp(*find_clip_bounds(filled, sort_sample(filled))))
        volume = _resize_volume(torch.stack(channels).view(-1, *_get_scan_shape(images)), grid.shape)
        return _pad_volume(volume, [-margin for margin in self._compute_crop_margins(grid.shape)])

    def _compute_crop_margins(self, shape: Sequence[int]) -> list[int]:
        """Return the voxels that the centre crop removes, in the order of `functional.pad`."""
        if self.metadata.preprocessing.crop is None:
            return []
        box = self.metadata.preprocessing.get_crop_box(shape)
        return [
            n for axis in (2, 1) for n in (box[axis].start, torch.sym_max(0, shape[axis] - box[axis].stop))
        ]

    def _normalise_volume(self, volume: Tensor) -> Tensor:
        preprocessing = self.metadata.preprocessing
        pairs = zip(volume.unbind(), preprocessing.channels, strict=True)
        return torch.stack(
            [preprocessing.normalise_channel(values.clone(), channel) for values, channel in pairs]
        )

    def _place_windows(self, volume: Tensor) -> tuple[Tensor, ...]:
        """Return, for each axis, the (window count, window size) positions of the windows' voxels."""
        decoding, shape = self.metadata.decoding, volume.shape[1:]
        window = map(
            fit_window_size, decoding.window, shape[-len(self.multiple) :], self.multiple, strict=True
        )
        return tuple(
            compute_window_starts(size, window_size, decoding.overlap)[:, None] + torch.arange(window_size)
            for size, window_size in zip(shape, [1, *window][-3:], strict=True)
        )

    def _blend_windows(self, volume: Tensor, *positions: Tensor) -> Tensor:
        """`predict_sliding_window`, with all windows gathered at once and their outputs scattered back."""
        spec, shape, value_count = self.metadata.network, volume.shape[1:], len(self.metadata.labels.values)
        window = [axis_positions.shape[1] for axis_positions in positions[-spec.dims :]]
        indices, weights = _index_windows(shape, positions)
        # Positions outside the volume index an appended zero.
        patches = functional.pad(volume.flatten(1), (0, 1)).index_select(1, indices)
        patches = patches.view(spec.in_channels, -1, *window).transpose(0, 1)
        views = torch.stack([patches, patches.flip(-1)] if self.metadata.decoding.mirror else [patches], 1)
        logits_shape = (*views.shape[:2], value_count, *window)
        logits = torch.onnx.ops.symbolic(
            f"{PLACEHOLDER_DOMAIN}::Network", [views], dtype=torch.float32, shape=logits_shape, version=1
        )
        original, *flipped = activate_logits(logits.movedim(2, 0)).unbind(2)
        mean = (original + flipped[0].flip(-1)) / 2 if flipped else original
        weighted = torch.cat([mean.reshape(value_count, -1) * weights, weights[None]])
        sums = weighted.new_zeros(value_count + 1, prod(shape) + 1)
        sums = sums.scatter_add(1, indices.expand_as(weighted), weighted)[:, :-1]
        return (sums[:-1] / sums[-1]).view(value_count, *shape)

    def _restore_grid(self, probabilities: Tensor, grid: Tensor, images: Tensor) -> Tensor:
        if margins := self._compute_crop_margins(grid.shape):  # Voxels outside the crop are background.
            background, foreground = probabilities[:1], probabilities[1:]
            probabilities = torch.cat([_pad_volume(background, margins, 1), _pad_volume(foreground, margins)])
        logits = _resize_volume(probabilities, _get_scan_shape(images)).clamp(min=MIN_PROBABILITY).log()
        return logits.transpose(0, 1) if images.ndim == 4 else logits[None]


def _get_scan_shape(images: Tensor) -> tuple[int, ...]:
    return (images.shape[0], *images.shape[2:])[-3:]


def _index_windows(shape: Sequence[int], positions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the flat volume index and Gaussian weight of each voxel of each window, flattened.

    A voxel outside the volume has the index `prod(shape)`.
    """
    indices, weights = torch.zeros([1] * 6, dtype=torch.long), torch.ones([1] * 6)
    is_inside = indices == 0
    for axis, (size, axis_positions) in enumerate(zip(shape, positions, strict=True)):
        # Axes 0 to 2 number the windows, and axes 3 to 5 the voxels within one.
        expansion = tuple(slice(None) if index in (axis, axis + 3) else None for index in range(6))
        indices = indices * size + axis_positions[expansion]
        is_inside = is_inside & ((axis_positions >= 0) & (axis_positions < size))[expansion]
        weights = weights * compute_gaussian_weights(axis_positions.shape[1])[None][expansion]
    outside_index = torch.full((1,), prod(shape))
    return indices.where(is_inside, outside_index).flatten(), weights.expand_as(indices).flatten()


def _pad_volume(volume: Tensor, margins: Sequence[int], value: float = 0) -> Tensor:
    return functional.pad(volume, margins, value=value) if margins else volume


def _resize_volume(volume: Tensor, shape: Sequence[int]) -> Tensor:
    """`data.resample.resize`, as ONNX's own operator, which unlike torch's antialiases in 3-D."""
    output_shape = (1, volume.shape[0], *shape)
    sizes = torch.cat([torch.full((1,), size) for size in output_shape])
    attributes: dict[str, Any] = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
    inputs = [volume[None], None, None, sizes]
    return torch.onnx.ops.symbolic("Resize", inputs, attributes, dtype=torch.float32, shape=output_shape)[0]
