from types import SimpleNamespace

import pytest
from optuna.trial import TrialState

from nnunet_meta.search.storage.file import FileStore
from nnunet_meta.search.trial_log import FailureCause, LeaseExpiredError, TrialKey, TrialLog
from nnunet_meta.search.workers import heartbeat
from nnunet_meta.search.workers.heartbeat import HeartbeatMonitor, Lease


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_lease_expires_on_monitor_clock_and_rejects_later_writes(tmp_path, clock):
    worker_log, store = TrialLog(FileStore(tmp_path)), FileStore(tmp_path)
    monitor_log = TrialLog(store)
    number = worker_log.start_trial(TrialKey(1, rung=0), {}, "remote-1.0").number
    worker_log.record_plan(number, {"heartbeat_timeout_seconds": 20})
    lease, monitor = Lease(worker_log, number, 20, lambda: False, _last_heartbeat_time=0), HeartbeatMonitor(monitor_log)

    def collect_failures(seconds, poll_seconds=1, on_poll=lambda: None):
        failures = set()
        for _ in range(0, seconds, poll_seconds):
            clock.seconds += poll_seconds
            on_poll()
            failures |= {failure for _, failure in monitor.find_expired_trials(monitor_log.read_records())}
        return failures

    with store.lock("remote-1"):
        assert collect_failures(100, on_poll=lease.send_heartbeat) == set()
        assert collect_failures(3600, poll_seconds=3600) == set(), "a stall of the monitor is not a timeout"
        assert collect_failures(21) == {FailureCause.HUNG}
    monitor_log.fail_trial(number, FailureCause.HUNG)
    for write in (lease.send_heartbeat, lambda: worker_log.complete_trial(number, 0.9, {"dice": 0.9})):
        with pytest.raises(LeaseExpiredError):
            write()
    assert [(record.state, record.value) for record in monitor_log.read_records()] == [(TrialState.FAIL, None)]


def test_monitor_expires_trial_of_dead_supervisor_but_tolerates_one_missed_probe(tmp_path, clock):
    trial_log = TrialLog(store := FileStore(tmp_path))
    trial_log.start_trial(TrialKey(1, rung=0), {}, "remote-1.0")
    records = trial_log.read_records()
    assert HeartbeatMonitor(trial_log).find_expired_trials(records) == [(records[0], FailureCause.INTERRUPTED)]
    monitor = HeartbeatMonitor(trial_log)
    with store.lock("remote-1"):
        assert monitor.find_expired_trials(records) == []
    for expected_count in (0, 1):
        clock.seconds += heartbeat.LIVENESS_PROBE_INTERVAL_SECONDS
        assert len(monitor.find_expired_trials(records)) == expected_count
