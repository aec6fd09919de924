import shutil

import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.convert import convert
from nnunet_meta.commands.submission import submission
from nnunet_meta.data.patients import read_patients
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.downloads import (
    BRATS_NAMES,
    check_splits,
    find_image,
    find_mask,
    generate_mask,
    generate_noise,
    list_labeled_cases,
    read_details,
    read_geometry,
    read_record,
    read_splits,
    read_voxels,
    write_brats,
    write_brats_case,
    write_volume,
)

FIRST, SECOND, THIRD = (BRATS_NAMES[2020].format(number) for number in (1, 2, 3))
SURVIVAL = f"""Brats20ID,Age,Survival_days,Extent_of_Resection
{FIRST},60.463,1289,GTR
{SECOND},NA,ALIVE (361 days later),NA
BraTS20_Training_099,50,10,STR
"""


@pytest.fixture
def source(tmp_path):
    return tmp_path / "brats"


@pytest.mark.parametrize("year", BRATS_NAMES)
def test_brats_writes_nested_regions_and_submission_restores_labels(source, tmp_path, year):
    dataset, case = convert("brats", write_brats(source, year), 1), BRATS_NAMES[year].format(1)
    assert dataset.name == f"Dataset001_BraTS{year}"
    assert check_splits(dataset) == (5, 1)
    description = dataset.read_dataset_json()
    assert list(description["channel_names"].values()) == ["T1", "T1ce", "T2", "FLAIR"]
    assert list(description["labels"].values()) == [0, [1, 2, 3], [2, 3], [3]]
    assert description["regions_class_order"] == [1, 2, 3]
    assert all(
        np.array_equal(read_voxels(find_image(dataset, case, index)), generate_noise((case, index)))
        for index in range(4)
    )
    assert np.array_equal(read_voxels(find_mask(dataset, case)), generate_mask(values=(1, 2, 3)))

    main(["submission", "-i", str(find_mask(dataset, case).parent), "-o", str(tmp_path / "upload")])
    (original,) = source.rglob(f"{case}?seg.nii.gz")
    assert np.array_equal(read_voxels(tmp_path / f"upload/{case}.nii.gz"), read_voxels(original))
    assert read_geometry(tmp_path / f"upload/{case}.nii.gz") == read_geometry(original)


def test_brats_copies_images_byte_for_byte(source):
    dataset = convert("brats", write_brats(source, 2020), 1)
    assert find_image(dataset, FIRST, 1).read_bytes() == (source / FIRST / f"{FIRST}_t1ce.nii.gz").read_bytes()


def test_brats_reads_uncompressed_copy_with_misnamed_mask(source):
    write_brats(source, 2020, suffix=".nii")
    (source / FIRST / f"{FIRST}_seg.nii").rename(source / FIRST / "W39_1998.09.19_Segm.nii")
    dataset = convert("brats", source, 1)
    assert np.array_equal(read_voxels(find_mask(dataset, FIRST)), generate_mask(values=(1, 2, 3)))
    assert np.array_equal(read_voxels(find_image(dataset, FIRST)), generate_noise((FIRST, 0)))


def test_brats_groups_visits_by_patient_and_accepts_absent_label(source):
    write_brats_case(write_brats(source, 2023), "BraTS-GLI-00001-001")
    write_volume(
        source / "BraTS-GLI-00001-001/BraTS-GLI-00001-001-seg.nii.gz", generate_mask(values=(2, 1)), origin=(0, -239, 0)
    )
    dataset = convert("brats", source, 1)
    assert check_splits(dataset) == (5, 1)
    assert read_patients(dataset)["BraTS-GLI-00001-001"] == read_patients(dataset)["BraTS-GLI-00001-000"]
    assert np.array_equal(read_voxels(find_mask(dataset, "BraTS-GLI-00001-001")), generate_mask(values=(1, 2)))


@pytest.mark.parametrize("year", [2018, 2020])
def test_brats_selects_modality_grade_and_whole_tumor(source, year):
    dataset = convert("brats", write_brats(source, year), 1, modality="T1c", whole_tumour=True, grade="lgg")
    cases = [BRATS_NAMES[year].format(number) for number in (3, 6)]
    assert list_labeled_cases(dataset) == cases
    assert dataset.read_dataset_json()["channel_names"] == {"0": "T1ce"}
    assert "regions_class_order" not in dataset.read_dataset_json()
    assert np.array_equal(read_voxels(find_image(dataset, cases[0])), generate_noise((cases[0], 1)))
    assert np.array_equal(read_voxels(find_mask(dataset, cases[0])), generate_mask())


