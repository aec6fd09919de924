"""Scores a cohort of cases, and aggregates the scores by patient."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, median, stdev

from nnunet_meta.data.grouping import get_patient, group_by_patient
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.dice import compute_patient_means
from nnunet_meta.evaluation.labels import MAX_LISTED_LABELS, LabelValues, build_singleton_regions, collect_label_values
from nnunet_meta.evaluation.results import EvaluationResult, ExcludedCases, Scores
from nnunet_meta.evaluation.scorer import CaseScorer, CaseScores
from nnunet_meta.evaluation.tables import Row
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.utils.parallel import map_in_threads

# Which masks lack a label, by whether the reference and the prediction do.
EMPTY_KINDS = {(True, True): "both", (False, True): "prediction", (True, False): "reference"}


@dataclass(frozen=True)
class CohortScores:
    """Every aggregate derives from `cases`, so a subset of them is a cohort too."""

    scorer: CaseScorer
    regions: Mapping[str, LabelValues]
    cases: Mapping[str, CaseScores]
    patients: Patients | None

    @property
    def labels(self) -> list[str]:
        return list(self.regions)

    @property
    def distance_unit(self) -> str:
        return " and ".join(sorted({"pixels" if case.is_in_pixels else "mm" for case in self.cases.values()}))

    @cached_property
    def empty_counts(self) -> dict[str, dict[str, int]]:
        """By label, the number of cases in which only the prediction, only the reference, or both lack it."""

        def count_cases(values: LabelValues) -> dict[str, int]:
            counts = Counter(
                (case.reference_values.isdisjoint(values), case.predicted_values.isdisjoint(values))
                for case in self.cases.values()
            )
            return {kind: counts[key] for key, kind in EMPTY_KINDS.items()}

        return {label: count_cases(values) for label, values in self.regions.items()}

    @property
    def true_negative_counts(self) -> dict[str, int]:
        return {label: counts["both"] for label, counts in self.empty_counts.items()}

    @property
    def never_predicted(self) -> list[str]:
        """The labels that some reference contains and no prediction does."""
        return [label for label in self._list_absent_labels("prediction") if self.empty_counts[label]["prediction"]]

    @property
    def not_in_references(self) -> list[str]:
        return self._list_absent_labels("reference")

    def _list_absent_labels(self, role: str) -> list[str]:
        case_count = len(self.cases)
        return [label for label, counts in self.empty_counts.items() if counts[role] + counts["both"] == case_count]

    def select_cases(self, names: Collection[str]) -> CohortScores:
        return replace(self, cases={name: self.cases[name] for name in names})

    def get_case_scores(self, metric: str, label: str | None = None) -> dict[str, float]:
        """One label's scores, or the mean over all labels. Cases without a defined score are omitted."""
        labels = self.labels if label is None else [label]
        defined_scores = {
            name: [score for label in labels if (score := case.scores[label][metric]) is not None]
            for name, case in self.cases.items()
        }
        return {name: fmean(scores) for name, scores in defined_scores.items() if scores}

    def get_patient_scores(self, metric: str, label: str | None = None) -> dict[str, float]:
        return compute_patient_means(self.get_case_scores(metric, label), self.patients)

    def compute_summary(self, label: str | None = None) -> dict[str, Scores]:
        """The mean, standard deviation and median of each metric, over patients."""
        scores = {metric: list(self.get_patient_scores(metric, label).values()) for metric in self.scorer.metrics}
        return {
            name: {metric: statistic(values) if len(values) >= min_count else None for metric, values in scores.items()}
            for name, statistic, min_count in (("mean", fmean, 1), ("sd", stdev, 2), ("median", median, 1))
        }

    def to_rows(self) -> list[Row]:
        return [
            {"case": name, "patient": self.patients and get_patient(name, self.patients), "label": label, **scores}
            for name, case in self.cases.items()
            for label, scores in case.scores.items()
        ]

    def to_result(self, excluded_cases: ExcludedCases) -> EvaluationResult:
        summaries = {label: self.compute_summary(label) for label in self.labels}
        return EvaluationResult(
            cases={name: case.scores for name, case in self.cases.items()},
            mean={label: summary["mean"] for label, summary in summaries.items()},
            sd={label: summary["sd"] for label, summary in summaries.items()},
            median={label: summary["median"] for label, summary in summaries.items()},
            foreground=self.compute_summary(),
            empty=self.empty_counts,
            never_predicted=self.never_predicted,
            not_in_references=self.not_in_references,
            patients=group_by_patient(self.cases, self.patients) if self.patients else None,
            protocol=self.scorer.protocol.name,
            distance_unit=self.distance_unit,
            nsd_tolerance=self.scorer.tolerance,
            left_out=excluded_cases,
        )


def score_cases(
    scorer: CaseScorer, references: Mapping[str, Path], predictions: Mapping[str, Path], patients: Patients | None
) -> CohortScores:
    """Scores the mask files of every case in `predictions`."""
    return collect_scores(
        scorer, lambda case: scorer.score_files(case, references[case], predictions[case]), predictions, patients
    )


def collect_scores(
    scorer: CaseScorer, score_case: Callable[[str], CaseScores], case_names: Collection[str], patients: Patients | None
) -> CohortScores:
    """Calls `score_case` in threads. Only the scores stay in memory."""
    names = sorted(case_names)
    scorer.protocol.check_case_names(names)
    cases = dict(zip(names, map_in_threads(score_case, names, "case"), strict=True))
    regions, true_negative = _resolve_regions(scorer, cases), scorer.score_true_negative()
    for name, case in cases.items():
        cases[name] = case._replace(scores={label: case.scores.get(label) or {**true_negative} for label in regions})
    return CohortScores(scorer, regions, cases, patients)


def _resolve_regions(scorer: CaseScorer, cases: Mapping[str, CaseScores]) -> Mapping[str, LabelValues]:
    """Without a dataset, the references' values are the labels. If all references are empty, the predictions' are."""
    known = collect_label_values(scorer.labels.regions).union(scorer.labels.allowed or ())
    known = known.union(*(case.reference_values for case in cases.values()))
    predicted = frozenset[int]().union(*(case.predicted_values for case in cases.values()))
    if known and (unknown := predicted - known):
        names = format_truncated_list(name for name, case in cases.items() if case.predicted_values & unknown)
        arguments = " ".join(map(str, sorted(known | unknown)[:MAX_LISTED_LABELS]))
        raise UserError(
            f"The prediction for {names} contains the value {min(unknown)}, which is in no reference. "
            f"If it is a label, pass -d, or --labels {arguments}."
        )
    return scorer.labels.regions or build_singleton_regions(known or predicted or {1})
