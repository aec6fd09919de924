"""Selects the next member to train."""

from collections.abc import Sequence
from dataclasses import dataclass

from optuna.trial import TrialState

from nnunet_meta.search.population.leaders import DEFAULT_CANDIDATE, list_leaders
from nnunet_meta.search.population.rounds import PopulationPlan
from nnunet_meta.search.retries import list_retries
from nnunet_meta.search.trial_log import TrialKey, TrialRecord

MAX_SKIPPED_PER_ROUND = 20


@dataclass(frozen=True)
class PopulationScheduler:
    """Every member of a round starts from the weights of the previous round's leader."""

    plan: PopulationPlan
    deadline_seconds: float

    def select_next_trial(self, records: Sequence[TrialRecord], elapsed_seconds: float) -> TrialKey | None:
        if retries := list_retries(records):
            return retries[0]
        if elapsed_seconds > self.deadline_seconds:
            return None
        if not records:
            return TrialKey(DEFAULT_CANDIDATE, rung=0)
        round_index = max(record.key.rung or 0 for record in records)
        trials = [record for record in records if record.key.rung == round_index]
        members = {record.key for record in trials if record.state is not TrialState.PRUNED}
        skipped_count = sum(record.state is TrialState.PRUNED for record in trials)
        if len(members) < self.plan.rounds[round_index].member_count and skipped_count < MAX_SKIPPED_PER_ROUND:
            return TrialKey(max(record.key.candidate for record in records) + 1, rung=round_index)
        if any(record.is_running for record in trials) or round_index + 1 == len(self.plan.rounds):
            return None
        leaders = list_leaders(records)[round_index:]
        return TrialKey(leaders[0].key.candidate, rung=round_index + 1) if leaders else None

    def select_retained_states(self, records: Sequence[TrialRecord]) -> set[TrialKey]:
        """Retain the current round, whose leader may still change, and the state that it started from."""
        round_index = max((record.key.rung or 0 for record in records), default=0)
        leaders = list_leaders(records)[max(0, round_index - 1) :]
        return {leader.key for leader in leaders} | {record.key for record in records if record.key.rung == round_index}
