"""The sites' spectra on a common frequency axis, and the bands in which they differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from freqseg.analysis.sites import InspectedCase, Site
from freqseg.io.names import group_by

FREQUENCY_COUNT = 48
FALSE_DISCOVERY_RATE = 0.05
MIN_AMPLITUDE_RATIO = 1.1  # A smaller difference is not reported, however significant.


@dataclass(frozen=True)
class SiteSpectrum:
    """Each array follows `SiteSpectra.frequency`, and is NaN outside the range of most of the site's scans.

    Attributes:
        quartiles: (3, frequency), over patients.
        ratio: Of the median to the first site's median.
        is_different: Whether a rank test distinguishes the site from the first site.
    """

    name: str
    quartiles: np.ndarray
    ratio: np.ndarray
    is_different: np.ndarray

    def find_bands(self) -> list[slice]:
        """Return the ranges of two or more consecutive frequencies that differ in the same direction."""
        masks = (self.is_different & (self.ratio > 1), self.is_different & (self.ratio < 1))
        bands = [box[0] for mask in masks for box in ndimage.find_objects(ndimage.label(mask)[0])]
        return sorted((band for band in bands if band.stop - band.start > 1), key=lambda band: band.start)


@dataclass(frozen=True)
class SiteSpectra:
    frequency: np.ndarray
    is_per_mm: bool  # Otherwise `frequency` is in cycles per image width.
    sites: list[SiteSpectrum]


def compare_spectra(sites: Sequence[Site]) -> SiteSpectra:
    cases = [case for site in sites for case in site.cases]
    is_per_mm = all(case.has_spacing for case in cases)
    ranges = np.array(
        [c.frequency[[min(2, len(c.frequency) - 1), -1]] * _get_length_unit(c, is_per_mm) for c in cases]
    )
    frequency = np.geomspace(ranges[:, 0].min(), ranges[:, 1].max(), FREQUENCY_COUNT)
    log_amplitudes = [_compute_patient_spectra(site, frequency, is_per_mm) for site in sites]
    reference_median = _compute_quartiles(log_amplitudes[0])[1]
    spectra = []
    for site, log_amplitude in zip(sites, log_amplitudes, strict=True):
        quartiles = _compute_quartiles(log_amplitude)
        ratio = quartiles[1] / reference_median
        is_large = np.abs(np.log(ratio)) > np.log(MIN_AMPLITUDE_RATIO)
        is_significant = np.zeros(FREQUENCY_COUNT, bool)
        if is_large.any():
            from scipy import stats  # Its import takes half a second.

            is_shared = np.isfinite(ratio)
            samples = log_amplitude[:, is_shared], log_amplitudes[0][:, is_shared]
            p_values = stats.mannwhitneyu(*samples, nan_policy="omit").pvalue
            is_significant[is_shared] = stats.false_discovery_control(p_values) < FALSE_DISCOVERY_RATE
        spectra.append(SiteSpectrum(site.name, quartiles, ratio, is_significant & is_large))
    return SiteSpectra(frequency, is_per_mm, spectra)


def _get_length_unit(case: InspectedCase, is_per_mm: bool) -> float:
    return 1 if is_per_mm else case.width


def _compute_patient_spectra(site: Site, frequency: np.ndarray, is_per_mm: bool) -> np.ndarray:
    """Return (patient, frequency) log amplitudes. A patient's scans are averaged, as they are dependent."""

    def resample_spectrum(case: InspectedCase) -> np.ndarray:
        unit, is_valid = _get_length_unit(case, is_per_mm), case.amplitude > 0
        if not is_valid.any():
            return np.full(FREQUENCY_COUNT, np.nan)
        points = np.log(case.frequency[is_valid] * unit), np.log(case.amplitude[is_valid] / unit)
        return np.interp(np.log(frequency), *points, left=np.nan, right=np.nan)

    patients = group_by(site.cases, lambda statistics: statistics.case.patient_key).values()
    return np.array([np.mean([resample_spectrum(case) for case in cases], 0) for cases in patients])


def _compute_quartiles(log_amplitudes: np.ndarray) -> np.ndarray:
    quartiles = np.full((3, FREQUENCY_COUNT), np.nan)
    if (is_covered := np.isfinite(log_amplitudes).mean(0) >= 0.5).any():
        quartiles[:, is_covered] = np.exp(
            np.nanpercentile(log_amplitudes[:, is_covered], [25, 50, 75], axis=0)
        )
    return quartiles
