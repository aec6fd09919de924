"""Selects one series of images from the files of a DICOM export."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pydicom

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.dicom_frames import count_frames, get_frame_value, read_header
from nnunet_meta.io.errors import map_collecting_errors, wrap_decode_errors
from nnunet_meta.io.source_tree import SourceFile

MAX_LISTED_SERIES = 30
# Planes that are less parallel belong to another stack: about 25 degrees.
MIN_STACK_COSINE = 0.9
# A series with a larger share of slices in other planes is a localizer as a whole.
MAX_REFERENCE_IMAGE_SHARE = 0.25
# MR localizers have no ImageType of their own.
_LOCALIZER_DESCRIPTION = re.compile("locali[sz]er|scout|survey|surview|topogram", re.I)
_NON_IMAGE_MODALITIES = ("SEG", "RTDOSE")


class DicomObject(NamedTuple):
    file: SourceFile
    header: pydicom.Dataset
    pixel_offset: int | None
    series_uid: str
    is_image: bool
    is_localizer: bool
    orientation: tuple[float, ...] | None  # of the first frame


def read_object(file: SourceFile) -> DicomObject:
    """Reads only the header."""
    with wrap_decode_errors(file, "a DICOM file"):
        header, pixel_offset = read_header(file)
        sop_class = pydicom.uid.UID(header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID)
        # A truncated image must not pass for an object without pixels.
        has_pixels = "BitsAllocated" in header or "Image Storage" in sop_class.name
        if not has_pixels or header.get("Modality") in _NON_IMAGE_MODALITIES:
            return DicomObject(file, header, pixel_offset, "", is_image=False, is_localizer=False, orientation=None)
        is_localizer = "LOCALIZER" in (header.get("ImageType") or ())
        orientation = tuple(map(float, get_frame_value(header, 0, "ImageOrientationPatient") or ()))
        series_uid = str(header.get("SeriesInstanceUID") if "BitsAllocated" in header else header.SeriesInstanceUID)
        return DicomObject(
            file, header, pixel_offset, series_uid, True, is_localizer, orientation if len(orientation) == 6 else None
        )


def select_series(
    files: Sequence[SourceFile], selector: str | None = None, on_note: Callable[[str], None] | None = None
) -> list[DicomObject]:
    """The images of the series that `selector` names, or of the only series that is not a localizer.

    `selector` is a description, a modality or a series number, or else a part of a description.
    """
    objects, images_by_series = map_collecting_errors(read_object, files), defaultdict(list)
    for item in objects:
        if item.is_image:
            images_by_series[item.series_uid].append(item)
    if not (present := list(map(_remove_reference_images, images_by_series.values()))):
        modalities = format_truncated_list({str(item.header.get("Modality")) for item in objects})
        raise UserError(f"{get_common_path(files)}: contains no image, only DICOM objects of modality {modalities}")
    matches = present if selector is None else _match_series(present, selector)
    matches = list(filter(_is_volume, matches)) or matches
    # Channels that are selected one by one must not come from different patients.
    if len({str(images[0].header.get("PatientID") or "") for images in present} - {""}) > 1 and selector:
        raise UserError(f"{get_common_path(files)}: contains several patients. Put each in its own directory")
    if len(matches) != 1:
        raise _build_selection_error(files, matches or present, selector, len(matches))
    if on_note and selector is None and (skipped_count := len(files) - len(matches[0])):
        on_note(f"{skipped_count} DICOM files were skipped, as localizers or as no slices of a volume")
    return matches[0]


def get_common_path(files: Sequence[SourceFile]) -> str:
    if len(files) == 1:
        return str(files[0])
    return os.path.commonpath({file.directory.path.absolute() for file in files})


def _remove_reference_images(images: list[DicomObject]) -> list[DicomObject]:
    """Scanners add to a series an image in another plane, which shows where the slices are."""
    images = [image for image in images if not image.is_localizer] or images
    stack = _find_largest_stack(images)
    return stack if _count_slices(stack) >= (1 - MAX_REFERENCE_IMAGE_SHARE) * _count_slices(images) else images


def _find_largest_stack(images: list[DicomObject]) -> list[DicomObject]:
    """Includes the images with an incomplete header, so that their damage is reported."""
    counts = Counter[tuple[float, ...]]()
    for image in images:
        if image.orientation:
            counts[image.orientation] += count_frames(image.header)
    if not counts:
        return []
    normals = {orientation: np.cross(orientation[:3], orientation[3:]) for orientation in counts}
    normal = normals[counts.most_common(1)[0][0]]
    parallel = {orientation for orientation in counts if abs(normals[orientation] @ normal) > MIN_STACK_COSINE}
    return [image for image in images if image.orientation in parallel or "BitsAllocated" not in image.header]


def _count_slices(images: list[DicomObject]) -> int:
    return sum(count_frames(image.header) for image in images)


def _is_volume(images: list[DicomObject]) -> bool:
    first = images[0]
    is_localizer = first.is_localizer or _LOCALIZER_DESCRIPTION.search(_get_text(first, "SeriesDescription"))
    has_pixels = any("BitsAllocated" in image.header for image in images)
    return has_pixels and not is_localizer and len(_find_largest_stack(images)) == len(images)


def _get_text(image: DicomObject, keyword: str) -> str:
    with wrap_decode_errors(image.file, "a DICOM file"):
        value = image.header.get(keyword)
    return "" if value is None else str(value).strip()


def _match_series(present: list[list[DicomObject]], selector: str) -> list[list[DicomObject]]:
    pattern = selector.strip().casefold().replace("[", "[[]")

    def find_matches(keyword: str, pattern: str) -> list[list[DicomObject]]:
        return [images for images in present if fnmatchcase(_get_text(images[0], keyword).casefold(), pattern)]

    exact = (find_matches(keyword, pattern) for keyword in ("Modality", "SeriesDescription", "SeriesNumber"))
    return next(filter(None, exact), []) or find_matches("SeriesDescription", f"*{pattern}*")


def _build_selection_error(
    files: Sequence[SourceFile], listed: list[list[DicomObject]], selector: str | None, match_count: int
) -> UserError:
    """One line, without the patient's name or ID."""
    entries = []
    for images in listed[:MAX_LISTED_SERIES]:
        number, modality, description = (
            _get_text(images[0], keyword) for keyword in ("SeriesNumber", "Modality", "SeriesDescription")
        )
        entries.append(f"{number} {modality} {description!r} ({_count_slices(images)} slices)".lstrip())
    listing = "; ".join(entries + ["..."] * (len(listed) > MAX_LISTED_SERIES))
    cause = f"contains slices of {match_count} series"
    if selector is not None:
        cause = f"{match_count or 'no'} series match --series {selector!r}{'' if match_count else ', of'}"
    fix = "Select one with --series, by its description, modality or number"
    return UserError(f"{get_common_path(files)}: {cause}: {listing}. {fix}")
