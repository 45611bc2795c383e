"""The current version of each predicted mask: the file that `predict` wrote, or the user's correction."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from freqseg import io
from freqseg.data.label_tables import BACKGROUND, LabelTable, build_class_table
from freqseg.data.mapping import get_class_key
from freqseg.data.matching import match_classes
from freqseg.errors import FreqsegError
from freqseg.inference.class_styles import describe_values
from freqseg.inference.digests import (
    compute_digest,
    compute_file_digest,
    compute_mask_digest,
    compute_stat_digest,
)
from freqseg.inference.manifest import ClassStyle, ClassValues, MaskMeasurement, OutputManifest
from freqseg.io.formats import get_format
from freqseg.io.label_files import ClassId
from freqseg.io.names import get_stem, group_by, list_image_files, list_prefixes, make_absolute
from freqseg.io.reading import read_file
from freqseg.io.redaction import DirectoryRedactor
from freqseg.metrics.volumes import VoxelSize, measure_volumes

# What viewers and reviewers append to a name: `a.nii.gz.seg.nrrd`, `a-label.nrrd`, `a_corrected.nii.gz`.
_CORRECTION_SUFFIX = re.compile(
    r"(?:[-_. ]+(?:nii|gz|nrrd|mha|png|tiff?|seg|segmentation|label|labelmap|mask|corrected|edited|fixed))*"
)
# A file that is modified twice within its file system's timestamp resolution keeps its metadata.
_TIMESTAMP_RESOLUTION_SECONDS = 2


@dataclass(frozen=True)
class MaskContent:
    """A mask on the grid of its scan, with the model's label values.

    Attributes:
        frames: One array, or one for each frame of a time series.
        classes: The model's classes, and any that the user added.
        is_converted: Whether the file has other label values or class names.
    """

    frames: Sequence[np.ndarray]
    grid: io.Image
    classes: ClassValues
    is_converted: bool = False

    def measure_classes(self, cache_key: str, is_edited: bool) -> MaskMeasurement:
        voxel_size, classes = VoxelSize.from_image(self.grid), dict(list(self.classes.items())[1:])
        volumes = [measure_volumes(frame, classes, voxel_size.size) for frame in self.frames]
        return MaskMeasurement(
            cache_key=cache_key, is_edited=is_edited, unit=voxel_size.unit, volumes=volumes
        )


@dataclass(frozen=True)
class CurrentMask:
    """`file` is the version of `mask` that counts, and `superseded_files` are its older corrections."""

    mask: str
    file: str
    measurement: MaskMeasurement
    superseded_files: tuple[str, ...] = ()

    @property
    def warnings(self) -> list[str]:
        messages = [self.measurement.error] if self.measurement.error else []
        if self.superseded_files:
            others = ", ".join(self.superseded_files)
            messages.append(f"{self.file} is used as the newest correction of {self.mask}, and not {others}.")
        return messages


class MaskDirectory:
    """Reads a directory that `predict` wrote. It updates the caches of `manifest`, and writes no file.

    Attributes:
        unmatched_files: The user's image files that are named like no mask.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, OutputManifest.from_directory(path)
        self.index_files()

    def index_files(self) -> None:
        """List the user's files by the case that their names refer to."""
        self._files_by_case: dict[str, list[str]] = defaultdict(list)
        self.unmatched_files: list[str] = []
        cases = group_by(self.manifest.sources, _get_case)
        for path in list_image_files(self.path):
            file_format, stem = get_format(path), _get_case(path.name)
            # A format that holds no masks, such as JPEG or DICOM, marks a scan.
            if path.name in self.manifest.sources or not file_format or file_format.mask_extension:
                continue
            prefixes = [p for p in (stem, *list_prefixes(stem)) if _CORRECTION_SUFFIX.fullmatch(stem, len(p))]
            case = next((prefix for prefix in prefixes if prefix in cases), None)
            for prefix in prefixes if case is None else [case]:
                self._files_by_case[prefix].append(path.name)
            if case is None:
                self.unmatched_files.append(path.name)

    def get_file_digest(self, file: str) -> str:
        """Return the SHA-256 of a file, without reading it again if its metadata is unchanged."""
        path = self.path / file
        stat_digest = compute_stat_digest([path])
        if (cached := self.manifest.file_digests.get(file)) and cached[0] == stat_digest:
            return cached[1]
        is_cacheable = time.time() - path.stat().st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        digest = compute_file_digest(path)
        if is_cacheable:
            self.manifest.file_digests[file] = stat_digest, digest
        return digest

    def find_namesakes(self, mask: str) -> dict[str, str]:
        """Return the digests of the user's files that are named like corrections of `mask`."""
        files = self._files_by_case.get(_get_case(mask), ())
        return {
            file: self.get_file_digest(file)
            for file in files
            if file != mask and file not in self.manifest.sources and (self.path / file).is_file()
        }

    def list_corrections(self, mask: str) -> list[str]:
        """Return the files that the user saved beside `mask` after it was predicted."""
        if mask not in self.manifest.sources:
            return []
        unrelated = record.unrelated_files if (record := self.manifest.predictions.get(mask)) else {}
        return [file for file, digest in self.find_namesakes(mask).items() if unrelated.get(file) != digest]

    def list_current_masks(self) -> list[CurrentMask]:
        return [current for mask in self.manifest.sources if (current := self.find_current_mask(mask))]

    def find_current_mask(self, mask: str) -> CurrentMask | None:
        """Select the newest version whose values differ from the prediction. None if no version exists."""
        files = [mask] * (self.path / mask).is_file() + self.list_corrections(mask)
        measurements = {file: self._measure_file(mask, file) for file in files}
        edited = [file for file in files if measurements[file].is_edited]
        edited.sort(key=lambda file: (self.path / file).stat().st_mtime_ns, reverse=True)
        file = next(iter(edited or files), None)
        return None if file is None else CurrentMask(mask, file, measurements[file], tuple(edited[1:]))

    def get_styles(self, mask: str) -> dict[str, ClassStyle]:
        return self.manifest.styles.get(compute_digest(self.manifest.classes.get(mask)), {})

    def read_mask(self, mask: str, file: str) -> MaskContent:
        """Read `file`, a version of `mask`. Raises if it is not a mask on the grid of the scan."""
        path, record = make_absolute(self.path / file), self.manifest.predictions.get(mask)
        classes = self.manifest.classes.get(mask) or {BACKGROUND: [0]}
        if record and record.frame_count > 1:
            return _read_time_series(path, record.grid.create_image(), record.frame_count, classes)
        label = io.read_case_label([path], (), record.grid.create_image()) if record else io.read_label(path)

        # A viewer that loaded a colour table saves its names in place of the model's.
        styles = self.get_styles(mask)
        aliases: dict[ClassId, ClassId] = {get_class_key(style.name): name for name, style in styles.items()}
        aliases |= {get_class_key(s.name): value for value, s in describe_values(classes, styles).items()}
        aliases = {key: target for key, target in aliases.items() if key not in map(get_class_key, classes)}
        table = LabelTable.from_label(label)
        renamed = {
            value: tuple(aliases.get(get_class_key(class_id), class_id) for class_id in class_ids)
            for value, class_ids in table.classes.items()
        }
        model_table = create_label_table("the model", classes)
        match = match_classes(
            [model_table, replace(table, classes=renamed)],
            {value: class_ids for value, class_ids in model_table.classes.items() if class_ids != (value,)},
            binary_value=model_table.values[-1],
        )
        if match.problems:
            raise FreqsegError(match.problems[0])
        # A class that only the file names keeps the model's placeholder, as in the other masks.
        model_names = {tuple(values): name for name, values in classes.items()}
        matched = {model_names.get(tuple(v), name): v for name, v in match.labels.class_values.items()}
        is_renamed = renamed != table.classes or matched != match.labels.class_values
        is_converted = is_renamed or bool(match.merges[1]) or label.has_arbitrary_values
        return MaskContent([io.remap_values(label.array, match.merges[1])], label, matched, is_converted)

    def _measure_file(self, mask: str, file: str) -> MaskMeasurement:
        cache_key, record = self.get_file_digest(file), self.manifest.predictions.get(mask)
        is_edited = cache_key != self.manifest.files.get(mask)
        if is_edited:
            cache_key = compute_digest(cache_key, record and record.mask_digest, self.get_styles(mask))
        if (cached := self.manifest.measurements.get(file)) and cached.cache_key == cache_key:
            return cached
        try:
            content = self.read_mask(mask, file)
        except FreqsegError as error:
            message = DirectoryRedactor([self.path / file]).remove_directories(str(error), file)
            return MaskMeasurement(cache_key=cache_key, is_edited=is_edited, error=message)
        if is_edited and record:
            is_edited = compute_mask_digest(content.frames) != record.mask_digest
        self.manifest.measurements[file] = content.measure_classes(cache_key, is_edited)
        return self.manifest.measurements[file]


def create_label_table(source: Path | str, classes: ClassValues) -> LabelTable:
    table = build_class_table(classes) | {next(iter(classes.values()))[0]: (BACKGROUND,)}
    return LabelTable(source, tuple(sorted(table)), table)


def _get_case(file: str) -> str:
    return get_stem(Path(file)).casefold()


def _read_time_series(path: Path, grid: io.Image, frame_count: int, classes: ClassValues) -> MaskContent:
    image = read_file(path, channel_count=1, allow_time_series=True)
    if image.array.shape[image.ndim :] != (frame_count,):
        raise FreqsegError(f"{path} does not have the {frame_count} frames of its scan. Save all of them.")
    arrays = np.unstack(
        np.rint(image.array).astype(np.int32) if image.array.dtype.kind == "f" else image.array, axis=-1
    )
    frames = [io.align_values(replace(image, array=array, is_time_series=False), grid) for array in arrays]
    return MaskContent(frames, grid, classes)
