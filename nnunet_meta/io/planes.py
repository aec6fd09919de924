"""Relates planes in space, such as DICOM frames and contours, to the slices of a volume."""

import numpy as np
import SimpleITK as sitk

from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.scan import Scan

# In slices. Planes that are closer than this are one plane.
PLANE_TOLERANCE = 0.05
# In multiples of the planes' thickness. No plane fits into a smaller gap.
MAX_ADJACENT_GAP = 1.5


def compute_indices(points: Voxels, geometry: Geometry) -> Voxels:
    """The continuous (z, y, x) indices of `points`, whose last axis is (x, y, z) in millimeters."""
    return ((points - geometry.origin) @ np.linalg.inv(_get_steps(geometry)).T)[..., ::-1]


def compute_points(indices: Voxels, geometry: Geometry) -> Voxels:
    """The inverse of `compute_indices`."""
    return indices[..., ::-1] @ _get_steps(geometry).T + geometry.origin


def _get_steps(geometry: Geometry) -> Voxels:
    return np.reshape(geometry.direction, (3, 3)) * geometry.spacing


def sample_plane(image: sitk.Image, plane: Geometry, shape: tuple[int, ...]) -> Voxels:
    """Nearest-neighbor samples on a plane of `shape` (rows, columns). Zero outside `image`."""
    size, interpolator = (*shape[::-1], 1), sitk.sitkNearestNeighbor
    sampled = sitk.Resample(image, size, sitk.Transform(), interpolator, plane.origin, plane.spacing, plane.direction)
    return sitk.GetArrayFromImage(sampled)[0]


def get_slice_offsets(scan: Scan, axis: int = 0) -> Voxels:
    """Where each slice along an array axis was acquired, as a continuous index."""
    if axis or scan.slice_positions is None:
        return np.arange(scan.voxels.shape[axis])
    return compute_indices(scan.slice_positions, scan.geometry)[:, 0]


def assign_planes(
    offsets: Voxels, slice_offsets: Voxels, stated_thickness: float | None = None
) -> dict[int, list[int]]:
    """By slice, the indices into `offsets` of the plane that covers it. Lengths are in slices.

    Files omit empty planes, so a plane covers only its own thickness, and the gap to an adjacent plane.
    """
    order = np.argsort(offsets)
    groups = np.split(order, np.flatnonzero(np.diff(offsets[order]) > PLANE_TOLERANCE) + 1)
    planes = np.array([offsets[group[0]] for group in groups])
    thickness = _estimate_thickness(planes, slice_offsets, stated_thickness)
    # The gap before each plane, and after the last.
    gaps = np.diff(planes, prepend=-np.inf, append=np.inf)
    assignment = {}
    for index, offset in enumerate(slice_offsets):
        distances = np.abs(planes - offset)
        is_between_adjacent = gaps[np.searchsorted(planes, offset)] < MAX_ADJACENT_GAP * thickness
        if is_between_adjacent or distances.min() < thickness / 2 * (1 - 1e-6):
            assignment[index] = groups[distances.argmin()].tolist()
    return assignment


def _estimate_thickness(planes: Voxels, slice_offsets: Voxels, stated_thickness: float | None) -> float:
    gaps = np.diff(planes)
    min_gap = float(gaps.min(initial=np.inf))
    is_on_slices = all(
        np.abs(slice_offsets - plane).min() <= PLANE_TOLERANCE
        for plane in planes
        if slice_offsets[0] <= plane <= slice_offsets[-1]
    )
    if not is_on_slices and np.isclose(gaps, min_gap, rtol=0.01).sum() > 1:
        # The planes are the slices of another series.
        return min_gap
    return max(min(stated_thickness or 0, min_gap), 1 + PLANE_TOLERANCE)
