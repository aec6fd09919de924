"""Instance norm and a leaky ReLU as Triton kernels, for channels-last tensors.

Sizes are run-time arguments, so all layers of all networks share a few compiled kernels, which Triton caches on disk.
Importing this module needs Triton.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_TILE_CHANNELS = 32
TILE_SIZE = 4096
# Enough programs to fill the largest GPUs several times, so that the last ones leave little of it idle.
TARGET_PROGRAM_COUNT = 2048
_SIZE_ARGUMENTS = ["voxel_count", "vector_count", "chunk_size"]


@triton.jit  # type: ignore[untyped-decorator]
def _load_pair(pairs: tl.tensor, channels: tl.tensor, channel_count: tl.tensor) -> tl.tuple:
    """Load this program's sample from a tensor with shape (sample, 2, channel)."""
    first = pairs + tl.program_id(2) * 2 * channel_count + channels
    is_valid = channels < channel_count
    return tl.load(first, is_valid, 0.0), tl.load(first + channel_count, is_valid, 0.0)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)  # type: ignore[untyped-decorator]
def _run_pass(
    features: tl.tensor,
    output_gradient: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    feature_sums: tl.tensor,
    gradient_sums: tl.tensor,
    result: tl.tensor,
    eps: float,
    slope: float,
    voxel_count: int,
    vector_count: int,
    chunk_size: int,
    vector_size: tl.constexpr,
    tile_voxels: tl.constexpr,
    tile_channels: tl.constexpr,
    is_backward: tl.constexpr,
    is_reduction: tl.constexpr,
) -> None:
    """One program covers `tile_channels` channels of `chunk_size` voxels of one sample.

    Each direction is a reduction to two sums per channel, and then an elementwise pass that reads those sums.
    """
    # The constant factor lets the compiler vectorize the loads.
    channel_count = vector_count * vector_size
    channels = (tl.program_id(0) * tile_channels + tl.arange(0, tile_channels))[None, :]
    is_channel = channels < channel_count
    if is_backward or not is_reduction:
        total, squares = _load_pair(feature_sums, channels, channel_count)
        mean = total / voxel_count
        inverse_std = tl.rsqrt(tl.maximum(squares / voxel_count - mean * mean, 0.0) + eps)
        scale, shift = tl.load(weight + channels, is_channel, 0.0), tl.load(bias + channels, is_channel, 0.0)
    if is_backward and not is_reduction:
        bias_gradient, weight_gradient = _load_pair(gradient_sums, channels, channel_count)
        gradient_mean, gradient_slope = bias_gradient / voxel_count, weight_gradient / voxel_count
    first_sum = tl.zeros((tile_voxels, tile_channels), tl.float32)
    second_sum = tl.zeros((tile_voxels, tile_channels), tl.float32)
    for tile_start in range(0, chunk_size, tile_voxels):
        voxels = (tl.program_id(1) * chunk_size + tile_start + tl.arange(0, tile_voxels))[:, None]
        index = (tl.program_id(2).to(tl.int64) * voxel_count + voxels) * channel_count + channels
        is_valid = (voxels < voxel_count) & is_channel
        values = tl.load(features + index, is_valid, 0.0).to(tl.float32)
        if is_reduction and not is_backward:
            first_sum += values
            second_sum += values * values
        else:
            normalized = (values - mean) * inverse_std
            affine = normalized * scale + shift
            factor = tl.where(affine > 0, 1.0, slope)
            if is_backward:
                gradient = tl.load(output_gradient + index, is_valid, 0.0).to(tl.float32) * factor
                if is_reduction:
                    first_sum += gradient
                    second_sum += gradient * normalized
                else:
                    residual = gradient - gradient_mean - normalized * gradient_slope
                    tl.store(result + index, residual * scale * inverse_std, is_valid)
            else:
                tl.store(result + index, affine * factor, is_valid)
    if is_reduction:
        first = result + (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)) * 2 * channel_count + channels
        tl.store(first, tl.sum(first_sum, 0)[None, :], is_channel)
        tl.store(first + channel_count, tl.sum(second_sum, 0)[None, :], is_channel)


def to_channels_last(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    # `to` returns a strided view unchanged where the order of its strides fits.
    return tensor.to(dtype=dtype, memory_format=layout).contiguous(memory_format=layout)


def _launch_pass(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    slope: float,
    *,
    is_reduction: bool,
    feature_sums: Tensor | None = None,
    output_gradient: Tensor | None = None,
    gradient_sums: Tensor | None = None,
) -> Tensor:
    """`features` and `output_gradient` are channels-last."""
    sample_count, channel_count = features.shape[:2]
    voxel_count, vector_size = math.prod(features.shape[2:]), math.gcd(channel_count, 8)
    tile_channels = min(MAX_TILE_CHANNELS, 1 << (channel_count - 1).bit_length())
    tile_voxels, column_count = TILE_SIZE // tile_channels, math.ceil(channel_count / tile_channels)
    tile_count = math.ceil(voxel_count / tile_voxels) * column_count * sample_count
    chunk_size = math.ceil(tile_count / TARGET_PROGRAM_COUNT) * tile_voxels
    chunk_count = math.ceil(voxel_count / chunk_size)
    if is_reduction:
        result = features.new_empty(chunk_count, sample_count, 2, channel_count, dtype=torch.float32)
    else:
        result = torch.empty_like(features)
    _run_pass[column_count, chunk_count, sample_count](
        *(features, output_gradient, weight, bias, feature_sums, gradient_sums, result, eps, slope),
        *(voxel_count, channel_count // vector_size, chunk_size, vector_size, tile_voxels, tile_channels),
        is_backward=output_gradient is not None,
        is_reduction=is_reduction,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return result.sum(0) if is_reduction else result


class InstanceNormActivation(torch.autograd.Function):
    """The norm cancels `conv_bias`, so `features` come without it and its gradient is zero."""

    @staticmethod
    def forward(
        context: Any, features: Tensor, weight: Tensor, bias: Tensor, conv_bias: Tensor | None, eps: float, slope: float
    ) -> Tensor:
        features = to_channels_last(features)
        sums = _launch_pass(features, weight, bias, eps, slope, is_reduction=True)
        context.save_for_backward(features, weight, bias, sums)
        context.eps, context.slope, context.has_conv_bias = eps, slope, conv_bias is not None
        return _launch_pass(features, weight, bias, eps, slope, is_reduction=False, feature_sums=sums)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, feature_sums = context.saved_tensors
        arguments = features, weight, bias, context.eps, context.slope
        inputs = {"feature_sums": feature_sums, "output_gradient": to_channels_last(gradient)}
        sums = _launch_pass(*arguments, is_reduction=True, **inputs)
        feature_gradient = _launch_pass(*arguments, is_reduction=False, gradient_sums=sums, **inputs)
        total = sums.sum(0)
        conv_bias_gradient = torch.zeros_like(bias) if context.has_conv_bias else None
        return feature_gradient, total[1], total[0], conv_bias_gradient, None, None
