"""Splits by patient as `Fold` models. Separate from `grouping`, so that `convert` does not import pydantic."""

from collections.abc import Collection, Iterable

from nnunet_meta.data.grouping import assign_validation_folds, select_holdout_cases
from nnunet_meta.data.patients import Patients
from nnunet_meta.utils.validation import StrictModel


class Fold(StrictModel):
    """One entry of `splits_final.json`."""

    train: list[str]
    val: list[str]


def collect_cases(folds: Iterable[Fold]) -> set[str]:
    return {case for fold in folds for case in fold.train + fold.val}


def split_holdout(
    cases: Collection[str], patients: Patients | None, fraction: float, *, min_patient_count: int = 0
) -> Fold:
    return _build_fold(cases, select_holdout_cases(cases, patients, fraction, None, min_patient_count))


def create_folds(cases: Collection[str], patients: Patients | None) -> list[Fold]:
    return [_build_fold(cases, validation) for validation in assign_validation_folds(cases, patients, None)]


def _build_fold(cases: Collection[str], validation_cases: list[str]) -> Fold:
    return Fold(train=sorted(set(cases).difference(validation_cases)), val=validation_cases)
