"""Checks of an image file for faults that nnU-Net's readers and normalization would hide."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import wrap_decode_errors

BLOCK_BYTES = 2**22
INTEGER_ONLY_SUFFIXES = (".png", ".bmp", ".jpg", ".jpeg")


def check_is_finite(voxels: NDArray[Any], subject: object) -> None:
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise UserError(f"{subject} contains NaN or infinite values, which would corrupt the mask. Replace them.")


def check_image_file(path: Path, reader: Any) -> None:
    """Rejects a truncated or non-finite image. `reader` is the model's nnU-Net reader."""
    with wrap_decode_errors(path, "an image"):
        if path.name.endswith((".nii", ".nii.gz")):
            _check_nifti_file(path)
        elif path.suffix not in INTEGER_ONLY_SUFFIXES:
            check_is_finite(reader.read_images([str(path)])[0], path)


def _check_nifti_file(path: Path) -> None:
    """SimpleITK silently reads missing and non-finite voxels as 0, so this reads the stored bytes."""
    stored: Any = nibabel.load(path)
    dtype, offset = stored.dataobj.dtype, stored.dataobj.offset
    remaining_bytes = math.prod(stored.shape) * dtype.itemsize
    with igzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
        stream.read(offset)
        # Reading to the end verifies the gzip checksum.
        while block := stream.read(BLOCK_BYTES):
            if remaining_bytes > 0:
                check_is_finite(np.frombuffer(block, dtype, min(len(block), remaining_bytes) // dtype.itemsize), path)
            remaining_bytes -= len(block)
    if remaining_bytes > 0:
        raise ValueError("it is truncated")