def test_brats_stratifies_folds_by_grade(source):
    dataset = convert("brats", write_brats(source, 2019, cases=15), 1, test_fraction=0)
    for fold in read_splits(dataset):
        assert sorted(read_details(dataset)[case]["grade"] for case in fold.val) == ["HGG", "HGG", "LGG"]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",").replace("1289", "1.289"),
        lambda text: text.replace(",", "\t").lower(),
        lambda text: "Survival data,,,\n\n" + text.replace("\n", "\r,,,\r").upper(),
    ],
)
def test_brats_stores_clinical_tables_with_dataset(source, reformat):
    (write_brats(source, 2020, cases=3) / "survival_info.csv").write_bytes(reformat(SURVIVAL).encode())
    dataset = convert("brats", source, 1)
    assert read_details(dataset) == {
        FIRST: {"grade": "HGG", "age": 60.463, "alive": False, "survival_days": 1289, "resection": "GTR"},
        SECOND: {"grade": "HGG", "alive": True, "survival_days": 361},
        THIRD: {"grade": "LGG"},
    }
    assert "without a scan: brats20_training_099" in read_record(dataset)["notes"][0].lower()


def test_brats_reads_2017_table_without_resection(source):
    (write_brats(source, 2017, cases=1) / "survival_data.csv").write_text(
        "Brats17ID,Age,Survival\nBrats17_2013_1_1,54.9,150"
    )
    expected = {"grade": "HGG", "age": 54.9, "alive": False, "survival_days": 150}
    assert read_details(convert("brats", source, 1)) == {"Brats17_2013_1_1": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SURVIVAL.replace("1289", "soon"), "has 'soon', which is not a whole number of days"),
        (SURVIVAL + f"{FIRST},61,1289,GTR", "has the age 61.0 here"),
        (SURVIVAL.partition("\n")[2], "has no heading"),
    ],
)
def test_brats_rejects_invalid_table(source, text, message):
    (write_brats(source, 2020, cases=2) / "survival_info.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        convert("brats", source, 1)


def test_brats_converts_validation_set_to_test_cases(source, tmp_path):
    write_brats(source / "TrainingData")
    write_brats_case(source / "ValidationData", "BraTS2021_00100", has_mask=False)
    dataset = convert("brats", source, 1, modality="flair")
    assert check_splits(dataset) == (5, 1)
    assert find_image(dataset, "BraTS2021_00100").parent.name == "imagesTs"

    alone = convert("brats", source / "ValidationData", 2)
    assert len(list(alone.raw.glob("imagesTs/*"))) == 4
    assert alone.read_dataset_json()["numTraining"] == 0

    convert("brats", source / "ValidationData", 1, output=tmp_path / "new")
    (image,) = (tmp_path / "new").glob("*.nii.gz")
    assert image.read_bytes() == find_image(dataset, "BraTS2021_00100").read_bytes()


def test_brats_reports_all_missing_files(source):
    write_brats(source, 2018)
    for path in [*source.glob("LGG/*/*_seg.nii.gz"), *source.glob("*/*_3_1/*_t2.nii.gz")]:
        path.unlink()
    (source / "HGG/Brats18_TCIA01_9_1").mkdir()
    with pytest.raises(UserError) as error:
        convert("brats", source, 1)
    for expected in (
        "seg of Brats18_TCIA01_3_1",
        "t2 of Brats18_TCIA01_3_1",
        "seg of Brats18_TCIA01_6_1",
        "TCIA01_9_1",
    ):
        assert expected in str(error.value)


def test_brats_rejects_labels_of_other_edition(source):
    write_volume(
        write_brats(source, 2020) / FIRST / f"{FIRST}_seg.nii.gz", generate_mask(values=(1, 2, 3)), origin=(0, -239, 0)
    )
    with pytest.raises(UserError, match=r"_seg\.nii\.gz: the mask contains 3, which is not one of the labels"):
        convert("brats", source, 1)


def test_brats_rejects_unknown_grades_and_mixed_editions(source):
    with pytest.raises(UserError, match="no case of grade HGG"):
        convert("brats", write_brats(source / "new", 2021, cases=1), 1, grade="HGG")
    write_brats(source / "old", 2018, cases=1)
    with pytest.raises(UserError, match="2018 and 2021, which share patients"):
        convert("brats", source, 1)


def test_submission_requires_converted_labels_and_new_directory(source, tmp_path):
    dataset, upload = convert("brats", write_brats(source, cases=2), 1), tmp_path / "upload"
    predictions = dataset.raw / "labelsTr"
    shutil.copy(dataset.raw / "dataset.json", predictions)
    submission(predictions, upload)
    with pytest.raises(UserError, match="did not write, or cannot verify"):
        submission(predictions, upload)
    with pytest.raises(UserError, match="contains 4, which is not one of the labels"):
        submission(upload, tmp_path / "twice")
    write_json(predictions / "dataset.json", {"labels": {"background": 0, "core": 1, "oedema": 2, "enhancing": 3}})
    with pytest.raises(UserError, match="has other labels"):
        submission(predictions, tmp_path / "twice")
    assert not (tmp_path / "twice").exists()
