"""A dataset's patients, folds and test cases, checked for leakage between them."""

from pathlib import Path
from typing import Protocol

from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.grouping import FOLD_COUNT, find_leaked_cases, find_shared_patients, group_by_patient
from nnunet_meta.data.patients import (
    COPIES_FILE,
    PATIENTS_FILE,
    CopyGroups,
    has_named_patients,
    merge_copies,
    read_copy_record,
    read_groups,
    read_named_patients,
    unify_patient_ids,
)
from nnunet_meta.data.splits import Fold, collect_cases, create_folds, split_holdout
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.copy_detection import get_copy_record
from nnunet_meta.preprocessing.staleness import check_splits_are_current
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.validation import StrictModel

NNUNET_SPLIT_SEED = 12345
MAX_LOGGED_GROUPS = 10


class Cohort(StrictModel):
    patients: dict[str, str] | None
    """The units of every split: the named patients, with each group of copies as one patient."""
    named_patients: dict[str, str] | None
    copy_record: JsonDict
    copies: CopyGroups
    folds: list[Fold]
    uses_default_splits: bool
    """Whether nnU-Net would use these folds by default."""
    holdout_cases: list[str]
    """Training cases of the dataset that are held out for testing."""
    test_cases: list[str]
    """The cases of `labelsTs`."""
    leaked_cases: list[str] = []
    """Cases removed from `holdout_cases` and `test_cases`, since a training case is a copy or has the same patient."""

    @property
    def all_test_cases(self) -> list[str]:
        return self.test_cases + self.holdout_cases

    @property
    def training_patient_count(self) -> int:
        return len(group_by_patient(collect_cases(self.folds), self.patients))

    def store_patients(self, dataset: Dataset) -> None:
        if self.named_patients is not None:
            write_json(dataset.preprocessed / PATIENTS_FILE, self.named_patients)
        if self.copy_record != read_copy_record(dataset):
            write_json(dataset.preprocessed / COPIES_FILE, self.copy_record)

    def exclude_leaked_cases(self) -> Cohort:
        # `patients` may be those of a stored search, which lack the copies found since.
        patients = merge_copies(self.named_patients, self.copies)
        leaked = find_leaked_cases(self.all_test_cases, collect_cases(self.folds), patients)
        remaining = {name: sorted(set(getattr(self, name)) - set(leaked)) for name in ("holdout_cases", "test_cases")}
        return self.model_copy(update={**remaining, "leaked_cases": leaked})

    def describe_leaked_cases(self) -> str:
        """Omits their names, which a report may have to hide."""
        message = "Test cases left out, as the training cases contain a copy of their patient's image"
        return f"{message}: {len(self.leaked_cases)}." if self.leaked_cases else ""

    def log_copies(self) -> None:
        if self.copies:
            groups = [format_truncated_list(group) for group in self.copies[:MAX_LOGGED_GROUPS]]
            title = f"Groups of copies and near copies ({len(self.copies)}, all listed in {COPIES_FILE}):"
            logger.info("%s", "\n  ".join([title, *groups]))
        if self.leaked_cases:
            logger.info("%s They are %s.", self.describe_leaked_cases(), format_truncated_list(self.leaked_cases))


class StoredPatients(Protocol):
    @property
    def patients(self) -> dict[str, str] | None: ...


def read_folds(path: Path) -> list[Fold]:
    content = read_json(path)
    if not content or not isinstance(content, list) or not all(isinstance(fold, dict) for fold in content):
        raise UserError(f"{path} is not a list of folds, each with 'train' and 'val'. Fix it, or add --new-splits.")
    return [Fold.parse({key: fold.get(key) for key in Fold.model_fields}, path) for fold in content]


