"""The record of what `predict` wrote in an output directory, with a journal that survives a kill."""

import json
import os
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from freqseg import io
from freqseg.inference.trust import Trust
from freqseg.io.directories import JOURNAL_FILE, MANIFEST_FILE
from freqseg.io.migrations.mask_manifest import add_sources
from freqseg.io.records import Record, read_record, write_record
from freqseg.metrics.volumes import ClassVolume

type TrustRow = dict[str, str | float | None]
type ClassValues = dict[str, list[int]]  # by class name, background first


class MaskGrid(BaseModel):
    """The grid of a scan, on which its mask is read when the scan is absent."""

    shape: tuple[int, ...]
    affine: list[list[float]]
    has_spacing: bool
    has_position: bool
    rows_first: bool

    @classmethod
    def from_image(cls, image: io.Image) -> Self:
        return cls(
            shape=image.spatial_shape,
            affine=image.affine.tolist(),
            has_spacing=image.has_spacing,
            has_position=image.has_position,
            rows_first=image.rows_first,
        )

    def create_image(self) -> io.Image:
        array, flags = np.broadcast_to(np.uint8(0), self.shape), self.model_dump(exclude={"shape", "affine"})
        return io.Image(array, np.array(self.affine), len(self.shape), Path("its scan"), **flags)


class PredictionRecord(BaseModel):
    """How one mask was predicted.

    Attributes:
        settings_digest: Of the model and the options. None if a requested file could not be written.
        stat_digest: Of the metadata of the scan's files.
        header_digest: Of the scan's DICOM files, if a SEG or RTSTRUCT refers to them.
        mask_digest: Of the predicted values.
        further_files: The files that were written besides the mask.
        unrelated_files: The digests of files that are named like corrections, but preceded the prediction.
    """

    settings_digest: str | None
    stat_digest: str | None
    header_digest: str | None
    mask_digest: str
    grid: MaskGrid
    frame_count: int
    channel_count: int
    channel_names: tuple[str, ...]
    trust: Trust | None
    further_files: list[str]
    unrelated_files: dict[str, str]


class MaskMeasurement(BaseModel):
    """What one mask file holds.

    Attributes:
        cache_key: A digest of the file and of everything else that the measurement depends on.
        is_edited: Whether its values differ from the predicted ones.
        volumes: For each frame, the volume of each class and whether the class touches the edge.
        error: Why the file cannot be read on the grid of its scan.
    """

    cache_key: str
    is_edited: bool
    unit: str | None = None
    volumes: list[dict[str, ClassVolume]] = []
    error: str | None = None


class ClassStyle(BaseModel):
    """The name and the "#rrggbb" colour with which a class is displayed."""

    name: str
    color: str


class OutputManifest(Record):
    """Keys are paths relative to the output directory.

    Attributes:
        files: The SHA-256 of each file as `predict` wrote it. A file with other content is the user's.
        sources: By mask, the digest of its scan, or None if version 0.1.0 wrote it.
        trust: By mask, its row of `trust.csv`. A scan without a mask has the key `failed/<mask>`.
        classes: By mask, the label values of each class name.
        predictions: By mask, how it was predicted. Masks of version 0.1.0 have none.
        styles: By the digest of an entry of `classes`, the style of each foreground class.
        measurements: By mask or correction, a cache of its volumes.
        file_digests: By file, a cache of the digest of its metadata and of its current SHA-256.
    """

    migrations = {1: add_sources}

    format_version: Literal[2] = 2
    files: dict[str, str] = {}
    sources: dict[str, str | None] = {}
    trust: dict[str, TrustRow] = {}
    classes: dict[str, ClassValues] = {}
    predictions: dict[str, PredictionRecord] = {}
    styles: dict[str, dict[str, ClassStyle]] = {}
    measurements: dict[str, MaskMeasurement] = {}
    file_digests: dict[str, tuple[str, str]] = {}

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest, and replay the journal of an interrupted call."""
        manifest_path, journal_path = directory / MANIFEST_FILE, directory / JOURNAL_FILE
        manifest = read_record(manifest_path, cls) if manifest_path.exists() else cls()
        if journal_path.exists():
            for line in journal_path.read_bytes().splitlines():
                try:
                    manifest._merge_update(cls.model_validate(json.loads(line)))
                except ValueError:
                    continue  # A truncated entry: its files were never moved into the directory.
        return manifest

    def append_update(self, directory: Path, update: OutputManifest) -> None:
        """Apply `update` and write it to the journal, in time independent of the manifest's size."""
        if not (directory / MANIFEST_FILE).exists():
            self.save(directory)  # Scan discovery recognises an output directory by this file.
        with (directory / JOURNAL_FILE).open("a", encoding="ascii") as journal:
            journal.write(f"\n{json.dumps(update.model_dump())}")
            journal.flush()
            os.fsync(journal.fileno())
        self._merge_update(update)

    def save(self, directory: Path) -> None:
        """Write the whole manifest, which supersedes the journal."""
        write_record(directory / MANIFEST_FILE, self)
        (directory / JOURNAL_FILE).unlink(missing_ok=True)

    def _merge_update(self, update: OutputManifest) -> None:
        self.files.update(update.files)
        self.sources.update(update.sources)
        self.trust.update(update.trust)
        self.classes.update(update.classes)
        self.predictions.update(update.predictions)
        self.measurements.update(update.measurements)
