"""A small synthetic cohort in BraTS 2020's layout, in which larger tumors mean shorter survival."""

import numpy as np

from tests.helpers.downloads import BRATS_NAMES, generate_noise, write_volume

SHAPE = (14, 16, 18)
DAYS = (700, 380, 120)


def format_case_name(number):
    return BRATS_NAMES[2020].format(number)


def write_cohort(root, patient_count):
    """Return the table's rows. Patient `n` has the class of `DAYS[n % 3]`, and an uninformative age."""
    rng, rows = np.random.default_rng(0), []
    for number in range(1, patient_count + 1):
        name, mask = format_case_name(number), np.zeros(SHAPE, np.uint8)
        for depth, value in enumerate((2, 1, 4)):
            side = 5 + 3 * (number % 3)
            mask[1 + depth : 1 + side - depth, 1 + depth : 1 + side - depth, 1 + depth : 8 + number % 2 - depth] = value
        for suffix in ("t1", "t1ce", "t2", "flair", "seg"):
            voxels = mask if suffix == "seg" else generate_noise((number, suffix), SHAPE)
            write_volume(root / name / f"{name}_{suffix}.nii.gz", voxels)
        rows.append(f"{name},{rng.uniform(40, 80):.3f},{DAYS[number % 3] + number},{('GTR', 'NA')[number % 2]}")
    return rows
