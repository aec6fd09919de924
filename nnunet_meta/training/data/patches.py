"""Patch extraction that reads only the voxels which a patch needs.

All arrays have three spatial axes: a 2D patch is one slice thick.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from nnunet_meta.training.augmentation.spatial import SpatialParameters, build_sampling_grid, resample_labels
from nnunet_meta.training.data.case_cache import PreprocessedCase

type IndexArray = NDArray[np.int64]

OUTSIDE_LABEL = -1


class CropStack(NamedTuple):
    images: Tensor
    masks: Tensor
    """The label map and, in a cascade, the segmentation of the previous stage."""

    def to(self, device: torch.device) -> CropStack:
        return CropStack(*(tensor.to(device, non_blocking=True) for tensor in self))


class DeviceCases:
    """Cases on a device, flattened and concatenated so that one gather extracts any number of crops."""

    def __init__(self, cases: Mapping[str, PreprocessedCase], device: torch.device) -> None:
        # Index 0 holds the padding values.
        *offsets, voxel_count = accumulate((case.voxel_count for case in cases.values()), initial=1)
        self.offsets, first_case = dict(zip(cases, offsets, strict=True)), next(iter(cases.values()))
        self.images = torch.zeros(first_case.image.shape[0], voxel_count, device=device)
        self.masks = torch.full((first_case.mask_count, voxel_count), OUTSIDE_LABEL, dtype=torch.int16, device=device)
        for offset, case in zip(offsets, cases.values(), strict=True):
            previous_stage = [] if case.previous_stage is None else [case.previous_stage[:]]
            channels = [*case.image[:], *case.mask[:], *previous_stage]
            for destination, channel in zip((*self.images, *self.masks), channels, strict=True):
                destination[offset : offset + channel.size] = torch.from_numpy(channel.ravel())


@dataclass(frozen=True)
class CropWindows:
    """One window of `size` per case. It starts at `origin`, holds the voxels in [`low`, `high`), and is padded."""

    cases: Sequence[PreprocessedCase]
    origin: IndexArray
    low: IndexArray
    high: IndexArray
    flips: NDArray[np.bool_]
    size: Sequence[int]

    def read_crops(self, *, pin_memory: bool) -> CropStack:
        crop_count, first_case = len(self.cases), self.cases[0]
        images = np.zeros((crop_count, first_case.image.shape[0], *self.size), np.float32)
        masks = np.full((crop_count, first_case.mask_count, *self.size), OUTSIDE_LABEL, np.int16)
        bounds = np.stack([self.low, self.high, self.low - self.origin, self.high - self.origin, 1 - 2 * self.flips], 1)
        for index in np.flatnonzero((self.low < self.high).all(axis=1)).tolist():
            low, high, start, stop, steps = bounds[index].tolist()
            case, source, destination = self.cases[index], _build_slices(low, high), _build_slices(start, stop)
            flipped: Any = (index, ..., *(slice(None, None, step) for step in steps))
            images[flipped][destination] = case.image[source]
            masks[flipped][:1][destination] = case.mask[source]
            if case.previous_stage is not None:
                masks[flipped][1:][destination] = case.previous_stage[source[1:]]
        tensors = torch.from_numpy(images), torch.from_numpy(masks)
        return CropStack(*(tensor.pin_memory() if pin_memory else tensor for tensor in tensors))

    def gather_crops(self, source: DeviceCases, case_offsets: IndexArray) -> CropStack:
        """Return the result of `read_crops` on the device. `case_offsets` locate the cases in `source`."""
        shapes, device = np.array([case.image.shape[1:] for case in self.cases]), source.images.device
        offsets = [case_offsets[:, None]]
        for axis, size in enumerate(self.size):
            origin, low, high, flips = (part[:, axis, None] for part in (self.origin, self.low, self.high, self.flips))
            positions = origin + np.where(flips, np.arange(size)[::-1], np.arange(size))
            is_inside, stride = (low <= positions) & (positions < high), shapes[:, axis + 1 :].prod(1, keepdims=True)
            offsets.append(np.where(is_inside, positions * stride, -source.masks.shape[1]))
        start, z, y, x = torch.from_numpy(np.hstack(offsets)).to(device).split([1, *self.size], 1)
        # A position outside the case on any axis makes the sum negative, which selects the padding.
        index = (((start + z)[:, :, None] + y[:, None])[..., None] + x[:, None, None]).clamp_min_(0)
        return CropStack(*(tensor[:, index].transpose(0, 1).contiguous() for tensor in (source.images, source.masks)))


def _build_slices(starts: list[int], stops: list[int]) -> tuple[slice, ...]:
    return (slice(None), *map(slice, starts, stops, strict=True))


class PatchExtractor:
    """Extracts one patch per case: directly if it is not warped, and otherwise by resampling a larger crop."""

    def __init__(
        self,
        cases: Sequence[PreprocessedCase],
        corners: IndexArray,
        initial_patch_size: Sequence[int],
        patch_size: Sequence[int],
        warps: SpatialParameters,
        flips: NDArray[np.bool_],
    ) -> None:
        """Each patch is centered in nnU-Net's enlarged patch of `initial_patch_size`, which starts at its corner."""
        is_warped, ndim = warps.is_warped, warps.shifts.shape[1]
        initial_size, size = np.array(initial_patch_size), np.array(patch_size)
        shapes = np.array([case.image.shape[1:] for case in cases])
        origin = corners + initial_size // 2 - size // 2
        low, high = origin.clip(0, shapes), (origin + size).clip(0, shapes)
        self._direct_windows = CropWindows(
            cases, origin, low, np.where(is_warped[:, None], low, high), flips, patch_size
        )
        self._warped_indices, self._grid_size = np.flatnonzero(is_warped), tuple(patch_size[-ndim:])
        self._source_windows: CropWindows | None = None
        if not is_warped.any():
            return

        warps, axes = warps.select_samples(is_warped), np.s_[:, -ndim:]
        corners, shapes, origin, low, high = (array[is_warped] for array in (corners, shapes, origin, low, high))
        flips = flips[is_warped]
        center = (corners + (initial_size - 1) / 2)[axes] + warps.shifts
        radius = np.matvec(abs(warps.matrices), (size[-ndim:] - 1) / 2 + warps.max_displacements[:, None])
        bounds = corners.clip(0)[axes], np.minimum(corners + initial_size, shapes)[axes]
        low[axes], high[axes] = np.floor(center - radius).clip(*bounds), np.floor(center + radius + 2).clip(*bounds)
        # A one-voxel margin holds the padding values.
        origin[axes] = low[axes] - 1
        source_size = [*patch_size[:-ndim], *((high - origin)[axes].max(axis=0) + 1)]
        # Along the warped axes, the matrices do the mirroring.
        matrices = warps.matrices * np.where(flips[axes], -1, 1)[:, None]
        flips[axes] = False
        self._warps = warps._replace(matrices=matrices, shifts=center - origin[axes])
        warped_cases = [cases[index] for index in self._warped_indices.tolist()]
        self._source_windows = CropWindows(warped_cases, origin, low, high, flips, source_size)

    def read_crops(self, *, pin_memory: bool = False) -> list[CropStack]:
        window_sets = filter(None, (self._direct_windows, self._source_windows))
        return [windows.read_crops(pin_memory=pin_memory) for windows in window_sets]

    def gather_crops(self, source: DeviceCases, case_names: Sequence[str]) -> list[CropStack]:
        offsets = np.array([source.offsets[name] for name in case_names])
        pairs = (self._direct_windows, offsets), (self._source_windows, offsets[self._warped_indices])
        return [windows.gather_crops(source, case_offsets) for windows, case_offsets in pairs if windows]

    def assemble_patches(self, crops: list[CropStack], device: torch.device) -> CropStack:
        """`crops` is the result of `read_crops` or `gather_crops`."""
        patches, *sources = (stack.to(device) for stack in crops)
        for source in sources:
            ndim, indices = len(self._grid_size), torch.from_numpy(self._warped_indices).to(device)
            # For an in-plane warp, the slices become channels.
            images, masks = (tensor.flatten(1, -ndim - 1) for tensor in source)
            grid = build_sampling_grid(self._warps, self._grid_size, images.shape[2:], device)
            patches.images[indices] = grid_sample(images, grid, align_corners=True).view(-1, *patches.images.shape[1:])
            patches.masks[indices] = resample_labels(masks, grid).view(-1, *patches.masks.shape[1:])
        return patches
