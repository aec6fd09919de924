"""An ImageNet classifier's layout as an encoder, on nnU-Net's strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from nnunet_meta.utils.filesystem import JsonDict

from .blocks import Sizes, build_conv_block

FULL_WIDTH = 64
GROUP_COUNT = 5


@dataclass(frozen=True)
class LayerFactory:
    """Builds the layers at one of a classifier's five resolutions."""

    style: JsonDict
    stride: Sizes
    planned_kernel: Sizes
    filters: int
    max_filters: int | None

    def scale_width(self, full_width: int) -> int:
        scaled = max(1, round(full_width * self.filters / FULL_WIDTH))
        return min(scaled, self.max_filters or scaled)

    def get_kernel_size(self, height: int, width: int | None = None) -> list[int]:
        """In 3D a kernel spans up to three slices. An axis with thick slices keeps 1."""
        sizes = [min(height, 3), height, width or height][-len(self.stride) :]
        return [size if planned > 1 else 1 for size, planned in zip(sizes, self.planned_kernel, strict=True)]

    def build_conv(self, inputs: int, full_width: int, *kernel: int, strided: bool = False) -> nn.Module:
        return build_conv_block(
            self.style,
            inputs,
            self.scale_width(full_width),
            self.get_kernel_size(*kernel),
            self.stride if strided else 1,
        )


class Backbone(nn.Module):
    """Returns the image and then the features at each further stage of the plans.

    If the plans have fewer than six stages, the last groups keep the coarsest one's resolution.
    """

    hub_name: str
    """The Hugging Face model that holds its ImageNet weights."""
    norm_eps: ClassVar[float]

    def __init__(
        self,
        *,
        input_channels: int,
        strides: Sequence[Sizes],
        kernel_sizes: Sequence[Sizes],
        filters: int,
        max_filters: int | None,
        style: JsonDict,
    ) -> None:
        super().__init__()
        style = style | {"norm_op_kwargs": {**style["norm_op_kwargs"], "eps": self.norm_eps}}
        self.stage_count = len(strides)
        groups, channels = [], [input_channels]
        for index in range(GROUP_COUNT):
            stride = strides[index + 1] if index + 1 < self.stage_count else [1] * len(strides[0])
            factory = LayerFactory(
                style, stride, kernel_sizes[min(index + 1, self.stage_count - 1)], filters, max_filters
            )
            layers, outputs = self.build_group(index, factory, channels[-1])
            groups.append(layers)
            channels.append(outputs)
        self.groups = nn.ModuleList(groups)
        self.output_channels = [*channels[: self.stage_count - 1], channels[-1]]

    def build_group(self, index: int, factory: LayerFactory, inputs: int) -> tuple[nn.Module, int]:
        """The layers of group `index`, and their output channel count."""
        raise NotImplementedError

    def get_timm_name(self, name: str) -> str:
        """timm's name for the convolution or norm `name`."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> list[Tensor]:
        features = [image]
        for group in self.groups:
            features.append(group(features[-1]))
        return [*features[: self.stage_count - 1], features[-1]]
