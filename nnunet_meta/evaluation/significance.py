"""Paired significance tests of two models on the same patients."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, variance
from typing import NamedTuple, Self, cast

import numpy as np
import scipy  # Loads `stats` and `optimize` on first use.
from numpy.typing import NDArray

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.dice import average_patients, compute_patient_means
from nnunet_meta.evaluation.results import CONFIDENCE, PairedTestResult, Verdict
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, TRAINING_DEFAULTS
from nnunet_meta.utils.filesystem import read_optional_json
from nnunet_meta.utils.validation import StrictModel

# Differences that agree to this many decimals are ties, whatever the order of their sums.
DECIMALS = 12
# Fewer than this many differences share a sign by chance more often than 1 time in 20.
MIN_PATIENTS = 6
# The rule of three: a sample of n patients can miss, at 95% confidence, a failure whose rate is up to 3/n.
UNSEEN_FAILURE_COUNT = 3
# What one such failure costs, for metrics in [0, 1].
FAILURE_SIZE = 0.2
# For `has_gain`. A difference of exactly one standard error has p > 0.3 at every sample size.
MIN_GAIN, MIN_GAIN_PATIENTS, MAX_GAIN_P_VALUE = 0.001, 2, 0.3
# The learning rate decays to zero, so every schedule ends on a flat curve. Only the length can be checked.
MIN_TRAINING_FRACTION = 0.25
MIN_LOG_P_VALUE = -60

type Runs = Sequence[Mapping[str, float]]
"""The scores of each training of one recipe. The trainings differ in their seed."""


class _StandardError(NamedTuple):
    value: float
    degrees_of_freedom: float

    def compute_margin(self, p_value: float = 1 - CONFIDENCE) -> float:
        return -self.value * float(scipy.special.stdtrit(self.degrees_of_freedom, p_value / 2))


class PairedTest(StrictModel):
    """With too few patients, only `difference` is set."""

    patients: int
    difference: float
    interval: tuple[float, float] | None = None
    t_interval: tuple[float, float] | None = None
    t_test_p: float | None = None
    wilcoxon_p: float | None = None
    """None with several runs, as this test cannot cover seeds."""
    cohens_d: float | None = None
    verdict: Verdict = "inconclusive"
    reason: str = ""
    """Why the verdict is not `better` or `worse`, unless that is because the interval includes zero."""

    def withhold_verdict(self, reason: str) -> Self:
        """Returns it unchanged if `reason` is empty."""
        return self.model_copy(update={"verdict": "none", "reason": reason}) if reason else self


class DiceComparison(PairedTest):
    cases: int
    model_dice: float
    baseline_dice: float
    unscored_patients: int = 0
    """The number of patients with only true negatives under both models. `patients` excludes them."""


def compare_dice(
    model: Mapping[str, float], baseline: Mapping[str, float], patients: Patients | None
) -> DiceComparison:
    """Both map the same cases to their Dice. A patient counts once, however many cases they have."""
    return compare_repeated_dice([model], [baseline], patients)


def compare_repeated_dice(model: Runs, baseline: Runs, patients: Patients | None) -> DiceComparison:
    cases = model[0].keys()
    means = [
        [compute_patient_means({case: run[case] for case in cases}, patients) for run in runs]
        for runs in (model, baseline)
    ]
    test = run_repeated_test(means[0], means[1]).model_dump()
    test["unscored_patients"] = len(group_by_patient(cases, patients)) - test["patients"]
    model_dice, baseline_dice = map(average_runs, means)
    return DiceComparison(cases=len(cases), model_dice=model_dice, baseline_dice=baseline_dice, **test)


def average_runs(runs: Runs) -> float:
    return fmean(map(average_patients, runs))


def run_paired_test(
    model: Mapping[str, float], baseline: Mapping[str, float], *, lower_is_better: bool = False
) -> PairedTest:
    """Both map patients to a score. A patient in only one of them is a true negative of the other."""
    return run_repeated_test([model], [baseline], lower_is_better=lower_is_better)


def run_repeated_test(model: Runs, baseline: Runs, *, lower_is_better: bool = False) -> PairedTest:
    """Test the difference of the means over runs. If a side has several, the test covers seeds as well as patients.

    The margins of the two add in quadrature, each with its own quantile. Unlike one quantile at Satterthwaite's
    degrees of freedom, that keeps the confidence level when a few seeds agree by chance.
    """
    all_runs = [*model, *baseline]
    patients = list(dict.fromkeys(patient for run in all_runs for patient in run))
    means = [np.mean([_linearize_mean(run, patients) for run in runs], axis=0) for runs in (model, baseline)]
    differences = np.round(means[0] - means[1], DECIMALS)
    count, mean = len(patients), fmean(differences) if patients else 0.0
    size_reason = f"A verdict needs {MIN_PATIENTS} patients with a score; got {count}." if count < MIN_PATIENTS else ""
    is_constant = len(set(differences)) < 2
    if count < (MIN_PATIENTS if is_constant and mean else 2):
        return PairedTest(patients=count, difference=mean, reason=size_reason)
    deviation = 0.0 if is_constant else float(np.std(differences, ddof=1))
    error, seed_error = _StandardError(deviation / math.sqrt(count), count - 1), _estimate_seed_error(model, baseline)
    margin, seed_margin = error.compute_margin(), seed_error.compute_margin()
    # Empirical likelihood stays within the sample's range, which is too narrow for few patients.
    limits = [mean - margin, mean + margin]
    limits += [sign * _find_lower_limit(sign * differences, margin / error.value) for sign in (1, -1) if deviation]
    low, high = mean - math.hypot(mean - min(limits), seed_margin), mean + math.hypot(max(limits) - mean, seed_margin)
    includes_zero, t_margin = low <= 0 <= high, math.hypot(margin, seed_margin)
    # Distances and avd have no upper bound, so the largest observed score gives a failure's size.
    failure_size = max(score for run in all_runs for score in run.values()) if lower_is_better else FAILURE_SIZE
    reason = size_reason or ("" if includes_zero else _check_unseen_failures(mean, count, failure_size))
    wilcoxon_p = None
    if len(model) == len(baseline) == 1:
        wilcoxon_p = float(scipy.stats.wilcoxon(differences).pvalue) if differences.any() else 1.0
    return PairedTest(
        patients=count,
        difference=mean,
        interval=(low, high),
        t_interval=(mean - t_margin, mean + t_margin),
        t_test_p=_compute_p_value(mean, [part for part in (error, seed_error) if part.value]),
        wilcoxon_p=wilcoxon_p,
        cohens_d=mean / deviation if deviation else None,
        verdict="inconclusive" if includes_zero or reason else "better" if (low > 0) != lower_is_better else "worse",
        reason=reason,
    )


def _estimate_seed_error(model: Runs, baseline: Runs) -> _StandardError:
    """The larger of Welch's and the pooled estimate, as Welch's alone is too small if one side has few runs.

    A side with one run is assumed to have the other side's variance.
    """
    repeated = [(len(runs), variance(map(average_patients, runs))) for runs in (model, baseline) if len(runs) > 1]
    if not any(value for _, value in repeated):
        return _StandardError(0, 1)
    pooled = fmean([value for _, value in repeated], weights=[count - 1 for count, _ in repeated])
    welch = sum(value / count for count, value in repeated)
    degrees_of_freedom = 1 / sum((value / count / welch) ** 2 / (count - 1) for count, value in repeated)
    return _StandardError(math.sqrt(max(welch, pooled / len(model) + pooled / len(baseline))), degrees_of_freedom)


def _compute_p_value(mean: float, errors: Sequence[_StandardError]) -> float:
    """The two-sided level at which the combined margin of `errors` equals `mean`. For one error, the t-test's."""
    if not mean or not errors:
        return float(mean == 0)
    if len(errors) == 1:
        return float(2 * scipy.special.stdtr(errors[0].degrees_of_freedom, -abs(mean) / errors[0].value))

    def compute_excess(log_p_value: float) -> float:
        return math.hypot(*(error.compute_margin(math.exp(log_p_value)) for error in errors)) - abs(mean)

    if compute_excess(MIN_LOG_P_VALUE) < 0:
        return math.exp(MIN_LOG_P_VALUE)
    return 1.0 if compute_excess(0) >= 0 else math.exp(scipy.optimize.brentq(compute_excess, MIN_LOG_P_VALUE, 0))


