"""Fits a paper's search to a budget: its population, its generations, and the fidelity of each training."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.fast import REFERENCE_STEPS, StepCounter, compute_target_steps
from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.paper_scaling import iterate_resolutions, iterate_sizes
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import PlansEntry, update_entry
from nnunet_meta.samplers import get_population_size
from nnunet_meta.samplers.population import DEFAULT_GENERATIONS, PopulationSampler
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.allocation import MIN_RUNG_STEPS, Schedule, Workload
from nnunet_meta.search.budget.profiler import open_profiler
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.request import SearchRequest
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import Hardware

MIN_POPULATION = 4
# Trainings get shorter, down to `MIN_TRIAL_STEPS`, before there are fewer candidates than this.
TARGET_CANDIDATES = 12
MIN_TRIAL_STEPS = 25
# Further candidates are added once each gets this many steps, up to the paper's count.
TARGET_TRIAL_STEPS = 300
# The final training keeps a resolution at which its narrowest network gets this many steps.
MIN_FINAL_STEPS = 500


class GenerationPlan(NamedTuple):
    population: int
    candidate_count: int
    trial_fidelity: Fidelity
    final_fidelities: list[Fidelity]

    def allocate_budget(self, workload: Workload, budget: float) -> Schedule:
        """Every candidate gets the same time on a single rung, as in the papers."""
        search_seconds, training_seconds = allocation.split_budget(workload, budget)
        min_seconds = MIN_TRIAL_STEPS * workload.min_step_seconds
        if training_seconds < min_seconds:
            purpose = f"a search and a final training of {MIN_TRIAL_STEPS} steps"
            min_budget = workload.compute_budget(min_seconds, min_seconds)
            raise allocation.build_budget_error(budget, min_budget, purpose, "or set a smaller patch_size")
        trial_count = self.candidate_count + (workload.baseline_mode != "none")
        trial_seconds = search_seconds * workload.worker_count / allocation.TRIAL_OVERHEAD / trial_count
        return Schedule(
            counts_steps=False,
            rungs=[max(min_seconds, min(trial_seconds, training_seconds))],
            final_length=training_seconds,
            candidates=trial_count,
            budget=budget,
            # The overhead of a trial varies, and the last generation is worth some of the final training's time.
            search_ends=workload.startup_seconds + search_seconds + training_seconds / 4,
            population=self.population,
            generations=math.ceil(self.candidate_count / self.population),
            final_fidelities=self.final_fidelities,
        )


def plan_generations(request: SearchRequest, base: BasePlans, clock_origin: float) -> GenerationPlan | None:
    """Profile the narrowest network at rising resolutions. Return None unless a budget limits a paper's search."""
    options, base_recipe, execution = request.options, request.base_recipe, request.execution
    if options.method == DEFAULT_METHOD or options.budget is None or base_recipe.keys.epochs:
        return None

    def resolve(fidelity: Fidelity) -> JsonDict:
        return resolve_candidate(base, base_recipe, {}, fidelity)

    published = resolve_candidate(replace(base, fits_to_memory=False), base_recipe, {})
    sizes, grids = list(iterate_sizes(published, base_recipe.keys)), []
    # Resampling reads the raw images.
    for fidelity in iterate_resolutions(published, base_recipe.keys, sizes[0]) if request.dataset.has_raw else ():
        with suppress(UserError):
            grids.append((fidelity, resolve(fidelity)))
    grids.append((sizes[0], resolve(sizes[0])))

    hardware, cases = Hardware(execution.device, execution.local_worker_count), request.cohort.folds[0].train
    with open_profiler(request.dataset, base, cases, hardware, *(grid for _, grid in grids)) as profiler:
        seconds = options.budget - (time.monotonic() - clock_origin) - profiler.preprocessing.seconds / len(grids)
        round_count = allocation.count_final_rounds(
            execution.worker_count, execution.training_count, confirmation_count=1
        )
        final_seconds = seconds / (round_count + allocation.SEARCH_TO_CONFIRMATION_RATIO)
        affordable = list(
            takewhile(lambda grid: final_seconds / profiler.profile_configuration(grid[1]) >= MIN_FINAL_STEPS, grids)
        )
    resolutions, cost_model = [fidelity for fidelity, _ in affordable or grids[:1]], profiler.cost_model
    search_seconds = (seconds - round_count * final_seconds) * execution.worker_count / allocation.TRIAL_OVERHEAD

    def count_search_steps(fidelity: Fidelity) -> float:
        return cost_model.count_steps(search_seconds, resolve(fidelity))

    population, generations = _get_published_size(request)
    max_count = options.trials or population * generations
    min_steps = min(TARGET_CANDIDATES, max_count) * MIN_RUNG_STEPS
    trial = _select_largest(resolutions, lambda fidelity: count_search_steps(fidelity) >= min_steps)
    if trial == sizes[0]:
        trial = _select_largest(sizes, lambda fidelity: count_search_steps(fidelity) >= max_count * REFERENCE_STEPS)
    step_count = count_search_steps(trial)
    population, candidate_count = fit_population(step_count, population, generations, options.trials)
    final_fidelities = sizes if resolutions[-1] == sizes[0] else resolutions[-1:]
    return GenerationPlan(
        population, candidate_count, trial.replace_step_count(step_count / candidate_count), final_fidelities
    )


