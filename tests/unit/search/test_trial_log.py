import pytest
from optuna.trial import TrialState

from nnunet_meta import UserError
from nnunet_meta.search.storage import file
from nnunet_meta.search.storage.base import TrialRow
from nnunet_meta.search.storage.file import FileStore
from nnunet_meta.search.trial_log import FailureCause, TrialKey, TrialLog, TrialRecord

KEY = {"candidate": 1, "rung": 0, "fold": None, "worker": "node-a-1f.0"}


def test_trial_log_writes_the_keys_of_format_1_and_reads_what_optuna_reads(tmp_path):
    trial_log = TrialLog(FileStore(tmp_path))
    for _ in range(3):
        trial_log.start_trial(TrialKey(1, rung=0), {}, KEY["worker"])
    plan = {"parameter_count": 5, "training_hash": "ab", "modeled_seconds": 2, "heartbeat_timeout_seconds": 9}
    trial_log.record_plan(0, plan)
    trial_log.record_progress(0, {"heartbeat_count": 3, "has_checkpoint": True})
    trial_log.complete_trial(0, 0.5, {"dice": 0.4, "modeled_seconds": 1})
    trial_log.fail_trial(1, FailureCause.INTERRUPTED)

    expected = [TrialRow(trial.number, trial.state, trial.value, trial.user_attrs) for trial in trial_log.study.trials]
    assert FileStore(tmp_path).read_changed_trials() == expected
    assert expected[0].attributes == KEY | {
        "plan": {"parameters": 5, "trains": "ab", "modelled_seconds": 2, "patience": 9},
        "pulse": 3,
        "has_saved": True,
        "result": {"dice": 0.4, "modelled_seconds": 1},
    }
    assert expected[1].attributes == KEY | {"failure": "interrupted", "blameless": True}
    record = trial_log.read_records()[0]
    fields = plan | {"heartbeat_count": 3, "has_checkpoint": True, "dice": 0.4, "modeled_seconds": 1}
    assert record == TrialRecord(0, TrialKey(1, rung=0), TrialState.COMPLETE, 0.5, KEY["worker"], **fields)
    assert (record.host, record.supervisor_id) == ("node-a", "node-a-1f")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("interrupted", FailureCause.INTERRUPTED),
        ("out of memory beside other trainings", FailureCause.SHARED_DEVICE_OOM),
        ("its worker died", FailureCause.WORKER_DIED),
        ("it made no progress", FailureCause.HUNG),
        ("over the limit of --max-parameters", FailureCause.PARAMETER_LIMIT),
        ("over the limit of --max-prediction-time", FailureCause.PREDICTION_TIME_LIMIT),
        ("over the limit of --gpu-memory-target", FailureCause.MEMORY_LIMIT),
        ("KeyError: 'lr'", "KeyError: 'lr'"),
    ],
)
def test_trial_record_parses_failures_of_format_1(stored, expected):
    failure = TrialRecord.from_row(TrialRow(0, TrialState.FAIL, None, KEY | {"failure": stored})).failure
    assert (failure, type(failure)) == (expected, type(expected))


def test_file_store_truncates_partially_written_line(tmp_path):
    TrialLog(FileStore(tmp_path)).start_trial(TrialKey(0, rung=0), {}, "first")
    with (tmp_path / "journal.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    TrialLog(FileStore(tmp_path)).start_trial(TrialKey(1, rung=0), {}, "second")
    assert [record.worker for record in TrialLog(FileStore(tmp_path)).read_records()] == ["first", "second"]


def test_check_locks_are_shared_rejects_mount_with_local_locks(tmp_path, monkeypatch):
    (mounts_file := tmp_path / "mounts").write_text(
        f"disk / ext4 rw 0 0\nfs {tmp_path}/a lustre rw,localflock 0 0\nfs {tmp_path}/a/b nfs4 local_lock=none 0 0\n"
    )
    monkeypatch.setattr(file, "MOUNTS_FILE", mounts_file)
    file.check_locks_are_shared(tmp_path / "a" / "b" / "search")
    with pytest.raises(UserError, match=r"mounted with localflock.*--storage"):
        file.check_locks_are_shared(tmp_path / "a" / "search")
