"""Assigns patients to the holdout set and to folds. A case without a patient is its own group."""

import math
import random
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, zip_longest

from nnunet_meta.data.patients import Patients, has_named_patients
from nnunet_meta.exceptions import UserError

FOLD_COUNT = 5
MIN_SEARCH_PATIENTS = 10

type Strata = Mapping[str, str] | None


def get_patient(case: str, patients: Patients | None) -> str:
    return (patients or {}).get(case, case)


def group_by_patient(cases: Iterable[str], patients: Patients | None) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for case in sorted(cases):
        groups.setdefault(get_patient(case, patients), []).append(case)
    return groups


def find_shared_patients(first: Iterable[str], second: Iterable[str], patients: Patients | None) -> set[str]:
    return group_by_patient(first, patients).keys() & group_by_patient(second, patients).keys()


def find_leaked_cases(cases: Iterable[str], seen_cases: Iterable[str], patients: Patients | None) -> list[str]:
    """Those of `cases` whose patient also has one of `seen_cases`."""
    seen_patients = group_by_patient(seen_cases, patients)
    return [case for case in cases if get_patient(case, patients) in seen_patients]


def describe_cases(cases: Collection[str], patients: Patients | None) -> str:
    suffix = f" of {len(group_by_patient(cases, patients))} patients" if has_named_patients(patients) else ""
    return f"{len(cases)} cases{suffix}"


def check_test_fraction(fraction: float) -> None:
    if not 0 <= fraction < 1:
        raise UserError(f"--test-fraction must be in [0, 1); got {fraction}.")


def select_holdout_cases(
    cases: Iterable[str], patients: Patients | None, fraction: float, strata: Strata, min_patient_count: int = 0
) -> list[str]:
    """The cases of a stratified `fraction` of the patients, rounded down.

    The patients are interleaved, so that a prefix covers as many as possible.
    """
    groups = _shuffle_patients(cases, patients, strata)
    count = max(min_patient_count, math.floor(len(groups) * fraction + 1e-9))
    selected = [groups[int((index + 0.5) * len(groups) / count)] for index in range(count)]
    return [case for case in chain.from_iterable(zip_longest(*selected)) if case is not None]


def assign_validation_folds(cases: Iterable[str], patients: Patients | None, strata: Strata) -> list[list[str]]:
    """Each fold's validation cases. There is at most one fold per patient, and none for a single patient."""
    groups = _shuffle_patients(cases, patients, strata)
    count = min(FOLD_COUNT, len(groups)) if len(groups) > 1 else 0
    return [sorted(chain.from_iterable(groups[fold::count])) for fold in range(count)]


def _shuffle_patients(cases: Iterable[str], patients: Patients | None, strata: Strata) -> list[list[str]]:
    """Each patient's cases, sorted by stratum and in a seeded random order within a stratum."""
    groups = list(group_by_patient(cases, patients).values())
    random.Random(12345).shuffle(groups)
    return sorted(groups, key=lambda group: strata[group[0]] if strata else "")
