import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.grouping import find_shared_patients, group_by_patient
from nnunet_meta.data.patients import PATIENTS_FILE, read_patients
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.support import TINY_RECIPE, build_trainer

PATTERN = r"phantom_(\d+)"


def test_plan_splits_by_groups_option(dataset):
    (dataset.raw / PATIENTS_FILE).unlink()
    cases = dataset.list_training_cases()
    splits_file = dataset.preprocessed / "splits_final.json"
    write_json(splits_file, [{"train": cases[1:], "val": cases[:1]}])
    original_splits = splits_file.read_bytes()
    with pytest.raises(UserError, match=r"divides the patients.*--new-splits"):
        plan(1, groups=PATTERN)

    training, validation = build_trainer(plan(1, groups=PATTERN, new_splits=True, set=TINY_RECIPE)).do_split()
    patients = read_patients(dataset)
    assert len(group_by_patient(cases, patients)) == 12
    assert sorted(training + validation) == cases
    assert not find_shared_patients(training, validation, patients)
    assert splits_file.read_bytes() == original_splits


def test_plan_rejects_patient_in_training_and_test_cases(dataset):
    (dataset.raw / PATIENTS_FILE).unlink()
    with pytest.raises(UserError, match="both training and test cases"):
        plan(1, groups=r"_(\d)$")


def test_plan_rejects_groups_that_differ_from_stored_patients(dataset):
    with pytest.raises(UserError, match="differs from the patients"):
        plan(1, groups=".*")
