"""The uncertainty of a mean over two crossed samples: seeds and patients."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import inf
from statistics import fmean
from typing import Any

import numpy as np
from scipy import special

type Scores = Mapping[tuple[int, Any], float]  # By (seed, patient).

BOOTSTRAP_SAMPLE_COUNT = 4000


@dataclass(frozen=True)
class Estimate:
    """`standard_error` is None if a site has a single patient."""

    mean: float
    standard_error: float | None
    degrees_of_freedom: float

    def compute_interval(
        self, confidence: float, comparison_count: int = 1, limit: float = inf
    ) -> tuple[float, float] | None:
        """Return Student's interval with Bonferroni's correction, clipped to ±`limit`.

        Bootstrap percentiles would be far too narrow with 3 seeds.
        """
        if self.standard_error is None:
            return None
        quantile = special.stdtrit(self.degrees_of_freedom, (1 - confidence) / (2 * comparison_count))
        half_width = -self.standard_error * float(quantile)
        return max(self.mean - half_width, -limit), min(self.mean + half_width, limit)

    def compute_p_value(self, comparison_count: int = 1) -> float | None:
        """Return the two-sided p-value of a zero mean, below 1 - confidence iff the interval excludes 0."""
        if self.standard_error is None:
            return None
        if not self.standard_error:
            return float(self.mean == 0)
        tail = special.stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error)
        return min(1.0, 2 * comparison_count * float(tail))


def estimate_mean(sites: Sequence[Scores]) -> Estimate:
    """Return the mean of the sites' means, with its bootstrap standard error.

    Seeds are resampled once for all sites, because one model is scored on all of them; patients are
    resampled within each site. The degrees of freedom are Satterthwaite's, from the variance of each
    resampling alone.
    """
    mean = fmean(fmean(site.values()) for site in sites)
    seeds = sorted({seed for site in sites for seed, _ in site})
    patients = [tuple(sorted({patient for _, patient in site})) for site in sites]
    if (patient_dof := min(map(len, patients)) - 1) < 1:
        return Estimate(mean, None, 0)
    grids = [
        np.array([[site.get((seed, patient), np.nan) for patient in site_patients] for seed in seeds])
        for site, site_patients in zip(sites, patients, strict=True)
    ]
    # Sites with the same patients, such as two raters' labels of one set of scans, are resampled together.
    if len(seeds) == 1:
        return Estimate(mean, _compute_exact_variance(grids, patients) ** 0.5, patient_dof)
    seed_counts = _sample_counts(len(seeds), 0)
    patient_counts = {key: _sample_counts(len(key), stream) for stream, key in enumerate(patients, 1)}

    def compute_variance(*, resample_seeds: bool, resample_patients: bool) -> float:
        means = []
        for grid, key in zip(grids, patients, strict=True):
            rows = seed_counts if resample_seeds else np.ones((1, len(seeds)))
            columns = patient_counts[key] if resample_patients else 1
            total, count = ((rows @ term * columns).sum(1) for term in (np.nan_to_num(grid), ~np.isnan(grid)))
            means.append(total / np.where(count > 0, count, np.nan))
        return float(np.nanvar(np.mean(means, 0)))

    patient_variance = compute_variance(resample_seeds=False, resample_patients=True)
    seed_variance = compute_variance(resample_seeds=True, resample_patients=False)
    seed_dof = len(seeds) - 1
    denominator = patient_variance**2 / patient_dof + seed_variance**2 / seed_dof
    dof = (patient_variance + seed_variance) ** 2 / denominator if denominator else min(patient_dof, seed_dof)
    return Estimate(mean, compute_variance(resample_seeds=True, resample_patients=True) ** 0.5, dof)


def _compute_exact_variance(grids: Sequence[np.ndarray], patients: Sequence[Hashable]) -> float:
    """Return the limit of the bootstrap variance for a single seed."""
    contributions: dict[Hashable, np.ndarray] = {}
    for (values,), key in zip(grids, patients, strict=True):
        contributions[key] = contributions.get(key, 0) + values / len(grids)
    return float(sum(values.var(ddof=1) / len(values) for values in contributions.values()))


@cache
def _sample_counts(item_count: int, stream: int) -> np.ndarray:
    """Return how often each item occurs in each sample. A size of `item_count - 1` unbiases the variance."""
    probabilities = np.full(item_count, 1 / item_count)
    rng = np.random.default_rng(stream)
    return rng.multinomial(item_count - 1, probabilities, BOOTSTRAP_SAMPLE_COUNT).astype(float)
