"""Partitions converted cases into a test set and cross-validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_meta.data.conversion.case_writer import WrittenCase
from nnunet_meta.data.conversion.defaults import DEFAULT_TEST_FRACTION
from nnunet_meta.data.copies import find_copies, find_equal_images
from nnunet_meta.data.grouping import assign_validation_folds, group_by_patient, select_holdout_cases
from nnunet_meta.data.patients import CopyGroups, merge_copies, unify_patient_ids
from nnunet_meta.data.source import Note
from nnunet_meta.exceptions import UserError, format_truncated_list


@dataclass(frozen=True)
class DatasetPartition:
    patients: dict[str, str]  # patients who share an image have one ID, and an unknown patient has the case's name
    training_cases: list[str]
    validation_folds: list[list[str]]
    equal_images: CopyGroups
    copies: CopyGroups  # equal and nearly equal images
    test_fraction: float
    caveat: str  # shown with every result on these folds
    notes: list[Note]


def partition_cases(written: Sequence[WrittenCase], test_fraction: float | None) -> DatasetPartition:
    equal_images = find_equal_images({entry.case.name: entry.digest for entry in written})
    copies = find_copies({entry.case.name: entry.thumbnail for entry in written}, equal_images)
    named = unify_patient_ids({entry.case.name: entry.case.patient for entry in written if entry.case.patient})
    patients = merge_copies({name: named.get(name, name) for name in sorted(it.case.name for it in written)}, copies)
    assert patients is not None
    labeled = {entry.case.name: entry.case for entry in written if entry.mask_path}
    test_patients = {patients[name] for name, case in labeled.items() if case.is_test}
    candidates = [name for name in labeled if patients[name] not in test_patients]
    if labeled and not candidates:
        raise UserError("All labelled cases belong to test patients, so none is left for training. Check the source.")
    notes = []
    if moved := [name for name, case in labeled.items() if patients[name] in test_patients and not case.is_test]:
        notes.append(f"{format_truncated_list(moved)}: moved to the test cases, which share their patient or image")

    has_official_folds = any(case.fold is not None for case in labeled.values())
    if test_fraction is None:
        test_fraction = 0 if test_patients or has_official_folds else DEFAULT_TEST_FRACTION
    strata = {name: case.stratum for name, case in labeled.items()}
    training = sorted(set(candidates).difference(select_holdout_cases(candidates, patients, test_fraction, strata)))
    caveat = ""
    if has_official_folds:
        fold_by_case = {name: labeled[name].fold for name in training}
        indices = sorted({fold or 0 for fold in fold_by_case.values()})
        folds = [[name for name in training if fold_by_case[name] == index] for index in indices if indices[1:]]
        caveat = _separate_split_patients(fold_by_case, patients)
        if indices != list(range(len(indices))):
            notes.append(f"only the source's folds {indices} have cases; they are renumbered from 0")
    else:
        folds = assign_validation_folds(training, patients, strata)
    if training and not folds:
        notes.append("there are too few patients for folds; nnU-Net's fold 'all' trains on every case")
    return DatasetPartition(patients, training, folds, equal_images, copies, test_fraction, caveat, notes)


def _separate_split_patients(fold_by_case: dict[str, int | None], patients: dict[str, str]) -> str:
    """Gives a patient in several folds one ID per fold, as other commands reject such folds. Returns the caveat."""
    groups = group_by_patient(fold_by_case, patients)
    split = {patient: names for patient, names in groups.items() if len({*map(fold_by_case.get, names)}) > 1}
    for patient, names in split.items():
        patients |= {name: f"{patient} (fold {fold_by_case[name]})" for name in names}
    caveat = f"The official folds divide some patients ({len(split)}), so validation scores are optimistic."
    return caveat if split else ""
