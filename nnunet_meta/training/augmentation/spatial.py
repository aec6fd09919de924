"""Random rotation, scaling, translation and elastic deformation, and resampling of images and label maps by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample

type FloatArray = NDArray[np.float64]

CONTROL_POINTS_PER_AXIS = 8
MIXED_LABELS = -2


class SpatialParameters(NamedTuple):
    """One warp per sample: offset `u` from the patch center maps to `matrix @ (u + displacement(u)) + shift`."""

    matrices: FloatArray
    shifts: FloatArray
    control_points: FloatArray
    max_displacements: FloatArray
    """Of the elastic field along any axis, in voxels."""

    @property
    def is_warped(self) -> NDArray[np.bool_]:
        is_affine = (self.matrices != np.eye(self.shifts.shape[1])).any(axis=(1, 2)) | self.shifts.any(axis=1)
        return is_affine | (self.max_displacements > 0)

    def select_samples(self, is_selected: NDArray[np.bool_]) -> SpatialParameters:
        return SpatialParameters(*(array[is_selected] for array in self))


@dataclass(frozen=True)
class SpatialTransform:
    probability: float = 0
    """Of rotation, scaling and translation, each independently."""
    max_angle: float = 0
    """About each axis, in radians."""
    scale_range: tuple[float, float] = (1, 1)
    max_shift: float = 0
    elastic_probability: float = 0
    max_elastic_fraction: float = 0
    """The maximum displacement, relative to the shortest side of the patch."""

    def sample_parameters(self, sample_count: int, patch_size: Sequence[int], rng: Generator) -> SpatialParameters:
        """`patch_size` lists only the two or three axes to warp."""
        ndim = len(patch_size)
        is_rotated, is_scaled, is_shifted = rng.random((3, sample_count, 1)) < self.probability
        angles = rng.uniform(-self.max_angle, self.max_angle, (sample_count, 3)) * [1, ndim == 3, ndim == 3]
        scales = np.where(is_scaled, rng.uniform(*self.scale_range, (sample_count, 1)), 1)
        is_deformed = rng.random(sample_count) < self.elastic_probability
        control_grid = [CONTROL_POINTS_PER_AXIS * is_deformed.any()] * ndim
        return SpatialParameters(
            matrices=Rotation.from_euler("xyz", angles * is_rotated).as_matrix()[:, -ndim:, -ndim:] * scales[..., None],
            shifts=rng.uniform(-self.max_shift, self.max_shift, (sample_count, ndim)) * is_shifted,
            control_points=rng.standard_normal((sample_count, ndim, *control_grid)),
            max_displacements=rng.uniform(0, self.max_elastic_fraction * min(patch_size), sample_count) * is_deformed,
        )


def compute_displacement_fields(warps: SpatialParameters, patch_size: Sequence[int], device: torch.device) -> Tensor:
    """Return elastic fields in voxels, shaped (sample, axis, *patch_size). Each has zero mean, so it adds no shift."""
    fields = torch.from_numpy(warps.control_points).to(device, torch.float32)
    control_positions = torch.arange(CONTROL_POINTS_PER_AXIS, device=device)[:, None]
    for size in patch_size:
        distances = torch.linspace(0, CONTROL_POINTS_PER_AXIS - 1, size, device=device) - control_positions
        fields = fields.movedim(2, -1) @ torch.softmax(-0.5 * distances**2, 0)
    flat = fields.flatten(2)
    flat -= flat.mean(2, keepdim=True)
    flat *= torch.from_numpy(warps.max_displacements).to(flat)[:, None, None] / flat.abs().amax(2, keepdim=True)
    return flat.view_as(fields)


def build_sampling_grid(
    warps: SpatialParameters, patch_size: Sequence[int], source_size: Sequence[int], device: torch.device
) -> Tensor:
    """For `grid_sample` with `align_corners=True`. `warps.shifts` are relative to the first voxel of the source."""
    ndim, scale = len(patch_size), 2 / (np.array(source_size) - 1)
    matrices = torch.from_numpy(warps.matrices * scale[:, None]).flip(1).to(device, torch.float32)
    grid = torch.from_numpy(warps.shifts * scale - 1).flip(1).to(matrices)
    for axis, size in enumerate(patch_size):
        offsets = matrices[:, :, axis, None] * (torch.arange(size, device=device) - (size - 1) / 2)
        grid = grid[..., None] + offsets.view(-1, ndim, *[1] * axis, size)
    if warps.max_displacements.any():
        grid += (matrices @ compute_displacement_fields(warps, patch_size, device).flatten(2)).view_as(grid)
    return grid.movedim(1, -1)


def resample_labels(labels: Tensor, grid: Tensor) -> Tensor:
    """Select the label with the largest linear interpolation weight, as nnU-Net does, with border padding.

    nnU-Net interpolates one mask per label. Most points lie in a cell whose corners have one label, so only the
    others need a vote, and the cost is independent of the label count.
    """
    cells = labels
    for axis in range(2, labels.ndim):
        lower, upper = (cells.narrow(axis, start, cells.shape[axis] - 1) for start in (0, 1))
        cells = lower.masked_fill(lower != upper, MIXED_LABELS)
    # The cells span the voxel centers, so the same grid addresses them with `align_corners=False`.
    resampled = grid_sample(cells.float(), grid, "nearest", "border", align_corners=False).to(labels.dtype)
    sample, channel, *index = (resampled == MIXED_LABELS).nonzero(as_tuple=True)
    resampled[sample, channel, *index] = _vote_labels(labels, sample * labels.shape[1] + channel, grid[sample, *index])
    return resampled


def _vote_labels(labels: Tensor, map_indices: Tensor, points: Tensor) -> Tensor:
    """`map_indices` index the flattened sample and channel axes of `labels`; `points` are grid coordinates."""
    device, ndim = labels.device, labels.ndim - 2
    max_index = torch.tensor(labels.shape[2:], device=device)[:, None] - 1
    positions = (points.T.flip(0).clamp(-1, 1) + 1) / 2 * max_index
    lower_corners = positions.long().minimum(max_index - 1)
    weights = torch.ones(1, len(points), device=device)
    for fraction in positions - lower_corners:
        weights = (weights[:, None] * torch.stack([1 - fraction, fraction])).flatten(0, 1)
    map_stride, *strides = np.cumprod([1, *labels.shape[:1:-1]])[::-1].tolist()
    corner_offsets = torch.from_numpy(np.array(list(product((0, 1), repeat=ndim))) @ strides).to(device)
    starts = map_indices * map_stride + sum(row * stride for row, stride in zip(lower_corners, strides, strict=True))
    # On a CPU, `torch.eq` is much faster if both inputs and the output have one dtype.
    corner_labels, is_equal = labels.take(starts + corner_offsets[:, None]).float(), torch.empty_like(weights)
    # The nearest corner breaks a tie.
    votes = 1e-6 * weights
    for label, weight in zip(corner_labels, weights, strict=True):
        votes.addcmul_(torch.eq(corner_labels, label, out=is_equal), weight)
    return corner_labels.gather(0, votes.max(0, keepdim=True).indices)[0].to(labels.dtype)
