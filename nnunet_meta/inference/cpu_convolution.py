"""Convolutions with fixed weights on an x86 CPU. Tensors have the shape (batch, *axes, channel).

oneDNN runs near the processor's peak, so only fewer multiplications are faster. Winograd's F(4, 3) (Lavin and Gray
2016) along an outer axis halves them, and leaves six convolutions with one axis fewer. With AVX2, nnU-Net's 3D network
runs a large tile 1.36 times as fast as with torch's layers, and such tiles are nearly all of a large scan's `predict`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

type Convolution = Callable[[Tensor], Tensor]

# The transform pays from this many multiplications per input or output value. It is bound by memory, so AVX-512
# accelerates only the convolution.
MIN_PRODUCTS_PER_VALUE = 420 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 140
# Each of the six convolutions reads its own kernels, which takes this many positions to amortize.
MIN_POSITIONS = 256
VALUES_PER_BAND = 2**18

OUTPUT_TILE_SIZE, INPUT_TILE_SIZE = 4, 6
_create_matrix = partial(torch.tensor, dtype=torch.float32, device="cpu")
# These evaluate polynomials at 0, 1, -1, 2, -2 and infinity, and interpolate their product.
INPUT_TRANSFORM = _create_matrix(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = _create_matrix(
    [
        [1 / 4, 0, 0],
        *([x**power / scale for power in range(3)] for x, scale in ((1, -6), (-1, -6), (2, 24), (-2, 24))),
        [0, 0, 1],
    ]
)
OUTPUT_TRANSFORM = _create_matrix(
    [[*(x**power for x in (0, 1, -1, 2, -2)), power == 3] for power in range(OUTPUT_TILE_SIZE)]
)
# The evaluation point whose product reaches every output with a factor of 1.
BIAS_POINT_INDEX = 1


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _build_direct(weight: Tensor, bias: Tensor | None, stride: Sequence[int], shape: Sequence[int]) -> Convolution:
    """Packs the weights into oneDNN's layout once. torch would do that in every call."""
    if weight.ndim == 3:
        convolve_plane = _build_direct(weight.unsqueeze(2), bias, [1, *stride], [1, *shape])
        return lambda rows: convolve_plane(rows[None])[0]
    geometry = [size // 2 for size in weight.shape[2:]], list(stride), [1] * len(stride), 1
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [shape[0], shape[-1], *shape[1:-1]])

    def convolve(features: Tensor) -> Tensor:
        output = torch.ops.mkldnn._convolution_pointwise(
            features.movedim(-1, 1), packed, bias, *geometry, "none", [], ""
        )
        return output.movedim(1, -1)

    return convolve


