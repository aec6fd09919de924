"""The reference's and the prediction's binary masks of one region, without the empty space around them."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.dice import build_region_mask
from nnunet_meta.evaluation.labels import LabelValues
from nnunet_meta.utils.memory import check_memory

Mask = NDArray[np.bool_]
PlaneIndices = tuple[NDArray[np.intp], ...]

# From this size, a crop is searched for empty planes. One stray voxel can extend it to the whole image.
MIN_VOXELS_TO_COMPACT = 2**23
# The empty planes kept on each side of a mask. No erosion, dilation or neighborhood search reaches further.
MARGIN_VOXELS = 5
# The two masks, and two temporary arrays of their size.
WORKING_BYTES_PER_VOXEL = 4


class MaskPair(NamedTuple):
    reference: Mask
    prediction: Mask
    spacing: tuple[float, ...]
    plane_indices: PlaneIndices
    """For each axis, the index that each plane had before empty planes were removed."""

    @classmethod
    def from_label_maps(
        cls, reference: NDArray[Any], prediction: NDArray[Any], values: LabelValues, spacing: tuple[float, ...]
    ) -> Self:
        label_maps = reference, prediction
        if reference.size < MIN_VOXELS_TO_COMPACT:
            indices = tuple(np.arange(size) for size in reference.shape)
            masks = [build_region_mask(voxels, values) for voxels in label_maps]
        else:
            indices = _find_occupied_planes(label_maps, values)
            check_memory(WORKING_BYTES_PER_VOXEL * math.prod(map(len, indices)))
            masks = [_gather_mask(voxels, values, indices) for voxels in label_maps]
        return cls(masks[0], masks[1], spacing, indices)

    def crop_to(self, crop: tuple[slice, ...], reference: Mask, prediction: Mask) -> MaskPair:
        """A pair of other masks, which cover the part `crop` of this one."""
        indices = tuple(planes[part] for planes, part in zip(self.plane_indices, crop, strict=True))
        return MaskPair(reference, prediction, self.spacing, indices)


def _find_occupied_planes(label_maps: tuple[NDArray[Any], ...], values: LabelValues) -> PlaneIndices:
    """For each axis, the planes within the margin of a voxel with one of `values`."""
    plane_count, *plane_shape = label_maps[0].shape
    is_occupied, projection = np.zeros(plane_count, bool), np.zeros(plane_shape, bool)
    for voxels in label_maps:
        for index, plane in enumerate(voxels):
            if (mask := build_region_mask(plane, values)).any():
                is_occupied[index] = True
                projection |= mask
    profiles = [is_occupied, *([projection] if projection.ndim == 1 else [projection.any(1), projection.any(0)])]
    window = np.ones(2 * MARGIN_VOXELS + 1)
    return tuple(np.flatnonzero(np.convolve(profile, window)[MARGIN_VOXELS:-MARGIN_VOXELS]) for profile in profiles)


def _gather_mask(voxels: NDArray[Any], values: LabelValues, indices: PlaneIndices) -> Mask:
    """Works plane by plane, so that no temporary array has the size of `voxels`."""
    mask = np.empty([len(planes) for planes in indices], bool)
    for target, source in enumerate(indices[0]):
        plane = build_region_mask(voxels[source], values)
        for axis, planes in enumerate(indices[1:]):
            plane = plane.take(planes, axis) if len(planes) < plane.shape[axis] else plane
        mask[target] = plane
    return mask
