"""The worker loop: claims trials, passes them to a `TrialRunner`, and records their results."""

import time
from contextlib import suppress
from typing import NamedTuple, Protocol

import optuna
from optuna.trial import TrialState

from nnunet_meta.search.config import ExecutionConfig, Stage
from nnunet_meta.search.population.leaders import find_parent
from nnunet_meta.search.ranking import get_candidate_values
from nnunet_meta.search.retries import select_pending_trial
from nnunet_meta.search.sampling import get_fixed_params, suggest_values
from nnunet_meta.search.scheduler import create_scheduler
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.storage.base import retry_on_outage
from nnunet_meta.search.trial_log import (
    FailureCause,
    LeaseExpiredError,
    TrialAttributes,
    TrialKey,
    TrialRecord,
)
from nnunet_meta.search.workers.heartbeat import Lease
from nnunet_meta.utils.filesystem import JsonDict

IDLE_POLL_SECONDS = 0.2
# Requests a new process, as an unknown error may have corrupted the CUDA context.
RESTART_EXIT_CODE = 75


class TrialSpec(NamedTuple):
    configuration: JsonDict
    heartbeat_timeout_seconds: float
    attributes: TrialAttributes


class TrialResult(NamedTuple):
    value: float
    attributes: TrialAttributes


class TrialSkippedError(Exception):
    """The proposed candidate is invalid, a duplicate, or over a limit."""


class TrialFailedError(Exception):
    def __init__(self, failure: FailureCause | str, *, requires_restart: bool = False) -> None:
        self.failure, self.requires_restart = failure, requires_restart


class TrialRunner(Protocol):
    """Everything that a worker does with models."""

    def prepare_trial(self, key: TrialKey, values: JsonDict) -> TrialSpec:
        """May raise `TrialSkippedError`."""

    def run_trial(self, key: TrialKey, configuration: JsonDict, lease: Lease) -> TrialResult:
        """May raise `TrialFailedError`."""

    def plan_final_training(self, records: list[TrialRecord]) -> None:
        """Write the search's confirmation file."""

    def export_selected_model(self, records: list[TrialRecord]) -> None:
        """Write the winner's plans and model, then the search's winner file."""


class _ClaimedTrial(NamedTuple):
    number: int
    key: TrialKey
    spec: TrialSpec


