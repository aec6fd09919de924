import shutil

import h5py
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.convert import convert
from nnunet_meta.data.patients import COPIES_FILE, read_patients
from nnunet_meta.options import PlanOptions
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN
from nnunet_meta.preprocessing.cohort import build_cohort
from nnunet_meta.utils.filesystem import read_json
from tests.helpers import downloads
from tests.helpers.downloads import check_splits, find_mask, read_record, read_splits, read_voxels, write_fbts_slice
from tests.helpers.paths import require_real_data
from tests.helpers.support import hash_directory


@pytest.fixture
def fbts(tmp_path):
    return downloads.write_fbts(tmp_path / "fbts")


def test_fbts_holds_out_one_patient_per_tumor_class(fbts):
    dataset = convert("fbts", fbts, 1)
    assert check_splits(dataset) == (12, 3)
    assert {int(read_patients(dataset)[case]) // 5 for case in dataset.list_test_cases()} == {0, 1, 2}


def test_fbts_transposes_slices_and_keeps_values(fbts):
    dataset = convert("fbts", fbts, 1, test_fraction=0)
    assert np.argwhere(read_voxels(dataset.raw / "labelsTr/fbts_0007.nii.gz")).tolist() == [[1, 5]]
    assert read_voxels(dataset.raw / "imagesTr/fbts_0007_0000.nii.gz")[1, 5] == 907


def test_fbts_merges_ids_that_differ_in_trailing_letter(tmp_path):
    for number, patient in enumerate(["MR040240", "MR040240B", "MR040240C"], 1):
        write_fbts_slice(tmp_path / "fbts" / f"{number}.mat", patient)
    assert set(read_patients(convert("fbts", tmp_path / "fbts", 1)).values()) == {"MR040240"}


def test_fbts_converts_zips_like_directories(fbts):
    def hash_converted_files(**options):
        """Without the two records that hold modification times or digests of them."""
        raw = convert("fbts", fbts, 1, **options).raw
        files = {path: digest for path, digest in hash_directory(raw).items() if not path.match(MANIFEST_PATTERN)}
        return files | {raw / COPIES_FILE: read_json(raw / COPIES_FILE)["groups"]}

    expected = hash_converted_files()
    for part in ("part0", "part1"):
        shutil.make_archive(fbts / part, "zip", fbts / part)
    shutil.rmtree(fbts / "part0")
    assert hash_converted_files(overwrite=True) == expected


def test_fbts_scales_spacing_to_constant_field_of_view(fbts):
    assert sitk.ReadImage(find_mask(convert("fbts", fbts, 1), "fbts_0001")).GetSpacing() == pytest.approx(
        [16 * 0.49] * 2
    )


def test_fbts_classes_option_writes_one_label_per_class(fbts):
    dataset = convert("fbts", fbts, 1, classes=True)
    assert dataset.read_dataset_json()["labels"] == {"background": 0, "meningioma": 1, "glioma": 2, "pituitary": 3}
    assert [read_voxels(find_mask(dataset, f"fbts_{number:04}")).max() for number in (1, 11, 21)] == [1, 2, 3]


def test_fbts_official_folds_are_kept_with_caveat(fbts):
    with pytest.raises(UserError, match=r"cvind\.mat: the file is missing"):
        convert("fbts", fbts, 1, official_folds=True)
    official = np.arange(30) // 2 % 5 + 1.0
    official[0] = 2
    with h5py.File(fbts / "cvind.mat", "w") as file:
        file["cvind"] = official[None]
    (fbts / "part0/5.mat").unlink()
    dataset = convert("fbts", fbts, 1, official_folds=True)
    expected = [[f"fbts_{n + 1:04}" for n in np.flatnonzero(official == fold) if n != 4] for fold in range(1, 6)]
    assert [fold.val for fold in build_cohort(dataset, PlanOptions()).folds] == expected
    assert "divide-patients" in dataset.results.name
    assert "divide some patients (1)" in dataset.read_dataset_json()["caveat"]


def test_fbts_rejects_png_copy(tmp_path):
    downloads.write_raster(tmp_path / "png/1.png", downloads.generate_mask((9, 9)))
    with pytest.raises(UserError, match="PNG copies lack the patient IDs"):
        convert("fbts", tmp_path / "png", 1)


def test_convert_reports_every_damaged_file_and_keeps_old_dataset(fbts, nnunet_root):
    convert("fbts", fbts, 1)
    before = hash_directory(nnunet_root / "nnUNet_raw")
    (fbts / "part0/3.mat").write_bytes((fbts / "part0/3.mat").read_bytes()[:900])
    (fbts / "part1/8.mat").write_text("MATLAB 5.0 MAT-file")
    with pytest.raises(UserError, match=r"(?s)3\.mat: damaged.*8\.mat: damaged"):
        convert("fbts", fbts, 1, overwrite=True)
    assert hash_directory(nnunet_root / "nnUNet_raw") == before


def test_convert_rejects_used_dataset_id(fbts, nnunet_root):
    convert("fbts", fbts, 1)
    with pytest.raises(UserError, match="--overwrite"):
        convert("fbts", fbts, 1, name="Other")
    (nnunet_root / "nnUNet_results/Dataset001_FBTS").mkdir(parents=True)
    with pytest.raises(UserError, match="would not match new raw data"):
        convert("fbts", fbts, 1, overwrite=True)


def test_fbts_converts_every_real_file():
    source = require_real_data("fbts")
    dataset = convert("fbts", source, 1, test_fraction=0)
    assert len(dataset.list_training_cases()) == len(list(source.glob("*/*.mat")))
    assert all(read_voxels(mask).any() for mask in (dataset.raw / "labelsTr").iterdir())


def test_fbts_real_official_folds_divide_patients():
    dataset = convert("fbts", require_real_data("fbts"), 1, official_folds=True)
    with h5py.File(require_real_data("fbts") / "cvind.mat") as file:
        official = file["cvind"][0]
    for number, fold in enumerate(read_splits(dataset), 1):
        assert {official[int(case[5:]) - 1] for case in fold.val} == {number}
    assert read_record(dataset)["caveat"]


def test_fbts_real_mask_matches_its_border():
    (path, *_) = sorted(require_real_data("fbts").glob("*/*.mat"))
    rows, columns = np.nonzero(read_voxels(find_mask(convert("fbts", path.parent, 1), f"fbts_{int(path.stem):04}")))
    with h5py.File(path) as file:
        x, y = file["cjdata/tumorBorder"][()].reshape(-1, 2).T - 1
    assert [columns.min(), columns.max(), rows.min(), rows.max()] == pytest.approx(
        [x.min(), x.max(), y.min(), y.max()], abs=2
    )
