"""Seeded pairs of masks with the labels of BraTS 2023, for the comparison with the challenge's script."""

import numpy as np
from scipy.ndimage import gaussian_filter

PROTOCOLS_BY_CHALLENGE = {"BraTS-GLI": "brats2023", "BraTS-MEN": "brats2023-men", "BraTS-MET": "brats2023-met"}
METRICS_BY_COLUMN = {
    "LesionWise_Score_Dice": "lesionwise_dice",
    "LesionWise_Score_HD95": "lesionwise_hd95",
    "Legacy_Dice": "dice",
    "Legacy_HD95": "hd95",
    "Sensitivity": "recall",
    "Specificity": "specificity",
}
SMALL_SHAPE = (36, 44, 52)
# In (z, y, x), and exact in a header's single precision.
SPACINGS = [(1.0, 1.0, 1.0), (1.0, 1.0, 1.0), (1.0, 1.0, 1.0), (2.5, 0.75, 1.25)]
EDEMA, NECROSIS, ENHANCING = 2, 1, 3


def make_brats_pair(seed, shape=SMALL_SHAPE):
    """Up to nine lesions of 1 voxel and more, which may touch each other or the image's edge, or be in one mask only.

    Returns the reference, the prediction, their spacing and a challenge's name.
    """
    # Unlike `Generator`, `RandomState` gives the same numbers in every release of NumPy.
    rng, masks = np.random.RandomState(seed), np.zeros((2, *shape), np.uint8)
    noise = gaussian_filter(rng.normal(size=masks.shape), (0, 1.5, 1.5, 1.5)) * rng.choice([0, 6, 15])
    for index in range(seed % 10):
        center, radius = rng.uniform(0, shape), rng.uniform(0.6, 4 if index else min(shape) / 4)
        for side in [(0, 1), (0, 1), (0, 1), (0,), (1,)][rng.randint(5)]:
            offsets = np.ogrid[tuple(map(slice, shape))], center + side * rng.normal(0, radius / 3, 3)
            depth = radius + noise[side] - np.sqrt(sum((axis - mean) ** 2 for axis, mean in zip(*offsets, strict=True)))
            for value, fraction in ((EDEMA, 0), (ENHANCING, 0.3), (NECROSIS, 0.6))[: rng.randint(1, 5)]:
                masks[side][depth > fraction * radius] = value
    return *masks, SPACINGS[seed % len(SPACINGS)], list(PROTOCOLS_BY_CHALLENGE)[seed % 3]
