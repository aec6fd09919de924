"""Enhanced multi-frame files, gantry tilt, MONOCHROME1 and the selection of a series."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from nnunet_meta.exceptions import UserError
from nnunet_meta.io import dicom
from nnunet_meta.io.planes import compute_points
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.resampling import resample_mask
from nnunet_meta.io.scan import Scan
from tests.helpers.dicom_masks import PATIENT
from tests.helpers.downloads import write_dicom, write_series

PYDICOM_FILES = Path(pydicom.__file__).parent / "data/test_files"
CORONAL = [1, 0, 0, 0, 0, -1]
PLANE = np.arange(30, dtype=np.int16).reshape(5, 6)


def build_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def compress_files(directory):
    for path in directory.iterdir():
        (content := pydicom.dcmread(path)).compress(uid.RLELossless, generate_instance_uid=False)
        content.save_as(path)


def write_enhanced(path, indices, **tags):
    """Slice k is coronal at y = 3k, has its own slope and intercept, and has the value (k + 1) * PLANE - k."""
    frames = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=[7, 3 * k, 9])],
            PlaneOrientationSequence=[build_item(ImageOrientationPatient=CORONAL)],
            PixelMeasuresSequence=[build_item(PixelSpacing=[2, 0.25])],
            PixelValueTransformationSequence=[build_item(RescaleSlope=k + 1, RescaleIntercept=-k)],
        )
        for k in indices
    ]
    tags |= {"SOPClassUID": uid.EnhancedCTImageStorage, "PerFrameFunctionalGroupsSequence": frames}
    write_dicom(path, np.stack([PLANE] * len(indices)), 0, **tags)


def write_tilted(directory, angle=0.4):
    """A bright rod along the table's axis, at x = 4 and y = 14."""
    column = np.array([0, np.cos(angle), -np.sin(angle)])
    y = np.arange(30)[:, None] * column[1]
    pixels = (1000 * np.exp(-((y - 14) ** 2 + (np.arange(9) - 4) ** 2) / 4)).astype(np.int16)
    for k in range(8):
        tags = {"ImagePositionPatient": [0, 0, 3 * k], "ImageOrientationPatient": [1, 0, 0, *column.round(6).tolist()]}
        write_dicom(directory / f"{k}.dcm", pixels, 0, PixelSpacing=[1, 1], RescaleIntercept=0, **tags)
    return np.stack([pixels] * 8)


def compute_centroids(scan):
    """The physical center of each slice's values."""
    indices, weights = np.indices(scan.voxels.shape), scan.voxels / scan.voxels.sum(axis=(1, 2), keepdims=True)
    return compute_points((indices * weights).sum(axis=(2, 3)).T, scan.geometry)


@pytest.mark.parametrize("layout", ["file", "directory", "concatenation", "compressed"])
def test_enhanced_image_uses_attributes_of_each_frame(tmp_path, layout):
    parts = [[3, 0], [4, 2, 1]] if layout == "concatenation" else [[3, 0, 4, 2, 1]]
    for number, indices in enumerate(parts):
        write_enhanced(tmp_path / f"IM{number}", indices)
    if layout == "compressed":
        compress_files(tmp_path)
    [scan] = read_image(tmp_path / "IM0" if layout == "file" else tmp_path)
    assert np.array_equal(scan.voxels, [(k + 1) * PLANE - k for k in range(5)])
    assert scan.geometry[:2] == ((0.25, 2, 3), (7, 0, 9))


@pytest.mark.parametrize(
    ("indices", "tags", "message"),
    [
        ([0, 1, 0, 1], {}, "2 slices repeat a position"),
        ([0, 1, 2, 5], {}, "has a gap"),
        ([0, 1, 2], {"Rows": 30000, "Columns": 30000}, "over the limit"),
        ([0, 1], {"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
    ],
)
def test_enhanced_image_is_rejected_before_decoding(tmp_path, monkeypatch, indices, tags, message):
    write_enhanced(tmp_path / "a.dcm", indices, **tags)
    monkeypatch.delattr(dicom, "read_frames")
    with pytest.raises(UserError, match=message):
        read_image(tmp_path / "a.dcm")


@pytest.mark.parametrize("angle", [0.4, -0.3])
def test_gantry_tilt_keeps_physical_positions(tmp_path, angle):
    stored, notes = write_tilted(tmp_path, angle), []
    [scan] = read_image(tmp_path, on_note=notes.append)
    assert np.allclose(compute_centroids(scan)[:, :2], (4, 14), atol=0.02)
    assert np.allclose(scan.voxels.sum(axis=(1, 2)), stored.sum(axis=(1, 2)), rtol=0.002)
    assert f"gantry tilt of {np.degrees(abs(angle)):.1f} degrees" in notes[0]


def test_mask_on_tilted_slices_is_shifted_with_them(tmp_path):
    mask = sitk.GetImageFromArray((write_tilted(tmp_path) > 300).astype(np.uint8))
    mask.CopyInformation(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path))))
    shifted = resample_mask(Scan.from_image(mask), read_image(tmp_path)[0], "the mask", [].append)
    assert np.allclose(compute_centroids(shifted)[:, :2], (4, 14), atol=0.7)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize(
    ("modality", "dtype", "expected"),
    [("MR", np.uint16, 4095 - PLANE), ("MR", np.int16, -1 - PLANE), ("CT", np.int16, PLANE)],
)
def test_monochrome1_is_inverted_unless_quantitative(tmp_path, is_compressed, modality, dtype, expected):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11, "RescaleIntercept": 0}
    for z in range(2):
        write_dicom(tmp_path / f"{z}.dcm", PLANE.astype(dtype), z, Modality=modality, **tags)
    if is_compressed:
        compress_files(tmp_path)
    assert np.array_equal(read_image(tmp_path)[0].voxels, [expected] * 2)
    assert np.array_equal(read_image(tmp_path / "0.dcm")[0].voxels, expected)


