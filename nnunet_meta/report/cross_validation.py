"""The scores of a run's folds on their validation cases, pooled and by fold."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunet_meta.data.grouping import find_leaked_cases, find_shared_patients
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.holdout.checks import list_training_cases, read_model_configuration
from nnunet_meta.holdout.result import CrossValidation, FoldScores, Role
from nnunet_meta.holdout.scoring import read_reference_sizes, score_holdout
from nnunet_meta.report.final_models import FinalModels
from nnunet_meta.search.state import SearchState


def score_cross_validation(models: FinalModels, folds: Sequence[int]) -> CrossValidation:
    """The pooled scores have a baseline only if it validates every pooled fold."""
    search, patients = models.search, models.search.config.patients
    baseline_folds = list_baseline_folds(models, folds)

    def select_folds(selected: Sequence[int]) -> FinalModels:
        return models.select_folds(selected, with_baseline=set(selected) <= set(baseline_folds))

    def score_fold(fold: int) -> FoldScores:
        fold_models = select_folds([fold])
        # The baseline's length only affects the verdict, which a single fold does not get.
        steps = 0 if "baseline" in fold_models.directories else None
        scores = score_holdout(search.dataset, list_validations(fold_models), patients, steps)
        return FoldScores(
            fold=fold,
            case_count=len(search.config.folds[fold].val),
            model_dice=scores.model_dice,
            baseline_dice=scores.comparison.baseline_dice if scores.comparison else None,
            selection=describe_selection(search, fold),
        )

    pooled = select_folds(select_disjoint_folds(search, folds))
    has_partial_baseline = pooled.directories.keys() != models.directories.keys()
    return CrossValidation(
        **dict(score_holdout(search.dataset, list_validations(pooled), patients, pooled.count_baseline_steps())),
        knows_patients=search.config.knows_patients,
        model=pooled.describe_model(),
        baseline="has no validation of all these folds" if has_partial_baseline else pooled.describe_baseline(),
        folds=list(map(score_fold, folds)),
    )


def list_validations(models: FinalModels) -> list[dict[Role, Path]]:
    """Return the validation directories, with one entry per seed and fold."""
    return [
        {role: ModelDirectory(directory).get_fold(fold).validation_directory for role, directory in seed.items()}
        for seed in models.group_by_seed()
        for fold in models.folds["model"]
    ]


def select_disjoint_folds(search: SearchState, folds: Iterable[int]) -> list[int]:
    """Omit each fold that validates a case of an earlier one, so that pooled scores count no case twice."""
    selected, cases = [], set[str]()
    for fold in folds:
        if cases.isdisjoint(search.config.folds[fold].val):
            selected.append(fold)
            cases.update(search.config.folds[fold].val)
    return selected


def list_baseline_folds(models: FinalModels, folds: Iterable[int]) -> list[int]:
    """Return those of `folds` for which the baseline has a validation on the same cases and reference masks."""
    search, directories = models.search, models.directories.get("baseline", [])

    def is_comparable(baseline: FoldDirectory) -> bool:
        model = ModelDirectory(search.model_directory).get_fold(baseline.fold)
        if not baseline.has_validation_summary() or not baseline.has_final_checkpoint():
            return False
        seen_cases = list_training_cases(search.dataset, read_model_configuration(baseline.model.path), [baseline.fold])
        if find_shared_patients(seen_cases, search.config.folds[int(baseline.fold)].val, search.config.patients):
            return False
        sizes, expected = (read_reference_sizes(fold.validation_directory) for fold in (baseline, model))
        return sizes == expected and all((baseline.validation_directory / name).is_file() for name in sizes)

    return [
        fold
        for fold in folds
        if directories and all(is_comparable(ModelDirectory(path).get_fold(fold)) for path in directories)
    ]


def describe_selection(search: SearchState, fold: int) -> str:
    """Return how the validation cases of `fold` took part in model selection, or an empty string."""
    config, confirmation, uses = search.config, search.confirmation, []
    if confirmation and confirmation.baseline_may_win:
        uses.append((config.folds[0].val, "chose between the finalist and the baseline"))
    if config.fixed_recipe is None:
        uses += [(config.inner.val, "ranked the candidates"), (config.inner.train, "trained the candidates")]
    counts = {use: len(find_leaked_cases(config.folds[fold].val, cases, config.patients)) for cases, use in uses}
    return ", ".join(f"{count} {use}" for use, count in counts.items() if count)
