"""Selects the nnU-Net reader with which all cases of a dataset reach the network in one orientation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.orientation import RAS, get_affine_orientation, get_orientation, permute_axis_values
from nnunet_meta.utils.filesystem import JsonDict

PLAIN_READER, NIBABEL_READER = "SimpleITKIO", "NibabelIOWithReorient"
PLAIN_VOLUME_READERS = (PLAIN_READER, "NibabelIO")
# Sagittal, coronal and axial: RAS with the slice axis moved to z.
_SLICE_ORIENTATIONS = {"RL": "ASR", "AP": "RSA", "SI": RAS}
MIN_THICK_SLICE_RATIO = 2
MAX_SAMPLED_HEADERS = 100


class ImageLayout(NamedTuple):
    """How an image is stored. `shape` and `spacing` are (z, y, x), and a 2D image has no `orientation`."""

    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    orientation: str | None

    def get_slice_axis(self) -> int | None:
        """The array axis across the acquired slices, or None for a nearly isotropic volume."""
        if 1 in self.shape:
            return self.shape.index(1)
        *_, second_largest, largest = sorted(self.spacing)
        return self.spacing.index(largest) if largest > MIN_THICK_SLICE_RATIO * second_largest else None

    def get_slice_orientation(self) -> str | None:
        """For a 3D file of one slice, the standard orientation of its plane."""
        if self.orientation is None or 1 not in self.shape:
            return None
        letter = self.orientation[2 - self.shape.index(1)]
        return next(code for letters, code in _SLICE_ORIENTATIONS.items() if letter in letters)


def read_layout(path: Path, *, use_nibabel: bool = False) -> ImageLayout:
    """Reads only the header. NiBabel accepts sheared axes, and may prefer another of NIfTI's two transforms."""
    with wrap_decode_errors(path, "an image"):
        if use_nibabel:
            import nibabel

            image: Any = nibabel.load(path)
            orientation = get_affine_orientation(image.affine) if len(image.shape) == 3 else None
            return ImageLayout(image.shape[::-1], image.header.get_zooms()[::-1], orientation)
        reader = sitk.ImageFileReader()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        return ImageLayout(reader.GetSize()[::-1], reader.GetSpacing()[::-1], get_orientation(reader.GetDirection()))


def get_file_orientation(properties: JsonDict) -> str | None:
    """The orientation of the file that nnU-Net's `properties` of a case describe. None unless it is 3D."""
    if "nibabel_stuff" in properties:
        return get_affine_orientation(properties["nibabel_stuff"]["original_affine"])
    geometry = properties.get("sitk_stuff", {})
    return geometry.get("original_orientation") or get_orientation(geometry.get("direction", ()))


def sample_evenly(paths: Sequence[Path]) -> Sequence[Path]:
    """Bounds the time that reading a large dataset's headers takes."""
    return paths[:: len(paths) // MAX_SAMPLED_HEADERS + 1]


def select_reader(layouts: Sequence[ImageLayout], max_label: int) -> str:
    """A reader that reorients to RAS, unless that would break 2D data on nnU-Net 2.8 or 2.9."""
    # The reorienting reader of 2.8 raises on 2D files.
    if any(layout.orientation is None for layout in layouts):
        return PLAIN_READER
    planes = {layout.get_slice_orientation() for layout in layouts}
    if None not in planes and planes != {RAS} and (len(planes) > 1 or not all(map(_has_thick_slice, layouts))):
        return PLAIN_READER
    # SimpleITKIOWithReorient of 2.8 writes masks as uint8.
    return NIBABEL_READER if max_label > np.iinfo(np.uint8).max else "SimpleITKIOWithReorient"


def _has_thick_slice(layout: ImageLayout) -> bool:
    """Whether the planner of 2.8, which takes the first axis of the largest spacing, finds the slice axis in RAS."""
    shape, spacing = (permute_axis_values(values, str(layout.orientation), RAS) for values in layout[:2])
    return shape[np.argmax(spacing)] == 1
