"""ResNet encoders (He et al. 2016), with the stride on the 3x3 convolution as in timm and torchvision."""

import math
import re
from collections import OrderedDict
from typing import Any

from dynamic_network_architectures.building_blocks.helper import get_matching_pool_op
from dynamic_network_architectures.building_blocks.residual import BasicBlockD, BottleneckD
from torch import nn

from .backbone import Backbone, LayerFactory
from .blocks import build_conv_block, build_overlapping_max_pool

BLOCK_COUNTS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}
BOTTLENECK_VARIANTS = {"resnet50", "resnet101"}
TIMM_NAME_PATTERNS = (
    (r"^groups\.\d\.", ""),
    (r"skip\.\d\.conv$", "downsample.0"),
    (r"skip\.\d\.norm$", "downsample.1"),
    (r"conv(\d)\.conv$", r"conv\1"),
    (r"conv(\d)\.norm$", r"bn\1"),
)


class ResNet(Backbone):
    norm_eps = 1e-5

    def __init__(self, variant: str, **arguments: Any) -> None:
        self.variant, self.hub_name = variant, f"timm/{variant}.a1_in1k"
        super().__init__(**arguments)

    def build_group(self, index: int, factory: LayerFactory, inputs: int) -> tuple[nn.Module, int]:
        if index == 0:
            stem = factory.build_conv(inputs, 64, 7, strided=True)
            return nn.Sequential(OrderedDict(conv1=stem)), factory.scale_width(64)
        blocks: list[Any] = []
        for position in range(BLOCK_COUNTS[self.variant][index - 1]):
            # The first layer downsamples by pooling, and the others in their first block.
            blocks.append(self._build_block(factory, inputs, 32 * 2**index, strided=position == 0 and index > 1))
            inputs = blocks[-1].output_channels
        layers = {"maxpool": build_overlapping_max_pool(factory.style, factory.stride)} if index == 1 else {}
        return nn.Sequential(OrderedDict(layers | {f"layer{index}": nn.Sequential(*blocks)})), inputs

    def _build_block(self, factory: LayerFactory, inputs: int, width: int, *, strided: bool) -> nn.Module:
        stride = factory.stride if strided else [1] * len(factory.stride)
        shared = factory.style | {"input_channels": inputs, "kernel_size": factory.get_kernel_size(3), "stride": stride}
        if self.variant in BOTTLENECK_VARIANTS:
            outputs = factory.scale_width(4 * width)
            block = BottleneckD(bottleneck_channels=factory.scale_width(width), output_channels=outputs, **shared)
        else:
            outputs = factory.scale_width(width)
            block = BasicBlockD(output_channels=outputs, **shared)
        if math.prod(stride) > 1:
            # These blocks would average first, as ResNet-D does, which the published weights do not expect.
            # Subsampling before the convolution equals a stride, and allows the channels-last layout.
            subsample = get_matching_pool_op(factory.style["conv_op"], pool_type="avg")(1, stride)
            projection = build_conv_block(factory.style | {"nonlin": None}, inputs, outputs, 1)
            block.skip = nn.Sequential(subsample, projection)
        return block

    def get_timm_name(self, name: str) -> str:
        for pattern, replacement in TIMM_NAME_PATTERNS:
            name = re.sub(pattern, replacement, name)
        return name
