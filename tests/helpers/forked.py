"""Commands and workers as forks of one process, which saves each the import of torch."""

import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.search.workers.process import WorkerArguments, WorkerProcess, run_worker
from nnunet_meta.utils.environment import override_environment


class ForkedProcess:
    """The subset of `subprocess.Popen` that a supervisor uses. The child leads a process group and logs to a file."""

    def __init__(self, target: Callable[[], object], log_file: Path) -> None:
        read_end, self._write_end = os.pipe()

        def run_child() -> None:
            os.setpgid(0, 0)
            log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for source, destination in ((read_end, 0), (log, 1), (log, 2)):
                os.dup2(source, destination)
            # The parent's locks, connections and pipes must end with the parent.
            null_descriptor = os.open(os.devnull, os.O_RDWR)
            for inherited in list(Path("/proc/self/fd").iterdir()):
                if int(inherited.name) > 2 and inherited.exists():
                    os.dup2(null_descriptor, int(inherited.name))
            # Otherwise each process of nnU-Net's pools would import the whole script first.
            vars(sys.modules["__main__"]).pop("__file__", None)
            sys.stdout.reconfigure(line_buffering=True)
            code = target()
            sys.exit(code if isinstance(code, int) else 0)

        self._process = multiprocessing.get_context("fork").Process(target=run_child)
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate
        os.close(read_end)

    def poll(self) -> int | None:
        return self._process.exitcode

    def communicate(self, timeout: float | None = None) -> None:
        os.close(self._write_end)
        self._process.join()


def fork_workers(target: Callable[[WorkerArguments], int] = run_worker) -> None:
    """Makes every later worker a fork. Each worker's process ID is written beside its log."""

    def start_fork(worker: WorkerProcess, arguments: WorkerArguments, _: object) -> ForkedProcess:
        fork = ForkedProcess(lambda: target(arguments), worker.log_file)
        worker.log_file.with_suffix(".pid").write_text(str(fork.pid))
        return fork

    WorkerProcess._start = start_fork


@contextmanager
def open_phantom_directories(prepared: Path | None) -> Iterator[Path]:
    """Temporary nnU-Net directories with 2D phantoms as dataset 1: new ones, or a copy of `prepared`."""
    with (
        TemporaryDirectory() as root,
        override_environment(**{name: Path(root, name) for name in DIRECTORY_VARIABLES}),
    ):
        if prepared:
            shutil.copytree(prepared, root, dirs_exist_ok=True)
        else:
            write_dataset(generate_phantoms(15, 1), 1)
        yield Path(root)
