"""Trains a search's best recipes as the members of an ensemble."""

from functools import partial
from pathlib import Path

import torch
from nnunetv2.run.run_training import run_training

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.ensemble.fitting import check_patient_count
from nnunet_meta.ensemble.options import LearningOptions
from nnunet_meta.exceptions import UserError
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.planning import ensure_preprocessed
from nnunet_meta.preprocessing.plans_file import (
    check_name_available,
    delete_named_artifacts,
    read_configuration,
    write_configuration,
)
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.stored import PlansEntry, update_entry
from nnunet_meta.search import ranking
from nnunet_meta.search.budget.cost_model import CostModel
from nnunet_meta.search.budget.generations import resolve_finalist
from nnunet_meta.search.budget.training_length import set_training_seconds
from nnunet_meta.search.population.members import resolve_structure
from nnunet_meta.search.state import SearchState, find_search
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import resolve_device
from nnunet_meta.utils.logging import logger


def train_top_candidates(count: int, options: LearningOptions) -> tuple[list[Path], list[int]]:
    """The directories of the `count` best models, and their folds. A second call resumes."""
    search = find_search(dataset := Dataset.find(str(options.dataset)), options.name, options.configuration)
    if search.winner is None:
        raise UserError(f"The search '{options.name}' has not finished. Repeat its command to resume it.")
    config, folds = search.config, _select_folds(search, options.folds)
    device = torch.device(resolve_device(options.device))
    base = BasePlans(config.base_plans, config.configuration, dataset.read_dataset_json(), config.memory_gb)
    cost = CostModel(base, config.cost_weights)
    runners_up = _plan_runners_up(search, cost, count - 1)
    changed = [name for name in runners_up if runners_up[name] != read_configuration(dataset, base, name)]
    for name in changed:
        check_name_available(dataset, base, PlanOptions(name=name, overwrite=options.overwrite), _is_member_entry)
    ensure_preprocessed(dataset, base, *runners_up.values())
    for name in changed:
        delete_named_artifacts(dataset, base, name)
        write_configuration(dataset, base, name, runners_up[name])
    for name, configuration in runners_up.items():
        duration = format_duration(cost.estimate_training_seconds(configuration))
        logger.info("%s, about %s per fold: %s", name, duration, get_recipe(configuration))

    models = {
        name: dataset.get_model_directory(config.trainer, name, config.configuration)
        for name in (config.name, *runners_up)
    }
    for name, model in models.items():
        for fold in folds:
            directory = ModelDirectory(model).get_fold(fold)
            if not _has_current_probabilities(directory, config.folds[fold].val):
                run_training(
                    *(dataset.name, config.configuration, fold, config.trainer, name),
                    export_validation_probabilities=True,
                    continue_training=not directory.has_final_checkpoint(),
                    only_run_validation=directory.has_final_checkpoint(),
                    device=device,
                )
    return list(models.values()), folds


def _select_folds(search: SearchState, requested: list[int] | None) -> list[int]:
    splits, model = search.config.folds, ModelDirectory(search.model_directory)
    trained = [fold for fold in range(len(splits)) if model.get_fold(fold).has_final_checkpoint()]
    folds = sorted(set(requested or trained or [0]))
    if folds[-1] >= len(splits):
        raise UserError(f"This search has no fold {folds[-1]}. -f must be in [0, {len(splits) - 1}].")
    check_patient_count([case for fold in folds for case in splits[fold].val], search.config.patients)
    return folds


def _plan_runners_up(search: SearchState, cost: CostModel, count: int) -> dict[str, JsonDict]:
    """Configurations by plans name. Each gets the finalist's training time."""
    config, records, confirmation = search.config, search.trial_log.read_records(), search.confirmation
    assert confirmation is not None
    ranked = ranking.rank_candidates(records)
    candidates = [candidate for candidate in ranked if candidate not in (search.winner, BASELINE)][:count]
    start = config.population or config.fixed_recipe
    if start:
        # A short budget compares few recipes or none. Other seeds of the finalist make up the number.
        candidates += [confirmation.finalist] * (count - len(candidates))
    if len(candidates) < count:
        raise UserError(f"The search scored too few recipes. --best must be at most {len(candidates) + 1}.")
    seed = get_recipe(confirmation.configurations[confirmation.finalist]).seed or 0
    seconds, configurations = confirmation.modelled_seconds[confirmation.finalist], {}
    for rank, candidate in enumerate(candidates, 2):
        values = ranking.get_candidate_values(records, candidate)
        if start:
            configuration = resolve_structure(cost.base, start.configuration, values)
        else:
            configuration = resolve_finalist(cost.base, config, values, partial(cost.count_steps, seconds))
        if not config.schedule.counts_steps and not config.schedule.protocol:
            configuration = set_training_seconds(configuration, seconds, cost, config.start.baseline_overrides)
        # Different seeds decorrelate the members' errors.
        configuration = apply_recipe(configuration, get_recipe(configuration).apply_changes({"seed": seed + rank}))
        configurations[f"{config.name}-{rank}"] = update_entry(configuration, splits=config.folds)
    return configurations


def _is_member_entry(entry: PlansEntry) -> bool:
    """`plan` stores its request, and never replaces the request's seed as `_plan_runners_up` does."""
    return entry.search is None and (entry.request is None or entry.request.set.seed != entry.recipe.seed)


def _has_current_probabilities(fold: FoldDirectory, cases: list[str]) -> bool:
    """The summary is written last, so after a complete validation of the current weights it is the newest file."""
    paths = [*(fold.validation_directory / f"{case}.npz" for case in cases), *filter(None, [fold.find_checkpoint()])]
    return fold.has_validation_summary() and all(
        path.is_file() and path.stat().st_mtime <= fold.summary_path.stat().st_mtime for path in paths
    )
