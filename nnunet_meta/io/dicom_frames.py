"""Reads one DICOM object: its header, the attributes of its frames, and their pixel values."""

from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, cast

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.pixels.utils import pixel_array

from nnunet_meta.io.errors import MAX_FILE_BYTES, wrap_decode_errors
from nnunet_meta.io.geometry import Geometry, Voxels, has_orthogonal_axes
from nnunet_meta.io.source_tree import SourceFile

# pydicom inflates a deflated file whole, before any attribute can be checked.
MAX_DEFLATE_RATIO = 1032
# Their values are physical quantities, whichever way they are displayed.
_QUANTITATIVE_MODALITIES = ("CT", "PT")
_FUNCTIONAL_GROUP_MACROS = {
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    **dict.fromkeys(("PixelSpacing", "SliceThickness", "SpacingBetweenSlices"), "PixelMeasuresSequence"),
    **dict.fromkeys(("RescaleSlope", "RescaleIntercept"), "PixelValueTransformationSequence"),
}
_PIXEL_KEYWORDS = (
    *("SamplesPerPixel", "NumberOfFrames", "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit"),
    *("PixelRepresentation", "PixelData"),
)


def read_dataset(file: SourceFile) -> pydicom.Dataset:
    """Raises pydicom's exceptions."""
    return read_header(file, with_pixels=True)[0]


def read_header(file: SourceFile, *, with_pixels: bool = False) -> tuple[pydicom.Dataset, int | None]:
    """The attributes before the pixels, and the offset of the rest. A deflated file has none, and is read whole."""
    with file.open() as stream:
        prefix = stream.read(1024)
        is_deflated = uid.DeflatedExplicitVRLittleEndian.encode() in prefix
        file.check_size(MAX_FILE_BYTES // MAX_DEFLATE_RATIO if is_deflated else MAX_FILE_BYTES)
        stream.seek(0)
        # Old scanners and treatment planning systems write files without a preamble.
        content = pydicom.dcmread(stream, stop_before_pixels=not (with_pixels or is_deflated), force=True)
        pixel_offset = None if is_deflated else stream.tell()
    if "TransferSyntaxUID" not in content.file_meta:
        is_implicit, is_little_endian = content.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        content.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return content, pixel_offset


def _append_pixels(file: SourceFile, header: pydicom.Dataset, pixel_offset: int | None) -> pydicom.Dataset:
    """Parsing a header takes longer than reading its pixels, so it is not parsed again."""
    if pixel_offset is None:
        return header
    is_implicit, is_little_endian = map(bool, header.original_encoding)
    with file.open() as stream:
        stream.seek(pixel_offset)
        # At the top level, pydicom would take a length whose bytes are letters for an explicit VR.
        binary = cast(BinaryIO, stream)
        remainder = pydicom.filereader.read_dataset(binary, is_implicit, is_little_endian, at_top_level=False)
    content = pydicom.Dataset(dict([*header.items(), *remainder.items()]))
    content.file_meta = header.file_meta
    content.set_original_encoding(is_implicit, is_little_endian, header.original_character_set)
    return content


def count_frames(content: pydicom.Dataset) -> int:
    return int(content.NumberOfFrames or 1) if "NumberOfFrames" in content else 1


def get_frame_value(content: pydicom.Dataset, frame_index: int, keyword: str) -> Any:
    """An attribute from the frame's functional groups, the shared ones or the top level. None if it is absent."""
    groups = [
        *content.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
        *content.get("SharedFunctionalGroupsSequence", []),
    ]
    macro = _FUNCTIONAL_GROUP_MACROS[keyword]
    items = [*(item for group in groups for item in group.get(macro, [])), content]
    return next((value for item in items if (value := item.get(keyword)) is not None), None)


def get_frame_geometry(content: pydicom.Dataset, frame_index: int = 0) -> Geometry:
    """A frame of any DICOM image, as a volume of one slice."""

    def get_numbers(keyword: str) -> tuple[float, ...]:
        if (values := get_frame_value(content, frame_index, keyword)) is None:
            raise ValueError(f"no {keyword}")
        return tuple(map(float, values))

    x, y, z = get_numbers("ImagePositionPatient")
    row_spacing, column_spacing = get_numbers("PixelSpacing")
    if not (min(row_spacing, column_spacing) > 0 and np.isfinite([x, y, z, row_spacing, column_spacing]).all()):
        raise ValueError("invalid PixelSpacing or ImagePositionPatient")
    direction = _compute_direction(get_numbers("ImageOrientationPatient"))
    return Geometry((column_spacing, row_spacing, 1.0), (x, y, z), direction)


@lru_cache(256)
def _compute_direction(orientation: tuple[float, ...]) -> tuple[float, ...]:
    row, column = np.reshape(orientation, (2, 3))
    direction = np.column_stack([row, column, np.cross(row, column)])
    if not has_orthogonal_axes(direction):
        raise ValueError("invalid ImageOrientationPatient")
    return tuple(direction.ravel().tolist())


def read_frames(file: SourceFile, header: pydicom.Dataset, pixel_offset: int | None) -> list[Voxels]:
    """The frames of a grayscale image, each with its rescale slope and intercept. The caller checks the size."""
    with wrap_decode_errors(file, "a complete DICOM image"):
        content = _append_pixels(file, header, pixel_offset)
        if content.SamplesPerPixel != 1 or content.PhotometricInterpretation == "PALETTE COLOR":
            raise ValueError("color volumes are not supported")
        syntax = content.file_meta.TransferSyntaxUID
        needs_codec = syntax.is_compressed and syntax != uid.RLELossless and content.PixelData
        stored = _decompress_pixels(content) if needs_codec else pixel_array(content)
        stored = stored.reshape(-1, content.Rows, content.Columns)[: count_frames(content)]
        if len(stored) < count_frames(content):
            raise ValueError("truncated")
        is_inverted = content.PhotometricInterpretation == "MONOCHROME1"
        if is_inverted and content.get("Modality") not in _QUANTITATIVE_MODALITIES:
            # Mirrors the stored range, as SimpleITK does for a single image.
            stored = (-1 if content.PixelRepresentation else 2**content.BitsStored - 1) - stored
        return [_rescale_frame(frame, content, index) for index, frame in enumerate(stored)]


def _decompress_pixels(content: pydicom.Dataset) -> Voxels:
    """SimpleITK includes the codecs that pydicom lacks. It gets no attribute by which it would transform the values."""
    pixels = pydicom.Dataset({content[name].tag: content[name] for name in _PIXEL_KEYWORDS if name in content})
    pixels.file_meta, pixels.PhotometricInterpretation = content.file_meta, "MONOCHROME2"
    pixels.SOPClassUID, pixels.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, "2.25.0"
    with TemporaryDirectory() as scratch:
        pixels.save_as(path := Path(scratch, "pixels.dcm"), enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))


def _rescale_frame(stored: Voxels, content: pydicom.Dataset, frame_index: int) -> Voxels:
    slope = float(get_frame_value(content, frame_index, "RescaleSlope") or 1)
    intercept = float(get_frame_value(content, frame_index, "RescaleIntercept") or 0)
    extremes = [float(value) * slope + intercept for value in (stored.min(), stored.max())]
    is_integer = stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
    if not (is_integer and max(map(abs, extremes)) < 2**15):
        return (stored * slope + intercept).astype(np.float32)
    # The result fits, so an intermediate overflow cancels.
    factor, offset = np.array([slope, intercept], np.int64).astype(np.int16)
    values = np.multiply(stored, factor, dtype=np.int16, casting="unsafe")
    values += offset
    return values
