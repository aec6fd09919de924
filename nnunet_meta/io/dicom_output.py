"""Writes a mask as a DICOM Segmentation (SEG) or RT Structure Set (RTSTRUCT) that references its source series."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.uid import RTStructureSetStorage, generate_uid

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.contours import trace_polygons
from nnunet_meta.io.dicom_frames import get_frame_geometry, get_frame_value, read_header
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.geometry import Voxels
from nnunet_meta.io.planes import compute_points, sample_plane
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile

PRODUCT_NAME = "nnunet-meta"
DESCRIPTION = "Automatic segmentation, for research use only"
SERIES_NUMBER = 9001
MAX_LONG_STRING_BYTES = 64
# The class that the standard prescribes for a reference to a study.
STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
COLORS = ((230, 25, 75), (60, 180, 75), (0, 130, 200), (255, 225, 25), (245, 130, 48), (145, 30, 180), (70, 240, 240))

type Regions = Mapping[str, Sequence[int]]
"""The mask's values for each segment, by name."""


class SourceSeries:
    """The headers of the DICOM images that a mask was computed from."""

    def __init__(self, files: Sequence[SourceFile], *, requires_positions: bool) -> None:
        self.headers = list({header.SOPInstanceUID: header for header, _ in map(read_header, files)}.values())
        self.first = first = self.headers[0]
        self.frames = [(header, i) for header in self.headers for i in range(int(header.get("NumberOfFrames") or 1))]
        has_positions = get_frame_value(first, 0, "ImagePositionPatient") is not None
        required = ["StudyInstanceUID", *["FrameOfReferenceUID"] * (has_positions or requires_positions)]
        if missing := [keyword for keyword in required if not first.get(keyword)]:
            raise UserError(f"{files[0]}: lacks {' and '.join(missing)}, which the output must reference")
        with wrap_decode_errors(files[0], "a DICOM image with a position"):
            self.planes = [get_frame_geometry(*frame) for frame in self.frames if has_positions or requires_positions]

    def sample_mask(self, mask: Scan) -> Voxels:
        """One plane per frame. The mask's grid differs from the frames' after gantry tilt or uneven spacing."""
        shape = (self.first.Rows, self.first.Columns)
        if len(self.frames) == 1:
            return mask.voxels.reshape(1, *shape)
        image = mask.image
        return np.stack([sample_plane(image, plane, shape) for plane in self.planes])


def write_segmentation(path: Path, mask: Scan, regions: Regions, source: SourceSeries, model_name: str) -> None:
    """Writes a binary SEG, which more viewers read than a label map SEG, and whose segments may overlap."""
    algorithm = highdicom.AlgorithmIdentificationSequence(
        _format_long_string(model_name), codes.DCM.ArtificialIntelligence, version(PRODUCT_NAME)
    )
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            _format_long_string(name),
            codes.SCT.Tissue,
            codes.SCT.Tissue,
            "AUTOMATIC",
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*_get_color(number)),
        )
        for number, name in enumerate(regions, 1)
    ]
    planes = source.sample_mask(mask)
    is_label_map = list(map(list, regions.values())) == [[number] for number in range(1, len(regions) + 1)]
    if not is_label_map:
        planes = np.stack([np.isin(planes, values) for values in regions.values()], axis=-1)
    content = highdicom.seg.Segmentation(
        source.headers,
        planes,
        "BINARY",
        descriptions,
        content_label="RESEARCH",
        content_description=DESCRIPTION,
        content_qualification="RESEARCH",
        device_serial_number="0",
        pixel_measures=_unify_frame_geometry(source, mask),
        **_build_series_arguments(),
    )
    if not source.planes:
        content.PatientOrientation = source.first.get("PatientOrientation")
    content.save_as(path)