def _linearize_mean(scores: Mapping[str, float], patients: Sequence[str]) -> NDArray[np.float64]:
    """One value for each of `patients`, with the mean of `scores` and, by the delta method, its standard error.

    Pairing only the patients that both models score would hide the false positives on all others.
    """
    if len(scores) == len(patients):
        return np.array([scores[patient] for patient in patients], float)
    mean = average_patients(scores)
    deviations = np.array([scores.get(patient, mean) - mean for patient in patients])
    return mean + deviations * len(patients) / max(1, len(scores))


def _check_unseen_failures(mean: float, patient_count: int, failure_size: float) -> str:
    """Returns why `mean` is too small for a verdict, or an empty string. No interval covers unsampled failures."""
    minimum = UNSEEN_FAILURE_COUNT * failure_size / patient_count
    if round(abs(mean) - minimum, DECIMALS - 1) > 0:
        return ""
    return (
        f"The difference is too small for {patient_count} patients: a rare failure that is absent from this sample "
        f"could cancel it. It is {abs(mean) / minimum:.0%} of the size that a verdict must exceed."
    )


def _find_lower_limit(differences: NDArray[np.float64], t_quantile: float) -> float:
    """The lower limit of the mean's Bartlett-corrected empirical likelihood interval, which adapts to skew.

    It is the lowest mean among the reweightings of the sample whose likelihood ratio statistic is acceptable.
    """
    count, scaled = len(differences), (differences - differences.min()) / np.ptp(differences)
    standardized = (scaled - scaled.mean()) / scaled.std()
    bartlett_factor = 1 + (np.mean(standardized**4) / 2 - np.mean(standardized**3) ** 2 / 3) / count

    def compute_weights(log_offset: float) -> NDArray[np.float64]:
        """The weights that minimize the mean at a given likelihood have this form."""
        weights = 1 / (scaled + math.exp(log_offset))
        return weights / weights.sum()

    def compute_excess(log_offset: float) -> float:
        return float(-2 * np.log(count * compute_weights(log_offset)).sum() - bartlett_factor * t_quantile**2)

    return float(compute_weights(scipy.optimize.brentq(compute_excess, -300, 20)) @ differences)


