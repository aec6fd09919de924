"""Training steps per second on a CUDA GPU, against nnU-Net's trainer with its defaults.

Sides that compile start at once, each in its own process. Then all are timed one after another, on eight CPU cores.
"""

import gc
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from multiprocessing import active_children, get_context, set_start_method
from statistics import fmean
from typing import Any, NamedTuple

import torch

from benchmarks.common.harness import Harness, Row, print_row, run_command, use_temporary_directories
from benchmarks.common.synthetic_dataset import write_synthetic_dataset
from benchmarks.common.training import close_loaders, create_nnunet_trainer, create_recipe_trainer
from benchmarks.gpu.device import prepare_gpu
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.planning import ensure_preprocessed, load_base_plans
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict

CORE_COUNT = 8
STARTUP_STEP_COUNT = 30
# The sizes and the length of a typical search trial.
TRIAL_RECIPE = {"filters": 16, "max_filters": 128, "epochs": 20}
# Patch size, channel count, batch size and recipe.
SYNTHETIC_WORKLOADS = {
    "128x128x128": ((128, 128, 128), 4, 2, {}),
    "512x512": ((512, 512), 1, 12, {}),
    "trial-40x56x40": ((40, 56, 40), 1, 2, TRIAL_RECIPE),
    "trial-128x128": ((128, 128), 1, 8, TRIAL_RECIPE),
}


class Workload(NamedTuple):
    name: str
    base: BasePlans
    recipe: JsonDict


class Side(NamedTuple):
    name: str
    environment: dict[str, str]
    recipe: JsonDict
    compiles: bool = False


NNUNET = Side("nnU-Net", {}, {}, compiles=True)
OPTIMIZED = Side("nnunet-meta", {}, {})
ABLATIONS = [
    Side("no CUDA graph", {"nnUNet_meta_replay": "false"}, {}),
    Side("no device cases", {"nnUNet_meta_device_cases": "false"}, {}),
    Side("no fused norm", {"nnUNet_meta_fused_norm": "false", "nnUNet_compile": "false"}, {}),
    Side("torch.compile", {"nnUNet_compile": "true"}, {}, compiles=True),
    Side("bfloat16", {}, {"precision": "bfloat16"}),
]


class TimedTraining:
    """The training of one worker process."""

    current: TimedTraining

    def __init__(self, workload: Workload, side: Side) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(override_environment(nnUNet_n_proc_DA=CORE_COUNT, **side.environment))
        self._stack.enter_context(suppress_stdout())
        # As `nnUNetv2_train` and a search set them.
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = side == NNUNET or not workload.recipe
        configuration = workload.base.resolve_recipe(Recipe(**workload.recipe, **side.recipe))
        create_trainer = create_nnunet_trainer if side == NNUNET else partial(create_recipe_trainer, name=side.name)
        self.trainer: Any = create_trainer(workload.base, configuration, "cuda")
        start_time = time.perf_counter()
        self.trainer.on_train_start()
        self.trainer.on_train_epoch_start()
        for _ in range(STARTUP_STEP_COUNT):
            self.trainer.train_step(next(self.trainer.dataloader_train))
        self._startup_seconds = time.perf_counter() - start_time

    def measure_step_rate(self, seconds: float, batches: Iterator[JsonDict] | None = None) -> float:
        torch.cuda.synchronize()
        start_time, step_count = time.perf_counter(), 0
        while time.perf_counter() - start_time < seconds:
            self.trainer.train_step(next(batches or self.trainer.dataloader_train))
            step_count += 1
            if batches and step_count % 16 == 0:
                torch.cuda.synchronize()  # Without a loader, nothing else bounds the queue of replays.
        torch.cuda.synchronize()
        return step_count / (time.perf_counter() - start_time)

    def warm_up(self, seconds: float) -> None:
        """Pin the processes to `CORE_COUNT` cores, and consume the batches that were prefetched while waiting."""
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:CORE_COUNT]))
        for process_id in (os.getpid(), *(child.pid for child in active_children())):
            run_command("taskset", "-acp", cores, process_id)
        self.measure_step_rate(seconds)

    def finish(self) -> Row:
        """Time the step alone, on one batch that is on the device, and free the training."""
        batch = next(self.trainer.dataloader_train)
        batch = {"data": batch["data"].cuda(), "target": [target.cuda() for target in batch["target"]]}
        close_loaders(self.trainer)
        step_rate = self.measure_step_rate(0.5, repeat(batch))
        del self.trainer
        self._stack.close()
        gc.collect()
        torch.cuda.empty_cache()
        return {"steps_per_second_without_loader": step_rate, "startup_seconds": self._startup_seconds}


