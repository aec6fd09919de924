"""Plans the search of the method `auto`: the training of `--no-search`, with rounds of challengers if time allows."""

import math
import time
from dataclasses import replace
from pathlib import Path

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.splits import Fold, split_holdout
from nnunet_meta.preprocessing.planning import PROCESS_START_SECONDS, PreprocessingCost
from nnunet_meta.recipe.fast import resolve_fast_recipe
from nnunet_meta.recipe.length import DEFAULT_ITERATIONS_PER_EPOCH
from nnunet_meta.recipe.phases import PHASE_KEYS
from nnunet_meta.recipe.resolver import BasePlans, apply_recipe, count_stages, get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS, Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.budget.no_search import plan_without_search, resolve_overrides
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.inner_split import INNER_VALIDATION_FRACTION, build_label_coverage, find_missing_labels
from nnunet_meta.search.population import rounds
from nnunet_meta.search.population.members import get_explicit_settings, resolve_structure, start_phase
from nnunet_meta.search.request import SearchRequest
from nnunet_meta.search.warm_start import load_warm_start
from nnunet_meta.utils.filesystem import JsonDict, read_toml
from nnunet_meta.utils.logging import logger

SPACE_FILE = Path(__file__).with_name("space.toml")
# The search's share of the time beyond final trainings of full length. Further folds get the rest.
SURPLUS_SHARE = 0.5
MAX_SEARCH_STEPS = allocation.DEFAULT_SEARCH_TRAININGS * FULL_TRAINING_STEPS
MIN_SCORING_CASES = 8
MIN_SCORING_PATIENTS = 3
# No round starts once the search is this late.
DEADLINE_FACTOR = 1.15


def plan_population_search(
    request: SearchRequest, base: BasePlans, fingerprint: JsonDict, clock_origin: float
) -> tuple[SearchConfig, PreprocessingCost]:
    options, cohort = request.options, request.cohort
    transferred = load_warm_start(options, base, request.dataset, cohort).candidates if options.start_from else []
    config, preprocessing = plan_without_search(request, base, fingerprint, clock_origin)
    assert config.fixed_recipe is not None
    space = _build_space(request, base, config.fixed_recipe.configuration)
    estimator, overrides = RuntimeEstimator.from_config(config, base, fingerprint), resolve_overrides(request, base)
    cost_model = estimator.cost_model
    startup_seconds = time.monotonic() - clock_origin + preprocessing.seconds + PROCESS_START_SECONDS
    budget = TrainingBudget.from_config(config, estimator, request.execution, startup_seconds)
    if budget.budget is None:
        full_seconds = cost_model.estimate_training_seconds(base.resolve_recipe(overrides))
        search_seconds = allocation.DEFAULT_SEARCH_TRAININGS * full_seconds * allocation.TRIAL_OVERHEAD
        seconds = budget.estimate_total_seconds(base.resolve_recipe(overrides), FULL_TRAINING_STEPS) + search_seconds
        budget = replace(budget, budget=allocation.check_default_budget(seconds))

    is_requested = bool(options.space or options.sampler or options.start_from)
    search_seconds, budget = _divide_budget(request, budget, overrides, is_requested=is_requested)
    remainder = replace(budget, elapsed_seconds=startup_seconds + search_seconds)
    configuration = remainder.resolve_recipe("fast", overrides)
    search_steps = search_seconds / allocation.TRIAL_OVERHEAD / cost_model.estimate_step_seconds(configuration)
    if not rounds.count_challengers(search_steps):
        if is_requested:
            logger.warning("This budget is too short to compare candidates, so it all goes to the fast recipe.")
        return config, preprocessing

    plan, round_steps = _plan_rounds(configuration, space, search_steps, request.execution.worker_count)
    plan = plan.model_copy(update={"extra_folds": sorted({*budget.execution.folds} - {*options.folds})})
    epoch_seconds = cost_model.estimate_training_seconds(plan.configuration) / plan.epoch_count
    rungs = [population_round.end_epoch * epoch_seconds for population_round in plan.rounds]
    inner, missing_labels = _split_cases(request, budget.estimator, configuration, round_steps)
    schedule = allocation.Schedule(
        counts_steps=False,
        rungs=rungs,
        final_length=plan.epoch_count * epoch_seconds,
        candidates=1 + sum(population_round.member_count - 1 for population_round in plan.rounds),
        budget=budget.budget,
        search_ends=startup_seconds + DEADLINE_FACTOR * (search_seconds + rungs[-1] * allocation.TRIAL_OVERHEAD),
    )
    race_size = plan.rounds[0].member_count if plan.has_race else 1
    fields: JsonDict = {"population": plan, "fixed_recipe": None, "space": space, "schedule": schedule, "inner": inner}
    fields |= {"portfolio": _list_race_entries(space, configuration, transferred)[:race_size]}
    return config.model_copy(update=fields | {"missing_labels": missing_labels}), preprocessing