def fit_population(step_count: float, population: int, generations: int, max_count: int | None) -> tuple[int, int]:
    """Return the population size and the candidate count for `step_count` steps in all trials together.

    The paper's `population` and `generations` shrink by the same factor, unless `max_count` sets the count.
    """
    count = max_count or min(max(TARGET_CANDIDATES, step_count // TARGET_TRIAL_STEPS), population * generations)
    count = int(max(1, min(count, step_count // MIN_TRIAL_STEPS)))
    size = min(population, max(MIN_POPULATION, round(math.sqrt(count * population / generations))))
    return size, count if max_count or count < size else count // size * size


def resolve_finalist(
    base: BasePlans,
    config: SearchConfig,
    values: JsonDict,
    count_steps: StepCounter,
    is_within_limits: Callable[[JsonDict], bool] = lambda _: True,
) -> JsonDict:
    """Resolve a candidate for its final training, at the largest fidelity that gets enough steps.

    The target for the steps is the fast recipe's. The caller sets the training length.
    """
    fidelities, schedule = config.schedule.final_fidelities, config.schedule
    if not (fidelity := config.start.fidelity):
        return resolve_candidate(base, config.start, values)

    def resolve(fidelity: Fidelity) -> JsonDict:
        return resolve_candidate(base, config.start, values, fidelity)

    if is_within_limits(smallest := resolve(fidelities[0])):
        target_steps = compute_target_steps(count_steps(smallest))
        fidelity = _select_largest(
            fidelities,
            lambda larger: count_steps(resolve(larger)) >= target_steps and is_within_limits(resolve(larger)),
        )
    configuration = resolve(fidelity.replace_step_count(count_steps(resolve(fidelity))))
    entry = PlansEntry.from_configuration(configuration)
    assert entry is not None
    search = f"the budget limits its search to {schedule.generations} generations of {schedule.population}"
    search += f", each for about {config.start.fidelity.step_count} steps at {config.start.fidelity}"
    departures = [search, f"the budget limits its final training to {fidelity}", *(entry.departures or [])]
    return update_entry(configuration, departures=departures)


def _get_published_size(request: SearchRequest) -> tuple[int, int]:
    """The population size and the generation count of the paper, or else the sampler's defaults."""
    if protocol := load_method(request.options.method).protocol:
        return protocol.population, protocol.generations
    return get_population_size(request.sampler) or PopulationSampler.default_population_size, DEFAULT_GENERATIONS


def _select_largest(fidelities: Sequence[Fidelity], is_affordable: Callable[[Fidelity], bool]) -> Fidelity:
    """`fidelities` are ordered by cost. The first is selected if no other is affordable."""
    return [fidelities[0], *takewhile(is_affordable, fidelities[1:])][-1]
