"""Plans a new search: profiles a few training steps, then allocates the budget and selects the portfolio."""

import time
from dataclasses import replace
from functools import partial
from statistics import median

from nnunet_meta.data.splits import Fold, split_holdout
from nnunet_meta.preprocessing.planning import PROCESS_START_SECONDS, PreprocessingCost
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.resolver import BasePlans, count_stages
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.allocation import Schedule, Workload
from nnunet_meta.search.budget.baseline import select_baseline_mode
from nnunet_meta.search.budget.cost_model import CostModel, RuntimeEstimator
from nnunet_meta.search.budget.generations import plan_generations
from nnunet_meta.search.budget.profiler import open_profiler
from nnunet_meta.search.budget.training_length import limit_epochs
from nnunet_meta.search.candidates import list_grid_configurations, resolve_candidate
from nnunet_meta.search.config import ModelLimits, SearchConfig
from nnunet_meta.search.inner_split import INNER_VALIDATION_FRACTION, build_label_coverage, find_missing_labels
from nnunet_meta.search.portfolio import CandidateFactory, list_default_candidates, list_long_training_candidates
from nnunet_meta.search.request import SearchRequest
from nnunet_meta.search.warm_start import load_warm_start
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import Hardware

# Further short-training recipes are included only if the first rung is long enough to rank them.
CORE_PORTFOLIO_SIZE = 3
# Long-training recipes converge slowly, so they need this many steps on the first rung.
MIN_STEPS_FOR_LONG_PORTFOLIO = 1000
MIN_SCORING_CASES = 2


