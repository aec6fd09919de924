"""Rankings of candidates, as pure functions of the trial records."""

from collections.abc import Iterable, Iterator, Sequence

from nnunet_meta.search.trial_log import BASELINE, TrialRecord
from nnunet_meta.utils.filesystem import JsonDict


def rank_rung(records: Iterable[TrialRecord], rung: int) -> list[TrialRecord]:
    """Return a rung's completed trials, best first. The baseline is excluded, as it is always confirmed."""
    completed = [record for record in records if record.is_complete and record.key.rung == rung]
    completed.sort(key=lambda record: -record.score)
    return [record for record in completed if record.key.candidate != BASELINE]


def get_incumbent(records: Sequence[TrialRecord]) -> TrialRecord | None:
    """Return the best trial of the highest rung that has a score."""
    return next(_iterate_best_first(records), None)


def rank_candidates(records: Sequence[TrialRecord]) -> list[int]:
    """Order the candidates by their highest rung, then by their score on it."""
    return list(dict.fromkeys(record.key.candidate for record in _iterate_best_first(records)))


def _iterate_best_first(records: Sequence[TrialRecord]) -> Iterator[TrialRecord]:
    rungs = sorted({record.key.rung for record in records if record.key.rung is not None}, reverse=True)
    return (record for rung in rungs for record in rank_rung(records, rung))


def get_confirmation_trials(records: Iterable[TrialRecord]) -> dict[int, TrialRecord]:
    """Return the completed trials of the first seed on fold 0, by candidate. A finalist supersedes earlier ones."""
    trials = [record for record in records if record.key.is_confirmation]
    candidates = BASELINE, max((trial.key.candidate for trial in trials), default=BASELINE)
    return {trial.key.candidate: trial for trial in trials if trial.is_complete and trial.key.candidate in candidates}


def select_winner(records: Iterable[TrialRecord], *, baseline_may_win: bool) -> int | None:
    """Select the candidate with the higher validation Dice. The baseline wins a tie."""
    trials = get_confirmation_trials(records)
    eligible = [candidate for candidate in trials if baseline_may_win or candidate != BASELINE]
    return max(eligible, key=lambda candidate: (trials[candidate].score, candidate == BASELINE), default=None)


def get_candidate_values(records: Iterable[TrialRecord], candidate: int) -> JsonDict:
    """Return the recipe keys that the search chose for `candidate`."""
    return next((record.values for record in records if record.key.candidate == candidate and record.values), {})
