"""The U-Net that the PSO-GA paper searches."""

from typing import Any

from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import nn

from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict

from .blocks import initialize_background_prior, move_dropout_after_activation
from .unet import PlainUNet

LEAKY_SLOPE = 0.1


class PSOGAUNet(PlainUNet):
    defaults = {"filters": 64, "max_filters": 512, "norm": "batch", "activation": "leaky_relu"}
    usual_stages = 5

    @staticmethod
    def initialize(module: nn.Module) -> None:
        PlainUNet.initialize(module)
        if isinstance(module, PSOGAUNet):
            initialize_background_prior(module.decoder.seg_layers)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        move_dropout_after_activation(self)
        # The paper has one dropout layer for each level, after its last convolution.
        for level in [module for module in self.modules() if isinstance(module, StackedConvBlocks)]:
            for block in level.convs[:-1]:
                if hasattr(block, "dropout"):
                    del block.dropout, block.all_modules[-1]

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        arguments = super().plan(planned, recipe)
        if recipe.activation == "leaky_relu":
            arguments["nonlin_kwargs"] = {**arguments["nonlin_kwargs"], "negative_slope": LEAKY_SLOPE}
        return arguments
