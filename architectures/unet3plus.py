"""UNet3+ (Huang et al. 2020), with the genes that GA-UNet3+ searches."""

from collections.abc import Sequence
from typing import Any

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from dynamic_network_architectures.building_blocks.helper import get_matching_pool_op
from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
from torch import Tensor, nn

from nnunet_meta.recipe.network import RecipeNetwork
from nnunet_meta.recipe.schema import UNET_KEYS, Recipe
from nnunet_meta.recipe.topology import compute_total_strides
from nnunet_meta.utils.filesystem import JsonDict

from .arguments import POOL_TYPES, expand_upsampling, plan_block_style, plan_kernel_sizes, plan_stage_filters
from .blocks import (
    NO_DROPOUT,
    PixelShuffle,
    Sizes,
    build_conv_block,
    build_upsampler,
    convert_to_channels_last,
    move_dropout_after_activation,
)
from .upsampled_conv import convolve_upsampled


class InterpolatedSkip(nn.Module):
    def __init__(self, style: JsonDict, inputs: int, outputs: int, kernel: Sizes, factors: Sizes) -> None:
        super().__init__()
        self.conv, *rest = build_conv_block(style, inputs, outputs, kernel).all_modules  # type: ignore[misc]
        self.finish = nn.Sequential(*rest)
        self.factors = tuple(factors)

    def forward(self, features: Tensor) -> Tensor:
        return self.finish(convolve_upsampled(features, self.conv.weight, self.factors))


def _build_upsampling_skip(
    kind: str, style: JsonDict, inputs: int, outputs: int, kernel: Sizes, factors: Sizes
) -> nn.Module:
    if kind == "interpolation":
        return InterpolatedSkip(style, inputs, outputs, kernel, factors)
    if kind == "pixel_shuffle":
        shuffle = PixelShuffle(inputs, factors)
        return nn.Sequential(shuffle, build_conv_block(style, shuffle.output_channels, outputs, kernel))
    transposed = build_upsampler(kind, style["conv_op"], inputs, outputs, factors)
    return nn.Sequential(transposed, build_conv_block(style, outputs, outputs, kernel))


class FullScaleDecoder(nn.Module):
    """Each level concatenates the encoder's features at its own and finer scales, and the decoder's at coarser ones."""

    def __init__(
        self,
        encoder: Any,
        style: JsonDict,
        *,
        num_classes: int,
        scale_filters: int,
        pool_type: str,
        upsampling: Sequence[str],
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        filters, strides, kernels = encoder.output_channels, encoder.strides, encoder.kernel_sizes
        stages, skip_style = len(filters), style | NO_DROPOUT
        channels = stages * scale_filters
        pool = get_matching_pool_op(style["conv_op"], pool_type=pool_type)
        self.pools = nn.ModuleList(pool(stride) for stride in strides[1:-1])

        def build_skip(source: int, level: int) -> nn.Module:
            if source <= level:
                return build_conv_block(skip_style, filters[source], scale_filters, kernels[level])
            # A level's gene decides its step from the next one. Longer steps always interpolate.
            kind = upsampling[level] if source == level + 1 else "interpolation"
            inputs = filters[-1] if source == stages - 1 else channels
            factors = compute_total_strides(strides[level + 1 : source + 1])
            return _build_upsampling_skip(kind, skip_style, inputs, scale_filters, kernels[level], factors)

        levels = range(stages - 1)
        self.skips = nn.ModuleList(
            nn.ModuleList(build_skip(source, level) for source in range(stages)) for level in levels
        )
        self.fusions = nn.ModuleList(build_conv_block(style, channels, channels, kernels[level]) for level in levels)
        self.heads = nn.ModuleList(style["conv_op"](channels, num_classes, 1) for _ in levels)
        move_dropout_after_activation(self.fusions)

    def build_pyramid(self, encoded: list[Tensor]) -> list[list[Tensor]]:
        """For each level, the encoder's features down to it. Each pooling builds on the one before."""
        pyramid = [encoded[:1]]
        for pool, features in zip(self.pools, encoded[1:], strict=False):
            pyramid.append([*[pool(finer) for finer in pyramid[-1]], features])
        return pyramid

    def forward(self, encoded: list[Tensor]) -> Tensor | list[Tensor]:
        pyramid, decoded = self.build_pyramid(encoded), encoded[-1:]
        for level in reversed(range(len(self.fusions))):
            skips: Any = self.skips[level]
            scales = [skip(source) for skip, source in zip(skips, pyramid[level] + decoded, strict=True)]
            decoded = [self.fusions[level](torch.cat(scales, dim=1)), *decoded]
        if self.deep_supervision:
            return [head(features).contiguous() for head, features in zip(self.heads, decoded, strict=False)]
        return self.heads[0](decoded[0]).contiguous()


class UNet3Plus(RecipeNetwork):
    recipe_keys = UNET_KEYS | {"scale_filters"}
    defaults = {
        "filters": 64,
        "max_filters": 1024,
        "pooling": "max",
        "upsampling": "interpolation",
        "activation": "relu",
        "norm": "batch",
    }
    usual_stages = 5
    can_replay = True
    initialize = staticmethod(PlainConvUNet.initialize)

    def __init__(
        self,
        *,
        input_channels: int,
        num_classes: int,
        features_per_stage: Sizes,
        kernel_sizes: Sequence[Sizes],
        strides: Sequence[Sizes],
        scale_filters: int,
        pooling: str,
        upsampling: Sequence[str],
        deep_supervision: bool = False,
        **style: Any,
    ) -> None:
        super().__init__()
        self.encoder = PlainConvEncoder(
            input_channels,
            len(strides),
            features_per_stage,
            kernel_sizes=kernel_sizes,
            strides=strides,
            n_conv_per_stage=2,
            return_skips=True,
            pool=POOL_TYPES[pooling],
            **style | NO_DROPOUT,
        )
        self.decoder = FullScaleDecoder(
            self.encoder,
            style,
            num_classes=num_classes,
            scale_filters=scale_filters,
            pool_type="avg" if pooling == "average" else "max",
            upsampling=upsampling,
            deep_supervision=deep_supervision,
        )
        convert_to_channels_last(self)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        return self.decoder(self.encoder(image))

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        filters = plan_stage_filters(planned, recipe)
        return {
            **plan_block_style(planned, recipe),
            # A norm follows each convolution, and would cancel its bias.
            "conv_bias": False,
            "features_per_stage": filters,
            "kernel_sizes": plan_kernel_sizes(planned, recipe),
            "strides": planned["strides"],
            "scale_filters": recipe.scale_filters or filters[0],
            "pooling": recipe.pooling,
            "upsampling": expand_upsampling(recipe.get_settings()["upsampling"], planned["n_stages"]),
        }
