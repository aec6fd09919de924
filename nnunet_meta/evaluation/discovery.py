"""Finds the masks in the directories that a user names, and the dataset that they belong to."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Self

from nnunet_meta.data.dataset import DETAILS_FILE, PREPROCESSED_VARIABLE, Dataset
from nnunet_meta.data.external_test_set import ExternalTestSet, list_test_sets
from nnunet_meta.data.grouping import find_leaked_cases
from nnunet_meta.data.model_directory import DATASET_FILE, FoldDirectory, ModelDirectory
from nnunet_meta.data.patients import (
    PATIENTS_FILE,
    Patients,
    has_named_patients,
    merge_copies,
    read_copies,
    read_groups,
    read_patients,
    unify_patient_ids,
)
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.evaluation.results import ExcludedCases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.formats import MASK_SUFFIXES
from nnunet_meta.utils.filesystem import JsonDict, read_json, read_optional_json


@dataclass(frozen=True)
class PredictionSet:
    directory: Path
    masks: dict[str, Path]
    metadata_directory: Path
    """Contains nnU-Net's copies of `plans.json` and `dataset.json`, if there are any."""
    is_validation: bool
    """Validation predictions are complete although they cover only some of the references."""

    @classmethod
    def from_directory(cls, directory: Path | str, folds: Sequence[int] | None = None) -> Self:
        """From a directory of masks, or from the validation predictions of a model directory's `folds`."""
        model = ModelDirectory(directory := Path(directory).expanduser())
        if existing_folds := model.list_fold_indices():
            masks: dict[str, Path] = {}
            for index in dict.fromkeys(existing_folds if folds is None else folds):
                fold_masks = _list_validation_masks(model.get_fold(index))
                if duplicates := format_truncated_list(masks.keys() & fold_masks.keys()):
                    raise UserError(f"Several folds of {directory} validate {duplicates}. Choose one with -f.")
                masks |= fold_masks
            return cls(directory, masks, directory, is_validation=True)
        if fold := FoldDirectory.from_validation_directory(directory):
            return cls(directory, _list_validation_masks(fold), fold.model.path, is_validation=True)
        return cls(directory, require_masks(directory), directory, is_validation=False)

    @property
    def plans(self) -> JsonDict:
        model = ModelDirectory(self.metadata_directory)
        return model.read_plans() if model.has_plans() else {}

    def select(self, cases: Iterable[str]) -> Self:
        return replace(self, masks={case: self.masks[case] for case in cases})


def require_masks(directory: Path) -> dict[str, Path]:
    if masks := list_masks(directory):
        return masks
    raise UserError(f"{directory} contains no masks. Their suffix must be one of {', '.join(MASK_SUFFIXES)}.")


def _list_validation_masks(fold: FoldDirectory) -> dict[str, Path]:
    if not fold.has_validation_summary():
        raise UserError(
            f"{fold.path} has no finished validation. Run nnUNetv2_train with --val, or choose folds with -f."
        )
    masks, entries = require_masks(fold.validation_directory), read_json(fold.summary_path)["metric_per_case"]
    expected_names = {PureWindowsPath(entry["prediction_file"]).name for entry in entries}
    if missing := format_truncated_list(expected_names.difference(path.name for path in masks.values())):
        raise UserError(f"{fold.validation_directory} lacks {missing}. Run nnUNetv2_train with --val again.")
    return masks


