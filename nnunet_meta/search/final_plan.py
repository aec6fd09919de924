"""Selects the finalist, and fits its final trainings and those of the baseline to the budget."""

import math
from functools import partial
from statistics import fmean

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.recipe.length import MIN_EPOCHS, set_step_count
from nnunet_meta.recipe.method import DEFAULT_METHOD
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, Recipe
from nnunet_meta.recipe.stored import update_entry
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.budget.generations import resolve_finalist
from nnunet_meta.search.budget.training_length import fit_baseline, set_training_seconds
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import ExecutionConfig, SearchConfig
from nnunet_meta.search.final_deadline import get_trained_fraction
from nnunet_meta.search.population.leaders import DEFAULT_CANDIDATE, find_parent
from nnunet_meta.search.population.rounds import PopulationPlan
from nnunet_meta.search.state import Confirmation, SearchState
from nnunet_meta.search.trial_log import BASELINE, TrialRecord, format_failure
from nnunet_meta.utils.filesystem import JsonDict, write_json


def plan_final_training(
    search: SearchState, records: list[TrialRecord], estimator: RuntimeEstimator, execution: ExecutionConfig
) -> None:
    if fixed_recipe := search.config.fixed_recipe:
        confirmation = _plan_fixed_recipe(search, fixed_recipe.configuration, estimator, execution)
    elif plan := search.config.population:
        confirmation = _plan_continuation(search, plan, records, estimator, execution)
    else:
        confirmation = _plan_finalist_and_baseline(search, records, estimator, execution)
    confirmation = confirmation.model_copy(update={"folds": execution.folds, "seed_count": execution.seed_count})
    write_json(search.confirmation_file, confirmation.model_dump(mode="json"), durable=True)


def _plan_fixed_recipe(
    search: SearchState, configuration: JsonDict, estimator: RuntimeEstimator, execution: ExecutionConfig
) -> Confirmation:
    config = search.config
    budget = TrainingBudget.from_config(config, estimator, execution, search.elapsed_seconds)
    if not config.schedule.counts_steps:
        configuration = set_step_count(
            configuration, max(MIN_EPOCHS, budget.count_steps(configuration)), config.start.keys
        )
    return _build_confirmation(
        config, DEFAULT_CANDIDATE, _add_baseline(budget, DEFAULT_CANDIDATE, configuration), estimator
    )


def _plan_continuation(
    search: SearchState,
    plan: PopulationPlan,
    records: list[TrialRecord],
    estimator: RuntimeEstimator,
    execution: ExecutionConfig,
) -> Confirmation:
    """The leader keeps its epochs, and their length is fitted to the remaining time."""
    config, leader = search.config, find_parent(records)
    candidate = leader.key.candidate if leader else DEFAULT_CANDIDATE
    recipe = Recipe.model_validate(leader.recipe) if leader else get_recipe(plan.configuration)
    configuration = apply_recipe(plan.configuration, recipe)
    budget = TrainingBudget.from_config(config, estimator, execution, search.elapsed_seconds)
    step_count = budget.count_steps(configuration, get_trained_fraction(config, records, execution))
    iterations = max(1, round(min(step_count, FULL_TRAINING_STEPS) / plan.epoch_count))
    configuration = apply_recipe(configuration, recipe.apply_changes({"iterations_per_epoch": iterations}))
    configurations = _add_baseline(budget, candidate, configuration)
    return _build_confirmation(
        config, candidate, configurations, estimator, baseline_may_win=BASELINE in configurations
    )


def _add_baseline(budget: TrainingBudget, candidate: int, configuration: JsonDict) -> dict[int, JsonDict]:
    baseline = budget.fit_baseline(configuration)
    return {candidate: configuration} | (
        {BASELINE: set_seed(baseline, get_recipe(configuration).seed)} if baseline else {}
    )


def set_seed(configuration: JsonDict, seed: int | None) -> JsonDict:
    return apply_recipe(configuration, get_recipe(configuration).apply_changes({"seed": seed}))


def _build_confirmation(
    config: SearchConfig,
    finalist: int,
    configurations: dict[int, JsonDict],
    estimator: RuntimeEstimator,
    *,
    baseline_may_win: bool = False,
) -> Confirmation:
    estimate_seconds = estimator.cost_model.estimate_training_seconds
    return Confirmation(
        finalist=finalist,
        configurations={key: update_entry(value, splits=config.folds) for key, value in configurations.items()},
        modelled_seconds={key: estimate_seconds(value) for key, value in configurations.items()},
        baseline_may_win=baseline_may_win,
    )


