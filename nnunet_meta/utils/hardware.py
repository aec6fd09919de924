"""Device selection, and the division of cores and GPUs between workers."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nnunet_meta.exceptions import UserError
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.parallel import count_usable_cores

MAX_LOADER_THREADS = 12
LOADER_THREADS_VARIABLE = "nnUNet_n_proc_DA"
CONTENTION_PROBE_SECONDS = 0.05


def measure_cpu_contention() -> float:
    """Return the ratio of wall time to CPU time of a busy thread, which is 1 on an idle core."""
    start_time, start_cpu_time = time.perf_counter(), time.thread_time()
    while (cpu_seconds := time.thread_time() - start_cpu_time) < CONTENTION_PROBE_SECONDS:
        pass
    return (time.perf_counter() - start_time) / cpu_seconds


def _list_available_devices() -> list[str]:
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [device for device, is_available in availability.items() if is_available]


def get_default_device() -> str:
    return _list_available_devices()[0]


def resolve_device(device: str | None) -> str:
    if device and device not in _list_available_devices():
        raise UserError(f"--device {device}: torch finds no such device. Use --device {get_default_device()}.")
    return device or get_default_device()


def count_devices(device: str) -> int:
    return torch.cuda.device_count() if device == "cuda" else 1


def count_loader_threads(device: str, workers: int = 1) -> int:
    """Return 0 on a CPU, where loader threads would compete with the network for cores."""
    if device == "cpu":
        return 0
    spare_cores = max(0, count_usable_cores() // workers - 1)
    return int(os.environ.get(LOADER_THREADS_VARIABLE, min(MAX_LOADER_THREADS, spare_cores)))


@dataclass(frozen=True)
class Hardware:
    device: str
    workers: int

    @classmethod
    def select(cls, device: str | None, workers: int | None, trials: int | None) -> Hardware:
        """Resolve the defaults of the options `device` and `workers`."""
        device = resolve_device(device)
        # Small networks gain little from a second thread, and a search ends with two trainings.
        # A search with a trial count keeps one worker, so that it is reproducible.
        use_two_workers = device == "cpu" and count_usable_cores() > 1 and trials is None
        return cls(device, workers or (2 if use_two_workers else count_devices(device)))

    @property
    def threads_per_worker(self) -> int:
        return max(1, count_usable_cores() // self.workers) if self.device == "cpu" else 1

    def build_worker_environment(self, index: int) -> dict[str, str]:
        environment = {
            "OMP_NUM_THREADS": str(self.threads_per_worker),
            LOADER_THREADS_VARIABLE: str(count_loader_threads(self.device, self.workers)),
        }
        if self.device == "cuda":
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible_devices.split(",") if visible_devices else range(torch.cuda.device_count())
            environment["CUDA_VISIBLE_DEVICES"] = str(gpus[index % torch.cuda.device_count()])
        return environment

    @contextmanager
    def limit_to_one_worker(self) -> Iterator[torch.device]:
        previous_thread_count = torch.get_num_threads()
        torch.set_num_threads(self.threads_per_worker)
        try:
            with override_environment(**{LOADER_THREADS_VARIABLE: count_loader_threads(self.device, self.workers)}):
                yield torch.device(self.device)
        finally:
            torch.set_num_threads(previous_thread_count)
            torch.cuda.empty_cache()
