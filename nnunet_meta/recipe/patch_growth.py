"""Progressive growing of the patch size (Fischer et al. 2025, arXiv 2510.23241)."""

import math
from statistics import fmean
from typing import NamedTuple

from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.topology import MIN_FEATURE_MAP_SIDES, compute_total_strides
from nnunet_meta.utils.filesystem import JsonDict

# Of each side, for equally many epochs. The stages are few, as a GPU autotunes or compiles again for each shape.
SIDE_FRACTIONS = (2 / 6, 3 / 6, 4 / 6, 5 / 6, 1)


class PatchStage(NamedTuple):
    patch_size: tuple[int, ...]
    batch_factor: float

    @property
    def relative_voxel_count(self) -> float:
        return math.prod(self.patch_size) * self.batch_factor


def list_patch_stages(configuration: JsonDict) -> list[PatchStage]:
    """The last stage has the configuration's patch size, which inference uses."""
    full_size, growth = tuple(configuration["patch_size"]), get_recipe(configuration).patch_growth
    if growth in (None, "none"):
        return [PatchStage(full_size, 1)]
    strides = compute_total_strides(configuration["architecture"]["arch_kwargs"]["strides"])
    stages = []
    for fraction in SIDE_FRACTIONS:
        size = tuple(
            min(side, stride * max(MIN_FEATURE_MAP_SIDES[-1], round(fraction * side / stride)))
            for side, stride in zip(full_size, strides, strict=True)
        )
        stages.append(PatchStage(size, math.prod(full_size) / math.prod(size) if growth == "fixed_voxels" else 1))
    return stages


def compute_mean_batch_size(configuration: JsonDict) -> float:
    """The mean number of voxels in a training batch, in units of the full patch."""
    stages = list_patch_stages(configuration)
    fraction = fmean(stage.relative_voxel_count for stage in stages) / stages[-1].relative_voxel_count
    return configuration["batch_size"] * fraction
