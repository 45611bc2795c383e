"""The planner's choice of normalisation, and of the intensity augmentation that it tolerates."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from freqseg.data.case_statistics import MIN_SAMPLES_PER_VALUE, sample_positions
from freqseg.data.cases import load_case
from freqseg.data.fingerprint import Fingerprint
from freqseg.data.preprocess import Preprocessing
from freqseg.data.separability import FeatureSample, score_separability
from freqseg.runs.dataset_analysis import DatasetAnalysis
from freqseg.runs.model_metadata import collect_foreground_intensities
from freqseg.spectral.flattening import smooth_images

MAX_PROBE_CASES = 18
MAX_PROBE_VOXELS = 1 << 26
PROBE_SAMPLES_PER_CASE = 384
MIN_DICE = 0.8  # from intensity alone, for intensity to define a class
MIN_DICE_GAIN = 0.1  # over flattened images, to give up their robustness to shading
DICE_TOLERANCE = 0.03
MAX_JITTER = 0.15  # where the intensity defines the classes
DEFAULT_AUGMENTATION = {"contrast": 0.5, "shading": 0.5, "noise_level": 0.4, "jitter": 0.25}


def choose_methods(
    analysis: DatasetAnalysis,
    channel_names: Sequence[str],
    build_preprocessing: Callable[[list[str]], Preprocessing],
) -> list[str]:
    """The normalisation of each channel: "flatten", unless that would discard what defines a class."""
    data = analysis.fingerprint
    methods = [_get_default_method(data, channel, channel_names) for channel in range(data.channel_count)]
    if "flatten" not in methods:
        return methods
    fixed_dice, relative_dice = _score_intensities(data)
    best_dice = np.maximum(fixed_dice, relative_dice)
    if not (best_dice >= MIN_DICE).any():
        return methods
    flattened_dice = _score_classes(data, _compute_flattened_features(analysis, build_preprocessing(methods)))
    is_lost = (best_dice >= MIN_DICE) & (best_dice - flattened_dice >= MIN_DICE_GAIN)
    if not is_lost.any():
        return methods
    # "relative" is preferred because it does not depend on the scanner's gain.
    replacement = "relative" if (best_dice - relative_dice)[is_lost].max() <= DICE_TOLERANCE else "fixed"
    return [replacement if method == "flatten" else method for method in methods]


def is_separable_by_intensity(data: Fingerprint) -> bool:
    """Whether the intensities of single voxels alone find every class."""
    return bool((np.maximum(*_score_intensities(data))[0] >= MIN_DICE).all())


def _score_intensities(data: Fingerprint) -> tuple[np.ndarray, np.ndarray]:
    """The separability of the classes under "fixed" and under "relative" normalisation."""
    fixed_dice = _score_classes(data, _get_intensity_features(data, "fixed"))
    if (data.percentiles[..., 0] < 0).any() or (data.percentiles[..., 1] <= 0).any():
        return fixed_dice, np.zeros_like(fixed_dice)
    return fixed_dice, _score_classes(data, _get_intensity_features(data, "relative"))


def _get_default_method(data: Fingerprint, channel: int, channel_names: Sequence[str]) -> str:
    if _is_ct(data, channel) or (channel < len(channel_names) and channel_names[channel].casefold() == "ct"):
        return "ct"
    # In a skull-stripped volume, the cut edge would dominate the contrast that flattening leaves.
    return (
        "masked-z-score" if data.slice_count > 1 and data.background_fractions[channel] >= 0.5 else "flatten"
    )


def _is_ct(data: Fingerprint, channel: int) -> bool:
    """By the DICOM modality; or by soft tissue with air near -1000 HU, or with fat near -100 HU."""
    if data.modality and data.channel_count == 1:
        return data.modality == "CT"
    darkest, median, brightest = np.median(data.percentiles[:, channel], 0)
    has_air = darkest < -800 and brightest > -200
    has_fat = data.is_integer and darkest < -40 and -200 < median < 400 and brightest > 20
    return bool((has_air or has_fat) and brightest < 3100)


def _select_probe_cases(data: Fingerprint) -> list[int]:
    """Evenly spaced cases, and one more for each class that those lack."""
    voxel_count = data.channel_count * (data.size / data.spacing).prod()
    count = int(min(data.case_count, np.clip(MAX_PROBE_VOXELS // voxel_count, 3, MAX_PROBE_CASES)))
    indices = np.linspace(0, data.case_count - 1, count).round().astype(int).tolist()
    covered = {index for case in indices for index in data.intensities[case]}
    return sorted({*indices, *(case for index, case in data.thinnest_cases.items() if index not in covered)})


def _score_classes(
    data: Fingerprint, features: Sequence[dict[int, FeatureSample]], offset: float = 0
) -> np.ndarray:
    """`score_separability` of each class, on the probe cases that annotate it.

    In the other cases, the background may contain the class.
    """
    validity = data.class_validity[_select_probe_cases(data), 1:]
    class_count = validity.shape[1]
    dice = np.zeros((2, class_count))
    columns_by_cases: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for column in range(class_count):
        columns_by_cases[tuple(np.flatnonzero(validity[:, column]).tolist())].append(column)
    for case_indices, columns in columns_by_cases.items():
        if any(cases := [features[index] for index in case_indices]):
            dice[:, columns] = score_separability(cases, 1 + class_count, offset)[:, columns]
        if validity[list(case_indices)].any(0).sum() == 1:
            dice[1, columns] = 0  # trivially 1: there is no other foreground class
    return dice


def _get_intensity_features(data: Fingerprint, method: str) -> list[dict[int, FeatureSample]]:
    cases = []
    for case in _select_probe_cases(data):
        divisor = data.percentiles[case, :, 1] if method == "relative" else 1
        samples = data.intensities[case]
        cases.append(
            {i: FeatureSample(s.voxel_fraction, s.denoised[::2] / divisor) for i, s in samples.items()}
        )
    return cases


def _compute_flattened_features(
    analysis: DatasetAnalysis, preprocessing: Preprocessing
) -> list[dict[int, FeatureSample]]:
    """The network's input at sampled voxels, with local means at two scales as its context."""
    sigmas = np.array([0, *(preprocessing.flatten_sigma / step for step in preprocessing.spacing)][-3:])
    cases = []
    for case in _select_probe_cases(analysis.fingerprint):
        image, label = load_case(analysis.training[case])
        indices = preprocessing.prepare_label(analysis.labels.encode_classes(label), image).numpy()
        volume = preprocessing.prepare_image(image)[None]
        scales = [volume, *(smooth_images(volume, (sigmas * factor).tolist()) for factor in (1 / 8, 1 / 2))]
        stacked = np.concatenate([scale[0].numpy() for scale in scales])
        samples, classes = {}, analysis.fingerprint.intensities[case]
        for index in classes:
            if (mask := indices == index).any():
                positions = sample_positions(
                    mask, max(MIN_SAMPLES_PER_VALUE, PROBE_SAMPLES_PER_CASE // len(classes))
                )
                features = stacked[:, positions[0], positions[1], positions[2]].T
                samples[index] = FeatureSample(float(mask.mean()), features)
        cases.append(samples)
    return cases


def choose_augmentation(data: Fingerprint, methods: Sequence[str]) -> dict[str, float]:
    """Intensity augmentation, reduced where intensities have a meaning that it must not erase."""
    if "ct" in methods:
        foreground = collect_foreground_intensities(data)
        std = max(1, *(foreground[:, i].std() for i, method in enumerate(methods) if method == "ct"))
        return _limit_augmentation(noise_level=30 / std, jitter=15 / std) | {"contrast": 0.15, "shading": 0.1}
    method = next((method for method in methods if method in ("relative", "fixed")), None)
    if method is None:
        return DEFAULT_AUGMENTATION
    features = _get_intensity_features(data, method)
    dice = _score_classes(data, features)
    is_defined = dice >= MIN_DICE
    jitter = MAX_JITTER
    # Jitter changes both gain and offset, so it moves an intensity by up to about twice its value.
    while (
        jitter > 0.01
        and (dice - _score_classes(data, features, 2 * jitter) > DICE_TOLERANCE)[is_defined].any()
    ):
        jitter /= 2
    return _limit_augmentation(noise_level=2 * jitter, jitter=jitter) | {"contrast": 0.0, "shading": 0.0}


def _limit_augmentation(noise_level: float, jitter: float) -> dict[str, float]:
    return {
        "noise_level": round(float(min(0.4, noise_level)), 4),
        "jitter": round(float(min(MAX_JITTER, jitter)), 4),
    }
