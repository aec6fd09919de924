"""`lesions` on files and datasets."""

import csv

import numpy as np
import pytest
from scipy import ndimage

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.lesions import lesions
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.source import Case, Source, read_scan
from nnunet_meta.io.scan import Scan
from nnunet_meta.preprocessing.brain_extraction import extract_brain
from tests.helpers.paths import require_real_data
from tests.helpers.support import hash_directory
from tests.helpers.synthetic_images import HEAD_SPACING, generate_head


@pytest.fixture
def scan_directory(tmp_path):
    (tmp_path / "scans").mkdir()
    Scan.spaced(generate_head()[0], HEAD_SPACING).save(tmp_path / "scans" / "one.nii.gz")
    return tmp_path / "scans"


@pytest.mark.parametrize("patient", ["7", "19"])
def test_extract_brain_removes_no_real_lesion_voxel(patient):
    directory = require_real_data("ms-lesions") / patient
    flair, reference = (
        read_scan(directory / "pre" / "FLAIR.nii.gz").voxels,
        read_scan(directory / "wmh.nii.gz").voxels > 0,
    )
    # These scans come without a skull, so a synthetic one is added.
    distance = ndimage.distance_transform_edt(ndimage.binary_fill_holes(flair[::2, ::2, ::2] != 0) == 0, 2)
    distance = distance.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    scalp = (distance > 7) & (distance < 13)
    with_skull = extract_brain(np.where(scalp, flair.max(), flair + 1), (1, 1, 1))
    assert with_skull[scalp].mean() < 0.01
    for brain in (extract_brain(flair, (1, 1, 1)), with_skull):
        assert brain[reference & (flair != 0)].all()


def test_lesions_reports_volume_and_centroid(scan_directory, tmp_path, capsys):
    main(["lesions", "-i", str(scan_directory), "-o", str(tmp_path / "result")])
    with (tmp_path / "result" / "lesions.csv").open() as table:
        rows = [[float(row[key]) for key in ("ml", "x_mm", "y_mm", "z_mm")] for row in csv.DictReader(table)]
    # The median filter removes each slice's four corners.
    assert rows == [[2 * 32 * 0.016, 65, 85, 82], [21 * 0.016, 104, 104, 56]]
    mask = read_scan(tmp_path / "result" / "one.nii.gz")
    assert (mask.voxels.sum(), mask.geometry.spacing) == (85, HEAD_SPACING)
    assert capsys.readouterr().out.split()[-3:] == ["one", "2", "1.36"]


def test_lesions_takes_factor_channel_and_brain_masks_from_dataset(tmp_path):
    def create_loader(seed):
        image, radius, reference = generate_head(seed)
        half = (radius < 64) & (np.arange(88) < 44)
        channels = [Scan.spaced(voxels, HEAD_SPACING) for voxels in (-image, image, half.astype(np.uint8))]
        return lambda: Case(f"head{seed}", str(seed), channels, Scan.spaced(reference, HEAD_SPACING))

    labels = {"background": 0, "lesion": 1}
    dataset = write_dataset(
        Source("Heads", ["T1", "FLAIR", "brain_mask"], labels, [create_loader(0), create_loader(1)]), 1
    )
    result = lesions(dataset=1, input=dataset.raw / "imagesTr", output=tmp_path / "result")
    assert result["cases"] == {name: {"lesions": 1, "ml": 1.024} for name in ("head0", "head1")}
    assert result["training_dice"] == pytest.approx(2 * 64 / (64 + 97))
    (dataset.raw / "imagesTr" / "head1_0002.nii.gz").unlink()
    with pytest.raises(UserError, match="lacks head1_0002"):
        lesions(dataset=1, input=dataset.raw / "imagesTr", output=tmp_path / "other")


def test_lesions_rejects_invalid_input_without_writing(scan_directory, tmp_path):
    Scan.spaced(np.ones((4, 4, 4), np.uint8), HEAD_SPACING).save(tmp_path / "small.nii.gz")
    lesions(input=scan_directory, output=tmp_path / "done")
    (scan_directory / "broken.nii.gz").write_bytes((scan_directory / "one.nii.gz").read_bytes()[:999])
    Scan.spaced(np.ones((9, 9), np.float32), (1, 1)).save(scan_directory / "flat.nii.gz")
    before = hash_directory(tmp_path)
    for options, message in [
        ({}, "broken.nii.gz: damaged"),
        ({"input": scan_directory / "flat.nii.gz"}, "is not a 3D volume"),
        ({"output": tmp_path / "done"}, "add --overwrite"),
        ({"output": scan_directory, "overwrite": True}, "is the input"),
        ({"input": scan_directory / "one.nii.gz", "brain_masks": tmp_path / "small.nii.gz"}, r"has size \(4, 4, 4\)"),
        ({"brain_masks": tmp_path}, "no mask for broken, flat, one"),
        ({"input": tmp_path / "absent"}, "does not exist"),
        ({"output": None}, "Specify -i and -o"),
        ({"factor": -1}, "factor=-1"),
    ]:
        with pytest.raises(UserError, match=message):
            lesions(**{"input": scan_directory, "output": tmp_path / "new", **options})
    assert hash_directory(tmp_path) == before
