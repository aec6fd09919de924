"""Masks and fixtures for the tests of `evaluate` and `compare`."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.evaluation.scorer import CaseScorer

CASES = [f"p{patient}_{scan}" for patient in range(8) for scan in range(2)]


def make_blobs(rng, shape, fraction=0.2):
    field = gaussian_filter(rng.normal(size=shape), rng.uniform(0.7, 2.5))
    return (field > np.quantile(field, 1 - fraction)).astype(np.uint8)


def make_box(*bounds, shape=(8, 12, 12), value=1):
    """`bounds` are the start and stop along each axis."""
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(*pair) for pair in bounds)] = value
    return mask


def write_masks(directory, masks, suffix=".nii.gz", **geometry):
    """`geometry` is SimpleITK's, as in `Spacing=(x, y, z)`."""
    directory.mkdir(parents=True, exist_ok=True)
    for case, mask in masks.items():
        image = sitk.GetImageFromArray(mask, isVector=False)
        for attribute, numbers in geometry.items():
            getattr(image, f"Set{attribute}")(numbers)
        sitk.WriteImage(image, directory / f"{case}{suffix}")
    return directory


TUMOR, SHIFTED, EMPTY = make_box((2, 6), (2, 6), (2, 6)), make_box((2, 6), (2, 6), (4, 8)), make_box(value=0)


def make_stripe(length):
    return make_box((2, 6), (0, length), shape=(8, 40))


def make_random_pair(seed):
    """Near and far apart, sparse and dense, in 2D and 3D, and touching the image's edge."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(8, 30, 2 + seed % 2)
    reference = make_blobs(rng, shape, rng.choice([0.02, 0.2, 0.7]))
    other = make_blobs(rng, shape, rng.choice([0.02, 0.1]))
    prediction = np.roll(reference, 1, 0) | other if seed % 3 else other
    return reference, prediction, tuple(rng.choice([0.4, 0.8, 1.0, 3.0], len(shape)).tolist())


def score_masks(reference, prediction, spacing=(1, 1, 1), **options):
    return CaseScorer(LabelSchema({"1": (1,)}), **options).score_arrays(reference, prediction, spacing).scores["1"]


@pytest.fixture
def evaluate_files(tmp_path):
    def write_and_evaluate(references, predictions, geometry=None, **options):
        sides = {"ref": references, "pred": predictions}
        return evaluate(
            *(write_masks(tmp_path / name, masks, **geometry or {}) for name, masks in sides.items()), **options
        )

    return write_and_evaluate


@pytest.fixture
def masks(tmp_path):
    """The references, and three models of increasing quality."""
    rng = np.random.default_rng(0)
    lengths = {"ref": (40, 41), "poor": (15, 22), "fair": (16, 25), "good": (30, 39)}
    return {
        name: write_masks(tmp_path / name, {case: make_stripe(rng.integers(*span)) for case in CASES})
        for name, span in lengths.items()
    }
