"""A scan's distance from the training data, and its mask's plausibility. See docs/concepts/trust.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import exp, hypot, log, prod, sqrt
from statistics import fmean, stdev
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator
from scipy.special import stdtrit
from torch import Tensor

from freqseg.data.labels import IGNORE_INDEX, RegionIndices
from freqseg.data.preprocess import Length, Preprocessing
from freqseg.inference.image_features import FEATURE_SPECS, get_feature_spec, measure_features
from freqseg.inference.mask_statistics import MaskStatistics, measure_edge_contacts
from freqseg.io import Image
from freqseg.io.names import group_by

LOW_DICE_REASON = "The expected Dice is under {:.2f}."
FALSE_POSITIVE_RATE = 0.01  # the fraction of in-distribution cases that may fail each check
MIN_LOG_VOLUME_STD = 0.2
EDGE_CONTACT_FACTOR = 1.5  # Edge contact is flagged above this multiple of the training maximum,
EDGE_CONTACT_MARGIN = 0.1  # plus this margin.

type EdgeContacts = tuple[tuple[float, float], tuple[float, float], tuple[float, float]]


@dataclass(frozen=True)
class Trust:
    """The assessment of one mask.

    Attributes:
        shifts: The distance from the training scans in "spacing", "intensities" and "spectrum".
        confidence: The mean probability of the voxels assigned to a class, averaged over the classes.
        reasons: Why the mask needs review. Empty unless it is flagged.
        expected_dice: The estimated Dice of the mask. None only in results that version 0.1.0 stored.
    """

    shifts: Mapping[str, float]
    confidence: float
    reasons: tuple[str, ...]
    expected_dice: float | None = None

    @property
    def shift(self) -> float:
        """The Euclidean norm of `shifts`. Above 1 is outside the range of the training scans."""
        return hypot(*self.shifts.values())

    @property
    def flagged(self) -> bool:
        return bool(self.reasons)

    @property
    def review_order(self) -> tuple[bool, float]:
        """A sort key: flagged masks first, then ascending expected Dice."""
        return not self.flagged, self.confidence if self.expected_dice is None else self.expected_dice


class Assessment(NamedTuple):
    """One model's comparison of a scan and its mask with the training cases.

    Attributes:
        faults: The messages that flag the mask, by the identifier of their check.
        explanations: Messages in the same form, which are shown only if the mask is flagged.
    """

    shifts: dict[str, float]
    confidence: float
    faults: dict[str, str]
    explanations: dict[str, str]


def combine_assessments(
    assessments: Sequence[Assessment],
    expected_dice: float,
    flag_threshold: float,
    other_faults: Sequence[str] = (),
) -> Trust:
    """An ensemble's limits are the union of its members': a check fails only if it fails for every member."""
    nearest = min(assessments, key=lambda assessment: hypot(*assessment.shifts.values()))

    def select_shared(messages: Mapping[str, str]) -> list[str]:
        return [
            message
            for check, message in messages.items()
            if all(check in item.faults or check in item.explanations for item in assessments)
        ]

    reasons = [*other_faults, *select_shared(nearest.faults)]
    if expected_dice < flag_threshold:
        reasons.append(LOW_DICE_REASON.format(flag_threshold))
    if reasons:
        reasons += select_shared(nearest.explanations)
    confidence = max(assessment.confidence for assessment in assessments)
    return Trust(nearest.shifts, confidence, tuple(reasons), expected_dice)


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class MeanStd(_StoredModel):
    mean: float
    spread: Length  # the standard deviation

    @classmethod
    def from_values(cls, values: Sequence[float], min_std: float) -> Self:
        return cls(mean=fmean(values), spread=max(stdev(values) if len(values) > 1 else 0, min_std))


class VolumeRange(_StoredModel):
    """A class's volume, or its area in 2-D images: the geometric mean, and the plausible range.

    `max_edge_contacts` is the training maximum of `measure_edge_contacts`. Version 0.1.0 did not store it.
    """

    typical: Length
    low: Length
    high: Length
    presence: Literal["always", "sometimes"]
    max_edge_contacts: EdgeContacts | None = None

    def compute_max_dice(self, volume: float) -> float:
        """Return the highest Dice of a mask of `volume` with any reference in the plausible range."""
        reference = min(max(volume, self.low), self.high)
        return 2 * min(volume, reference) / (volume + reference)

    def is_cut_off(self, edge_contacts: np.ndarray) -> bool:
        """A class that reached every in-plane edge in training, as nuclei do, has no whole to cut off."""
        if self.max_edge_contacts is None or np.all(self.max_edge_contacts[1:]):
            return False
        limits = EDGE_CONTACT_FACTOR * np.array(self.max_edge_contacts) + EDGE_CONTACT_MARGIN
        return bool((edge_contacts > limits).any())


class TrainingSummary(_StoredModel):
    """Aggregate statistics of the training cases.

    Attributes:
        pixel: Their median in-plane voxel size.
        traits: The distribution of each image feature.
        limit: The distance from `traits` that counts as a shift of 1.
        sizes: By class index, from the cases that annotate the class and have no ignored voxels.
        least_confidence: The flag threshold of version 0.1.0. It is read and not used.
    """

    pixel: Length
    traits: dict[str, MeanStd]
    limit: Length
    sizes: dict[int, VolumeRange]
    least_confidence: float = Field(default=0, ge=0, le=1)

    @field_validator("traits")
    @classmethod
    def _validate_feature_names(cls, features: dict[str, MeanStd]) -> dict[str, MeanStd]:
        if unknown_names := {name.partition(":")[0] for name in features} - FEATURE_SPECS.keys():
            raise ValueError(f"unknown traits {sorted(unknown_names)}")
        return features

    def assess_mask(
        self,
        features: Mapping[str, float],
        statistics: MaskStatistics,
        voxel_volume: float,
        class_names: Sequence[str],
    ) -> Assessment:
        """Check a scan's `features` and its mask's `statistics` against the training cases."""
        z_scores = _compute_z_scores(features, self.traits)
        shifts = {group: _compute_rms(scores) / self.limit for group, scores in z_scores.items()}
        faults, explanations = {}, {}
        for index, size in self.sizes.items():
            name, volume = class_names[index], statistics.voxel_counts[index] * voxel_volume
            if not volume and size.presence == "always":
                faults[f"missing:{index}"] = f"Not found, though in every training case: class {name}."
            elif volume and not size.low <= volume <= size.high:
                ratio = float(f"{volume / size.typical:.2g}")
                explanations[f"size:{index}"] = f"Class {name} is {ratio:g} times its usual size."
            if size.is_cut_off(statistics.edge_contacts[index]):
                faults[f"edge:{index}"] = (
                    f"Class {name} touches the edge of the scan, unlike in training, and may be cut off."
                )
        if (shift := hypot(*shifts.values())) > 1:
            groups = sorted((g for g in shifts if shifts[g] > min(1, shift / 2)), key=lambda g: -shifts[g])
            description = "; ".join(_describe_z_scores(z_scores[group]) for group in groups)
            explanations["shift"] = f"Unlike the training scans: {description}."
        return Assessment(shifts, self._average_confidences(statistics), faults, explanations)

    @property
    def required_classes(self) -> set[int]:
        """The indices of the classes that every training case has."""
        return {index for index, size in self.sizes.items() if size.presence == "always"}

    def _average_confidences(self, statistics: MaskStatistics) -> float:
        """A missing class that every training case has counts as 0."""
        return float(statistics.confidences[statistics.select_classes(self.required_classes) or 0].mean())


class CaseMeasurements(NamedTuple):
    """One training case. The class measurements are None if some of its voxels are ignored.

    The volume of a class that the case does not annotate is NaN.
    """

    features: dict[str, float]
    volumes: np.ndarray | None = None
    edge_contacts: np.ndarray | None = None


class TrainingSummaryBuilder:
    """Builds a `TrainingSummary` one case at a time."""

    def __init__(
        self, preprocessing: Preprocessing, pixel_size: float, class_count: int, regions: RegionIndices = ()
    ) -> None:
        self.preprocessing, self.pixel_size, self.class_count = preprocessing, pixel_size, class_count
        self.regions = regions
        self.cases: list[CaseMeasurements] = []

    def measure_case(
        self, image: Image, label: Tensor, is_labelled: np.ndarray | bool = True
    ) -> CaseMeasurements:
        """`label` is encoded and on the working grid, and `is_labelled` is by class index. Thread-safe."""
        features = measure_features(image, self.preprocessing, self.pixel_size)
        counts = label.flatten().bincount(minlength=IGNORE_INDEX + 1).numpy()
        if counts[IGNORE_INDEX]:
            return CaseMeasurements(features)
        if self.regions:
            counts = np.array([counts[0], *(counts[list(members)].sum() for members in self.regions)])
        volumes = counts[: self.class_count] * compute_voxel_volume(image, self.preprocessing, label.shape)
        contacts = measure_edge_contacts(label.numpy(), self.class_count, self.regions)
        return CaseMeasurements(features, np.where(is_labelled, volumes, np.nan), contacts)

    def add_case(self, measures: CaseMeasurements) -> None:
        self.cases.append(measures)

    def build_summary(self) -> TrainingSummary:
        rows = [case.features for case in self.cases]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row[name] for row in rows if name in row] for name in names}
        distributions = {
            name: MeanStd.from_values(values, get_feature_spec(name).min_std)
            for name, values in columns.items()
            if 2 * len(values) >= len(rows)
        }
        distances = [
            hypot(*map(_compute_rms, _compute_z_scores(row, distributions).values())) for row in rows
        ]
        limit = max(
            _compute_prediction_limit(len(rows), FALSE_POSITIVE_RATE),
            float(np.quantile(distances, 1 - FALSE_POSITIVE_RATE)),
        )
        sizes = {
            index: size for index in range(1, self.class_count) if (size := self._summarise_class(index))
        }
        return TrainingSummary(pixel=self.pixel_size, traits=distributions, limit=limit, sizes=sizes)

    def _summarise_class(self, index: int) -> VolumeRange | None:
        volumes = np.array([case.volumes[index] for case in self.cases if case.volumes is not None])
        if not (nonzero_volumes := volumes[volumes > 0]).size:
            return None
        contacts = [case.edge_contacts[index] for case in self.cases if case.edge_contacts is not None]
        log_volume = MeanStd.from_values([log(volume) for volume in nonzero_volumes], MIN_LOG_VOLUME_STD)
        limit = _compute_prediction_limit(len(nonzero_volumes), FALSE_POSITIVE_RATE / (self.class_count - 1))
        half_width = min(30, log_volume.spread * limit)
        return VolumeRange(
            typical=exp(log_volume.mean),
            low=min(exp(log_volume.mean - half_width), nonzero_volumes.min()),
            high=max(exp(log_volume.mean + half_width), nonzero_volumes.max()),
            presence="always" if volumes[~np.isnan(volumes)].all() else "sometimes",
            max_edge_contacts=np.max(contacts, 0).round(3).tolist(),
        )


def compute_voxel_volume(image: Image, preprocessing: Preprocessing, working_shape: Sequence[int]) -> float:
    """Return the volume of a working voxel in the model's unit, or its area if the scan is one slice."""
    axes = preprocessing.get_axes(image)
    spacing = preprocessing.get_spacing(axes)[axes.shape[0] == 1 :]
    return prod(spacing) * prod(axes.shape) / prod(working_shape)


