"""Fits a method's published recipe to plans, and records its departures from the paper."""

import math
from dataclasses import replace
from functools import partial

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.length import estimate_patches_per_pass
from nnunet_meta.recipe.method import Method, load_method
from nnunet_meta.recipe.network import NoPretrainedWeightsError
from nnunet_meta.recipe.preprocessing import GRID_KEYS
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import LENGTH_KEYS, TRAINING_DEFAULTS, Recipe, format_value, resize_sequence
from nnunet_meta.recipe.stored import PlansEntry, RecipeRequest, restore_planned_fields, update_entry
from nnunet_meta.recipe.topology import fit_topology, get_patch_size
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.plugins import load_plugin

# Slices up to this size are crops or thumbnails. Upsampling them to a paper's 256 pixels would only cost time.
MAX_UNRESIZED_SLICE_SIDE = 128


def resolve_request(base: BasePlans, request: RecipeRequest) -> JsonDict:
    """The configuration for a method's recipe under the user's keys, fitted to these plans."""
    configuration = apply_method(replace(base, memory_gb=request.memory_gb), request.method, request.set)
    return update_entry(configuration, request=request)


def apply_method(
    base: BasePlans, name: str, overrides: Recipe, *, batch_size: int | None = None, with_length: bool = True
) -> JsonDict:
    """A search suggests its own `batch_size`, and passes `with_length=False` if it sets the training length."""
    method = load_method(name)
    published, departures = method.recipe.get_settings(), list(method.departures)
    if not published:
        return base.resolve_recipe(overrides)
    if overrides.architecture not in (None, method.recipe.architecture):
        raise UserError(f"The method '{name}' has its own network. Remove architecture={overrides.architecture}.")
    if len(base.configuration["patch_size"]) == 2:
        published |= method.recipe_in_2d.get_settings()
    elif method.recipe_in_2d.get_settings():
        departures.append("it trains on slices, so in 3D the batch and the training length are nnU-Net's")
    if not with_length and "epochs" in published:
        published = {key: value for key, value in published.items() if key not in LENGTH_KEYS}
        departures.append("the search sets the training length")

    steps, preprocessing_departures = _select_preprocessing(base, name, method, overrides)
    published |= steps
    departures += preprocessing_departures

    paper_stages, stages = _count_stages(base, published["architecture"], overrides.apply_defaults(steps))
    if paper_stages and stages != paper_stages:
        departures.append(f"its network has {paper_stages} stages, and this one {stages}")
    fitted = {key: value for key, value in published.items() if key not in ("batch_size", "patch_size")}
    for key, length in {"filters": stages, "upsampling": stages - 1}.items():
        if isinstance(fitted.get(key), list):
            fitted[key] = resize_sequence(fitted[key], length)
    resolve = partial(
        base.resolve_recipe,
        suggested_batch=batch_size or published.get("batch_size"),
        suggested_patch=published.get("patch_size"),
    )
    try:
        configuration = resolve(overrides.apply_defaults(fitted))
    except NoPretrainedWeightsError:
        # No pretrained weights exist for an encoder that the user has narrowed.
        configuration = resolve(overrides.apply_defaults(fitted | {"pretrained": []}))
    if "epochs" in published and overrides.iterations_per_epoch is None:
        configuration = _fit_epoch_to_dataset(base, configuration, overrides)

    final = get_recipe(configuration).get_settings()
    departures += [
        f"it has {key}={format_value(value)}, and this recipe {format_value(final.get(key, []))}"
        for key, value in published.items()
        if final.get(key) != fitted.get(key, value)
    ]
    return update_entry(configuration, departures=departures)


def _select_preprocessing(base: BasePlans, name: str, method: Method, overrides: Recipe) -> tuple[JsonDict, list[str]]:
    """The paper's preprocessing steps that apply to these plans, and a departure for the others."""
    planned, steps_in_2d = restore_planned_fields(base.configuration), method.preprocessing_in_2d.get_settings()
    is_2d = len(planned["patch_size"]) == 2
    steps = method.preprocessing.get_settings() | (steps_in_2d if is_2d else {})
    grid = {key: value for key, value in steps_in_2d.items() if key in (*GRID_KEYS, "patch_size")}
    if not grid:
        reason = ""
    elif not is_2d:
        reason = "for slices, and in 3D the grid is nnU-Net's"
    elif overrides.image_size or overrides.spacing:
        reason = "and this recipe sets its own grid"
    elif max(planned["median_image_size_in_voxels"]) <= MAX_UNRESIZED_SLICE_SIDE:
        reason = "and slices as small as these keep nnU-Net's grid"
    elif "spacing" in grid and base.plans["image_reader_writer"] == "NaturalImage2DIO":
        reason = "and pictures have no spacing, so they keep nnU-Net's grid"
    else:
        reason = ""
    if reason:
        steps = {key: value for key, value in steps.items() if key not in grid}
    departures = [f"it has {Recipe(**grid)}, {reason}"] if reason else []
    if overrides.preprocessing == "stock" and steps:
        command = f"nnunet-meta plan -d {base.plans['dataset_name']} -c {base.configuration_name} --method {name}"
        return {}, [*departures, f"its preprocessing ({Recipe(**steps)}) is left out. '{command}' applies it"]
    return steps, departures


def _count_stages(base: BasePlans, architecture: str, overrides: Recipe) -> tuple[int | None, int]:
    """The paper's stage count, and the count for these plans."""
    paper_stages = load_plugin("architecture", architecture).usual_stages
    planned = restore_planned_fields(base.configuration)
    patch = get_patch_size(planned, overrides)
    return paper_stages, fit_topology(planned, patch, overrides.stage_count, paper_stages, overrides.spacing)[
        "n_stages"
    ]


def _fit_epoch_to_dataset(base: BasePlans, configuration: JsonDict, overrides: Recipe) -> JsonDict:
    steps = math.ceil(estimate_patches_per_pass(base, configuration) / configuration["batch_size"])
    validation_steps = min(math.ceil(steps / 5), TRAINING_DEFAULTS["val_iterations_per_epoch"])
    length = {
        "iterations_per_epoch": steps,
        "val_iterations_per_epoch": overrides.val_iterations_per_epoch or validation_steps,
    }
    return apply_recipe(configuration, get_recipe(configuration).apply_changes(length))


def describe_departures(configuration: JsonDict) -> list[str]:
    entry = PlansEntry.from_configuration(configuration)
    return [f"Departs from the paper: {departure}." for departure in (entry and entry.departures) or []]
