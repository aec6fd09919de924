"""Reads and validates masks and saved probabilities."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.data.source import read_scan
from nnunet_meta.evaluation.labels import LabelSchema, collect_label_values
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.formats import MASK_SUFFIXES, ImageFormat, get_suffix, split_format
from nnunet_meta.io.mask_reader import infer_common_grid, read_segments
from nnunet_meta.io.masks import VALUE_TOLERANCE, remove_antialiasing
from nnunet_meta.io.npz import read_array
from nnunet_meta.io.orientation import reorient_array
from nnunet_meta.io.resampling import resample_mask
from nnunet_meta.io.scan import Scan, get_scan_orientation, reorient_scan
from nnunet_meta.io.segments import Segment, SegmentLabels
from nnunet_meta.io.source_tree import SourceFile
from nnunet_meta.utils.logging import logger

# Programs round headers differently. The tolerances of spacing and origin are fractions of the finest spacing.
GRID_TOLERANCES = {"spacing": 1e-3, "origin": 0.05, "direction": 1e-3}
# Resampling to another spacing changes a grid's physical volume slightly.
_EXTENT_TOLERANCE = 1.05
DEFAULT_NAMES = ("the prediction", "the reference")
_SEGMENTS_HINT = "Give each segment's value with --labels NAME=VALUE, or pass the dataset with -d"


@dataclass(frozen=True)
class LabelMap:
    """A 2D or 3D mask. Axes of length 1 are dropped, and nnU-Net's dummy spacing with them."""

    voxels: NDArray[Any]
    spacing: tuple[float, ...]
    """In the order of the array's axes."""
    origin: tuple[float, ...] = ()
    direction: tuple[float, ...] = ()
    is_in_pixels: bool = False
    orientation: str | None = None
    """The axis code of `voxels` before axes were dropped. An array, a 2D image and a TIFF stack have none."""
    file_orientation: str | None = None

    @classmethod
    def from_array(cls, array: NDArray[Any], spacing: Sequence[float] | None, role: str) -> Self:
        # NumPy would stack a list of 2D cases into one volume.
        if not hasattr(array, "__array__"):
            raise UserError(f"the {role} is a {type(array).__name__}. Pass an array, or a dict of arrays by case name.")
        voxels = np.asarray(array)
        axes = _select_spatial_axes(voxels.shape)
        if len(axes) not in (2, 3) or not voxels.size or voxels.dtype.kind not in "biuf":
            raise UserError(f"the {role} must be a 2D or 3D array of labels; got {voxels.dtype} {voxels.shape}.")
        if spacing is not None and len(spacing) != voxels.ndim:
            raise UserError(f"spacing needs one value for each axis of the {role} {voxels.shape}; got {spacing}.")
        sizes = tuple(1.0 if spacing is None else spacing[axis] for axis in axes)
        return cls(voxels.reshape([voxels.shape[axis] for axis in axes]), sizes, is_in_pixels=spacing is None)

    def check_same_shape(self, reference: Self, names: tuple[str, str] = DEFAULT_NAMES) -> None:
        if self.voxels.shape != reference.voxels.shape:
            raise _build_grid_error("shape", self.voxels.shape, reference.voxels.shape, names)

    def check_same_grid(self, reference: Self, names: tuple[str, str]) -> None:
        self.check_same_shape(reference, names)
        for attribute, tolerance in GRID_TOLERANCES.items():
            actual, expected = getattr(self, attribute), getattr(reference, attribute)
            scale = 1 if attribute == "direction" else min(reference.spacing)
            # A raster image has no origin and no direction.
            if actual and expected and not np.allclose(actual, expected, rtol=0, atol=tolerance * scale):
                raise _build_grid_error(attribute, actual, expected, names)


def _build_grid_error(name: str, actual: Sequence[float], expected: Sequence[float], names: Sequence[str]) -> UserError:
    first, second = (", ".join(f"{number:g}" for number in numbers) for numbers in (actual, expected))
    return UserError(f"{names[0]} has the {name} ({first}), and {names[1]} ({second}). Put both on the same grid.")


