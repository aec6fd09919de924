"""DOGHNN's candidate lesions: the voxels above mean + k SD of the brain, after a morphological opening."""

from collections.abc import Mapping

import cc3d
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.morphology import disk

from nnunet_meta.apps.lesions.interface import MAX_FACTOR
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.dice import average_by_patient
from nnunet_meta.evaluation.regions import compute_crop, find_bounding_boxes, label_components
from nnunet_meta.io.orientation import RAS, permute_axis_values, reorient_array
from nnunet_meta.io.scan import Scan, get_scan_orientation, reorient_scan
from nnunet_meta.preprocessing.brain_extraction import extract_brain
from nnunet_meta.preprocessing.filters import Image, Mask, apply_median_filter
from nnunet_meta.preprocessing.intensity import normalize_zscore
from nnunet_meta.samplers.optimize import maximize_objective

ZSCORE_PERCENTILES, MEDIAN_SIZE = (2, 95), 3
FACTORS = np.linspace(0, MAX_FACTOR, 601)
TRIAL_COUNT = 100
CUBIC_MM_PER_ML = 1000


def compute_prominence(scan: Scan, brain: Mask | None, opening_radius: int) -> Image:
    """Return, for each voxel, the factor k up to which it is a candidate.

    A grayscale opening commutes with thresholding, so one pass serves every k.
    """
    # In RAS, as the brain extraction's blocks and an isotropic scan's slices depend on the axis order.
    stored = get_scan_orientation(scan) or RAS
    spacing = permute_axis_values(scan.geometry.spacing[::-1], stored, RAS)
    # The filters work within the acquired slices.
    slice_axis = int(np.argmax(spacing))
    image = np.nan_to_num(reorient_array(scan.voxels, stored, RAS).astype(np.float32, order="C"), posinf=0, neginf=0)
    brain = extract_brain(image, spacing) if brain is None else np.ascontiguousarray(reorient_array(brain, stored, RAS))
    prominence = np.zeros_like(image)
    crop = compute_crop([find_bounding_boxes(brain.view(np.uint8))[1]])
    image, target = (np.moveaxis(volume[crop], slice_axis, 0) for volume in (image, prominence))
    brain = np.moveaxis(brain[crop], slice_axis, 0)
    filtered = apply_median_filter(normalize_zscore(image, brain, ZSCORE_PERCENTILES) * brain, MEDIAN_SIZE) * brain
    target[...] = ndimage.grey_opening(filtered, footprint=disk(opening_radius)[None])
    return np.ascontiguousarray(reorient_array(prominence, RAS, stored))


def compute_dice_curve(prominence: Image, reference: Mask) -> NDArray[np.float64]:
    """Return one case's Dice at each of `FACTORS`, and NaN where both masks are empty."""

    def count_above(values: Image) -> NDArray[np.intp]:
        ordered = np.sort(values[values > 0])
        return len(ordered) - np.searchsorted(ordered, FACTORS.astype(np.float32), "right")

    total = count_above(prominence) + reference.sum()
    return np.where(total > 0, 2 * count_above(prominence[reference]) / np.maximum(total, 1), np.nan)


def tune_factor(curves: Mapping[str, NDArray[np.float64]], patients: Patients | None) -> tuple[float, float]:
    """Maximize the mean Dice by patient with a particle swarm. Return the factor and its Dice."""

    def find_index(factor: float) -> int:
        return int(abs(FACTORS - factor).argmin())

    def compute_mean_dice(point: list[float]) -> float:
        index = find_index(point[0])
        return average_by_patient({case: curve[index] for case, curve in curves.items()}, patients)

    best = maximize_objective(compute_mean_dice, [(0, MAX_FACTOR)], sampler="pso", trial_count=TRIAL_COUNT, seed=0)
    return round(float(FACTORS[find_index(best[0])]), 2), compute_mean_dice(best)


def list_lesions(mask: Scan) -> list[dict[str, float]]:
    """Return the 26-connected components, largest first, with their volume and their centroid in LPS coordinates."""
    # Voxel order breaks ties in volume, so it must not depend on the file's orientation.
    mask = reorient_scan(mask, RAS)
    statistics = cc3d.statistics(label_components(mask.voxels > 0)[0], no_slice_conversion=True)
    spacing, origin, direction = mask.geometry
    volumes = statistics["voxel_counts"][1:] * float(np.prod(spacing)) / CUBIC_MM_PER_ML
    centroids = origin + (statistics["centroids"][1:, ::-1] * spacing) @ np.reshape(direction, (3, 3)).T
    return [
        {"lesion": rank, "ml": round(float(volumes[index]), 6)}
        | {f"{axis}_mm": round(float(value), 1) for axis, value in zip("xyz", centroids[index], strict=True)}
        for rank, index in enumerate(np.argsort(-volumes, kind="stable"), start=1)
    ]
