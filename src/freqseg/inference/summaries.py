"""The files that describe a whole output directory: the worklist, the volumes and the colour tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from freqseg import io
from freqseg.inference.class_styles import describe_values, format_color_tables
from freqseg.inference.corrections import CurrentMask, MaskDirectory
from freqseg.inference.manifest import ClassStyle, ClassValues, TrustRow
from freqseg.inference.output_directory import (
    LABELS_FILE,
    REPORT_FILE,
    TRUST_FILE,
    VOLUMES_FILE,
    OutputDirectory,
)
from freqseg.inference.results import rank_trust_row
from freqseg.metrics.volumes import ClassVolume

_LEADING_COLUMNS = ("case", "mask", "flagged", "shift", "confidence", "reasons")
_TRAILING_COLUMNS = ("expected_dice", "edited", "model_hash", "version", "time")


class WorklistEntry(NamedTuple):
    """`current` is None if the scan failed, or if its mask was deleted."""

    row: TrustRow
    current: CurrentMask | None


def build_worklist(masks: MaskDirectory) -> list[WorklistEntry]:
    """Return the scans of this call and of all earlier ones, worst first."""
    masks.index_files()
    current_masks = {current.mask: current for current in masks.list_current_masks()}
    entries = [WorklistEntry(row, current_masks.get(key)) for key, row in masks.manifest.trust.items()]
    return sorted(entries, key=lambda entry: rank_trust_row(entry.row))


def write_tables(directory: OutputDirectory, worklist: Sequence[WorklistEntry]) -> None:
    """Write `trust.csv` and `volumes.csv`. If either changes, the report is stale and is deleted."""
    shift_columns = dict.fromkeys(key for row, _ in worklist for key in row if key.startswith("shift_"))
    empty_row = dict.fromkeys((*_LEADING_COLUMNS, *shift_columns, *_TRAILING_COLUMNS))
    trust_rows = [
        empty_row | row | {"edited": current and _format_flag(current.measurement.is_edited)}
        for row, current in worklist
    ]
    cases = sorted(((str(row["case"]), c) for row, c in worklist if c), key=lambda pair: pair[1].mask)
    volume_rows = [row for case in cases for row in _create_volume_rows(directory.masks, *case)]
    for file, rows in ((TRUST_FILE, trust_rows), (VOLUMES_FILE, volume_rows)):
        if not rows:
            directory.remove_summary(file)
            continue
        io.write_csv(directory.staging_path / file, rows)
        if directory.commit_summary(file):
            directory.remove_summary(REPORT_FILE)


def write_label_tables(
    directory: OutputDirectory, classes: ClassValues, styles: Mapping[str, ClassStyle]
) -> None:
    for file, text in format_color_tables(classes, styles).items():
        write_text_summary(directory, file, text)
    values = describe_values(classes, styles)
    if len(values) < sum(len(classes[name]) for name in styles):  # Each value is a combination of classes.
        rows = [{"value": io.describe_value(value), "classes": style.name} for value, style in values.items()]
        io.write_csv(directory.staging_path / LABELS_FILE, rows)
        directory.commit_summary(LABELS_FILE)


def write_text_summary(directory: OutputDirectory, file: str, text: str) -> None:
    with io.write_atomically(directory.staging_path / file) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
    directory.commit_summary(file)


def _create_volume_rows(masks: MaskDirectory, case: str, current: CurrentMask) -> Iterator[dict[str, Any]]:
    """Yield a row for each frame and class. An unreadable mask has rows without a volume."""
    measurement, styles = current.measurement, masks.get_styles(current.mask)
    frames: Sequence[Mapping[str, ClassVolume | None]] = measurement.volumes or [dict.fromkeys(styles)]
    for frame_number, volumes in enumerate(frames, 1):
        for name, volume in volumes.items():
            yield {
                "case": case,
                "class": styles[name].name if name in styles else name,
                "volume": volume and _round_volume(volume.volume),
                "unit": measurement.unit,
                "edited": _format_flag(measurement.is_edited),
                "touches_edge": volume and _format_flag(volume.touches_edge),
                "mask": current.file,
                **({"frame": frame_number} if len(frames) > 1 else {}),
            }


def _round_volume(volume: float) -> float:
    return int(volume) if volume.is_integer() else float(f"{volume:.7g}")


def _format_flag(value: bool) -> str:
    return "yes" if value else "no"
