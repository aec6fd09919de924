"""Writes and reads DICOM SEG and RTSTRUCT."""

import sys

import highdicom
import numpy as np
import pydicom
import pytest

from nnunet_meta import UserError
from nnunet_meta.io.dicom_output import write_segmentation, write_structure_set
from nnunet_meta.io.dicom_segments import read_dicom_segments
from nnunet_meta.io.planes import assign_planes
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.scan import Scan, align_scan, reorient_scan
from nnunet_meta.io.source_tree import SourceFile
from tests.helpers.dicom_masks import (
    OBLIQUE,
    PATIENT,
    REGIONS,
    SHAPE,
    generate_labels,
    write_dicom_mask,
    write_source_series,
)

LABELS = generate_labels()
each_writer = pytest.mark.parametrize("writer", [write_segmentation, write_structure_set])


@pytest.fixture
def series(tmp_path):
    return write_source_series(tmp_path / "series")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mask.dcm"


def read_masks(path, image):
    return {segment.name: segment.read_mask(image) for segment in read_dicom_segments(SourceFile.from_path(path))}


def assert_reads_back(path, image, labels=LABELS, regions=REGIONS):
    masks = read_masks(path, image)
    assert list(masks) == list(regions)
    for name, values in regions.items():
        assert np.array_equal(masks[name].voxels, np.isin(labels, values))