@dataclass(frozen=True)
class DatasetContext:
    """The dataset, labels and patients of a set of masks, as far as they are known."""

    dataset: Dataset | None
    labels: LabelSchema
    patients: Patients | None
    caveat: str = ""
    """A note from the dataset's converter, which is shown with every result."""
    details_path: Path | None = None
    """The file with what the converter recorded of each case, if there is one."""

    @classmethod
    def discover(
        cls, dataset_id: int | str | None, references: Path | None, predictions: Sequence[PredictionSet]
    ) -> Self:
        """`dataset_id` takes precedence, then the dataset that contains `references`, then a model's dataset."""
        # An external test set has its own case names and patients.
        test_set = ExternalTestSet.from_directory(references.resolve().parent) if references else None
        if dataset_id is not None and test_set is None:
            content = (named_dataset := Dataset.find(dataset_id)).read_dataset_json()
            labels = LabelSchema.from_dataset_json(content, named_dataset.find_file(DATASET_FILE))
            details_path = named_dataset.find_file(DETAILS_FILE)
            return cls(named_dataset, labels, read_patients(named_dataset), content.get("caveat", ""), details_path)
        candidates = [(model.metadata_directory, model.plans.get("dataset_name")) for model in predictions]
        if references is not None:
            candidates.insert(
                0, (parent := (references.resolve() if test_set else references.absolute()).parent, parent.name)
            )
        for directory, name in candidates:
            content = read_optional_json(path := directory / DATASET_FILE)
            # A Decathlon download has a file of that name too, which maps values to names.
            if isinstance(content, dict) and "background" in content.get("labels", {}):
                dataset = test_set or (Dataset(name) if name else None)
                patients = read_patients(dataset) if dataset else None
                if not patients and (directory / PATIENTS_FILE).is_file():
                    patients = unify_patient_ids(read_json(directory / PATIENTS_FILE))
                details_path = (dataset and dataset.find_file(DETAILS_FILE)) or directory / DETAILS_FILE
                labels = LabelSchema.from_dataset_json(content, path)
                return cls(dataset, labels, patients, content.get("caveat", ""), details_path)
        return cls(None, LabelSchema(), None)

    def find_references(self, cases: Collection[str], *, is_validation: bool) -> dict[str, Path]:
        """The masks of each of the dataset's label directories that contains one of `cases`."""
        dataset, references = self.dataset, dict[str, Path]()
        directories = [dataset.raw / "labelsTr", dataset.raw / "labelsTs"] if dataset and dataset.has_raw else []
        directories += [dataset.reference_directory] if dataset and os.environ.get(PREPROCESSED_VARIABLE) else []
        for masks in map(list_masks, filter(Path.is_dir, directories)):
            if not masks.keys().isdisjoint(cases):
                references |= masks
        test_sets = list_test_sets(dataset) if dataset and not is_validation else []
        if matching := [str(it.raw / "labelsTs") for it in test_sets if set(it.list_test_cases()).issuperset(cases)]:
            # Case names repeat between cohorts, so they do not identify the references.
            raise UserError(f"These case names occur in an external test set. Pass --reference, such as {matching[0]}.")
        if not references:
            raise UserError(
                f"There is no reference mask for {format_truncated_list(cases, 3)}. Pass --reference or -d."
            )
        return references

    def select_cases(
        self, references: Collection[str], predictions: Collection[str], source: object, *, allow_missing: bool
    ) -> tuple[list[str], ExcludedCases]:
        """The cases to score, and all others by cause. `source` names the predictions in error messages."""
        cases = set(predictions).intersection(references)
        missing, extra = sorted(set(references) - cases), sorted(set(predictions) - cases)
        cause = f"{source} has no prediction for {format_truncated_list(missing)}"
        if not cases:
            raise UserError(f"{cause}, only for {format_truncated_list(extra, 3)}. The case names must be equal.")
        if missing and not allow_missing:
            raise UserError(f"{cause}. Add those, or exclude them with --only-predicted.")
        excluded_cases = {"no_prediction": missing, "no_reference": extra}
        if leaked := self._find_leaked_cases(cases):
            excluded_cases["a_copy_in_training"] = leaked
            if cases.issubset(leaked):
                raise UserError(
                    f"Every case in {source} has a copy among the dataset's training cases "
                    f"({format_truncated_list(leaked)}). Predict test cases that have none."
                )
        return sorted(cases.difference(leaked)), excluded_cases

    def _find_leaked_cases(self, cases: Collection[str]) -> list[str]:
        """The test cases among `cases` whose patient has a known copy among the training cases."""
        dataset = self.dataset
        if dataset is None or not dataset.has_raw or not read_copies(dataset):
            return []
        test_cases = [case for case in dataset.list_test_cases() if case in cases]
        return find_leaked_cases(test_cases, dataset.list_cases(dataset.raw / "labelsTr"), self.patients)

    def resolve_patients(self, cases: Collection[str], groups: Path | str | None) -> Patients | None:
        if groups is not None:
            return merge_copies(read_groups(str(groups), cases), read_copies(self.dataset))
        # Cases from outside the dataset have no stored patients.
        if self.patients is None or self.patients.keys().isdisjoint(cases):
            return None
        if has_named_patients(self.patients) and (missing := set(cases) - self.patients.keys()):
            raise UserError(f"The dataset has no stored patient for {format_truncated_list(missing)}. Pass --groups.")
        return self.patients
