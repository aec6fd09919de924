import random

import pytest

from nnunet_meta import UserError
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.grouping import find_shared_patients, group_by_patient
from nnunet_meta.data.patients import PATIENTS_FILE, read_groups, read_patients, unify_patient_ids
from nnunet_meta.data.splits import create_folds, split_holdout
from nnunet_meta.utils.filesystem import write_json

PATIENTS = {"a_1": "Ann", "a_2": "Ann", "b_1": "Bo"}


def read_table_groups(tmp_path, text):
    (tmp_path / "groups.csv").write_bytes(text.encode())
    return read_groups(str(tmp_path / "groups.csv"), PATIENTS)


@pytest.mark.parametrize(
    "text",
    [
        "case,patient\na_1,Ann\na_2,Ann\nb_1,Bo",
        "a_1,Ann\na_2,Ann\nb_1,Bo\nz_9,Zed\n",
        "A_1,Ann\nA_2,\uff21nn.\nB_1,Bo",
        '\ufeffMy cohort;;\r\n\r\nPatient ID;Age;Case\r\nAnn;50;a_1\r\n;;\r\n"ANN";51; a_2 \r\nBo;7;b_1\r\n',
        "case\tgroup\tsubject\na_1\tcontrol\tAnn\na_2\tcontrol\tAnn\nb_1\tcontrol\tBo",
    ],
)
def test_read_groups_accepts_table_variants(tmp_path, text):
    assert read_table_groups(tmp_path, text) == PATIENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column of case names"),
        ("a_1,Ann\na_2,Ann", "no patient for b_1"),
        ("a_1,Ann\na_2,Ann\nb_1,NA", "no patient for b_1"),
        ("a_1,Ann\na_1,Bo\na_2,Ann\nb_1,Bo", "gives a_1 two patients"),
        ("case,age\na_1,50\na_2,51\nb_1,7", "cannot determine which column"),
        ("case,patient,age\na_1,,50\na_2,,51\nb_1,,7", "no patient for a_1"),
        ("a_1,Ann,50\na_2,Ann,51\nb_1,Bo,7", "cannot determine which column"),
    ],
)
def test_read_groups_rejects_ambiguous_table(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table_groups(tmp_path, text)


@pytest.mark.parametrize("spellings", [("007", "7"), ("7.0", "007"), ("7,0", "7"), ("P007", "p7"), ("0", "00.0")])
def test_read_groups_unifies_spellings_of_a_number(tmp_path, spellings):
    patients = read_table_groups(tmp_path, "case;patient\na_1;{}\na_2;{}\nb_1;70".format(*spellings))
    assert list(group_by_patient(patients, patients).values()) == [["a_1", "a_2"], ["b_1"]]


def test_unify_patient_ids_keeps_distinct_numbers():
    ids = ["7", "70", "700", "7.5", "7.05", "7.50", "107", "17", "P7"]
    assert list(unify_patient_ids(dict(zip(ids, ids, strict=True))).values()) == ids


def test_patterns_and_stored_files_unify_spellings():
    dataset = Dataset("Dataset001_Scans")
    assert set(read_groups(r"^p(\d+)", ["p007_a", "p7_b"]).values()) == {"007"}
    write_json(dataset.raw / PATIENTS_FILE, {"a": "007", "b": 7, "c": 7.0})
    assert set(read_patients(dataset).values()) == {"007"}


def test_read_groups_applies_regular_expression():
    assert read_groups(r"^(.)_", PATIENTS) == {"a_1": "a", "a_2": "a", "b_1": "b"}
    with pytest.raises(UserError, match="no patient for b_1"):
        read_groups("a", PATIENTS)
    with pytest.raises(UserError, match="neither a file nor a regular expression"):
        read_groups("(", PATIENTS)


@pytest.mark.parametrize("seed", range(25))
def test_splits_keep_every_case_and_divide_no_patient(seed):
    rng = random.Random(seed)
    patients = {f"case{index}": str(rng.randrange(30)) for index in range(rng.randrange(8, 90))}
    split = split_holdout(patients, patients, 0.2)
    assert len(group_by_patient(split.val, patients)) == len(set(patients.values())) // 5
    folds = create_folds(patients, patients)
    assert sorted(case for fold in folds for case in fold.val) == sorted(patients)
    for fold in [split, *folds]:
        assert sorted(fold.train + fold.val) == sorted(patients)
        assert not find_shared_patients(fold.train, fold.val, patients)
