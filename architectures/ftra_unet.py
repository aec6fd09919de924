"""FTra-UNet: a U-Net with a fuzzy block and self-attention at the bottleneck, and a fuzzy output."""

from typing import Any

from torch import Tensor, nn

from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict

from .attention import SelfAttention
from .blocks import initialize_background_prior
from .fuzzy import FuzzyBlock, FuzzyOutput
from .unet import PlainUNet


class FTraUNet(PlainUNet):
    recipe_keys = PlainUNet.recipe_keys | {"heads", "fuzzy"}
    defaults = {"pooling": "max", "activation": "relu", "heads": 8, "fuzzy": "both"}

    @staticmethod
    def initialize(module: nn.Module) -> None:
        PlainUNet.initialize(module)
        if isinstance(module, FTraUNet):
            initialize_background_prior(module.decoder.seg_layers)

    def __init__(self, *, heads: int, fuzzy: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        conv_op, channels = arguments["conv_op"], arguments["features_per_stage"][-1]
        self.fuzzy_block = FuzzyBlock(conv_op, channels) if fuzzy in ("both", "block") else nn.Identity()
        self.attention = SelfAttention(conv_op, channels, heads, arguments["kernel_sizes"][-1])
        self.fuzzy_output = FuzzyOutput(arguments["num_classes"]) if fuzzy in ("both", "output") else nn.Identity()

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        *skips, bottleneck = self.encoder(image)
        logits = self.decoder([*skips, self.attention(self.fuzzy_block(bottleneck))])
        if isinstance(logits, list):
            return [self.fuzzy_output(level) for level in logits]
        return self.fuzzy_output(logits)

    @classmethod
    def plan(cls, planned: JsonDict, recipe: Recipe) -> JsonDict:
        return super().plan(planned, recipe) | {"heads": recipe.heads, "fuzzy": recipe.fuzzy}
