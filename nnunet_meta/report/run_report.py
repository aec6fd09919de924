"""Assembles a search's `RunReport` from scored predictions, or loads the stored one."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.data.raw_files import hash_training_cases
from nnunet_meta.evaluation.significance import read_schedule
from nnunet_meta.exceptions import UserError
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.holdout.prediction import check_scores_are_current
from nnunet_meta.holdout.result import REPORT_FILE, REPORT_FORMAT, Role, RunReport
from nnunet_meta.holdout.scoring import score_holdout
from nnunet_meta.nnunet_compat import SUMMARY_FILE
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.report.cross_validation import describe_selection, list_validations
from nnunet_meta.report.final_models import FinalModels
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.utils.filesystem import check_format_version, read_json


def build_run_report(models: FinalModels, predictions: Sequence[Mapping[Role, Path]], *, is_test: bool) -> RunReport:
    """`predictions` are those of the folds' ensemble if `is_test`, and else each fold's own."""
    search, config = models.search, models.search.config
    return RunReport(
        model_folder=search.model_directory,
        baseline_folder=models.user_baseline and models.user_baseline.absolute(),
        seed_folders=models.directories["model"][1:],
        winner="baseline" if search.winner == BASELINE else "finalist",
        recipe=get_recipe(read_model_configuration(search.model_directory)).get_settings(),
        judged_on="test" if is_test else "validation",
        validation_folds=[] if is_test else list(map(int, models.folds["model"])),
        selection_folds=[fold for fold in range(len(config.folds)) if describe_selection(search, fold)],
        knows_patients=config.knows_patients,
        model=models.describe_model(),
        baseline=models.describe_baseline(),
        **dict(score_holdout(search.dataset, predictions, config.patients, models.count_baseline_steps())),
        postprocessed_dice=None,
        seconds=search.elapsed_seconds,
        commands=[],
        predictions=dict(predictions[0]),
        caveat=search.dataset.read_dataset_json().get("caveat", ""),
        is_searched=config.fixed_recipe is None,
    )


def load_run_result(search: SearchState) -> RunReport | None:
    """The report that `run` stored, or else the scores on fold 0's validation cases. None until the search ends."""
    if search.winner is None:
        return None
    if (path := search.directory / REPORT_FILE).is_file():
        content = read_json(path)
        check_format_version(content.get("format"), REPORT_FORMAT, path)
        report = RunReport.parse(content, path)
        for directory in report.predictions.values():
            check_scores_are_current(search.dataset, search.directory / directory)
        return _rescore_format_1(search, report) if report.format == 1 else report
    if changed := search.config.list_identity_changes(hash_training_cases(search.dataset)):
        raise UserError(f"The {' and the '.join(changed)} changed after this search. Search again with --overwrite.")
    models = FinalModels.find(search, [0])
    return build_run_report(models, list_validations(models), is_test=False)


def _rescore_format_1(search: SearchState, report: RunReport) -> RunReport:
    """Applies the current rules to the stored voxel counts. The file itself stays unchanged."""
    directories = {role: search.directory / path for role, path in report.predictions.items()}
    if not directories or not all((directory / SUMMARY_FILE).is_file() for directory in directories.values()):
        reason = "These scores are from version 0.1.0, which gave true negatives a Dice of 1. Repeat 'nnunet-meta run'."
        comparison = report.comparison and report.comparison.withhold_verdict(reason)
        return report.model_copy(update={"comparison": comparison})
    baseline_steps = _parse_baseline_steps(search, report.baseline) if report.comparison else None
    scores = score_holdout(search.dataset, [directories], search.config.patients, baseline_steps)
    # No voxel counts were stored for the postprocessed masks.
    postprocessed_dice = None if scores.true_negatives["model"] else report.postprocessed_dice
    return report.model_copy(update={**dict(scores), "postprocessed_dice": postprocessed_dice})


def _parse_baseline_steps(search: SearchState, description: str) -> int:
    """Format 1 has the length only in the baseline's description, which for `--baseline` omits the steps per epoch."""
    match = re.match(r"folds? (\w+)[^,]*, (\d+) epochs(?: of (\d+) steps)?(?:[^:]*less (\d+))?[^:]*: (.+)", description)
    assert match is not None
    fold, epoch_count, steps_per_epoch, skipped_steps, name = match.groups()
    fold_directory = ModelDirectory(search.dataset.results / name).get_fold(fold)
    steps_per_epoch = steps_per_epoch or read_schedule(fold_directory.path)[1]
    return int(epoch_count) * int(steps_per_epoch) - int(skipped_steps or 0)
