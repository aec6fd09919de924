"""Commands and workers as forks of a server that has imported torch and nnU-Net, which takes ten seconds.

Each is still a separate process with its own environment, and starts at the installed entry point.
"""

import gc
import multiprocessing
import os
import signal
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

from nnunet_meta.search.budget import profiler
from nnunet_meta.search.workers.process import run_worker
from nnunet_meta.training.progress import ProgressLog
from nnunet_meta.utils.hardware import Hardware
from tests.helpers.forked import fork_workers

PRELOADED_MODULES = [
    __name__,
    "nnunet_meta.workflows.run",
    "nnunet_meta.report.builder",
    "nnunet_meta.search.workers.trial_runner",
    "nnunet_meta.trainers.papers",
    "nnunet_meta.architectures.unet",
    "nnunetv2.run.run_training",
    "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints",
    "torch._dynamo",
]
MAX_FINGERPRINT_SAMPLES = 1e6
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(PRELOADED_MODULES)
COMMANDS = {
    entry.name: entry for entry in entry_points(group="console_scripts") if entry.name.lower().startswith("nnunet")
}


class ForkserverProcess:
    """The subset of `subprocess.Popen` that a supervisor uses."""

    def __init__(self, target, argument, log_file, env, cwd="."):
        read_end, self._write_end = SERVER.Pipe(duplex=False)
        process = SERVER.Process(
            target=_run_child, args=(target, argument, read_end, log_file, dict(env), Path(cwd).absolute())
        )
        process.start()
        read_end.close()
        self._process, self.pid, self.terminate = process, process.pid, process.terminate

    def poll(self):
        return self._process.exitcode

    def communicate(self, timeout=None):
        self._write_end.close()
        self._process.join(timeout)


def start_worker(worker, arguments, environment):
    return ForkserverProcess(run_worker, arguments, worker.log_file, os.environ | environment)


def start_command(arguments, log_file, env=None, cwd="."):
    return ForkserverProcess(_run_entry_point, arguments, log_file, os.environ if env is None else env, cwd)


def shorten_fixed_costs():
    """Cuts work that takes seconds even on tiny data: fingerprint samples, plots, profiling and garbage collection."""
    DatasetFingerprintExtractor.num_foreground_voxels_for_intensitystats = property(
        lambda self: self.sample_count,
        lambda self, count: vars(self).update(sample_count=min(count, MAX_FINGERPRINT_SAMPLES)),
    )
    ProgressLog.force_plot = lambda _, directory: Path(directory, "progress.png").touch()
    profiler.TIMING_SECONDS, profiler.MAX_PROFILED_CANDIDATES = 0.05, 3
    # The other cores run other tests.
    Hardware.threads_per_worker = 1
    gc.freeze()


def _run_child(target, argument, read_end, log_file, env, cwd):
    os.setpgid(0, 0)
    log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for source, destination in ((read_end.fileno(), 0), (log, 1), (log, 2)):
        os.dup2(source, destination)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    # Tests that run in the background inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    np.random.seed()
    torch.seed()
    shorten_fixed_costs()
    sys.exit(target(argument))


def _run_entry_point(arguments):
    """The command's own workers and pools are forks too."""
    sys.argv = arguments
    fork_workers()
    multiprocessing.set_start_method("fork", force=True)
    with patch("multiprocessing.get_context", return_value=multiprocessing.get_context("fork")):
        return COMMANDS[arguments[0]].load()()