def _divide_budget(
    request: SearchRequest, budget: TrainingBudget, overrides: Recipe, *, is_requested: bool
) -> tuple[float, TrainingBudget]:
    """Return the challengers' wall time, and `budget` with the further folds that it affords."""
    assert budget.budget is not None
    cost_model, seconds = budget.estimator.cost_model, budget.budget * allocation.USABLE_BUDGET_FRACTION
    smallest = resolve_fast_recipe(cost_model.base, lambda _: 0, overrides)
    share = rounds.MAX_SHARE if is_requested else rounds.compute_search_share(budget.count_steps(smallest))
    configuration = budget.resolve_recipe("fast", overrides)
    step_seconds = cost_model.estimate_step_seconds(configuration) * allocation.TRAINING_OVERHEAD
    search_seconds = share * min(budget.count_steps(configuration), FULL_TRAINING_STEPS) * step_seconds

    def compute_surplus(candidate: TrainingBudget) -> float:
        return seconds - candidate.estimate_total_seconds(configuration, FULL_TRAINING_STEPS)

    reserved_seconds = max(
        search_seconds, min(SURPLUS_SHARE * compute_surplus(budget), MAX_SEARCH_STEPS * step_seconds)
    )
    leaked_folds = request.pretrained.source.leaked_folds if request.pretrained else []
    for fold in range(len(request.cohort.folds)) if request.with_report and request.outer_fold is None else ():
        execution = budget.execution.model_copy(update={"folds": sorted({*budget.execution.folds, fold})})
        if (
            fold not in leaked_folds
            and compute_surplus(extended := replace(budget, execution=execution)) > reserved_seconds
        ):
            budget = extended
    return max(search_seconds, min(compute_surplus(budget), MAX_SEARCH_STEPS * step_seconds)), budget


def _plan_rounds(
    configuration: JsonDict, space: SearchSpace, search_steps: float, worker_count: int
) -> tuple[rounds.PopulationPlan, float]:
    """Return the plan and the steps of a contested round, which is a whole number of epochs."""
    recipe, challenger_count = get_recipe(configuration), rounds.count_challengers(search_steps)
    race_count = round(rounds.RACE_FRACTION * challenger_count) if space.dimensions.keys() - PHASE_KEYS else 0
    race_count = race_count if space.dimensions.keys() & PHASE_KEYS else challenger_count
    round_steps = search_steps / challenger_count
    round_epochs = math.ceil(round_steps / DEFAULT_ITERATIONS_PER_EPOCH)
    iterations = round(round_steps / round_epochs)
    epoch_count = max(round(recipe.step_count / iterations), 4 * round_epochs)
    changes: JsonDict = {"epochs": epoch_count, "iterations_per_epoch": iterations}
    if recipe.warmup:
        # A comparison during the warm-up would favor high learning rates.
        changes["warmup"] = min(recipe.warmup, round(round_epochs / epoch_count / 2, 4))
    plan = rounds.PopulationPlan(
        configuration=apply_recipe(configuration, recipe.apply_changes(changes)),
        rounds=rounds.plan_rounds(epoch_count, round_epochs, race_count, challenger_count - race_count, worker_count),
        has_race=race_count > 0,
        epoch_count=epoch_count,
    )
    return plan, round_steps


def _build_space(request: SearchRequest, base: BasePlans, configuration: JsonDict) -> SearchSpace:
    def build_member(values: JsonDict) -> JsonDict:
        if values.keys() <= PHASE_KEYS:
            return apply_recipe(configuration, start_phase(get_recipe(configuration), 0.5, values))
        return resolve_structure(replace(base, fits_to_memory=False), configuration, values)

    if path := request.options.space:
        space = request.space
    else:
        table = read_toml(SPACE_FILE)
        # Less augmentation gains at once and overfits later, so a round cannot judge it.
        table["augmentation_strength"]["low"] = get_explicit_settings(configuration)["augmentation_strength"]
        if get_recipe(configuration).optimizer != "muon":
            # These ranges are Muon's.
            for key in ("lr", "weight_decay"):
                value = get_recipe(configuration).get_complete_settings()[key]
                table[key] |= {"low": value / 5 or table[key]["low"], "high": value * 5 or table[key]["high"]}
        space = SearchSpace.from_table(table, SPACE_FILE)
    strict_source = str(path) if path else None
    stage_count = count_stages(configuration)
    return space.restrict_dimensions(request.base_recipe.keys, stage_count, build_member, strict_source=strict_source)


def _list_race_entries(space: SearchSpace, configuration: JsonDict, transferred: list[JsonDict]) -> list[JsonDict]:
    """The fast recipe, the recipes of `--start-from`, and then one structural change each."""
    settings = get_explicit_settings(configuration)
    changes: list[JsonDict] = [{"architecture": "resenc"}, {"pooling": "max"}]
    if isinstance(settings["filters"], int):
        changes = [{"norm": "batch"}, {"filters": 2 * settings["filters"]}, *changes]
    entries: list[JsonDict] = [{}]
    for values in map(space.filter_values, transferred + changes):
        if values not in entries and not values.items() <= settings.items():
            entries.append(values)
    return entries


def _split_cases(
    request: SearchRequest, estimator: RuntimeEstimator, configuration: JsonDict, round_steps: float
) -> tuple[Fold, dict[str, list[str]]]:
    """Hold out only as many of fold 0's training patients as a round has time to score."""
    fold, patients = request.cohort.folds[0], request.cohort.patients
    case_count = max(MIN_SCORING_CASES, estimator.count_scoring_cases(configuration, round_steps))
    fraction = min(INNER_VALIDATION_FRACTION, case_count / len(fold.train))
    coverage = build_label_coverage(request.dataset, estimator.cost_model.base)
    patient_count = min(MIN_SCORING_PATIENTS, len(group_by_patient(fold.train, patients)) // 2)
    inner = coverage.cover_labels(
        split_holdout(fold.train, patients, fraction, min_patient_count=patient_count), patients
    )
    return inner, find_missing_labels(coverage, fold, inner, len(inner.val))
