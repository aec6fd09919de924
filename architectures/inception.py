"""The Inception-ResNet-v2 encoder (Szegedy et al. 2017). Its layers are padded, so that scales halve exactly."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from dynamic_network_architectures.building_blocks.helper import get_matching_pool_op
from torch import Tensor, nn
from torch.nn.functional import pad

from .backbone import Backbone, LayerFactory
from .blocks import build_overlapping_max_pool

# A branch is a sequence of convolutions, each as (filters, kernel height[, kernel width]).
BranchSpec = Sequence[tuple[int, ...]]
MIXED = ([(96, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)])
REDUCTION_A = ([(384, 3)], [(256, 1), (256, 3), (384, 3)])
REDUCTION_B = ([(256, 1), (384, 3)], [(256, 1), (288, 3)], [(256, 1), (288, 3), (320, 3)])


class ResidualSpec(NamedTuple):
    specs: Sequence[BranchSpec]
    repeats: int
    scale: float


BLOCK_A = ResidualSpec(([(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)]), 10, 0.17)
BLOCK_B = ResidualSpec(([(192, 1)], [(128, 1), (160, 1, 7), (192, 7, 1)]), 20, 0.1)
BLOCK_C = ResidualSpec(([(192, 1)], [(192, 1), (224, 1, 3), (256, 3, 1)]), 9, 0.2)


class LocalMean(nn.Module):
    """Average pooling that excludes the padding. torch's rejects a 3D map that is smaller than the window."""

    def __init__(self, factory: LayerFactory) -> None:
        super().__init__()
        self.pool = get_matching_pool_op(factory.style["conv_op"], pool_type="avg")(factory.get_kernel_size(3), 1)
        self.padding = [size // 2 for size in reversed(factory.get_kernel_size(3)) for _ in range(2)]

    def forward(self, features: Tensor) -> Tensor:
        mask = torch.ones_like(features[:1, :1])
        return self.pool(pad(features, self.padding)) / self.pool(pad(mask, self.padding))


class Branches(nn.Module):
    """Runs parallel branches and concatenates their channels."""

    def __init__(
        self, factory: LayerFactory, inputs: int, specs: Sequence[BranchSpec], *, strided: bool = False
    ) -> None:
        super().__init__()
        self.branches, self.output_channels = nn.ModuleList(), 0
        for spec in specs:
            layers, channels = [], inputs
            for position, (filters, *kernel) in enumerate(spec, start=1):
                is_last = position == len(spec)
                layers.append(factory.build_conv(channels, filters, *kernel, strided=strided and is_last))
                channels = factory.scale_width(filters)
            self.add_branch(nn.Sequential(*layers) if len(layers) > 1 else layers[0], channels)
        if strided:
            self.add_branch(build_overlapping_max_pool(factory.style, factory.stride), inputs)

    def add_branch(self, branch: nn.Module, channels: int) -> None:
        self.branches.append(branch)
        self.output_channels += channels

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self.branches], dim=1)


class ResidualBranches(Branches):
    def __init__(self, factory: LayerFactory, channels: int, block: ResidualSpec, *, activated: bool) -> None:
        super().__init__(factory, channels, block.specs)
        self.scale = block.scale
        self.conv2d = factory.style["conv_op"](self.output_channels, channels, 1)
        self.nonlin = factory.style["nonlin"](**factory.style["nonlin_kwargs"]) if activated else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return self.nonlin(features.add(self.conv2d(super().forward(features)), alpha=self.scale))


def _build_residual_blocks(factory: LayerFactory, channels: int, block: ResidualSpec) -> nn.Module:
    blocks = [ResidualBranches(factory, channels, block, activated=True) for _ in range(block.repeats)]
    return nn.Sequential(*blocks)


class InceptionResNet(Backbone):
    hub_name = "timm/inception_resnet_v2.tf_in1k"
    norm_eps = 1e-3

    def build_group(self, index: int, factory: LayerFactory, inputs: int) -> tuple[nn.Module, int]:
        layers: dict[str, Any] = {}
        if index == 0:
            layers["conv2d_1a"] = factory.build_conv(inputs, 32, 3, strided=True)
            layers["conv2d_2a"] = factory.build_conv(factory.scale_width(32), 32, 3)
            layers["conv2d_2b"] = factory.build_conv(factory.scale_width(32), 64, 3)
            outputs = factory.scale_width(64)
        elif index == 1:
            layers["maxpool_3a"] = build_overlapping_max_pool(factory.style, factory.stride)
            layers["conv2d_3b"] = factory.build_conv(inputs, 80, 1)
            layers["conv2d_4a"] = factory.build_conv(factory.scale_width(80), 192, 3)
            outputs = factory.scale_width(192)
        elif index == 2:
            layers["maxpool_5a"] = build_overlapping_max_pool(factory.style, factory.stride)
            layers["mixed_5b"] = mixed = Branches(factory, inputs, MIXED)
            pooling = nn.Sequential(LocalMean(factory), factory.build_conv(inputs, 64, 1))
            mixed.add_branch(pooling, factory.scale_width(64))
            outputs = mixed.output_channels
            layers["repeat"] = _build_residual_blocks(factory, outputs, BLOCK_A)
        elif index == 3:
            layers["mixed_6a"] = mixed = Branches(factory, inputs, REDUCTION_A, strided=True)
            outputs = mixed.output_channels
            layers["repeat_1"] = _build_residual_blocks(factory, outputs, BLOCK_B)
        else:
            layers["mixed_7a"] = mixed = Branches(factory, inputs, REDUCTION_B, strided=True)
            layers["repeat_2"] = _build_residual_blocks(factory, mixed.output_channels, BLOCK_C)
            layers["block8"] = ResidualBranches(
                factory, mixed.output_channels, BLOCK_C._replace(scale=1), activated=False
            )
            layers["conv2d_7b"] = factory.build_conv(mixed.output_channels, 1536, 1)
            outputs = factory.scale_width(1536)
        return nn.Sequential(OrderedDict(layers)), outputs

    def get_timm_name(self, name: str) -> str:
        return re.sub(r"^groups\.\d\.", "", name).replace("branches.", "branch").replace(".norm", ".bn")
