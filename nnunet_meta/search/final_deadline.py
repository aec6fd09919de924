"""Divides the remaining time between the final trainings."""

import math
import time

from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.config import ExecutionConfig, SearchConfig
from nnunet_meta.search.population.leaders import find_parent
from nnunet_meta.search.state import Confirmation, SearchState
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialRecord
from nnunet_meta.training.callbacks.time_budget import TimeBudget

# A training that runs faster than profiled lengthens its epochs by up to this factor.
MAX_EPOCH_FACTOR = 4


def create_time_budget(
    search: SearchState, key: TrialKey, estimator: RuntimeEstimator, execution: ExecutionConfig
) -> TimeBudget | None:
    """Give a final training an equal part of the remaining time. A length that the user set is never cut."""
    schedule, confirmation = search.config.schedule, search.confirmation
    if schedule.counts_steps or schedule.budget is None or confirmation is None:
        return None
    if key.fold not in confirmation.folds or key.repeat >= confirmation.seed_count:
        return None
    if key.candidate == BASELINE and search.config.baseline_mode == "full":
        return None
    configurations, case_count = confirmation.configurations, len(search.config.folds[0].val)
    records = search.trial_log.read_records()
    completed = [record.key for record in records if record.key.fold is not None and record.is_complete]
    baseline_seconds = 0.0
    if search.config.baseline_mode == "full":
        # Its trainings have a fixed length, so they take no share.
        later_count = len(confirmation.folds) * confirmation.seed_count - 1 - _get_training_index(key, confirmation)
        baseline_seconds = later_count * confirmation.modelled_seconds[BASELINE] * allocation.TRAINING_OVERHEAD
        confirmation = confirmation.model_copy(
            update={"configurations": {key.candidate: configurations[key.candidate]}}
        )
    round_count = count_remaining_rounds(key, confirmation, execution.worker_count)

    baseline, finalist = configurations.get(BASELINE), configurations[confirmation.finalist]
    reserved_seconds = estimator.estimate_finalization_seconds(baseline, finalist, case_count, execution)
    for trial in completed:
        validation_seconds = estimator.estimate_prediction_seconds(configurations[trial.candidate], case_count)
        reserved_seconds -= validation_seconds / execution.worker_count
    step_seconds = estimator.cost_model.estimate_step_seconds(configurations[key.candidate])
    reserved_steps = reserved_seconds / step_seconds
    remaining_seconds = allocation.USABLE_BUDGET_FRACTION * schedule.budget - search.elapsed_seconds
    remaining_seconds -= baseline_seconds / execution.worker_count
    max_epoch_factor = FULL_TRAINING_STEPS / get_recipe(configurations[key.candidate]).step_count
    share = 1 / round_count
    if key.is_confirmation and confirmation.predecessor is None:
        trained_fraction = get_trained_fraction(search.config, records, execution)
        share = (1 - trained_fraction * (key.candidate != BASELINE)) / (round_count - trained_fraction)
    # Faster steps do not speed up file access or plots, and a shared machine may slow down again.
    return TimeBudget(
        time.monotonic() + remaining_seconds * share,
        reserved_steps * share,
        max(1, min(MAX_EPOCH_FACTOR, max_epoch_factor)),
        reserved_seconds * share,
    )


def count_remaining_rounds(key: TrialKey, confirmation: Confirmation, worker_count: int) -> int:
    """Count the sequential final trainings from `key` on. Trainings that are about to end must not count."""
    candidates, index = sorted(confirmation.configurations), _get_training_index(key, confirmation)
    training_count = len(confirmation.folds) * confirmation.seed_count
    earlier_count = index * len(candidates) + candidates.index(key.candidate)
    earlier_rounds = earlier_count // worker_count
    if index and len(candidates) > 1:
        # The confirmation has rounds of its own.
        earlier_rounds = math.ceil(len(candidates) / worker_count) + (earlier_count - len(candidates)) // worker_count
    return allocation.count_final_rounds(worker_count, training_count, len(candidates)) - earlier_rounds


def _get_training_index(key: TrialKey, confirmation: Confirmation) -> int:
    """Return the index of `key` among its candidate's final trainings."""
    return key.repeat * len(confirmation.folds) + confirmation.folds.index(key.fold or 0)


def get_trained_fraction(config: SearchConfig, records: list[TrialRecord], execution: ExecutionConfig) -> float:
    """Return the part of fold 0's training that a population has done, if that shortens the final trainings."""
    is_sequential = execution.worker_count == 1 or (execution.training_count == 1 and not config.trains_baseline)
    if not config.population or not is_sequential or not (leader := find_parent(records)):
        return 0
    return config.population.get_epochs(leader.key.rung or 0).stop / config.population.epoch_count
