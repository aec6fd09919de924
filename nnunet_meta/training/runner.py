"""Runs a fold's training or a search trial in the calling process."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_meta.data.model_directory import FoldDirectory
from nnunet_meta.inference.prediction_export import read_case_dice
from nnunet_meta.outputs.staging import remove_staged_files
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.step import should_compile
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.training.wandb_run import finish_run, finish_run_on_error
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.plugins import load_plugin

# cuDNN autotuning takes several seconds, which shorter trainings do not recover.
MIN_SECONDS_TO_AUTOTUNE = 120


def train_fold(
    trainer_name: str,
    base: BasePlans,
    plans: JsonDict,
    fold: int,
    case_cache: CaseCache,
    device: torch.device,
    *,
    results_directory: Path,
    expected_seconds: float,
    callbacks: Iterable[Callback] = (),
    initial_state: Path | None = None,
) -> RecipeTrainer:
    """Train or resume `fold`, as `nnUNetv2_train --c` does. Without a checkpoint, it continues `initial_state`."""
    torch.backends.cudnn.benchmark = expected_seconds > MIN_SECONDS_TO_AUTOTUNE
    with override_environment(nnUNet_results=results_directory):
        trainer: RecipeTrainer = load_plugin("trainer", trainer_name)(
            {**plans, "continue_training": True}, base.configuration_name, fold, base.dataset_json, device
        )
        trainer.case_cache = case_cache
        trainer.callbacks += callbacks
        with finish_run_on_error(trainer):
            maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
            if initial_state and not trainer.is_resumed:
                trainer.continue_from(initial_state)
            trainer.run_training()
    return trainer


def validate_fold(
    trainer: RecipeTrainer, true_negative_dice: float | None = None, *, save_probabilities: bool = False
) -> dict[str, float]:
    """Predict the validation cases, end the W&B run if there is one, and return the Dice of each case."""
    with finish_run_on_error(trainer):
        trainer.perform_actual_validation(save_probabilities)
    finish_run(trainer)
    return read_case_dice(
        FoldDirectory(Path(trainer.output_folder)).validation_directory,
        trainer.dataset_json["file_ending"],
        true_negative_dice,
    )


@contextmanager
def open_trial_trainer(
    trainer_name: str,
    base: BasePlans,
    configuration: JsonDict,
    case_cache: CaseCache,
    cases: list[str],
    device: torch.device,
    *,
    initial_state: Path | None = None,
    state_path: Path | None = None,
    callbacks: Iterable[Callback] = (),
) -> Iterator[RecipeTrainer]:
    """A trainer without a model directory, ready for `train_epochs` on `cases`.

    `initial_state` is the finished state of a shorter training to continue from. The trial saves its own progress to
    `state_path`, and resumes from that file if it exists.
    """
    compile_variables = {} if should_compile(configuration) else {"nnUNet_compile": "false"}
    with (
        TemporaryDirectory() as results_directory,
        override_environment(nnUNet_results=results_directory, nnUNet_wandb_enabled=0, **compile_variables),
        suppress_stdout(),
    ):
        trainer: RecipeTrainer = load_plugin("trainer", trainer_name)(
            base.build_plans(configuration, "trial"), base.configuration_name, 0, base.dataset_json, device
        )
        trainer.case_cache, trainer.is_trial, trainer.trial_state_path = case_cache, True, state_path
        trainer.callbacks += callbacks
        trainer.initialize()
        if state_path:
            remove_staged_files(state_path)
        if state_path and state_path.is_file():
            trainer.current_epoch, trainer.step_index = trainer.load_trial_state(state_path)["position"]
        elif initial_state:
            # The learning rate rises again, to the longer schedule's value after that many steps.
            epoch = round(trainer.load_trial_state(initial_state)["steps"] / trainer.num_iterations_per_epoch)
            trainer.current_epoch = min(epoch, trainer.num_epochs - 1)
        try:
            trainer.dataloader_train = trainer.create_loader(cases, training=True)
            yield trainer
        finally:
            trainer.close_loaders()
