"""Mask boundaries, and the distances between two boundaries."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.mask_pair import MARGIN_VOXELS, Mask, PlaneIndices

Distances = NDArray[np.float64]

# Within this radius, in units of the finest spacing, testing each neighbor is faster than querying a k-d tree.
NEIGHBORHOOD_RADIUS_VOXELS = MARGIN_VOXELS


def extract_face_boundary(mask: Mask) -> Mask:
    """The mask minus its face-connected erosion. Outside the image is background."""
    grid = np.pad(np.ascontiguousarray(mask), 1)
    eroded = grid.copy()
    for stride in grid.strides:
        _erode_along(stride, grid, eroded)
    grid ^= eroded
    return grid[(slice(1, -1),) * mask.ndim]


def extract_in_plane_boundary(mask: Mask) -> Mask:
    """As in the WMH challenge: the mask minus its 3x3 erosion in each slice. Outside the image is foreground."""
    eroded = np.pad(np.ascontiguousarray(mask), 1, constant_values=True)
    for stride in eroded.strides[-2:]:
        _erode_along(stride, eroded.copy(), eroded)
    boundary = mask ^ eroded[(slice(1, -1),) * mask.ndim]
    # Slices that are entirely foreground have no boundary.
    return boundary if boundary.any() else mask


def _erode_along(stride: int, grid: Mask, eroded: Mask) -> None:
    """Flat views are fastest. Shifts that wrap around a row's end fall in the padding."""
    grid, eroded = grid.ravel(), eroded.ravel()
    eroded[stride:] &= grid[:-stride]
    eroded[:-stride] &= grid[stride:]


def compute_directed_distances(
    surfaces: Iterable[Mask], spacing: tuple[float, ...], plane_indices: PlaneIndices
) -> tuple[Distances, Distances]:
    """From each voxel of the first surface to the nearest voxel of the second, and vice versa, in C order.

    If `surfaces` is an iterator, only one of them is in memory at a time.
    """
    radii, shells = _build_shells(spacing)
    shape = tuple(np.add([len(planes) for planes in plane_indices], 2 * radii))
    strides = np.cumprod([1, *shape[:0:-1]])[::-1]
    center = int(radii @ strides)
    shifts = [(distance, (offsets @ strides + center).tolist()) for distance, offsets in shells]

    def find_points(surface: Mask) -> NDArray[np.intp]:
        return np.flatnonzero(np.pad(surface, radii[:, None]))

    points = list(map(find_points, surfaces))

    def convert_to_mm(indices: NDArray[np.intp]) -> Distances:
        axes = zip(plane_indices, np.unravel_index(indices - center, shape), strict=True)
        return np.transpose([planes[index] for planes, index in axes]) * spacing

    def measure_to(target: int) -> Distances:
        grid = np.zeros(math.prod(shape), bool)
        grid[points[target]] = True
        # Relative to the neighborhood's corner, so that each neighbor is a lookup in a shifted view.
        pending = points[1 - target] - center
        distances, positions = np.empty(pending.size), np.arange(pending.size)
        for distance, starts in shifts:
            is_near = grid[starts[0] :].take(pending)
            for start in starts[1:]:
                is_near |= grid[start:].take(pending)
            # A later shell overwrites the entries that remain pending.
            distances[positions] = distance
            remaining = np.flatnonzero(~is_near)
            pending, positions = pending.take(remaining), positions.take(remaining)
            if not pending.size:
                return distances
        distances[positions] = _compute_nearest_distances(
            convert_to_mm(pending + center), convert_to_mm(points[target])
        )
        return distances

    return measure_to(1), measure_to(0)


def _compute_nearest_distances(points: Distances, targets: Distances) -> Distances:
    # The import takes longer than Dice for a whole directory of small cases.
    from scipy.spatial import KDTree

    return KDTree(targets, leafsize=32, balanced_tree=False).query(points)[0]


@lru_cache(maxsize=16)
def _build_shells(spacing: tuple[float, ...]) -> tuple[NDArray[np.intp], list[tuple[float, NDArray[np.intp]]]]:
    """The neighborhood's radius in voxels along each axis, and its offsets grouped by ascending distance."""
    radius = NEIGHBORHOOD_RADIUS_VOXELS * min(spacing)
    radii = np.floor(np.divide(radius, spacing)).astype(np.intp)
    offsets = np.argwhere(np.ones(2 * radii + 1)) - radii
    distances = np.linalg.norm(offsets * spacing, axis=1).round(12)
    return radii, [(distance, offsets[distances == distance]) for distance in np.unique(distances[distances < radius])]