def _build_slicewise(weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Convolution:
    convolve_plane = _build_fastest(weight.squeeze(2), bias, [shape[0] * shape[1], *shape[2:]])
    return lambda features: convolve_plane(features.flatten(0, 1)).unflatten(0, features.shape[:2])


def _build_winograd(weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Convolution:
    batch, length, *rest = shape
    outputs, tiles_per_sample = len(weight), math.ceil(length / OUTPUT_TILE_SIZE)
    band_count = math.ceil(batch * tiles_per_sample * math.prod(rest) / (VALUES_PER_BAND * torch.get_num_threads()))
    tiles_per_band = math.ceil(batch * tiles_per_sample / band_count)
    kernels = torch.tensordot(KERNEL_TRANSFORM, weight, ([1], [2]))
    points = [
        _build_fastest(kernel, bias if point == BIAS_POINT_INDEX else None, [tiles_per_band, *rest])
        for point, kernel in enumerate(kernels)
    ]

    @cache
    def get_row_indices(start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The indices of the rows that these tiles read, and which of them are padding."""
        tiles = torch.arange(start, stop)
        row_indices = torch.arange(-1, INPUT_TILE_SIZE - 1)[:, None] + tiles % tiles_per_sample * OUTPUT_TILE_SIZE
        clamped_indices = row_indices.clamp(0, length - 1)
        return (tiles // tiles_per_sample * length + clamped_indices).flatten(), (
            clamped_indices != row_indices
        ).flatten().nonzero()[:, 0]

    def convolve(features: Tensor) -> Tensor:
        rows = features.reshape(len(features) * length, -1)
        output = features.new_empty(len(features), tiles_per_sample * OUTPUT_TILE_SIZE, *rest[:-1], outputs)
        tiles = output.view(len(features) * tiles_per_sample, OUTPUT_TILE_SIZE, -1)
        for start in range(0, len(tiles), tiles_per_band):
            band = tiles[start : start + tiles_per_band]
            sources, padding = get_row_indices(start, start + len(band))
            windows = rows.index_select(0, sources).index_fill_(0, padding, 0)
            spectra = (INPUT_TRANSFORM @ windows.view(INPUT_TILE_SIZE, -1)).view(INPUT_TILE_SIZE, -1, *rest)
            products = torch.stack([point(spectrum) for point, spectrum in zip(points, spectra, strict=True)], dim=1)
            torch.bmm(OUTPUT_TRANSFORM.expand(len(band), -1, -1), products.flatten(2), out=band)
        return output[:, :length].contiguous()

    return convolve


def _build_fastest(weight: Tensor, bias: Tensor | None, shape: Sequence[int]) -> Convolution:
    """For a stride of one."""
    outputs, inputs, *kernel = weight.shape
    if len(kernel) == 3 and kernel[0] == 1:
        return _build_slicewise(weight, bias, shape)
    is_supported = len(kernel) > 1 and kernel[0] == 3
    is_large = math.prod(shape[:-1]) >= OUTPUT_TILE_SIZE * MIN_POSITIONS
    if is_supported and is_large and weight.numel() >= MIN_PRODUCTS_PER_VALUE * (inputs + outputs):
        return _build_winograd(weight, bias, shape)
    return _build_direct(weight, bias, [1] * len(kernel), shape)


class FixedConvolution(nn.Module):
    """Specializes to the shape of its first input. Later inputs may differ only in their batch size."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.layer: nn.Conv2d | nn.Conv3d | None = layer
        self.convolve: Convolution
        self.size: torch.Size

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        if not isinstance(layer, nn.Conv2d | nn.Conv3d):
            return False
        is_centered = (
            layer.padding == tuple(size // 2 for size in layer.kernel_size) and math.prod(layer.kernel_size) % 2
        )
        return bool(is_centered) and layer.padding_mode == "zeros" and {*layer.dilation, layer.groups} == {1}

    def forward(self, features: Tensor) -> Tensor:
        features = features.movedim(1, -1).contiguous()
        if (layer := self.layer) is not None:
            if max(layer.stride) > 1:
                self.convolve = _build_direct(layer.weight, layer.bias, layer.stride, features.shape)
            else:
                self.convolve = _build_fastest(layer.weight, layer.bias, features.shape)
            self.layer, self.size = None, features.shape[1:]
        if features.shape[1:] != self.size:
            raise ValueError(f"This layer is specialized to the shape {self.size}; got {features.shape[1:]}.")
        return self.convolve(features).movedim(-1, 1)


class FixedUpsampling(nn.Module):
    """A transposed convolution whose kernels do not overlap, as one product that keeps the channels last."""

    def __init__(self, layer: nn.ConvTranspose2d | nn.ConvTranspose3d) -> None:
        super().__init__()
        self.stride = layer.stride
        self.weight = layer.weight.movedim(1, -1).flatten(1).T
        self.bias = None if layer.bias is None else layer.bias.repeat(math.prod(layer.stride))

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        if not isinstance(layer, nn.ConvTranspose2d | nn.ConvTranspose3d):
            return False
        is_plain = {*layer.dilation, layer.groups} == {1} and {*layer.padding, *layer.output_padding} == {0}
        return is_plain and layer.kernel_size == layer.stride

    def forward(self, features: Tensor) -> Tensor:
        batch, _, *sizes = features.shape
        cells = linear(features.movedim(1, -1), self.weight, self.bias).view(batch, *sizes, *self.stride, -1)
        axes = range(1, 1 + len(sizes))
        cells = cells.permute(0, *[index for axis in axes for index in (axis, len(sizes) + axis)], -1)
        fine = [size * step for size, step in zip(sizes, self.stride, strict=True)]
        return cells.reshape(batch, *fine, -1).movedim(-1, 1)


class FixedProjection(nn.Module):
    """A pointwise convolution that returns channels-first logits. Transposing them afterwards takes far longer."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        assert layer.bias is not None
        self.weight, self.bias = layer.weight.flatten(1), layer.bias[:, None]

    @staticmethod
    def can_replace(layer: nn.Module) -> bool:
        if not isinstance(layer, nn.Conv2d | nn.Conv3d) or layer.bias is None:
            return False
        return FixedConvolution.can_replace(layer) and {*layer.kernel_size, *layer.stride} == {1}

    def forward(self, features: Tensor) -> Tensor:
        weights = self.weight.expand(len(features), -1, -1)
        return torch.baddbmm(self.bias, weights, features.flatten(2)).unflatten(2, features.shape[2:])
