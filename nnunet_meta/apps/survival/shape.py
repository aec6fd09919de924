"""Size, shape and centroid of one region of a 3D mask, in millimeters.

SimpleITK's label statistics take 3 to 8 times as long, which would dominate `survival features`.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from nnunet_meta.evaluation.regions import label_components

type Region = NDArray[np.bool_]
type Spacing = tuple[float, ...]

# The offsets to a voxel's 26 neighbors, one of each opposite pair.
_DIRECTIONS = np.array([offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)])


class ShapeFeatures(NamedTuple):
    """The defaults are those of an absent region. The field names are column names."""

    volume_ml: float = 0
    surface_mm2: float = 0
    parts: int = 0
    diameter_mm: float = 0
    long_axis_mm: float = 0
    middle_axis_mm: float = 0
    short_axis_mm: float = 0
    sphericity: float = np.nan
    elongation: float = np.nan
    flatness: float = np.nan


def measure_shape(region: Region, spacing: Spacing) -> tuple[ShapeFeatures, NDArray[np.float64]]:
    """Also return the centroid, as an index. `spacing` is in the order of the array's axes."""
    indices = np.array(np.unravel_index(np.flatnonzero(region), region.shape), float)
    if not indices.size:
        return ShapeFeatures(), np.full(3, np.nan)
    volume, surface = indices.shape[1] * float(np.prod(spacing)), _estimate_surface_area(region, spacing)
    # A voxel is a box, whose own variance is 1/12.
    moments = (np.cov(indices, bias=True) + np.eye(3) / 12) * np.outer(spacing, spacing)
    # The axes of the solid ellipsoid that has these moments.
    short, middle, long = (2 * np.sqrt(5 * np.linalg.eigvalsh(moments))).tolist()
    features = ShapeFeatures(
        volume_ml=volume / 1000,
        surface_mm2=surface,
        parts=label_components(region)[1],
        diameter_mm=_compute_diameter(region, spacing),
        long_axis_mm=long,
        middle_axis_mm=middle,
        short_axis_mm=short,
        # The estimated area of a few voxels can be below that of a sphere.
        sphericity=min(1, (36 * np.pi * volume**2) ** (1 / 3) / surface),
        elongation=middle / long,
        flatness=short / long,
    )
    return features, indices.mean(axis=1)


def _estimate_surface_area(region: Region, spacing: Spacing) -> float:
    """Apply Crofton's formula in 13 directions. Counting voxel faces would overestimate a sphere by 50%."""
    padded = np.pad(region, 1)
    flat = padded.ravel()
    crossings = [np.count_nonzero(flat[offset:] != flat[:-offset]) for offset in _DIRECTIONS @ padded.strides]
    return float(_compute_area_per_crossing(spacing) @ crossings)


@lru_cache
def _compute_area_per_crossing(spacing: Spacing) -> NDArray[np.float64]:
    """Weight the directions so that the estimate is independent of orientation, also for anisotropic voxels."""
    lengths, grid = np.linalg.norm(_DIRECTIONS * spacing, axis=1), np.mgrid[-9.5:10, -9.5:10, -9.5:10].reshape(3, -1)
    radii = np.linalg.norm(grid, axis=0)
    normals = (grid / radii).T[radii < 10]
    weights = nnls(np.abs(normals @ (_DIRECTIONS * spacing).T) / lengths, np.ones(len(normals)))[0]
    return 2 * weights / weights.sum() * np.prod(spacing) / lengths


def _compute_diameter(region: Region, spacing: Spacing) -> float:
    """Return the largest distance between voxel centers. A voxel between two others cannot be an endpoint."""
    padded = np.pad(region, 1)
    flat, margin = padded.ravel(), padded.strides[0]
    is_candidate = flat[margin:-margin].copy()
    for step in padded.strides:
        is_candidate &= ~(flat[margin - step : -margin - step] & flat[margin + step : len(flat) - margin + step])
    points = np.transpose(np.unravel_index(np.flatnonzero(is_candidate), padded.shape)) * spacing
    if len(points) > 4:
        # Qhull's joggle option accepts coplanar points too.
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return float(pdist(points).max(initial=0))
