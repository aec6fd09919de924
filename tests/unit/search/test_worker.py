"""The worker loop on a stored configuration, with a runner that trains nothing."""

import shutil
from dataclasses import dataclass

import pytest

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.search.config import ExecutionConfig, Stage
from nnunet_meta.search.ranking import get_incumbent
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import FailureCause, TrialKey
from nnunet_meta.search.workers.worker import RESTART_EXIT_CODE, TrialFailedError, TrialResult, TrialSpec, Worker
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.paths import REPOSITORY

RUNG_TRIALS = [TrialKey(0, rung=0), TrialKey(1, rung=0)]
CONFIRMATION_TRIALS = [TrialKey(0, fold=0), TrialKey(1, fold=0)]


@dataclass
class FakeRunner:
    search: SearchState

    def prepare_trial(self, key, values):
        return TrialSpec({}, 60, {})

    def run_trial(self, key, configuration, lease):
        return TrialResult(0.5, {})

    def plan_final_training(self, records):
        plan = {"configurations": {0: {}, 1: {}}, "modelled_seconds": {}, "baseline_may_win": True}
        write_json(self.search.confirmation_file, plan | {"finalist": get_incumbent(records).key.candidate})

    def export_selected_model(self, records):
        write_json(self.search.winner_file, {"winner": 1})


@pytest.fixture
def search(tmp_path):
    shutil.copy(REPOSITORY / "tests" / "fixtures" / "format_v1" / "search" / "search.json", tmp_path)
    return SearchState(Dataset("Dataset001_Phantoms"), tmp_path)


def create_worker(search, last_stage=None):
    counts = {"worker_count": 1, "local_worker_count": 1, "test_case_count": 0, "baseline_fold_count": 1}
    execution = ExecutionConfig(device="cpu", folds=[0, 2], with_report=False, last_stage=last_stage, **counts)
    return Worker(search, execution, "test", FakeRunner(search))


def read_keys(search):
    return [record.key for record in search.trial_log.read_records()]


def test_worker_stops_after_its_last_stage(search):
    assert create_worker(search, Stage.RUNGS).run() == 0
    assert (read_keys(search), search.confirmation) == (RUNG_TRIALS, None)
    assert create_worker(search, Stage.CONFIRMATION).run() == 0
    assert read_keys(search) == RUNG_TRIALS + CONFIRMATION_TRIALS
    records = search.trial_log.read_records()
    assert (search.get_stage(records), search.get_stage(records, [0, 2])) == (Stage.FINISHED, Stage.FOLDS)
    assert create_worker(search).run() == 0
    assert read_keys(search) == [*RUNG_TRIALS, *CONFIRMATION_TRIALS, TrialKey(0, fold=2), TrialKey(1, fold=2)]
    assert search.get_stage(search.trial_log.read_records(), [0, 2]) is Stage.FINISHED


def test_select_next_trial_leaves_stage_transitions_to_advance_stage(search):
    create_worker(search, Stage.RUNGS).run()
    worker, records = create_worker(search), search.trial_log.read_records()
    search.states_directory.mkdir()
    (state_file := search.get_state_file(RUNG_TRIALS[1])).touch()
    assert worker.select_next_trial(records) is None
    assert (search.get_stage(records), state_file.exists()) == (Stage.RUNGS, True)
    assert worker.advance_stage(records)
    assert search.get_stage(records) is Stage.CONFIRMATION
    assert worker.select_next_trial(records) == CONFIRMATION_TRIALS[0]


def test_worker_requests_restart_after_unknown_error(search, monkeypatch):
    def fail(*_):
        raise TrialFailedError("RuntimeError: CUDA error", requires_restart=True)

    monkeypatch.setattr(FakeRunner, "run_trial", fail)
    assert create_worker(search).run() == RESTART_EXIT_CODE
    assert [record.failure for record in search.trial_log.read_records()] == ["RuntimeError: CUDA error"]


def test_trial_that_two_workers_selected_concurrently_counts_once(search, monkeypatch):
    trial_log, start_trial = search.trial_log, search.trial_log.start_trial

    def start_after_other_worker(key, params, name):
        patch.undo()
        trial_log.complete_trial(start_trial(key, params, "other").number, 0.5, {"seconds": 1})
        return start_trial(key, params, name)

    with monkeypatch.context() as patch:
        patch.setattr(trial_log, "start_trial", start_after_other_worker)
        create_worker(search, Stage.RUNGS).run()
    assert [(record.key, record.failure) for record in trial_log.read_records()] == [
        (TrialKey(0, 0), None),
        (TrialKey(0, 0), FailureCause.INTERRUPTED),
        (TrialKey(1, 0), None),
    ]


def test_other_folds_start_beside_fold_0_without_baseline(search):
    write_json(
        search.confirmation_file,
        {"finalist": 1, "configurations": {1: {}}, "modelled_seconds": {}, "baseline_may_win": False},
    )
    search.trial_log.start_trial(TrialKey(1, fold=0), {}, "other")
    worker = create_worker(search)
    worker.execution = worker.execution.model_copy(update={"worker_count": 2})
    assert worker.select_next_trial(search.trial_log.read_records()) == TrialKey(1, fold=2)
