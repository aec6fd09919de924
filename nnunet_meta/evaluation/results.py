"""The results of `evaluate`, `compare` and `contest`. They are dictionaries, equal to the commands' JSON output."""

from typing import Literal, NotRequired, TypedDict

CONFIDENCE = 0.95
SMALL_GROUP_PATIENTS = 10
SMALL_GROUP_NOTE = f"A small group has a score for fewer than {SMALL_GROUP_PATIENTS} patients."

Scores = dict[str, float | None]
"""By metric. None is an undefined score."""
ExcludedCases = dict[str, list[str]]
"""By cause: `no_prediction`, `no_reference` and, if there are any, `a_copy_in_training`."""
Verdict = Literal["better", "worse", "inconclusive", "none"]


class Subgroup(TypedDict):
    by: str
    group: str
    cases: int
    is_small: bool
    """Whether fewer than `SMALL_GROUP_PATIENTS` patients have a score."""
    heterogeneity_p: float | None
    """Of the test whether the groups of `by` differ, so it is equal in their rows. None with too few patients."""
    heterogeneity_p_holm: float | None


class SubgroupSummary(Subgroup):
    metric: str
    label: str | None
    patients: int
    mean: float | None
    sd: float | None
    median: float | None


class EvaluationResult(TypedDict):
    cases: dict[str, dict[str, Scores]]
    """By case and label."""
    mean: dict[str, Scores]
    """By label, over patients, as are `sd` and `median`."""
    sd: dict[str, Scores]
    median: dict[str, Scores]
    foreground: dict[str, Scores]
    """The `mean`, `sd` and `median` of each case's mean over its labels."""
    empty: dict[str, dict[str, int]]
    """By label, the number of cases in which only the `prediction`, only the `reference` or `both` lack it."""
    never_predicted: list[str]
    not_in_references: list[str]
    patients: dict[str, list[str]] | None
    protocol: str | None
    distance_unit: str
    nsd_tolerance: float
    left_out: ExcludedCases
    subgroups: NotRequired[list[SubgroupSummary]]
    """Only with `by`."""


class PairedTestResult(TypedDict):
    """A `PairedTest` after Holm's correction."""

    patients: int
    difference: float
    interval: list[float] | None
    t_interval: list[float] | None
    t_test_p: float | None
    wilcoxon_p: float | None
    cohens_d: float | None
    verdict: Verdict
    reason: str
    t_test_p_holm: float | None
    wilcoxon_p_holm: float | None


class ComparisonRow(PairedTestResult):
    model: str
    baseline: str
    metric: str
    label: str | None
    """None stands for the mean over all labels."""
    model_mean: float
    baseline_mean: float


class SubgroupComparison(Subgroup, ComparisonRow):
    """Its heterogeneity is that of the differences between the two models."""


class ComparisonResult(TypedDict):
    comparisons: list[ComparisonRow]
    subgroups: NotRequired[list[SubgroupComparison]]
    """Only with `by`."""
    runs: dict[str, list[str]]
    """The directories of each side, by the first of them, which names the side in `comparisons`."""
    cases: list[str]
    patients: dict[str, list[str]] | None
    searched_cases: list[str]
    """The cases whose patients a search used for model selection."""
    left_out: ExcludedCases
    true_negatives: dict[str, dict[str, int]]
    """By model and label, the number of cases."""
    never_predicted: dict[str, list[str]]
    not_in_references: list[str]
    caveat: str


class MetricEstimate(TypedDict):
    mean: float
    interval: tuple[float, float] | None
    against_baseline: PairedTestResult | None


class LeaderboardRow(TypedDict):
    name: str
    recipe: str
    predictions: str
    parameters: int
    training_seconds: float
    search_seconds: float
    candidates: int
    page: str | None
    dice: MetricEstimate
    hd95: MetricEstimate


class Leaderboard(TypedDict):
    dataset: str
    cases: str
    distance_unit: str
    caveat: str
    baseline_steps: int
    notes: list[str]
    rows: list[LeaderboardRow]
