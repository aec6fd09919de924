"""nnU-Net's plain and residual-encoder U-Nets, with a choice of pooling and upsampling.

With default settings they have nnU-Net's layers, weight names and initial weights.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
from dynamic_network_architectures.building_blocks.residual_encoders import ResidualEncoder
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from nnunet_meta.recipe.network import RecipeNetwork
from nnunet_meta.recipe.schema import UNET_KEYS, Recipe, resize_sequence
from nnunet_meta.utils.filesystem import JsonDict

from .arguments import POOL_TYPES, expand_upsampling, plan_block_style, plan_kernel_sizes, plan_stage_filters
from .blocks import build_upsampler, convert_to_channels_last


class _UNet(RecipeNetwork):
    recipe_keys = UNET_KEYS
    can_replay = True

    encoder_class: ClassVar[type[nn.Module]]
    pool_argument: ClassVar[str]
    blocks_argument: ClassVar[str]
    default_block_counts: ClassVar[Sequence[int]]
    default_decoder_conv_count: ClassVar[int]

    def __init__(
        self,
        *,
        num_classes: int,
        n_conv_per_stage_decoder: Sequence[int],
        deep_supervision: bool = False,
        pooling: str = "strided",
        upsampling: str | Sequence[str] = "transposed",
        **encoder_arguments: Any,
    ) -> None:
        super().__init__()
        encoder_arguments[self.pool_argument] = POOL_TYPES[pooling]
        self.encoder = self.encoder_class(return_skips=True, **encoder_arguments)
        self.decoder = UNetDecoder(self.encoder, num_classes, n_conv_per_stage_decoder, deep_supervision)
        conv_op, upsamplers = encoder_arguments["conv_op"], self.decoder.transpconvs
        for index, kind in enumerate(reversed(expand_upsampling(upsampling, encoder_arguments["n_stages"]))):
            if kind != "transposed":
                conv = upsamplers[index]
                upsamplers[index] = build_upsampler(kind, conv_op, conv.in_channels, conv.out_channels, conv.stride)
        # The other norms would change the layout back at each layer.
        if encoder_arguments["norm_op"] in (nn.BatchNorm2d, nn.BatchNorm3d):
            convert_to_channels_last(self)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        logits = self.decoder(self.encoder(image))
        # A softmax over a few channels is slow in channels-last.
        return [part.contiguous() for part in logits] if isinstance(logits, list) else logits.contiguous()

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        stages = planned["n_stages"]
        if cls.blocks_argument in planned:
            encoder, decoder = planned[cls.blocks_argument], planned["n_conv_per_stage_decoder"]
        else:
            encoder, decoder = cls.default_block_counts, [cls.default_decoder_conv_count]
        return {
            **{key: value for key, value in planned.items() if key not in _BLOCK_ARGUMENTS},
            cls.blocks_argument: resize_sequence(encoder, stages),
            "n_conv_per_stage_decoder": resize_sequence(decoder, stages - 1),
            "features_per_stage": plan_stage_filters(planned, recipe),
            "kernel_sizes": plan_kernel_sizes(planned, recipe),
            **plan_block_style(planned, recipe),
            **recipe.model_dump(mode="json", include={"pooling", "upsampling"}, exclude_none=True),
        }


class PlainUNet(_UNet):
    encoder_class = PlainConvEncoder
    pool_argument = "pool"
    blocks_argument = "n_conv_per_stage"
    default_block_counts = (2,)
    default_decoder_conv_count = 2
    initialize = staticmethod(PlainConvUNet.initialize)


class ResEncUNet(_UNet):
    encoder_class = ResidualEncoder
    pool_argument = "pool_type"
    blocks_argument = "n_blocks_per_stage"
    default_block_counts = (1, 3, 4, 6)
    default_decoder_conv_count = 1
    initialize = staticmethod(ResidualEncoderUNet.initialize)


_BLOCK_ARGUMENTS = (PlainUNet.blocks_argument, ResEncUNet.blocks_argument)
