"""Creates trainers, trains for a fixed time, and scores held-out patients."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from benchmarks.common.harness import run_command, time_call
from nnunet_meta.data.dataset import DEFAULT_PLANS, Dataset
from nnunet_meta.evaluation.dice import compute_case_dice
from nnunet_meta.holdout.prediction import get_reference_masks
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import ENTRY_KEY
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.filesystem import JsonDict, read_json
from nnunet_meta.utils.plugins import load_plugin

# `train_for_duration` reports the position within an epoch to the schedule in this many increments.
EPOCH_RESOLUTION = 1000
# These steps compile, autotune cuDNN and capture CUDA graphs, which a real training amortizes.
UNTIMED_CUDA_STEP_COUNT = 10


def train_for_duration(
    trainer: nnUNetTrainer,
    seconds: float,
    clock: Callable[[], float],
    epoch_weights: Sequence[float] | None = None,
) -> JsonDict:
    """Each epoch ends by `clock`, so all of `seconds` goes to training steps, whatever their actual speed.

    The time is divided among the epochs in proportion to `epoch_weights`, or equally.
    """
    weights = epoch_weights or [1] * trainer.num_epochs
    trainer.num_iterations_per_epoch = EPOCH_RESOLUTION
    trainer.on_train_start()
    start, steps, patch_size, is_cuda = clock(), 0, None, trainer.device.type == "cuda"
    for epoch, (begin, end) in enumerate(pairwise(seconds * np.cumsum([0, *weights]) / sum(weights))):
        trainer.current_epoch, epoch_start = epoch, clock()
        trainer.on_epoch_start()
        trainer.on_train_epoch_start()
        if is_cuda and patch_size != (patch_size := trainer.configuration_manager.patch_size):
            for _ in range(UNTIMED_CUDA_STEP_COUNT):
                trainer.train_step(next(trainer.dataloader_train))
            torch.cuda.synchronize()
            start += clock() - epoch_start
        while (elapsed_seconds := clock() - start) < end:
            trainer.step_index = int(EPOCH_RESOLUTION * (elapsed_seconds - begin) / (end - begin))
            trainer.train_step(next(trainer.dataloader_train))
            steps += 1
    if is_cuda:
        torch.cuda.synchronize()
    elapsed_seconds = clock() - start
    close_loaders(trainer)
    trainer.save_checkpoint(str(Path(trainer.output_folder, FINAL_CHECKPOINT)))
    return {"batch_size": trainer.batch_size, "steps": steps, "seconds": round(elapsed_seconds, 1)}


def close_loaders(trainer: nnUNetTrainer) -> None:
    """End the threads or processes of our loader or nnU-Net's."""
    for loader in (trainer.dataloader_train, trainer.dataloader_val):
        if close := getattr(loader, "_finish", None) or getattr(loader, "close", None):
            close()


def measure_epoch_weights(trainer: nnUNetTrainer, clock: Callable[[], float]) -> list[float]:
    """Return the step time in each epoch of a disposable `trainer` whose patch grows.

    As `epoch_weights`, they give every patch size the same number of steps.
    """
    seconds_by_shape, weights = {}, []
    trainer.on_train_start()
    for epoch in range(trainer.num_epochs):
        trainer.current_epoch = epoch
        trainer.on_epoch_start()
        batch = next(trainer.dataloader_train)
        if (shape := batch["data"].shape) not in seconds_by_shape:
            trainer.train_step(batch)
            timings = [time_call(lambda: trainer.train_step(next(trainer.dataloader_train)), clock) for _ in range(3)]
            seconds_by_shape[shape] = median(timings)
        weights.append(seconds_by_shape[shape])
    return weights


def evaluate_test_cases(
    dataset: Dataset, trainer: str, plans_name: str, configuration: str, *flags: str
) -> dict[str, float]:
    """Predict them with `nnUNetv2_predict`, and return each case's Dice."""
    output = dataset.results / f"predictions_{plans_name}"
    model = ("-d", dataset.id, "-c", configuration, "-tr", trainer, "-p", plans_name, "-f", 0)
    processes = ("-npp", 0, "-nps", 0, "--disable_progress_bar")
    run_command("nnUNetv2_predict", "-i", dataset.raw / "imagesTs", "-o", output, *model, *processes, *flags)
    plans = PlansManager(read_json(dataset.get_plans_path(DEFAULT_PLANS)))
    reader, labels = plans.image_reader_writer_class(), plans.get_label_manager(dataset.read_dataset_json())
    return {
        case: compute_case_dice(reader.read_seg(str(mask))[0], reader.read_seg(str(output / mask.name))[0], labels)
        for case, mask in get_reference_masks(dataset, dataset.list_test_cases()).items()
    }


def to_nnunet_configuration(base: BasePlans, configuration: JsonDict) -> JsonDict:
    """Convert a plain U-Net's recipe configuration for nnU-Net's trainer, with the same network, patch and batch."""
    network_class = {"network_class_name": base.configuration["architecture"]["network_class_name"]}
    fields = {key: value for key, value in configuration.items() if key != ENTRY_KEY}
    return fields | {"architecture": configuration["architecture"] | network_class}


def create_nnunet_trainer(
    base: BasePlans, configuration: JsonDict, device: str, trainer_class: type[nnUNetTrainer] = nnUNetTrainer
) -> nnUNetTrainer:
    plans = base.build_plans(to_nnunet_configuration(base, configuration), "Stock") | {"continue_training": False}
    return trainer_class(plans, base.configuration_name, 0, base.dataset_json, torch.device(device))


def create_recipe_trainer(base: BasePlans, configuration: JsonDict, device: str, name: str = "Recipe") -> RecipeTrainer:
    plans = base.build_plans(configuration, name)
    trainer_class = load_plugin("trainer", "nnUNetTrainerMeta")
    return trainer_class(plans, base.configuration_name, 0, base.dataset_json, torch.device(device))
