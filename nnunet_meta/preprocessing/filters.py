"""Slice-wise image filters, with reflection padding."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

type Image = NDArray[np.float32]
type Mask = NDArray[np.bool_]

BILATERAL_RADIUS = 2
# One offset of each opposite pair.
_NEIGHBOR_OFFSETS = [
    offset for offset in product(range(3), range(-2, 3)) if offset > (0, 0) and math.hypot(*offset) <= BILATERAL_RADIUS
]


def apply_median_filter(volume: Image, size: int) -> Image:
    if size != 3:
        return ndimage.median_filter(volume, size, axes=(1, 2))
    return np.stack([_apply_median_3x3(plane) for plane in volume])


def _apply_median_3x3(plane: Image) -> Image:
    """Sorts each column of three once, for all its windows. SciPy's selection takes twenty times as long."""
    padded = np.pad(plane, 1, "symmetric")
    above, center, below = padded[:-2], padded[1:-1], padded[2:]
    lesser, greater = np.minimum(above, center), np.maximum(above, center)
    lows, middles, highs = (
        (part[:, :-2], part[:, 1:-1], part[:, 2:])
        for part in (
            np.minimum(lesser, below),
            _compute_median_of_three(lesser, greater, below),
            np.maximum(greater, below),
        )
    )
    highest_low = np.maximum(np.maximum(*lows[:2]), lows[2])
    lowest_high = np.minimum(np.minimum(*highs[:2]), highs[2])
    return _compute_median_of_three(highest_low, _compute_median_of_three(*middles), lowest_high)


def _compute_median_of_three(first: Image, second: Image, third: Image) -> Image:
    return np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))


def apply_gaussian_filter(volume: Image, sigma: float) -> Image:
    return ndimage.gaussian_filter(volume, sigma, axes=(1, 2))


def apply_edge_filter(volume: Image, sigma: float) -> Image:
    """Algorithm 1 of the CSO paper: bilateral(x) + x - gaussian(x, sigma)."""
    sharpened = volume - apply_gaussian_filter(volume, sigma)
    for plane, result in zip(volume, sharpened, strict=True):
        result += apply_bilateral_filter(plane)
    return sharpened


def apply_bilateral_filter(plane: Image) -> Image:
    """Over a disc of 13 pixels, with sigmas of one pixel and of the slice's standard deviation.

    Two neighbors weigh each other equally, so each weight is computed once. Flattened, a neighbor is a fixed
    offset away.
    """
    if not (unit := math.sqrt(2) * float(plane.std())):
        return plane
    padded = np.pad(plane / unit, BILATERAL_RADIUS, "symmetric")
    values = padded.ravel()
    weighted_sum, weight_sum = np.zeros_like(values), np.ones_like(values)
    for rows, columns in _NEIGHBOR_OFFSETS:
        offset = rows * padded.shape[1] + columns
        difference = values[offset:] - values[:-offset]
        weight = np.square(difference)
        np.exp(np.subtract(-0.5 * (rows**2 + columns**2), weight, out=weight), out=weight)
        weight_sum[:-offset] += weight
        weight_sum[offset:] += weight
        difference *= weight
        weighted_sum[:-offset] += difference
        weighted_sum[offset:] -= difference
    inner = slice(BILATERAL_RADIUS, -BILATERAL_RADIUS)
    return plane + unit * (weighted_sum / weight_sum).reshape(padded.shape)[inner, inner]
