"""Reorients a case to the orientation of a model's training data, and its prediction back to the input's grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from numpy.typing import NDArray

from nnunet_meta.data.reader_selection import NIBABEL_READER, PLAIN_VOLUME_READERS, ImageLayout
from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.orientation import (
    RAS,
    get_affine_orientation,
    get_orientation,
    get_source_axes,
    permute_axis_values,
    reorient_array,
)
from nnunet_meta.nnunet_compat import is_reorienting_reader
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger

# nnU-Net's readers of formats that store an orientation.
VOLUME_READERS = (*PLAIN_VOLUME_READERS, "SimpleITKIOWithReorient", NIBABEL_READER)
# In a case's properties, between reading and writing: the orientation of the network's input, and that of the file.
REORIENTATION_KEY = "nnunet_meta_reorientation"


class Volume(NamedTuple):
    voxels: Voxels
    """(channel, z, y, x)"""
    spacing: Sequence[float]
    orientation: str | None = None
    center: NDArray[np.float64] | None = None
    """In world coordinates, which a change of axis order preserves."""

    @classmethod
    def from_geometry(cls, voxels: Voxels, spacing: Sequence[float], geometry: Geometry) -> Volume:
        if (orientation := get_orientation(geometry.direction)) is None:
            return cls(voxels, spacing)
        offset = np.reshape(geometry.direction, (3, 3)) @ (_get_center_index(voxels) * geometry.spacing)
        return cls(voxels, spacing, orientation, geometry.origin + offset)

    @classmethod
    def from_properties(cls, voxels: Voxels, properties: JsonDict) -> Volume:
        """From the output of one of `VOLUME_READERS`, after any reorientation of its own."""
        if geometry := properties.get("sitk_stuff"):
            return cls.from_geometry(voxels, properties["spacing"], Geometry(*map(geometry.get, Geometry._fields)))
        affines = properties["nibabel_stuff"]
        affine = affines.get("reoriented_affine", affines["original_affine"])
        center = affine[:3] @ [*_get_center_index(voxels), 1]
        return cls(voxels, properties["spacing"], get_affine_orientation(affine), center)

    def reorient(self, target: str | None) -> Volume:
        if target is None or self.orientation is None or self.orientation == target:
            return self
        # Contiguous, so that sums over the voxels do not depend on the stored axis order.
        voxels = np.ascontiguousarray(reorient_array(self.voxels, self.orientation, target))
        return Volume(voxels, permute_axis_values(self.spacing, self.orientation, target), target, self.center)

    def is_displaced_from(self, other: Volume) -> bool:
        if self.center is None or other.center is None:
            return False
        return bool(np.linalg.norm(self.center - other.center) > max(other.spacing))


def _get_center_index(voxels: Voxels) -> NDArray[np.float64]:
    return (np.array(voxels.shape[:0:-1]) - 1) / 2


@dataclass(frozen=True, eq=False)
class OrientationRule:
    """Selects the orientation in which a scan reaches a model's network."""

    model_directory: Path
    reader_name: str
    slice_axis: int
    """The array axis that the plans' `transpose_forward` moves to the front."""
    training_orientations: Sequence[str]
    """The most frequent first. Empty if they are unknown."""

    def select_target(self, volume: Volume) -> str | None:
        """Where the training orientations are known, this does not depend on the volume's stored axis order."""
        if (source := volume.orientation) is None or self.reader_name not in VOLUME_READERS:
            return None
        if is_reorienting_reader(self.reader_name):
            return RAS
        if not self.training_orientations:
            _warn_about_unknown_orientation(self)
            return source
        layout = ImageLayout(volume.voxels.shape[1:], tuple(volume.spacing), source)
        # A cohort of axial and sagittal acquisitions has one orientation for each.
        for target in self.training_orientations:
            if layout.get_slice_axis() in (None, get_source_axes(source, target)[self.slice_axis]):
                return target
        if code := layout.get_slice_orientation():
            index = 2 - self.slice_axis
            return code[:index] + code[2] + code[index:2]
        return self.training_orientations[0]

    def align_volume(self, volume: Volume, first: Volume) -> Volume:
        """Reorients a channel or a mask of the case whose first channel, as stored, is `first`."""
        # Without reorientation nnU-Net pairs voxels by index, so users' files may have placeholder headers.
        has_placeholder_header = volume.is_displaced_from(first) and volume.voxels.shape[1:] == first.voxels.shape[1:]
        if has_placeholder_header and not is_reorienting_reader(self.reader_name):
            volume = volume._replace(orientation=first.orientation)
        return volume.reorient(self.select_target(first))