def adjust_p_values(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment, which controls the family-wise error rate. None is no test."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    running_max = 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = running_max = min(1.0, max(running_max, p * (len(ranked) - rank)))
    return adjusted


def apply_holm_correction(tests: Sequence[PairedTest]) -> list[PairedTestResult]:
    """Among many intervals some exclude zero by chance, so a verdict also needs a significant adjusted t-test."""
    rows = [test.model_dump(mode="json") for test in tests]
    for key in ("t_test_p", "wilcoxon_p"):
        for row, p_value in zip(rows, adjust_p_values([row[key] for row in rows]), strict=True):
            row[f"{key}_holm"] = p_value
    for row in rows:
        if row["verdict"] in ("better", "worse") and row["t_test_p_holm"] > 1 - CONFIDENCE:
            row["verdict"] = "inconclusive"
    return cast("list[PairedTestResult]", rows)


def has_gain(test: PairedTest) -> bool:
    """Whether a Dice gain reaches `MIN_GAIN` and exceeds its standard error. This is weaker than a verdict."""
    is_large_enough = test.patients >= MIN_GAIN_PATIENTS and test.difference >= MIN_GAIN
    # A few equal differences have no p-value.
    return is_large_enough and (test.t_test_p or 0) < MAX_GAIN_P_VALUE


def read_schedule(fold_directory: Path) -> tuple[int, int]:
    """The planned epochs and steps per epoch, from the trainer's `debug.json`. Without that file, nnU-Net's."""
    attributes = read_optional_json(fold_directory / "debug.json")
    epoch_count, step_count = (
        int(attributes.get(f"num_{key}") or TRAINING_DEFAULTS[key]) for key in ("epochs", "iterations_per_epoch")
    )
    return epoch_count, step_count


def describe_unconverged(step_count: int) -> str:
    """Why a baseline of `step_count` training steps supports no verdict, or an empty string if it does."""
    fraction = step_count / FULL_TRAINING_STEPS
    if fraction >= MIN_TRAINING_FRACTION:
        return ""
    return (
        f"The baseline trained for {step_count:,} steps, {100 * fraction:.3g}% of nnU-Net's {FULL_TRAINING_STEPS:,}. "
        f"A verdict needs a converged baseline, with at least {MIN_TRAINING_FRACTION:.0%}."
    )