def _plan_finalist_and_baseline(
    search: SearchState, records: list[TrialRecord], estimator: RuntimeEstimator, execution: ExecutionConfig
) -> Confirmation:
    config, cost_model = search.config, estimator.cost_model
    base, schedule, overrides = cost_model.base, config.schedule, config.start.baseline_overrides
    best = search.get_incumbent(records)
    if best is None:
        raise build_no_result_error(search, [record for record in records if record.key.candidate != BASELINE])
    baseline, finalist = base.resolve_recipe(overrides), resolve_candidate(base, config.start, best.values)
    if schedule.protocol:
        baseline = fit_baseline(base, cost_model.estimate_training_seconds(finalist), cost_model, overrides)
    elif not schedule.counts_steps:
        compute_seconds = partial(_compute_finalist_seconds, search, records, best, estimator, execution)
        finalist = resolve_finalist(
            base,
            config,
            best.values,
            lambda configuration: cost_model.count_steps(compute_seconds(configuration), configuration),
            lambda configuration: not config.limits.find_violation(configuration, estimator),
        )
        seconds = compute_seconds(finalist)
        if config.baseline_mode == "equal-time":
            baseline = fit_baseline(base, seconds, cost_model, overrides)
        finalist = set_training_seconds(finalist, seconds, cost_model, overrides)

    # The finalist was selected under the trials' seed, so reusing that seed would bias the comparison.
    seed = config.seed + 1 if overrides.seed is None else overrides.seed
    configurations = {BASELINE: set_seed(baseline, seed)} if config.trains_baseline else {}
    configurations[best.key.candidate] = set_seed(finalist, seed)
    may_win = config.trains_baseline and config.start.method == DEFAULT_METHOD
    may_win = may_win and not config.limits.find_violation(baseline, estimator)
    return _build_confirmation(config, best.key.candidate, configurations, estimator, baseline_may_win=may_win)


def _compute_finalist_seconds(
    search: SearchState,
    records: list[TrialRecord],
    best: TrialRecord,
    estimator: RuntimeEstimator,
    execution: ExecutionConfig,
    finalist: JsonDict,
) -> float:
    """Return the modeled seconds of each of its trainings, which are at most those of nnU-Net's full training."""
    config, cost_model = search.config, estimator.cost_model
    baseline = cost_model.base.resolve_recipe(config.start.baseline_overrides)
    full_seconds, case_count = cost_model.estimate_training_seconds(baseline), len(config.folds[0].val)
    reserved = estimator.estimate_finalization_seconds(
        baseline if config.trains_baseline else None, finalist, case_count, execution
    )
    if config.baseline_mode == "full":
        round_count = allocation.count_final_rounds(execution.worker_count, execution.training_count, 1)
        reserved += round_count * full_seconds * allocation.TRAINING_OVERHEAD
    return min(full_seconds, _compute_final_training_seconds(search, records, best, reserved, execution))


def _compute_final_training_seconds(
    search: SearchState, records: list[TrialRecord], best: TrialRecord, reserved: float, execution: ExecutionConfig
) -> float:
    """Return the modeled seconds per final training that use up the budget, but for `reserved` seconds.

    A shortened baseline gets the finalist's modeled time. The measured pace of their trials only scales both.
    """
    schedule = search.config.schedule
    assert schedule.budget is not None
    baseline = next((record for record in records if record.key.candidate == BASELINE and record.is_complete), best)
    # A shared machine may slow down again, so a pace below 1 is discounted.
    trials = (best, baseline) if search.config.baseline_mode == "equal-time" else (best,)
    paces = [max(record.pace, math.sqrt(record.pace)) for record in trials]
    round_count = allocation.count_final_rounds(execution.worker_count, execution.training_count, len(paces))
    total_pace = round_count * (fmean(paces) if execution.worker_count == 1 else max(paces))
    remaining = schedule.budget * allocation.USABLE_BUDGET_FRACTION - search.elapsed_seconds - reserved * max(1, *paces)
    return max(remaining / total_pace / allocation.TRAINING_OVERHEAD, schedule.rungs[-1])


def build_no_result_error(search: SearchState, records: list[TrialRecord]) -> UserError:
    causes = {format_failure(record.failure) for record in records if record.failure}
    return UserError(
        f"No candidate finished its training: {format_truncated_list(causes, 3)} (logs in {search.directory}). "
        f"Change {'--set' if search.config.fixed_recipe else '--space, --set or a limit'}, and add --overwrite."
    )
