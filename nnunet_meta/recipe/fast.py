"""The fast recipe: a rule from plans, dataset size and compute to a recipe. docs/fast-recipe.md describes it."""

import math
from collections.abc import Callable, Iterator

from nnunet_meta.recipe.length import estimate_patches_per_pass, set_step_count
from nnunet_meta.recipe.patch_growth import compute_mean_batch_size
from nnunet_meta.recipe.resolver import (
    MIN_BATCH_SIZE,
    NNUNET_ARCHITECTURES,
    BasePlans,
    apply_recipe,
    count_stages,
    get_recipe,
    uses_nnunet_loader,
)
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, Recipe
from nnunet_meta.recipe.stored import restore_planned_fields
from nnunet_meta.recipe.topology import shrink_patch
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_COMPUTE_FRACTION = 0.2
MIN_FILTERS = 8
MIN_BATCH_VOXELS = 2**14
# With more steps than this for the smallest network, the surplus is divided between size and steps.
REFERENCE_STEPS = 1500
STEP_GROWTH_EXPONENT = 1 / 3
MAX_TARGET_STEPS = 25_000
# With fewer steps than this for the smallest network, the patch shrinks.
MIN_FULL_PATCH_STEPS = 200
REFERENCE_LEARNING_RATE = 0.02
LEARNING_RATE_EXPONENT = -0.25
MAX_WEIGHT_DECAY = 0.02
# A training that sees each patch only a few times does not overfit, and learns faster with less augmentation.
MIN_AUGMENTATION_STRENGTH = 0.3
PASSES_FOR_FULL_AUGMENTATION = 30
CONSTANT_KEYS = {"optimizer": "muon", "schedule": "constant", "warmup": 0.05, "cooldown": 0.5}

type StepCounter = Callable[[JsonDict], float]
"""Returns the number of steps that the available compute affords a configuration."""


def resolve_fast_recipe(base: BasePlans, count_steps: StepCounter, overrides: Recipe) -> JsonDict:
    """Return the configuration that spends the compute. Keys in `overrides` take precedence over the rule's."""
    configuration = _select_size(base, count_steps, overrides)
    if overrides.epochs is None:
        configuration = set_step_count(configuration, count_steps(configuration), overrides)
    recipe, keys = get_recipe(configuration), {}
    if recipe.optimizer == "muon":
        length_factor = max(1, recipe.step_count / REFERENCE_STEPS) ** LEARNING_RATE_EXPONENT
        keys["lr"] = overrides.lr or round(REFERENCE_LEARNING_RATE * length_factor, 4)
        # The time constant of the decay is the length of the training.
        keys["weight_decay"] = round(min(MAX_WEIGHT_DECAY, 1 / (keys["lr"] * recipe.step_count)), 5)
    if recipe.augmentation == "standard" and not uses_nnunet_loader(configuration, recipe.augmentation):
        patch_count = recipe.step_count * compute_mean_batch_size(configuration)
        strength = patch_count / estimate_patches_per_pass(base, configuration) / PASSES_FOR_FULL_AUGMENTATION
        keys["augmentation_strength"] = round(min(1, max(MIN_AUGMENTATION_STRENGTH, strength)), 2)
    return apply_recipe(
        configuration, recipe.apply_changes(keys | overrides.model_dump(include=set(keys), exclude_none=True))
    )


def create_fraction_counter(base: BasePlans, fraction: float = DEFAULT_COMPUTE_FRACTION) -> StepCounter:
    """The compute is `fraction` of the multiplications in nnU-Net's full training on these plans."""

    def count_multiplications(configuration: JsonDict) -> float:
        return compute_mean_batch_size(configuration) * base.measure_network(configuration).multiplication_count

    total = fraction * FULL_TRAINING_STEPS * count_multiplications(apply_recipe(base.configuration, Recipe()))
    return lambda configuration: total / count_multiplications(configuration)


def compute_target_steps(smallest_steps: float) -> float:
    """Return the steps that a larger size must get, if the smallest size gets `smallest_steps`."""
    return min(MAX_TARGET_STEPS, REFERENCE_STEPS * max(1, smallest_steps / REFERENCE_STEPS) ** STEP_GROWTH_EXPONENT)


def _select_size(base: BasePlans, count_steps: StepCounter, overrides: Recipe) -> JsonDict:
    def resolve_size(keys: JsonDict, batch_size: int) -> JsonDict:
        sets_width = overrides.filters or overrides.architecture not in (None, *NNUNET_ARCHITECTURES.values())
        recipe = overrides.apply_defaults(CONSTANT_KEYS | ({} if sets_width else keys))
        return base.resolve_recipe(recipe, suggested_batch=batch_size)

    smallest_size, *larger_sizes = _iterate_sizes(restore_planned_fields(base.configuration))
    smallest = resolve_size(*smallest_size)
    target_steps = compute_target_steps(count_steps(smallest))
    for size in reversed(larger_sizes):
        if count_steps(configuration := resolve_size(*size)) >= target_steps:
            return configuration
    depth = count_stages(smallest)
    while (
        not overrides.patch_size and count_steps(smallest) < MIN_FULL_PATCH_STEPS and (patch := shrink_patch(smallest))
    ):
        smallest = apply_recipe(smallest, get_recipe(smallest).apply_changes({"patch_size": patch, "depth": depth}))
    return smallest


def _iterate_sizes(planned: JsonDict) -> Iterator[tuple[JsonDict, int]]:
    """Yield width keys and batch sizes, from the smallest to the planned ones. Width and batch double in turn."""
    planned_filters, planned_batch = (
        planned["architecture"]["arch_kwargs"]["features_per_stage"][0],
        planned["batch_size"],
    )
    filters = min(MIN_FILTERS, planned_filters)
    batch_size = min(planned_batch, max(MIN_BATCH_SIZE, round(MIN_BATCH_VOXELS / math.prod(planned["patch_size"]))))
    while filters < planned_filters:
        yield {"filters": filters, "max_filters": 8 * filters}, batch_size
        if filters > MIN_FILTERS and batch_size < planned_batch:
            batch_size = min(2 * batch_size, planned_batch)
            yield {"filters": filters, "max_filters": 8 * filters}, batch_size
        filters *= 2
    while batch_size < planned_batch:
        yield {}, batch_size
        batch_size *= 2
    yield {}, planned_batch