def _select_spatial_axes(shape: Sequence[int]) -> list[int]:
    """The axes longer than 1, and as many of the last other axes as make two."""
    by_priority = sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, -axis))
    return sorted(by_priority[: max(2, sum(size > 1 for size in shape))])


def list_masks(directory: Path) -> dict[str, Path]:
    """By case, which is the file name without its suffix."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Pass a directory with one mask for each case.")
    masks: dict[str, Path] = {}
    dicom_objects: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*")):
        stem, image_format = split_format(path.name)
        case = stem.removesuffix(".seg") if image_format is ImageFormat.NRRD else stem
        if image_format is ImageFormat.DICOM:
            dicom_objects[case] = path
        elif get_suffix(path.name) in MASK_SUFFIXES and masks.setdefault(case, path) != path:
            raise UserError(f"{directory} contains {case} twice: as {masks[case].name} and as {path.name}. Keep one.")
    return dicom_objects | masks


def read_mask(path: Path, orientation: str | None = None) -> LabelMap:
    """In the file's axis order, unless `orientation` is given."""
    return _build_label_map(read_scan(path), orientation)


def read_mask_pair(reference_path: Path, prediction_path: Path, labels: LabelSchema) -> tuple[LabelMap, LabelMap]:
    """Reads both as `convert` does, on the reference's grid unless the prediction's covers more."""
    files = [SourceFile.from_path(path) for path in (reference_path, prediction_path)]
    segments = {file: found for file in files if (found := read_segments(file)) is not None}
    scans = {file: _read_label_values(file, labels) for file in files if file not in segments}
    if segments:
        grid = next(iter(scans.values()), None) or infer_common_grid(files)
        scans |= {file: _merge_segments(found, grid, labels, file) for file, found in segments.items()}
    reference, prediction = (scans[file] for file in files)
    file_orientation = prediction.grid and get_scan_orientation(prediction)
    is_comparable = (reference.grid is None, reference.voxels.ndim) == (prediction.grid is None, prediction.voxels.ndim)
    # If this fails, or if two raster images state a spacing, the check below reports how the grids differ.
    if is_comparable and not (reference.raster_spacing and prediction.raster_spacing):
        with suppress(UserError):
            if reference.grid and _compute_extent(prediction) > _EXTENT_TOLERANCE * _compute_extent(reference):
                reference = resample_mask(reference, prediction, str(reference_path), logger.warning)
            else:
                prediction = resample_mask(prediction, reference, str(prediction_path), logger.warning)
    reference_map = _build_label_map(reference, None)
    prediction_map = _align_label_map(prediction, reference_map, DEFAULT_NAMES)
    return reference_map, replace(prediction_map, file_orientation=file_orientation)


def _read_label_values(file: SourceFile, labels: LabelSchema) -> Scan:
    scan = read_scan(file.path)
    if scan.grid is not None:
        return scan
    values = {*(labels.allowed or collect_label_values(labels.regions)), *filter(None, [labels.ignore])}
    return remove_antialiasing(scan, values or {255})


def _merge_segments(segments: list[Segment], grid: Scan, labels: LabelSchema, file: SourceFile) -> Scan:
    # A region is written as the value that none of its inner regions has, and before those.
    values_by_name = {}
    for name, values in sorted(labels.regions.items(), key=lambda item: -len(item[1])):
        inner = (other for other in labels.regions.values() if set(other) < set(values))
        if len(own_values := set(values).difference(*inner)) == 1:
            values_by_name[name] = own_values.pop()
    values_by_name |= {"ignore": labels.ignore} if labels.ignore else {}
    segment_labels = SegmentLabels(values_by_name, _SEGMENTS_HINT)
    if not any(segment_labels.find_label(segment.name) for segment in segments):
        # Stored values follow the order of creation, so they count only where the names say nothing.
        stored = {segment.name: segment.value or 1 for segment in segments}
        is_only_label = len(stored) == 1 and len(labels.allowed or ()) <= 1 and len(labels.regions) <= 1
        is_unnamed = all(re.fullmatch(r"(?i)(segment|label)?[ _]?\d+", name) for name in stored)
        if not is_only_label and not (is_unnamed and len(set(stored.values())) == len(stored)):
            raise UserError(f"{file} has the segments {format_truncated_list(stored)}. {_SEGMENTS_HINT}.")
        only_value = next(iter(values_by_name.values()), 1)
        segment_labels = SegmentLabels({"*": only_value} if is_only_label else stored, _SEGMENTS_HINT)
    return segment_labels.merge_segments(segments, grid, file, logger.info)


