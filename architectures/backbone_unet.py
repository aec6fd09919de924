"""U-Nets on ImageNet encoders: the ResNet-U-Net, and the hybrid of an Inception and a ResNet branch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet
from dynamic_network_architectures.building_blocks.simple_conv_blocks import StackedConvBlocks
from torch import Tensor, nn

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.network import NoPretrainedWeightsError, RecipeNetwork
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict

from .arguments import expand_upsampling, plan_block_style
from .backbone import FULL_WIDTH, GROUP_COUNT, Backbone
from .blocks import (
    NO_DROPOUT,
    Sizes,
    build_upsampler,
    convert_to_channels_last,
    initialize_background_prior,
    move_dropout_after_activation,
)
from .inception import InceptionResNet
from .pretrained import load_pretrained
from .resnet import ResNet

MIN_DECODER_FILTERS = 4


class Decoder(nn.Module):
    """A U-Net decoder whose widths, unlike those of nnU-Net's, are independent of the encoder's."""

    def __init__(
        self,
        skips: Sizes,
        style: JsonDict,
        *,
        num_classes: int,
        strides: Sequence[Sizes],
        kernel_sizes: Sequence[Sizes],
        filters: Sizes,
        upsampling: Sequence[str],
    ) -> None:
        super().__init__()
        self.upsamplers, self.stages, self.heads = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (width, coarser_width) in enumerate(zip(filters, [*filters[1:], skips[-1]], strict=True)):
            self.upsamplers.append(
                build_upsampler(upsampling[level], style["conv_op"], coarser_width, width, strides[level + 1])
            )
            shape = {"kernel_size": kernel_sizes[level], "initial_stride": 1}
            self.stages.append(
                StackedConvBlocks(2, input_channels=width + skips[level], output_channels=width, **shape, **style)
            )
            self.heads.append(style["conv_op"](width, num_classes, 1))
        move_dropout_after_activation(self)

    def forward(self, skips: list[Tensor], every_level: bool) -> list[Tensor]:
        features = skips[-1]
        logits: list[Tensor] = []
        for level in reversed(range(len(self.stages))):
            features = self.stages[level](torch.cat([self.upsamplers[level](features), skips[level]], dim=1))
            if every_level or level == 0:
                logits.insert(0, self.heads[level](features).contiguous())
        return logits


class FusedDecoders(nn.Module):
    """Averages the branches' logits, by the softmax of `branch_weights`."""

    def __init__(self, branches: Sequence[Decoder], deep_supervision: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.branch_weights = nn.Parameter(torch.zeros(len(branches))) if len(branches) > 1 else None
        self.deep_supervision = deep_supervision

    def forward(self, encoded: list[list[Tensor]]) -> Tensor | list[Tensor]:
        outputs = [branch(skips, self.deep_supervision) for branch, skips in zip(self.branches, encoded, strict=True)]
        fused = outputs[0]
        if self.branch_weights is not None:
            weights = self.branch_weights.softmax(0)
            fused = [weights[0] * first + weights[1] * second for first, second in zip(*outputs, strict=True)]
        return fused if self.deep_supervision else fused[0]


class ResNetUNet(RecipeNetwork):
    recipe_keys = frozenset(
        {"encoder", "pretrained", "filters", "max_filters", "decoder_filters"}
        | {"upsampling", "activation", "norm", "dropout"}
    )
    defaults = {
        "encoder": "resnet50",
        "filters": FULL_WIDTH,
        "upsampling": "transposed",
        "activation": "relu",
        "norm": "batch",
    }
    usual_stages = GROUP_COUNT + 1
    can_replay = True

    @staticmethod
    def initialize(module: nn.Module) -> None:
        ResidualEncoderUNet.initialize(module)
        if isinstance(module, Decoder):
            initialize_background_prior(module.heads)
        # After initialization, as sampling random weights is many times slower in this layout.
        if isinstance(module, ResNetUNet):
            convert_to_channels_last(module)

    def __init__(
        self,
        *,
        input_channels: int,
        num_classes: int,
        backbones: Sequence[str],
        filters: int,
        max_filters: int | None,
        decoder_filters: Sizes,
        strides: Sequence[Sizes],
        kernel_sizes: Sequence[Sizes],
        upsampling: Sequence[str],
        deep_supervision: bool = False,
        **style: Any,
    ) -> None:
        super().__init__()
        topology: JsonDict = {"strides": strides, "kernel_sizes": kernel_sizes}
        encoder_arguments: JsonDict = topology | {"input_channels": input_channels, "style": style | NO_DROPOUT}
        encoder_arguments |= {"filters": filters, "max_filters": max_filters}
        encoders = [
            InceptionResNet(**encoder_arguments) if name == "inception" else ResNet(name, **encoder_arguments)
            for name in backbones
        ]
        self.encoders = nn.ModuleList(encoders)
        build_decoder = partial(Decoder, num_classes=num_classes, filters=decoder_filters, upsampling=upsampling)
        decoders = [build_decoder(encoder.output_channels, style, **topology) for encoder in encoders]
        self.decoder = FusedDecoders(decoders, deep_supervision)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        return self.decoder([encoder(image) for encoder in self.encoders])

    def load_pretrained(self, recipe: Recipe) -> None:
        encoders = [encoder for encoder in self.encoders if isinstance(encoder, Backbone)]
        sources = recipe.pretrained or ()
        load_pretrained(encoders, [encoder.hub_name for encoder in encoders] if "imagenet" in sources else [*sources])

    @classmethod
    def list_backbones(cls, recipe: Recipe) -> list[str]:
        return [str(recipe.encoder)]

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        stages, backbones = planned["n_stages"], cls.list_backbones(recipe)
        if not isinstance(recipe.filters, int):
            raise UserError(f"This network's filters is one number, which scales the encoder ({FULL_WIDTH} in full).")
        if stages > GROUP_COUNT + 1:
            raise UserError(f"depth={stages}: this network has at most {GROUP_COUNT + 1} stages.")
        if recipe.pretrained and (recipe.filters != FULL_WIDTH or recipe.max_filters):
            raise NoPretrainedWeightsError(f"Pretrained weights need filters={FULL_WIDTH} and no max_filters.")
        if recipe.pretrained not in (None, (), ("imagenet",)) and len(recipe.pretrained or ()) != len(backbones):
            raise UserError(f"pretrained needs one name or file for each encoder ({', '.join(backbones)}).")
        base_filters = recipe.decoder_filters or max(MIN_DECODER_FILTERS, recipe.filters // 4)
        return {
            **plan_block_style(planned, recipe),
            "conv_bias": False,
            "backbones": backbones,
            "filters": recipe.filters,
            "max_filters": recipe.max_filters,
            "decoder_filters": [base_filters * 2**level for level in range(stages - 1)],
            "strides": planned["strides"],
            "kernel_sizes": planned["kernel_sizes"],
            "upsampling": expand_upsampling(recipe.get_settings()["upsampling"], stages),
        }


class InceptionResNetUNet(ResNetUNet):
    recipe_keys = ResNetUNet.recipe_keys | {"branches"}
    defaults = ResNetUNet.defaults | {"branches": "both"}

    @classmethod
    def list_backbones(cls, recipe: Recipe) -> list[str]:
        if recipe.branches == "inception" and recipe.encoder != cls.defaults["encoder"]:
            raise UserError("encoder names the ResNet branch, which branches=inception excludes. Remove one of them.")
        resnet = super().list_backbones(recipe)
        return {"both": ["inception", *resnet], "inception": ["inception"], "resnet": resnet}[str(recipe.branches)]
