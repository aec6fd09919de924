"""`search`: the search and its final trainings on fold 0, with no holdout evaluation."""

from pathlib import Path

from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.options import RunOptions, SlurmOptions
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.search import ranking
from nnunet_meta.search.launcher import launch_search
from nnunet_meta.search.request import SearchRequest, build_search_request
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.next_commands import format_predict_command, format_train_command


def start_search(dataset_id: int | str, options: RunOptions, slurm_options: SlurmOptions | None) -> Path | None:
    request = build_search_request(dataset_id, options, with_report=False)
    if slurm_options is None:
        return _search_locally(request)
    # submitit is optional.
    from nnunet_meta.search.slurm.submission import submit_search

    submit_search(request, slurm_options, _search_locally)
    return None


def _search_locally(request: SearchRequest) -> Path | None:
    session = launch_search(request)
    supervise_search(session)
    if session.execution.last_stage:
        return None

    search, device = session.search, session.execution.device
    dataset, config = search.dataset, search.config
    plans_path = dataset.get_plans_path(config.name)
    logger.info("\nDice on the validation cases of fold 0:")
    for candidate, record in ranking.get_confirmation_trials(search.trial_log.read_records()).items():
        logger.info("  %s %6.2f", "baseline" if candidate == BASELINE else "finalist", 100 * record.score)
    logger.info("The plans hold the %s:", "baseline" if search.winner == BASELINE else "finalist")
    logger.info("  %s", get_recipe(read_model_configuration(search.model_directory)))
    logger.info("The plans are in %s. Fold 0 is trained, so you can predict:", plans_path)
    logger.info("  %s", format_predict_command(dataset, config.configuration, [0], config.trainer, config.name, device))
    logger.info("Next: %s", format_train_command(dataset, config.configuration, 1, config.trainer, config.name, device))
    return plans_path
