"""Seeded simulations of the paired test's coverage, false positive rate and power."""

import numpy as np
import pytest
from scipy import stats

from nnunet_meta.evaluation import significance

SIMULATION_COUNT = 500


@pytest.mark.parametrize(
    ("patients", "max_slices", "is_skewed"), [(4, 1, False), (10, 40, False), (30, 1, True), (20, 40, True)]
)
def test_interval_coverage_matches_confidence_level(patients, max_slices, is_skewed):
    rng, truth, covered = np.random.default_rng(patients), 0.02, 0
    for _ in range(SIMULATION_COUNT):
        effects = 1 - rng.exponential(size=patients) if is_skewed else rng.normal(size=patients)
        owners = np.repeat(range(patients), rng.integers(1, max_slices + 1, patients))
        gains = truth + 0.05 * effects[owners] + rng.normal(0, 0.02, len(owners))
        model = {str(case): 0.7 + gain for case, gain in enumerate(gains)}
        low, high = significance.compare_dice(
            model, dict.fromkeys(model, 0.7), dict(zip(model, map(str, owners), strict=True))
        ).interval
        covered += low <= truth <= high
    # Two and a half standard errors of the simulation below the claim, and not so wide as to be useless.
    assert 0.925 <= covered / SIMULATION_COUNT <= 0.99


def run_test_on(differences):
    return significance.run_paired_test(dict(enumerate(differences)), dict.fromkeys(range(len(differences)), 0))


def sample_skewed_null(rng, patient_count, noise_sd):
    """Mean 0: +2 Dice points, and -18 for one patient in ten."""
    return np.where(rng.random(patient_count) < 0.1, -0.18, 0.02) + rng.normal(0, noise_sd, patient_count)


def test_exact_false_positive_rate_is_at_most_5_percent_under_the_skewed_null():
    for count in (*range(1, 61), 80, 100, 200):
        rate = sum(
            stats.binom.pmf(failures, count, 0.1)
            for failures in range(count // 10 + 1)
            if run_test_on([-0.18] * failures + [0.02] * (count - failures)).verdict == "better"
        )
        assert rate <= 0.05, count


@pytest.mark.parametrize("patient_count", [5, 10, 25, 35, 60])
def test_simulated_false_positive_rate_is_at_most_5_percent_under_the_noisy_skewed_null(patient_count):
    rng = np.random.default_rng(patient_count)
    verdicts = [run_test_on(sample_skewed_null(rng, patient_count, 0.02)).verdict for _ in range(SIMULATION_COUNT)]
    assert verdicts.count("better") <= 0.05 * SIMULATION_COUNT


@pytest.mark.parametrize(("gain", "sd", "is_skewed"), [(0.03, 0.02, False), (0.05, 0.05, False), (0.05, 0, True)])
def test_power_is_at_least_80_percent_on_25_patients(gain, sd, is_skewed):
    rng = np.random.default_rng(0)
    samples = (gain + (sample_skewed_null(rng, 25, sd) if is_skewed else rng.normal(0, sd, 25)) for _ in range(200))
    verdicts = [run_test_on(sample).verdict for sample in samples]
    assert verdicts.count("better") >= 0.8 * len(verdicts)


def simulate_runs(rng, run_counts, seed_sds, gain=0):
    difficulty = rng.normal(0.7, 0.1, 40)
    return [
        [dict(enumerate(difficulty + rng.normal(mean, sd) + rng.normal(0, 0.02, 40))) for _ in range(count)]
        for count, sd, mean in zip(run_counts, seed_sds, (gain, 0), strict=True)
    ]


@pytest.mark.parametrize("run_counts", [(2, 2), (3, 3), (2, 5), (3, 1)])
def test_repeated_test_calls_seeds_of_one_recipe_different_at_most_5_percent_of_the_time(run_counts):
    rng = np.random.default_rng(run_counts)
    samples = [simulate_runs(rng, run_counts, (0.02, 0.02)) for _ in range(300)]
    tests = [significance.run_repeated_test(*sample) for sample in samples]
    assert np.mean([test.verdict != "inconclusive" for test in tests]) <= 0.05
    assert all((test.t_test_p < 0.05) == (np.prod(test.t_interval) > 0) for test in tests)
    single_tests = [significance.run_paired_test(model[0], baseline[0]) for model, baseline in samples[:30]]
    assert np.mean([test.verdict != "inconclusive" for test in single_tests]) > 0.3


def test_repeated_test_detects_gain_of_three_seed_deviations_with_five_seeds():
    rng = np.random.default_rng(0)
    tests = [significance.run_repeated_test(*simulate_runs(rng, (5, 5), (0.01, 0.01), 0.03)) for _ in range(100)]
    assert np.mean([test.verdict == "better" for test in tests]) >= 0.8


def test_repeated_test_equals_welch_test_if_patients_agree():
    means = [0.8, 0.83, 0.9], [0.7, 0.71, 0.73]
    test = significance.run_repeated_test(*([dict.fromkeys(range(10), mean) for mean in side] for side in means))
    expected = stats.ttest_ind(*means, equal_var=False)
    assert (test.t_test_p, *test.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert test.wilcoxon_p is None
