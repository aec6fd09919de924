"""Changes one setting of a short Muon training at a time, and scores fold 0's validation patients.

    taskset -c 0 python -m benchmarks training.levers --tasks nodules --variants "" norm=batch "warmup=0.05 lr=0.03"

A variant is a list of recipe keys over `REFERENCE`, and `prior=background` starts the output bias at 2% foreground.
Every variant trains on the same number of voxels, so the scores do not depend on the machine's speed. They use no
mirroring. Each row also has the score of the weights' exponential moving average. No test patient is read.
"""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import product
from statistics import fmean

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.common.harness import Harness, Row, print_row, time_call
from benchmarks.training.suite_tasks import TASKS, open_task
from nnunet_meta.architectures.blocks import initialize_background_prior
from nnunet_meta.preprocessing.planning import get_data_directory
from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.patch_growth import compute_mean_batch_size
from nnunet_meta.recipe.schema import Recipe, parse_assignments
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer

REFERENCE = {"optimizer": "muon", "lr": 0.02, "filters": 8, "max_filters": 64, "batch_size": 2}
AVERAGE_DECAY = 0.98


class WeightAverage(Callback):
    def __init__(self, network: torch.nn.Module) -> None:
        self.network, self.average = network, AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY))

    def on_progress(self) -> None:
        self.average.update_parameters(self.network)


def measure_variant(task_name: str, variant: str, patch_count: int, seed: int) -> Row:
    task, keys = open_task(task_name), REFERENCE | parse_assignments(variant.split()) | {"seed": seed}
    has_prior, fold = keys.pop("prior", None) == "background", task.cohort.folds[0]
    configuration = task.base.resolve_recipe(Recipe.parse(keys, "--variants"))
    configuration = set_step_count(configuration, patch_count / compute_mean_batch_size(configuration), Recipe())
    cache, device = CaseCache(get_data_directory(task.dataset, task.base)), torch.device("cpu")
    with open_trial_trainer("nnUNetTrainerMeta", task.base, configuration, cache, fold.train, device) as trainer:
        if has_prior:
            initialize_background_prior(trainer.network.decoder.seg_layers)
        trainer.callbacks.append(averaging := WeightAverage(trainer.network))
        row = {"seconds": round(time_call(trainer.train_epochs, time.process_time), 1)}
        row |= {"steps": trainer.recipe.step_count, "dice": round(trainer.score_cases(fold.val).dice, 5)}
        trainer.network.load_state_dict(averaging.average.module.state_dict())
        return row | {"averaged_dice": round(trainer.score_cases(fold.val).dice, 5)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=[], help="without any, it only prints the table")
    parser.add_argument("--variants", nargs="+", default=[""])
    parser.add_argument("--patches", type=int, default=4000, help="a training's voxels, in planned patches")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(1)
    for seed, task, variant in product(options.seeds, options.tasks, options.variants):
        key = {"task": task, "patches": options.patches, "variant": variant, "seed": seed}
        harness.measure(key, partial(measure_variant, task, variant, options.patches, seed))
    groups: dict[tuple[str, int, str], list[Row]] = {}
    for row in harness.rows:
        groups.setdefault((row["task"], row["patches"], row["variant"]), []).append(row)
    print_row("task", "patches", "variant", "steps", "seconds", "Dice of each seed", "change by averaging")
    for key, rows in sorted(groups.items()):
        scores = ", ".join(f"{100 * row['dice']:.1f}" for row in rows)
        change = fmean(row["averaged_dice"] - row["dice"] for row in rows)
        print_row(*key, rows[0]["steps"], round(fmean(row["seconds"] for row in rows)), scores, f"{100 * change:+.1f}")
