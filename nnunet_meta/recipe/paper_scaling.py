"""Scales a paper's recipe down to a budget: its width, batch size and resolution."""

import math
from collections.abc import Iterator
from functools import partial

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_meta.recipe.fast import CONSTANT_KEYS, MIN_BATCH_VOXELS, MIN_FILTERS
from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import Method
from nnunet_meta.recipe.resolver import MIN_BATCH_SIZE, count_stages, get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, Recipe
from nnunet_meta.recipe.topology import MIN_FEATURE_MAP_SIDES
from nnunet_meta.utils.filesystem import JsonDict

# The keys that a fidelity's `width` scales, each with its lower bound.
MIN_WIDTHS = {"filters": 4, "max_filters": 4, "bottleneck": 4, "scale_filters": 4, "decoder_filters": 8}
# Halving the resolution removes a stage, down to this many.
MIN_REDUCED_STAGES = 5
# The step time of a smaller patch is mostly overhead.
MIN_PATCH_VOXELS = 2**11
REDUCED_RESOLUTIONS = (1 / 4, 1 / 2)
MAX_LEARNING_RATE_FACTOR = 100
# In a shorter training, a loss without a Dice term can end with empty masks of a small structure.
MIN_STEPS_WITHOUT_DICE_LOSS = 5000
VOXELWISE_LOSSES = ("ce", "bce", "focal")


def scale_recipe(configuration: JsonDict, method: Method, fidelity: Fidelity) -> JsonDict:
    """Return the recipe keys that `fidelity` changes in `configuration`, apart from the batch size."""
    recipe, changes = get_recipe(configuration), JsonDict()
    if fidelity.width < 1:
        for key, value in _get_widths(configuration).items():
            scale = partial(_scale_width, fraction=fidelity.width, min_width=MIN_WIDTHS[key])
            changes[key] = list(map(scale, value)) if isinstance(value, list) else scale(value)
        if recipe.dropout:
            # The variance that dropout adds to a layer is proportional to its odds, divided by the channel count.
            odds = fidelity.width * recipe.dropout / (1 - recipe.dropout)
            changes["dropout"] = round(odds / (1 + odds), 3)
    if fidelity.resolution < 1:
        changes |= _scale_grid(configuration, fidelity.resolution)
    if recipe.schedule == "constant" and fidelity.step_count < FULL_TRAINING_STEPS:
        changes["cooldown"] = CONSTANT_KEYS["cooldown"]
    if recipe.loss in VOXELWISE_LOSSES and fidelity.step_count < MIN_STEPS_WITHOUT_DICE_LOSS:
        changes["loss"] = "dice_ce"
    if recipe.lr and method.published_steps and fidelity.step_count < method.published_steps:
        # Adam moves a weight by about `lr` in each step, so this keeps the distance that the weight can cover.
        factor = min(MAX_LEARNING_RATE_FACTOR, method.published_steps / fidelity.step_count)
        changes["lr"] = float(f"{recipe.lr * factor:.2g}")
    return changes


def iterate_sizes(published: JsonDict, overrides: Recipe) -> Iterator[Fidelity]:
    """Yield the fidelities at full resolution, by increasing cost. Width and batch size double in turn.

    `overrides` are the user's keys. A quantity that they fix is not scaled.
    """
    filters, full_batch_size = _get_widths(published)["filters"], published["batch_size"]
    first_filters = filters[0] if isinstance(filters, list) else filters
    width = 1 if overrides.filters or overrides.pretrained else min(1, MIN_FILTERS / first_filters)
    min_batch_size = max(MIN_BATCH_SIZE, round(MIN_BATCH_VOXELS / math.prod(published["patch_size"])))
    batch_size, widens_next = overrides.batch_size or min(min_batch_size, full_batch_size), True
    while width < 1 or batch_size < full_batch_size:
        yield Fidelity(width=width, max_batch_size=batch_size)
        if width < 1 and (widens_next or batch_size >= full_batch_size):
            width, widens_next = min(1, 2 * width), False
        else:
            batch_size, widens_next = min(2 * batch_size, full_batch_size), True
    # A search space may hold larger batch sizes than the published one, and only the last fidelity allows them.
    yield Fidelity(max_batch_size=batch_size)
    yield Fidelity()


def iterate_resolutions(published: JsonDict, overrides: Recipe, size: Fidelity) -> Iterator[Fidelity]:
    """Yield `size` at each reduced resolution, the lowest first. There is none if `overrides` fix the grid."""
    if overrides.patch_size or overrides.spacing or overrides.image_size or overrides.preprocessing:
        return
    for resolution in REDUCED_RESOLUTIONS:
        if math.prod(side * resolution for side in published["patch_size"]) >= MIN_PATCH_VOXELS:
            yield size.model_copy(update={"resolution": resolution})


def _scale_width(width: int, fraction: float, min_width: int) -> int:
    return max(round(width * fraction), min(width, min_width))


def _get_widths(configuration: JsonDict) -> JsonDict:
    """The recipe's width keys. Where a network leaves `filters` or `max_filters` to the plans, those of the plans."""
    widths = get_recipe(configuration).model_dump(mode="json", include=set(MIN_WIDTHS), exclude_none=True)
    planned = configuration["architecture"]["arch_kwargs"].get("features_per_stage")
    if not planned or isinstance(widths.get("filters"), list):
        return widths
    return {"filters": planned[0], "max_filters": max(planned)} | widths


def _scale_grid(configuration: JsonDict, resolution: float) -> JsonDict:
    """Resample the images, and shrink the patch so that it covers the same region. Thick slices are kept."""
    old_spacing, stage_count = configuration["spacing"], count_stages(configuration)
    spacing = [max(step, min(old_spacing) / resolution) for step in old_spacing]
    sides = zip(configuration["patch_size"], old_spacing, spacing, strict=True)
    patch = [math.ceil(round(side * old / new, 6)) for side, old, new in sides]
    depth = max(min(stage_count, MIN_REDUCED_STAGES), stage_count + round(math.log2(resolution)))
    padded_patch = get_pool_and_conv_props(spacing, patch, MIN_FEATURE_MAP_SIDES[-1], depth - 1)[3]
    changes: JsonDict = {"patch_size": [int(side) for side in padded_patch], "depth": depth}
    if image_size := get_recipe(configuration).image_size:
        return changes | {"image_size": [round(side * resolution) for side in image_size]}
    return changes | {"spacing": spacing}
