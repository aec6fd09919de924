"""Resamples an image or a mask onto another grid of the same physical space."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import check_voxel_count
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.nifti import encode_grid
from nnunet_meta.io.scan import Scan, align_scan, get_scan_orientation, list_transform_variants, reorient_scan

# In voxels. Less than this selects the same nearest neighbor.
MAX_MASK_DISPLACEMENT = 0.45
_LATTICE_TOLERANCE = 0.01


def resample_scan(
    scan: Scan,
    reference: Scan,
    *,
    interpolator: int = sitk.sitkLinear,
    fill_value: float = 0,
    transform: sitk.Transform | None = None,
) -> Scan:
    """Keeps the dtype. `transform` maps the physical points of `reference` to those of `scan`."""
    geometry, dtype = reference.geometry, scan.voxels.dtype
    # SimpleITK truncates the interpolated values of an integer image.
    needs_rounding = dtype.kind != "f" and interpolator != sitk.sitkNearestNeighbor
    image = sitk.Resample(
        scan.image,
        reference.voxels.shape[::-1],
        transform or sitk.Transform(reference.voxels.ndim, sitk.sitkIdentity),
        interpolator,
        geometry.origin,
        geometry.spacing,
        geometry.direction,
        float(fill_value),
        sitk.sitkFloat32 if needs_rounding else sitk.sitkUnknown,
    )
    voxels = sitk.GetArrayFromImage(image)
    if needs_rounding:
        voxels = np.rint(voxels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return Scan(voxels, reference.grid)


def resample_mask(
    mask: Scan, image: Scan, description: str, on_note: Callable[[str], None], *, is_header_reliable: bool = False
) -> Scan:
    """Nearest-neighbor resampling. Raises `UserError` if foreground is outside `image`, or if a label would vanish.

    Unless `is_header_reliable`, it also rejects the signs of a header that a script dropped or rewrote: a default
    geometry, the size of `image` with another geometry, or the geometry of `image` with another size.
    """
    if tilted := _correct_mask_tilt(mask, image):
        on_note(f"{description} has the size of the tilted slices, and was shifted with them")
        return tilted
    try:
        return align_scan(image, mask, description)
    except UserError as error:
        if mask.grid is None or image.grid is None or mask.voxels.ndim != image.voxels.ndim:
            raise
        mismatch = str(error)
    source, target = _select_transforms(mask, image, description)
    matrix, shape = _compute_index_transform(source, target), mask.voxels.shape
    corners = _list_corners(mask)
    is_undisplaced = np.abs(matrix @ corners - corners[:-1]).max() < MAX_MASK_DISPLACEMENT
    if shape == image.voxels.shape and is_undisplaced:
        return Scan(mask.voxels, image.grid)
    is_default = set(mask.geometry.spacing) == {1} and not any(mask.geometry.origin)
    if not is_header_reliable and (is_default or is_undisplaced or sorted(shape) == sorted(image.voxels.shape)):
        raise UserError(f"{mismatch}. Its header may be wrong: save it with the geometry that it was drawn on")

    indices = np.nonzero(mask.voxels)
    for row, size in zip(matrix, image.voxels.shape, strict=True):
        positions = sum(weight * index for weight, index in zip(row, indices, strict=False)) + row[-1]
        if np.any((positions <= -1 + _LATTICE_TOLERANCE) | (positions >= size - _LATTICE_TOLERANCE)):
            raise UserError(f"{mismatch}, and part of its foreground is outside the image. Crop or register it")
    voxels = resample_scan(source, target, interpolator=sitk.sitkNearestNeighbor).voxels
    labels = voxels[voxels != 0]
    if (lost := np.setdiff1d(mask.voxels[indices], labels)).size:
        raise UserError(f"{mismatch}, and resampling would remove its label {lost[0]:g}. Draw it on the image's grid")
    if labels.size:
        ratio = labels.size / (indices[0].size * abs(np.linalg.det(matrix[:, :-1])))
        on_note(f"{description} was resampled onto the image's grid, with {ratio:.0%} of its foreground volume")
    return Scan(voxels, image.grid)


def build_enclosing_grid(scans: Sequence[Scan]) -> Scan:
    """An empty scan on the grid of the first of `scans`, padded to contain all of them."""
    first = scans[0]
    corners = np.hstack([_compute_index_transform(scan, first) @ _list_corners(scan) for scan in scans]).round()
    start = corners.min(axis=1)
    shape = (corners.max(axis=1) - start + 1).astype(int).tolist()
    check_voxel_count("the grid that contains both masks", shape)
    origin = tuple((_build_affine(first) @ [*start, 1])[:-1].tolist())
    return Scan(np.broadcast_to(np.uint8(0), shape), encode_grid(first.geometry._replace(origin=origin)))


def _correct_mask_tilt(mask: Scan, image: Scan) -> Scan | None:
    """Most tools ignore gantry tilt, so their masks have the stored slices' indices and a wrong geometry."""
    if image.tilt is None or mask.grid is None:
        return None
    stored = reorient_scan(mask, get_scan_orientation(image))
    if stored.voxels.shape != (len(image.voxels), *image.tilt.stored_shape):
        return None
    if np.abs(np.subtract(stored.geometry.origin, image.tilt.stored_origin)).max() > image.geometry.spacing[2] / 2:
        return None
    return Scan(image.tilt.shift_slices(stored.voxels, is_mask=True), image.grid)


def _select_transforms(mask: Scan, image: Scan, description: str) -> tuple[Scan, Scan]:
    """Where a qform and an sform disagree, the right pair is the one under which the voxel centers coincide."""
    pairs = list(product(list_transform_variants(mask), list_transform_variants(image)))
    for pair in pairs:
        matrix = _compute_index_transform(*pair)
        if len(pairs) == 1 or np.allclose(matrix, matrix.round(), rtol=0, atol=_LATTICE_TOLERANCE):
            return pair
    raise UserError(f"{description} is on another grid than the image, and a qform and sform disagree. Make them equal")


def _compute_index_transform(source: Scan, target: Scan) -> Voxels:
    """The affine matrix, without its last row, from the array indices of `source` to those of `target`."""
    return np.linalg.solve(_build_affine(target), _build_affine(source))[:-1]


def _build_affine(scan: Scan) -> Voxels:
    """From array indices to physical coordinates."""
    spacing, origin, direction = scan.geometry
    affine = np.eye(len(spacing) + 1)
    affine[:-1, :-1], affine[:-1, -1] = (np.reshape(direction, (len(spacing), -1)) * spacing)[:, ::-1], origin
    return affine


def _list_corners(scan: Scan) -> Voxels:
    """One column of homogeneous array indices per corner voxel."""
    return np.array([(*corner, 1) for corner in product(*((0, size - 1) for size in scan.voxels.shape))]).T
