"""Estimates how a planned search will use time and disk space."""

import math
from functools import partial
from statistics import fmean

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.grouping import describe_cases
from nnunet_meta.preprocessing.planning import PreprocessingCost
from nnunet_meta.recipe.paper_recipe import describe_departures
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS
from nnunet_meta.search.budget.allocation import TRAINING_OVERHEAD, TRIAL_OVERHEAD, count_final_rounds
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.budget.generations import resolve_finalist
from nnunet_meta.search.budget.training_length import fit_baseline, format_training_length
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import ExecutionConfig, SearchConfig
from nnunet_meta.search.plan import SearchPlan
from nnunet_meta.search.scheduler import RETAINED_STATES_PER_RUNG
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import JsonDict

# Reports, logs and plots.
AUXILIARY_FILE_BYTES = 2e6


def summarize_plan(
    dataset: Dataset,
    config: SearchConfig,
    estimator: RuntimeEstimator,
    execution: ExecutionConfig,
    preprocessing: PreprocessingCost,
) -> SearchPlan:
    if start := config.population or config.fixed_recipe:
        return _summarize_training(dataset, config, start.configuration, estimator, execution, preprocessing)
    schedule, cost_model, worker_count = config.schedule, estimator.cost_model, execution.worker_count
    base, overrides, inner = cost_model.base, config.start.baseline_overrides, config.inner
    baseline: JsonDict | None
    if schedule.counts_steps:
        # At equal step counts, a paper's network may cost many times as much as the baseline.
        baseline, candidate = base.resolve_recipe(overrides), resolve_candidate(base, config.start, {})
        rungs = [f"{rung:.0f} steps" for rung in schedule.rungs]
    else:
        baseline = candidate = fit_baseline(base, schedule.final_length, cost_model, overrides)
        rungs = [format_duration(rung) for rung in schedule.rungs]
    if config.baseline_mode != "equal-time":
        baseline = base.resolve_recipe(overrides) if config.trains_baseline else None
    models = [candidate, baseline] if baseline else [candidate]
    training_seconds = fmean(map(cost_model.estimate_training_seconds, models)) * TRAINING_OVERHEAD
    seconds = schedule.budget
    if seconds is None:
        # Every rung takes about as long in total as the first.
        unit_seconds = cost_model.estimate_step_seconds(candidate) if schedule.counts_steps else 1
        seconds = preprocessing.seconds + training_seconds * count_final_rounds(
            worker_count, execution.training_count, len(models)
        )
        seconds += (
            (schedule.candidates or 0) * schedule.rungs[0] * unit_seconds * len(rungs) * TRIAL_OVERHEAD / worker_count
        )
        seconds += estimator.estimate_finalization_seconds(baseline, candidate, len(config.folds[0].val), execution)
    results_bytes = _estimate_results_bytes(config, estimator, execution, baseline)
    min_gb, max_gb = ((preprocessing.bytes + size) / 1e9 for size in results_bytes)
    disk_gb = math.sqrt(min_gb * max_gb)

    limits = [f"{schedule.candidates} candidates at most"] if schedule.candidates else []
    limits += [f"until {format_duration(schedule.search_ends)}"] if schedule.search_ends else []
    training_cases, scoring_cases = (describe_cases(cases, config.patients) for cases in (inner.train, inner.val))
    rows = {
        "search": f"rungs of {', '.join(rungs)}; {', '.join(limits)}",
        "": f"trains on {training_cases}, scores on up to {scoring_cases}",
        "confirm": f"the finalist{' and the baseline' * bool(baseline)} on fold 0, "
        f"about {format_duration(training_seconds)}{' each' * bool(baseline)}",
        "baseline": _format_baseline(baseline, execution),
    }
    disk = f"about {disk_gb:.2f} GB ({min_gb:.2f} to {max_gb:.2f}, by the winner's size)"
    lines = [_format_plan(dataset, config, execution, seconds, rows, disk)]
    if config.start.fidelity:
        lines.append("If the paper's own recipe wins:")
        count_steps = partial(cost_model.count_steps, schedule.final_length)
        lines += [f"  {line}" for line in describe_departures(resolve_finalist(base, config, {}, count_steps))]
    return SearchPlan(
        name=config.name,
        seconds=seconds,
        rungs=schedule.rungs,
        rung_unit="steps" if schedule.counts_steps else "seconds",
        max_candidates=schedule.candidates,
        final_training_seconds=training_seconds,
        baseline_epochs=get_recipe(baseline).epochs if baseline else None,
        folds=execution.folds,
        disk_bytes=round(disk_gb * 1e9),
        summary="\n".join(lines),
    )


