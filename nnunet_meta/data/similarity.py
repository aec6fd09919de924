"""Finds pairs of thumbnails that show the same image.

Coarse descriptors give each image a few candidates, over a grid of crops and all axis orders. Each candidate is then
registered to the image, coarse to fine. Different patients share anatomy, so only the fine texture decides.
"""

from functools import cache
from itertools import batched, permutations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.data.thumbnails import FloatArray, Thumbnail, apply_separable, blur_images, build_window_matrices

# The reference window omits this fraction of each side, so that it also lies inside a cropped copy.
MARGIN = 0.12
REFERENCE_WINDOW = np.array([MARGIN, 1 - MARGIN])
# By number of dimensions, the windows along one axis that are compared with it. The reference window is first.
_SHIFTED = [(0.12, 0.88), (0.02, 0.78), (0.22, 0.98), (0.02, 0.98), (0.22, 0.78)]
_ONE_SIDED = [(0.12, 0.78), (0.12, 0.98), (0.02, 0.88), (0.22, 0.88)]
AXIS_WINDOWS = {2: np.array(_SHIFTED + _ONE_SIDED), 3: np.array(_SHIFTED)}
DESCRIPTOR_SIZE = {2: 9, 3: 6}
CANDIDATE_COUNT = 4
# Above this many images, the descriptors' leading principal components select a shortlist first.
MIN_IMAGES_FOR_SHORTLIST, SHORTLIST_LENGTH, PRINCIPAL_COMPONENT_COUNT = 1000, 100, 24
# Above this many, the shortlist is selected without the one-sided windows, as its cost grows quadratically.
MAX_IMAGES_FOR_ALL_WINDOWS = 5000
MIN_DESCRIPTOR_CORRELATION = 0.6
MAX_BATCH_VALUES = 2**19
# Texture below this fraction of the intensity range counts as flat.
CONTRAST_FLOOR = 0.001 * 65535
MIN_TEXTURE_ENERGY = 0.2
MIN_TEXTURED_FRACTION = 0.25
MIN_SIMILARITY, MAX_SIMILARITY_THRESHOLD = 0.8, 0.95
BACKGROUND_SAMPLE_COUNT = 16


class Level(NamedTuple):
    size: int  # samples per axis of the window
    iterations: int
    tolerance: float  # how far below the threshold a candidate may be after this level
    kept_per_query: int


LEVELS = {
    2: (Level(12, 3, 0.05, 2), Level(24, 2, 0.02, 2), Level(48, 1, 0, 2)),
    3: (Level(8, 2, 0.05, 1), Level(16, 2, 0.02, 1), Level(24, 1, 0, 1)),
}

type Indices = NDArray[np.intp]


class Candidates(NamedTuple):
    """The reference window of image `references[i]`, in `orientations[i]`, resembles `windows[i]` of `queries[i]`."""

    queries: Indices
    references: Indices
    orientations: Indices
    windows: NDArray[np.float64]
    similarities: FloatArray

    def select(self, selection: NDArray[Any]) -> Candidates:
        return Candidates(*(field[selection] for field in self))


