import shutil

import numpy as np
import pytest

from nnunet_meta import UserError
from nnunet_meta.inference.input_directory import list_input_cases
from tests.helpers.dicom_masks import write_source_series
from tests.helpers.downloads import write_dicom


def list_files_by_case(path, output=None):
    return {case.name: [file.name for file in case.files] for case in list_input_cases(path, ".nii.gz", output)}


def test_images_of_any_name_and_format_are_cases(tmp_path):
    for name in ("a.nii.gz", "b_0000.nrrd", "b_0001.nrrd", "scan_2024.png", "notes.txt"):
        (tmp_path / name).touch()
    expected = {"a": ["a.nii.gz"], "b": ["b_0000.nrrd", "b_0001.nrrd"], "scan_2024": ["scan_2024.png"]}
    assert list_files_by_case(tmp_path) == expected
    assert list_files_by_case(tmp_path / "a.nii.gz") == {"a": ["a.nii.gz"]}
    (tmp_path / "a.mha").touch()
    with pytest.raises(UserError, match="both the case a"):
        list_files_by_case(tmp_path)


def test_directory_with_one_study_is_one_case(tmp_path):
    study = tmp_path / "study"
    write_source_series(study / "DOE_JOHN/t1", series="1.1")
    write_source_series(study / "DOE_JOHN/t2", series="1.2")
    (study / "viewer.png").touch()
    assert list_files_by_case(study) == {"study": ["study"]}
    assert list_files_by_case(study / "DOE_JOHN/t1") == {"t1": ["t1"]}


def test_directory_with_several_studies_has_a_case_for_each_entry(tmp_path):
    cohort = tmp_path / "cohort"
    write_source_series(cohort / "a/ct", study="1.7")
    shutil.make_archive(cohort / "b", "zip", write_source_series(tmp_path / "b", study="1.8"))
    write_dicom(cohort / "c.dcm", np.zeros((4, 4), np.int16), 0)
    (cohort / "masks").mkdir()
    assert list_files_by_case(cohort, cohort / "masks") == {"a": ["a"], "b": ["b.zip"], "c": ["c.dcm"]}
    write_dicom(cohort / "d.dcm", np.zeros((4, 4), np.int16), 1)
    with pytest.raises(UserError, match="mixes DICOM slices"):
        list_files_by_case(cohort)
