"""Histogram equalization whose parameters are optimized by a particle swarm."""

import math

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.apps.enhancement.slices import cast_values
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.samplers.pso import update_velocity

type Float64Array = NDArray[np.float64]

BIN_COUNT = 64
MAX_SAMPLE_SIZE = 2**17
BACKGROUND_PERCENTILES, BACKGROUND_FRACTION = (5, 99), 0.05
PARTICLE_COUNT, GENERATION_COUNT = 64, 12
MAX_CLIP_LIMIT, MAX_GAMMA = 32, 2


class Histogram:
    """The bins are quantiles, so that a few outliers cannot compress all other voxels into one bin."""

    def __init__(self, values: Float64Array, low: float, high: float) -> None:
        """`values` are sorted, and above `low`."""
        self.edges = np.unique([low, *values[np.linspace(0, values.size - 1, BIN_COUNT + 1).astype(int)[1:-1]], high])
        self.frequencies = np.diff(np.searchsorted(values, self.edges, side="right")) / values.size
        self.levels = (self.edges - low) / (high - low)

    def compute_curves(self, points: Float64Array) -> Float64Array:
        """For each point of the unit cube, map the bin edges to [0, 1]."""
        exponent, clip, gamma = np.transpose(_decode_parameters(points))[..., None]
        widths = np.diff(self.levels)
        ends = np.cumsum(widths * np.minimum(self.frequencies / widths, clip) ** exponent, axis=1)
        return np.hstack([0 * ends[:, :1], ends / ends[:, -1:]]) ** gamma

    def score_curves(self, curves: Float64Array) -> Float64Array:
        """Return exp(entropy), the effectively used fraction of the range, times the global UQI with the input."""
        occupied = self.frequencies > 0
        weights, widths = self.frequencies[occupied], np.diff(curves)[:, occupied]
        uniformity = np.exp(np.log(widths.clip(1e-300) / weights) @ weights)
        before = self.levels[1:][occupied] - np.diff(self.levels)[occupied] / 2
        after = curves[:, 1:][:, occupied] - widths / 2
        mean, means = before @ weights, after @ weights
        before, after = before - mean, after - means[:, None]
        structure = 2 * (after * before) @ weights / ((after**2 + before**2) @ weights + 1e-30)
        return uniformity * structure * 2 * mean * means / (mean**2 + means**2)


def _decode_parameters(points: Float64Array) -> Float64Array:
    """Return exponent, clip limit and gamma. An exponent of 0 is the identity, and 1 is plain equalization."""
    exponent, clip, gamma = points.T
    return np.transpose([exponent, MAX_CLIP_LIMIT**clip, MAX_GAMMA ** (2 * gamma - 1)])


def optimize_curve(histogram: Histogram) -> Float64Array:
    """The swarm is vectorized. An Optuna study would take a hundred times as long, and dominate the command."""
    rng = np.random.default_rng(0)
    # One particle starts at the identity, so the result never scores below the input.
    position = np.vstack([[0, 1, 0.5], rng.random((PARTICLE_COUNT - 1, 3))])
    velocity, personal_best, best_scores = np.zeros_like(position), position.copy(), np.full(PARTICLE_COUNT, -np.inf)
    for _ in range(GENERATION_COUNT):
        scores = histogram.score_curves(histogram.compute_curves(position))
        is_improved = scores > best_scores
        personal_best[is_improved], best_scores[is_improved] = position[is_improved], scores[is_improved]
        velocity = update_velocity(velocity, position, personal_best, personal_best[best_scores.argmax()], rng)
        position = (position + velocity).clip(0, 1)
    return personal_best[best_scores.argmax()]


def equalize_histogram(voxels: Voxels) -> tuple[Voxels, dict[str, float]]:
    """Apply one monotonic curve that preserves dtype, background and maximum. Also return its parameters."""
    # An odd stride does not hit the same columns of every row.
    sample = np.sort(voxels.ravel()[:: voxels.size // MAX_SAMPLE_SIZE | 1].astype(float))
    # Without this threshold, air and its noise would take most of the range.
    dark, bright = (sample[percent * len(sample) // 100] for percent in BACKGROUND_PERCENTILES)
    low, high = float(dark + BACKGROUND_FRACTION * (bright - dark)), voxels.max().item()
    if sample[-1] <= low:
        return voxels, {}
    histogram = Histogram(sample[sample > low], low, high)
    point = optimize_curve(histogram)[None]
    targets = low + (high - low) * histogram.compute_curves(point)[0]
    parameters = dict(zip(("exponent", "clip", "gamma"), _decode_parameters(point)[0].tolist(), strict=True))
    if voxels.dtype.kind != "f" and voxels.itemsize <= 2:
        # Negative values wrap around to the end of the lookup table, where a negative index finds them.
        table, levels = np.arange(256**voxels.itemsize).astype(voxels.dtype), np.arange(math.floor(low) + 1, high + 1)
        table[levels] = cast_values(np.interp(levels, histogram.edges, targets), voxels.dtype)
        return table[voxels], parameters
    result, is_foreground = voxels.copy(), voxels > low
    result[is_foreground] = cast_values(np.interp(voxels[is_foreground], histogram.edges, targets), voxels.dtype)
    return result, parameters
