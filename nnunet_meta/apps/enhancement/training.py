"""Trains the super-resolution network to restore scans from downsampled copies."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.fft import dctn, idctn
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from tqdm import tqdm

from nnunet_meta.apps.enhancement.images import read_image
from nnunet_meta.apps.enhancement.slices import to_slices
from nnunet_meta.apps.enhancement.super_resolution import (
    DEFAULT_THRESHOLD,
    KERNEL_SIZE,
    Float32Array,
    SuperResolutionNetwork,
    find_textured_pixels,
    get_subpixel_view,
    get_window_view,
    normalize_windows,
    resize_bicubic,
)
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.utils.parallel import map_in_threads

FILTER_COUNTS = (64, 32)
EXAMPLES_PER_EPOCH = 400_000
MIN_EXAMPLE_COUNT = 100_000
BATCH_SIZE = 512
# Each lasts a quarter of the epochs.
LEARNING_RATES = (3e-3, 1e-3, 3e-4, 1e-4)

type Examples = tuple[Float32Array, Float32Array]


def downsample_by_averaging(fine: Float32Array, scale: int) -> Float32Array:
    """Simulate a detector with larger pixels."""
    return get_subpixel_view(fine, scale).mean(axis=(2, 3))


def downsample_by_truncation(fine: Float32Array, scale: int) -> Float32Array:
    """Simulate an MRI acquisition with a smaller matrix, by truncating the spectrum."""
    rows, columns = (size // scale for size in fine.shape)
    return idctn(dctn(fine, norm="forward")[:rows, :columns], norm="forward")


def _sample_examples(slices: Voxels, scale: int, count: int, rng: Generator) -> Examples:
    """Sample about `count` inputs and targets from the textured patches of rotated, flipped and shifted slices."""
    inputs, targets = [np.empty((0, KERNEL_SIZE**2), np.float32)], [np.empty((0, scale**2), np.float32)]
    scan_std = float(slices.std(dtype=np.float32))
    nonconstant = np.flatnonzero(slices.max(axis=(1, 2)) > slices.min(axis=(1, 2)))
    # At least eight, so that a single slice can occur in all its orientations.
    indices = np.resize(rng.permutation(nonconstant), max(8, len(nonconstant)) if len(nonconstant) else 0)
    for plane in (slices[index] for index in indices):
        plane = np.rot90(plane.T if rng.integers(2) else plane, int(rng.integers(4)))
        plane = plane[rng.integers(scale) :, rng.integers(scale) :]
        fine = plane[: len(plane) // scale * scale, : plane.shape[1] // scale * scale].astype(np.float32)
        # A network trained on one degradation loses most of its gain on the other.
        coarse = (downsample_by_averaging, downsample_by_truncation)[rng.integers(2)](fine, scale)
        rows, columns = find_textured_pixels(coarse, DEFAULT_THRESHOLD * scan_std)
        sample = rng.permutation(len(rows))[: -(-count // len(indices))]
        pixels = rows[sample], columns[sample]
        windows, contrasts = normalize_windows(get_window_view(coarse)[pixels], scan_std)
        residuals = get_subpixel_view(fine - resize_bicubic(coarse, scale), scale)[pixels]
        inputs.append(windows)
        targets.append(residuals.reshape(-1, scale**2) / contrasts)
    return np.concatenate(inputs), np.concatenate(targets)


def load_examples(paths: Sequence[Path], scale: int, seed: int, source: object) -> Examples:
    def sample_image(index: int) -> Examples:
        slices, rng = to_slices(read_image(paths[index])), np.random.default_rng([seed, index])
        return _sample_examples(slices, scale, -(-EXAMPLES_PER_EPOCH // len(paths)), rng)

    inputs, targets = map(np.concatenate, zip(*map_in_threads(sample_image, range(len(paths)), "image"), strict=True))
    if len(inputs) < MIN_EXAMPLE_COUNT:
        raise UserError(
            f"{source} has {len(inputs)} textured pixels; training requires {MIN_EXAMPLE_COUNT}. Add scans."
        )
    return inputs, targets


def train_network(examples: Examples, scale: int, epochs: int, seed: int) -> SuperResolutionNetwork:
    """A convolution followed by 1x1 convolutions is a multilayer perceptron on each window, and is trained as one."""
    # A small set is repeated, so that the number of steps does not depend on its size.
    inputs, targets = (np.resize(rows, (max(len(rows), EXAMPLES_PER_EPOCH), rows.shape[1])) for rows in examples)
    perceptron = MLPRegressor(
        hidden_layer_sizes=FILTER_COUNTS,
        alpha=0,
        batch_size=BATCH_SIZE,
        max_iter=1,
        warm_start=True,
        random_state=np.random.RandomState(seed),
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for epoch in tqdm(range(epochs), unit="epoch", disable=None, leave=False):
            learning_rate = LEARNING_RATES[epoch * len(LEARNING_RATES) // epochs]
            perceptron.set_params(learning_rate_init=learning_rate).fit(inputs, targets)
    return SuperResolutionNetwork(scale, list(zip(perceptron.coefs_, perceptron.intercepts_, strict=True)))
