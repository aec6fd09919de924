"""Decodes NIfTI-1 and NIfTI-2 and writes NIfTI-1, with the geometry that SimpleITK, and hence nnU-Net, reads.

The voxels bypass SimpleITK, which pads a truncated file with zeros and whose compression dominates a conversion's time.
"""

import math
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import check_voxel_count, wrap_decode_errors
from nnunet_meta.io.geometry import MAX_SKEW, Geometry, Voxels, has_orthogonal_axes
from nnunet_meta.io.nifti_header import get_voxel_dtype, parse_header
from nnunet_meta.utils.memory import check_memory

MAX_AXIS_LENGTH = 2**15 - 1
_MAX_HEADER_BYTES, _MIN_DATA_OFFSET, _MAX_DATA_OFFSET = 540, 352, 2**26
_GZIP_MAGIC, _GZIP_WBITS = b"\x1f\x8b", 31
_QFORM_FIELDS = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_SFORM_FIELDS = ("srow_x", "srow_y", "srow_z")
_SCANNER_CODE, _MILLIMETER_CODE = 1, 2
_MILLIMETERS_BY_UNIT_CODE = {1: 1e3, 3: 1e-3}
_ORTHOGONALITY_TOLERANCE = 1e-4
# Converts the rows of an affine between NIfTI's RAS and SimpleITK's LPS coordinates.
_RAS_TO_LPS = np.array([[-1], [-1], [1]])


class NiftiGrid(NamedTuple):
    """A header's spatial fields, unmodified, so that files with one grid agree exactly in every reader."""

    dimension_count: int
    pixdim: tuple[float, ...]  # qfac and the spacing
    unit_code: int
    qform_code: int
    sform_code: int
    qform: tuple[float, ...]
    sform: tuple[float, ...]


class DecodedNifti(NamedTuple):
    volumes: Voxels  # indexed (volume, z, y, x) or (volume, y, x)
    grid: NiftiGrid
    is_copyable: bool  # whether the file is already a regular NIfTI-1 `.nii.gz` of one volume


def decode_nifti(content: bytes, source: object) -> DecodedNifti:
    is_compressed = content.startswith(_GZIP_MAGIC)
    with wrap_decode_errors(source, "an image"):
        prefix = content[: 2**17]
        if is_compressed:
            prefix = isal_zlib.decompressobj(_GZIP_WBITS).decompress(prefix, _MAX_HEADER_BYTES)
        is_nifti2 = prefix[4:7] == b"n+2"
        header = parse_header(prefix, is_nifti2=is_nifti2)
        count, offset = int(header["dim"][0]), float(header["vox_offset"])
        sizes = header["dim"][1 : count + 1].tolist()
        is_valid = 2 <= count <= 7 and min(sizes) > 0 and _MIN_DATA_OFFSET <= offset <= _MAX_DATA_OFFSET
        if header["magic"] not in (b"n+1", b"n+2") or not is_valid:
            raise ValueError("no NIfTI header")
        if (dtype := get_voxel_dtype(header)) is None:
            raise ValueError("the data type is not a real number")
        check_voxel_count(source, sizes)
        length = int(offset) + math.prod(sizes) * dtype.itemsize
        data = _decompress(content, length) if is_compressed else content
        if len(data) < length:
            raise ValueError("truncated")
        volumes = np.frombuffer(data, dtype, math.prod(sizes), int(offset)).reshape(-1, *sizes[:3][::-1])
    grid = NiftiGrid(
        min(count, 3),
        tuple(header["pixdim"][:4].astype(np.float32).tolist()),
        int(header["xyzt_units"]) & 7,
        int(header["qform_code"]),
        int(header["sform_code"]),
        tuple(header["qform"].astype(np.float32).tolist()),
        tuple(header["sform"].astype(np.float32).tolist()),
    )
    is_copyable = is_compressed and count <= 3 and not is_nifti2
    try:
        decode_grid(grid)
    except RuntimeError:
        if (orthogonal_grid := _orthogonalize_sform(grid)) is None:
            raise UserError(f"{source}: SimpleITK cannot read its geometry, as with sheared axes") from None
        grid, is_copyable = orthogonal_grid, False
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope and math.isfinite(slope):
        # The reference library reads a non-finite intercept as 0, and NiBabel rejects it.
        if not math.isfinite(intercept):
            intercept, is_copyable = 0, False
        if (slope, intercept) != (1, 0):
            volumes = (volumes * slope + intercept).astype(np.float32)
    return DecodedNifti(volumes.astype(volumes.dtype.newbyteorder("="), copy=False), grid, is_copyable)


