"""Converts the recipe keys that several networks share into their keyword arguments."""

from collections.abc import Sequence

from nnunet_meta.recipe.schema import Recipe, resize_sequence
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_MAX_FILTERS = {2: 512, 3: 320}
POOL_TYPES = {"strided": "conv", "max": "max", "average": "avg"}
ACTIVATIONS: dict[str, tuple[str, JsonDict]] = {
    "leaky_relu": ("torch.nn.LeakyReLU", {"inplace": True}),
    "relu": ("torch.nn.ReLU", {"inplace": True}),
    "elu": ("torch.nn.ELU", {"inplace": True}),
    "gelu": ("torch.nn.GELU", {}),
}
NORMS = {
    "instance": "torch.nn.InstanceNorm{}d",
    "batch": "torch.nn.BatchNorm{}d",
    "group": "nnunet_meta.architectures.blocks.GroupNorm",
}
STYLE_ARGUMENTS = (
    "conv_op",
    "conv_bias",
    "norm_op",
    "norm_op_kwargs",
    "dropout_op",
    "dropout_op_kwargs",
    "nonlin",
    "nonlin_kwargs",
)


def plan_block_style(planned: JsonDict, recipe: Recipe) -> JsonDict:
    dimensions = len(planned["strides"][0])
    style = {key: planned[key] for key in STYLE_ARGUMENTS}
    if recipe.activation is not None:
        style["nonlin"], style["nonlin_kwargs"] = ACTIVATIONS[recipe.activation]
    if recipe.norm is not None:
        style["norm_op"] = NORMS[recipe.norm].format(dimensions)
    if rates := recipe.list_values("dropout"):
        # The layers must exist if any phase uses them. The trainer sets each phase's rate.
        style["dropout_op"] = f"torch.nn.Dropout{dimensions}d" if max(rates) else None
        style["dropout_op_kwargs"] = {"p": max(rates)} if max(rates) else None
    return style


def plan_kernel_sizes(planned: JsonDict, recipe: Recipe) -> list[list[int]]:
    # An axis with thick slices keeps its kernel of 1.
    return [[(recipe.kernel_size or size) if size > 1 else 1 for size in kernel] for kernel in planned["kernel_sizes"]]


def plan_stage_filters(planned: JsonDict, recipe: Recipe) -> list[int]:
    stages, planned_filters = planned["n_stages"], planned["features_per_stage"]
    if isinstance(recipe.filters, tuple):
        filters = list(recipe.filters)
    elif recipe.filters is None and recipe.max_filters is None and stages <= len(planned_filters):
        filters = list(planned_filters[:stages])
    else:
        base_filters = recipe.filters or planned_filters[0]
        max_width = recipe.max_filters or max(base_filters, DEFAULT_MAX_FILTERS[len(planned["strides"][0])])
        filters = [min(max_width, base_filters * 2**stage) for stage in range(stages)]
    return [*filters[:-1], recipe.bottleneck or filters[-1]]


def expand_upsampling(upsampling: str | Sequence[str], stages: int) -> list[str]:
    """One kind for each decoder level, the finest first."""
    return resize_sequence([upsampling] if isinstance(upsampling, str) else upsampling, stages - 1)
