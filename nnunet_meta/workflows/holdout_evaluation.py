"""Scores the selected model and the baseline on the test cases, and on their folds' validation cases."""

from pathlib import Path

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.evaluation.dice import average_by_patient
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.holdout.prediction import copy_validation_masks, get_reference_masks, save_validation_probabilities
from nnunet_meta.holdout.result import Role, RunReport
from nnunet_meta.report.cross_validation import (
    list_baseline_folds,
    list_validations,
    score_cross_validation,
    select_disjoint_folds,
)
from nnunet_meta.report.final_models import FinalModels
from nnunet_meta.report.run_report import build_run_report
from nnunet_meta.search.launcher import SearchSession
from nnunet_meta.search.storage.base import retry_on_outage
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.next_commands import (
    format_postprocess_command,
    format_predict_command,
    get_predictions_directory,
)
from nnunet_meta.workflows.postprocessing import compute_postprocessed_dice, select_postprocessing


def evaluate_holdout(session: SearchSession) -> RunReport:
    search, cohort, execution = session.search, session.request.cohort, session.execution
    config, dataset, model = search.config, search.dataset, ModelDirectory(search.model_directory)
    folds, device = execution.folds, execution.device
    models = FinalModels.find(search, folds, execution.seed_count, session.request.options.baseline_directory)
    for directory in map(ModelDirectory, models.directories["model"] if execution.saves_probabilities else ()):
        for fold in folds:
            save_validation_probabilities(dataset, directory.get_fold(fold), config.folds[fold].val, device)
    logger.info("Selecting the postprocessing")
    postprocessing_path = select_postprocessing(dataset, model, folds)

    if cases := cohort.all_test_cases:
        logger.info("Scoring on %d cases", len(cases))
        report = build_run_report(models, models.predict_cases(dataset, cases, "test", device), is_test=True)
    else:
        report = _evaluate_validation(models, folds, device)

    commands = [format_predict_command(dataset, config.configuration, folds, config.trainer, config.name, device)]
    postprocessed_dice = None
    if postprocessing_path:
        output_directory = get_predictions_directory(dataset, config.name, config.configuration)
        commands.append(format_postprocess_command(output_directory, postprocessing_path))
        references = get_reference_masks(dataset, list(list_masks(report.predictions["model"])))
        dice = compute_postprocessed_dice(model, postprocessing_path, report.predictions["model"], references)
        postprocessed_dice = average_by_patient(dice, cohort.patients)
    return report.model_copy(
        update={
            "cross_validation": score_cross_validation(models, folds) if len(folds) > 1 else None,
            "postprocessed_dice": postprocessed_dice,
            "commands": commands,
            "predictions": {role: path.relative_to(search.directory) for role, path in report.predictions.items()},
            "caveat": f"{report.caveat} {cohort.describe_leaked_cases()}".strip(),
            "outer_fold": session.request.outer_fold,
            "seconds": retry_on_outage(session.update_elapsed_time),
        }
    )


def _evaluate_validation(models: FinalModels, folds: list[int], device: str) -> RunReport:
    """Pool the folds that both models validate. If the baseline validates none, both predict the cases of fold 0."""
    search = models.search
    shared_folds = list_baseline_folds(models, folds) if "baseline" in models.directories else folds
    models = models.select_folds(select_disjoint_folds(search, shared_folds) or [0])
    if not shared_folds:
        predictions = models.predict_cases(search.dataset, search.config.folds[0].val, "validation", device)
        return build_run_report(models, predictions, is_test=False)
    validations, pooled_directories = list_validations(models), dict[Role, Path]()
    for role, paths in models.directories.items():
        pooled_directories[role] = models.get_prediction_directory("validation", paths[0])
        first_seed = [entry[role] for entry in validations[: len(models.folds[role])]]
        copy_validation_masks(search.dataset, first_seed, pooled_directories[role])
    return build_run_report(models, validations, is_test=False).model_copy(update={"predictions": pooled_directories})