def start_training(workload: Workload, side: Side) -> None:
    # Otherwise each of nnU-Net's loader processes would import torch again.
    set_start_method("fork", force=True)
    TimedTraining.current = TimedTraining(workload, side)


def call_training(method: Any, *arguments: object) -> Any:
    return method(TimedTraining.current, *arguments)


def measure_side(worker: Executor, workload: Workload, side: Side, seconds: float) -> Row:
    if not side.compiles:
        worker.submit(start_training, workload, side).result()
    worker.submit(call_training, TimedTraining.warm_up, seconds / 2).result()
    step_rate, utilizations = worker.submit(call_training, TimedTraining.measure_step_rate, seconds), []
    while wait([step_rate], timeout=0.25).not_done:
        query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--id=0"
        utilizations.append(float(run_command("nvidia-smi", *query)))
    row = {"steps_per_second": step_rate.result(), "gpu_busy_percent": fmean(utilizations)}
    return row | worker.submit(call_training, TimedTraining.finish).result()


def measure_sides(pairs: list[tuple[Workload, Side]], seconds: float, system: Row, harness: Harness) -> None:
    keys = [system | {"workload": workload.name, "side": side.name, "seconds": seconds} for workload, side in pairs]
    with ExitStack() as stack:

        def create_worker() -> Executor:
            return stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))

        shared_worker, workers, startups = create_worker(), [], []
        for (workload, side), key in zip(pairs, keys, strict=True):
            workers.append(create_worker() if side.compiles else shared_worker)
            if side.compiles and not harness.find_row(key):
                startups.append(workers[-1].submit(start_training, workload, side))
        for startup in startups:
            startup.result()
        print_row("workload", "side", "steps/s", "over nnU-Net", "GPU busy", "steps/s without loader", "startup")
        for (workload, side), key, worker in zip(pairs, keys, workers, strict=True):
            row = harness.measure(key, partial(measure_side, worker, workload, side, seconds))
            step_rate, nnunet_row = row["steps_per_second"], harness.find_row(key | {"side": NNUNET.name})
            print_row(
                *(workload.name, side.name, f"{step_rate:.1f}", f"{step_rate / nnunet_row['steps_per_second']:.2f}"),
                f"{row['gpu_busy_percent']:.0f}%",
                f"{row['steps_per_second_without_loader']:.1f}",
                f"{row['startup_seconds']:.1f} s",
            )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-d", dest="dataset", help="also time the planned network of this dataset, on its cases")
    parser.add_argument("--workloads", nargs="*", choices=SYNTHETIC_WORKLOADS, default=list(SYNTHETIC_WORKLOADS))
    parser.add_argument(
        "--ablate",
        nargs="+",
        default=[],
        metavar="WORKLOAD",
        help="also time these workloads with one setting changed at a time",
    )
    parser.add_argument("--seconds", type=float, default=4, help="of each timing")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    system, workloads = prepare_gpu(), []
    if dataset := options.dataset and Dataset.find(options.dataset):
        workloads.append(Workload(dataset.name, load_base_plans(dataset, PlanOptions(), None)[0], {}))
        ensure_preprocessed(dataset, workloads[0].base)
        preprocessed_directory = dataset.preprocessed.resolve()
    with use_temporary_directories():
        if dataset:
            dataset.preprocessed.parent.mkdir(exist_ok=True)
            dataset.preprocessed.symlink_to(preprocessed_directory)
        for dataset_id, name in enumerate(options.workloads, start=900):
            *sizes, recipe = SYNTHETIC_WORKLOADS[name]
            workloads.append(Workload(name, write_synthetic_dataset(f"Dataset{dataset_id}_Timed", *sizes), recipe))
        pairs = [
            (workload, side)
            for workload in workloads
            for side in (NNUNET, OPTIMIZED, *(ABLATIONS if workload.name in options.ablate else ()))
        ]
        measure_sides(pairs, options.seconds, system, harness)
