"""Divides a budget between the rungs of successive halving and the final trainings."""

import math
from dataclasses import dataclass
from typing import Literal

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import PaperProtocol
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.validation import StrictModel

# One in this many candidates is promoted to the next rung, which is this many times as long.
REDUCTION_FACTOR = 3
MAX_RUNGS = 3
# Rankings after fewer steps are noise.
MIN_RUNG_STEPS = 150
MIN_TRAINING_STEPS = 25
MIN_CANDIDATES = 4
CANDIDATES_ON_TOP_RUNG = 2.5
# The ratio of rung time to confirmation time, until the final trainings reach their full length.
SEARCH_TO_CONFIRMATION_RATIO = 0.5
DEFAULT_SEARCH_TRAININGS = 3
MAX_DEFAULT_BUDGET_SECONDS = 3 * 86400
# Total time relative to step time. A trial adds scoring; a final training adds validation, logs and checkpoints.
TRIAL_OVERHEAD = 1.2
TRAINING_OVERHEAD = 1.06
USABLE_BUDGET_FRACTION = 0.98

type BaselineMode = Literal["none", "full", "equal-time"]
"""The length of the baseline's training. `full` is nnU-Net's length, or the user's `epochs`."""


class InsufficientBudgetError(UserError):
    suggested_budget: str


class Schedule(StrictModel):
    counts_steps: bool
    """Whether lengths are in steps, because the user set `epochs`. Otherwise they are in modeled seconds."""
    rungs: list[float]
    final_length: float
    candidates: int | None
    budget: float | None
    search_ends: float | None
    """The deadline of the rungs, in seconds of working time."""
    protocol: PaperProtocol | None = None
    """If set, candidates train for its epochs, and the lengths above are those of the published recipe."""
    continues: bool = True
    """Whether a promoted candidate continues from its weights."""
    population: int | None = None
    generations: int | None = None
    """With `population`, the size of a paper's search that is fitted to a budget."""
    final_fidelities: list[Fidelity] = []
    """The choices for that search's final training, by increasing cost. They share one resolution."""

    def get_rung_increment(self, rung: int) -> float:
        return self.rungs[rung] - (self.rungs[rung - 1] if self.continues and rung else 0)


def count_final_rounds(worker_count: int, training_count: int, confirmation_count: int = 2) -> int:
    """Count the sequential final trainings, of which each candidate has one per fold and seed.

    The others wait for the confirmation only if two candidates take part in it.
    """
    if confirmation_count == 1:
        return math.ceil(training_count / worker_count)
    later_count = confirmation_count * (training_count - 1)
    return math.ceil(confirmation_count / worker_count) + math.ceil(later_count / worker_count)


@dataclass(frozen=True)
class Workload:
    """The estimated costs on which an allocation is based. Times are those of one worker."""

    worker_count: int
    training_count: int
    startup_seconds: float
    finalization_seconds: float
    full_training_seconds: float
    """For the baseline, at nnU-Net's length or the user's."""
    min_step_seconds: float
    median_step_seconds: float
    baseline_mode: BaselineMode = "equal-time"

    @property
    def confirmation_count(self) -> int:
        return 1 if self.baseline_mode == "none" else 2

    @property
    def round_count(self) -> int:
        return count_final_rounds(self.worker_count, self.training_count, self.confirmation_count)

    @property
    def search_rounds(self) -> float:
        """The time of the rungs, as a multiple of one final training's."""
        return SEARCH_TO_CONFIRMATION_RATIO * count_final_rounds(self.worker_count, 1, self.confirmation_count)

    def compute_final_seconds(self, training_seconds: float) -> float:
        """Return the wall time of all final trainings, if the finalist's each have `training_seconds` of steps."""
        baseline_seconds = self.full_training_seconds if self.baseline_mode == "full" else training_seconds
        baseline_rounds = math.ceil(self.round_count / 2)
        seconds = baseline_seconds * baseline_rounds + training_seconds * (self.round_count - baseline_rounds)
        return seconds * TRAINING_OVERHEAD

    def compute_budget(self, trial_seconds: float, training_seconds: float) -> float:
        """Return the budget for `trial_seconds` of steps in all trials together, and the final trainings."""
        seconds = trial_seconds * TRIAL_OVERHEAD / self.worker_count + self.compute_final_seconds(training_seconds)
        return (self.startup_seconds + seconds + self.finalization_seconds) / USABLE_BUDGET_FRACTION

    def compute_available_seconds(self, budget: float) -> float:
        return budget * USABLE_BUDGET_FRACTION - self.startup_seconds - self.finalization_seconds


def split_budget(workload: Workload, budget: float) -> tuple[float, float]:
    """Return the wall time of the rungs, and the modeled seconds of each final training."""
    available_seconds = workload.compute_available_seconds(budget)
    fixed_seconds = workload.compute_final_seconds(0)
    seconds_ratio = workload.compute_final_seconds(1) - fixed_seconds + workload.search_rounds * TRAINING_OVERHEAD
    training_seconds = (available_seconds - fixed_seconds) / seconds_ratio
    training_seconds = min(training_seconds, workload.full_training_seconds)
    return available_seconds - workload.compute_final_seconds(training_seconds), training_seconds


