"""Synthetic scans: a bright, irregular lesion with a dark core, with noise and a bias field."""

from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter

from nnunet_meta.data.source import Case, Source
from nnunet_meta.io.scan import Scan


def generate_phantoms(patient_count: int = 50, scans_per_patient: int = 3, shape: tuple[int, ...] = (32, 32)) -> Source:
    """The label `lesion` surrounds the label `core`."""
    indices = np.ndindex(patient_count, scans_per_patient)
    loaders = [partial(_generate_phantom, patient, scan, shape) for patient, scan in indices]
    return Source("Phantoms", ["phantom"], {"background": 0, "lesion": 1, "core": 2}, loaders)


def _generate_phantom(patient: int, scan: int, shape: tuple[int, ...]) -> Case:
    patient_rng, scan_rng = np.random.default_rng(patient), np.random.default_rng([patient, scan + 1])

    def sample_field(sigma: float) -> np.ndarray:
        field = gaussian_filter(scan_rng.normal(size=shape), sigma)
        return field / field.std()

    grid = np.stack(np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij"), axis=-1)
    center = patient_rng.uniform(0.3, 0.7, len(shape)) + scan_rng.normal(0, 0.03, len(shape))
    distance = np.linalg.norm((grid - center) / patient_rng.uniform(0.16, 0.3, len(shape)), axis=-1)
    distance += 0.1 * sample_field(2)
    mask = (distance < 1).astype(np.uint8) + (distance < 0.55)
    image = np.array([0, 1.0, 0.3])[mask] * patient_rng.uniform(0.8, 1.2)
    image += 0.25 * sample_field(3) + 0.3 * sample_field(8) + scan_rng.normal(0, 0.35, shape)
    return Case(f"phantom_{patient:03}_{scan}", f"{patient:03}", [Scan(image.astype(np.float32))], Scan(mask))