def build_cohort(
    dataset: Dataset, options: PlanOptions, test_fraction: float = 0, resumed: StoredPatients | None = None
) -> Cohort:
    """Writes nothing. A `resumed` search keeps the patients that it was split by, unless the named ones changed."""
    cases, test_cases = dataset.list_training_cases(), dataset.list_test_cases()
    if not cases:
        raise UserError(f"{dataset.name} has no training cases. Check its labelsTr directory and file_ending.")
    named = _resolve_named_patients(dataset, options, cases + test_cases)
    is_resumed = resumed is not None and _is_compatible(resumed.patients, named)
    if not is_resumed and (shared := find_shared_patients(cases, test_cases, named)):
        raise UserError(
            f"{dataset.name} has both training and test cases of {format_truncated_list(shared)}, which would bias "
            "the test scores. Move each patient's cases to one side."
        )
    record, present = get_copy_record(dataset, cases + test_cases), {*cases, *test_cases}
    copies = [members for group in record["groups"] if len(members := [case for case in group if case in present]) > 1]
    splits_path = None if options.new_splits else dataset.find_file("splits_final.json")
    if resumed is not None and is_resumed:
        patients = resumed.patients
    elif splits_path is not None and named and dataset.read_dataset_json().get("caveat"):
        # A source's official folds stay as they are. `convert` has merged the copies within each of them.
        patients = named
    else:
        patients = merge_copies(named, copies)
    split = split_holdout(cases, patients, test_fraction, min_patient_count=1 if test_fraction else 0)

    is_changed = bool(split.val) or options.new_splits or (splits_path is None and patients is not None)
    if splits_path is not None:
        stored_folds = _load_checked_folds(splits_path, cases, None if is_resumed else named, set(split.val))
        folds = [_move_copies_to_training(fold, patients, splits_path) for fold in stored_folds]
        is_changed = is_changed or folds != stored_folds
        check_splits_are_current(dataset, splits_path, set(split.train) - collect_cases(folds))
    elif patients is None and len(split.train) >= FOLD_COUNT:
        folds = [Fold(**fold) for fold in generate_crossval_split(split.train, NNUNET_SPLIT_SEED, FOLD_COUNT)]
    else:
        folds = create_folds(split.train, patients)
    return Cohort(
        patients=patients,
        named_patients=named,
        copy_record=record,
        copies=copies,
        folds=folds,
        uses_default_splits=not is_changed,
        holdout_cases=sorted(split.val),
        test_cases=test_cases,
    ).exclude_leaked_cases()


def _is_compatible(stored: dict[str, str] | None, named: dict[str, str] | None) -> bool:
    """Whether a search's `stored` patients derive from `named`. They may merge more, and spell IDs in several ways."""
    if named is None or stored is None or not has_named_patients(stored):
        return named is None and not has_named_patients(stored)
    unified = unify_patient_ids(stored)
    groups = group_by_patient(named, named).values()
    return named.keys() == stored.keys() and all(len(group_by_patient(group, unified)) == 1 for group in groups)


def _move_copies_to_training(fold: Fold, patients: dict[str, str] | None, path: Path) -> Fold:
    """Moved in this direction, a model that was trained on the original fold has still seen no validation case."""
    if not (moved := set(find_leaked_cases(fold.val, fold.train, patients))):
        return fold
    if moved.issuperset(fold.val):
        raise UserError(
            f"Every validation case of a fold in {path} has a copy among its training cases "
            f"({format_truncated_list(moved)}). Add --new-splits to create folds that keep copies together."
        )
    return Fold(train=sorted({*fold.train, *moved}), val=[case for case in fold.val if case not in moved])


def _resolve_named_patients(dataset: Dataset, options: PlanOptions, cases: list[str]) -> dict[str, str] | None:
    stored = read_named_patients(dataset)
    if options.groups is None:
        if stored is not None and (missing := format_truncated_list(set(cases) - stored.keys())):
            raise UserError(f"{dataset.name} has no stored patient for {missing}. Pass --groups.")
        return None if stored is None else dict(stored)
    requested = read_groups(options.groups, cases)
    known = [case for case in cases if case in (stored or {})]
    is_same = sorted(group_by_patient(known, stored).values()) == sorted(group_by_patient(known, requested).values())
    if not is_same and not options.overwrite:
        raise UserError(
            f"--groups differs from the patients in {dataset.find_file(PATIENTS_FILE)}. "
            "Drop --groups to keep those, or add --overwrite."
        )
    return {**(stored or {}), **requested}


def _load_checked_folds(path: Path, cases: list[str], patients: dict[str, str] | None, holdout: set[str]) -> list[Fold]:
    folds = read_folds(path)
    fix = "Add --new-splits to create folds by patient. They are stored in the new plans, and that file is unchanged."
    if unknown_cases := collect_cases(folds).difference(cases):
        raise UserError(f"{path} names cases that the dataset lacks: {format_truncated_list(unknown_cases)}. {fix}")
    checked_folds = []
    for index, fold in enumerate(folds):
        if shared := find_shared_patients(fold.train, fold.val, patients):
            raise UserError(f"Fold {index} of {path} divides the patients {format_truncated_list(shared)}. {fix}")
        train, val = ([case for case in part if case not in holdout] for part in (fold.train, fold.val))
        if not train or not val:
            raise UserError(f"Fold {index} of {path} has no cases left to train or to validate on. {fix}")
        checked_folds.append(Fold(train=train, val=val))
    return checked_folds
