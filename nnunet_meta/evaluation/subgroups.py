"""Scores and paired tests within subgroups, and tests of whether the subgroups differ."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from statistics import mode

import scipy

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.evaluation.aggregation import CohortScores
from nnunet_meta.evaluation.contrasts import Contrast, run_contrasts
from nnunet_meta.evaluation.factors import MISSING_GROUP, Factor, Subgroups
from nnunet_meta.evaluation.results import SMALL_GROUP_PATIENTS, Subgroup, SubgroupComparison, SubgroupSummary
from nnunet_meta.evaluation.significance import DECIMALS, MIN_PATIENTS, adjust_p_values


def summarize_subgroups(
    cohort: CohortScores, factors: Sequence[Factor], metrics: Sequence[str]
) -> list[SubgroupSummary]:
    """One row for each factor, metric, label and group. Several labels also get their mean."""
    labels = [None, *cohort.labels] if len(cohort.labels) > 1 else [None]
    tables: list[list[SubgroupSummary]] = []
    for factor in factors:
        groups = factor.get_subgroups(cohort)
        cohorts = {group: cohort.select_cases(cases) for group, cases in groups.items()}
        summaries = {(group, label): it.compute_summary(label) for group, it in cohorts.items() for label in labels}
        independent = [cohort.select_cases(cases) for cases in _separate_patients(groups, cohort)]
        for metric, label in product(metrics, labels):
            p_value = _test_heterogeneity(it.get_patient_scores(metric, label).values() for it in independent)
            counts = {group: len(it.get_patient_scores(metric, label)) for group, it in cohorts.items()}
            tables.append(
                [
                    SubgroupSummary(
                        **_describe_group(factor, group, groups[group], count, p_value),
                        metric=metric,
                        label=label,
                        patients=count,
                        mean=summaries[group, label]["mean"][metric],
                        sd=summaries[group, label]["sd"][metric],
                        median=summaries[group, label]["median"][metric],
                    )
                    for group, count in counts.items()
                ]
            )
    return _correct_heterogeneity(tables)


def compare_subgroups(contrasts: Sequence[Contrast], factors: Sequence[Factor]) -> list[SubgroupComparison]:
    """Each contrast within each group. These tests are one family, apart from those on all cases."""
    subjects, selections = [], []
    for index, (factor, contrast) in enumerate(product(factors, contrasts)):
        groups = factor.get_subgroups(cohort := contrast.baseline_runs[0])
        p_value = None
        # A rank test cannot cover the variance between seeds.
        if len(contrast.model_runs) == len(contrast.baseline_runs) == 1:
            independent = map(contrast.select_cases, _separate_patients(groups, cohort))
            p_value = _test_heterogeneity(map(_list_differences, independent))
        for group, cases in groups.items():
            if (selection := contrast.select_cases(cases)).has_scores():
                subjects.append((index, factor, group, cases, p_value))
                selections.append(selection)
    tables: defaultdict[int, list[SubgroupComparison]] = defaultdict(list)
    for (index, factor, group, cases, p_value), row in zip(subjects, run_contrasts(selections), strict=True):
        tables[index].append({**_describe_group(factor, group, cases, row["patients"], p_value), **row})
    return _correct_heterogeneity(list(tables.values()))


def _describe_group(
    factor: Factor, group: str, cases: Sequence[str], patient_count: int, p_value: float | None
) -> Subgroup:
    return Subgroup(
        by=factor.name,
        group=group,
        cases=len(cases),
        is_small=patient_count < SMALL_GROUP_PATIENTS,
        heterogeneity_p=p_value,
        heterogeneity_p_holm=None,
    )


def _separate_patients(groups: Subgroups, cohort: CohortScores) -> list[list[str]]:
    """Returns independent samples: a patient stays only in the group with most of their cases."""
    group_by_case = {case: group for group, cases in groups.items() if group != MISSING_GROUP for case in cases}
    samples: dict[str, list[str]] = defaultdict(list)
    for cases in group_by_patient(group_by_case, cohort.patients).values():
        group = mode(group_by_case[case] for case in cases)
        samples[group] += [case for case in cases if group_by_case[case] == group]
    return list(samples.values())


def _list_differences(contrast: Contrast) -> list[float]:
    (model,), (baseline,) = contrast.get_patient_scores()
    return [score - baseline[patient] for patient, score in model.items() if patient in baseline]


def _test_heterogeneity(samples: Iterable[Iterable[float]]) -> float | None:
    """The Kruskal-Wallis p-value over the samples that are large enough for its chi-square approximation."""
    rounded = [[round(value, DECIMALS) for value in sample] for sample in samples]
    if len(tested := [sample for sample in rounded if len(sample) >= MIN_PATIENTS]) < 2:
        return None
    return float(scipy.stats.kruskal(*tested).pvalue) if len(set().union(*tested)) > 1 else 1.0


def _correct_heterogeneity[Row: Subgroup](tables: Sequence[Sequence[Row]]) -> list[Row]:
    """The rows of each table share one test."""
    for rows, p_value in zip(tables, adjust_p_values([rows[0]["heterogeneity_p"] for rows in tables]), strict=True):
        for row in rows:
            row["heterogeneity_p_holm"] = p_value
    return [row for rows in tables for row in rows]
