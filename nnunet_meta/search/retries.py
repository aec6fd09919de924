"""Decides which failed trials are attempted again."""

from collections.abc import Iterable, Sequence

from optuna.trial import TrialState

from nnunet_meta.search.trial_log import TRANSIENT_FAILURES, WORKER_FAILURES, TrialKey, TrialRecord

MAX_CRASHES_PER_TRIAL = 2


def list_retries(records: Sequence[TrialRecord]) -> list[TrialKey]:
    attempts = {record.key: list[TrialRecord]() for record in records if record.state is TrialState.FAIL}
    for record in records:
        if record.key in attempts:
            attempts[record.key].append(record)
    return [key for key in attempts if _is_retryable(key, attempts[key])]


def _is_retryable(key: TrialKey, attempts: list[TrialRecord]) -> bool:
    """A final training has no retry limit, as kills must not decide the confirmation."""
    causes = TRANSIENT_FAILURES | WORKER_FAILURES
    if not all(record.state is TrialState.FAIL and record.failure in causes for record in attempts):
        return False
    return key.fold is not None or sum(record.crashed_without_checkpoint for record in attempts) < MAX_CRASHES_PER_TRIAL


def select_pending_trial(records: Sequence[TrialRecord], keys: Iterable[TrialKey]) -> TrialKey | None:
    """Return the first of `keys` that has not been started, or that must be retried."""
    started = {record.key for record in records}.difference(list_retries(records))
    return next((key for key in keys if key not in started), None)
