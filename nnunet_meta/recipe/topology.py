"""Strides and kernels for a patch and a depth, by nnU-Net's own rules."""

import math
from collections.abc import Sequence

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.fine_tuning import SOURCE_KEY
from nnunet_meta.recipe.schema import MIN_STAGES, Recipe
from nnunet_meta.utils.filesystem import JsonDict

# The minimum side of a feature map: nnU-Net's, then the fallback for a deeper network.
MIN_FEATURE_MAP_SIDES = (4, 2)


def fit_topology(
    base: JsonDict, patch: Sequence[int], depth: int | None, max_stages: int | None, spacing: Sequence[float] | None
) -> JsonDict:
    """`n_stages`, `strides` and `kernel_sizes`. Those of `base` are kept if they fit, or if it is pretrained.

    Without `depth`, `patch` sets the stage count, up to `max_stages`. `spacing` overrides the planned spacing.
    """
    planned = base["architecture"]["arch_kwargs"]
    if len(patch) != len(base["patch_size"]):
        raise UserError(f"patch_size={list(patch)} needs {len(base['patch_size'])} numbers in this configuration.")
    strides, kernels = planned["strides"], planned["kernel_sizes"]
    min_stages = depth or MIN_STAGES
    if SOURCE_KEY in base:
        _check_patch_is_divisible(patch, strides)
    elif spacing or list(patch) != list(base["patch_size"]) or len(strides) < min_stages:
        for min_side in MIN_FEATURE_MAP_SIDES:
            _, strides, kernels, _, _ = get_pool_and_conv_props(spacing or base["spacing"], patch, min_side, 999)
            if len(strides) >= min_stages:
                break
        else:
            raise UserError(
                f"A patch of {list(patch)} allows at most {len(strides)} stages, not {min_stages}. "
                "Lower depth, or raise patch_size."
            )
        strides = strides[: depth or max_stages]
        _check_patch_is_divisible(patch, strides)
    stages = depth or len(strides[:max_stages])
    return {
        "n_stages": stages,
        "strides": [list(stride) for stride in strides[:stages]],
        "kernel_sizes": [list(kernel) for kernel in kernels[:stages]],
    }


def _check_patch_is_divisible(patch: Sequence[int], strides: Sequence[Sequence[int]]) -> None:
    total_strides = compute_total_strides(strides)
    if (padded := pad_patch(patch, total_strides)) != list(patch):
        raise UserError(
            f"patch_size={list(patch)} is not divisible by the total strides {total_strides}. "
            f"Set patch_size={','.join(map(str, padded))}, or a lower depth."
        )


def get_patch_size(base: JsonDict, recipe: Recipe) -> list[int]:
    """The recipe's patch size, else one that covers a resized slice, else the planned one."""
    if recipe.image_size and not recipe.patch_size:
        return [
            int(side) for side in get_pool_and_conv_props([1, 1], recipe.image_size, MIN_FEATURE_MAP_SIDES[0], 999)[3]
        ]
    return list(recipe.patch_size or base["patch_size"])


def shrink_patch(configuration: JsonDict) -> list[int] | None:
    """One stride shorter along the axis that covers most of the median image, as in nnU-Net's planner."""
    patch = list(configuration["patch_size"])
    total_strides = compute_total_strides(configuration["architecture"]["arch_kwargs"]["strides"])
    image = configuration["median_image_size_in_voxels"]
    axes = [axis for axis, stride in enumerate(total_strides) if patch[axis] > MIN_FEATURE_MAP_SIDES[-1] * stride]
    if not axes:
        return None
    axis = max(axes, key=lambda axis: patch[axis] / image[axis])
    patch[axis] -= total_strides[axis]
    return patch


def pad_patch(patch: Sequence[int], total_strides: Sequence[int]) -> list[int]:
    return [math.ceil(size / stride) * stride for size, stride in zip(patch, total_strides, strict=True)]


def compute_total_strides(strides: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(axis) for axis in zip(*strides, strict=True)]
