"""The paired tests of one model against a baseline, on a cohort or on a subset of its cases."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from nnunet_meta.evaluation.aggregation import CohortScores
from nnunet_meta.evaluation.metrics import LOWER_IS_BETTER
from nnunet_meta.evaluation.results import ComparisonRow
from nnunet_meta.evaluation.significance import Runs, apply_holm_correction, average_runs, run_repeated_test


@dataclass(frozen=True)
class Contrast:
    """The subject of one test. Each side has the scores of each of its runs."""

    model: str
    baseline: str
    metric: str
    label: str | None
    model_runs: Sequence[CohortScores]
    baseline_runs: Sequence[CohortScores]
    no_verdict_reason: str = ""

    def select_cases(self, cases: Collection[str]) -> Self:
        model, baseline = ([run.select_cases(cases) for run in side] for side in (self.model_runs, self.baseline_runs))
        return replace(self, model_runs=model, baseline_runs=baseline)

    def get_patient_scores(self) -> tuple[Runs, Runs]:
        sides = self.model_runs, self.baseline_runs
        model, baseline = ([run.get_patient_scores(self.metric, self.label) for run in side] for side in sides)
        return model, baseline

    def has_scores(self) -> bool:
        return all(map(all, self.get_patient_scores()))


def run_contrasts(contrasts: Sequence[Contrast]) -> list[ComparisonRow]:
    """One row for each contrast, corrected as one family. Each must have scores."""
    scores = [contrast.get_patient_scores() for contrast in contrasts]
    tests = [
        run_repeated_test(*sides, lower_is_better=it.metric in LOWER_IS_BETTER).withhold_verdict(it.no_verdict_reason)
        for it, sides in zip(contrasts, scores, strict=True)
    ]
    return [
        ComparisonRow(
            model=contrast.model,
            baseline=contrast.baseline,
            metric=contrast.metric,
            label=contrast.label,
            model_mean=average_runs(model),
            baseline_mean=average_runs(baseline),
            **test,
        )
        for contrast, (model, baseline), test in zip(contrasts, scores, apply_holm_correction(tests), strict=True)
    ]
