import numpy as np
import pytest
from scipy import stats
from scipy.stats import ttest_rel

from nnunet_meta.evaluation import significance
from nnunet_meta.evaluation.significance import compare_dice


def test_paired_test_matches_scipy():
    rng = np.random.default_rng(0)
    model, baseline = rng.normal(0.8, 0.05, (2, 15))
    result = significance.run_paired_test(dict(enumerate(model)), dict(enumerate(baseline)))
    assert result.t_test_p == pytest.approx(stats.ttest_rel(model, baseline).pvalue)
    assert result.wilcoxon_p == pytest.approx(stats.wilcoxon(model, baseline).pvalue)
    assert result.cohens_d == pytest.approx(stats.ttest_rel(model, baseline).statistic / 15**0.5)


def test_interval_of_binary_differences_is_binomial_likelihood_interval():
    low, _ = significance.run_paired_test(
        {index: float(index >= 4) for index in range(25)}, dict.fromkeys(range(25), 0)
    ).interval
    statistic = 2 * (stats.binom.logpmf(21, 25, 21 / 25) - stats.binom.logpmf(21, 25, low))
    skew, excess_kurtosis = stats.bernoulli.stats(21 / 25, moments="sk")
    assert statistic == pytest.approx(
        stats.t.ppf(0.975, 24) ** 2 * (1 + ((excess_kurtosis + 3) / 2 - skew**2 / 3) / 25)
    )


def test_adjust_p_values_applies_holm_correction():
    assert significance.adjust_p_values([0.04, None, 0.01, 0.03, 0.9]) == pytest.approx([0.09, None, 0.04, 0.09, 0.9])


def test_compare_dice_is_inconclusive_for_equal_models_and_single_patient():
    scores = {"a": 0.5, "b": 0.7, "c": 0.9}
    same = significance.compare_dice(scores, scores, None)
    assert (same.interval, same.t_test_p, same.wilcoxon_p, same.verdict) == ((0, 0), 1, 1, "inconclusive")
    single = significance.compare_dice(scores, dict.fromkeys(scores, 0), dict.fromkeys(scores, "one"))
    assert (single.interval, single.verdict) == (None, "inconclusive")


@pytest.mark.parametrize(("count", "verdict"), [(2, "inconclusive"), (5, "inconclusive"), (6, "better")])
def test_paired_test_needs_six_patients_for_constant_gain(count, verdict):
    assert (
        significance.run_paired_test(dict.fromkeys(range(count), 1), dict.fromkeys(range(count), 0.5)).verdict
        == verdict
    )


def run_test_on(differences):
    return significance.run_paired_test(dict(enumerate(differences)), dict.fromkeys(range(len(differences)), 0))


def test_paired_test_explains_inconclusive_verdict_whose_interval_excludes_zero():
    small_gain, few_patients = run_test_on([0.019, 0.021] * 5), run_test_on([0.4, 0.41] * 2)
    assert all(test.interval[0] > 0 and test.verdict == "inconclusive" for test in (small_gain, few_patients))
    assert "33% of the size" in small_gain.reason
    assert "needs 6 patients" in few_patients.reason


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([0.0001], False),
        ([0.3], False),
        ([0.0001] * 10, False),
        ([0.1] + [0] * 9, False),
        ([0.03, -0.02, 0.01], False),
        ([0.01, 0.012], True),
        ([0.03, -0.005, 0.01, 0.02, 0], True),
    ],
)
def test_has_gain_needs_several_patients_and_gain_above_standard_error(differences, expected):
    assert significance.has_gain(run_test_on(differences)) is expected


def test_compare_dice_counts_false_positives_of_one_model():
    baseline = {f"lesion{index}": 0.8 for index in range(20)} | {f"empty{index}": np.nan for index in range(20)}
    result = compare_dice({case: np.nan_to_num(score) for case, score in baseline.items()}, baseline, None)
    assert (result.model_dice, result.baseline_dice, result.difference) == pytest.approx((0.4, 0.8, -0.4))
    assert (result.patients, result.verdict) == (40, "worse")
    assert compare_dice({"empty": np.nan}, {"empty": np.nan}, None).patients == 0


@pytest.mark.parametrize(("gain", "verdict"), [(0.1, "better"), (0, "inconclusive"), (-0.1, "worse")])
def test_compare_dice_interval_contains_t_interval(gain, verdict):
    rng = np.random.default_rng(0)
    baseline = rng.uniform(0.5, 0.8, 12)
    model = baseline + gain + rng.normal(0, 0.03, 12)
    result = compare_dice(*({str(case): score for case, score in enumerate(s)} for s in (model, baseline)), None)
    assert result.t_interval == pytest.approx(tuple(ttest_rel(model, baseline).confidence_interval()))
    assert result.interval[0] <= result.t_interval[0] < result.t_interval[1] <= result.interval[1]
    assert result.verdict == verdict


def test_compare_dice_counts_each_patient_once():
    patients = {f"slice{index}": "one" for index in range(50)} | {"other": "two"}
    model = dict.fromkeys(patients, 0.9) | {"other": 0.5}
    result = compare_dice(model, dict.fromkeys(patients, 0.6), patients)
    assert (result.patients, result.difference, result.verdict) == (2, pytest.approx(0.1), "inconclusive")
