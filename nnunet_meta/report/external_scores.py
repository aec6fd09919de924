"""Scores a run's final models on each external test set of its dataset."""

from pathlib import Path

from nnunet_meta.data.dataset import RECORD_FILE, Dataset
from nnunet_meta.data.external_test_set import LEFT_OUT_KEY, TRAINING_DIGESTS_KEY, ExternalTestSet, list_test_sets
from nnunet_meta.data.grouping import find_leaked_cases, group_by_patient
from nnunet_meta.data.patients import has_named_patients, read_patients
from nnunet_meta.data.raw_files import hash_training_cases
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.checks import find_seen_cases, read_model_configuration
from nnunet_meta.holdout.result import ExternalScores, RunReport, describe_folds
from nnunet_meta.holdout.scoring import score_holdout
from nnunet_meta.recipe.fine_tuning import PretrainedSource
from nnunet_meta.report.final_models import FinalModels
from nnunet_meta.search.state import SearchState
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger


def score_test_sets(search: SearchState, report: RunReport, device: str) -> RunReport:
    """Return `report` with the scores of the current sets. Only new or changed sets are predicted."""
    test_sets = list_test_sets(search.dataset) if report.outer_fold is None else []
    scores = {test_set.set_name: _score_test_set(search, report, test_set, device) for test_set in test_sets}
    return report.model_copy(update={"test_sets": scores})


def _score_test_set(search: SearchState, report: RunReport, test_set: ExternalTestSet, device: str) -> ExternalScores:
    models, patients, all_cases = _find_models(search, report), read_patients(test_set), test_set.list_test_cases()
    directories = {role: paths[0] for role, paths in models.directories.items()}
    if missing := [directories[role] for role, folds in models.folds.items() if not folds]:
        raise UserError(
            f"{missing[0]} has no finished fold to score the test set {test_set.set_name} with. Restore it."
        )
    record = read_json(test_set.raw / RECORD_FILE)
    seen = _find_unchecked_overlap(test_set, record[TRAINING_DIGESTS_KEY], list(directories.values()))
    leaked = find_leaked_cases(all_cases, seen, patients)
    if not (cases := sorted(set(all_cases).difference(leaked))):
        raise UserError(f"{test_set.raw} has no case that the models did not train on. Move it out of the dataset.")

    logger.info("Scoring on %d cases of the test set %s", len(cases), test_set.set_name)
    predictions = models.predict_cases(test_set, cases, test_set.raw.name, device)
    return ExternalScores(
        **dict(score_holdout(test_set, predictions, patients, models.count_baseline_steps())),
        knows_patients=has_named_patients(patients),
        model=describe_folds(models.folds["model"]),
        baseline=describe_folds(models.folds["baseline"]) if "baseline" in directories else "none",
        case_count=len(cases),
        patient_count=len(group_by_patient(cases, patients)),
        leaked_case_count=len(record[LEFT_OUT_KEY]) + len(leaked),
        predictions={role: path.relative_to(search.directory) for role, path in predictions[0].items()},
    )


def _find_models(search: SearchState, report: RunReport) -> FinalModels:
    # A report without `baseline_folder` has the name of a `--baseline` only at the end of its description.
    named = search.dataset.results / report.baseline.rpartition(": ")[2]
    user_baseline = report.baseline_folder or (named if named.is_dir() else None)
    return FinalModels.find(search, None, 1 + len(report.seed_folders), user_baseline)


def _find_unchecked_overlap(test_set: ExternalTestSet, checked_digests: dict[str, str], models: list[Path]) -> set[str]:
    """`convert` compared the set with the training cases of that time, and not with those of a pretrained model."""
    dataset, seen_cases = test_set.parent, dict[str, list[str]]()
    for source in filter(None, map(PretrainedSource.from_configuration, map(read_model_configuration, models))):
        seen_cases |= {name: cases for name, cases in source.seen_cases.items() if name != dataset.name}
    if not hash_training_cases(dataset).items() <= checked_digests.items():
        seen_cases[dataset.name] = dataset.list_training_cases()
    cases = test_set.list_test_cases()
    return {
        case
        for name, seen in seen_cases.items()
        for case in find_seen_cases(Dataset(name), seen, test_set, cases, None)
    }
