"""What `predict` recorded about its masks, and the check that no mask is scored against itself."""

import filecmp
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from freqseg import io
from freqseg.data.mask_pairing import MaskPair
from freqseg.errors import FreqsegError
from freqseg.io.directories import JOURNAL_FILE, MANIFEST_FILE
from freqseg.io.names import make_absolute


class PredictionManifests:
    """The manifests of the directories that masks lie in, each read once."""

    def __init__(self) -> None:
        self._records: dict[Path, list[Any]] = {}

    def get_class_values(self, mask_path: Path) -> dict[str, list[int]]:
        """Return the label values of each class of the model that wrote a mask, background first."""
        return self._look_up(mask_path, "classes") or {}

    def is_unedited_prediction(self, mask_path: Path) -> bool:
        if not (expected := self._look_up(mask_path, "files")):
            return False
        with mask_path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == expected

    def _look_up(self, mask_path: Path, key: str) -> Any:
        path = mask_path.with_name(MANIFEST_FILE)
        if path not in self._records:
            self._records[path] = _read_records(path)
        try:
            entries = (record.get(key, {}).get(mask_path.name) for record in reversed(self._records[path]))
            return next(filter(None, entries), None)
        except AttributeError as error:
            raise FreqsegError(f"{path} is damaged. Copy it again from its source, or delete it.") from error


def _read_records(manifest_path: Path) -> list[Any]:
    """Return the manifest, and then the updates in the journal of an interrupted `predict`."""
    records = [io.read_json(manifest_path)] if manifest_path.is_file() else []
    if (journal_path := manifest_path.with_name(JOURNAL_FILE)).is_file():
        for line in journal_path.read_bytes().splitlines():
            with suppress(ValueError):  # The interruption may have truncated a line.
                records.append(json.loads(line))
    return records


def validate_independence(
    predicted: Path, reference: Path, pairs: Sequence[MaskPair], manifests: PredictionManifests
) -> list[str]:
    """Raise if the references are the predictions, as links or as copies. Returns notes on lesser overlap."""
    if make_absolute(predicted) == make_absolute(reference):
        return [f"{predicted} is given twice, so each mask is scored against itself."]
    copies = []
    for pair in pairs:
        paths = pair.predicted.paths[0], pair.reference.paths[0]
        if paths[0].samefile(paths[1]):
            raise FreqsegError(
                f"{paths[0]} and {paths[1]} are the same file, which cannot be its own reference. "
                "Give the directory of the reference labels."
            )
        if filecmp.cmp(*paths, shallow=False) and any(map(manifests.is_unedited_prediction, paths)):
            copies.append(pair.name)
    if len(copies) == len(pairs):
        raise FreqsegError(
            f"The references in {reference} are unedited copies of the predictions in {predicted}, and a "
            "mask cannot be its own reference. Give the directory of the reference labels."
        )
    if not copies:
        return []
    return [
        f"{len(copies)} of {len(pairs)} references, such as {copies[0]}, are unedited copies of their "
        "predictions and score perfectly. That is a valid result only if someone checked and accepted them."
    ]
