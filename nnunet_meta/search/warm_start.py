"""Warm start: transfers the best recipes of a finished search to other data or plans."""

from contextlib import suppress
from typing import NamedTuple

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.splits import collect_cases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.holdout.checks import find_seen_cases
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.cohort import Cohort
from nnunet_meta.recipe.preprocessing import GRID_KEYS
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.schema import LENGTH_KEYS, Recipe, format_value
from nnunet_meta.search import ranking
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.search.state import SearchState, find_search
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger

TRANSFERRED_CANDIDATE_COUNT = 2
# These are specific to one dataset's anatomy or to one budget.
NON_TRANSFERABLE_KEYS = LENGTH_KEYS | {"mirror_axes", "patch_size", "seed", *GRID_KEYS}


class WarmStart(NamedTuple):
    winner: JsonDict
    candidates: list[JsonDict]
    """The best candidates, starting with the finalist."""


def load_warm_start(options: PlanOptions, base: BasePlans, dataset: Dataset, cohort: Cohort) -> WarmStart:
    """Read the recipes of the search that `--start-from DATASET[/NAME[/CONFIG]]` names."""
    try:
        search = _find_source_search(options)
    except UserError as error:
        raise UserError(f"--start-from takes DATASET/NAME/CONFIG, or its first parts. {error}") from None
    config, records = search.config, search.trial_log.read_records()
    if config.request.get("no_search"):
        raise UserError(f"--start-from: '{config.name}' ran with --no-search, so it has no searched recipes.")
    if search.winner is None:
        raise UserError(f"--start-from: the search in {search.directory} has not finished. Resume it first.")
    if config.start.method != options.method:
        raise UserError(f"--start-from: that search tuned another method. Add --method {config.start.method}.")
    _check_test_is_unseen(search, dataset, cohort)

    patch_size = config.base_plans["configurations"][config.configuration].get("patch_size", ())
    # A batch size does not transfer between 2D and 3D.
    has_same_dimension = len(patch_size) == len(base.configuration["patch_size"])
    excluded = NON_TRANSFERABLE_KEYS if has_same_dimension else NON_TRANSFERABLE_KEYS | {"batch_size"}

    def select_keys(candidate: int) -> JsonDict:
        keys = config.start.keys.get_settings() | ranking.get_candidate_values(records, candidate)
        return {key: value for key, value in keys.items() if key not in excluded}

    if search.winner == BASELINE:
        logger.info("The baseline won the source search.")
    finalist = [incumbent.key.candidate] if (incumbent := search.get_incumbent(records)) else []
    best = list(dict.fromkeys(finalist + ranking.rank_candidates(records)))[:TRANSFERRED_CANDIDATE_COUNT]
    return WarmStart(select_keys(search.winner), list(map(select_keys, best)))


def _find_source_search(options: PlanOptions) -> SearchState:
    dataset, name, configuration = options.parse_start_from()
    return find_search(Dataset.find(dataset), name, configuration)


def _check_test_is_unseen(search: SearchState, dataset: Dataset, cohort: Cohort) -> None:
    """Check `search`, and each search that it was warm-started from and that still exists."""
    visited = set()
    while cohort.all_test_cases and search.directory not in visited:
        visited.add(search.directory)
        seen_cases = collect_cases(search.config.folds[:1])
        if leaked := find_seen_cases(search.dataset, seen_cases, dataset, cohort.all_test_cases, cohort.patients):
            raise UserError(
                f"--start-from: the search in {search.directory} chose its recipes on the patients of the test cases "
                f"{format_truncated_list(leaked)}, which would bias the test. "
                "Drop --start-from, or keep that search's test cases."
            )
        if not (start_from := search.config.request.get("start_from")):
            return
        with suppress(UserError):
            search = _find_source_search(PlanOptions(start_from=start_from))


def transfer_selected_recipe(options: PlanOptions, base: BasePlans, dataset: Dataset, cohort: Cohort) -> Recipe:
    """Return the user's overrides, and each other key of the winner that `base` supports."""
    base_recipe, accepted = BaseRecipe(method=options.method, keys=options.user_recipe), JsonDict()
    configuration = resolve_candidate(base, base_recipe, {})
    for key, value in load_warm_start(options, base, dataset, cohort).winner.items():
        if key not in base_recipe.keys.get_settings():
            try:
                configuration = resolve_candidate(base, base_recipe, accepted | {key: value})
                accepted[key] = value
            except UserError as error:
                logger.info("Skipping %s=%s. %s", key, format_value(value), error)
    fitted_batch_size = {"batch_size": configuration["batch_size"]} if "batch_size" in accepted else {}
    return base_recipe.keys.apply_changes(accepted | fitted_batch_size)
