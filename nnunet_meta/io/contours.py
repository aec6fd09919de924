"""Converts between a 2D mask and polygons. A polygon is an array of (row, column), with pixel centers at integers."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from nnunet_meta.io.geometry import Voxels


def fill_polygons(polygons: Sequence[Voxels], shape: tuple[int, ...]) -> Voxels:
    """The pixels whose centers are inside by the even-odd rule, so a nested polygon and a keyhole are both holes."""
    edges = np.concatenate([np.stack([polygon, np.roll(polygon, -1, axis=0)], axis=1) for polygon in polygons])
    # All edges point down, so that the two sides of a keyhole's channel cancel exactly.
    edges = np.where(edges[:, :1, :1] > edges[:, 1:, :1], edges[:, ::-1], edges)
    first_rows, end_rows = np.ceil(edges[..., 0]).clip(0, shape[0]).astype(int).T
    row_counts = end_rows - first_rows
    rows = np.arange(row_counts.sum()) + np.repeat(end_rows - row_counts.cumsum(), row_counts)
    (top, top_column), (bottom, bottom_column) = np.repeat(edges, row_counts, axis=0).transpose(1, 2, 0)
    columns = top_column + (rows - top) * (bottom_column - top_column) / (bottom - top)
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, (np.floor(columns) + 1).clip(0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1]


def trace_polygons(mask: Voxels) -> Iterator[Voxels]:
    """One polygon for each connected component. Holes are keyholes, as many programs fill nested polygons."""
    from skimage.measure import find_contours

    components, _ = ndimage.label(mask)
    for number, box in enumerate(ndimage.find_objects(components), 1):
        rings = [ring[:-1] for ring in find_contours(np.pad(components[box] == number, 1), 0.5)]
        polygon, *holes = sorted(rings, key=lambda ring: ring[:, 0].min())
        for hole in holes:
            polygon = _join_hole(polygon, hole)
        yield _drop_collinear_vertices(polygon) + np.array([axis.start - 1 for axis in box])


def _join_hole(polygon: Voxels, hole: Voxels) -> Voxels:
    """Cuts a channel straight up from the top of `hole`. `polygon` must include all holes that start above it."""
    hole = np.roll(hole, -hole[:, 0].argmin(), axis=0)
    is_above = (polygon[:, 1] == hole[0, 1]) & (polygon[:, 0] < hole[0, 0])
    index = np.where(is_above, polygon[:, 0], -1).argmax()
    return np.concatenate([polygon[: index + 1], hole, hole[:1], polygon[index:]])


def _drop_collinear_vertices(polygon: Voxels) -> Voxels:
    steps = polygon - np.roll(polygon, 1, axis=0)
    return polygon[(steps != np.roll(steps, -1, axis=0)).any(axis=1)]