class SimilarityIndex:
    """An index of stacked thumbnails, all 2D or all 3D."""

    def __init__(self, thumbnails: Thumbnail) -> None:
        self.thumbnails, self.levels = thumbnails, LEVELS[thumbnails.ndim - 1]
        batches = _split_batches(len(thumbnails), thumbnails[0].size)
        descriptors = [_compute_descriptors(thumbnails[batch], REFERENCE_WINDOW[None])[:, 0] for batch in batches]
        self.descriptors = np.concatenate(descriptors)
        if len(thumbnails) > MIN_IMAGES_FOR_SHORTLIST:
            self.components = np.linalg.eigh(self.descriptors.T @ self.descriptors)[1][:, -PRINCIPAL_COMPONENT_COUNT:]
            self.projections = np.ascontiguousarray((self.descriptors @ self.components).T)
        self.threshold = self._estimate_threshold()

    def find_pairs(self, queries: Indices, labels: Indices) -> Candidates:
        """The closest copies of each of `queries`. Images with equal `labels` are not compared."""
        candidates = self._retrieve_candidates(queries, labels)
        candidates = candidates.select(candidates.similarities >= MIN_DESCRIPTOR_CORRELATION)
        for level in self.levels:
            self._refine_candidates(candidates, level)
            candidates = candidates.select(np.lexsort((-candidates.similarities, candidates.queries)))
            ranks = np.arange(len(candidates.queries)) - np.searchsorted(candidates.queries, candidates.queries)
            is_similar = candidates.similarities >= self.threshold - level.tolerance
            candidates = candidates.select(is_similar & (ranks < level.kept_per_query))
        return candidates

    def _estimate_threshold(self) -> float:
        """Halfway between 1 and the similarity of distinct neighbors, which is high among registered scans."""
        count = len(self.thumbnails)
        queries = np.arange(0, count, -(-count // BACKGROUND_SAMPLE_COUNT))
        candidates = self._retrieve_candidates(queries, np.arange(count))
        # An image's last candidate is the least likely to be a copy.
        candidates = candidates.select(np.append(np.diff(candidates.queries) > 0, True))
        for level in self.levels:
            self._refine_candidates(candidates, level)
        return float(np.clip((1 + np.median(candidates.similarities)) / 2, MIN_SIMILARITY, MAX_SIMILARITY_THRESHOLD))

    def _refine_candidates(self, candidates: Candidates, level: Level) -> None:
        for batch in _split_batches(len(candidates.queries), self.thumbnails[0].size):
            pairs = candidates.select(batch)
            candidates.windows[batch], candidates.similarities[batch] = _register_pairs(self.thumbnails, pairs, level)

    def _retrieve_candidates(self, queries: Indices, labels: Indices) -> Candidates:
        """For each query, the images with the nearest descriptors, nearest first."""
        dimensions, kept = self.thumbnails.ndim - 1, min(CANDIDATE_COUNT, len(labels) - 1)
        windows = np.array(list(product(AXIS_WINDOWS[dimensions], repeat=dimensions)))
        inverse_orientations = np.argsort(_list_orientations(DESCRIPTOR_SIZE[dimensions], dimensions))
        is_shortlist_view = np.ones(len(windows) + len(inverse_orientations), bool)
        if len(labels) > MAX_IMAGES_FOR_ALL_WINDOWS:
            window_indices = np.indices([len(AXIS_WINDOWS[dimensions])] * dimensions)
            is_shortlist_view[: len(windows)] = (window_indices < len(_SHIFTED)).all(axis=0).ravel()
        rows = []
        for batch in _split_batches(len(queries), len(windows) * self.descriptors.shape[1]):
            cropped = _compute_descriptors(self.thumbnails[queries[batch]], AXIS_WINDOWS[dimensions])
            views = np.concatenate([cropped, cropped[:, 0][:, inverse_orientations]], axis=1)
            for query, query_views in zip(queries[batch], views, strict=True):
                is_excluded = labels == labels[query]
                shortlist = self._select_shortlist(query_views[is_shortlist_view], is_excluded)
                correlations = query_views @ self.descriptors[shortlist].T
                best = np.where(is_excluded[shortlist], -np.inf, correlations.max(axis=0))
                nearest = np.argpartition(-best, range(kept))[:kept]
                best_views = correlations[:, nearest].argmax(axis=0)
                rows.append((np.full(kept, query), shortlist[nearest], best_views, best[nearest]))
        query, reference, view, correlation = map(np.concatenate, zip(*rows, strict=True))
        is_crop = view < len(windows)
        orientation, window = np.where(is_crop, 0, view - len(windows)), windows[np.where(is_crop, view, 0)]
        return Candidates(query, reference, orientation, window, correlation)

    def _select_shortlist(self, views: FloatArray, is_excluded: NDArray[np.bool_]) -> Indices:
        if len(self.descriptors) <= MIN_IMAGES_FOR_SHORTLIST:
            return np.arange(len(self.descriptors))
        projected = views @ self.components
        # Blocks of columns keep the products in the CPU's cache.
        blocks = np.array_split(self.projections, len(self.descriptors) // MIN_IMAGES_FOR_SHORTLIST, axis=1)
        scores = np.concatenate([(projected @ block).max(axis=0) for block in blocks])
        return np.argpartition(np.where(is_excluded, np.inf, -scores), SHORTLIST_LENGTH)[:SHORTLIST_LENGTH]


def _split_batches(count: int, values_per_item: int) -> list[Indices]:
    size = max(1, MAX_BATCH_VALUES // values_per_item)
    return [np.array(batch) for batch in batched(range(count), size, strict=False)]


@cache
def _list_orientations(size: int, dimensions: int) -> Indices:
    """For each axis order and mirroring, the permutation of a flattened image. The identity is first."""
    indices = np.arange(size**dimensions).reshape((size,) * dimensions)
    mirrorings = list(product((slice(None), slice(None, None, -1)), repeat=dimensions))
    orders = permutations(range(dimensions))
    return np.array([indices.transpose(order)[mirroring].ravel() for order in orders for mirroring in mirrorings])


def _compute_descriptors(thumbnails: Thumbnail, axis_windows: NDArray[Any]) -> FloatArray:
    """Unit vectors of shape (image, window, value), for each combination of `axis_windows` over the axes."""
    count, length, dimensions = len(thumbnails), thumbnails.shape[1], thumbnails.ndim - 1
    size = DESCRIPTOR_SIZE[dimensions]
    matrix = build_window_matrices(axis_windows, length, size, 0.5 * (1 - 2 * MARGIN) / size).reshape(-1, length)
    samples = apply_separable(thumbnails.astype(np.float32), [matrix] * dimensions)
    samples = samples.reshape(count, *(len(axis_windows), size) * dimensions)
    samples = samples.transpose(0, *range(1, 2 * dimensions, 2), *range(2, 2 * dimensions + 1, 2))
    detail = samples.reshape(count, -1, size**dimensions) @ _build_high_pass_matrix(size, dimensions)
    return detail / (np.sqrt(np.vecdot(detail, detail))[..., None] + 1)


@cache
def _build_high_pass_matrix(size: int, dimensions: int) -> FloatArray:
    identity = np.eye(size**dimensions, dtype=np.float32)
    return identity - blur_images(identity.reshape(-1, *(size,) * dimensions), 1).reshape(identity.shape)


def _sample_texture(images: FloatArray, windows: NDArray[Any], size: int) -> FloatArray:
    """Band-pass detail, divided by its local contrast so that outlines and annotations weigh no more than tissue."""
    sigma = 0.5 * (1 - 2 * MARGIN) / size
    matrices = [build_window_matrices(it, images.shape[1], size, sigma) for it in np.moveaxis(windows, -2, 0)]
    samples = apply_separable(images, matrices)
    detail = samples - blur_images(samples, 1.2)
    return detail / (blur_images(np.abs(detail), 1.5) + np.float32(CONTRAST_FLOOR))


def _register_pairs(thumbnails: Thumbnail, pairs: Candidates, level: Level) -> tuple[NDArray[np.float64], FloatArray]:
    """Fits each axis's start and stop by Gauss-Newton. Returns the windows and the similarities."""
    count, dimensions, size = len(pairs.queries), thumbnails.ndim - 1, level.size
    reference_windows = np.tile(REFERENCE_WINDOW, (dimensions, 1))
    target = _sample_texture(thumbnails[pairs.references].astype(np.float32), reference_windows, size)
    permutation = _list_orientations(size, dimensions)[pairs.orientations]
    target = np.take_along_axis(target.reshape(count, -1), permutation, axis=1).reshape(target.shape)

    ramp, columns = (np.arange(size, dtype=np.float32) + 0.5) / size, []
    for axis in range(1, dimensions + 1):
        gradient = np.gradient(target, 1 / size, axis=axis)
        toward_stop = gradient * ramp.reshape(-1, *[1] * (dimensions - axis))
        columns += [gradient - toward_stop, toward_stop]
    jacobian, target = np.stack(columns, axis=1).reshape(count, len(columns), -1), target.reshape(count, -1)
    inverse_hessian = np.linalg.inv(jacobian @ jacobian.mT + size**2 * np.eye(len(columns)))

    images, windows = thumbnails[pairs.queries].astype(np.float32), pairs.windows
    texture = _sample_texture(images, windows, size).reshape(count, -1)
    for _ in range(level.iterations):
        step = np.matvec(inverse_hessian, np.matvec(jacobian, target - texture)).reshape(windows.shape)
        windows = windows + step * np.diff(windows)
        texture = _sample_texture(images, windows, size).reshape(count, -1)
    return windows, _compute_similarity(target, texture, size, dimensions)


def _compute_similarity(first: FloatArray, second: FloatArray, size: int, dimensions: int) -> FloatArray:
    """The mean of two correlations: that of the whole window, and the median block's, which ignores annotations."""
    block_size = max(4, size // 6)
    pooling = np.repeat(np.eye(size // block_size, dtype=np.float32), block_size, axis=1) / block_size
    cross, *energies = (
        apply_separable(values, [pooling] * dimensions).reshape(len(first), -1)
        for values in (first * second, first**2, second**2)
    )
    is_textured = np.maximum(*energies) > MIN_TEXTURE_ENERGY
    correlations = np.sort(np.where(is_textured, cross / np.sqrt(np.multiply(*energies) + 1e-6), np.inf))
    counts = is_textured.sum(axis=1)
    medians = correlations[np.arange(len(first)), counts // 2]
    overall = cross.sum(axis=1) / np.sqrt(energies[0].sum(axis=1) * energies[1].sum(axis=1) + 1e-6)
    return np.where(counts >= MIN_TEXTURED_FRACTION * cross.shape[1], (medians + overall) / 2, 0)
