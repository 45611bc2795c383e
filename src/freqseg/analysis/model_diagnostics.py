"""Diagnostics of a model on its validation cases: slices, sensitivity, error spectrum and stress test."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched, takewhile

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from freqseg.analysis.bands import compute_energy_fractions
from freqseg.analysis.stress import PERTURBATIONS, SEVERITIES, compute_mean_dice, iterate_perturbed_dice
from freqseg.analysis.validation_crop import ValidationCrop
from freqseg.analysis.views import SliceStack, SliceView, compute_foreground_mask
from freqseg.data.cases import Case, load_case
from freqseg.data.labels import IGNORE_INDEX, LabelSpec
from freqseg.inference.image_features import sample_slices
from freqseg.inference.model import Model
from freqseg.regularizers import LRFS
from freqseg.spectral import radial_spectrum

CUTOFFS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85)
DISPLAYED_CASE_COUNT = 3
RADIAL_BIN_COUNT = 32


@dataclass(frozen=True)
class SensitivityOptions:
    """The feature layer, input size and normalisation with which κ is measured."""

    layer: str | list[str]
    patch: tuple[int, ...]
    scale_free: bool


@dataclass
class ModelDiagnostics:
    """Each list has one entry for each case that was processed before the deadline.

    Attributes:
        views: By case name, two slices with the reference and the prediction.
        kappas: At `CUTOFFS`.
        spectra: (2, RADIAL_BIN_COUNT) amplitudes of the label and the error, up to 0.5 cycles per pixel.
        error_fractions: Of the error's energy in each low band.
        stress_scores: (perturbation, 1 + severity) Dice, starting with that of the unperturbed scan.
    """

    views: dict[str, tuple[SliceView, SliceView]] = field(default_factory=dict)
    kappas: list[np.ndarray] = field(default_factory=list)
    spectra: list[np.ndarray] = field(default_factory=list)
    error_fractions: list[np.ndarray] = field(default_factory=list)
    stress_scores: list[np.ndarray] = field(default_factory=list)


def diagnose_model(
    model: Model,
    cases: Sequence[Case],
    sensitivity: SensitivityOptions | None,
    max_voxel_count: int,
    deadline: float = math.inf,
) -> ModelDiagnostics:
    """Only the first `DISPLAYED_CASE_COUNT` cases get views. No work starts after `deadline` (monotonic)."""

    def is_before_deadline(_: object) -> bool:
        return time.monotonic() < deadline

    diagnostics, crops, labels = ModelDiagnostics(), [], model.metadata.labels
    for case in takewhile(is_before_deadline, cases):
        image, label = load_case(case)
        indices = labels.encode(label)
        if len(diagnostics.views) < DISPLAYED_CASE_COUNT:
            predicted = labels.encode(model.segment(image).array)
            predicted = labels.remove_unlabelled_classes(predicted, case.unlabelled_values)
            diagnostics.views[case.name] = _select_views(SliceStack(image, indices, predicted))
        crop = ValidationCrop.from_image(model, image, indices, max_voxel_count, case.unlabelled_values)
        if compute_foreground_mask(crop.label).any():
            crops.append(crop)
    for crop in takewhile(is_before_deadline, crops):
        if sensitivity:
            batch = crop.extract_batch(sensitivity.patch).to(model.device)
            diagnostics.kappas.append(
                compute_kappas(model.network, sensitivity.layer, batch, sensitivity.scale_free)
            )
        predicted = crop.predict(crop.volume)
        _add_error_spectrum(diagnostics, crop.label, predicted, labels)
        scores = list(takewhile(is_before_deadline, iterate_perturbed_dice(crop)))
        if len(scores) == len(PERTURBATIONS) * len(SEVERITIES):
            table = np.reshape(scores, (len(PERTURBATIONS), -1))
            diagnostics.stress_scores.append(np.insert(table, 0, compute_mean_dice(crop, predicted), axis=1))
    return diagnostics


@torch.no_grad()
def compute_kappas(
    network: nn.Module, layer: str | list[str], images: Tensor, scale_free: bool
) -> np.ndarray:
    """Return LRFS's κ at each of `CUTOFFS`, or NaN where the images have no energy above the cutoff."""
    kappas = []
    for mid, high in batched(CUTOFFS, 2, strict=True):
        lrfs = LRFS(
            network, layer, cutoff_mid=mid, cutoff_high=high, scale_free=scale_free, max_growth=math.inf
        )
        try:
            lrfs(images)
        finally:
            lrfs.remove()
        kappas += [float(lrfs.kappa_mid) or math.nan, float(lrfs.kappa_high) or math.nan]
    return np.array(kappas)


def _select_views(stack: SliceStack) -> tuple[SliceView, SliceView]:
    """Return the largest cross-section, and the slice with most errors; for a 2-D image, such a close-up."""
    reference, predicted = stack.masks
    largest = stack.select_largest_slice()
    if len(reference) > 1:
        worst = stack.select_largest_slice(_compute_error_mask(reference, predicted))
        region = np.any(
            [compute_foreground_mask(mask) for view in (largest, worst) for mask in view.masks], 0
        )
        return largest.crop_around(region), worst.crop_around(region)
    size = max(largest.pixels.shape) // 8 + 1
    density = ndimage.uniform_filter(
        _compute_error_mask(*largest.masks).astype(np.float32), size, mode="constant"
    )
    centre = np.unravel_index(density.argmax(), density.shape)
    region = np.zeros(density.shape, bool)
    region[*(slice(max(0, index - size // 2), index + size // 2 + 1) for index in centre)] = True
    return largest, largest.crop_around(region)


def _compute_error_mask(reference: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return (reference != predicted) & (reference != IGNORE_INDEX)


def _add_error_spectrum(
    diagnostics: ModelDiagnostics, reference: np.ndarray, predicted: np.ndarray, labels: LabelSpec
) -> None:
    indices = np.stack([reference, np.where(reference == IGNORE_INDEX, IGNORE_INDEX, predicted)])
    foreground = compute_foreground_mask(indices)
    present = np.unique(indices[foreground])
    classes = [i for i in range(1, len(labels.class_names)) if labels.select_class(present, i).any()]
    masks, predicted_masks = (
        torch.from_numpy(np.stack([labels.select_class(slices, index) for index in classes])).float()
        for slices in sample_slices(indices[:, foreground.any((0, 2, 3))]).byte().numpy()
    )
    errors = predicted_masks - masks
    if masks.any() and errors.any():
        planes = torch.stack([masks, errors]).flatten(1, 2)
        spectrum = radial_spectrum(planes, RADIAL_BIN_COUNT, spacing=1, max_frequency=0.5)
        diagnostics.spectra.append(spectrum.amplitude.mean(1).numpy())
        diagnostics.error_fractions.append(compute_energy_fractions(planes[1]))
