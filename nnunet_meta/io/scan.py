"""An image or mask with its geometry, and its reorientation and alignment."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.gantry_tilt import GantryTilt
from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.nifti import NiftiGrid, decode_grid, encode_grid, split_conflicting_transforms, write_nifti
from nnunet_meta.io.orientation import get_orientation, transpose_exif

ROUNDING_TOLERANCE = 1e-3
# A fraction of the finest spacing.
ORIGIN_TOLERANCE = 0.1
# A block of this size stays in the CPU's cache.
BLOCK_VOXELS = 2**17


@dataclass(frozen=True, eq=False)
class Scan:
    """One channel of an image, or a mask.

    Args:
        voxels: Indexed (z, y, x) or (y, x).
        grid: The geometry. None for a raster image.
        file: The content of the `.nii.gz` file that holds exactly this scan, if any. `save` copies it.
        raster_spacing: The (x, y, z) or (x, y) spacing of a raster image that states one.
        exif_orientation: The EXIF orientation that was applied to a raster image's stored pixels.
        modality: A DICOM image's modality, such as CT.
        frame_of_reference: The UID of a DICOM series' coordinate system, if it is known.
        tilt: The correction that was applied to a DICOM series with gantry tilt.
        slice_positions: For a DICOM series, where each slice was acquired. Uneven spacing moves it off the grid.
    """

    voxels: Voxels
    grid: NiftiGrid | None = None
    file: bytes | None = None
    raster_spacing: tuple[float, ...] | None = None
    exif_orientation: int = 1
    modality: str = ""
    frame_of_reference: str = ""
    tilt: GantryTilt | None = None
    slice_positions: Voxels | None = None

    @classmethod
    def from_image(cls, image: sitk.Image) -> Scan:
        return cls(sitk.GetArrayFromImage(image), encode_grid(Geometry.from_image(image)))

    @classmethod
    def spaced(cls, voxels: Voxels, spacing: Sequence[float]) -> Scan:
        """An axis-aligned scan at the origin. `spacing` is (x, y, z) or (x, y), in millimeters."""
        return cls(voxels, _build_axis_aligned_grid(spacing))

    @property
    def geometry(self) -> Geometry:
        return decode_grid(self._resolve_grid())

    @property
    def has_spacing(self) -> bool:
        """False for a raster image that states none, and for the header that `save` gives one.

        SimpleITK labels its default geometry as millimeters. In 2D that geometry is a converted raster image's too.
        """
        unit_grid = _build_unitless_grid(self.voxels.ndim)
        if self.grid is None or self.grid == unit_grid:
            return self.raster_spacing is not None
        return self.voxels.ndim > 2 or self.geometry != decode_grid(unit_grid)

    @property
    def image(self) -> sitk.Image:
        return self.geometry.apply_to_image(sitk.GetImageFromArray(self.voxels))

    def save(self, path: Path) -> None:
        """Writes a `.nii.gz` file."""
        if self.file is None:
            write_nifti(path, self.voxels, self._resolve_grid())
        else:
            path.write_bytes(self.file)

    def _resolve_grid(self) -> NiftiGrid:
        if self.grid is None and self.raster_spacing:
            return _build_axis_aligned_grid(self.raster_spacing)
        return self.grid or _build_unitless_grid(self.voxels.ndim)


def get_scan_orientation(scan: Scan) -> str | None:
    return get_orientation(scan.geometry.direction) if scan.voxels.ndim == 3 else None


def reorient_scan(scan: Scan, orientation: str | None) -> Scan:
    """Returns a 2D scan unchanged, and any scan if `orientation` is None."""
    if orientation is None or get_scan_orientation(scan) in (None, orientation):
        return scan
    return Scan.from_image(sitk.DICOMOrient(scan.image, orientation))


def list_transform_variants(scan: Scan) -> list[Scan]:
    """`scan` under its sform and under its qform if the two disagree, and otherwise `scan` alone."""
    grids = split_conflicting_transforms(scan.grid) if scan.grid else ()
    return [Scan(scan.voxels, grid) for grid in grids] or [scan]


def align_scan(reference: Scan, scan: Scan, description: str, reference_name: str = "the image") -> Scan:
    """Puts `scan` on the grid of `reference`. The grids may differ only by axis order and by rounding."""
    if scan.grid and reference.grid and scan.grid != reference.grid:
        # Tools differ in which transform of an image they copy to its mask.
        pairs = list(product(list_transform_variants(reference), list_transform_variants(scan)))
        for pair in pairs if len(pairs) > 1 else ():
            with suppress(UserError):
                return Scan(_align_grids(*pair, description, reference_name).voxels, reference.grid)
    # Some tools ignore the EXIF orientation. A transposed size shows that the stored pixels correspond.
    is_transposed = scan.voxels.shape[::-1] == reference.voxels.shape != scan.voxels.shape
    if is_transposed and scan.exif_orientation != reference.exif_orientation:
        stored = transpose_exif(scan.voxels, scan.exif_orientation, inverse=True)
        scan = Scan(transpose_exif(stored, reference.exif_orientation), exif_orientation=reference.exif_orientation)
    scan = _align_grids(reference, scan, description, reference_name)
    if scan.raster_spacing == reference.raster_spacing:
        return scan
    return replace(scan, raster_spacing=reference.raster_spacing)


def _align_grids(reference: Scan, scan: Scan, description: str, reference_name: str) -> Scan:
    has_grids = reference.grid is not None and scan.grid is not None
    may_be_permuted = has_grids and scan.grid != reference.grid and scan.voxels.ndim == reference.voxels.ndim
    if may_be_permuted and not _is_close(scan.geometry.direction, reference.geometry.direction):
        scan = reorient_scan(scan, get_scan_orientation(reference))
    # Tools for volumes save the mask of a 2D image as a volume of one slice.
    if scan.voxels.shape == (1, *reference.voxels.shape):
        scan, has_grids = Scan(scan.voxels[0]), False
    if scan.voxels.shape != reference.voxels.shape:
        size, expected_size = scan.voxels.shape[::-1], reference.voxels.shape[::-1]
        raise UserError(f"{description} has size {size}, but {reference_name} has {expected_size}")
    if scan.grid == reference.grid or (has_grids and scan.geometry == reference.geometry):
        return scan
    if has_grids:
        for name, actual, expected in zip(Geometry._fields, scan.geometry, reference.geometry, strict=True):
            tolerance = ORIGIN_TOLERANCE * min(reference.geometry.spacing) if name == "origin" else ROUNDING_TOLERANCE
            if not _is_close(actual, expected, tolerance):
                raise UserError(f"{description} has {name} {actual}, but {reference_name} has {expected}")
    return replace(scan, grid=reference.grid, file=None)


def _is_close(actual: Sequence[float], expected: Sequence[float], tolerance: float = ROUNDING_TOLERANCE) -> bool:
    return np.allclose(actual, expected, rtol=0, atol=tolerance)


def _build_unitless_grid(dimension_count: int) -> NiftiGrid:
    """A spacing of 1, with NIfTI's code for an unknown unit."""
    return _build_axis_aligned_grid([1] * dimension_count)._replace(unit_code=0)


def _build_axis_aligned_grid(spacing: Sequence[float]) -> NiftiGrid:
    count = len(spacing)
    return encode_grid(Geometry(tuple(spacing), (0,) * count, tuple(np.eye(count).ravel().tolist())))
