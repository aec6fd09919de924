"""The fast recipe beside nnU-Net's, at a given time: processor time on one core, or wall time on a GPU.

    taskset -c 0 python -m benchmarks training.suite --results DIR --side fast --seconds 360
    taskset -c 0 python -m benchmarks training.suite --results DIR --side stock --filters 8 --batch-size 2
    python -m benchmarks training.suite --results DIR --side stock --device cuda --seconds 60

`stock` and `pgps` are nnU-Net's own trainers and loader, at the given width and batch size. Only training steps count
toward the time. Fold 0's validation patients and the test patients are predicted with `nnUNetv2_predict`'s defaults.
The models stay in `$nnUNet_results/suite`. The table shows test scores only with `--show-test`,
so that settings are selected without them.
"""

import shutil
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.common.harness import Harness, Row, print_row
from benchmarks.common.training import (
    create_nnunet_trainer,
    create_recipe_trainer,
    measure_epoch_weights,
    train_for_duration,
)
from benchmarks.gpu.device import prepare_gpu
from benchmarks.training.suite_tasks import SUITE, TASKS, SuiteTask, open_task
from nnunet_meta.data.dataset import RESULTS_VARIABLE, get_root_directory
from nnunet_meta.evaluation.dice import average_patients, compute_patient_means
from nnunet_meta.holdout.prediction import predict_and_score
from nnunet_meta.recipe.fast import resolve_fast_recipe
from nnunet_meta.recipe.patch_growth import compute_mean_batch_size
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict

PEER_EPOCHS = 100


class StepCost(NamedTuple):
    seconds_per_step: float
    seconds_per_multiplication: float
    seconds_per_activation: float


# The rule counts steps by these models, so that every seed and machine gets the same recipe. The CUDA costs are
# unmeasured estimates for an H100. They select the recipe, while the clock ends the training.
STEP_COSTS = {"cpu": StepCost(0, 1e-10, 2.5e-8), "cuda": StepCost(3e-3, 2e-14, 2e-11)}


def create_peer(task: SuiteTask, side: str, device: str, filters: int | None, batch_size: int | None) -> nnUNetTrainer:
    planned = task.base.configuration["architecture"]["arch_kwargs"]["features_per_stage"]
    recipe = Recipe(
        filters=filters and tuple(width * filters // planned[0] for width in planned), batch_size=batch_size
    )
    trainer_class = nnUNetTrainer
    if side == "pgps":
        module = import_module("nnunetv2.training.nnUNetTrainer.variants.patch_size.nnUNetTrainer_PGPS")
        trainer_class = module.nnUNetTrainer_PGPS
    trainer = create_nnunet_trainer(task.base, task.base.resolve_recipe(recipe), device, trainer_class)
    trainer.num_epochs = PEER_EPOCHS
    return trainer


def resolve_fast_configuration(task: SuiteTask, cost: StepCost, seconds: float, seed: int) -> JsonDict:
    def count_steps(configuration: JsonDict) -> float:
        size = task.base.measure_network(configuration)
        patch_seconds = cost.seconds_per_multiplication * size.multiplication_count
        patch_seconds += cost.seconds_per_activation * size.activation_count
        return seconds / (cost.seconds_per_step + patch_seconds * compute_mean_batch_size(configuration))

    return resolve_fast_recipe(task.base, count_steps, Recipe(seed=seed))


def measure_training(task_name: str, side: str, device: str, settings: Row, seconds: int, seed: int) -> Row:
    task = open_task(task_name)
    if side == "fast":
        configuration = resolve_fast_configuration(task, STEP_COSTS[device], seconds, seed)
        create_trainer = partial(create_recipe_trainer, task.base, configuration, device)
    else:
        create_trainer = partial(create_peer, task, side, device, **settings)
    name = "_".join(map(str, (task_name, side, *settings.values(), seconds, seed)))
    shutil.rmtree(results := get_root_directory(RESULTS_VARIABLE) / "suite" / name, ignore_errors=True)
    is_cpu = device == "cpu"
    clock, variables = (time.process_time, {"nnUNet_n_proc_DA": 0}) if is_cpu else (time.perf_counter, {})
    with override_environment(nnUNet_results=results, **variables), suppress_stdout():
        weights = measure_epoch_weights(create_trainer(), clock) if is_cpu and side != "stock" else None
        torch.manual_seed(seed)
        np.random.seed(seed)
        row = train_for_duration(trainer := create_trainer(), seconds, clock, weights)
        if side == "fast":
            row["recipe"] = str(trainer.recipe)
        for split, cases in {"validation": task.cohort.folds[0].val, "test": task.cohort.test_cases}.items():
            model = Path(trainer.output_folder_base)
            scores = predict_and_score(task.dataset, model, [0], cases, results / split, device)
            by_patient = compute_patient_means(scores, task.cohort.patients)
            row[split] = {patient: round(score, 5) for patient, score in by_patient.items()}
    return row


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--side", choices=["fast", "stock", "pgps"], help="without it, only the table is printed")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=SUITE)
    parser.add_argument("--seconds", type=int, default=1800)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", choices=STEP_COSTS, default="cpu")
    parser.add_argument("--filters", type=int, help="of a peer's first stage (default: as planned)")
    parser.add_argument("--batch-size", type=int, help="of a peer (default: as planned)")
    parser.add_argument("--show-test", action="store_true")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True  # As in `nnUNetv2_train`.
    device_name = prepare_gpu()["gpu"] if options.device == "cuda" else "cpu"
    settings = {} if options.side == "fast" else {"filters": options.filters, "batch_size": options.batch_size}
    for seed, task in product(options.seeds, options.tasks if options.side else []):
        key = {"task": task, "side": options.side, "settings": settings, "budget_seconds": options.seconds}
        measure = partial(measure_training, task, options.side, options.device, settings, options.seconds, seed)
        harness.measure(key | {"seed": seed, "device": device_name}, measure)
    groups: dict[tuple[str, str, str, int, str], list[Row]] = {}
    for row in harness.rows:
        group = row["device"], row["task"], row["side"], row["budget_seconds"], str(row["settings"])
        groups.setdefault(group, []).append(row)
    splits = ["validation", "test"] if options.show_test else ["validation"]
    headers = (f"{split} Dice of each seed" for split in splits)
    print_row("device", "task", "side", "seconds", "settings", "steps", *headers)
    for key, rows in sorted(groups.items()):
        scores = (", ".join(f"{100 * average_patients(row[split]):.1f}" for row in rows) for split in splits)
        print_row(*key, round(fmean(row["steps"] for row in rows)), *scores)
