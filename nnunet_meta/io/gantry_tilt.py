"""Corrects gantry tilt: slices that are stacked at an angle to their normal, which NIfTI readers cannot represent."""

from dataclasses import dataclass

import numpy as np

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Geometry, Voxels

# In pixels.
SHIFT_TOLERANCE = 0.5


@dataclass(frozen=True, eq=False)
class GantryTilt:
    """The orthogonal grid that has the slices' own planes, and is large enough to contain them all."""

    degrees: float
    geometry: Geometry
    stored_origin: tuple[float, ...]
    stored_shape: tuple[int, int]
    shifts: Voxels  # each slice's (y, x) offset in the grid, in pixels

    @property
    def corrected_shape(self) -> tuple[int, ...]:
        return tuple((np.ceil(self.shifts.max(axis=0).round(3)).astype(int) + self.stored_shape).tolist())

    def shift_slices(self, voxels: Voxels, *, is_mask: bool = False) -> Voxels:
        """An image is interpolated linearly and padded with its minimum, and a mask is moved by whole pixels."""
        from scipy.ndimage import shift

        result = np.full((len(voxels), *self.corrected_shape), 0 if is_mask else voxels.min(), voxels.dtype)
        for source, target, offset in zip(voxels, result, self.shifts, strict=True):
            (top, left), (height, width) = offset.round().astype(int), source.shape
            moved = source if is_mask else shift(source, offset - (top, left), order=1, mode="nearest")
            target[top : top + height, left : left + width] = moved
        return result


def measure_tilt(positions: Voxels, stack: Geometry, shape: tuple[int, int], source: object) -> GantryTilt | None:
    """`positions` are the origins of the slices of `stack`. Returns None if they lie along its normal."""
    axes, spacing = np.reshape(stack.direction, (3, 3)), stack.spacing[:2]
    offsets = (positions - stack.origin) @ axes
    shifts = offsets[:, :2] / spacing
    if np.abs(shifts).max() <= SHIFT_TOLERANCE:
        return None
    if np.abs(shifts - np.outer(offsets[:, 2] / offsets[-1, 2], shifts[-1])).max() > SHIFT_TOLERANCE:
        raise UserError(f"{source}: the slices are not stacked along their normal, nor along any other straight line")
    corner = np.floor(shifts.min(axis=0).round(3))
    origin = tuple((stack.origin + axes[:, :2] @ (corner * spacing)).tolist())
    degrees = float(np.degrees(np.arctan2(np.linalg.norm(offsets[-1, :2]), offsets[-1, 2])))
    return GantryTilt(degrees, stack._replace(origin=origin), stack.origin, shape, (shifts - corner)[:, ::-1])
