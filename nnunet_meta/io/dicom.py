"""Reads a DICOM series as a volume. Only the slice positions determine its order and spacing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import itemgetter
from statistics import median_low
from typing import NamedTuple

import numpy as np

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.dicom_frames import count_frames, get_frame_geometry, get_frame_value, read_frames
from nnunet_meta.io.dicom_selection import DicomObject, get_common_path, read_object, select_series
from nnunet_meta.io.errors import check_voxel_count, map_collecting_errors, wrap_decode_errors
from nnunet_meta.io.gantry_tilt import measure_tilt
from nnunet_meta.io.geometry import Geometry, Voxels
from nnunet_meta.io.itk import read_itk_channels
from nnunet_meta.io.nifti import encode_grid
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile, get_unique_file

POSITION_TOLERANCE_MM = 0.01
# In multiples of the median distance between slices.
MIN_GAP_STEPS, SPACING_TOLERANCE_STEPS = 1.5, 0.05


class SeriesIdentity(NamedTuple):
    modality: str
    series_uid: str
    patient_id: str
    is_slice: bool  # False for a localizer, and for an object that is not an image


class SliceHeader(NamedTuple):
    uid: str
    frame_index: int
    instance_number: int
    shape: tuple[int, int]
    position: tuple[float, ...]
    direction: tuple[float, ...]
    spacing: tuple[float, ...]
    thickness: float | None


class DicomSeries(NamedTuple):
    scan: Scan
    slices: list[SliceHeader]  # one per plane of the scan
    duplicate_count: int  # slices that were dropped because they repeat a position
    notes: list[str]


def read_identity(file: SourceFile) -> SeriesIdentity:
    """Reads only the header."""
    item = read_object(file)
    with wrap_decode_errors(file, "a DICOM file"):
        _check_file_size(item)
        modality, patient_id = str(item.header.Modality), str(item.header.get("PatientID", "")).strip()
        return SeriesIdentity(modality, item.series_uid, patient_id, item.is_image and not item.is_localizer)


def read_dicom_image(
    files: Sequence[SourceFile], selector: str | None, on_note: Callable[[str], None], fill_gaps: bool
) -> list[Scan]:
    """The selected series as a volume, or the channels of an image without slice positions, such as a radiograph."""
    images = select_series(files, selector, on_note)
    file, header = images[0].file, images[0].header
    with wrap_decode_errors(file, "a DICOM image"):
        if "MOSAIC" in (header.get("ImageType") or ()):
            raise UserError(f"{file}: is a mosaic of slices. Convert its series to NIfTI, as with dcm2niix")
        is_enhanced = "PerFrameFunctionalGroupsSequence" in header and images[0].orientation is not None
        is_volume = len({image.file.name for image in images}) > 1 or (is_enhanced and count_frames(header) > 1)
        modality, frame_of_reference = (str(header.get(name) or "") for name in ("Modality", "FrameOfReferenceUID"))
    if is_volume:
        series = read_series(images, fill_gaps=fill_gaps)
        for note in series.notes:
            on_note(note)
        scans = [series.scan]
    else:
        file = get_unique_file([image.file for image in images])
        is_inverted = header.get("PhotometricInterpretation") == "MONOCHROME1"
        scans = read_itk_channels(
            file, (lambda: np.stack(read_frames(file, header, images[0].pixel_offset))) if is_inverted else None
        )
    return [replace(scan, modality=modality, frame_of_reference=frame_of_reference) for scan in scans]


def read_series(images: Sequence[DicomObject], *, fill_gaps: bool = False, is_lidc: bool = False) -> DicomSeries:
    """`images` are from `select_series`. Their geometry and size are checked before any pixel is decoded.

    LIDC repeats some slices, and its contours are in the coordinates of the stored pixels, which must not be shifted.
    """
    source = get_common_path([image.file for image in images])
    headers = map_collecting_errors(_list_slices, images)
    # An archive is often kept beside its extracted directory, so equal headers are one slice.
    files = {header: image for image, frames in zip(images, headers, strict=True) for header in frames}
    check_voxel_count(source, (len(files), *max((header.shape for header in files), key=np.prod)))
    if np.ptp([(*header.shape, *header.spacing, *header.direction) for header in files], axis=0).max() > 1e-3:
        raise UserError(f"{source}: the slices differ in size, pixel spacing or orientation")
    first = next(iter(files))
    axes = np.reshape(first.direction, (3, 3))
    slices = _sort_unique_slices(files, axes[:, 2])
    if (duplicate_count := len(files) - len(slices)) and not is_lidc:
        raise UserError(f"{source}: {duplicate_count} slices repeat a position, as in a multi-echo series")
    depths = (np.array([header.position for header in slices]) - slices[0].position) @ axes[:, 2]
    planes, step, notes = _resample_slices(slices, depths, source, fill_gaps)
    geometry = Geometry((*first.spacing, step), slices[0].position, first.direction)
    positions = np.array([plane.position for plane in planes])
    tilt = measure_tilt(positions, geometry, first.shape, source)
    if tilt and is_lidc:
        raise UserError(f"{source}: has a gantry tilt of {tilt.degrees:.1f} degrees, which only 'pairs' corrects")
    check_voxel_count(source, (len(planes), *(tilt.corrected_shape if tilt else first.shape)))

    voxels = _read_planes(planes, files)
    if tilt:
        voxels, geometry = tilt.shift_slices(voxels), tilt.geometry
        notes.append(
            f"has a gantry tilt of {tilt.degrees:.1f} degrees; its slices were shifted onto an orthogonal grid"
        )
    scan = Scan(voxels, encode_grid(geometry), tilt=tilt, slice_positions=positions)
    return DicomSeries(scan, planes, duplicate_count, notes)


def _read_planes(planes: Sequence[SliceHeader], images: dict[SliceHeader, DicomObject]) -> Voxels:
    """Holds the frames of only one file beside the volume."""
    voxels: Voxels = np.empty((len(planes), *planes[0].shape), np.int16)
    indices_by_file = defaultdict(list)
    for index, plane in enumerate(planes):
        indices_by_file[images[plane].file].append(index)

    def read_file(indices: list[int]) -> None:
        nonlocal voxels
        image = images[planes[indices[0]]]
        frames = read_frames(image.file, image.header, image.pixel_offset)
        for index in indices:
            frame = frames[planes[index].frame_index]
            voxels = voxels.astype(np.result_type(voxels, frame), copy=False)
            voxels[index] = frame

    map_collecting_errors(read_file, indices_by_file.values())
    return voxels


def _check_file_size(item: DicomObject) -> None:
    header, syntax = item.header, item.header.file_meta.TransferSyntaxUID
    pixel_bits = header.get("Rows", 0) * header.get("Columns", 0) * header.get("BitsAllocated", 0)
    if not (syntax.is_compressed or syntax.is_deflated) and 8 * item.file.size < pixel_bits:
        raise ValueError("truncated")


def _list_slices(image: DicomObject) -> list[SliceHeader]:
    header, slices = image.header, []
    with wrap_decode_errors(image.file, "a complete DICOM slice"):
        frame_count, shape = count_frames(header), (int(header.Rows), int(header.Columns))
        check_voxel_count(image.file, (frame_count, *shape))
        _check_file_size(image)
        if frame_count != 1 and frame_count != len(header.get("PerFrameFunctionalGroupsSequence", ())):
            raise ValueError("its frames have no positions")
        uid, number = str(header.SOPInstanceUID), int(header.get("InstanceNumber") or 0)
        for index in range(frame_count):
            spacing, position, direction = get_frame_geometry(header, index)
            thickness = abs(float(get_frame_value(header, index, "SliceThickness") or 0)) or None
            slices.append(SliceHeader(uid, index, number, shape, position, direction, spacing[:2], thickness))
    return slices


def _sort_unique_slices(slices: Iterable[SliceHeader], normal: Voxels) -> list[SliceHeader]:
    """Sorts along `normal`. Of slices at one position, the one with the lowest instance number is kept."""
    unique: list[SliceHeader] = []
    previous_offset = -np.inf
    for offset, header in sorted(((normal @ it.position, it) for it in slices), key=itemgetter(0)):
        if offset - previous_offset > POSITION_TOLERANCE_MM:
            unique.append(header)
            previous_offset = offset
        elif header.instance_number < unique[-1].instance_number:
            unique[-1] = header
    return unique


def _resample_slices(
    slices: list[SliceHeader], offsets: Voxels, source: object, fill_gaps: bool
) -> tuple[list[SliceHeader], float, list[str]]:
    """Nearest-neighbor resampling to even spacing. Returns each plane's slice, the spacing and notes."""
    if len(slices) == 1:
        return slices, slices[0].thickness or 1, []
    steps = np.diff(offsets)
    median_step = median_low(steps)
    gaps = [
        f"between z = {slices[index].position[2]:g} and {slices[index + 1].position[2]:g} mm"
        for index in np.flatnonzero(steps > MIN_GAP_STEPS * median_step)
    ]
    gap_text = f"a gap {', '.join(gaps[:3])}{f' and {len(gaps) - 3} more' * (len(gaps) > 3)}"
    if gaps and not fill_gaps:
        raise UserError(f"{source}: has {gap_text}, at a slice spacing of {median_step:g} mm. --fill-gaps fills it")
    plane_count = round(offsets[-1] / median_step) + 1
    check_voxel_count(source, (plane_count, 2**12))
    even_offsets, step = np.linspace(0, offsets[-1], plane_count, retstep=True)
    nearest = np.searchsorted((offsets[:-1] + offsets[1:]) / 2, even_offsets)
    notes = []
    if plane_count != len(slices) or np.abs(offsets - even_offsets).max() > SPACING_TOLERANCE_STEPS * step:
        cause = gap_text if gaps else f"uneven steps of {steps.min():g} to {steps.max():g} mm"
        notes.append(f"has {cause}; resampled from {len(slices)} slices to {plane_count} by nearest neighbor")
    return [slices[index] for index in nearest], float(step), notes
