"""Fits, scores and stores a dataset's survival model."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from nnunet_meta.apps.survival.cases import SCANS_WITHOUT_ROW, SurvivalCases
from nnunet_meta.apps.survival.cross_validation import predict_with_baselines, run_nested_cv, score_models
from nnunet_meta.apps.survival.model import SurvivalModel, to_matrix
from nnunet_meta.apps.survival.outcomes import CLASSES, assign_classes
from nnunet_meta.apps.survival.results import FitRecord, FitResult, TuningConfig, format_case_lists
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import merge_copies, read_copies, read_groups, read_named_patients
from nnunet_meta.exceptions import UserError

MIN_PATIENT_COUNT = 30
# With three, every class remains when an outer and an inner fold are held out.
MIN_CLASS_SIZE = 3


def fit_model(
    dataset: Dataset, cases: SurvivalCases, groups: str | None, config: TuningConfig, path: Path
) -> FitResult:
    """The dataset's test cases are scored, and never fitted on."""
    if not any("survival_days" in metadata for metadata in cases.metadata.values()):
        raise UserError(f"No patient of {dataset.name} has a survival time. Specify a table of them with --table.")
    patients = read_groups(groups, cases.masks) if groups else read_named_patients(dataset)
    patients = merge_copies(patients, read_copies(dataset)) or {}
    test_set = {case for case in cases.masks if cases.images[case][0].parent.name == "imagesTs"}
    candidates = cases.masks.keys() - cases.unmatched.get(SCANS_WITHOUT_ROW, [])
    ordered = sorted(candidates, key=lambda case: (case in test_set, case))
    classes, excluded = assign_classes(ordered, cases.metadata, patients)
    listed = cases.unmatched | excluded
    training_cases = [case for case in classes if case not in test_set]
    test_cases = [case for case in classes if case in test_set]
    unused = listed | ({"held out as test cases": test_cases} if test_cases else {})
    _check_sample_size([classes[case] for case in training_cases], unused)

    rows = list(cases.extract_features(classes).values())
    x, y = to_matrix(rows, list(rows[0])), np.array(list(classes.values()))
    is_test = np.array([case in test_set for case in classes])
    x_train, y_train = x[~is_test], y[~is_test]
    ensemble, predictions = run_nested_cv(x_train, y_train, config)
    record = FitRecord(tuning=config, cross_validation=score_models(predictions, y_train), test=None)
    if test_cases:
        record["test"] = score_models(predict_with_baselines(ensemble, x_train, y_train, x[is_test]), y[is_test])
    model = SurvivalModel(cases.schema, list(rows[0]), ensemble)
    model.save(path, record)
    columns = {"class": y_train, **predictions}
    return {
        "output": str(path),
        "tuning": config,
        "cross_validation": record["cross_validation"],
        "test": record["test"],
        "weights": ensemble.weights,
        "selected": {name: model.get_selected_features(name) for name in ensemble.classifiers},
        "cases": {
            case: {name: CLASSES[column[index]] for name, column in columns.items()}
            for index, case in enumerate(training_cases)
        },
        "listed": listed | ({"no age": names} if (names := cases.list_without_age(classes)) else {}),
    }


def _check_sample_size(classes: Collection[int], unused_cases: dict[str, list[str]]) -> None:
    if len(classes) < MIN_PATIENT_COUNT:
        message = (
            f"Only {len(classes)} patients are usable, and a fit requires {MIN_PATIENT_COUNT} training patients "
            "with a scan, a mask and a known survival class."
        )
        raise UserError("\n  ".join([message, *format_case_lists(unused_cases)]))
    counts = Counter(classes)
    if min(counts[index] for index in range(len(CLASSES))) < MIN_CLASS_SIZE:
        sizes = ", ".join(f"{counts[index]} {name}" for index, name in enumerate(CLASSES))
        raise UserError(
            f"A fit requires {MIN_CLASS_SIZE} patients in each survival class; got {sizes}. "
            "If the times are in months, name their column survival_months."
        )
