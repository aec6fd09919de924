"""Surface distances between marching-cubes elements, weighted by area (Nikolov et al. 2018), as in BraTS 2023."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.mask_pair import Mask, MaskPair
from nnunet_meta.evaluation.metrics import is_within_tolerance
from nnunet_meta.evaluation.surface_distance import Distances, compute_directed_distances

FULL_CUBE = 255


def compute_element_metrics(pair: MaskPair, tolerance: float) -> dict[str, float]:
    """Both masks must be 3D and non-empty."""
    area_table = _compute_area_table(pair.spacing)
    (first, first_areas), (second, second_areas) = (
        _extract_elements(mask, area_table) for mask in (pair.reference, pair.prediction)
    )
    corner_indices = tuple(np.append(planes, planes[-1] + 1) for planes in pair.plane_indices)
    forward, backward = compute_directed_distances((first, second), pair.spacing, corner_indices)
    distances, areas = np.concatenate([forward, backward]), np.concatenate([first_areas, second_areas])
    return {
        "hd": float(distances.max()),
        "hd95": max(_compute_percentile_95(forward, first_areas), _compute_percentile_95(backward, second_areas)),
        "assd": float(np.average(distances, weights=areas)),
        "nsd": float(np.average(is_within_tolerance(distances, tolerance), weights=areas)),
    }


def _compute_percentile_95(distances: Distances, areas: NDArray[np.float64]) -> float:
    return float(np.percentile(distances, 95, weights=areas, method="inverted_cdf"))


def _extract_elements(mask: Mask, area_table: NDArray[np.float64]) -> tuple[Mask, NDArray[np.float64]]:
    """The voxel corners that the surface passes, and the area around each."""
    # The bits of a corner's code are its eight voxels. The last axis is the most significant, as in NIfTI's order.
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:-1] * 2 | codes[1:]
    codes = codes[:, :-1] * 4 | codes[:, 1:]
    codes = codes[:, :, :-1] * 16 | codes[:, :, 1:]
    is_surface = (codes != 0) & (codes != FULL_CUBE)
    return is_surface, area_table[codes[is_surface]]


def _compute_area_table(spacing: tuple[float, ...]) -> NDArray[np.float64]:
    """The surface area in mm² by corner code."""
    codes, normals = _triangulate_cubes()
    face_areas = np.prod(spacing) / np.array(spacing[::-1])
    areas = np.bincount(codes, np.linalg.norm(normals * face_areas, axis=1) / 2)
    return np.append(areas, 0)


@cache
def _triangulate_cubes() -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The corner code of each triangle, and its normal in (x, y, z), whose length is twice its area in voxels."""
    from skimage.measure import marching_cubes

    codes, normals = [], []
    for code in range(1, FULL_CUBE):
        # A cube and its complement share the surface that encloses the fewer voxels.
        cube = np.unpackbits(np.uint8(code if code.bit_count() <= 4 else FULL_CUBE - code)).reshape(2, 2, 2)
        vertices, faces, *_ = marching_cubes(cube, 0.5, method="lorensen")
        first, second, third = vertices[faces.T]
        normals.append(np.cross(second - first, third - first))
        codes += [code] * len(faces)
    return np.array(codes), np.concatenate(normals, dtype=np.float64)
