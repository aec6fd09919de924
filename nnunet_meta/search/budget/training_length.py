"""Fits the length of a training to a modeled time."""

from collections.abc import Callable

from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.resolver import MIN_BATCH_SIZE, BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.budget.cost_model import CostModel
from nnunet_meta.utils.filesystem import JsonDict

# The baseline's batch size is halved until its time allows this many steps.
MIN_BASELINE_STEPS = 8000

type BatchSizeResolver = Callable[[int | None], JsonDict]
"""Resolves one recipe at a suggested batch size, or at its own for None."""


def set_training_seconds(configuration: JsonDict, seconds: float, cost_model: CostModel, overrides: Recipe) -> JsonDict:
    return set_step_count(configuration, seconds / cost_model.estimate_step_seconds(configuration), overrides)


def fit_baseline(base: BasePlans, seconds: float, cost_model: CostModel, overrides: Recipe) -> JsonDict:
    """Fit nnU-Net's recipe, with the user's `overrides`, to `seconds` of modeled time."""
    return fit_training(lambda n: base.resolve_recipe(overrides, suggested_batch=n), seconds, cost_model, overrides)


def fit_training(resolve: BatchSizeResolver, seconds: float, cost_model: CostModel, overrides: Recipe) -> JsonDict:
    """Shorten the schedule to `seconds`. Lower the batch size too, if the planned one would leave too few steps."""
    configuration = resolve(None)
    while (
        overrides.batch_size is None
        and configuration["batch_size"] > MIN_BATCH_SIZE
        and seconds / cost_model.estimate_step_seconds(configuration) < MIN_BASELINE_STEPS
    ):
        lower_power_of_two = 1 << ((configuration["batch_size"] - 1).bit_length() - 1)
        configuration = resolve(lower_power_of_two)
    return set_training_seconds(configuration, seconds, cost_model, overrides)


def limit_epochs(configuration: JsonDict, epochs: int) -> JsonDict:
    recipe = get_recipe(configuration)
    epochs = min(epochs, recipe.get_complete_settings()["epochs"])
    return apply_recipe(configuration, recipe.apply_changes({"epochs": epochs}))


def format_training_length(configuration: JsonDict) -> str:
    recipe = get_recipe(configuration)
    return f"{recipe.epochs} epochs of {recipe.iterations_per_epoch} steps at batch {recipe.batch_size}"
