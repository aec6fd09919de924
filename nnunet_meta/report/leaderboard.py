"""The leaderboard of `contest`: each method's scores, its cost, and its difference from the baseline."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.patients import Patients, has_named_patients
from nnunet_meta.evaluation.aggregation import CohortScores, score_cases
from nnunet_meta.evaluation.labels import LabelSchema, describe_missing_labels, describe_true_negatives
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.evaluation.metrics import LOWER_IS_BETTER
from nnunet_meta.evaluation.results import Leaderboard, LeaderboardRow, MetricEstimate
from nnunet_meta.evaluation.scorer import CaseScorer
from nnunet_meta.evaluation.significance import apply_holm_correction, describe_unconverged, run_paired_test
from nnunet_meta.evaluation.tables import Row, flatten_intervals, format_cohort_size, write_csv
from nnunet_meta.holdout.prediction import get_reference_masks
from nnunet_meta.report.rendering import write_html
from nnunet_meta.utils.filesystem import write_json

METRICS: tuple[Literal["dice", "hd95"], ...] = ("dice", "hd95")


@dataclass(frozen=True)
class MethodResult:
    name: str
    recipe: str
    predictions: Path
    parameters: int
    training_seconds: float
    search_seconds: float = 0
    candidates: int = 0
    page: Path | None = None


def build_leaderboard(
    results: Sequence[MethodResult], dataset: Dataset, patients: Patients | None, baseline_steps: int
) -> Leaderboard:
    """The first of `results` is the baseline."""
    dataset_json, no_verdict_reason = dataset.read_dataset_json(), describe_unconverged(baseline_steps)
    scorer = CaseScorer(LabelSchema.from_dataset_json(dataset_json, dataset.name), metrics=METRICS)
    references = get_reference_masks(dataset, list(list_masks(results[0].predictions)))
    cohorts = [score_cases(scorer, references, list_masks(result.predictions), patients) for result in results]
    estimates = [_estimate_metric(metric, cohorts, no_verdict_reason) for metric in METRICS]
    rows = []
    for result, dice, hd95 in zip(results, *estimates, strict=True):
        paths = {"predictions": str(result.predictions), "page": result.page and str(result.page)}
        rows.append(cast("LeaderboardRow", vars(result) | paths | {"dice": dice, "hd95": hd95}))
    tests = [(f"{row['name']}, {metric}", row[metric]["against_baseline"]) for row in rows for metric in METRICS]
    reasons = [f"{subject}: {test['reason']}" for subject, test in tests if test and test["reason"]]
    named = {result.name: cohort for result, cohort in zip(results, cohorts, strict=True)}
    notes = [no_verdict_reason] if no_verdict_reason else reasons
    notes += describe_true_negatives({name: sum(named[name].true_negative_counts.values()) for name in named})
    notes += describe_missing_labels(
        cohorts[0].not_in_references, {name: named[name].never_predicted for name in named}
    )
    patient_count = len(group_by_patient(references, patients)) if has_named_patients(patients) else None
    return Leaderboard(
        dataset=dataset.name,
        cases=format_cohort_size(len(references), patient_count),
        distance_unit=cohorts[0].distance_unit,
        caveat=dataset_json.get("caveat", ""),
        baseline_steps=baseline_steps,
        notes=notes,
        rows=rows,
    )


def _estimate_metric(metric: str, cohorts: Sequence[CohortScores], no_verdict_reason: str) -> list[MetricEstimate]:
    baseline, *models = [cohort.get_patient_scores(metric) for cohort in cohorts]
    tests = [run_paired_test(scores, baseline, lower_is_better=metric in LOWER_IS_BETTER) for scores in models]
    corrected_tests = apply_holm_correction([test.withhold_verdict(no_verdict_reason) for test in tests])
    # A mean is the paired difference from 0.
    means = [run_paired_test(scores, dict.fromkeys(scores, 0.0)) for scores in (baseline, *models)]
    return [
        MetricEstimate(mean=mean.difference, interval=mean.interval, against_baseline=test)
        for mean, test in zip(means, [None, *corrected_tests], strict=True)
    ]


def write_leaderboard(leaderboard: Leaderboard, page: Path) -> None:
    write_json(page.with_suffix(".json"), leaderboard)
    write_csv(page.with_suffix(".csv"), [_flatten_row(row) for row in leaderboard["rows"]])
    links = [row["page"] and os.path.relpath(row["page"], page.parent) for row in leaderboard["rows"]]
    write_html(page, "contest.html", **leaderboard, links=links)


def _flatten_row(row: LeaderboardRow) -> Row:
    cells = {key: value for key, value in row.items() if key not in METRICS}
    for metric in METRICS:
        cells[metric] = row[metric]["mean"]
        cells[f"{metric}_low"], cells[f"{metric}_high"] = row[metric]["interval"] or (None, None)
        if test := row[metric]["against_baseline"]:
            cells |= {f"{metric}_paired_{key}": value for key, value in flatten_intervals(test).items()}
    return cells
