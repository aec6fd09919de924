"""Orientation codes, and lossless changes of a volume's axis order.

A code such as `LPS` names the anatomical direction in which each of the voxel indices x, y and z increases.
Arrays are indexed (..., z, y, x), as SimpleITK and nnU-Net's readers return them.
"""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.geometry import Voxels

RAS = "RAS"
_ANATOMICAL_AXES = {"R": 0, "L": 0, "A": 1, "P": 1, "S": 2, "I": 2}
# The axes to flip, after the transposition that orientations 5 to 8 need.
_FLIPPED_AXES_BY_EXIF = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


def get_orientation(direction: Sequence[float]) -> str | None:
    """The nearest code to a SimpleITK direction matrix, or None if that is not 3D."""
    if len(direction) != 9:
        return None
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(tuple(direction))


def get_affine_orientation(affine: Voxels) -> str:
    """The nearest code to a NiBabel affine."""
    from nibabel.orientations import aff2axcodes

    return "".join(aff2axcodes(affine))


def check_orientation(code: str, parameter: str) -> str:
    if sorted(_ANATOMICAL_AXES.get(letter, -1) for letter in code.upper()) != [0, 1, 2]:
        raise UserError(f"{parameter} must have one letter each of R/L, A/P and S/I, such as LPS; got '{code}'.")
    return code.upper()


def get_source_axes(source: str, target: str) -> list[int]:
    """For each array axis in orientation `target`, the array axis that it has in orientation `source`."""
    source_axes = [_ANATOMICAL_AXES[letter] for letter in reversed(source)]
    return [source_axes.index(_ANATOMICAL_AXES[letter]) for letter in reversed(target)]


def permute_axis_values[T](values: Sequence[T], source: str, target: str) -> list[T]:
    """Reorders a spacing or a shape, given as (z, y, x)."""
    return [values[axis] for axis in get_source_axes(source, target)]


def reorient_array(array: Voxels, source: str, target: str) -> Voxels:
    """A view of `array` with its last three axes permuted and flipped."""
    offset = array.ndim - 3
    permuted = array.transpose(*range(offset), *(offset + axis for axis in get_source_axes(source, target)))
    flipped_axes = tuple(offset + axis for axis, letter in enumerate(reversed(target)) if letter not in source)
    return np.flip(permuted, flipped_axes)


def transpose_exif(pixels: Voxels, orientation: int, *, inverse: bool = False) -> Voxels:
    """A view of stored (y, x, ...) pixels as they are displayed, or the reverse with `inverse`."""
    orientation = {6: 8, 8: 6}.get(orientation, orientation) if inverse else orientation
    transposed = pixels.swapaxes(0, 1) if 5 <= orientation <= 8 else pixels
    return np.flip(transposed, _FLIPPED_AXES_BY_EXIF.get(orientation, ()))
