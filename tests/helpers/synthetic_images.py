"""Synthetic inputs for lesion detection and image fusion."""

import numpy as np
from scipy.ndimage import gaussian_filter

HEAD_SPACING = (2, 2, 4)
LESION_BOXES = np.s_[20:22, 40:46, 30:36], np.s_[14:15, 50:55, 50:55]


def generate_head(seed=0):
    """Return a brain with two lesions inside a dark skull and a bright scalp, its radius map, and the lesion mask."""
    z, y, x = np.ogrid[-20:20, -48:48, -44:44]
    radius = np.sqrt((4 * z) ** 2 + (1.8 * y) ** 2 + (2 * x) ** 2)
    image = np.select([radius < 64, radius < 71, radius < 77], [100, 15, 220], 10).astype(np.float32)
    mask = np.zeros(image.shape, np.uint8)
    for box in LESION_BOXES:
        image[box], mask[box] = 200, 1
    return image + np.random.default_rng(seed).normal(0, 4, image.shape).astype(np.float32), radius, mask


def blur_halves(slices):
    """Return two copies, each blurred on one side of a slanted line, which no block boundary follows."""
    rows, columns = np.indices(slices.shape[1:])
    is_left = columns - slices.shape[2] / 2 < 0.2 * (rows - slices.shape[1] / 2)
    blurred = gaussian_filter(slices, 2, axes=(1, 2))
    return np.where(is_left, blurred, slices), np.where(is_left, slices, blurred)
