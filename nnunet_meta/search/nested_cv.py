"""Nested cross-validation: one search per outer fold, tested on that fold's validation cases."""

from nnunet_meta.data.grouping import find_shared_patients
from nnunet_meta.data.splits import create_folds
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.options import RunOptions
from nnunet_meta.preprocessing.cohort import Cohort


def list_outer_folds(cohort: Cohort, options: RunOptions) -> list[int]:
    return options.folds if "folds" in options.model_fields_set else list(range(len(cohort.folds)))


def check_nested_options(cohort: Cohort, options: RunOptions) -> None:
    if options.baseline_directory or options.test_fraction or options.start_from:
        raise UserError(
            "--nested tests on each outer fold, which no part of its search may have seen. "
            "Drop --baseline, --test-fraction and --start-from, or --nested."
        )
    tested_cases: list[str] = []
    for fold in list_outer_folds(cohort, options):
        if shared := find_shared_patients(tested_cases, cohort.folds[fold].val, cohort.patients):
            raise UserError(
                f"--nested would count {format_truncated_list(shared)} twice, as folds overlap. Add --new-splits."
            )
        tested_cases += cohort.folds[fold].val


def restrict_to_outer_fold(outer_fold: int, cohort: Cohort, options: RunOptions) -> tuple[Cohort, RunOptions]:
    """Split the outer fold's training cases into new folds, and give its search an equal part of the budget."""
    fold = cohort.folds[outer_fold]
    splits = {"folds": create_folds(fold.train, cohort.patients), "uses_default_splits": False}
    inner = cohort.model_copy(update={**splits, "holdout_cases": fold.val, "test_cases": []}).exclude_leaked_cases()
    name = format_outer_name(options.name, outer_fold)
    budget = options.budget and options.budget / len(list_outer_folds(cohort, options))
    return inner, options.model_copy(update={"name": name, "budget": budget, "folds": [0]})


def format_outer_name(name: str, outer_fold: int | str) -> str:
    return f"{name}-outer{outer_fold}"