def _summarize_training(
    dataset: Dataset,
    config: SearchConfig,
    configuration: JsonDict,
    estimator: RuntimeEstimator,
    execution: ExecutionConfig,
    preprocessing: PreprocessingCost,
) -> SearchPlan:
    """Summarize a plan that starts from one recipe, with or without a population."""
    fold = config.folds[0]
    step_count = get_recipe(configuration).step_count
    filters = configuration["architecture"]["arch_kwargs"].get("features_per_stage")
    width = f"{filters[0]} to {max(filters)} filters" if filters else get_recipe(configuration).architecture
    budget = TrainingBudget.from_config(config, estimator, execution, preprocessing.seconds)
    baseline = budget.fit_baseline(configuration)
    seconds = config.schedule.budget or budget.estimate_total_seconds(configuration, step_count)
    training_seconds = estimator.cost_model.estimate_training_seconds(configuration) * TRAINING_OVERHEAD
    checkpoint_bytes = estimator.estimate_checkpoint_bytes(configuration) * (
        execution.training_count + execution.worker_count / 2
    )
    checkpoint_bytes += estimator.estimate_checkpoint_bytes(baseline) * execution.training_count if baseline else 0
    disk_bytes = round(preprocessing.bytes + AUXILIARY_FILE_BYTES + checkpoint_bytes)
    patch, percent = "x".join(map(str, configuration["patch_size"])), 100 * step_count / FULL_TRAINING_STEPS
    rows = {
        "recipe": f"{config.fixed_recipe.title}, with no search" if config.fixed_recipe else "the fast recipe at first",
        "network": f"patch {patch}, {width}, batch {configuration['batch_size']}",
        "training": f"{step_count:,} steps, {percent:.3g}% of nnU-Net's {FULL_TRAINING_STEPS:,}",
        "": f"about {format_duration(training_seconds)} a fold, on {describe_cases(fold.train, config.patients)}",
        **_format_population(config),
        "baseline": _format_baseline(baseline, execution),
    }
    return SearchPlan(
        name=config.name,
        seconds=seconds,
        rungs=config.schedule.rungs,
        rung_unit="seconds" if config.population else "steps",
        max_candidates=config.schedule.candidates,
        final_training_seconds=training_seconds,
        baseline_epochs=get_recipe(baseline).epochs if baseline else None,
        folds=execution.folds,
        disk_bytes=disk_bytes,
        summary=_format_plan(dataset, config, execution, seconds, rows, f"about {disk_bytes / 1e9:.2f} GB"),
    )


def _format_population(config: SearchConfig) -> dict[str, str]:
    if (plan := config.population) is None:
        return {}
    round_count = sum(population_round.member_count > 1 for population_round in plan.rounds)
    fraction = plan.rounds[-1].end_epoch / plan.epoch_count
    return {
        "search": f"{config.schedule.candidates} candidates in {round_count} rounds, up to {fraction:.0%} of fold 0",
        "scoring": f"on {describe_cases(config.inner.val, config.patients)}, which join the training afterwards",
    }


def _format_baseline(baseline: JsonDict | None, execution: ExecutionConfig) -> str:
    if baseline:
        return format_training_length(baseline)
    return "the model of --baseline" if execution.user_baseline else "none"


def _format_plan(
    dataset: Dataset, config: SearchConfig, execution: ExecutionConfig, seconds: float, rows: dict[str, str], disk: str
) -> str:
    bound = "up to" if config.schedule.budget else "about"
    rows = {
        "time": f"{bound} {format_duration(seconds)} ({seconds / 3600:.2f} hours)",
        **rows,
        "folds": " ".join(map(str, execution.folds))
        + f", with {execution.seed_count} seeds" * (execution.seed_count > 1),
        "test": f"{count} cases" if (count := execution.test_case_count) else "no test cases, so no unbiased estimate",
        "disk": disk,
    }
    workers = f"{execution.worker_count} worker{'s' * (execution.worker_count > 1)}"
    lines = [f"Plan for {dataset.name}, {config.configuration}, with {workers} on {execution.device}"]
    lines += [f"  {heading:<9} {text}" for heading, text in rows.items() if heading != "test" or execution.with_report]
    return "\n".join(lines)


def _estimate_results_bytes(
    config: SearchConfig, estimator: RuntimeEstimator, execution: ExecutionConfig, baseline: JsonDict | None
) -> tuple[float, float]:
    """Estimate the peak disk usage if the smallest known network wins, and if the largest does."""
    known = (resolve_candidate(estimator.cost_model.base, config.start, values) for values in [{}, *config.portfolio])
    sizes = list(map(estimator.estimate_checkpoint_bytes, known))
    baseline_size, worker_count = (
        estimator.estimate_checkpoint_bytes(baseline) if baseline else 0,
        execution.worker_count,
    )
    retained_count = RETAINED_STATES_PER_RUNG * (len(config.schedule.rungs) - 1)
    state_count = min(retained_count, config.schedule.candidates or math.inf)

    def estimate_peak(winner_size: float) -> float:
        # A size covers two checkpoints. A running final training has a third, and a rung's state is one.
        final_size = (baseline_size + winner_size) * execution.training_count
        final_size += max(baseline_size, winner_size) * min(worker_count, 2) / 2
        return AUXILIARY_FILE_BYTES + max(final_size, winner_size / 2 * (state_count + worker_count))

    return estimate_peak(min(sizes)), estimate_peak(max(baseline_size, *sizes))
