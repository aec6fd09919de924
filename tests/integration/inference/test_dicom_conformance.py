"""Validates SEG and RTSTRUCT output with `dciodvfy` of dicom3tools."""

import shutil
import subprocess

import pydicom
import pytest

from nnunet_meta.io.dicom_output import SourceSeries, write_segmentation, write_structure_set
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceDirectory
from tests.helpers.dicom_masks import REGIONS, generate_labels, write_dicom_mask, write_source_series


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dicom3tools is not installed")
@pytest.mark.parametrize(
    ("writer", "iod"), [(write_segmentation, "Segmentation"), (write_structure_set, "RTStructureSet")]
)
@pytest.mark.parametrize("regions", [REGIONS, {"long\\name " * 10: [1, 2]}])
def test_output_has_no_conformance_error(writer, iod, regions, tmp_path):
    write_dicom_mask(writer, path := tmp_path / "mask.dcm", write_source_series(tmp_path / "series"), regions=regions)
    lines = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr.splitlines()
    assert iod in lines
    assert [line for line in lines if "Error" in line] == []


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dicom3tools is not installed")
def test_segmentation_of_radiograph_without_preamble_has_no_conformance_error(tmp_path):
    source_path = next(write_source_series(tmp_path / "series", generate_labels()[2:3].astype("int16")).iterdir())
    content = pydicom.dcmread(source_path)
    content.SOPClassUID, content.Modality = pydicom.uid.DigitalXRayImageStorageForPresentation, "DX"
    del content.ImagePositionPatient, content.ImageOrientationPatient, content.FrameOfReferenceUID
    content.preamble = None
    content.save_as(source_path)

    [image] = read_image(source_path)
    source = SourceSeries(SourceDirectory(source_path.parent).list_files(), requires_positions=False)
    mask = Scan(image.voxels.astype("uint8"), image.grid)
    write_segmentation(path := tmp_path / "mask.dcm", mask, REGIONS, source, "model")
    lines = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr.splitlines()
    assert "Segmentation" in lines
    assert [line for line in lines if "Error" in line] == []
