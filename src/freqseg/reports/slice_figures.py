"""Figures of scans: outlines on slices, and the first figure of each paper."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from freqseg.analysis.bands import compute_centred_amplitude, filter_low_band
from freqseg.analysis.views import SliceView, compute_centred_box, compute_foreground_mask
from freqseg.reports.charts import WIDTH, use_chart_style
from freqseg.spectral import low_pass

REFERENCE_COLOUR, PREDICTION_COLOUR = "#2ee6a6", "#ff9f1c"
COMPARISON_LEGEND = ((REFERENCE_COLOUR, "reference"), (PREDICTION_COLOUR, "model"))
_CLASS_COLOURS = ("#2ee6a6", "#ff9f1c", "#4cc9f0", "#f72585", "#ffe74c", "#b388ff", "#ff5c5c", "#ffffff")
_TITLE_HEIGHT = 0.22  # Inches.
_CLOSE_UP_SIZE = 256  # Pixels.


def get_class_colour(index: int) -> str:
    return _CLASS_COLOURS[(index - 1) % len(_CLASS_COLOURS)]


def draw_labelled_slice(view: SliceView) -> Figure:
    figure, (axes,) = _create_panels([view.position], WIDTH * 0.6)
    _draw_scan(axes, view)
    for mask in view.masks:
        _draw_outlines(axes, mask)
    return figure


def draw_comparisons(
    views: Sequence[SliceView], titles: Sequence[str], width: float = WIDTH, min_panel_count: int = 1
) -> Figure:
    """The masks of each view are the reference and the prediction."""
    figure, panels = _create_panels([*titles, *[""] * (min_panel_count - len(titles))], width)
    for axes, view in zip(panels, views, strict=False):
        _draw_scan(axes, replace(view, pixels=view.pixels.mean(-1)))  # Greyscale keeps the outlines visible.
        for mask, (colour, _) in zip(view.masks, COMPARISON_LEGEND, strict=True):
            _draw_outlines(axes, mask, colour)
    return figure


def draw_low_pass(view: SliceView, cutoff: float) -> Figure:
    """Draw the LRFS paper's Fig. 1."""
    filtered = (
        low_pass(torch.from_numpy(view.pixels).permute(2, 0, 1)[None], cutoff)[0].permute(1, 2, 0).numpy()
    )
    # A large image is cropped, because downscaling it would remove these frequencies too.
    shape = filtered.shape[:2]
    box = compute_centred_box([size / 2 for size in shape], (_CLOSE_UP_SIZE, _CLOSE_UP_SIZE), shape)
    original, filtered = view.pixels[box], filtered[box]
    difference = (original - filtered).mean(-1)
    half_range = max(np.percentile(np.abs(difference), 98), 1e-3)
    figure, panels = _create_panels(
        ["original", f"below ν = {cutoff:g}", f"difference × {0.5 / half_range:.0f}"]
    )
    for axes, pixels in zip(panels, (original, filtered, 0.5 + difference / (2 * half_range)), strict=True):
        _draw_pixels(axes, pixels, view)
    return figure


def draw_label_band(view: SliceView, class_index: int, divisor: int) -> Figure:
    """Draw the Fourier paper's Fig. 1 for one class."""
    mask = view.masks[0] == class_index
    label = torch.from_numpy(mask)
    reconstruction = filter_low_band(label[None], divisor)[0].numpy()
    amplitude = compute_centred_amplitude(label).log1p().numpy()
    figure, (left, centre, right) = _create_panels(["label", f"band, L = {divisor}", "rebuilt from the band"])
    centre.imshow(amplitude / amplitude.max(), cmap="magma", extent=(-1, 1, -1, 1))
    corner, size = (-1 / divisor, -1 / divisor), 2 / divisor
    centre.add_patch(Rectangle(corner, size, size, fill=False, edgecolor="#4cc9f0", linewidth=0.9))
    crop = SliceView(np.dstack([mask, reconstruction]), (mask,), view.spacing).crop_around(mask, 0.25)
    _draw_pixels(left, crop.pixels[..., 0], view)
    _draw_pixels(right, crop.pixels[..., 1], view)
    return figure


def _create_panels(titles: Sequence[str], width: float = WIDTH) -> tuple[Figure, list[Axes]]:
    """Return one row of square axes on a black figure."""
    size = width / len(titles)
    height = size + _TITLE_HEIGHT * any(titles)
    figure, panels = Figure((width, height), facecolor="black"), []
    with use_chart_style():
        for index, title in enumerate(titles):
            panels.append(
                figure.add_axes(
                    ((index + 0.01) / len(titles), 0.01, 0.98 / len(titles), 0.98 * size / height)
                )
            )
            panels[-1].set_axis_off()
            position = (index + 0.5) / len(titles), 1 - _TITLE_HEIGHT / 2 / height
            figure.text(*position, title, color="white", size=8, ha="center", va="center")
    return figure, panels


def _draw_pixels(axes: Axes, pixels: np.ndarray, view: SliceView) -> None:
    aspect = view.spacing[0] / view.spacing[1]
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    axes.imshow(pixels.clip(0, 1), "gray", vmin=0, vmax=1, aspect=aspect, interpolation="hanning")


def _draw_scan(axes: Axes, view: SliceView) -> None:
    _draw_pixels(axes, view.pixels, view)
    box = {"color": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
    for label, x, alignment in zip(view.edge_labels or (), (0.02, 0.98), ("left", "right"), strict=False):
        axes.text(x, 0.5, label, transform=axes.transAxes, color="#ffe74c", size=7, ha=alignment, bbox=box)


def _draw_outlines(axes: Axes, mask: np.ndarray, colour: str | None = None) -> None:
    """Without `colour`, each class has its own. The line width decreases with the image size."""
    width = float(np.clip(220 / max(mask.shape), 0.3, 0.9))
    for index in np.unique(mask[compute_foreground_mask(mask)]).tolist() if min(mask.shape) > 1 else ():
        axes.contour(mask == index, [0.5], colors=colour or get_class_colour(index), linewidths=width)
