"""Bounding boxes and connected components of label maps."""

from collections.abc import Sequence
from typing import Any, Literal

import cc3d
import numpy as np
from numpy.typing import NDArray

# Two rows: the first and the last index on each axis.
BoundingBox = NDArray[np.intp]


def find_bounding_boxes(voxels: NDArray[Any]) -> dict[int, BoundingBox]:
    """By label. Only the ends of runs can be extreme, and finding those is many times as fast as `find_objects`."""
    width = voxels.shape[-1]
    rows = voxels.reshape(-1, width)
    nonempty_rows = np.flatnonzero(np.bitwise_or.reduce(rows, axis=1))
    if not nonempty_rows.size:
        return {}
    flat = rows[nonempty_rows].ravel()
    is_run_end = np.ones(flat.size, bool)
    np.not_equal(flat[:-1], flat[1:], out=is_run_end[:-1])
    is_run_end[width - 1 :: width] = True
    run_ends = np.flatnonzero(is_run_end)
    run_starts, values = np.concatenate([[0], run_ends[:-1] + 1]), flat[run_ends]
    runs = np.flatnonzero(values)
    runs = runs[np.argsort(values[runs], kind="stable")]
    labels, starts = np.unique(values[runs], return_index=True)
    row_of_run = np.unravel_index(nonempty_rows[run_ends[runs] // width], voxels.shape[:-1])
    lows = np.minimum.reduceat([*row_of_run, run_starts[runs] % width], starts, axis=1)
    highs = np.maximum.reduceat([*row_of_run, run_ends[runs] % width], starts, axis=1)
    return dict(zip(labels.tolist(), np.stack([lows.T, highs.T], axis=1), strict=True))


def compute_crop(boxes: Sequence[BoundingBox]) -> tuple[slice, ...]:
    """The union of `boxes`, with a margin of one voxel, so that the crop's edge does not count as a boundary."""
    corners = np.concatenate(boxes)
    return tuple(slice(max(0, low - 1), high + 2) for low, high in zip(corners.min(0), corners.max(0), strict=True))


def label_components(mask: NDArray[np.bool_], connectivity: Literal[4, 26] = 26) -> tuple[NDArray[Any], int]:
    """The component index of each voxel, from 1, and the component count. The default is full connectivity."""
    # cc3d's shortcut for booleans fails on some thin images.
    components, count = cc3d.connected_components(mask.view(np.uint8), connectivity=connectivity, return_N=True)
    return components, int(count)
