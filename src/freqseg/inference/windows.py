"""Class probabilities for a whole volume, by sliding window.

MONAI's `sliding_window_inference` holds every class of every voxel, and takes longer to import than the
default model takes for a volume. This version yields each box as soon as its last window is evaluated.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, pairwise, product
from math import ceil, prod
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from freqseg.data.resample import Box
from freqseg.hardware import get_channels_last_format
from freqseg.inference.probabilities import activate_logits

# A CPU is fastest within its caches.
BATCH_VOXELS = {"cpu": 1 << 20, "cuda": 1 << 22}
ACTIVATION_VALUES = {"cpu": 1 << 18, "cuda": 1 << 28}
BATCH_CLASS_COUNT = 8  # With more classes than this, batches shrink in proportion.


class _Interval(NamedTuple):
    """Along one axis: an interval of a window that is covered by a constant number of windows."""

    start: int  # in the volume
    stop: int
    window_span: slice
    window_count: int
    weights: Tensor | None  # None if window_count is 1


class _AxisWindow(NamedTuple):
    """Along one axis: a window, which may extend beyond the volume."""

    start: int
    stop: int
    intervals: list[_Interval]


@torch.no_grad()
def predict_sliding_window(
    network: Callable[[Tensor], Tensor],
    volume: Tensor,
    window: Sequence[int],
    overlap: float,
    mirror: bool,
    device: torch.device,
    class_count: int = 1,
) -> Iterator[tuple[Box, Tensor]]:
    """Yield boxes that tile (C, D, H, W), each with its (K, d, h, w) probabilities on `device`.

    A 2-D window visits each slice. Partial sums are held in the dtype of `volume`. `class_count` only limits
    the batch size.
    """
    is_2d, shape = len(window) == 2, volume.shape[1:]
    batch_voxels = BATCH_VOXELS[device.type] // ceil(class_count / BATCH_CLASS_COUNT)
    axes = [_place_windows(*sizes, overlap, device) for sizes in zip(shape[is_2d:], window, strict=True)]
    if is_2d:
        axes.insert(0, _group_slices(shape[0], max(1, batch_voxels // prod(window))))
    # With the most finely divided axis outermost, the fewest partial sums are held at a time.
    order = sorted(range(3), key=lambda axis: -len(axes[axis]))
    windows = [[spans[order.index(a)] for a in range(3)] for spans in product(*(axes[a] for a in order))]
    batch_size = max(1, batch_voxels // prod(span.stop - span.start for span in windows[0]))
    partial_sums: dict[tuple[int, ...], tuple[Tensor, int]] = {}
    for batch in batched(windows, batch_size, strict=False):
        patches = [_extract_patch(volume, spans) for spans in batch]
        views = [
            _compute_logits(network, patches, is_2d, flip, device) for flip in (False, True)[: 1 + mirror]
        ]
        for spans, *logits in zip(batch, *views, strict=True):
            for intervals in product(*(span.intervals for span in spans)):
                total, corner = _blend_views(logits, intervals), tuple(item.start for item in intervals)
                window_count = prod(interval.window_count for interval in intervals)
                partial_sum, remaining_count = partial_sums.pop(corner, (None, window_count))
                if partial_sum is not None:
                    total += partial_sum
                if remaining_count > 1:
                    partial_sums[corner] = total.to(volume.dtype), remaining_count - 1
                else:
                    yield tuple(slice(interval.start, interval.stop) for interval in intervals), total
        del views, logits  # Free them before the next batch's forward passes.


def _extract_patch(volume: Tensor, spans: Sequence[_AxisWindow]) -> Tensor:
    patch = volume[:, *(slice(max(0, span.start), span.stop) for span in spans)].float()
    margins = [(-span.start, span.stop - size) for span, size in zip(spans, volume.shape[1:], strict=True)]
    padding = [max(0, amount) for margin in margins[::-1] for amount in margin]
    return functional.pad(patch, padding) if any(padding) else patch


def _compute_logits(
    network: Callable[[Tensor], Tensor], patches: list[Tensor], is_2d: bool, flip: bool, device: torch.device
) -> Sequence[Tensor]:
    """Return (K, d, h, w) for each patch, with reversed columns if `flip` is set."""
    batch = torch.cat(patches, 1).transpose(0, 1) if is_2d else torch.stack(patches)
    batch = batch.flip(-1) if flip else batch
    logits = network(batch.to(device, memory_format=get_channels_last_format(batch.ndim - 2)))
    return (
        logits.transpose(0, 1).split([patch.shape[1] for patch in patches], 1) if is_2d else logits.unbind()
    )


def _blend_views(views: Sequence[Tensor], intervals: Sequence[_Interval]) -> Tensor:
    """Return the views' mean probabilities over one box of a window, times the window's weights there."""
    depths, rows, columns = (interval.window_span for interval in intervals)
    width = views[0].shape[-1]
    column_spans = columns, slice(width - columns.stop, width - columns.start)
    crops = [view[:, depths, rows, span] for view, span in zip(views, column_spans, strict=False)]
    total = torch.empty(crops[0].shape, device=crops[0].device)
    step = max(1, ACTIVATION_VALUES[total.device.type] // total[:, 0].numel())
    for output, original, *flipped in zip(*(item.split(step, 1) for item in (total, *crops)), strict=True):
        if flipped:
            torch.add(activate_logits(original), activate_logits(flipped[0]).flip(-1), out=output)
        else:
            output.copy_(activate_logits(original))
    factor: Tensor | float = 1 / len(views)
    for axis, interval in enumerate(intervals):
        if interval.weights is not None:
            factor = factor * interval.weights.view(-1, *[1] * (2 - axis))
    return total.mul_(factor)


def fit_window_size(max_window_size: int, size: int, multiple: int) -> int:
    """Shrink a window along one axis, so that a small volume is padded no more than necessary."""
    block_count = torch.sym_max(2, (size + multiple - 1) // multiple)
    return cast(int, torch.sym_min(max_window_size, block_count * multiple))


def compute_window_starts(size: int, window_size: int, overlap: float) -> Tensor:
    """Return evenly spaced starts along one axis. A window larger than `size` is centred."""
    excess, padding = torch.sym_max(0, size - window_size), torch.sym_max(0, window_size - size) // 2
    step_count = ceil(cast(float, excess / torch.sym_max(1.0, window_size * (1.0 - overlap))))
    divisor = cast(int, torch.sym_max(1, step_count))
    starts = torch.arange(step_count + 1, dtype=torch.float64).mul(excess).div(divisor)
    return starts.round().long().sub(padding)


def compute_gaussian_weights(window_size: int, device: torch.device | None = None) -> Tensor:
    """The standard deviation is an eighth of the window."""
    offsets = (2 * torch.arange(window_size, device=device) + 1 - window_size) / 2
    return torch.exp(-0.5 * (8 * offsets / window_size) ** 2)


def _place_windows(size: int, window_size: int, overlap: float, device: torch.device) -> list[_AxisWindow]:
    """Space windows evenly along one axis, with Gaussian weights that sum to 1 at every position."""
    starts = compute_window_starts(size, window_size, overlap).tolist()
    if window_size >= size:
        padding = -starts[0]
        interval = _Interval(0, size, slice(padding, padding + size), 1, None)
        return [_AxisWindow(-padding, window_size - padding, [interval])]
    gaussian = compute_gaussian_weights(window_size, device)
    weight_sums, window_counts = gaussian.new_zeros(size), np.zeros(size, int)
    for start in starts:
        weight_sums[start : start + window_size] += gaussian
        window_counts[start : start + window_size] += 1
    edges, windows = sorted({*starts, *(start + window_size for start in starts)}), []
    for start in starts:
        intervals = []
        for low, high in pairwise(edge for edge in edges if start <= edge <= start + window_size):
            window_span = slice(low - start, high - start)
            weights = gaussian[window_span] / weight_sums[low:high] if window_counts[low] > 1 else None
            intervals.append(_Interval(low, high, window_span, int(window_counts[low]), weights))
        windows.append(_AxisWindow(start, start + window_size, intervals))
    return windows


def _group_slices(slice_count: int, max_group_size: int) -> list[_AxisWindow]:
    """Divide the slices into groups that a 2-D network evaluates as one batch."""
    edges = [*range(0, slice_count, ceil(slice_count / ceil(slice_count / max_group_size))), slice_count]
    return [
        _AxisWindow(low, high, [_Interval(low, high, slice(None), 1, None)]) for low, high in pairwise(edges)
    ]