def _compute_extent(scan: Scan) -> float:
    return scan.voxels.size * float(np.prod(scan.geometry.spacing))


def _build_label_map(scan: Scan, orientation: str | None) -> LabelMap:
    if file_orientation := scan.grid and get_scan_orientation(scan):
        scan = reorient_scan(scan, orientation)
    shape = scan.voxels.shape
    axes = _select_spatial_axes(shape)
    voxels = scan.voxels.reshape([shape[axis] for axis in axes])
    if scan.grid is None:
        spacing = tuple(scan.geometry.spacing[::-1][axis] for axis in axes)
        return LabelMap(voxels, spacing, is_in_pixels=not scan.has_spacing)
    # The geometry is padded to 3D, so that a slice equals a volume of one slice.
    geometry, padding = scan.geometry, (0, 3 - len(shape))
    directions = np.reshape(geometry.direction, (len(shape), -1)).T[::-1]
    return LabelMap(
        voxels,
        spacing=tuple(geometry.spacing[::-1][axis] for axis in axes),
        origin=tuple(np.pad(geometry.origin, padding)),
        direction=tuple(np.pad(directions[axes], [(0, 0), padding]).flat),
        is_in_pixels=not scan.has_spacing,
        orientation=file_orientation and (orientation or file_orientation),
        file_orientation=file_orientation,
    )


def read_mask_on_grid(path: Path, reference: LabelMap, names: tuple[str, str] = DEFAULT_NAMES) -> LabelMap:
    """In the axis order of `reference`. Any other difference between the grids is refused."""
    return _align_label_map(read_scan(path), reference, names)


def _align_label_map(scan: Scan, reference: LabelMap, names: tuple[str, str]) -> LabelMap:
    with suppress(UserError):
        (mask := _build_label_map(scan, reference.orientation)).check_same_grid(reference, names)
        return mask
    # The error reports the file's own geometry.
    (mask := _build_label_map(scan, None)).check_same_grid(reference, names)
    return mask


def convert_to_integers(voxels: NDArray[Any], role: str) -> NDArray[Any]:
    if voxels.dtype.kind in "iub":
        return voxels.astype(np.uint8) if voxels.dtype == bool else voxels
    # Most floating-point masks are exact, and rounding takes three temporary arrays of their size.
    with np.errstate(invalid="ignore"):
        if np.array_equal(converted := voxels.astype(np.uint8), voxels):
            return converted
    rounded = np.rint(voxels)
    # The comparison is false for NaN.
    if not (is_integer := np.abs(voxels - rounded) <= VALUE_TOLERANCE).all():
        raise UserError(f"the {role} contains {voxels[~is_integer][0]:g}, and labels must be integers.")
    return rounded.astype(np.uint8 if 0 <= rounded.min() <= rounded.max() <= 255 else np.int64)


def get_probabilities_path(mask: Path, case: str) -> Path:
    return mask.with_name(f"{case}.npz")


def read_probabilities(path: Path, mask: LabelMap, orientation: str | None) -> NDArray[Any]:
    """Reads the output of `--save_probabilities` or `--npz`, and reorients it from `orientation` to `mask`."""
    with wrap_decode_errors(path, "an archive of 'probabilities'"):
        probabilities = read_array(path, "probabilities")
    shape = mask.voxels.shape
    if orientation and mask.orientation and probabilities.ndim == 4:
        probabilities = np.ascontiguousarray(reorient_array(probabilities, orientation, mask.orientation))
    if [size for size in probabilities.shape[1:] if size > 1] != [size for size in shape if size > 1]:
        raise UserError(f"{path} has the shape {probabilities.shape}, which does not fit a mask of {shape}.")
    if not np.isfinite(probabilities).all():
        raise UserError(f"{path} contains NaN or infinite probabilities.")
    return probabilities.reshape(-1, *shape)
