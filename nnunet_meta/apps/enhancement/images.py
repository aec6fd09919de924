"""Reads and writes the images of `enhance`. An output keeps its input's format."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image

from nnunet_meta.apps.enhancement.slices import to_slices
from nnunet_meta.exceptions import UserError
from nnunet_meta.io import reader
from nnunet_meta.io.formats import (
    SUBSTITUTE_SUFFIXES,
    WRITABLE_SUFFIXES,
    ImageFormat,
    get_suffix,
    is_raster,
    split_format,
)
from nnunet_meta.io.scan import Scan, align_scan

MIN_SIDE_PIXELS = 8


def get_output_name(source: Path) -> str:
    suffix = get_suffix(source.name)
    return split_format(source.name)[0] + SUBSTITUTE_SUFFIXES.get(suffix, suffix)


def check_output_suffix(source: Path, output: Path) -> None:
    """A volume saved in a raster format would lose its geometry."""
    suffixes = [suffix for suffix in WRITABLE_SUFFIXES if is_raster(suffix) == is_raster(source.name)]
    if get_suffix(output.name) not in suffixes:
        raise UserError(f"{output} cannot hold {source.name}. Use one of the suffixes {', '.join(suffixes)}.")


def read_image(path: Path) -> Scan:
    scan, *others = reader.read_image(path)
    # Grayscale images are often saved as RGB.
    if any(not np.array_equal(other.voxels, scan.voxels) for other in others) or (others and scan.grid):
        raise UserError(f"{path} has {1 + len(others)} colours or volumes. Save each as a separate file.")
    if scan.voxels.ndim not in (2, 3) or min(to_slices(scan).shape[1:]) < MIN_SIDE_PIXELS:
        raise UserError(f"{path} has size {scan.voxels.shape[::-1]}. Slices need {MIN_SIDE_PIXELS} pixels a side.")
    if scan.voxels.dtype.kind == "f" and not np.isfinite(scan.voxels).all():
        raise UserError(f"{path} contains NaN or infinite values. Replace them.")
    return Scan(scan.voxels.astype(np.uint8) if scan.voxels.dtype == bool else scan.voxels, scan.grid)


def read_aligned_image(path: Path, reference: Scan, reference_name: object) -> Scan:
    scan = read_image(path)
    try:
        return align_scan(reference, scan, "it", "the other")
    except UserError as error:
        message = f"{path} is not on the grid of {reference_name}: {error}. Register and resample it first."
        raise UserError(message) from None


def write_image(path: Path, scan: Scan, final_path: Path) -> None:
    """`path` is the staged file, and errors name `final_path`."""
    suffix, voxels = get_suffix(path.name), scan.voxels
    if suffix == ".nii.gz":
        scan.save(path)
    elif not is_raster(suffix):
        sitk.WriteImage(scan.image, path)
    elif split_format(suffix)[1] is ImageFormat.TIFF:
        import tifffile

        tifffile.imwrite(path, voxels, photometric="minisblack")
    elif voxels.ndim == 2 and (voxels.dtype == np.uint8 or (voxels.dtype == np.uint16 and suffix == ".png")):
        Image.fromarray(voxels).save(path, compress_level=1)
    else:
        raise UserError(f"{final_path} cannot hold a {voxels.ndim}D image of type {voxels.dtype}. Use the suffix .tif.")
