"""Intensity transforms.

Each function takes `rows`, a stack of single channels that it may overwrite, and the magnitudes of each row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

type Magnitudes = NDArray[np.float64]

EPSILON = 1e-7


class IntensityParameters(NamedTuple):
    row_indices: NDArray[np.intp]
    """Into the flattened sample and channel axes."""
    magnitudes: Magnitudes


@dataclass(frozen=True)
class IntensityTransform:
    apply: Callable[[Tensor, Magnitudes], Tensor]
    probability: float
    magnitude_range: tuple[float, float]
    channel_probability: float = 1
    varies_by: Literal["sample", "channel", "axis"] = "channel"
    is_balanced: bool = False
    """If true, the median magnitude is 1 and not the middle of `magnitude_range`."""

    def sample_parameters(
        self, sample_count: int, channel_count: int, ndim: int, rng: Generator
    ) -> IntensityParameters:
        is_sample_selected = rng.random((sample_count, 1)) < self.probability
        is_channel_selected = rng.random((sample_count, channel_count)) < self.channel_probability
        row_indices = np.flatnonzero(is_sample_selected & is_channel_selected)
        quantiles = rng.random((sample_count * channel_count, ndim if self.varies_by == "axis" else 1))
        quantiles = quantiles[row_indices // channel_count if self.varies_by == "sample" else row_indices]
        low, high = self.magnitude_range
        median = 1 if self.is_balanced else (low + high) / 2
        return IntensityParameters(row_indices, np.interp(quantiles, [0, 0.5, 1], [low, median, high]))


def _broadcast_to_rows(magnitudes: Magnitudes, rows: Tensor) -> Tensor:
    return torch.from_numpy(magnitudes).to(rows).view(-1, *[1] * (rows.ndim - 1))


def _reduce_rows(reduction: Callable[..., Tensor], rows: Tensor) -> Tensor:
    return reduction(rows, list(range(1, rows.ndim)), keepdim=True)


def _center_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the mean of each row in place. Return the means, and the L2 norms of the centered rows."""
    mean = _reduce_rows(torch.mean, rows)
    # On a CPU, `std` is several times slower, and `norm` loses precision on a million voxels.
    return mean, _reduce_rows(torch.sum, rows.sub_(mean).square()).sqrt_()


def add_noise(rows: Tensor, standard_deviations: Magnitudes) -> Tensor:
    return rows.addcmul_(torch.randn_like(rows), _broadcast_to_rows(standard_deviations, rows))


def scale_intensity(rows: Tensor, factors: Magnitudes) -> Tensor:
    return rows.mul_(_broadcast_to_rows(factors, rows))


def shift_intensity(rows: Tensor, offsets: Magnitudes) -> Tensor:
    return rows.add_(_broadcast_to_rows(offsets, rows))


def adjust_contrast(rows: Tensor, factors: Magnitudes) -> Tensor:
    low, high, mean = (_reduce_rows(reduction, rows) for reduction in (torch.amin, torch.amax, torch.mean))
    return scale_intensity(rows.sub_(mean), factors).add_(mean).clamp_min_(low).clamp_max_(high)


def adjust_gamma(rows: Tensor, exponents: Magnitudes) -> Tensor:
    """Preserves the mean and the standard deviation."""
    mean, norm = _center_rows(rows)
    low, high = _reduce_rows(torch.amin, rows), _reduce_rows(torch.amax, rows)
    rows.sub_(low).div_((high - low).clamp_min(EPSILON)).clamp_min_(EPSILON**2)
    # On a CPU, `pow` is slower than `log` and `exp` together.
    scale_intensity(rows.log_(), exponents).exp_()
    return rows.mul_(norm / _center_rows(rows)[1].clamp_min(EPSILON)).add_(mean)


def adjust_inverted_gamma(rows: Tensor, exponents: Magnitudes) -> Tensor:
    return adjust_gamma(rows.neg_(), exponents).neg_()


def apply_gaussian_blur(rows: Tensor, sigmas: Magnitudes) -> Tensor:
    """Separable, with nnU-Net's kernel radius and reflection padding."""
    for axis, sigma in enumerate(sigmas.T, start=1):
        radii = (3 * sigma + 0.25).astype(int)
        max_radius, size = int(radii.max()), rows.shape[axis]
        offsets = np.arange(-max_radius, max_radius + 1)[:, None]
        kernels = np.exp(-0.5 * (offsets / sigma) ** 2) * (abs(offsets) <= radii)
        weights = _broadcast_to_rows(kernels / kernels.sum(0), rows).unflatten(0, kernels.shape)
        indices = torch.from_numpy(np.pad(np.arange(size), max_radius, mode="reflect")).to(rows.device)
        before, after = rows.index_select(axis, indices[:max_radius]), rows.index_select(axis, indices[-max_radius:])
        padded = torch.cat([before, rows, after], axis)
        rows.zero_()
        for start, weight in enumerate(weights):
            rows.addcmul_(padded.narrow(axis, start, size), weight)
    return rows


def simulate_low_resolution(rows: Tensor, scales: Magnitudes, *, axis_count: int) -> Tensor:
    """Along the last `axis_count` axes. The size differs by row, so batching would not beat nnU-Net's loop."""
    axis_scales = np.where(np.arange(rows.ndim - 1, 0, -1) <= axis_count, scales, 1)
    transform = SimulateLowResolutionTransform(1, synchronize_channels=False, synchronize_axes=True, ignore_axes=None)
    return transform.apply({"image": rows}, apply_to_channel=range(len(rows)), scales=axis_scales)["image"]
