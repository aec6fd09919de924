"""Reads the named segments of a DICOM Segmentation (SEG) or RT Structure Set (RTSTRUCT)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataelem import RawDataElement

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.contours import fill_polygons
from nnunet_meta.io.dicom_frames import get_frame_geometry, get_frame_value, read_dataset
from nnunet_meta.io.errors import check_voxel_count, require_highdicom, wrap_decode_errors
from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.nifti import encode_grid
from nnunet_meta.io.planes import (
    PLANE_TOLERANCE,
    assign_planes,
    compute_indices,
    compute_points,
    get_slice_offsets,
    sample_plane,
)
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.segments import Segment
from nnunet_meta.io.source_tree import SourceFile

MAX_STRUCTURE_SET_BYTES = 10**9
# In slices: how far a plane may deviate from the direction of the image's slices.
MAX_PLANE_TILT = 0.5
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
UNDEFINED_LENGTH = 0xFFFFFFFF
_PAIRING_HINT = "Pair the file with the series that it references, as the first channel"
_EXPECTED = "a DICOM SEG or RTSTRUCT"


def read_dicom_segments(file: SourceFile) -> list[Segment]:
    """Decodes no pixels and no contours."""
    return _open_object(file).list_segments()


def infer_source_grid(files: Sequence[SourceFile]) -> Scan | None:
    """An empty volume like the series that the first SEG in `files` references, which contains all their segments.

    Returns None if there is no SEG, as an RTSTRUCT stores no pixel grid.
    """
    objects = list(map(_open_object, files))
    if not (first := next((item for item in objects if isinstance(item, _Segmentation)), None)):
        return None
    with wrap_decode_errors(first.file, _EXPECTED):
        points = np.concatenate([item.list_points() for item in objects])
        return first.build_grid(points, first.count_source_slices())


def _open_object(file: SourceFile) -> _Segmentation | _StructureSet:
    with wrap_decode_errors(file, _EXPECTED):
        content = read_dataset(file)
        _check_is_complete(content)
        if content.Modality == "SEG":
            return _Segmentation(file, content)
        if content.Modality == "RTSTRUCT":
            return _StructureSet(file, content)
    raise UserError(f"{file}: has the modality {content.Modality}; a DICOM mask must be a SEG or an RTSTRUCT")


def _check_is_complete(content: pydicom.Dataset) -> None:
    """pydicom accepts a file that ends inside an element of defined length."""
    last = content.get_item(max(content.keys()))
    is_cut = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < UNDEFINED_LENGTH
    if is_cut or (content.Modality == "SEG" and "PixelData" not in content):
        raise ValueError("truncated")


def _check_frame_of_reference(file: SourceFile, uid: str | None, image: Scan) -> None:
    """Coordinates in different frames of reference are unrelated, even where they overlap."""
    if uid and image.frame_of_reference and uid != image.frame_of_reference:
        raise UserError(f"{file}: has another FrameOfReferenceUID than the image. {_PAIRING_HINT}")


def _check_overlaps_image(file: SourceFile, name: str, voxels: Voxels) -> None:
    if not voxels.any():
        raise UserError(f"{file}: '{name}' lies outside the image. {_PAIRING_HINT}")


class _Segmentation:
    def __init__(self, file: SourceFile, content: pydicom.Dataset) -> None:
        require_highdicom(f"{file}: a DICOM SEG")
        import highdicom

        self.file, self.shape = file, (content.Rows, content.Columns)
        self.names = {item.SegmentNumber: str(item.SegmentLabel) for item in content.SegmentSequence}
        self.is_label_map = content.SegmentationType == "LABELMAP"
        self.frames = range(int(content.get("NumberOfFrames", 1)))
        check_voxel_count(file, (-(-len(self.frames) // (1 if self.is_label_map else len(self.names))), *self.shape))
        if "TotalPixelMatrixRows" in content:
            raise UserError(f"{file}: segments a whole-slide image, which is not supported")
        self.has_positions = get_frame_value(content, 0, "ImagePositionPatient") is not None
        self.planes = [get_frame_geometry(content, frame) for frame in self.frames if self.has_positions]
        self.numbers = [get_frame_value(content, frame, "ReferencedSegmentNumber") for frame in self.frames]
        stated = get_frame_value(content, 0, "SpacingBetweenSlices") or get_frame_value(content, 0, "SliceThickness")
        self.thickness = abs(float(stated or 0))
        self.content = highdicom.Image.from_dataset(content, copy=False)

    def list_segments(self) -> list[Segment]:
        background = self.content.get("PixelPaddingValue", 0) if self.is_label_map else None
        numbers = [number for number in self.names if number != background]
        return [Segment(self.names[number], partial(self._read_mask, number)) for number in numbers]

    def list_points(self) -> Voxels:
        return np.reshape([plane.origin for plane in self.planes], (-1, 3))

    def count_source_slices(self) -> int:
        series = self.content.get("ReferencedSeriesSequence", [])
        return max((len(item.get("ReferencedInstanceSequence", [])) for item in series), default=1)

    def build_grid(self, points: Voxels, min_slice_count: int = 1) -> Scan:
        """An empty volume with the frames' pixel grid, whose slices span `points`."""
        if not self.has_positions:
            return Scan(np.zeros(self.shape, np.uint8))
        plane = self.planes[0]
        offsets = compute_indices(points, plane)[:, 0]
        gaps = np.diff(np.sort(offsets))
        gaps = gaps[gaps > PLANE_TOLERANCE]
        step = float(gaps.min(initial=self.thickness or gaps.max(initial=1)))
        slice_count = round(np.ptp(offsets) / step) + 1
        shape = (max(slice_count, min_slice_count), *self.shape)
        check_voxel_count(self.file, shape)
        origin = tuple(compute_points(np.array([offsets.min(), 0, 0]), plane).tolist())
        geometry = Geometry((*plane.spacing[:2], step), origin, plane.direction)
        return Scan(np.broadcast_to(np.uint8(0), shape), encode_grid(geometry))

    def _decode_frame(self, frame: int, number: int) -> Voxels:
        pixels = self.content.get_stored_frame(frame, as_index=True)
        # A fractional segment includes the pixels above one half.
        mask = pixels == number if self.is_label_map else pixels > self.content.get("MaximumFractionalValue", 1) / 2
        return mask.astype(np.uint8)

    def _read_mask(self, number: int, image: Scan) -> Scan:
        _check_frame_of_reference(self.file, self.content.get("FrameOfReferenceUID"), image)
        frames = {frame for frame in self.frames if self.is_label_map or self.numbers[frame] == number}
        with wrap_decode_errors(self.file, _EXPECTED):
            if image.voxels.ndim == 3 and self.has_positions:
                return self._place_frames(frames, number, image)
            if len(frames) > 1:
                raise UserError(f"{self.file}: has {len(frames)} frames of one segment, but the image is 2D")
            return Scan(self._decode_frame(frames.pop(), number) if frames else np.zeros(self.shape, np.uint8))

    def _place_frames(self, frames: set[int], number: int, image: Scan) -> Scan:
        """On the grid of `image`, or on their own if they are not parallel to its slices."""
        rows, columns = self.shape
        corners = compute_points(np.array([[0, 0, 0], [0, rows, 0], [0, 0, columns]]), self.planes[0])
        is_parallel = np.ptp(compute_indices(corners, image.geometry)[:, 0]) <= MAX_PLANE_TILT
        grid = image if is_parallel else self.build_grid(self.list_points())
        geometry, voxels = grid.geometry, np.zeros(grid.voxels.shape, np.uint8)
        offsets = compute_indices(self.list_points(), geometry)[:, 0]
        thickness = self.thickness / geometry.spacing[2]
        for index, plane_frames in assign_planes(offsets, get_slice_offsets(grid), thickness).items():
            target = geometry._replace(origin=tuple(compute_points(np.array([index, 0, 0]), geometry).tolist()))
            for frame in frames.intersection(plane_frames):
                # An unbounded thickness projects the frame onto the slice.
                plane = self.planes[frame]._replace(spacing=(*self.planes[frame].spacing[:2], 1e4))
                pixels = plane.apply_to_image(sitk.GetImageFromArray(self._decode_frame(frame, number)[None]))
                voxels[index] |= sample_plane(pixels, target, voxels.shape[1:])
        if any(self._decode_frame(frame, number).any() for frame in frames):
            _check_overlaps_image(self.file, self.names[number], voxels)
        return Scan(voxels, grid.grid)


