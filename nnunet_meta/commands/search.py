"""`nnunet-meta search`."""

from pathlib import Path
from typing import Any

from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.options import RunOptions, SearchOptions, SlurmOptions
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.search import ranking
from nnunet_meta.search.launcher import WHOLE, Part, launch_search
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.next_commands import format_predict_command, format_train_command

__all__ = ["search"]


def search(dataset: int | str, **options: Any) -> Path | None:
    """Search and confirm a recipe, and return the plans file that holds it. Fold 0 is then trained.

    `options` are the fields of `SearchOptions` and `JobOptions`. The same call resumes a search, or joins a running
    one. A call that submits jobs, or that helps a search in another folder, returns nothing.
    """
    asked = SlurmOptions.taken_from(options)
    chosen = RunOptions.model_construct(**dict(SearchOptions.parse(options, "search")))
    if asked is None:
        return _search_here(dataset, chosen, WHOLE)
    from nnunet_meta.search.slurm.submission import submit_search

    submit_search(dataset, chosen, asked, _search_here, with_report=False)
    return None


def _search_here(dataset: int | str, options: RunOptions, part: Part) -> Path | None:
    opened = launch_search(dataset, options, with_report=False, part=part)
    supervise_search(opened)
    if opened.execution.last_stage:
        return None

    found, setup, device = opened.search.dataset, opened.search.config, opened.execution.device
    logger.info("\nDice on the validation cases of fold 0:")
    for candidate, record in ranking.get_confirmation_trials(opened.search.trial_log.read_records()).items():
        logger.info("  %s %6.2f", "baseline" if candidate == BASELINE else "finalist", 100 * record.score)
    logger.info("The plans hold the %s:", "baseline" if opened.search.winner == BASELINE else "finalist")
    logger.info("  %s", get_recipe(read_model_configuration(opened.search.model_directory)))
    logger.info("The plans are in %s. Fold 0 is trained, so you can predict:", found.get_plans_path(setup.name))
    logger.info("  %s", format_predict_command(found, setup.configuration, [0], setup.trainer, setup.name, device))
    logger.info("Next: %s", format_train_command(found, setup.configuration, 1, setup.trainer, setup.name, device))
    return found.get_plans_path(setup.name)
