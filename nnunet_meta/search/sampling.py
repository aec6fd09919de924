"""Asks the sampler of a search for a candidate's values."""

import optuna
from optuna.exceptions import UpdateFinishedTrialError

from nnunet_meta.samplers import create_sampler, is_population_based
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.population.leaders import find_parent
from nnunet_meta.search.population.members import suggest_member_values
from nnunet_meta.search.trial_log import BASELINE, LeaseExpiredError, TrialKey, TrialRecord
from nnunet_meta.training.data.batch_generator import derive_seed
from nnunet_meta.utils.filesystem import JsonDict


def get_fixed_params(config: SearchConfig, candidate: int, records: list[TrialRecord]) -> JsonDict:
    """Return the parameters that the portfolio or an earlier trial has assigned to `candidate`."""
    is_in_portfolio = 0 < candidate <= len(config.portfolio)
    params = config.space.to_trial_params(config.portfolio[candidate - 1] if is_in_portfolio else {})
    for record in records:
        if record.key.candidate == candidate:
            params |= record.params
    return params


def suggest_values(config: SearchConfig, key: TrialKey, trial: optuna.Trial, records: list[TrialRecord]) -> JsonDict:
    if key.candidate == BASELINE:
        return {}
    size, settings = config.schedule.protocol or config.schedule, {}
    if size.generations and is_population_based(config.sampler):
        settings = {"population": size.population, "generations": max(2, size.generations)}
    # With one shared seed, all workers would propose the same points.
    sampler = create_sampler(config.sampler, seed=derive_seed(config.seed, key.candidate), **settings)
    try:
        if config.population:
            return suggest_member_values(config, key, find_parent(records, key.rung), trial, sampler)
        trial.study.sampler = sampler
        return config.space.suggest(trial, config.start.recipe)
    except UpdateFinishedTrialError:
        raise LeaseExpiredError from None
