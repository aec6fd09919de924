"""Dice against the number of steps, for the fast recipe and nnU-Net's, on one narrow network.

    python -m benchmarks training.length --results DIR --steps 1000 2000 4000 --seeds 0 1 2 --device cuda --workers 8

Both recipes train the same network on the same batch size with our loader, so equal steps are equal compute and
trainings can share a device. Fold 0's validation patients are scored without mirroring. No test patient is read.
"""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from functools import partial
from itertools import product

import torch

from benchmarks.common.harness import Harness, Row, print_row
from benchmarks.training.suite_tasks import TASKS, open_task
from nnunet_meta.preprocessing.planning import get_data_directory
from nnunet_meta.recipe.fast import resolve_fast_recipe
from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.schema import Recipe, parse_assignments
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer

NETWORK = "filters=16 max_filters=128 batch_size=32"
SIDES = ["stock", "fast"]


def measure_training(device: str, task: str, overrides: str, side: str, steps: int, seed: int) -> Row:
    torch.set_num_threads(1)
    opened, recipe = open_task(task), Recipe.parse(parse_assignments(overrides.split()) | {"seed": seed}, "--set")
    base, fold = opened.base, opened.cohort.folds[0]
    if side == "fast":
        configuration = resolve_fast_recipe(base, lambda _: steps, recipe)
    else:
        configuration = set_step_count(base.resolve_recipe(recipe), steps, recipe)
    data = CaseCache(get_data_directory(opened.dataset, base)), fold.train
    with open_trial_trainer("nnUNetTrainerMeta", base, configuration, *data, torch.device(device)) as trainer:
        trainer.train_epochs()
        dice = round(trainer.score_cases(fold.val).dice, 5)
    return {"dice": dice, "recipe": str(trainer.recipe), "device": device}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, nargs="+", default=[], help="without it, only the table is printed")
    parser.add_argument("--task", choices=TASKS, default="hippocampus-2d")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--set", default=NETWORK, help="recipe keys of both sides (default: %(default)s)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workers", type=int, default=1)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    keys = [
        {"task": options.task, "overrides": options.set, "side": side, "steps": steps, "seed": seed}
        for steps, seed, side in product(sorted(options.steps, reverse=True), options.seeds, options.sides)
    ]
    if keys:
        open_task(options.task)  # Preprocesses once, before the workers start.
    jobs = [(key, partial(measure_training, options.device, **key)) for key in keys]
    harness.measure_in_processes(jobs, options.workers)
    groups: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
    for row in sorted(harness.rows, key=lambda row: row["seed"]):
        groups[row["task"], row["overrides"], row["steps"]].append(row)
    print_row("task", "keys", "steps", *(f"{side} Dice of each seed" for side in SIDES))
    for group, rows in sorted(groups.items()):
        print_row(*group, *(", ".join(f"{100 * r['dice']:.2f}" for r in rows if r["side"] == side) for side in SIDES))
