"""Starts a command's worker processes, restarts those that die or hang, and logs their progress."""

import shlex
import signal
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.exceptions import UserError
from nnunet_meta.search.config import Stage
from nnunet_meta.search.launcher import SearchSession
from nnunet_meta.search.storage.base import StorageUnavailableError, retry_on_outage
from nnunet_meta.search.storage.file import get_host_name
from nnunet_meta.search.trial_log import FailureCause, LeaseExpiredError, TrialRecord, format_failure
from nnunet_meta.search.workers.device_slot import DeviceSlot
from nnunet_meta.search.workers.heartbeat import HeartbeatMonitor
from nnunet_meta.search.workers.process import WorkerArguments, WorkerProcess, install_stop_handler
from nnunet_meta.search.workers.progress import ProgressLogger, format_trial
from nnunet_meta.search.workers.worker import RESTART_EXIT_CODE
from nnunet_meta.utils.hardware import Hardware, count_devices
from nnunet_meta.utils.logging import logger

POLL_SECONDS = 0.5
MAX_RESTARTS_WITHOUT_PROGRESS = 3
MAX_FINAL_TRAINING_CRASHES = 5
# By default, SLURM sends SIGKILL 30 seconds after SIGTERM.
SHUTDOWN_TIMEOUT_SECONDS = 20


class SearchInterruptedError(UserError):
    """A signal stopped the search, after the workers had saved their checkpoints."""


def supervise_search(session: SearchSession) -> None:
    """Block until the winner's plans are written and its folds are trained, or until `last_stage` has ended."""
    search, execution = session.search, session.execution
    model = ModelDirectory(search.model_directory)
    if search.winner is not None and not model.get_fold(0).has_validation_summary():
        raise UserError(f"This search has finished, but {model.path} is gone. Add --overwrite to search again.")
    supervisor = Supervisor(session)
    with search.store.lock(supervisor.name), _handle_stop_signals() as stop_event:
        supervisor.run(stop_event)
    if not search.is_primary_for(search.config):
        logger.info("The rungs are done. The final trainings run on the machines that share the search directory.")
    elif execution.last_stage is None:
        for record in reversed(retry_on_outage(search.trial_log.read_records)):
            key, cause = record.key, format_failure(record.failure)
            if key.candidate != search.winner or key.fold not in execution.folds or key.repeat >= execution.seed_count:
                continue
            seed_model = ModelDirectory(search.get_confirmed_model_directory(key.candidate, key.repeat))
            if not seed_model.get_fold(key.fold).has_validation_summary():
                subject = f"Fold {key.fold}" + (f" of seed {key.repeat + 1}" if key.repeat else "")
                fix = "Lower --seeds" if key.repeat else "Remove it from -f"
                raise UserError(f"{subject} failed: {cause}. {fix}, or train it with nnUNetv2_train.")


