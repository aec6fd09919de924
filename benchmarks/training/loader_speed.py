"""Augmented batches per core-second, against nnU-Net's loader.

    taskset -c 0 python -m benchmarks training.loader_speed 1:2d:8 4:3d_fullres:2 synthetic

A task is DATASET:CONFIG:BATCH of a preprocessed dataset, or `synthetic`: four channels, 128x128x128, batch 2.
This package's loader runs twice: with its cases cached in memory, and reading them from disk as nnU-Net does.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.common.harness import Harness, Row, print_row, time_call
from benchmarks.common.synthetic_dataset import write_synthetic_dataset
from benchmarks.common.training import create_nnunet_trainer, create_recipe_trainer
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.planning import load_base_plans
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training.data import memory_budget
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict

ROUND_COUNT = 4
# The trainer, and the bytes that its case cache may use.
SIDES = {
    "nnU-Net": (create_nnunet_trainer, 0),
    "cached": (create_recipe_trainer, 2**31),
    "from disk": (create_recipe_trainer, 0),
}


def create_loader(base: BasePlans, batch_size: int, create_trainer: Callable, cache_bytes: int) -> Iterator[JsonDict]:
    with patch.object(memory_budget, "get_spare_bytes", return_value=cache_bytes):
        trainer = create_trainer(base, base.resolve_recipe(Recipe(batch_size=batch_size)), "cpu")
        trainer._set_batch_size_and_oversample()
        return trainer.get_dataloaders()[0]


def time_batches(loader: Iterator[JsonDict], batch_count: int) -> float:
    return time_call(lambda: sum(1 for _ in islice(loader, batch_count)), time.process_time)


def measure_task(task: str) -> Row:
    is_synthetic = task == "synthetic"
    with (
        TemporaryDirectory() as root,
        suppress_stdout(),
        override_environment(nnUNet_results=root, nnUNet_n_proc_DA=0),
        override_environment(nnUNet_preprocessed=root) if is_synthetic else nullcontext(),
    ):
        if is_synthetic:
            base, batch_size, batch_count = write_synthetic_dataset("Dataset999_Synthetic", (128,) * 3, 4, 2), 2, 5
        else:
            dataset, configuration, batch_size = task.split(":")
            base, batch_count = load_base_plans(Dataset.find(dataset), PlanOptions(), configuration)[0], 32
        loaders = {name: create_loader(base, int(batch_size), *side) for name, side in SIDES.items()}
        sides = {name: partial(time_batches, loader, batch_count) for name, loader in loaders.items()}
        # The first round is a warm-up, in which nnU-Net times its blur implementations.
        timings = Harness().measure_interleaved({}, sides, 1 + ROUND_COUNT)
    rates = [ROUND_COUNT * batch_count / sum(seconds[1:]) for seconds in timings.values()]
    patch_size = "x".join(map(str, base.configuration["patch_size"]))
    return {"dataset": base.plans["dataset_name"], "patch": patch_size, "batch": int(batch_size), "rates": rates}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    print_row("data", "patch", "batch", "nnU-Net's batches per second", "speedup, cached", "speedup, from disk")
    for task in options.tasks:
        row = harness.measure({"task": task}, partial(measure_task, task))
        peer_rate, *rates = row["rates"]
        speedups = (f"{rate / peer_rate:.1f}" for rate in rates)
        print_row(row["dataset"], row["patch"], row["batch"], f"{peer_rate:.1f}", *speedups)
