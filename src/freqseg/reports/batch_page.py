"""`report.html` of `predict`: the worklist, and each mask's contours, volumes and reasons."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from freqseg import io
from freqseg.inference.class_styles import format_class_title
from freqseg.inference.corrections import CurrentMask, MaskContent, MaskDirectory
from freqseg.inference.manifest import TrustRow
from freqseg.inference.summaries import WorklistEntry
from freqseg.reports.preview_cache import Preview, PreviewCache, prune_cache
from freqseg.reports.previews import ORIGINAL_COLOR

MAX_PAGE_BYTES = 24_000_000
_VIEWER_MARKUP_BYTES = 1000


class VolumeRow(NamedTuple):
    name: str
    color: str | None
    volume: str
    touches_edge: bool


@dataclass
class CaseCard:
    """One scan on the page. Its viewer shows the first rendition of `preview`."""

    row: TrustRow
    current: CurrentMask | None
    volumes: Sequence[VolumeRow] = ()
    preview: Preview | None = None

    @property
    def status(self) -> str:
        if self.current is None:
            return "failed"
        if self.current.measurement.is_edited:
            return "edited"
        return {"yes": "check", "no": "passed"}.get(str(self.row.get("flagged")), "unknown")


class BatchPage:
    """Implements `freqseg.inference.files.ReportWriter`, without matplotlib."""

    def is_preview_current(self, masks: MaskDirectory, mask: str) -> bool:
        current = masks.find_current_mask(mask) if mask in masks.manifest.sources else None
        if current is None or current.measurement.error:
            return True
        cache = PreviewCache(masks, current)
        return (preview := cache.read_preview()) is not None and preview.selection_key == cache.selection_key

    def update_preview(
        self, masks: MaskDirectory, mask: str, image: io.Image, predicted: MaskContent | None
    ) -> None:
        if not self.is_preview_current(masks, mask) and (current := masks.find_current_mask(mask)):
            content = None if current.measurement.is_edited else predicted
            PreviewCache(masks, current).create_preview(image, content)

    def render_html(self, masks: MaskDirectory, worklist: Sequence[WorklistEntry]) -> str:
        from freqseg.reports.rendering import create_environment  # `--no-report` needs no Jinja.

        cards = [
            CaseCard(row, current, _list_volumes(masks, current, {}) if current else ())
            for row, current in worklist
            if current or not row["mask"]
        ]
        prune_cache(masks, (card.current for card in cards if card.current))
        environment = create_environment()
        script = environment.get_template("batch.js").render()
        template = environment.get_template("batch.html")
        context = {
            "cards": cards,
            "facts": _list_facts(cards),
            "has_expected_dice": any(card.row.get("expected_dice") is not None for card in cards),
            "original_color": ORIGINAL_COLOR,
            "script": script,
            "script_hash": b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }
        text_size = len(template.render(context, is_truncated=True).encode(errors="backslashreplace"))
        is_truncated = _attach_previews(masks, cards, MAX_PAGE_BYTES - text_size)
        return template.render(context, is_truncated=is_truncated)


def _attach_previews(masks: MaskDirectory, cards: Sequence[CaseCard], max_bytes: int) -> bool:
    """Give every card a compact preview and then a detailed one, worst first, while `max_bytes` lasts.

    Returns whether some cards were left without one.
    """
    previews = []
    for card in cards:
        if card.current is None or not (preview := PreviewCache(masks, card.current).refresh_preview()):
            continue
        max_bytes -= preview.renditions[-1].length + _VIEWER_MARKUP_BYTES
        if max_bytes < 0:
            break
        card.preview, card.volumes = preview, _list_volumes(masks, card.current, preview.colors)
        previews.append(preview)
    is_truncated = max_bytes < 0
    for preview in previews:
        max_bytes -= preview.renditions[0].length - preview.renditions[-1].length
        if max_bytes < 0:
            del preview.renditions[:-1]
    return is_truncated


def _list_volumes(masks: MaskDirectory, current: CurrentMask, colors: dict[str, str]) -> list[VolumeRow]:
    """A time series has the range over its frames."""
    styles, frames, rows = masks.get_styles(current.mask), current.measurement.volumes, []
    for name in frames[0] if frames else ():
        volumes, contacts = zip(*(frame[name] for frame in frames), strict=True)
        text = " to ".join(dict.fromkeys(map(_format_volume, (min(volumes), max(volumes)))))
        title, color = (styles[name].name, styles[name].color) if name in styles else (name, colors.get(name))
        rows.append(
            VolumeRow(format_class_title(title), color, f"{text} {current.measurement.unit}", any(contacts))
        )
    return rows


def _format_volume(volume: float) -> str:
    return f"{volume:,.0f}" if volume >= 100 else f"{volume:.3g}"


def _list_facts(cards: Sequence[CaseCard]) -> dict[str, int]:
    statuses = [card.status for card in cards]
    return {
        "Masks": len(cards) - statuses.count("failed"),
        "To check": statuses.count("check"),
        "Edited": statuses.count("edited"),
        "Failed": statuses.count("failed"),
    }
