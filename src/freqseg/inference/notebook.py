"""HTML for notebooks. Every text is escaped, since names come from the user's files."""

from base64 import b64encode
from colorsys import hsv_to_rgb
from html import escape
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from freqseg.data.axes import Axes, find_acquisition_axis
from freqseg.inference.messages import list_messages
from freqseg.io.files import escape_surrogates

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from freqseg.inference.model import Model
    from freqseg.inference.prediction import Prediction
    from freqseg.inference.results import PredictionResult
    from freqseg.inference.trust import Trust

OVERLAY_SIZE = 384  # CSS pixels along the longer axis
OVERLAY_OPACITY = 0.4
MAX_RESULT_ROWS = 50
_TRUST_COLUMNS = ("Flagged", "Expected Dice", "Shift", "Confidence")


def render_model(model: Model) -> str:
    metadata, grid = model.metadata, model.metadata.preprocessing
    classes = metadata.labels.foreground_classes.values()
    spacing = " × ".join(f"{step:.3g}" for step in grid.spacing)
    rows = {
        "Network": f"{metadata.network.name}, {metadata.network.dims}-D",
        "Parameters": f"{sum(parameter.numel() for parameter in model.network.parameters()):,}",
        "Ensemble members": 1 + len(model.other_members),
        "Classes": ", ".join(f"{'+'.join(map(str, item.values))}: {item.name}" for item in classes),
        "Channels": ", ".join(metadata.channel_names) or metadata.network.in_channels,
        "Normalisation": ", ".join(channel.method for channel in grid.channels),
        "Working spacing": f"{spacing} {'mm' if grid.has_spacing else 'pixels'}",
        "Device": model.device,
    }
    if metadata.validation and not model.other_members:
        rows["Validation Dice"] = f"{metadata.validation.dice:.3f}"
    return _render_table(["Model", ""], rows.items()) + _render_list(model.warnings)


def render_prediction(prediction: Prediction) -> str:
    labels, trust = prediction.labels, prediction.trust
    legend = "".join(
        f'<li><span style="color:rgb{_get_class_colour(index)}">■</span> {_escape_text(name)}: '
        f"{np.count_nonzero(prediction.array == value):,} voxels</li>"
        for index, (value, name) in enumerate(zip(labels.values, labels.names, strict=True))
        if index
    )
    row = prediction.image.path.name, " × ".join(map(str, prediction.shape)), *_format_trust(trust)
    return (
        _render_table(["Scan", "Shape", *_TRUST_COLUMNS], [row])
        + _render_overlay(prediction)
        + f'<ul style="list-style:none;padding:0">{legend}</ul>'
        + _render_list(list_messages(prediction.warnings, trust))
    )


def render_results(results: Sequence[PredictionResult]) -> str:
    """List failed scans first, then masks by `Trust.review_order`."""
    ranked = sorted(
        results,
        key=lambda result: (not result.error, result.trust.review_order if result.trust else (True, 1)),
    )
    rows = [
        (
            result.name,
            result.mask.name if result.mask else "failed",
            *_format_trust(result.trust),
            " ".join(result.messages),
        )
        for result in ranked[:MAX_RESULT_ROWS]
    ]
    table = _render_table(["Case", "Mask", *_TRUST_COLUMNS, "Notes"], rows)
    return table + (
        f"<p>{len(rows)} of {len(results)} scans are shown.</p>" if len(rows) < len(results) else ""
    )


def _render_overlay(prediction: Prediction) -> str:
    """Draw the mask over the slice with the most foreground, in radiological orientation."""
    from PIL import Image

    image, labels = prediction.image, prediction.labels
    axes = Axes.from_image(image, find_acquisition_axis(image))
    mask = axes.to_working_order(prediction.array)[0]  # the first frame of a time series
    slice_index = np.argmax([np.count_nonzero(plane != labels.values[0]) for plane in mask])
    stride = max(1, max(axes.shape[1:]) // OVERLAY_SIZE)
    plane = slice_index, slice(None, None, -stride), slice(None, None, -stride)
    channels = axes.to_working_order(image.array)[: 3 if image.is_rgb else 1, *plane].astype(np.float32)
    low, high = np.percentile(channels, [0.5, 99.5])
    pixels = np.moveaxis((channels - low) / (high - low or 1), 0, -1).clip(0, 1) * np.full(3, 255)
    for index, value in enumerate(labels.values[1:], 1):
        inside = mask[plane] == value
        pixels[inside] += OVERLAY_OPACITY * (_get_class_colour(index) - pixels[inside])
    Image.fromarray(pixels.round().astype(np.uint8)).save(buffer := BytesIO(), "png")
    extent = np.multiply(axes.shape, axes.spacing)[1:]
    height, width = OVERLAY_SIZE * extent / extent.max()
    return (
        f'<img alt="The mask over the slice with the most foreground" width="{width:.0f}" '
        f'style="aspect-ratio:{width:.1f}/{height:.1f}" '
        f'src="data:image/png;base64,{b64encode(buffer.getvalue()).decode()}">'
    )


def _get_class_colour(index: int) -> tuple[int, ...]:
    """Step the hue by the golden ratio, which keeps consecutive classes distinct."""
    return tuple(round(255 * component) for component in hsv_to_rgb((0.08 + 0.618 * (index - 1)) % 1, 0.9, 1))


def _format_trust(trust: Trust | None) -> list[str]:
    if trust is None:
        return [""] * len(_TRUST_COLUMNS)
    scores = trust.expected_dice, trust.shift, trust.confidence
    return ["yes" if trust.flagged else "no", *("" if score is None else f"{score:.2f}" for score in scores)]


def _render_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    def render_row(cells: Iterable[object], tag: str) -> str:
        content = "".join(f'<{tag} style="text-align:left">{_escape_text(cell)}</{tag}>' for cell in cells)
        return f"<tr>{content}</tr>"

    body = "".join(render_row(row, "td") for row in rows)
    return f"<table><thead>{render_row(header, 'th')}</thead><tbody>{body}</tbody></table>"


def _render_list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{_escape_text(item)}</li>' for item in items)}</ul>"


def _escape_text(value: object) -> str:
    return escape(escape_surrogates(str(value)))