@cache
def _warn_about_unknown_orientation(rule: OrientationRule) -> None:
    logger.warning(
        "The orientation in which %s was trained is unknown: its reader, %s, does not reorient, and neither its raw "
        "data, its preprocessed data nor its validation masks were found. Scans are predicted in their stored axis "
        "order, which gives wrong masks if the training scans had another. Set nnUNet_raw or nnUNet_preprocessed, "
        "or pass that orientation with --training-orientation, e.g. LPS.",
        rule.model_directory,
        rule.reader_name,
    )


def have_same_grid(volumes: Sequence[Volume]) -> bool:
    first = volumes[0]
    return all(
        volume.voxels.shape[1:] == first.voxels.shape[1:] and np.allclose(volume.spacing, first.spacing)
        for volume in volumes
    )


def restore_array(array: Voxels, properties: JsonDict) -> Voxels:
    """A mask or probabilities in the axes of the plans' own reader."""
    return reorient_array(array, *properties[REORIENTATION_KEY]) if REORIENTATION_KEY in properties else array


def restore_properties(properties: JsonDict) -> JsonDict:
    """The properties that match `restore_array`'s output."""
    restored = dict(properties)
    if orientations := restored.pop(REORIENTATION_KEY, None):
        restored["spacing"] = permute_axis_values(properties["spacing"], *orientations)
    return restored


class _AligningReader:
    """Wraps the plans' reader for one case. Masks are aligned to the first file that it read."""

    def __init__(self, reader_class: type, rule: OrientationRule) -> None:
        self._reader, self._rule = reader_class(), rule
        self._first: Volume | None = None

    def read_images(self, paths: Sequence[str]) -> tuple[Voxels, JsonDict]:
        # One file at a time: nnU-Net refuses channels in different axis orders, or returns the last one's.
        self._first = None
        volumes, properties = zip(*map(self._read_volume, paths), strict=True)
        if not have_same_grid(volumes):
            raise RuntimeError("the channels differ in size or spacing")
        for path, volume in zip(paths, volumes, strict=True):
            if volume.is_displaced_from(volumes[0]):
                logger.warning("%s and %s differ in their position in space. Check that they overlap.", paths[0], path)
        channels = [volume.voxels for volume in volumes]
        return np.concatenate(channels) if len(channels) > 1 else channels[0], properties[0]

    def read_seg(self, path: str) -> tuple[Voxels, JsonDict]:
        volume, properties = self._read_volume(path)
        return volume.voxels, properties

    def write_seg(self, mask: Voxels, path: str, properties: JsonDict) -> None:
        self._reader.write_seg(restore_array(mask, properties), path, restore_properties(properties))

    def _read_volume(self, path: str) -> tuple[Volume, JsonDict]:
        voxels, properties = self._reader.read_images([path])
        stored = Volume.from_properties(voxels, properties)
        if self._first is None:
            # Only its shape is needed, and the voxels may be large.
            self._first = stored._replace(voxels=np.broadcast_to(0, voxels.shape))
        volume = self._rule.align_volume(stored, self._first)
        if volume.orientation != stored.orientation:
            properties |= {"spacing": volume.spacing, REORIENTATION_KEY: (volume.orientation, stored.orientation)}
        return volume, properties


class AligningPlansManager(PlansManager):
    """nnU-Net's preprocessing and export take their reader from here."""

    def __init__(self, plans: JsonDict, rule: OrientationRule) -> None:
        super().__init__(plans)
        self._rule = rule

    @property
    def image_reader_writer_class(self) -> Callable[[], Any]:
        reader_class = super().image_reader_writer_class
        if self._rule.reader_name not in VOLUME_READERS:
            return reader_class
        return partial(_AligningReader, reader_class, self._rule)
