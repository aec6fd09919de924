"""Fixed-size thumbnails of images, and batched resampling of windows in them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Both by number of dimensions. A longer axis is read with a stride, which bounds the cost of a large scan.
THUMBNAIL_SIZE = {2: 64, 3: 32}
MAX_SAMPLES_PER_AXIS = {2: 1024, 3: 96}
SUBPIXEL_STEPS = 32
BACKGROUND_LEVEL = 0.04
MIN_CONTENT_FRACTION = 0.2

type Thumbnail = NDArray[np.uint16]
type FloatArray = NDArray[np.float32]


def compute_thumbnail(voxels: NDArray[Any]) -> Thumbnail | None:
    """Without dark borders, and scaled to the full intensity range. None for a constant or non-finite image."""
    voxels = voxels.squeeze()
    if voxels.ndim not in THUMBNAIL_SIZE:
        return None
    strides = [-(-length // MAX_SAMPLES_PER_AXIS[voxels.ndim]) for length in voxels.shape]
    image = voxels[tuple(slice(stride // 2, None, stride) for stride in strides)].astype(np.float32)
    if not np.isfinite(image).all():
        return None
    image -= image.min()
    image = _trim_borders(image)
    matrices = [_build_resize_matrix(length, THUMBNAIL_SIZE[image.ndim]) for length in image.shape]
    image = apply_separable(image[None], matrices)[0]
    low, high = image.min(), image.max()
    # Rounding errors of the resize are no texture.
    return ((image - low) / (high - low) * 65535).astype(np.uint16) if high - low > 1e-4 * high else None


def _trim_borders(image: FloatArray) -> FloatArray:
    """The thresholds let JPEG ringing or a line of text in a dark border go with the border."""
    is_content, bounds = image > BACKGROUND_LEVEL * image.max(), []
    for axis in range(image.ndim):
        counts = is_content.sum(axis=tuple(other for other in range(image.ndim) if other != axis), dtype=np.int32)
        indices = np.flatnonzero(counts >= MIN_CONTENT_FRACTION * counts.max())
        bounds.append(slice(indices[0], indices[-1] + 1))
    return image[tuple(bounds)]


@lru_cache(maxsize=256)
def _build_resize_matrix(length: int, size: int) -> FloatArray:
    return build_gaussian_matrix((np.arange(size) + 0.5) / size, length, 0.5 / min(size, length))


def build_gaussian_matrix(positions: NDArray[Any], length: int, sigma: float) -> FloatArray:
    """Weights that sample an axis of `length` pixels. `positions` and `sigma` are fractions of the axis."""
    distances = (positions[..., None] - (np.arange(length) + 0.5) / length) / sigma
    # The cutoff avoids subnormal weights, which make matrix products many times slower.
    weights = np.exp(-0.5 * np.minimum(distances**2, 25)) * (np.abs(distances) < 5)
    return (weights / weights.sum(axis=-1, keepdims=True)).astype(np.float32)


@lru_cache
def _build_weight_table(length: int, sigma: float) -> FloatArray:
    return build_gaussian_matrix(np.linspace(0, 1, length * SUBPIXEL_STEPS + 1), length, sigma)


def build_window_matrices(windows: NDArray[Any], length: int, size: int, sigma: float) -> FloatArray:
    """Weights for `size` samples in each of `windows`, whose last axis is (start, stop) in fractions of the axis."""
    start, stop = windows[..., :1], windows[..., 1:]
    positions = np.clip(start + (stop - start) * (np.arange(size) + 0.5) / size, 0, 1)
    return _build_weight_table(length, sigma)[np.rint(positions * length * SUBPIXEL_STEPS).astype(np.intp)]


def apply_separable(images: FloatArray, matrices: Sequence[FloatArray]) -> FloatArray:
    """Multiplies each spatial axis of a batch by its matrix, of shape (out, in) or (batch, out, in)."""
    count = len(images)
    for matrix in matrices:
        # The product moves the axis to the end, so the axes are in order again after the last one.
        images = images.reshape(count, matrix.shape[-1], -1).mT @ matrix.mT
    return images.reshape(count, *(matrix.shape[-2] for matrix in matrices))


def blur_images(images: FloatArray, sigma_pixels: float) -> FloatArray:
    size = images.shape[1]
    return apply_separable(images, [_build_blur_matrix(size, sigma_pixels)] * (images.ndim - 1))


@lru_cache
def _build_blur_matrix(size: int, sigma_pixels: float) -> FloatArray:
    return build_gaussian_matrix((np.arange(size) + 0.5) / size, size, sigma_pixels / size)
