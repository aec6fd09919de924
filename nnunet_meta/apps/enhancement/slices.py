"""Scans as stacks of slices, and slices as square blocks."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.scan import Scan


def get_slice_axis(scan: Scan) -> int:
    """Return the first axis whose slices have the most nearly square pixels."""
    if scan.voxels.ndim == 2:
        return 0
    if 1 in scan.voxels.shape:
        return scan.voxels.shape.index(1)
    log_spacing = np.log(scan.geometry.spacing[::-1])
    return int(np.abs(np.roll(log_spacing, 1) - np.roll(log_spacing, 2)).round(2).argmin())


def to_slices(scan: Scan) -> Voxels:
    return scan.voxels[None] if scan.voxels.ndim == 2 else np.moveaxis(scan.voxels, get_slice_axis(scan), 0)


def from_slices(slices: Voxels, like: Scan) -> Voxels:
    return slices[0] if like.voxels.ndim == 2 else np.ascontiguousarray(np.moveaxis(slices, 0, get_slice_axis(like)))


def cast_values(values: Voxels, dtype: DTypeLike) -> Voxels:
    """Floats are rounded and saturated when `dtype` is an integer type."""
    if np.issubdtype(dtype, np.integer) and values.dtype.kind == "f":
        limits = np.iinfo(np.dtype(dtype).name)
        values = np.rint(values).clip(limits.min, limits.max)
    return values.astype(dtype, copy=False)


def compute_block_variances(plane: Voxels, size: int) -> NDArray[np.float32]:
    """Partial blocks are padded by repeating the last row and column."""
    rows, columns = (-(-length // size) for length in plane.shape)
    if plane.shape != (rows * size, columns * size):
        plane = np.pad(plane, [(0, -length % size) for length in plane.shape], "edge")
    blocks = plane.reshape(rows, size, columns, size).swapaxes(1, 2).astype(np.float32, order="C").reshape(-1, size**2)
    # Subtracting the first pixel keeps the sums small enough for single precision.
    blocks -= blocks[:, :1].copy()
    means = blocks @ np.full(size**2, size**-2, np.float32)
    return (np.vecdot(blocks, blocks) / size**2 - means**2).reshape(rows, columns)


def expand_blocks(blocks: Voxels, size: int, shape: tuple[int, ...]) -> Voxels:
    """Repeat each block's value over its pixels."""
    return blocks.repeat(size, axis=-1).repeat(size, axis=-2)[..., : shape[-2], : shape[-1]]
