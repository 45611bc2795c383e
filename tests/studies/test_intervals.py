import numpy as np
import pytest
from scipy import stats

from freqseg.studies.intervals import estimate_mean


def convert_grid(grid, site=""):
    return {(seed, f"{site}{patient}"): value for (seed, patient), value in np.ndenumerate(grid)}


def simulate_grid(rng, seed_count, patient_count, seed_std, patient_std):
    seed_effects, patient_effects = (
        rng.normal(0, seed_std, (seed_count, 1)),
        rng.normal(0, patient_std, patient_count),
    )
    return seed_effects + patient_effects + rng.normal(0, 0.5, (seed_count, patient_count))


def simulate_estimates(seed, count, seed_std, patient_std):
    rng = np.random.default_rng(seed)
    return [
        estimate_mean([convert_grid(simulate_grid(rng, 3, 12, seed_std, patient_std))]) for _ in range(count)
    ]


def is_covering_zero(estimate, comparison_count=1):
    low, high = estimate.compute_interval(0.95, comparison_count)
    return low < 0 < high


@pytest.mark.parametrize("comparison_count", [1, 12])
def test_one_seed_gives_the_paired_t_test(comparison_count):
    values = np.random.default_rng(0).normal(1, 1, 9)
    expected, estimate = stats.ttest_1samp(values, 0), estimate_mean([convert_grid(values[None])])
    expected_interval = tuple(expected.confidence_interval(1 - 0.05 / comparison_count))
    assert estimate.compute_interval(0.95, comparison_count) == pytest.approx(expected_interval)
    assert estimate.compute_p_value(comparison_count) == pytest.approx(comparison_count * expected.pvalue)


def test_p_value_is_the_level_at_which_the_interval_reaches_zero():
    for estimate in simulate_estimates(5, 20, 0.5, 1):
        bounds = estimate.compute_interval(1 - estimate.compute_p_value())
        assert min(map(abs, bounds)) == pytest.approx(0, abs=1e-8)
        assert (estimate.compute_p_value(3) > 0.05) == is_covering_zero(estimate, 3)


def test_standard_error_matches_scipy_bootstrap():
    rng = np.random.default_rng(1)
    first, second = simulate_grid(rng, 25, 30, 1, 1), simulate_grid(rng, 25, 40, 1, 2)

    def compute_mean(seeds, first_patients, second_patients):
        return (
            first[np.ix_(seeds, first_patients)].mean() + second[np.ix_(seeds, second_patients)].mean()
        ) / 2

    expected = stats.bootstrap(
        [*map(np.arange, (25, 30, 40))], compute_mean, n_resamples=4000, method="basic", rng=rng
    )
    actual = estimate_mean([convert_grid(first, "a"), convert_grid(second, "b")])
    assert actual.mean == pytest.approx((first.mean() + second.mean()) / 2)
    assert actual.standard_error == pytest.approx(expected.standard_error, rel=0.06)


@pytest.mark.parametrize(("seed_std", "patient_std"), [(0, 1), (0.5, 1), (2, 0.3)])
def test_intervals_have_nominal_coverage_with_three_seeds(seed_std, patient_std):
    assert 0.89 < np.mean([*map(is_covering_zero, simulate_estimates(2, 300, seed_std, patient_std))]) < 0.99


def test_correction_controls_the_family_wise_error_rate():
    estimates = simulate_estimates(3, 600, 0.3, 1)

    def compute_error_rate(comparison_count):
        is_covered = [is_covering_zero(estimate, comparison_count) for estimate in estimates]
        return 1 - np.reshape(is_covered, (-1, 10)).all(1).mean()

    assert compute_error_rate(10) < 0.1 < 0.2 < compute_error_rate(1)


@pytest.mark.parametrize("seed_count", [1, 3])
def test_repeated_patients_do_not_reduce_the_standard_error(seed_count):
    site = convert_grid(np.random.default_rng(4).normal(size=(seed_count, 10)))
    assert estimate_mean([site, site]).standard_error == pytest.approx(
        estimate_mean([site]).standard_error, rel=0.06
    )


def test_interval_is_clipped_to_the_limit():
    estimate = estimate_mean([convert_grid(np.array([[0.3, 0.3], [-0.2, -0.2], [0.5, 0.5]]))])
    assert estimate.compute_interval(0.95, 50)[1] > 1
    assert estimate.compute_interval(0.95, 50, limit=1) == (-1, 1)


def test_one_patient_gives_no_interval_or_p_value():
    estimate = estimate_mean([convert_grid(np.array([[1.0], [2.0]]))])
    assert estimate.compute_interval(0.95) is None and estimate.compute_p_value() is None
