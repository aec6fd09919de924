"""PSNR, SSIM, UQI and MSE against a reference.

SSIM and UQI share their window statistics here. With scikit-image's functions and their import, a whole command
with `--reference` takes 5.1 s instead of 3.0 s on a 182x218x182 volume.
"""

import math

import numpy as np
from scipy.ndimage import uniform_filter

from nnunet_meta.apps.enhancement.results import Metrics
from nnunet_meta.io.geometry import Voxels

WINDOW_SIZE = 7
# SSIM's K1 and K2. UQI is SSIM without them: its tiny values only make two constant windows equal.
_CONSTANTS = {"ssim": (0.01, 0.03), "uqi": (1e-6, 1e-6)}


def compute_quality_metrics(slices: Voxels, reference: Voxels) -> Metrics:
    """Both are stacks of slices. The PSNR of equal stacks is None."""
    data_range = 255.0 if reference.dtype == np.uint8 else float(reference.max()) - float(reference.min()) or 1.0
    totals = dict.fromkeys([*_CONSTANTS, "mse"], 0.0)
    interior = (slice(None), *[slice(WINDOW_SIZE // 2, -(WINDOW_SIZE // 2))] * 2)
    bessel_factor = WINDOW_SIZE**2 / (WINDOW_SIZE**2 - 1)
    for x, y in zip(slices, reference, strict=True):
        x, y = x.astype(float), y.astype(float)
        totals["mse"] += float(np.mean((x - y) ** 2))
        moments = np.array([x, y, x * y, x**2 + y**2])
        mean_x, mean_y, products, squares = uniform_filter(moments, WINDOW_SIZE, axes=(1, 2))[interior]
        mean_product, mean_squares = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
        covariance, variance = bessel_factor * (2 * products - mean_product), bessel_factor * (squares - mean_squares)
        for name, constants in _CONSTANTS.items():
            c1, c2 = np.square(np.multiply(constants, data_range))
            similarity = (mean_product + c1) * (covariance + c2) / ((mean_squares + c1) * (variance + c2))
            totals[name] += float(similarity.mean())
    means = {name: total / len(slices) for name, total in totals.items()}
    return {"psnr": 10 * math.log10(data_range**2 / means["mse"]) if means["mse"] else None, **means}