class Worker:
    def __init__(self, search: SearchState, execution: ExecutionConfig, name: str, runner: TrialRunner) -> None:
        self.search, self.execution, self.name, self.runner = search, execution, name, runner
        self.trial_log, self.scheduler = search.trial_log, create_scheduler(search.config)
        self._should_stop = False

    def request_stop(self) -> None:
        self._should_stop = True

    def run(self) -> int:
        """Run trials until none is left or a stop is requested, and return the exit code."""
        while not self._should_stop:
            with suppress(LeaseExpiredError):
                if trial := retry_on_outage(self._claim_trial):
                    self._run_trial(trial)
                elif not self._should_stop:
                    return 0
        return RESTART_EXIT_CODE

    def select_next_trial(self, records: list[TrialRecord]) -> TrialKey | None:
        """Return the trial of the current stage that can start now. This has no side effects."""
        search, execution = self.search, self.execution
        stage = search.get_stage(records, execution.folds, execution.seed_count)
        if stage.is_after(execution.last_stage or Stage.FOLDS):
            return None
        if stage is Stage.RUNGS:
            return self.scheduler.select_next_trial(records, search.elapsed_seconds)
        keys = search.list_final_trials(records, execution.folds, execution.seed_count)
        # Without a baseline the winner is known, so its other trainings need not wait for fold 0.
        if search.winner is None and (execution.worker_count == 1 or len({key.candidate for key in keys}) > 1):
            keys = [key for key in keys if key.is_confirmation]
        return select_pending_trial(records, keys)

    def advance_stage(self, records: list[TrialRecord]) -> bool:
        """End a stage that has no trial left, and return whether there was one. The caller holds the lock."""
        if self.execution.last_stage is Stage.RUNGS or self.search.winner is not None:
            return False
        if self.search.confirmation is None:
            self.runner.plan_final_training(records)
        else:
            self.runner.export_selected_model(records)
        return True

    def _claim_trial(self) -> _ClaimedTrial | None:
        """Block until this worker owns a trial. Return None if none is left, or if a stop is requested."""
        while not self._should_stop:
            for record in self.trial_log.read_records():
                if record.is_running and record.worker == self.name:
                    # A storage outage occurred between starting this trial and running it.
                    self.trial_log.fail_trial(record.number, FailureCause.INTERRUPTED)
            # Optuna replays the journal here, so that the lock is held briefly.
            self.trial_log.synchronize_study()
            with self.search.store.lock("schedule"):
                records = self.trial_log.read_records()
                if key := self._schedule_trial(records):
                    params = get_fixed_params(self.search.config, key.candidate, records)
                    trial = self.trial_log.start_trial(key, params, self.name)
            if key is None:
                if not self._should_wait(records):
                    break
                self._wait_for_trial_end(records)
            elif trial.number != len(records):
                # A database restart released the lock, so another worker may have selected the same trial.
                self.trial_log.fail_trial(trial.number, FailureCause.INTERRUPTED)
            elif spec := self._prepare_trial(key, trial, records):
                return _ClaimedTrial(trial.number, key, spec)
        return None

    def _schedule_trial(self, records: list[TrialRecord]) -> TrialKey | None:
        """Select the next trial, delete the states that are no longer needed, and advance past completed stages."""
        key = self.select_next_trial(records)
        is_stage_complete = key is None and not any(record.is_running for record in records)
        retained = set()
        if not is_stage_complete and self.search.get_stage(records) is Stage.RUNGS:
            retained = self.scheduler.select_retained_states(records)
        elif self.search.config.population and self.search.winner is None and (leader := find_parent(records)):
            retained = {leader.key}
        self.search.delete_states_except(retained)
        if is_stage_complete and self.advance_stage(records):
            return self._schedule_trial(records)
        return key

    def _should_wait(self, records: list[TrialRecord]) -> bool:
        """A worker with a `last_stage` occupies a SLURM job, so it waits only for promotions."""
        may_wait = self.execution.last_stage is None or self.search.get_stage(records) is Stage.RUNGS
        return may_wait and any(record.is_running for record in records)

    def _wait_for_trial_end(self, records: list[TrialRecord]) -> None:
        running = [record.number for record in records if record.is_running]
        while not self._should_stop and all(records[number].is_running for number in running):
            time.sleep(IDLE_POLL_SECONDS)
            records = self.trial_log.read_records()

    def _prepare_trial(self, key: TrialKey, trial: optuna.Trial, records: list[TrialRecord]) -> TrialSpec | None:
        """Sample the candidate's values and record the trial's plan. Return None if the trial is skipped."""
        if key.fold is None:
            with self.search.store.translate_errors():
                values = suggest_values(self.search.config, key, trial, records)
        else:
            predecessor = (confirmation := self.search.confirmation) and confirmation.predecessor
            values = get_candidate_values(records, predecessor or key.candidate)
        proposal = TrialAttributes(values=values, params=trial.params)
        try:
            spec = self.runner.prepare_trial(key, values)
        except TrialSkippedError as error:
            self.trial_log.record_plan(trial.number, proposal)
            self.trial_log.fail_trial(trial.number, str(error), TrialState.PRUNED)
            return None
        timeout = self.execution.heartbeat_timeout_seconds or spec.heartbeat_timeout_seconds
        self.trial_log.record_plan(trial.number, proposal | spec.attributes | {"heartbeat_timeout_seconds": timeout})
        return spec._replace(heartbeat_timeout_seconds=timeout)

    def _run_trial(self, trial: _ClaimedTrial) -> None:
        start_time = time.monotonic()
        lease = Lease(self.trial_log, trial.number, trial.spec.heartbeat_timeout_seconds, lambda: self._should_stop)
        try:
            result = self.runner.run_trial(trial.key, trial.spec.configuration, lease)
        except TrialFailedError as error:
            failure = error.failure
            if error.requires_restart:
                self.request_stop()
            retry_on_outage(lambda: self.trial_log.fail_trial(trial.number, failure))
        else:
            result.attributes["seconds"] = time.monotonic() - start_time
            retry_on_outage(lambda: self.trial_log.complete_trial(trial.number, result.value, result.attributes))