def write_nifti(path: Path, voxels: Voxels, grid: NiftiGrid) -> None:
    compressor = isal_zlib.compressobj(1, wbits=_GZIP_WBITS)
    with path.open("wb") as file:
        file.write(compressor.compress(_encode_header(voxels, grid)))
        for block in np.array_split(voxels, voxels.nbytes // 2**24 + 1):
            file.write(compressor.compress(block.ravel().view(np.uint8).data))
        file.write(compressor.flush())


@lru_cache(256)
def decode_grid(grid: NiftiGrid) -> Geometry:
    """Raises SimpleITK's `RuntimeError` if the header has no orthogonal transform."""
    count, scale = grid.dimension_count, _MILLIMETERS_BY_UNIT_CODE.get(grid.unit_code, 1)
    if (transform := _select_transform(grid)) is None:
        # SimpleITK resolves an irregular header by heuristics that depend on its own rounding, and reads only files.
        with TemporaryDirectory() as scratch:
            voxels = np.zeros((2,) * count, np.uint8)
            (path := Path(scratch, "header.nii")).write_bytes(_encode_header(voxels, grid) + voxels.tobytes())
            return Geometry.from_image(sitk.ReadImage(path))
    affine = (_RAS_TO_LPS * transform)[:count]
    spacing, direction = np.multiply(grid.pixdim[1 : count + 1], scale), _normalize_columns(affine[:, :count])
    return Geometry(_to_tuple(spacing), _to_tuple(affine[:, 3] * scale), _to_tuple(direction))


@lru_cache(256)
def encode_grid(geometry: Geometry) -> NiftiGrid:
    """Sets both transforms, with the nearest orthogonal direction."""
    count = len(geometry.spacing)
    affine, spacing = np.eye(3, 4), np.ones(3, np.float32)
    affine[:count, :count] = np.reshape(geometry.direction, (count, count))
    affine[:count, 3], spacing[:count] = geometry.origin, geometry.spacing
    affine *= _RAS_TO_LPS
    left, _, right = np.linalg.svd(_normalize_columns(affine[:, :3]))
    direction = left @ right
    qfac = np.sign(np.linalg.det(direction))
    rotation = sitk.VersorTransform()
    rotation.SetMatrix(_to_tuple(direction * (1, 1, qfac)))
    affine[:, :3] = direction.astype(np.float32) * spacing
    fields = [qfac, *spacing], [*rotation.GetVersor()[:3], *affine[:, 3]], affine
    pixdim, qform, sform = (_to_tuple(np.array(values, np.float32)) for values in fields)
    return NiftiGrid(count, pixdim, _MILLIMETER_CODE, _SCANNER_CODE, _SCANNER_CODE, qform, sform)


@lru_cache(256)
def split_conflicting_transforms(grid: NiftiGrid) -> tuple[NiftiGrid, ...]:
    """A grid for the sform and one for the qform. Empty unless both are valid and they disagree."""
    qform_grid = grid._replace(sform_code=0)
    if _select_transform(qform_grid) is None or (sform_grid := _orthogonalize_sform(grid)) is None:
        return ()
    sform, qform = (np.concatenate(decode_grid(variant)) for variant in (sform_grid, qform_grid))
    return () if np.allclose(sform, qform, rtol=0, atol=MAX_SKEW) else (sform_grid, qform_grid)


def _orthogonalize_sform(grid: NiftiGrid) -> NiftiGrid | None:
    """The nearest orthogonal grid. None if the sform is unset, invalid or sheared."""
    count, scale = grid.dimension_count, _MILLIMETERS_BY_UNIT_CODE.get(grid.unit_code, 1)
    affine = (_RAS_TO_LPS * np.reshape(grid.sform, (3, 4)) * scale)[:count]
    direction = _normalize_columns(affine[:, :count])
    if grid.sform_code <= 0 or not np.isfinite(affine).all() or not has_orthogonal_axes(direction):
        return None
    spacing = np.linalg.norm(affine[:, :count], axis=0)
    return encode_grid(Geometry(_to_tuple(spacing), _to_tuple(affine[:, 3]), _to_tuple(direction)))


def _select_transform(grid: NiftiGrid) -> Voxels | None:
    """The 3x4 affine. None for an irregular header: one with shear, differing transforms, or missing values."""
    spacing = grid.pixdim[1:]
    if not (np.isfinite([*spacing, *grid.qform, *grid.sform]).all() and min(spacing) > 0):
        return None
    vector, offset = np.reshape(grid.qform, (2, 3))
    # A real part below the fields' precision means a rotation by 180 degrees.
    real = math.sqrt(square) if (square := 1 - vector @ vector) >= 1e-7 else 0
    direction = np.reshape(sitk.VersorTransform((*vector, real)).GetMatrix(), (3, 3))
    direction[:, 2] *= -1 if grid.pixdim[0] < 0 else 1
    qform = np.column_stack([direction * spacing, offset]).astype(np.float32).astype(float)
    sform = np.reshape(grid.sform, (3, 4))
    if grid.sform_code <= 0:
        return qform if grid.qform_code > 0 else None
    direction = _normalize_columns(sform[:, :3])
    is_orthogonal = np.abs(direction @ direction.T - np.eye(3)).max() < _ORTHOGONALITY_TOLERANCE
    has_precedence = grid.qform_code <= 0 or grid.sform_code == _SCANNER_CODE
    return sform if is_orthogonal and (has_precedence or np.array_equal(sform, qform)) else None


def _encode_header(voxels: Voxels, grid: NiftiGrid) -> bytes:
    from nibabel import Nifti1Header

    header = Nifti1Header()
    header.set_data_shape(voxels.shape[::-1])
    header.set_data_dtype(voxels.dtype)
    header["pixdim"][:4], header["xyzt_units"], header["vox_offset"] = grid.pixdim, grid.unit_code, _MIN_DATA_OFFSET
    header["qform_code"], header["sform_code"] = grid.qform_code, grid.sform_code
    for name, value in zip(_QFORM_FIELDS + _SFORM_FIELDS, [*grid.qform, *np.reshape(grid.sform, (3, 4))], strict=True):
        header[name] = value
    return header.binaryblock.ljust(_MIN_DATA_OFFSET, b"\0")


def _decompress(content: bytes, length: int) -> Any:
    check_memory(length)
    try:
        # Some writers append padding.
        return imagecodecs.gzip_decode(content, out=np.empty(length + 2**16, np.uint8))
    except imagecodecs.DeflateError:
        raise ValueError("truncated, or wrong checksum") from None


def _normalize_columns(matrix: Voxels) -> Voxels:
    norms = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(norms > 0, norms, 1)


def _to_tuple(values: Voxels) -> tuple[float, ...]:
    # Adding zero removes the sign of -0.0.
    return tuple((values + 0).ravel().tolist())
