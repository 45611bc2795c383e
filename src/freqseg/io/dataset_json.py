"""The metadata in a `dataset.json`, in the dialect of the Decathlon or of nnU-Net v2."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from freqseg.errors import FreqsegError
from freqseg.io.files import read_json, write_atomically


@dataclass(frozen=True)
class DatasetMetadata:
    """The content of a `dataset.json`.

    Attributes:
        label_names: The name of each class that is a single value.
        entries: The image paths and the label path of each case, if the file lists its cases.
        regions: If any of nnU-Net's classes is a list of several values, the values of every foreground
            class, in file order. Otherwise empty.
    """

    label_names: dict[int, str] = field(default_factory=dict)
    channel_names: tuple[str, ...] = ()
    ignore_label: int | None = None
    entries: tuple[tuple[tuple[str, ...], str], ...] = ()
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)


def get_sidecar_path(manifest_path: Path) -> Path:
    """Return `cases.dataset.json` for `cases.csv`. For that manifest, it supersedes `dataset.json`."""
    return manifest_path.with_suffix(".dataset.json")


def write_dataset_metadata(
    path: Path, class_values: Mapping[str, Sequence[int]], channel_names: Sequence[str]
) -> None:
    """Write the label values of each class, and any channel names, in nnU-Net's dialect."""
    labels = {name: values[0] if len(values) == 1 else list(values) for name, values in class_values.items()}
    content = {"labels": labels} | (
        {"channel_names": dict(enumerate(channel_names))} if channel_names else {}
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")


def read_dataset_metadata(path: Path) -> DatasetMetadata:
    content = read_json(path)
    if not isinstance(content, dict):
        raise FreqsegError(
            f'{path} must hold one object, such as {{"labels": {{"background": 0, "liver": 1}}}}.'
        )
    content = _normalize_keys(content)
    classes = _parse_classes(path, content.get("labels") or {})
    label_names = {values[0]: name for name, values in classes if len(values) == 1}
    ignore_label = next((value for value, name in label_names.items() if name.casefold() == "ignore"), None)
    has_regions = len(label_names) < len(classes)
    return DatasetMetadata(
        {value: name for value, name in sorted(label_names.items()) if value != ignore_label},
        _parse_channel_names(path, content.get("channel_names") or content.get("modality") or {}),
        ignore_label,
        _parse_entries(path, content.get("training") or content.get("dataset") or []),
        {name: values for name, values in classes if has_regions and values not in ((0,), (ignore_label,))},
    )


def _normalize_keys(content: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in content.items()}


def _parse_integers(content: Any) -> tuple[int, ...]:
    """Parse a number or a list of numbers, each possibly a string. Empty unless all are integers."""
    try:
        numbers = [float(item) for item in (content if isinstance(content, list) else [content])]
    except TypeError, ValueError, OverflowError:
        return ()
    return tuple(map(int, numbers)) if all(number.is_integer() for number in numbers) else ()


def _parse_classes(path: Path, labels: Any) -> list[tuple[str, tuple[int, ...]]]:
    """Return the name and the values of each class."""
    if isinstance(labels, dict):
        # nnU-Net maps names to values, and the Decathlon values to names.
        for items in (labels.items(), [(name, value) for value, name in labels.items()]):
            classes = [(str(name).strip(), _parse_integers(values)) for name, values in items]
            if len({values for _, values in classes} - {()}) == len(classes):
                return classes
    raise FreqsegError(
        f'In {path}, "labels" must give each class a distinct integer, as in '
        '{"background": 0, "liver": 1} or {"0": "background", "1": "liver"}.'
    )


def _parse_channel_names(path: Path, channels: Any) -> tuple[str, ...]:
    if isinstance(channels, str | list):
        channels = dict(enumerate([channels] if isinstance(channels, str) else channels))
    if isinstance(channels, dict):
        names = {_parse_integers(index): str(name).strip() for index, name in channels.items()}
        if names.keys() == {(index,) for index in range(len(channels))}:
            return tuple(name for _, name in sorted(names.items()))
    raise FreqsegError(f'In {path}, number the channels from 0, as in "channel_names": {{"0": "CT"}}.')


def _parse_entries(path: Path, content: Any) -> tuple[tuple[tuple[str, ...], str], ...]:
    if not isinstance(content, dict | list):  # Some files use these keys for a title or a count.
        return ()
    entries = []
    for number, entry in enumerate(content.values() if isinstance(content, dict) else content, 1):
        entry = _normalize_keys(entry) if isinstance(entry, dict) else {}
        images, label = entry.get("image") or entry.get("images"), entry.get("label")
        images = images if isinstance(images, list) else [images]
        if not (isinstance(label, str) and all(isinstance(image, str) for image in images)):
            raise FreqsegError(f'In {path}, case {number} must give the paths "image" and "label".')
        entries.append((tuple(image.strip() for image in images), label.strip()))
    return tuple(entries)
