"""A convolution of linearly upsampled features, computed without upsampling them.

Mixing channels commutes with interpolation. So each tap of the kernel mixes the coarse features, and one
matrix for each axis then interpolates, shifts and sums the taps. The zero padding lies in those matrices.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad


def _build_interpolation_matrix(size: int, factor: int, taps: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Row `fine` and column `(tap, coarse)` hold the weight of that coarse value in that output through that tap."""
    fine = torch.arange(size * factor, device=device)
    position = ((fine + 0.5) / factor - 0.5).clamp(0, size - 1)
    interpolation = (1 - (position[:, None] - torch.arange(size, device=device)).abs()).clamp_min(0)
    padded = pad(interpolation, (0, 0, taps // 2, taps // 2))
    return torch.cat([padded[tap : tap + size * factor] for tap in range(taps)], dim=1).to(dtype)


# On a GPU, launching those few operations takes longer than the matrix product itself.
# A matrix first built in inference mode must also be usable in a training step.
_get_cached_interpolation_matrix = lru_cache(torch.inference_mode(False)(_build_interpolation_matrix))


def convolve_upsampled(features: Tensor, weight: Tensor, factors: tuple[int, ...]) -> Tensor:
    """Equals `conv(interpolate(features, factors), weight, padding="same")`. The result is channels-last."""
    is_tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    get_matrix = _build_interpolation_matrix if is_tracing else _get_cached_interpolation_matrix
    batch, _, *sizes = features.shape
    outputs, inputs, *kernel = weight.shape
    # (batch, *sizes, *kernel, outputs)
    values = features.movedim(1, -1) @ weight.movedim(0, -1).reshape(inputs, -1)
    for axis in reversed(range(len(sizes))):
        size, taps = sizes[axis], kernel[axis]
        later_sizes = [size * factor for size, factor in zip(sizes[axis + 1 :], factors[axis + 1 :], strict=True)]
        values = values.reshape(batch, *sizes[: axis + 1], *kernel[: axis + 1], *later_sizes, outputs)
        # Bring this axis behind its taps, so that one product sums over both.
        values = values.movedim(1 + axis, 2 + 2 * axis).flatten(3 + 2 * axis)
        values = values.reshape(-1, taps * size, values.shape[-1])
        matrix = get_matrix(size, factors[axis], taps, values.device, values.dtype)
        values = torch.bmm(matrix.expand(values.shape[0], -1, -1), values)
    fine = [size * factor for size, factor in zip(sizes, factors, strict=True)]
    return values.view(batch, *fine, outputs).movedim(-1, 1)
