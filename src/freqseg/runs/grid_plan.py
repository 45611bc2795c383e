"""The planner's choice of the working grid, on which every class must survive."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from freqseg.data.cases import load_case
from freqseg.data.fingerprint import Fingerprint
from freqseg.data.preprocess import Preprocessing
from freqseg.data.resample import resize_labels
from freqseg.errors import FreqsegWarning
from freqseg.io.names import group_by
from freqseg.runs.dataset_analysis import DatasetAnalysis

MIN_PATCHES_PER_SCAN = 4  # a coarser grid would save little time, and lose texture
MAX_PATCHES_PER_SCAN = {2: 80, 3: 40}  # above this, a patch would cover too little of the anatomy
MAX_PROBABILITIES = 1 << 28  # classes times voxels of a typical scan: 1 GiB
MIN_VOXELS_ACROSS = 2.5  # every class, along every axis
SAFE_VOXELS_ACROSS = 8  # a class this thick survives resampling without a check
MIN_ROUND_TRIP_DICE = 0.75


def choose_spacing(data: Fingerprint, dims: int, detail: int, patch_voxels: float) -> list[float]:
    """As coarse as the thinnest class allows, and coarser where a patch would cover too little of a scan."""
    native, size = data.spacing[-dims:], data.size[-dims:]
    in_plane_thickness = data.thickness[:, 1:].min(1)
    max_spacing = np.maximum(native, data.thickness.min(0)[-dims:] / MIN_VOXELS_ACROSS)
    step = min(
        in_plane_thickness.min() / detail, (size.prod() / MIN_PATCHES_PER_SCAN / patch_voxels) ** (1 / dims)
    )
    while step < max_spacing.max():
        voxel_count = (size / np.clip(step, native, max_spacing)).prod()
        lacks_context = (
            voxel_count > MAX_PATCHES_PER_SCAN[dims] * patch_voxels
            and step < np.median(in_plane_thickness) / 4
        )
        if not lacks_context and voxel_count * (1 + len(data.thickness)) < MAX_PROBABILITIES:
            break
        step *= 1.05
    return _snap_to_native(np.minimum(step, max_spacing), native)


def _snap_to_native(spacing: np.ndarray, native: np.ndarray) -> list[float]:
    """Resampling blurs, so an axis keeps its native spacing unless that saves 15% or more."""
    return [round_significant(value) for value in np.where(spacing > 1.15 * native, spacing, native)]


def round_significant(value: float) -> float:
    return float(f"{value:.4g}")


def refine_spacing(
    analysis: DatasetAnalysis,
    spacing: list[float],
    build_preprocessing: Callable[[list[float]], Preprocessing],
) -> list[float]:
    """`spacing`, made finer until every class survives the round trip to the working grid and back."""
    native = analysis.fingerprint.spacing[-len(spacing) :]
    while any(_find_erased_classes(analysis, build_preprocessing(spacing), MIN_ROUND_TRIP_DICE)):
        finer = _snap_to_native(0.7 * np.array(spacing), native)
        if finer == spacing:
            break
        spacing = finer
    return spacing


def warn_of_erased_classes(analysis: DatasetAnalysis, preprocessing: Preprocessing) -> None:
    """For a spacing that the user's recipe fixes."""
    if names := [
        analysis.labels.class_names[index] for index in _find_erased_classes(analysis, preprocessing, 0.5)
    ]:
        warnings.warn(
            f"At data.spacing = {list(preprocessing.spacing)}, the class {', '.join(names)} is mostly "
            "erased in at least one case. Set a finer spacing, or leave it to the planner.",
            FreqsegWarning,
            stacklevel=2,
        )


def _find_erased_classes(
    analysis: DatasetAnalysis, preprocessing: Preprocessing, min_dice: float
) -> Iterator[int]:
    """Class indices whose round trip has a Dice below `min_dice`, in the case where they are thinnest."""
    data = analysis.fingerprint
    at_risk = [index for index in data.chords if _is_at_risk(data, index, preprocessing.spacing)]
    for case, classes in group_by(at_risk, data.thinnest_cases.__getitem__).items():
        image, label = load_case(analysis.training[case])
        axes = preprocessing.get_axes(image)
        native = axes.to_working_order(analysis.labels.encode(label))[0]
        restored = resize_labels(
            resize_labels(native, preprocessing.get_working_shape(axes)).numpy(), axes.shape
        ).numpy()
        for index in classes:
            before, after = (analysis.labels.select_class(indices, index) for indices in (native, restored))
            overlap = np.count_nonzero(before & after)
            if 2 * overlap < min_dice * (np.count_nonzero(before) + np.count_nonzero(after)):
                yield index


def _is_at_risk(data: Fingerprint, index: int, spacing: Sequence[float]) -> bool:
    dims = len(spacing)
    is_resampled = np.array(spacing) > 1.01 * data.spacing[-dims:]
    return bool((is_resampled & (data.chords[index][-dims:] < SAFE_VOXELS_ACROSS * np.array(spacing))).any())
