"""The length of a training, in steps, epochs and passes over the data."""

import math

from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, TRAINING_DEFAULTS, Recipe
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_ITERATIONS_PER_EPOCH = TRAINING_DEFAULTS["iterations_per_epoch"]
# The learning rate changes once an epoch, so a short training gets short epochs.
MIN_EPOCHS = 25
# Pseudo-Dice is only plotted, so a shortened training spends few steps on it.
STEPS_PER_VALIDATION_STEP = 20
FOLD_TRAINING_FRACTION = 0.8


def set_step_count(configuration: JsonDict, steps: float, overrides: Recipe) -> JsonDict:
    """Clip `steps` to nnU-Net's full length. An epoch length in `overrides` is kept."""
    steps = max(1, min(round(steps), FULL_TRAINING_STEPS))
    iterations = overrides.iterations_per_epoch or max(1, min(steps // MIN_EPOCHS, DEFAULT_ITERATIONS_PER_EPOCH))
    length = {"epochs": max(1, round(steps / iterations)), "iterations_per_epoch": iterations}
    if steps < FULL_TRAINING_STEPS and overrides.val_iterations_per_epoch is None:
        length["val_iterations_per_epoch"] = max(1, iterations // STEPS_PER_VALIDATION_STEP)
    return apply_recipe(configuration, get_recipe(configuration).apply_changes(length))


def estimate_patches_per_pass(base: BasePlans, configuration: JsonDict) -> float:
    """The number of patches that cover one fold's training images once."""
    is_2d = len(configuration["patch_size"]) == 2
    image_count = base.dataset_json["numTraining"] * (
        base.plans["original_median_shape_after_transp"][0] if is_2d else 1
    )
    tile_count = math.prod(configuration["median_image_size_in_voxels"]) / math.prod(configuration["patch_size"])
    return FOLD_TRAINING_FRACTION * image_count * max(1, tile_count)
