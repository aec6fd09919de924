"""Compares the predictions of several models, paired by patient."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, combinations, product
from math import prod
from pathlib import Path

from nnunet_meta.data.dataset import RESULTS_VARIABLE, Dataset
from nnunet_meta.data.grouping import find_leaked_cases, group_by_patient
from nnunet_meta.evaluation.aggregation import CohortScores, score_cases
from nnunet_meta.evaluation.contrasts import Contrast, run_contrasts
from nnunet_meta.evaluation.discovery import DatasetContext, PredictionSet, require_masks
from nnunet_meta.evaluation.factors import read_factors
from nnunet_meta.evaluation.options import ComparisonOptions
from nnunet_meta.evaluation.results import ComparisonResult
from nnunet_meta.evaluation.significance import (
    describe_unconverged,
    read_schedule,
)
from nnunet_meta.evaluation.subgroups import compare_subgroups
from nnunet_meta.evaluation.tables import flatten_intervals, write_csv
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.utils.filesystem import read_json


def compare_models(
    directories: Sequence[Path | str], reference: Path | str | None, options: ComparisonOptions
) -> ComparisonResult:
    options.check_csv("compare", ("model", "baseline", "metric", "label", "model_mean"))
    runs = _group_runs(directories, options.versus)
    models = [PredictionSet.from_directory(path, options.folds) for paths in runs.values() for path in paths]
    _check_same_cases(models)
    baseline, reference = models[0], None if reference is None else Path(reference).expanduser()
    context = DatasetContext.discover(options.dataset, reference, models)
    is_validation = any(model.is_validation for model in models)
    references = (
        require_masks(reference) if reference else context.find_references(baseline.masks, is_validation=is_validation)
    )
    # All models have the same cases, so if one is known to be complete, all are.
    allow_missing = options.only_predicted or is_validation
    cases, excluded = context.select_cases(references, baseline.masks, baseline.directory, allow_missing=allow_missing)
    models = [model.select(cases) for model in models]
    patients, scorer = context.resolve_patients(cases, options.groups), options.create_scorer(context.labels, models)

    factors = read_factors(options.by, cases, patients, context.details_path, options.table)
    models_by_path = dict(zip(chain.from_iterable(runs.values()), models, strict=True))
    scores = {
        path: score_cases(scorer.adapt_to_reader(model.plans), references, model.masks, patients)
        for path, model in models_by_path.items()
    }
    contrasts = _list_contrasts(runs, models_by_path, scores, options)
    rows, subgroups = run_contrasts(contrasts), compare_subgroups(contrasts, factors)
    seen_cases = {case for model in models for case in _iterate_search_cases(model, context.dataset)}
    searched_cases = sorted(find_leaked_cases(cases, seen_cases, patients))
    if options.csv:
        counts = {"cases": len(cases), "searched_cases": len(searched_cases)}
        # The columns of a subgroup follow those of all cases.
        subgroup_rows = list(map(flatten_intervals, subgroups))
        write_csv(options.csv, [flatten_intervals(row) | counts for row in rows] + subgroup_rows)
    result = ComparisonResult(
        comparisons=rows,
        runs=runs,
        cases=cases,
        patients=group_by_patient(cases, patients) if patients else None,
        searched_cases=searched_cases,
        left_out=excluded,
        true_negatives={name: cohort.true_negative_counts for name, cohort in scores.items()},
        never_predicted={name: cohort.never_predicted for name, cohort in scores.items()},
        not_in_references=scores[str(directories[0])].not_in_references,
        caveat=context.caveat,
    )
    if factors:
        result["subgroups"] = subgroups
    return result


def _group_runs(directories: Sequence[Path | str], versus: Sequence[Sequence[Path | str]]) -> dict[str, list[str]]:
    """Return the directories of each side, by the first of them. Without `versus`, each directory is a side."""
    if not isinstance(directories, str | Path):
        sides = [directories, *versus] if versus else [[directory] for directory in directories]
        paths = [Path(path).expanduser().resolve() for side in sides for path in side]
        # A repeated run would understate the variance between seeds.
        if len(sides) > 1 and all(sides) and len(set(paths)) == len(paths):
            return {str(side[0]): list(map(str, side)) for side in sides}
    raise UserError("compare needs two or more prediction or model directories, the baseline first, and each once.")


def _check_same_cases(models: Collection[PredictionSet]) -> None:
    all_cases = {case for model in models for case in model.masks}
    for model in models:
        if missing := format_truncated_list(all_cases - model.masks.keys()):
            fix = "Choose the same folds with -f" if model.is_validation else "Predict the same cases with each model"
            raise UserError(f"The sets of cases differ: {model.directory} lacks {missing}. {fix}.")


def _list_contrasts(
    runs: Mapping[str, Sequence[str]],
    models: Mapping[str, PredictionSet],
    scores: Mapping[str, CohortScores],
    options: ComparisonOptions,
) -> list[Contrast]:
    """One for each pair of sides, metric and label."""
    contrasts, first_name = [], next(iter(runs))
    for baseline, model in combinations(runs, 2):
        if baseline != first_name and not options.all_pairs:
            break
        no_verdict_reason = _describe_convergence([models[path] for path in runs[baseline]])
        sides = [[scores[path] for path in runs[name]] for name in (model, baseline)]
        cohorts = sides[0] + sides[1]
        shared_labels = [label for label in scores[baseline].labels if all(label in run.labels for run in cohorts)]
        for metric, label in product(options.metrics, shared_labels if options.per_label else [None]):
            contrast = Contrast(model, baseline, metric, label, sides[0], sides[1], no_verdict_reason)
            if contrast.has_scores():
                contrasts.append(contrast)
            elif not all(cohort.get_patient_scores(metric) for cohort in cohorts):
                raise UserError(f"No case has a value of {metric}: the masks are empty. Change --metrics or --labels.")
    return contrasts


def _describe_convergence(baseline: Sequence[PredictionSet]) -> str:
    """Why `baseline` supports no verdict, or an empty string. Only a model directory records a schedule."""
    directories = {mask.parent.resolve().parent for run in baseline if run.is_validation for mask in run.masks.values()}
    return describe_unconverged(min(prod(read_schedule(path)) for path in directories)) if directories else ""


def _iterate_search_cases(model: PredictionSet, dataset: Dataset | None) -> Iterator[str]:
    """The cases of fold 0 in each search that may have selected `model`."""
    plans = model.plans
    entries = list(filter(None, map(PlansEntry.from_configuration, plans.get("configurations", {}).values())))
    folds = [entry.splits[0].model_dump() for entry in entries if entry.search and entry.splits]
    # Only nnU-Net's own plans exclude a search: a recipe may be copied from one, and plain masks have no provenance.
    if (entries or not plans) and dataset and os.environ.get(RESULTS_VARIABLE):
        folds += [read_json(path)["folds"][0] for path in dataset.searches_directory.glob("*/search.json")]
    return (case for fold in folds for case in fold["train"] + fold["val"])