def _unify_frame_geometry(source: SourceSeries, mask: Scan) -> highdicom.PixelMeasuresSequence | None:
    """highdicom needs one shared orientation, which scanners store per frame, or round differently in each file."""
    if not source.planes:
        return None
    orientation = get_frame_value(source.first, 0, "ImageOrientationPatient")
    spacing = get_frame_value(source.first, 0, "PixelSpacing")
    thickness = abs(float(get_frame_value(source.first, 0, "SliceThickness") or 0))
    step = mask.geometry.spacing[2] if len(source.planes) > 1 else thickness or 1
    measures = highdicom.PixelMeasuresSequence(spacing, thickness or step, step)
    for header in source.headers:
        if shared := header.get("SharedFunctionalGroupsSequence"):
            shared[0].PlaneOrientationSequence = [_build_item(ImageOrientationPatient=orientation)]
            shared[0].PixelMeasuresSequence = measures
        else:
            header.ImageOrientationPatient, header.SliceThickness = orientation, measures[0].SliceThickness
    return measures


def write_structure_set(path: Path, mask: Scan, regions: Regions, source: SourceSeries, model_name: str) -> None:
    """Writes implicit VR, in which the points of one contour are not limited to 64 KiB."""
    content = highdicom.base.SOPClass(
        source.first.StudyInstanceUID,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        **_build_series_arguments(),
    )
    content.copy_patient_and_study_information(source.first)
    frame_of_reference, planes = source.first.FrameOfReferenceUID, source.sample_mask(mask)
    series = _build_item(
        SeriesInstanceUID=source.first.SeriesInstanceUID,
        ContourImageSequence=list(map(_build_image_reference, source.headers)),
    )
    study = _build_item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS_UID,
        ReferencedSOPInstanceUID=source.first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    attributes = _build_item(
        OperatorsName="",
        FrameOfReferenceUID=frame_of_reference,
        PositionReferenceIndicator=source.first.get("PositionReferenceIndicator"),
        StructureSetLabel="RESEARCH",
        StructureSetDescription=DESCRIPTION,
        StructureSetDate=content.InstanceCreationDate,
        StructureSetTime=content.InstanceCreationTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _build_item(FrameOfReferenceUID=frame_of_reference, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            _build_item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=frame_of_reference,
                ROIName=_format_long_string(name),
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=_format_long_string(model_name),
            )
            for number, name in enumerate(regions, 1)
        ],
        ROIContourSequence=[
            _build_roi_contours(number, np.isin(planes, values), source)
            for number, values in enumerate(regions.values(), 1)
        ],
        RTROIObservationsSequence=[
            _build_item(
                ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType="", ROIInterpreter=""
            )
            for number in range(1, len(regions) + 1)
        ],
    )
    content.update(attributes)
    content.save_as(path)


def _build_roi_contours(number: int, planes: Voxels, source: SourceSeries) -> pydicom.Dataset:
    contours = []
    for index in np.flatnonzero(planes.any(axis=(1, 2))):
        for polygon in trace_polygons(planes[index]):
            points = compute_points(np.insert(polygon, 0, 0, axis=1), source.planes[index])
            contour = _build_item(
                ContourImageSequence=[_build_image_reference(*source.frames[index])],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{value:.4f}" for value in points.ravel()],
            )
            contours.append(contour)
    item = _build_item(ReferencedROINumber=number, ROIDisplayColor=list(_get_color(number)))
    if contours:
        item.ContourSequence = contours
    return item


def _build_image_reference(header: pydicom.Dataset, frame_index: int | None = None) -> pydicom.Dataset:
    item = _build_item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)
    if frame_index is not None and "NumberOfFrames" in header:
        item.ReferencedFrameNumber = frame_index + 1
    return item


def _build_series_arguments() -> dict[str, Any]:
    return {
        "series_instance_uid": generate_uid(None),
        "series_number": SERIES_NUMBER,
        "series_description": DESCRIPTION,
        "sop_instance_uid": generate_uid(None),
        "instance_number": 1,
        "manufacturer": PRODUCT_NAME,
        "manufacturer_model_name": PRODUCT_NAME,
        "software_versions": version(PRODUCT_NAME),
        "specific_character_set": "ISO_IR 192",
    }


def _build_item(**attributes: Any) -> pydicom.Dataset:
    item = pydicom.Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def _format_long_string(text: str) -> str:
    """DICOM's LO has a maximum length, and allows neither backslashes nor control characters."""
    return re.sub(r"[\\\x00-\x1f]", "_", text).encode()[:MAX_LONG_STRING_BYTES].decode(errors="ignore")


def _get_color(number: int) -> tuple[int, int, int]:
    return COLORS[(number - 1) % len(COLORS)]
