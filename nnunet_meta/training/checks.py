"""Checks that stop a training before it ignores a recipe, reads stale data or overwrites a model."""

from dataclasses import replace
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.nnunet_compat import check_checkpoint_release, open_preprocessed_dataset
from nnunet_meta.preprocessing.cache_manifest import check_preprocessed_orientation, find_stale_cases
from nnunet_meta.preprocessing.staleness import check_raw_dataset_is_unchanged, check_raw_files_are_unchanged
from nnunet_meta.recipe.fast import create_fraction_counter, resolve_fast_recipe
from nnunet_meta.recipe.fine_tuning import SOURCE_KEY, pin_pretrained_network
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.paper_recipe import resolve_request
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.stored import ENTRY_KEY, PlansEntry, RecipeRequest
from nnunet_meta.utils.filesystem import JsonDict


def resolve_method_configuration(base: BasePlans, method: str, trainer_name: str) -> JsonDict:
    """Apply `method` to plain plans, or under the keys of `plan --set`.

    The cases are already preprocessed by then, so the method's preprocessing is omitted.
    """
    entry = PlansEntry.from_configuration(base.configuration)
    if entry is None:
        return resolve_request(base, RecipeRequest(method=method, set=Recipe(preprocessing="stock")))
    stored, request = resolve_stored_configuration(base.configuration), entry.request
    if request and request.method == method:
        return stored
    if request and request.method == DEFAULT_METHOD:
        overrides = request.set.apply_changes({"preprocessing": "stock"})
        return resolve_request(base, request.model_copy(update={"method": method, "set": overrides}))
    raise _build_ignored_recipe_error(request, trainer_name)


def resolve_fast_configuration(base: BasePlans, trainer_name: str) -> JsonDict:
    """Apply the fast recipe to plain plans, or under the keys of `plan --set`."""
    entry = PlansEntry.from_configuration(base.configuration)
    request = entry.request if entry else RecipeRequest(method=DEFAULT_METHOD, set=Recipe())
    if request is None or request.method != DEFAULT_METHOD:
        raise _build_ignored_recipe_error(request, trainer_name)
    resolve_stored_configuration(base.configuration)
    base = replace(base, memory_gb=request.memory_gb)
    return resolve_fast_recipe(
        base, create_fraction_counter(base), pin_pretrained_network(base.configuration, request.set)
    )


def _build_ignored_recipe_error(request: RecipeRequest | None, trainer_name: str) -> UserError:
    origin = f"the method '{request.method}'" if request else "a search"
    return UserError(
        f"These plans hold the recipe of {origin}, which {trainer_name} would ignore. "
        f"Use -tr {load_method(request.method if request else DEFAULT_METHOD).trainer}, or other plans."
    )


def resolve_stored_configuration(configuration: JsonDict) -> JsonDict:
    """Plans without a recipe get the empty one. Plans with one must agree with it."""
    if ENTRY_KEY not in configuration:
        return apply_recipe(configuration, Recipe())
    expected = apply_recipe(configuration, get_recipe(configuration))
    if edited := [key for key in expected[ENTRY_KEY]["planned"] if expected[key] != configuration[key]]:
        raise UserError(
            f"In these plans, {format_truncated_list(edited)} and the recipe disagree. "
            "Make new plans with 'nnunet-meta plan --set' and leave the file unedited."
        )
    return expected


def has_different_recipe(model_directory: Path, configuration_name: str, configuration: JsonDict) -> bool:
    model = ModelDirectory(model_directory)
    if not model.has_any_checkpoint() or not model.has_plans():
        return False
    stored = model.read_plans()["configurations"].get(configuration_name, {})
    return (
        any(stored.get(ENTRY_KEY, {}).get(key) != configuration[ENTRY_KEY].get(key) for key in ("recipe", "splits"))
        or stored["architecture"] != configuration["architecture"]
        or stored.get(SOURCE_KEY) != configuration.get(SOURCE_KEY)
    )


def check_model_directory(model_directory: Path, configuration_name: str, configuration: JsonDict) -> None:
    for checkpoint in ModelDirectory(model_directory).list_checkpoints():
        check_checkpoint_release(checkpoint)
    if has_different_recipe(model_directory, configuration_name, configuration):
        raise UserError(
            f"{model_directory} holds a model of another recipe or split. "
            "Give these plans another --name, or move that directory away."
        )


def check_cases_are_current(dataset: Dataset, plans: BasePlans) -> None:
    check_raw_dataset_is_unchanged(dataset)
    directory = dataset.preprocessed / plans.configuration["data_identifier"]
    if not get_recipe(plans.configuration).active_steps:
        check_preprocessed_orientation(directory, open_preprocessed_dataset(directory, None).identifiers, plans.plans)
        check_raw_files_are_unchanged(dataset, plans)
    elif stale := find_stale_cases(directory, dataset.list_training_cases(), plans.plans, plans.dataset_json):
        raise UserError(
            f"In {directory}, {format_truncated_list(stale, 3)} are missing, or come from other scans or settings. Run "
            f"nnUNetv2_preprocess -d {dataset.id} -plans_name {plans.plans['plans_name']} -c {plans.configuration_name}"
        )


def check_fold_is_unfinished(fold_directory: Path) -> None:
    if FoldDirectory(fold_directory).has_final_checkpoint():
        raise UserError(
            f"{fold_directory} has finished training, and a fresh start would overwrite it. "
            "Add --val to validate it again, or move that directory away."
        )