def allocate_by_time(workload: Workload, budget: float | None, max_candidates: int | None) -> Schedule:
    budget = budget or _compute_default_budget(workload)
    search_seconds, training_seconds = split_budget(workload, budget)
    trial_seconds = search_seconds * workload.worker_count / TRIAL_OVERHEAD

    min_candidates = min(MIN_CANDIDATES, max_candidates or MIN_CANDIDATES)
    min_rung, max_rung = MIN_RUNG_STEPS * workload.min_step_seconds, training_seconds / REDUCTION_FACTOR
    rungs = [max(min_rung, min(max_rung, trial_seconds / (min_candidates + 2)))]
    if trial_seconds < 2 * min_rung:
        # Two candidates cannot be ranked, so the first is only checked briefly, and the final training gets the rest.
        rungs, max_candidates = [MIN_TRAINING_STEPS * workload.min_step_seconds], workload.confirmation_count
        if training_seconds < rungs[0]:
            min_budget = workload.compute_budget(workload.worker_count * rungs[0], rungs[0])
            purpose = f"preprocessing, {MIN_TRAINING_STEPS} training steps and prediction"
            raise build_budget_error(budget, min_budget, purpose, "or set a smaller network, as in --set filters=4")
    for rung_count in range(2, _count_max_rungs(max_candidates) + 1):
        lengths = compute_rung_lengths(min(max_rung, trial_seconds / (rung_count * CANDIDATES_ON_TOP_RUNG)), rung_count)
        if lengths[0] >= MIN_RUNG_STEPS * workload.median_step_seconds:
            rungs = lengths
    return Schedule(
        counts_steps=False,
        rungs=rungs,
        final_length=training_seconds,
        candidates=max_candidates,
        budget=budget,
        search_ends=workload.startup_seconds + search_seconds,
    )


def allocate_by_steps(workload: Workload, budget: float | None, max_candidates: int | None, steps: int) -> Schedule:
    """Allocate for a training length that the user set. Without a budget, the result does not depend on timings."""
    lengths = compute_rung_lengths(steps / REDUCTION_FACTOR, _count_max_rungs(max_candidates))
    rungs = [length for length in lengths if length >= MIN_RUNG_STEPS] or [min(steps, MIN_RUNG_STEPS)]
    deadline, training_seconds = None, workload.full_training_seconds
    if budget is not None:
        min_budget = workload.compute_budget(2 * rungs[0] * workload.median_step_seconds, training_seconds)
        if budget < min_budget:
            purpose = f"a search and final trainings of {steps} steps"
            raise build_budget_error(budget, min_budget, purpose, "or lower epochs or batch_size")
        search_seconds = workload.compute_available_seconds(budget) - workload.compute_final_seconds(training_seconds)
        deadline = workload.startup_seconds + search_seconds
    elif max_candidates is None:
        _compute_default_budget(workload)  # Raises if the default would take too long.
        max_candidates = max(MIN_CANDIDATES, round(DEFAULT_SEARCH_TRAININGS * steps / (len(rungs) * rungs[0])))
    return Schedule(
        counts_steps=True,
        rungs=rungs,
        final_length=steps,
        candidates=max_candidates,
        budget=budget,
        search_ends=deadline,
    )


def allocate_by_protocol(
    protocol: PaperProtocol,
    max_candidates: int | None,
    trial_seconds: float,
    training_seconds: float,
    *,
    trains_baseline: bool = True,
) -> Schedule:
    candidate_count = trains_baseline + protocol.population * protocol.generations
    return Schedule(
        counts_steps=False,
        rungs=[trial_seconds],
        final_length=training_seconds,
        candidates=min(candidate_count, max_candidates or candidate_count),
        budget=None,
        search_ends=None,
        protocol=protocol,
    )


def compute_rung_lengths(top_length: float, rung_count: int) -> list[float]:
    return [top_length / REDUCTION_FACTOR**exponent for exponent in reversed(range(rung_count))]


def _count_max_rungs(max_candidates: int | None) -> int:
    """Each rung above the first requires a choice between several candidates on the rung below."""
    return sum(max_candidates is None or max_candidates > REDUCTION_FACTOR**rung for rung in range(MAX_RUNGS))


def _compute_default_budget(workload: Workload) -> float:
    training_seconds = workload.full_training_seconds
    return check_default_budget(workload.compute_budget(DEFAULT_SEARCH_TRAININGS * training_seconds, training_seconds))


def check_default_budget(budget: float) -> float:
    if budget > MAX_DEFAULT_BUDGET_SECONDS:
        raise UserError(
            f"The default of five full trainings would take about {budget / 86400:.0f} days on this machine. "
            "Set a time limit, as in --budget 8h."
        )
    return budget


def build_budget_error(budget: float, min_budget: float, purpose: str, alternative: str) -> InsufficientBudgetError:
    # Timings vary, so the suggestion has a margin.
    suggested_budget = format_duration(math.ceil(min_budget * 1.2 / 60) * 60)
    error = InsufficientBudgetError(
        f"A budget of {format_duration(budget)} is too small for {purpose} on this machine. "
        f"Give --budget {suggested_budget} or more, {alternative}."
    )
    error.suggested_budget = suggested_budget
    return error
