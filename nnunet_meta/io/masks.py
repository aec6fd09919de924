"""Validates, repairs and remaps the values of a mask."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.scan import BLOCK_VOXELS, Scan

# A color's mask value is this plus 0xRRGGBB, so it cannot collide with a gray level.
COLOR_OFFSET = 2**24
# Integers that were stored with a scale factor are read with rounding errors.
VALUE_TOLERANCE = 0.05
_EDGE_WIDTH_PIXELS, _MIN_EDGE_FRACTION, _MIN_BLEND_DISTANCE = 4, 0.9, 16


def remap_labels(mask: Scan, labels: Mapping[int, int], source: object, hint: str = "") -> Scan:
    """Replaces each key of `labels` with its value. Raises `UserError` for any other nonzero value."""
    # Masks are sparse, so only the nonzero voxels are compared.
    flat = mask.voxels.ravel()
    starts = range(0, flat.size, BLOCK_VOXELS)
    indices = np.concatenate([np.flatnonzero(flat[start : start + BLOCK_VOXELS] != 0) + start for start in starts])
    values = flat[indices]
    is_changed = False
    if values.dtype.kind == "f":
        rounded = np.rint(values)
        is_changed = not np.array_equal(rounded, values)
        if is_changed:
            values = np.where(np.isclose(values, rounded, rtol=0, atol=VALUE_TOLERANCE), rounded, values)
            indices, values = indices[values != 0], values[values != 0]
    remapped = np.zeros(values.shape, np.min_scalar_type(max(labels.values(), default=0)))
    matched_count = 0
    for value, label in labels.items():
        is_value = values == value
        count = int(np.count_nonzero(is_value))
        remapped[is_value] = label
        matched_count += count
        is_changed |= bool(count) and label != value
    if matched_count < values.size:
        unknown = format_mask_value(values[~np.isin(values, list(labels))][0])
        allowed = ", ".join(map(format_mask_value, [0, *labels]))
        raise UserError(f"{source}: the mask contains {unknown}, which is not one of the labels ({allowed}){hint}")
    if not is_changed:
        return mask
    voxels = np.zeros(mask.voxels.shape, remapped.dtype)
    voxels.ravel()[indices] = remapped
    return replace(mask, voxels=voxels, file=None)


def check_labels(mask: Scan, max_label: int, source: str) -> Scan:
    """Requires values in [0, `max_label`], and rounds those that are nearly integers."""
    if mask.voxels.dtype.kind == "u" and mask.voxels.max() <= max_label:
        return mask
    return remap_labels(mask, {label: label for label in range(1, max_label + 1)}, source)


def remove_antialiasing(mask: Scan, values: Collection[int]) -> Scan:
    """Gives each blended edge pixel of a raster mask the most similar of the adjacent `values`, or 0.

    Returns `mask` unchanged if its other values may be labels: if there is only one, if one fills an area, or if they
    are not along edges.
    """
    voxels, known = mask.voxels, [0, *values]
    if mask.grid is not None or voxels.dtype.kind == "f" or not (is_blend := ~np.isin(voxels, known)).any():
        return mask
    blends, axes = voxels[is_blend], (-2, -1)
    if not np.ptp(blends) or 2 * blends.size > voxels.size or int(voxels.max()) not in values:
        return mask
    # Slow to import, and most masks have no other values.
    from scipy.ndimage import maximum_filter, minimum_filter

    is_flat = maximum_filter(voxels, 3, axes=axes) == minimum_filter(voxels, 3, axes=axes)
    distances = np.stack([np.linalg.norm(_to_rgb(blends) - _to_rgb(np.array(value)), axis=-1) for value in known])
    if is_flat[is_blend].any() or distances.min(axis=0).max() <= _MIN_BLEND_DISTANCE:
        return mask
    window = 2 * _EDGE_WIDTH_PIXELS + 1
    if len(known) > 2:
        # A blend of two labels can resemble a third.
        for row, value in zip(distances[1:], values, strict=True):
            row[~maximum_filter(voxels == value, window, axes=axes)[is_blend]] = np.inf
    result = voxels.astype(np.result_type(voxels, np.min_scalar_type(max(known))))
    result[is_blend] = np.take(known, distances.argmin(axis=0))
    is_edge = maximum_filter(result, window, axes=axes) != minimum_filter(result, window, axes=axes)
    return replace(mask, voxels=result) if is_edge[is_blend].mean() >= _MIN_EDGE_FRACTION else mask


def _to_rgb(values: Voxels) -> Voxels:
    column = values.astype(np.int64)[..., None]
    return np.where(column >= COLOR_OFFSET, column >> [16, 8, 0] & 255, column)


def format_mask_value(value: float) -> str:
    return f"#{int(value) - COLOR_OFFSET:06x}" if COLOR_OFFSET <= value < 2 * COLOR_OFFSET else f"{value:.9g}"
