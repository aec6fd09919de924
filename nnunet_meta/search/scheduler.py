"""Selection of the next trial. It depends only on the trial records, so any worker can decide at any time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from statistics import median
from typing import Protocol

from optuna.trial import TrialState

from nnunet_meta.search.budget.allocation import REDUCTION_FACTOR, TRIAL_OVERHEAD, Schedule
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.population.scheduler import PopulationScheduler
from nnunet_meta.search.ranking import get_incumbent, rank_rung
from nnunet_meta.search.retries import list_retries
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialRecord

# A state can take hundreds of megabytes. A promoted candidate whose state was deleted trains from scratch.
RETAINED_STATES_PER_RUNG = 4
# After this many consecutive duplicate or invalid proposals, the space is exhausted.
MAX_SKIPPED_PROPOSALS = 20
# A tight limit leaves a small feasible region, which takes longer to find.
MAX_PROPOSALS_OVER_LIMIT = 200
MAX_FAILURES_WITHOUT_SCORE = 20


class TrialScheduler(Protocol):
    """A strategy for spending the budget before the final trainings. Its methods have no side effects."""

    def select_next_trial(self, records: Sequence[TrialRecord], elapsed_seconds: float) -> TrialKey | None:
        """Return the trial to start now. None ends the stage, unless a trial is still running."""

    def select_retained_states(self, records: Sequence[TrialRecord]) -> set[TrialKey]:
        """Return the trials whose saved weights may still be needed. All others are deleted."""


def create_scheduler(config: SearchConfig) -> TrialScheduler:
    """Return the scheduler that a stored search was planned for."""
    if config.fixed_recipe:
        return NullScheduler()
    if config.population:
        return PopulationScheduler(config.population, config.schedule.search_ends or math.inf)
    first_candidate = BASELINE if config.trains_baseline else BASELINE + 1
    return SuccessiveHalvingScheduler(config.schedule, 1 + len(config.portfolio), first_candidate)


class NullScheduler:
    """Starts no trial, so the final training gets the whole budget."""

    def select_next_trial(self, records: Sequence[TrialRecord], elapsed_seconds: float) -> TrialKey | None:
        return None

    def select_retained_states(self, records: Sequence[TrialRecord]) -> set[TrialKey]:
        return set()


@dataclass(frozen=True)
class SuccessiveHalvingScheduler:
    """Asynchronous successive halving (ASHA). The initial candidates all start before any is promoted."""

    schedule: Schedule
    initial_candidate_count: int
    first_candidate: int = BASELINE

    def select_next_trial(self, records: Sequence[TrialRecord], elapsed_seconds: float) -> TrialKey | None:
        if retries := list_retries(records):
            return retries[0]
        new_trial = TrialKey(
            max((record.key.candidate + 1 for record in records), default=self.first_candidate), rung=0
        )
        accepts_new = self._accepts_new_candidates(records)
        is_candidate_running = any(record.is_running and record.key.candidate != BASELINE for record in records)
        if not is_candidate_running and get_incumbent(records) is None:
            # The confirmation needs a finalist, even after the deadline.
            return new_trial if accepts_new else None

        accepts_new = accepts_new and self._can_reach_top_rung(records, 0, elapsed_seconds)
        if accepts_new and new_trial.candidate < self.initial_candidate_count:
            return new_trial
        upper_rungs = range(1, len(self.schedule.rungs))
        for rung in reversed(upper_rungs) if accepts_new else upper_rungs:
            ranked = rank_rung(records, rung - 1)
            promoted = {record.key.candidate for record in records if record.key.rung == rung}
            # The quota is strict while new candidates arrive. Afterwards, every top-ranked candidate is promoted.
            quota = len(ranked) // REDUCTION_FACTOR if accepts_new else math.ceil(len(ranked) / REDUCTION_FACTOR)
            pending = [record.key.candidate for record in ranked[:quota] if record.key.candidate not in promoted]
            has_capacity = len(promoted) < quota or not accepts_new
            if pending and has_capacity and self._can_reach_top_rung(records, rung, elapsed_seconds):
                return TrialKey(pending[0], rung=rung)
        return new_trial if accepts_new else None

    def select_retained_states(self, records: Sequence[TrialRecord]) -> set[TrialKey]:
        """Retain the states in use, and those of each rung's best candidates that are not yet promoted."""
        unfinished = {record.key for record in records if record.is_running}.union(list_retries(records))
        retained = unfinished | {key._replace(rung=key.rung - 1) for key in unfinished if key.rung}
        started = {record.key for record in records}
        for rung in range(len(self.schedule.rungs) - 1):
            ranked = [record.key for record in rank_rung(records, rung)]
            promotable = [key for key in ranked if key._replace(rung=rung + 1) not in started]
            retained.update(promotable[:RETAINED_STATES_PER_RUNG])
        return retained

    def _accepts_new_candidates(self, records: Sequence[TrialRecord]) -> bool:
        first_rung = [record for record in records if record.key.rung == 0]
        skipped = list(takewhile(lambda record: record.state is TrialState.PRUNED, reversed(first_rung)))
        over_limit_count = sum(record.is_over_limit for record in skipped)
        if len(skipped) - over_limit_count >= MAX_SKIPPED_PROPOSALS or over_limit_count >= MAX_PROPOSALS_OVER_LIMIT:
            return False
        trained_count = len({record.key.candidate for record in first_rung if record.state is not TrialState.PRUNED})
        if trained_count >= MAX_FAILURES_WITHOUT_SCORE and not rank_rung(records, 0):
            return False
        return trained_count < (self.schedule.candidates or math.inf) and not self._has_stalled(first_rung)

    def _has_stalled(self, first_rung: Sequence[TrialRecord]) -> bool:
        """Apply a paper's early stopping rule to the completed generations."""
        protocol = self.schedule.protocol
        if protocol is None or protocol.patience is None:
            return False
        trials = [record for record in first_rung if record.key.candidate != BASELINE]
        scores = {record.key.candidate: record.value or 0 for record in trials if record.state is not TrialState.PRUNED}
        unfinished = {key.candidate for key in list_retries(trials)}
        unfinished |= {record.key.candidate for record in trials if record.is_running}
        final_scores = [scores[candidate] for candidate in takewhile(lambda index: index not in unfinished, scores)]
        best = list(accumulate(final_scores, max))[protocol.population - 1 :: protocol.population]
        return any(new - old < protocol.least_gain for old, new in zip(best, best[protocol.patience :], strict=False))

    def _can_reach_top_rung(self, records: Sequence[TrialRecord], rung: int, elapsed_seconds: float) -> bool:
        """Whether one candidate can train on `rung` and all higher rungs before the deadline."""
        schedule = self.schedule
        if schedule.search_ends is None:
            return True
        rates = [
            (record.seconds or 0) / schedule.get_rung_increment(record.key.rung)
            for record in records
            if record.is_complete and record.key.rung is not None and record.key.candidate != BASELINE
        ]
        seconds_per_unit = median(rates or [0 if schedule.counts_steps else TRIAL_OVERHEAD])
        remaining_length = sum(map(schedule.get_rung_increment, range(rung, len(schedule.rungs))))
        return elapsed_seconds + seconds_per_unit * remaining_length <= schedule.search_ends