class Supervisor:
    """It never waits for the scheduling lock, so it can always kill a worker that holds it."""

    def __init__(self, session: SearchSession) -> None:
        self.name = f"{get_host_name()}-{uuid.uuid4().hex[:8]}"
        self._session, self._trial_log = session, session.search.trial_log
        self._hardware = Hardware(session.execution.device, session.execution.local_worker_count)
        self._monitor, self._progress = HeartbeatMonitor(self._trial_log), ProgressLogger(session.search)
        self._workers: dict[int, WorkerProcess] = {}
        self._worker_ids = count()
        self._restarts_by_trial_count: Counter[int] = Counter()
        self._tensorboard = None
        if session.request.options.tensorboard:
            # TensorBoard is optional.
            from nnunet_meta.search.tensorboard_log import TensorBoardLog

            self._tensorboard = TensorBoardLog(session.search.directory / "tensorboard")
            logger.info("To watch the trials: tensorboard --logdir %s", shlex.quote(str(self._tensorboard.directory)))

    def run(self, stop_event: threading.Event) -> None:
        search, execution = self._session.search, self._session.execution
        try:
            stage = search.get_stage(retry_on_outage(self._poll_trials), execution.folds, execution.seed_count)
            if not stage.is_after(execution.last_stage or Stage.FOLDS):
                for index in range(execution.local_worker_count):
                    self._start_worker(index)
            while self._workers:
                time.sleep(POLL_SECONDS)
                if stop_event.is_set():
                    self._shut_down_workers()
                    raise SearchInterruptedError("Stopped by a signal after saving. The same command resumes.")
                exited = [index for index, worker in self._workers.items() if worker.exit_code is not None]
                records = retry_on_outage(self._poll_trials)
                for index in exited:
                    self._handle_exit(index, records)
        finally:
            for worker in self._workers.values():
                worker.kill()
            # If this fails, the next command closes the trials.
            with suppress(OSError, StorageUnavailableError):
                for record in self._trial_log.read_records():
                    if record.is_running and record.supervisor_id == self.name:
                        self._fail_trial(record, FailureCause.INTERRUPTED)

    def _start_worker(self, index: int) -> None:
        search, execution = self._session.search, self._session.execution
        device_count, lock_root = count_devices(execution.device), search.directory / "locks" / f"{self.name}-devices"
        arguments = WorkerArguments(
            dataset_name=search.dataset.name,
            search_directory=search.directory,
            storage=search.storage,
            execution=execution,
            name=f"{self.name}.{next(self._worker_ids)}",
            device_slot=DeviceSlot.for_worker(index, execution.local_worker_count, device_count, lock_root),
        )
        self._workers[index] = WorkerProcess(arguments, self._hardware.build_worker_environment(index))

    def _poll_trials(self) -> list[TrialRecord]:
        """Fail the trials whose worker is dead or hung, log the progress, and return all records."""
        workers = {worker.name: worker for worker in self._workers.values()}
        dead_workers = {name for name, worker in workers.items() if (worker.exit_code or 0) < 0}
        records = self._trial_log.read_records()
        orphans = [record for record in records if record.is_running and record.worker in dead_workers]
        failures = [(record, FailureCause.WORKER_DIED) for record in orphans]
        for record, failure in failures + self._monitor.find_expired_trials(records):
            # Kill first, as the worker may hold the journal's lock.
            if worker := workers.get(record.worker):
                worker.kill()
            self._fail_trial(record, failure)
        records = self._trial_log.read_records()
        # Another supervisor may have detected the timeout first.
        for name, last_record in {record.worker: record for record in records}.items():
            if name in workers and last_record.failure is FailureCause.HUNG:
                workers[name].kill()
        self._progress.log_progress(records, self._session.update_elapsed_time())
        if self._tensorboard:
            self._tensorboard.log_trials(records)
        return records

    def _fail_trial(self, record: TrialRecord, failure: FailureCause) -> None:
        with suppress(LeaseExpiredError):
            self._trial_log.fail_trial(record.number, failure)

    def _handle_exit(self, index: int, records: list[TrialRecord]) -> None:
        """Restart the worker unless it has finished. Raise if a restart would not help."""
        worker = self._workers.pop(index)
        worker.kill()
        own_trials = [record for record in records if record.supervisor_id == self.name]
        crashes = [record for record in own_trials if record.key.fold is not None and record.crashed_without_checkpoint]
        if sum(crash.key == crashes[-1].key for crash in crashes) > MAX_FINAL_TRAINING_CRASHES:
            raise UserError(
                f"The search stopped, as {format_trial(crashes[-1].key)} keeps failing: "
                f"{format_failure(crashes[-1].failure)}. Give the job more memory, or a longer --hang-after. "
                f"See {worker.log_file}. The same command resumes."
            )
        if exit_code := worker.exit_code:
            self._restarts_by_trial_count[len(records)] += 1
            max_restarts = MAX_RESTARTS_WITHOUT_PROGRESS + self._session.execution.local_worker_count
            is_fatal = exit_code > 0 and exit_code != RESTART_EXIT_CODE
            if is_fatal or self._restarts_by_trial_count[len(records)] > max_restarts:
                raise worker.build_exit_error()
            self._start_worker(index)

    def _shut_down_workers(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for worker in self._workers.values():
            worker.request_stop()
        while time.monotonic() < deadline and any(worker.exit_code is None for worker in self._workers.values()):
            time.sleep(POLL_SECONDS)


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = install_stop_handler(stop_event.set) if is_main_thread else {}
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
