"""The supervisor's handle to a worker process, and that process's entry point."""

import errno
import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.exceptions import UserError
from nnunet_meta.search.config import ExecutionConfig
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.workers.device_slot import DeviceSlot
from nnunet_meta.search.workers.trial_runner import TrainingRunner
from nnunet_meta.search.workers.worker import Worker
from nnunet_meta.utils.database_url import get_password_variables
from nnunet_meta.utils.interpreter import skip_gc_at_exit
from nnunet_meta.utils.validation import StrictModel

# On a full disk, the error cannot be written to the log.
DISK_FULL_EXIT_CODE = errno.ENOSPC
# A process that is blocked in a driver survives SIGKILL.
KILL_TIMEOUT_SECONDS = 10
# SLURM ends a job with SIGTERM. Before its time limit, nnU-Net's job scripts send SIGUSR1 and submitit SIGUSR2.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class WorkerArguments(StrictModel):
    dataset_name: str
    search_directory: Path
    storage: str | None
    execution: ExecutionConfig
    name: str
    device_slot: DeviceSlot


class WorkerProcess:
    def __init__(self, arguments: WorkerArguments, environment: dict[str, str]) -> None:
        self.name, self.log_file = arguments.name, arguments.search_directory / "logs" / f"{arguments.name}.log"
        self.log_file.parent.mkdir(exist_ok=True)
        self._is_killed = False
        self.process = self._start(arguments, environment | get_password_variables(arguments.storage))

    def _start(self, arguments: WorkerArguments, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        with self.log_file.open("w") as log_stream:
            # In its own process group, so that Ctrl-C reaches only the supervisor.
            return subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", __name__, arguments.model_dump_json()],
                stdin=subprocess.PIPE,
                stdout=log_stream,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
                process_group=0,
            )

    @property
    def exit_code(self) -> int | None:
        """None while the process runs, and negative after a signal."""
        code = self.process.poll()
        return -signal.SIGKILL if code is None and self._is_killed else code

    def request_stop(self) -> None:
        self.process.terminate()

    def kill(self) -> None:
        """Kill the process group, which includes nnU-Net's data loader processes."""
        if not self._is_killed:
            self._is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self.process.communicate(timeout=KILL_TIMEOUT_SECONDS)

    def build_exit_error(self) -> UserError:
        lines = self.log_file.read_text(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit code {self.exit_code}"
        if self.exit_code == DISK_FULL_EXIT_CODE:
            cause = "no space left on device (ENOSPC or EDQUOT). Free some disk space."
        return UserError(f"The search stopped: {cause}\nSee {self.log_file}. The same command resumes.")


def install_stop_handler(handler: Callable[[], None]) -> dict[signal.Signals, Any]:
    """Return the previous handlers."""
    return {number: signal.signal(number, lambda *_: handler()) for number in STOP_SIGNALS}


def _exit_with_supervisor() -> None:
    """Standard input is a pipe from the supervisor, which closes however the supervisor exits."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def run_worker(arguments: WorkerArguments) -> int:
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    search = SearchState(Dataset(arguments.dataset_name), arguments.search_directory, arguments.storage)
    runner = TrainingRunner(search, arguments.execution, arguments.device_slot)
    worker = Worker(search, arguments.execution, arguments.name, runner)
    install_stop_handler(worker.request_stop)
    # Exclude torch's objects from the garbage collection after each trial.
    gc.freeze()
    skip_gc_at_exit()
    try:
        return worker.run()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return DISK_FULL_EXIT_CODE


if __name__ == "__main__":
    sys.exit(run_worker(WorkerArguments.model_validate_json(sys.argv[1])))
