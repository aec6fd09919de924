"""Pools the outer folds of a nested cross-validation into one verdict and one page."""

import os

from nnunet_meta.data.model_directory import SearchName
from nnunet_meta.holdout.result import REPORT_FILE, NestedRunReport, RunReport
from nnunet_meta.holdout.scoring import score_holdout
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.report.rendering import write_html
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.logging import logger


def write_nested_report(name: str, searches: dict[int, tuple[SearchState, RunReport]]) -> NestedRunReport:
    first_search, _ = next(iter(searches.values()))
    dataset, config = first_search.dataset, first_search.config
    folds = [report for _, report in searches.values()]
    predictions = [
        {role: search.directory / path for role, path in fold.predictions.items()} for search, fold in searches.values()
    ]
    step_counts = [fold.baseline_steps for fold in folds if fold.baseline_steps is not None]
    has_baselines = len(step_counts) == len(folds)
    if has_baselines:
        baseline = "nnU-Net's recipe"
    elif all(search.config.trains_baseline for search, _ in searches.values()):
        baseline = "has no score, as a training failed"
    else:
        baseline = "was not trained. To compare, start a new run with --baseline equal-time"
    directory = dataset.results / "nnunet_meta_nested" / str(SearchName(name, config.configuration))
    report = NestedRunReport(
        knows_patients=config.knows_patients,
        baseline=baseline,
        **dict(score_holdout(dataset, predictions, config.patients, min(step_counts) if has_baselines else None)),
        folds=folds,
        page=directory / "report.html",
    )
    write_json(directory / REPORT_FILE, report.model_dump(mode="json"))
    rows = [(fold, os.path.relpath(str(fold.page), directory), Recipe.model_validate(fold.recipe)) for fold in folds]
    write_html(report.page, "nested.html", name=name, dataset=dataset.name, result=report, rows=rows)
    logger.info("\n%s", report)
    return report
