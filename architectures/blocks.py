"""Layers that dynamic-network-architectures lacks.

A `style` holds the keyword arguments that its blocks share: convolution, norm, dropout and activation.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.helper import get_matching_convtransp, get_matching_pool_op
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from nnunet_meta.utils.filesystem import JsonDict

Sizes = Sequence[int]
NO_DROPOUT: JsonDict = {"dropout_op": None, "dropout_op_kwargs": None}


class GroupNorm(nn.GroupNorm):
    """Takes the channels first, as the other norms do, and forms up to eight groups."""

    def __init__(self, channels: int, **options: Any) -> None:
        super().__init__(math.gcd(channels, 8), channels, **options)


class InterpolatedUpsampling(nn.Module):
    """Replaces a transposed convolution. Projecting first gives the same result for less work."""

    def __init__(self, conv_op: type[nn.Module], inputs: int, outputs: int, stride: Sizes) -> None:
        super().__init__()
        self.projection = conv_op(inputs, outputs, 1)
        self.scale = tuple(float(step) for step in stride)
        self.mode = "bilinear" if len(stride) == 2 else "trilinear"

    def forward(self, features: Tensor) -> Tensor:
        return interpolate(self.projection(features), scale_factor=self.scale, mode=self.mode)


class PixelShuffle(nn.Module):
    """Generalizes torch's to 3D and anisotropic strides. Channels that do not fill a cell are padded with zeros."""

    def __init__(self, inputs: int, stride: Sizes) -> None:
        super().__init__()
        self.stride = tuple(stride)
        self.padding = -inputs % math.prod(stride)
        self.output_channels = (inputs + self.padding) // math.prod(stride)

    def forward(self, features: Tensor) -> Tensor:
        axes = len(self.stride)
        if self.padding:
            features = pad(features, [0, 0] * axes + [0, self.padding])
        cells = features.unflatten(1, (self.output_channels, *self.stride))
        cells = cells.permute(0, 1, *[index for axis in range(axes) for index in (2 + axes + axis, 2 + axis)])
        sizes = [size * step for size, step in zip(features.shape[2:], self.stride, strict=True)]
        return cells.reshape(-1, self.output_channels, *sizes)


def build_upsampler(kind: str, conv_op: type[nn.Module], inputs: int, outputs: int, stride: Sizes) -> nn.Module:
    if kind == "interpolation":
        return InterpolatedUpsampling(conv_op, inputs, outputs, stride)
    if kind == "pixel_shuffle":
        shuffle = PixelShuffle(inputs, stride)
        return nn.Sequential(shuffle, conv_op(shuffle.output_channels, outputs, 1))
    return get_matching_convtransp(conv_op)(inputs, outputs, stride, stride)


def build_conv_block(
    style: JsonDict, inputs: int, outputs: int, kernel: int | Sizes, stride: int | Sizes = 1
) -> nn.Module:
    return ConvDropoutNormReLU(
        input_channels=inputs, output_channels=outputs, kernel_size=kernel, stride=stride, **style
    )


def build_overlapping_max_pool(style: JsonDict, stride: Sizes) -> nn.Module:
    """The 3x3 pooling of ImageNet networks, along the downsampled axes."""
    if math.prod(stride) == 1:
        return nn.Identity()
    kernel = [3 if step > 1 else 1 for step in stride]
    return get_matching_pool_op(style["conv_op"], pool_type="max")(kernel, stride, [size // 2 for size in kernel])


def move_dropout_after_activation(module: nn.Module) -> None:
    """nnU-Net drops channels before the norm. The papers drop single values after the activation."""
    for block in list(module.modules()):
        if isinstance(block, ConvDropoutNormReLU) and hasattr(block, "dropout"):
            layers = [layer for layer in block.all_modules if layer is not block.dropout]
            block.dropout = nn.Dropout(block.dropout.p)
            block.all_modules = nn.Sequential(*layers, block.dropout)


def convert_to_channels_last(network: nn.Module) -> None:
    """A convolution passes its kernel's memory layout to its output, and most run faster in channels-last."""
    for layer in network.modules():
        # On AVX2, oneDNN can crash in the gradient of a strided 1x1 convolution in this layout.
        if isinstance(layer, nn.Conv2d | nn.Conv3d) and max(layer.kernel_size) == 1 < max(layer.stride):
            return
    for weight in network.parameters():
        if weight.ndim in (4, 5):
            weight.data = weight.data.to(
                memory_format=torch.channels_last_3d if weight.ndim == 5 else torch.channels_last
            )


INITIAL_FOREGROUND_LOGIT = -4.0


def initialize_background_prior(heads: Iterable[Any]) -> None:
    """From a uniform prior, SGD fits all of a head's ReLU features to the background, and they die on foreground."""
    for head in heads:
        nn.init.constant_(head.bias[1:], INITIAL_FOREGROUND_LOGIT)
