"""This package's trainer and loader against nnU-Net's, with the same small network.

    taskset -c 0 python -m benchmarks training.pipeline epoch 4 2d
    python -m benchmarks training.pipeline dice 4 2d

`epoch` times `nnUNetv2_train` as a whole command, with its final validation. `dice` trains with either loader
for the same number of steps, and scores fold 0's validation patients.
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

import torch

from benchmarks.common.harness import Harness, Row, print_row, time_command
from benchmarks.common.training import create_recipe_trainer, to_nnunet_configuration
from benchmarks.search.step_costs import TrainingTask
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.hardware import get_default_device
from nnunet_meta.utils.parallel import count_usable_cores

SMALL_NETWORK = {"filters": 8, "max_filters": 64, "batch_size": 8}
SEEDS = range(3)


def compare_epoch_time(task: TrainingTask, key: Row, harness: Harness) -> None:
    base, cores = task.base, count_usable_cores()

    def time_training(trainer: str, configuration: Row) -> float:
        write_json(plans_path := task.dataset.get_plans_path("Timed"), base.build_plans(configuration, "Timed"))
        arguments = (task.dataset.id, base.configuration_name, 0, "-tr", trainer, "-p", "Timed", "-device", "cpu")
        try:
            # nnU-Net sizes its thread pools by the machine, and on one core it is fastest with no loader process.
            with override_environment(PYTHON_CPU_COUNT=cores, nnUNet_def_n_proc=cores, nnUNet_n_proc_DA=cores - 1):
                return time_command("nnUNetv2_train", *arguments)
        finally:
            plans_path.unlink()

    configuration = base.resolve_recipe(Recipe(**SMALL_NETWORK, epochs=1))
    sides = {
        "nnU-Net": partial(time_training, "nnUNetTrainer_1epoch", to_nnunet_configuration(base, configuration)),
        "nnunet-meta": partial(time_training, "nnUNetTrainerMeta", configuration),
    }
    (peer_seconds,), (seconds,) = harness.measure_interleaved(key | {"cores": cores}, sides, 1).values()
    print(f"nnU-Net {peer_seconds:.0f} s, nnunet-meta {seconds:.0f} s: {peer_seconds / seconds:.2f} times as fast")


def train_and_score(task: TrainingTask, augmentation: str, seed: int) -> Row:
    recipe = Recipe(**SMALL_NETWORK, optimizer="muon", epochs=20, iterations_per_epoch=25)
    configuration = task.base.resolve_recipe(recipe.apply_changes({"augmentation": augmentation, "seed": seed}))
    with suppress_stdout():
        trainer = create_recipe_trainer(task.base, configuration, get_default_device(), f"{augmentation}{seed}")
        trainer.on_train_start()
        trainer.train_epochs()
        trainer.close_loaders()
        return {"dice": trainer.score_cases(task.cohort.folds[0].val).dice}


def compare_dice(task: TrainingTask, key: Row, harness: Harness) -> None:
    for augmentation in ("stock", "standard"):
        runs = [{"augmentation": augmentation, "seed": seed} for seed in SEEDS]
        scores = [100 * harness.measure(key | run, partial(train_and_score, task, **run))["dice"] for run in runs]
        by_seed = ", ".join(f"{score:.1f}" for score in scores)
        print_row(f"`{augmentation}`", by_seed, f"{fmean(scores):.1f} ± {stdev(scores):.1f}")


COMPARISONS = {"epoch": compare_epoch_time, "dice": compare_dice}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("dataset", help="the ID of a preprocessed dataset")
    parser.add_argument("configuration")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(count_usable_cores())
    key = {"dataset": options.dataset, "configuration": options.configuration}
    with TemporaryDirectory() as results_directory, override_environment(nnUNet_results=results_directory):
        COMPARISONS[options.comparison](TrainingTask.open(**key), key, harness)
