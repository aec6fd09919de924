"""Writes plans that contain a recipe, without a search."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.holdout.pretrained_model import PretrainedModel
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.cohort import Cohort, build_cohort
from nnunet_meta.preprocessing.planning import ensure_preprocessed, is_preprocessed, load_base_plans
from nnunet_meta.preprocessing.plans_file import (
    check_name_available,
    delete_named_artifacts,
    read_configuration,
    write_configuration,
)
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.paper_recipe import describe_departures, resolve_request
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.stored import RecipeRequest, update_entry
from nnunet_meta.search.warm_start import transfer_selected_recipe
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import get_default_device
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.next_commands import format_train_command


def write_recipe_plans(dataset_id: int | str, configuration_names: Sequence[str | None], options: PlanOptions) -> Path:
    trainer = load_method(options.method).trainer
    user_recipe = options.user_recipe
    dataset = Dataset.find(dataset_id)
    cohort = build_cohort(dataset, options)
    cohort.log_copies()
    bases = [load_base_plans(dataset, options, name)[0] for name in configuration_names]
    folds: list[int | str] = [0]
    if options.pretrained:
        pretrained = PretrainedModel.open(options.pretrained, dataset, cohort)
        bases = list(map(pretrained.replace_network, bases))
        if leaked_folds := pretrained.source.leaked_folds:
            folds = [*(fold for fold in range(len(cohort.folds)) if fold not in leaked_folds), "all"]
            logger.info("It has seen validation patients, so only these folds can train: %s", " ".join(map(str, folds)))

    # Every configuration is checked before any is preprocessed or written.
    resolved, changed = [], []
    for base in bases:
        overrides = transfer_selected_recipe(options, base, dataset, cohort) if options.start_from else user_recipe
        request = RecipeRequest(method=options.method, set=overrides, memory_gb=options.gpu_memory_target)
        configuration = _resolve_configuration(base, request, cohort)
        if configuration != read_configuration(dataset, base, options.name):
            check_name_available(dataset, base, options)
            changed.append((base, configuration))
        # Raises if the existing preprocessed data conflict with the configuration.
        is_preprocessed(dataset, base, configuration)
        resolved.append((base, configuration))

    cohort.store_patients(dataset)
    for base, configuration in resolved:
        ensure_preprocessed(dataset, base, configuration)
        if (stage := base.configuration.get("previous_stage")) and stage not in configuration_names:
            stage_base = replace(base, configuration_name=stage)
            stage_configuration = read_configuration(dataset, stage_base, options.name) or stage_base.configuration
            ensure_preprocessed(dataset, stage_base, stage_configuration)
    for base, configuration in changed:
        delete_named_artifacts(dataset, base, options.name)
        write_configuration(dataset, base, options.name, configuration)
        _log_recipe(base, configuration)

    plans_path = dataset.get_plans_path(options.name)
    logger.info("The plans are in %s", plans_path)
    stages = [stage for base in bases for stage in (base.configuration.get("previous_stage"), base.configuration_name)]
    for stage in dict.fromkeys(filter(None, stages)):
        logger.info(
            "Next: %s", format_train_command(dataset, stage, folds[0], trainer, options.name, get_default_device())
        )
    return plans_path


def _resolve_configuration(base: BasePlans, request: RecipeRequest, cohort: Cohort) -> JsonDict:
    splits = None if cohort.uses_default_splits or not cohort.folds else cohort.folds
    return update_entry(resolve_request(base, request), splits=splits)


def _log_recipe(base: BasePlans, configuration: JsonDict) -> None:
    logger.info("Recipe of %s: %s", base.configuration_name, get_recipe(configuration))
    size = base.measure_network(configuration)
    gigabytes = max(0.1, size.estimate_bytes(configuration["batch_size"]) / 2**30)
    logger.info("It has %.2f M parameters, and needs about %.1f GB on a GPU", size.parameter_count / 1e6, gigabytes)
    for line in describe_departures(configuration):
        logger.info("%s", line)
