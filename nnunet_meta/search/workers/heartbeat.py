"""A worker owns a trial for as long as its supervisor lives and its training sends heartbeats.

A heartbeat increments a counter in the trial. Each monitor times the interval between increments on its own clock, so
clocks of different machines are never compared. Optuna's heartbeat runs in a thread, and would miss a hung step.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from nnunet_meta.search.storage.base import StorageUnavailableError
from nnunet_meta.search.trial_log import FailureCause, TrialLog, TrialRecord

DEFAULT_HEARTBEAT_TIMEOUT_SECONDS = 900
HEARTBEATS_PER_TIMEOUT = 10
LIVENESS_PROBE_INTERVAL_SECONDS = 5
# A longer gap between polls means that the monitor or the database was stalled, so it does not count in full.
MAX_POLL_GAP_SECONDS = 5


@dataclass
class Lease:
    """Its methods raise `LeaseExpiredError` once the trial is closed, before the worker can overwrite a checkpoint."""

    trial_log: TrialLog
    trial_number: int
    timeout_seconds: float
    should_stop: Callable[[], bool]
    _heartbeat_count: int = 0
    _last_heartbeat_time: float = field(default_factory=time.monotonic)
    _has_checkpoint: bool = False

    def send_heartbeat(self) -> None:
        """Renew the lease if a heartbeat is due."""
        interval = min(self.timeout_seconds, DEFAULT_HEARTBEAT_TIMEOUT_SECONDS) / HEARTBEATS_PER_TIMEOUT
        if time.monotonic() - self._last_heartbeat_time > interval:
            self.renew()

    def renew(self) -> None:
        self._heartbeat_count += 1
        # Training does not need the database, so it continues through an outage.
        with suppress(StorageUnavailableError):
            self.trial_log.record_progress(self.trial_number, {"heartbeat_count": self._heartbeat_count})
        self._last_heartbeat_time = time.monotonic()

    def record_checkpoint(self) -> None:
        if not self._has_checkpoint:
            with suppress(StorageUnavailableError):
                self.trial_log.record_progress(self.trial_number, {"has_checkpoint": True})
                self._has_checkpoint = True


class HeartbeatMonitor:
    """Detects running trials that have timed out or lost their supervisor."""

    def __init__(self, trial_log: TrialLog) -> None:
        self._trial_log = trial_log
        # By trial number and heartbeat count.
        self._heartbeat_ages: dict[tuple[int, int], float] = {}
        self._missing_supervisors: set[str] | None = None
        self._last_poll_time = self._next_probe_time = time.monotonic()

    def find_expired_trials(self, records: list[TrialRecord]) -> list[tuple[TrialRecord, FailureCause]]:
        now, running = time.monotonic(), [record for record in records if record.is_running]
        gap, self._last_poll_time = min(now - self._last_poll_time, MAX_POLL_GAP_SECONDS), now
        dead_supervisors = self._probe_supervisors(running) if now >= self._next_probe_time else set()
        heartbeats = {(record.number, record.heartbeat_count): record for record in running}
        ages = self._heartbeat_ages = {key: self._heartbeat_ages.get(key, -gap) + gap for key in heartbeats}
        expired = []
        for key, record in heartbeats.items():
            if record.supervisor_id in dead_supervisors:
                expired.append((record, FailureCause.INTERRUPTED))
            elif ages[key] > (record.heartbeat_timeout_seconds or DEFAULT_HEARTBEAT_TIMEOUT_SECONDS):
                expired.append((record, FailureCause.HUNG))
        return expired

    def _probe_supervisors(self, running: list[TrialRecord]) -> set[str]:
        """Return the dead ones. After the first probe it takes two misses, as a database restart drops all locks."""
        missing = {record.supervisor_id for record in running} - self._trial_log.find_live_supervisors(running)
        dead = missing if self._missing_supervisors is None else missing & self._missing_supervisors
        self._missing_supervisors, self._next_probe_time = missing, time.monotonic() + LIVENESS_PROBE_INTERVAL_SECONDS
        return dead