def _compute_prediction_limit(case_count: int, false_positive_rate: float) -> float:
    """Return the half-width of Student's prediction interval for a new case, in standard deviations."""
    return float(stdtrit(max(case_count - 1, 3), 1 - false_positive_rate / 2)) * sqrt(1 + 1 / case_count)


def _compute_z_scores(
    features: Mapping[str, float], distributions: Mapping[str, MeanStd]
) -> dict[str, dict[str, float]]:
    """Return standard scores by group and feature name."""
    groups = group_by([n for n in features if n in distributions], lambda name: get_feature_spec(name).group)
    return {
        group: {
            name: (features[name] - distributions[name].mean) / distributions[name].spread for name in names
        }
        for group, names in groups.items()
    }


def _compute_rms(z_scores: Mapping[str, float]) -> float:
    return sqrt(fmean(score**2 for score in z_scores.values()))


def _describe_z_scores(z_scores: Mapping[str, float]) -> str:
    """Describe up to two of the largest deviations."""
    ranked = sorted(z_scores.items(), key=lambda item: -abs(item[1]))
    largest = [(get_feature_spec(name), z) for name, z in ranked if abs(z) >= abs(ranked[0][1]) / 2]
    descriptions = dict.fromkeys(
        spec.high_description if z > 0 else spec.low_description for spec, z in largest
    )
    return " and ".join([*descriptions][:2])
