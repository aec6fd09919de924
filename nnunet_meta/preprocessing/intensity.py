"""A recipe's intensity steps for one channel. Statistics come from `region`, and voxels outside it become 0."""

from collections.abc import Sequence

import numpy as np

from nnunet_meta.preprocessing import filters
from nnunet_meta.preprocessing.filters import Image, Mask
from nnunet_meta.recipe.preprocessing import PreprocessingSteps

EPSILON = 1e-8
ALL_PERCENTILES = (0, 100)


def normalize_zscore(image: Image, region: Mask, percentiles: Sequence[float]) -> Image:
    """Uses the mean and standard deviation of the voxels between two percentiles, which are robust to lesions."""
    if not (values := image[region]).size:
        return np.zeros_like(image)
    low, high = np.percentile(values, percentiles, method="nearest")
    inliers = values[(values >= low) & (values <= high)]
    # If one value, such as the background, fills the range, only all voxels have a deviation.
    return (image - inliers.mean()) / max(float((inliers if low < high else values).std()), EPSILON)


def normalize_min_max(image: Image, region: Mask, *, by_slice: bool) -> Image:
    """From 0 at the darkest voxel to 1 at the brightest."""
    axes = (1, 2) if by_slice else None
    low = np.where(region, image, image.max()).min(axes, keepdims=True)
    high = np.where(region, image, image.min()).max(axes, keepdims=True)
    return (image - low) / np.where(high > low, high - low, 1)


def replaces_normalization(steps: PreprocessingSteps) -> bool:
    """`stretch` has its bounds in standard deviations, so it needs z-scores whatever nnU-Net planned."""
    return bool(steps.zscore or steps.stretch)


def apply_steps(image: Image, region: Mask, steps: PreprocessingSteps) -> Image:
    """`image` is raw if the steps replace nnU-Net's normalization, else normalized."""
    if replaces_normalization(steps):
        image = normalize_zscore(image, region, steps.zscore or ALL_PERCENTILES)
    if steps.stretch:
        low, high = steps.stretch
        image = (image.clip(low, high) - low) / (high - low)
    image = image * region
    if steps.median:
        image = filters.apply_median_filter(image, steps.median)
    if steps.gaussian:
        image = filters.apply_gaussian_filter(image, steps.gaussian)
    if steps.scaling in ("case", "slice"):
        image = normalize_min_max(image, region, by_slice=steps.scaling == "slice")
    if steps.edge_filter:
        image = filters.apply_edge_filter(image * region, steps.edge_filter)
    return image * region