@each_writer
@pytest.mark.parametrize(
    ("labels", "regions"),
    [(LABELS, REGIONS), (LABELS, {"whole": [1, 2], "core": [2]}), (LABELS // 2, {"one": [1]}), (0 * LABELS, REGIONS)],
)
def test_mask_reads_back_voxel_for_voxel(writer, labels, regions, tmp_path, path):
    series = write_source_series(tmp_path / "series", orientation=OBLIQUE)
    assert_reads_back(path, write_dicom_mask(writer, path, series, labels, regions), labels, regions)


@each_writer
def test_unevenly_spaced_series_reads_back(writer, tmp_path, path):
    series = write_source_series(tmp_path / "series", offsets=[0, 2, 4.4, 6.4, 8.4, 10, 12, 14])
    assert_reads_back(path, write_dicom_mask(writer, path, series))


@each_writer
def test_segments_fill_the_gaps_of_a_series_as_its_image_does(writer, tmp_path, path):
    series = write_source_series(tmp_path / "series", offsets=[0, 1, 2, 7, 12, 13, 14, 15])
    [image] = read_image(series, fill_gaps=True)
    labels = (image.voxels + 1024).astype(np.uint8)
    write_dicom_mask(writer, path, series, labels)
    assert_reads_back(path, image, labels)


@each_writer
def test_output_for_a_tilted_series_lies_on_its_slices(writer, tmp_path, path):
    series = write_source_series(tmp_path / "series")
    for file in series.iterdir():
        content = pydicom.dcmread(file)
        x, y, z = content.ImagePositionPatient
        content.ImagePositionPatient = [x, round(y + 0.37 * z, 4), z]
        content.save_as(file)
    labels = read_image(series)[0].tilt.shift_slices(LABELS, is_mask=True)
    assert_reads_back(path, write_dicom_mask(writer, path, series, labels), labels)


@each_writer
def test_segment_of_another_frame_of_reference_is_refused(writer, series, tmp_path, path):
    write_dicom_mask(writer, path, series)
    with pytest.raises(UserError, match="another FrameOfReferenceUID"):
        read_masks(path, read_image(write_source_series(tmp_path / "other", study="1.8"))[0])


def test_segmentation_without_highdicom_names_the_extra(series, path, monkeypatch):
    write_dicom_mask(write_segmentation, path, series)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(UserError, match=r"nnunet-meta\[dicom-seg\]"):
        read_dicom_segments(SourceFile.from_path(path))


@each_writer
def test_output_references_its_source_and_is_marked_as_algorithmic(writer, series, path):
    write_dicom_mask(writer, path, series)
    content = pydicom.dcmread(path)
    values = {}
    for element in content.iterall():
        values.setdefault(element.keyword, set()).add(str(element.value))
    assert values["ReferencedSOPInstanceUID"] >= {pydicom.dcmread(file).SOPInstanceUID for file in series.iterdir()}
    assert values["SeriesInstanceUID"] - {content.SeriesInstanceUID} == {"1.2.3"}
    assert (content.StudyInstanceUID, content.FrameOfReferenceUID) == ("1.2.9", "1.2.9.1")
    assert {keyword: str(content[keyword].value) for keyword in PATIENT} == PATIENT
    assert values["SegmentAlgorithmType" if content.Modality == "SEG" else "ROIGenerationAlgorithm"] == {"AUTOMATIC"}
    assert "research" in content.SeriesDescription


@each_writer
@pytest.mark.parametrize("orientation", ["RAI", "ASL"])
def test_segments_are_read_for_an_image_in_another_axis_order(writer, orientation, series, path):
    labels = np.ones(SHAPE, np.uint8) + (LABELS == 2)
    image = write_dicom_mask(writer, path, series, labels)
    mask = read_masks(path, reorient_scan(image, orientation))["Läsion"]
    assert np.array_equal(align_scan(image, mask, "mask").voxels, LABELS == 2)


@each_writer
def test_segment_outside_the_image_is_refused(writer, series, path):
    write_dicom_mask(writer, path, series)
    with pytest.raises(UserError, match="'liver' lies outside the image"):
        read_masks(path, Scan.spaced(LABELS, (1, 1, 1)))


@pytest.mark.parametrize("segmentation_type", ["LABELMAP", "FRACTIONAL"])
def test_label_map_and_fractional_segmentations_are_read(segmentation_type, series, path):
    headers = [pydicom.dcmread(file) for file in sorted(series.iterdir(), reverse=True)]
    tissue = pydicom.sr.codedict.codes.SCT.Tissue
    descriptions = [
        highdicom.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for name, [n] in REGIONS.items()
    ]
    probabilities = np.where(LABELS[..., None] == [1, 2, 3], 0.6, 0.4)
    pixels = LABELS if segmentation_type == "LABELMAP" else probabilities
    arguments = headers, pixels, segmentation_type, descriptions, "1.3", 1, "1.4", 1, *"abcd"
    highdicom.seg.Segmentation(*arguments, transfer_syntax_uid=pydicom.uid.RLELossless).save_as(path)
    assert_reads_back(path, read_image(series)[0])


@pytest.mark.parametrize("attributes", [{"Rows": 65535, "Columns": 65535}, {"NumberOfFrames": 10**9}])
def test_oversized_segmentation_is_refused_before_decoding(attributes, series, path):
    write_dicom_mask(write_segmentation, path, series)
    (content := pydicom.dcmread(path)).update(attributes)
    content.save_as(path)
    with pytest.raises(UserError, match="over the limit"):
        read_dicom_segments(SourceFile.from_path(path))


@each_writer
def test_truncated_file_is_refused(writer, series, path):
    image = write_dicom_mask(writer, path, series)
    content = path.read_bytes()
    for size in (300, len(content) // 2, len(content) - 400):
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=r"mask\.dcm: damaged"):
            read_masks(path, image)


def test_image_is_refused_as_a_mask(series):
    with pytest.raises(UserError, match="has the modality CT"):
        read_dicom_segments(SourceFile.from_path(series / "99.dcm"))


@pytest.mark.parametrize(
    ("offsets", "thickness", "expected"),
    [
        ([1, 1, 5], None, {1: [0, 1], 5: [2]}),
        ([3], 2, {3: [0]}),
        ([2, 4], 2, {2: [0], 3: [0], 4: [1]}),
        ([0.5, 2.5, 4.5], None, {0: [0], 1: [0], 2: [1], 3: [1], 4: [2], 5: [2]}),
    ],
)
def test_assign_planes_covers_only_each_planes_thickness(offsets, thickness, expected):
    assert assign_planes(np.array(offsets, float), np.arange(8), thickness) == expected