def plan_search(
    request: SearchRequest, base: BasePlans, fingerprint: JsonDict, clock_origin: float
) -> tuple[SearchConfig, PreprocessingCost]:
    dataset, options, cohort, execution = request.dataset, request.options, request.cohort, request.execution
    base_recipe, method = request.base_recipe, load_method(options.method)
    overrides = base_recipe.baseline_overrides
    published, baseline = resolve_candidate(base, base_recipe, {}), base.resolve_recipe(overrides)
    if generations := plan_generations(request, base, clock_origin):
        base_recipe = base_recipe.model_copy(update={"fidelity": generations.trial_fidelity})
        request = replace(request, base_recipe=base_recipe)
    grids = list_grid_configurations(base, base_recipe, generations.final_fidelities if generations else [])
    space = request.space.restrict_dimensions(
        base_recipe.keys,
        count_stages(published),
        partial(resolve_candidate, replace(base, fits_to_memory=False), base_recipe),
        strict_source=str(options.space) if options.space else None,
    )
    candidates = CandidateFactory(base, base_recipe, space)
    transferred = load_warm_start(options, base, dataset, cohort).candidates if options.start_from else []
    # A paper's first generation is random.
    defaults = [] if options.paper_protocol else list_default_candidates(method, published)
    portfolio = candidates.project(transferred + defaults)
    inner = split_holdout(cohort.folds[0].train, cohort.patients, INNER_VALIDATION_FRACTION, min_patient_count=1)
    coverage = build_label_coverage(dataset, base)
    inner = coverage.cover_labels(inner, cohort.patients)

    hardware = Hardware(execution.device, execution.local_worker_count)
    with open_profiler(dataset, base, inner.train, hardware, baseline, *grids) as profiler:
        profiler.profile_batch_sizes(lambda batch_size: base.resolve_recipe(overrides, suggested_batch=batch_size))
        samples = (configuration for _, configuration in candidates.iterate_samples(portfolio))
        typical = profiler.profile_candidates(samples, options.budget)[: max(1, len(portfolio[:CORE_PORTFOLIO_SIZE]))]
    cost_model = profiler.cost_model
    estimator = RuntimeEstimator(cost_model, fingerprint)
    baseline_mode = select_baseline_mode(options, overrides, cost_model)
    step_seconds = list(map(cost_model.estimate_step_seconds, typical))
    workload = Workload(
        worker_count=execution.worker_count,
        training_count=execution.training_count,
        startup_seconds=time.monotonic() - clock_origin + profiler.preprocessing.seconds + PROCESS_START_SECONDS,
        finalization_seconds=estimator.estimate_finalization_seconds(
            None if baseline_mode == "none" else baseline, typical[0], len(cohort.folds[0].val), execution
        ),
        full_training_seconds=cost_model.estimate_training_seconds(baseline),
        min_step_seconds=min(step_seconds),
        median_step_seconds=median(step_seconds),
        baseline_mode=baseline_mode,
    )
    if generations and options.budget:
        schedule = generations.allocate_budget(workload, options.budget)
    else:
        schedule = _allocate_budget(request, workload, cost_model, published)

    def count_first_rung_steps(values: JsonDict) -> float:
        return schedule.rungs[0] / _get_step_length(schedule, cost_model, candidates.resolve(values))

    if not schedule.counts_steps:
        portfolio[CORE_PORTFOLIO_SIZE:] = [
            values
            for values in portfolio[CORE_PORTFOLIO_SIZE:]
            if count_first_rung_steps(values) >= allocation.MIN_RUNG_STEPS
        ]
    for values in candidates.project(list_long_training_candidates(method, published)):
        if values not in portfolio and count_first_rung_steps(values) >= MIN_STEPS_FOR_LONG_PORTFOLIO:
            portfolio.append(values)
    limits = ModelLimits(parameters=options.max_parameters, prediction_seconds=options.max_prediction_time)
    if limits != ModelLimits() or base.memory_gb:
        feasible = candidates.find_feasible(portfolio, limits, estimator)
        portfolio = [feasible, *(values for values in portfolio if not values.items() <= feasible.items())]
    scoring_cases = [_count_scoring_cases(estimator, typical[0], schedule, rung) for rung in range(len(schedule.rungs))]
    config = SearchConfig(
        **request.dump_config_fields(base),
        limits=limits,
        space=space,
        portfolio=portfolio,
        inner=Fold(train=inner.train, val=inner.val[: scoring_cases[-1]]),
        scoring_cases=scoring_cases,
        cost_weights=list(cost_model.weights),
        cpu_contention=cost_model.cpu_contention,
        schedule=schedule,
        baseline_mode=baseline_mode,
        missing_labels=find_missing_labels(coverage, cohort.folds[0], inner, scoring_cases[0]),
    )
    return config, profiler.preprocessing


def _allocate_budget(
    request: SearchRequest, workload: Workload, cost_model: CostModel, published: JsonDict
) -> Schedule:
    options, overrides = request.options, request.base_recipe.baseline_overrides
    if options.paper_protocol and (protocol := load_method(options.method).protocol):
        trial_seconds = cost_model.estimate_training_seconds(limit_epochs(published, protocol.epochs))
        training_seconds = cost_model.estimate_training_seconds(published)
        return allocation.allocate_by_protocol(
            protocol, options.trials, trial_seconds, training_seconds, trains_baseline=workload.baseline_mode != "none"
        )
    if overrides.epochs is None:
        return allocation.allocate_by_time(workload, options.budget, options.trials)
    return allocation.allocate_by_steps(workload, options.budget, options.trials, overrides.step_count)


def _get_step_length(schedule: Schedule, cost_model: CostModel, configuration: JsonDict) -> float:
    """Return the length of one training step in the schedule's unit."""
    return 1 if schedule.counts_steps else cost_model.estimate_step_seconds(configuration)


def _count_scoring_cases(estimator: RuntimeEstimator, configuration: JsonDict, schedule: Schedule, rung: int) -> int:
    step_count = schedule.get_rung_increment(rung) / _get_step_length(schedule, estimator.cost_model, configuration)
    return max(MIN_SCORING_CASES, estimator.count_scoring_cases(configuration, step_count))
