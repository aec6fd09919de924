"""Brain masks: the user's own, or else an extraction by thresholding and morphology."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.signal import fftconvolve
from skimage.measure import block_reduce
from skimage.morphology import convex_hull_image

from nnunet_meta.evaluation.regions import label_components
from nnunet_meta.exceptions import UserError
from nnunet_meta.preprocessing.filters import Image, Mask
from nnunet_meta.utils.filesystem import JsonDict

WORKING_SPACING_MM = 2.5
MIN_HEAD_WIDTH_MM, MAX_FIELD_OF_VIEW_MM = 100, 400
# Depths below the skin.
SCALP_DEPTH_MM, INTERIOR_DEPTH_MM = 14, 25
# Relative to the interior's median intensity. Bone and air are darker, and the scalp's fat is brighter.
MIN_TISSUE_RATIO, MAX_TISSUE_RATIO = 0.55, 1.6
# A bridge is tissue that connects the brain to its surroundings.
MAX_BRIDGE_RADIUS_MM, MIN_GYRUS_RADIUS_MM = 5, 3
MAX_GYRUS_LENGTH_MM = 16
CLOSING_RADIUS_MM, MARGIN_MM = 15, 3
# An image counts as skull-stripped if the brain covers more than this fraction of its nonzero voxels.
SKULL_STRIPPED_FRACTION = 0.75


def find_mask_channel(dataset_json: JsonDict) -> int | None:
    """The channel that `dataset.json` names `brain_mask`, in any spelling."""
    names = dataset_json.get("channel_names", {})
    return next((int(key) for key, name in names.items() if re.sub("[^a-z]", "", name.lower()) == "brainmask"), None)


def get_brain_mask(channels: Image, spacing: Sequence[float], mask_channel: int | None) -> Mask:
    if mask_channel is None:
        return extract_brain(channels[0], spacing)
    if not (brain := channels[mask_channel] > 0).any():
        raise UserError(f"A case's brain mask (_{mask_channel:04}) is empty. It must be positive inside the brain.")
    return brain


def extract_brain(image: Image, spacing: Sequence[float]) -> Mask:
    """For an MR volume or slice. It errs toward keeping too much, and keeps all of an image that shows no head."""
    axes = [axis for axis, length in enumerate(image.shape) if length > 1]
    shape, voxel_size = np.array(image.shape)[axes], np.array(spacing)[axes]
    full_mask = np.ones(image.shape, bool)
    if (
        len(axes) < 2
        or sorted(shape * voxel_size)[-2] < MIN_HEAD_WIDTH_MM
        or max(shape * voxel_size) > MAX_FIELD_OF_VIEW_MM
    ):
        return full_mask
    factors = np.maximum(1, np.round(WORKING_SPACING_MM / voxel_size)).astype(int)
    brain = _segment_brain(block_reduce(image.reshape(shape), tuple(factors), np.mean), voxel_size * factors)
    if brain is None:
        return full_mask
    for axis, (length, factor) in enumerate(zip(shape, factors, strict=True)):
        brain = brain.take(np.arange(length) // factor, axis)
    brain, nonzero = brain.reshape(image.shape), image != 0
    # On a skull-stripped image, a second extraction could only lose thin gyri and their lesions.
    return _fill_holes(nonzero) if (brain & nonzero).sum() > SKULL_STRIPPED_FRACTION * nonzero.sum() else brain


def _segment_brain(image: Image, voxel_size: NDArray[np.float64]) -> Mask | None:
    """Erodes the tissue until the skull separates it, keeps the interior components, and dilates them again."""

    def compute_depth(mask: Mask) -> Image:
        return ndimage.distance_transform_edt(mask, voxel_size)

    head = _fill_holes(image > 0.1 * np.percentile(image, 98))
    if head.all() or not (interior := (head_depth := compute_depth(head)) > INTERIOR_DEPTH_MM).any():
        return None
    median_intensity = np.median(image[interior])
    # Below the scalp, a voxel as bright as fat may be a lesion.
    is_fat = (image > MAX_TISSUE_RATIO * median_intensity) & (head_depth < SCALP_DEPTH_MM)
    tissue_depth = compute_depth((image > MIN_TISSUE_RATIO * median_intensity) & ~is_fat)
    components, count = ndimage.label(tissue_depth > MAX_BRIDGE_RADIUS_MM)
    overlap = np.bincount(components[interior & (components > 0)], minlength=count + 1)
    if not overlap.any():
        return None
    core = (overlap >= 0.1 * overlap.max())[components]
    # Gyri are thinner than the bridges, so a geodesic dilation within the tissue restores them.
    iteration_count = round(MAX_GYRUS_LENGTH_MM / min(voxel_size))
    core = ndimage.binary_dilation(core, iterations=iteration_count, mask=tissue_depth > MIN_GYRUS_RADIUS_MM)
    # A slice lacks connections that a volume would show, such as that to a pituitary tumor.
    return _dilate_and_close(convex_hull_image(core) if core.ndim == 2 else core, voxel_size)


def _dilate_and_close(core: Mask, voxel_size: NDArray[np.float64]) -> Mask:
    """Dilates further than it erodes, which closes sulci. Balls this large are fastest as convolutions."""
    dilation_ball = _create_ball(MIN_GYRUS_RADIUS_MM + MARGIN_MM + CLOSING_RADIUS_MM, voxel_size)
    erosion_ball = _create_ball(CLOSING_RADIUS_MM, voxel_size)
    dilated = _fill_holes(fftconvolve(core.astype(np.float32), dilation_ball) > 0.5)
    eroded = fftconvolve(dilated.astype(np.float32), erosion_ball, "same") > erosion_ball.sum() - 0.5
    start = np.array(dilation_ball.shape) // 2
    return eroded[tuple(map(slice, start, start + core.shape, strict=True))]


def _create_ball(radius: float, voxel_size: NDArray[np.float64]) -> Image:
    offsets = np.ix_(*(np.arange(-(radius // size), radius // size + 1) * size for size in voxel_size))
    return np.asarray(sum(offset**2 for offset in offsets) <= radius**2, np.float32)


def _fill_holes(mask: Mask) -> Mask:
    """Slice by slice. Labeling the background is several times as fast as SciPy's `binary_fill_holes`."""
    if mask.ndim == 3:
        return np.stack([_fill_holes(plane) for plane in mask])
    components, _ = label_components(np.pad(~mask, 1, constant_values=True), connectivity=4)
    return components[1:-1, 1:-1] != components[0, 0]
