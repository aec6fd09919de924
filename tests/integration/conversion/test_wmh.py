import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from tests.helpers.downloads import (
    check_splits,
    find_image,
    find_mask,
    generate_mask,
    generate_noise,
    read_details,
    read_geometry,
    read_splits,
    read_voxels,
    write_wmh,
    write_wmh_case,
)
from tests.helpers.paths import require_real_data


def test_wmh_keeps_official_test_set_and_stratifies_by_site(tmp_path):
    dataset = convert("wmh", write_wmh(tmp_path / "my test/dataverse_files", cases_per_site=5).parent, 1)
    assert dataset.list_test_cases() == ["test_Amsterdam_Philips_VU_.PETMR_01_160", "test_Utrecht_40"]
    assert check_splits(dataset) == (15, 2)
    for fold in read_splits(dataset):
        assert [read_details(dataset)[case]["site"] for case in fold.val] == ["Amsterdam_GE3T", "Singapore", "Utrecht"]


def test_wmh_reads_2017_layout_with_ignore_label(tmp_path):
    for directory in ("Utrecht/0", "Utrecht/2", "Singapore/50", "GE3T/100", "GE3T/101"):
        write_wmh_case(tmp_path / "test" / directory)
    dataset, case = convert("wmh", tmp_path / "test", 1), "Amsterdam_GE3T_100"
    assert check_splits(dataset) == (4, 1)
    assert dataset.read_dataset_json()["labels"] == {"background": 0, "lesion": 1, "ignore": 2}
    for channel, name in enumerate(["pre/FLAIR", "pre/T1"]):
        assert np.array_equal(read_voxels(find_image(dataset, case, channel)), generate_noise(("100", name)))
    assert np.array_equal(read_voxels(find_mask(dataset, case)), generate_mask(values=(1, 2)))
    assert read_geometry(tmp_path / "test/GE3T/100/wmh.nii.gz") != read_geometry(find_image(dataset, case))
    assert read_geometry(find_mask(dataset, case)) == read_geometry(find_image(dataset, case))


def test_wmh_reports_missing_mask_and_image(tmp_path):
    source = write_wmh(tmp_path / "wmh")
    (source / "training/Utrecht/1/wmh.nii.gz").unlink()
    (source / "test/Utrecht/40/pre/T1.nii.gz").unlink()
    with pytest.raises(UserError, match=r"(?s)Utrecht_40 \(T1.*missing.*Utrecht_1 \(wmh.*missing"):
        convert("wmh", source, 1)


def test_wmh_copies_real_scans():
    source = require_real_data("ms-lesions")
    dataset = convert("wmh", source, 1)
    assert dataset.list_training_cases() == ["wmh_19", "wmh_7"]
    assert find_image(dataset, "wmh_7", 1).read_bytes() == (source / "7/pre/T1.nii.gz").read_bytes()
    assert np.array_equal(read_voxels(find_mask(dataset, "wmh_7")), read_voxels(source / "7/wmh.nii.gz"))
