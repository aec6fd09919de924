"""Stores recipes in named plans files, and checks what already uses a name."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import (
    ModelDirectory,
    SearchName,
    format_seed_name,
    is_model_file,
    list_model_directories,
)
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.options import PlanOptions, RunOptions
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import ENTRY_KEY, PlansEntry
from nnunet_meta.utils.filesystem import JsonDict, read_json, read_optional_json, write_json

BASE_PLANS_KEY = "nnunet_meta_base_plans"
# In the `search` entry of a further seed's plans, the name of the run that owns them.
SEED_OWNER_KEY = "seed_of"


def list_named_artifacts(dataset: Dataset, base: BasePlans, name: str) -> list[Path]:
    """The plans, search and models that already use this name for this configuration."""
    path = dataset.get_plans_path(name)
    artifacts = []
    if path.exists():
        plans = read_json(path)
        if not isinstance(plans, dict) or BASE_PLANS_KEY not in plans:
            raise UserError(
                f"The name '{name}' is taken by {path}, which nnunet-meta did not write. Choose another --name."
            )
        if plans[BASE_PLANS_KEY] != base.plans["plans_name"]:
            raise UserError(
                f"The name '{name}' is taken by plans that build on '{plans[BASE_PLANS_KEY]}'. Choose another --name."
            )
        _check_same_axes(path, plans, base)
        if ENTRY_KEY in plans["configurations"].get(base.configuration_name, {}):
            artifacts.append(path)
    elif name.startswith("nnUNet") and name.endswith("Plans") and "Meta" not in name:
        raise UserError(f"nnU-Net's own planners write names like '{name}'. Choose another --name.")
    search = dataset.get_search_directory(name, base.configuration_name)
    models = list_model_directories(dataset.results, plans=name, configuration=base.configuration_name)
    return artifacts + [search] * search.exists() + [model.path for model in models if model.has_any_checkpoint()]


def _check_same_axes(path: Path, plans: JsonDict, base: BasePlans) -> None:
    """All configurations of a plans file share these keys, so storing one must not change them for the others."""
    recipes = {name for name, entry in plans["configurations"].items() if ENTRY_KEY in entry}
    if (others := recipes - {base.configuration_name}) and not _has_same_axes(plans, base):
        raise UserError(
            f"{path} holds a recipe for {format_truncated_list(others)} under another image_reader_writer or "
            f"transpose_forward than '{base.plans['plans_name']}' has now. Choose another --name."
        )


def _has_same_axes(plans: JsonDict, base: BasePlans) -> bool:
    return all(plans[key] == base.plans[key] for key in ("image_reader_writer", "transpose_forward"))


def check_name_available(
    dataset: Dataset, base: BasePlans, options: PlanOptions, is_own_entry: Callable[[PlansEntry], bool] | None = None
) -> None:
    """Refuses a name whose artifacts `delete_named_artifacts` must not delete.

    `plan`, `search` and `run` get the name from the user, and may replace each other's work. A command that derives
    its names, as `fuse learn --best` does, passes `is_own_entry` to recognize its own.
    """
    for name in _list_seed_names(dataset, base, options.name):
        check_name_available(dataset, base, options.model_copy(update={"name": name}))
    artifacts = list_named_artifacts(dataset, base, options.name)
    if not artifacts:
        return
    conflict = f"The name '{options.name}' is taken for {base.configuration_name} by {artifacts[0]}"
    search = dataset.get_search_directory(options.name, base.configuration_name)
    entry = PlansEntry.from_configuration(read_configuration(dataset, base, options.name) or {})
    if is_own_entry and (search in artifacts or (entry and not is_own_entry(entry))):
        raise UserError(f"{conflict}, which another command wrote. Choose another --name.")
    guard = OutputGuard("run", _list_inputs(options), overwrite=True, option="--name")
    guard.check_is_not_input(search)
    for model in filter(Path.is_dir, set(artifacts) - {search}):
        has_recipe = _was_trained_from_recipe(ModelDirectory(model), base, has_entry=bool(entry))
        replace(guard, is_own=partial(_is_training_output, model, has_recipe)).check_replaced_directory(model)
    if not options.overwrite:
        raise UserError(
            f"{conflict}. Choose another --name, or add --overwrite to delete its plans, search and models."
        )


def check_seed_names_available(dataset: Dataset, base: BasePlans, options: RunOptions) -> None:
    names = {format_seed_name(options.name, repeat) for repeat in range(1, options.seeds)}
    for name in sorted(names.difference(_list_seed_names(dataset, base, options.name))):
        if artifacts := list_named_artifacts(dataset, base, name):
            raise UserError(
                f"--seeds needs the name '{name}', which is taken by {artifacts[0]}. Choose another --name."
            )


def _list_seed_names(dataset: Dataset, base: BasePlans, name: str) -> list[str]:
    """The plans that `run --seeds` derived from `name`."""

    def is_derived(path: Path) -> bool:
        configuration = read_json(path).get("configurations", {}).get(base.configuration_name, {})
        return configuration.get(ENTRY_KEY, {}).get("search", {}).get(SEED_OWNER_KEY) == name

    pattern = dataset.get_plans_path(format_seed_name(name, "[0-9]*"))
    return [path.stem for path in pattern.parent.glob(pattern.name) if is_derived(path)]


def _list_inputs(options: PlanOptions) -> list[Path | str | None]:
    inputs: list[Path | str | None] = [options.groups, *(options.user_recipe.pretrained or ())]
    inputs += [getattr(options, key, None) for key in ("space", "baseline_directory", "pretrained")]
    if options.start_from:
        dataset, name, configuration = options.parse_start_from()
        inputs += Dataset.find(dataset).searches_directory.glob(str(SearchName(name, configuration or "*")))
    return inputs


def _was_trained_from_recipe(model: ModelDirectory, base: BasePlans, *, has_entry: bool) -> bool:
    """A search that was killed while it moved its model there has not yet written `plans.json`."""
    if not model.has_plans():
        return has_entry
    plans = model.read_plans()
    return BASE_PLANS_KEY in plans and ENTRY_KEY in plans["configurations"].get(base.configuration_name, {})


def _is_training_output(model: Path, has_recipe: bool, path: Path) -> bool:
    return has_recipe and is_model_file(path.relative_to(model))


def delete_named_artifacts(dataset: Dataset, base: BasePlans, name: str) -> None:
    for seed_name in _list_seed_names(dataset, base, name):
        delete_named_artifacts(dataset, base, seed_name)
    for artifact in list_named_artifacts(dataset, base, name):
        if artifact.is_dir():
            shutil.rmtree(artifact)
        else:
            write_configuration(dataset, base, name, base.configuration)


def read_configuration(dataset: Dataset, base: BasePlans, name: str) -> JsonDict | None:
    plans = read_optional_json(dataset.get_plans_path(name))
    is_current = BASE_PLANS_KEY in plans and _has_same_axes(plans, base)
    return plans["configurations"].get(base.configuration_name) if is_current else None


def write_configuration(dataset: Dataset, base: BasePlans, name: str, configuration: JsonDict) -> JsonDict:
    """Write the plans `name`, keeping the recipes that its other configurations have."""
    path = dataset.get_plans_path(name)
    plans = {**base.build_plans(configuration, name), BASE_PLANS_KEY: base.plans["plans_name"]}
    if path.is_file() and _has_same_axes(stored := read_json(path), base):
        plans["configurations"] |= stored["configurations"] | {base.configuration_name: configuration}
    write_json(path, plans)
    return plans