class _StructureSet:
    def __init__(self, file: SourceFile, content: pydicom.Dataset) -> None:
        file.check_size(MAX_STRUCTURE_SET_BYTES)
        self.file, self.content = file, content
        self.rois = {int(item.ROINumber): item for item in content.StructureSetROISequence}
        self.names = {number: str(item.get("ROIName", "")) for number, item in self.rois.items()}

    def list_segments(self) -> list[Segment]:
        return [Segment(name, partial(self._read_mask, number)) for number, name in self.names.items()]

    def list_points(self) -> Voxels:
        return np.reshape([contour[0] for number in self.names for contour in self._read_contours(number)], (-1, 3))

    def _read_contours(self, number: int) -> list[Voxels]:
        """Points and open contours enclose no voxels. A duplicate would cancel its original."""
        # Parsing the stored text is many times faster than pydicom's conversion of each number.
        texts = dict.fromkeys(
            contour.get_item("ContourData").value.rstrip(b"\0 ")
            for item in self.content.ROIContourSequence
            if item.ReferencedROINumber == number
            for contour in item.get("ContourSequence", [])
            if contour.ContourGeometricType in CLOSED_CONTOUR_TYPES
        )
        return [np.asarray_chkfinite(text.split(b"\\"), float).reshape(-1, 3) for text in texts]

    def _read_mask(self, number: int, image: Scan) -> Scan:
        if image.voxels.ndim != 3 or image.grid is None:
            raise UserError(f"{self.file}: an RTSTRUCT needs a 3D image with a position in space")
        _check_frame_of_reference(self.file, self.rois[number].get("ReferencedFrameOfReferenceUID"), image)
        geometry, voxels, name = image.geometry, np.zeros(image.voxels.shape, np.uint8), self.names[number]
        with wrap_decode_errors(self.file, _EXPECTED):
            # Rounded, so that a vertex at a pixel's center does not depend on the precision of the header.
            contours = [compute_indices(contour, geometry).round(3) for contour in self._read_contours(number)]
        if not contours:
            return Scan(voxels, image.grid)
        extents = np.max([np.ptp(contour, axis=0) for contour in contours], axis=0)
        if extents[axis := int(extents.argmin())] > MAX_PLANE_TILT:
            raise UserError(
                f"{self.file}: the contours of '{name}' are oblique to the image. "
                "Make the series that they were drawn on the first channel"
            )
        slices = np.moveaxis(voxels, axis, 0)
        offsets = np.array([contour[:, axis].mean() for contour in contours])
        for index, plane_contours in assign_planes(offsets, get_slice_offsets(image, axis)).items():
            polygons = [np.delete(contours[contour], axis, axis=1) for contour in plane_contours]
            slices[index] = fill_polygons(polygons, slices.shape[1:])
        # A contour that is smaller than a pixel may enclose none.
        if not any(((contour >= -0.5) & (contour <= np.array(voxels.shape))).all(axis=1).any() for contour in contours):
            _check_overlaps_image(self.file, name, voxels)
        return Scan(voxels, image.grid)
