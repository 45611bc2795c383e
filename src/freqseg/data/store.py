"""Preprocessed cases in one memory-mapped file, so that memory does not grow with their number.

The file holds each case's arrays from a page boundary, then a JSON index, then the offset of that index.
"""

import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor

from freqseg.data.labels import IGNORE_INDEX, RegionIndices
from freqseg.hardware import trim_heap

LANDMARK_COUNT = 256  # voxels per class and case on which patches can be centred
MAX_RESIDENT_BYTES = 1 << 26  # A file up to this size may stay in the process's resident set.
TRIM_INTERVAL_BYTES = 1 << 25  # Each `trim_heap` costs page faults afterwards.
INDEX_OFFSET_BYTES = 8


@dataclass(frozen=True)
class PreparedCase:
    name: str
    image: Tensor  # (C, D, H, W) float16
    label: Tensor  # (D, H, W) uint8, from `LabelSpec.encode`
    classes: (
        np.ndarray
    )  # (K,) uint8: the indices of the foreground classes that are present, in ascending order
    landmarks: np.ndarray  # (K, LANDMARK_COUNT) uint32 flat voxel indices
    labelled_slices: np.ndarray  # uint32 indices of the slices that contain foreground
    unlabelled_values: tuple[int, ...] = ()  # as in `Case`
    release_pages: Callable[[], None] = lambda: None  # Moves the case's pages to the system's file cache.

    @classmethod
    def from_tensors(
        cls,
        name: str,
        image: Tensor,
        label: Tensor,
        regions: RegionIndices = (),
        unlabelled_values: tuple[int, ...] = (),
    ) -> Self:
        label = label.contiguous()
        return cls(
            name,
            image.half().contiguous(),
            label,
            *_index_foreground(label.numpy(), regions),
            unlabelled_values,
        )


@contextmanager
def memory_map_cases(cases: Iterable[PreparedCase], directory: Path) -> Iterator[list[PreparedCase]]:
    """Write `cases` to an anonymous file in `directory`, and yield them memory-mapped.

    The system deletes the file when the process ends, even on a kill, so no scans are left on disk.
    """
    with TemporaryFile(dir=directory) as file:
        write_cases(cases, file, directory)
        yield map_cases(file)


def write_cases(cases: Iterable[PreparedCase], file: IO[bytes], directory: Path) -> None:
    """`directory` contains `file`, and names it in an `OSError`."""
    try:
        _write_cases(cases, file)
    except OSError as error:
        error.filename = error.filename or f"the temporary file of prepared cases in {directory}"
        raise


def _write_cases(cases: Iterable[PreparedCase], file: IO[bytes]) -> None:
    index = []
    for case in cases:
        offset = file.seek(-file.tell() % mmap.PAGESIZE, 1)
        # In descending item size, so that every array is aligned.
        for array in (case.landmarks, case.labelled_slices, case.image.numpy(), case.label.numpy()):
            file.write(array.reshape(-1).data)
        file.write(case.classes.data)
        sizes = case.image.shape, len(case.classes), len(case.labelled_slices)
        index.append((case.name, offset, *sizes, case.unlabelled_values))
        if offset // TRIM_INTERVAL_BYTES < file.tell() // TRIM_INTERVAL_BYTES:
            trim_heap()
    index_offset = file.tell()
    file.write(json.dumps(index).encode() + index_offset.to_bytes(INDEX_OFFSET_BYTES))
    file.flush()


def map_cases(file: IO[bytes]) -> list[PreparedCase]:
    """Memory-map the output of `write_cases`. `file` must be open for reading and writing."""
    buffer = mmap.mmap(file.fileno(), 0)
    index = json.loads(buffer[int.from_bytes(buffer[-INDEX_OFFSET_BYTES:]) : -INDEX_OFFSET_BYTES])
    return [_map_case(buffer, *entry) for entry in index]


def _map_case(
    buffer: mmap.mmap,
    name: str,
    offset: int,
    shape: list[int],
    class_count: int,
    slice_count: int,
    unlabelled_values: list[int],
) -> PreparedCase:
    end = offset

    def map_next(dtype: type, *array_shape: int) -> np.ndarray:
        nonlocal end
        array: np.ndarray = np.frombuffer(buffer, dtype, prod(array_shape), end).reshape(array_shape)
        end += array.nbytes
        return array

    def release_pages() -> None:
        if len(buffer) > MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it.
            buffer.madvise(mmap.MADV_DONTNEED, offset, end - offset)

    landmarks = map_next(np.uint32, class_count, LANDMARK_COUNT)
    labelled_slices = map_next(np.uint32, slice_count)
    image = torch.from_numpy(map_next(np.float16, *shape))
    label = torch.from_numpy(map_next(np.uint8, *shape[1:]))
    classes = map_next(np.uint8, class_count).copy()  # The sampler reads these for every case.
    release_pages()
    return PreparedCase(
        name, image, label, classes, landmarks, labelled_slices, tuple(unlabelled_values), release_pages
    )


def _index_foreground(label: np.ndarray, regions: RegionIndices) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `classes`, `landmarks` and `labelled_slices` of a `PreparedCase`."""
    is_foreground = (label != 0) & (label != IGNORE_INDEX)
    voxel_indices = np.flatnonzero(is_foreground)
    voxel_classes = label.ravel()[voxel_indices]
    order = voxel_classes.argsort(kind="stable")  # a radix sort: linear for any number of classes
    # The positions in `voxel_indices` of each label index, and then of each class.
    groups = np.split(order, np.bincount(voxel_classes, minlength=IGNORE_INDEX).cumsum()[:-1])
    members = regions or [(index,) for index in range(1, IGNORE_INDEX)]
    classes = np.flatnonzero([any(len(groups[index]) for index in indices) for indices in members]) + 1
    rng = np.random.default_rng(0)
    landmarks = np.empty((len(classes), LANDMARK_COUNT), np.uint32)
    for row, class_index in zip(landmarks, classes.tolist(), strict=True):
        positions = np.concatenate([groups[index] for index in members[class_index - 1]])
        row[:] = voxel_indices[positions[rng.choice(len(positions), LANDMARK_COUNT)]]
    return classes.astype(np.uint8), landmarks, np.flatnonzero(is_foreground.any((1, 2))).astype(np.uint32)