@pytest.mark.parametrize("suffix", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_series_decodes_transfer_syntax(tmp_path, suffix):
    content = pydicom.dcmread(PYDICOM_FILES / f"MR_small_{suffix}.dcm")
    for z in range(2):
        content.ImagePositionPatient, content.SOPInstanceUID = [0, 0, z], f"1.2.{z}"
        content.save_as(tmp_path / f"{z}.dcm")
    expected = pydicom.dcmread(PYDICOM_FILES / "MR_small.dcm").pixel_array
    assert np.array_equal(read_image(tmp_path)[0].voxels, [expected] * 2)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_series_reads_pixel_length_that_resembles_value_representation(tmp_path, syntax):
    expected = write_series(tmp_path, [0, 2], shape=(33, 257))  # 0x4242 bytes
    for path in tmp_path.iterdir():
        (content := pydicom.dcmread(path)).file_meta.TransferSyntaxUID = syntax
        content.save_as(path)
    assert np.array_equal(read_image(tmp_path)[0].voxels, expected)


def test_series_skips_localizers_and_objects_without_pixels(tmp_path):
    expected, notes = write_series(tmp_path), []
    for name in ("rtstruct", "rtplan", "rtdose", "test-SR", "waveform_ecg", "liver_1frame", "SC_rgb_rle"):
        shutil.copy(PYDICOM_FILES / f"{name}.dcm", tmp_path)
    write_dicom(tmp_path / "a.dcm", PLANE, 0, "1.2.4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_dicom(tmp_path / "b.dcm", PLANE, 0, ImageOrientationPatient=CORONAL)
    write_dicom(tmp_path / "c.dcm", PLANE, 0, "1.2.5")
    write_dicom(tmp_path / "d.dcm", PLANE, 0, "1.2.5", ImageOrientationPatient=CORONAL)
    assert np.array_equal(read_image(tmp_path, on_note=notes.append)[0].voxels, expected)
    assert notes[0].startswith("11 DICOM files were skipped")


@pytest.mark.parametrize("length", [0, 140, 400, 500, 600, 700, 900])
def test_series_rejects_truncated_last_slice(tmp_path, length):
    write_series(tmp_path)
    (path := tmp_path / "1-001.dcm").write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"1-001\.dcm: damaged"):
        read_image(tmp_path)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory, voxels = tmp_path_factory.mktemp("study"), {}
    for number, (modality, text) in enumerate([("CT", "Chest"), ("MR", "T2 [ax]"), ("MR", "T2 FLAIR"), ("MR", "T2")]):
        tags = {"Modality": modality, "SeriesDescription": text, "SeriesNumber": number, **PATIENT}
        voxels[number] = write_series(directory / f"SE{number}", [0, 2], series=f"1.2.{number}", **tags)
    return directory, voxels


@pytest.mark.parametrize(("selector", "number"), [("ct", 0), ("[ax]", 1), ("flair", 2), ("T2", 3), ("1", 1)])
def test_selector_selects_series(study, selector, number):
    assert np.array_equal(read_image(study[0], series=selector)[0].voxels, study[1][number])


@pytest.mark.parametrize(("selector", "cause"), [(None, "of 4 series"), ("MR", "3 series match"), ("T1", "no series")])
def test_selection_error_lists_series_without_patient(study, selector, cause):
    with pytest.raises(UserError, match=rf"{cause}.*2 MR 'T2 FLAIR' \(2 slices\).*--series") as error:
        read_image(study[0], series=selector)
    assert not any(value in str(error.value) for value in PATIENT.values())


def test_selector_rejects_several_patients(tmp_path):
    write_series(tmp_path / "a", [0, 2], PatientID="A")
    write_series(tmp_path / "b", [0, 2], series="1.2.4", PatientID="B", Modality="MR")
    with pytest.raises(UserError, match="several patients"):
        read_image(tmp_path, series="MR")
