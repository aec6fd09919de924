"""nnU-Net's trainer for the recipe in the plans, and the epoch loop of full trainings and trials."""

import time
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_meta.data.dataset import PREPROCESSED_VARIABLE, RESULTS_VARIABLE, Dataset, get_root_directory
from nnunet_meta.data.model_directory import FoldDirectory
from nnunet_meta.data.patients import read_patients
from nnunet_meta.data.splits import Fold, collect_cases
from nnunet_meta.exceptions import UserError
from nnunet_meta.nnunet_compat import LATEST_CHECKPOINT, TrainerCompatMixin, copy_outputs_to_host
from nnunet_meta.outputs.staging import remove_staged_files
from nnunet_meta.recipe.fine_tuning import PretrainedSource
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.paper_recipe import describe_departures
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.callbacks.early_stopping import EarlyStopping
from nnunet_meta.training.callbacks.heartbeat import Heartbeat, TrainingInterruptedError
from nnunet_meta.training.callbacks.phases import PhaseSchedule
from nnunet_meta.training.checkpoint import CheckpointMixin
from nnunet_meta.training.checks import (
    check_cases_are_current,
    check_fold_is_unfinished,
    check_model_directory,
    resolve_method_configuration,
    resolve_stored_configuration,
)
from nnunet_meta.training.data.batch_generator import derive_seed, seed_host_generators
from nnunet_meta.training.data.loader import DataLoadingMixin
from nnunet_meta.training.fine_tuning import check_fold_is_unseen, load_source_weights
from nnunet_meta.training.progress import ProgressLog
from nnunet_meta.training.step import TrainingStepMixin
from nnunet_meta.training.validation import ValidationMixin
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.parallel import count_usable_cores

__all__ = ["RecipeTrainer"]

DEFAULT_DEVICE = torch.device("cuda")


class DivergenceError(UserError):
    pass


class RecipeTrainer(
    CheckpointMixin, ValidationMixin, TrainingStepMixin, DataLoadingMixin, TrainerCompatMixin, nnUNetTrainer
):
    """Trains the recipe stored in the plans, or nnU-Net's defaults on plans without one.

    Register a subclass in the entry-point group `nnunet_meta.trainers`. It may override any hook of `nnUNetTrainer`.

    Args:
        plans: The content of a plans file.
        configuration: The name of a configuration in `plans`, such as `3d_fullres`.
        fold: A fold index, or `all`.
        dataset_json: The content of `dataset.json`.
        device: The training device.

    Raises:
        UserError: If `device` is unavailable, or if the plans conflict with their recipe, with `method` or with an
            existing model of the same name.
    """

    method: ClassVar[str | None] = None
    """The method that the trainer applies to the plans. With None, it trains the recipe that they hold."""
    weight_tuning_class: ClassVar[type[Callback] | None] = None
    """The callback that tunes weights after the last epoch, unless the recipe sets `tuning=none`."""

    # nnU-Net reads these parameters by name, so the signature must equal its own.
    def __init__(
        self,
        plans: JsonDict,
        configuration: str,
        fold: int | str,
        dataset_json: JsonDict,
        device: torch.device = DEFAULT_DEVICE,
    ) -> None:
        get_root_directory(PREPROCESSED_VARIABLE)
        get_root_directory(RESULTS_VARIABLE)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise UserError("torch finds no CUDA device. Add -device cpu.")
        base = BasePlans(plans, configuration, dataset_json)
        resolved = self.resolve_configuration(base)
        self.dataset = Dataset(plans["dataset_name"])
        model_directory = self.dataset.get_model_directory(type(self).__name__, plans["plans_name"], configuration)
        check_model_directory(model_directory, configuration, resolved)
        plans = {"continue_training": False, **base.build_plans(resolved, plans["plans_name"])}
        super().__init__(plans, configuration, fold, dataset_json, device)
        # nnUNetv2_train starts a thread for every core of the machine, regardless of the job's allocation.
        torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))

        self.recipe = get_recipe(resolved)
        self.settings = self.recipe.get_complete_settings()
        self.initial_lr = self.settings["lr"]
        self.weight_decay = self.settings["weight_decay"]
        self.oversample_foreground_percent = self.settings["oversampling"]
        self.num_epochs = self.settings["epochs"]
        self.num_iterations_per_epoch = self.settings["iterations_per_epoch"]
        self.num_val_iterations_per_epoch = self.settings["val_iterations_per_epoch"]
        if self.recipe.precision == "bfloat16":
            self.grad_scaler = None

        self.patients = read_patients(self.dataset)
        self.progress = self.logger.local_logger = ProgressLog()
        self.callbacks = self.create_callbacks()

    @classmethod
    def resolve_configuration(cls, base: BasePlans) -> JsonDict:
        """The configuration to train, with its recipe."""
        if cls.method:
            return resolve_method_configuration(base, cls.method, cls.__name__)
        return resolve_stored_configuration(base.configuration)

    def create_callbacks(self) -> list[Callback]:
        """Those that the recipe requests. Early stopping restores the best weights before they are tuned."""
        callbacks: list[Callback] = [PhaseSchedule()] if self.recipe.phases else []
        if self.recipe.early_stopping:
            callbacks.append(EarlyStopping(self.recipe.early_stopping, self.progress))
        if self.weight_tuning_class and self.recipe.tuning != "none":
            callbacks.append(self.weight_tuning_class())
        return callbacks

    @staticmethod
    def build_network_architecture(
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        configuration = resolve_stored_configuration(configuration_manager.configuration)
        return build_network(
            configuration, num_input_channels, num_output_channels, deep_supervision=enable_deep_supervision
        )

    def initialize(self) -> None:
        self._seed_generators(0)
        super().initialize()
        # Not in `build_network_architecture`, so that resuming and predicting need no pretrained file.
        if self.recipe.pretrained and not self.is_resumed:
            self.unwrapped_network.load_pretrained(self.recipe)
        source = PretrainedSource.from_configuration(self.configuration_manager.configuration)
        if source and not self.is_resumed:
            check_fold_is_unseen(source, self.fold)
            self.print_to_log_file(load_source_weights(self.unwrapped_network, source))

    def _seed_generators(self, epoch_number: int) -> None:
        """Seeding every epoch makes a resumed training equal to an uninterrupted one."""
        if self.recipe.seed is not None:
            seed = derive_seed(self.recipe.seed, self.global_rank, epoch_number)
            seed_host_generators(seed)
            torch.manual_seed(seed)

    def print_plans(self) -> None:
        self.print_to_log_file(f"Recipe of {self.configuration_name}: {self.recipe}")
        self.print_to_log_file("Network:", self.configuration_manager.network_arch_init_kwargs)
        for line in describe_departures(self.configuration_manager.configuration):
            self.print_to_log_file(line)

    def get_fold_split(self) -> Fold:
        """The fold's cases before any callback holds some out. Splits in the plans override `splits_final.json`."""
        entry = PlansEntry.from_configuration(self.configuration_manager.configuration)
        if entry is None or entry.splits is None:
            training_cases, validation_cases = super().do_split()
            return Fold(train=list(training_cases), val=list(validation_cases))
        if self.fold == "all":
            cases = sorted(collect_cases(entry.splits))
            return Fold(train=cases, val=cases)
        if not 0 <= self.fold < len(entry.splits):
            raise UserError(f"These plans have no fold {self.fold}. Choose one from 0 to {len(entry.splits) - 1}.")
        return entry.splits[self.fold]

    def do_split(self) -> tuple[list[str], list[str]]:
        split = self.get_fold_split()
        training_cases = split.train
        for callback in self.callbacks:
            training_cases = callback.select_training_cases(self, training_cases)
        return training_cases, split.val

    def run_training(self) -> None:
        fold = FoldDirectory(Path(self.output_folder))
        if not self.is_resumed:
            check_fold_is_unfinished(fold.path)
        # A search handles signals itself. It checked its data at launch, and must survive later edits of the raw data.
        if not any(isinstance(callback, Heartbeat) for callback in self.callbacks):
            plans = BasePlans(self.plans_manager.plans, self.configuration_name, self.dataset_json)
            check_cases_are_current(self.dataset, plans)
            self.enable_exit_signal()
        if self.global_rank == 0:
            remove_staged_files(fold.path / "checkpoint_")
        if self.is_resumed and fold.has_final_checkpoint():
            # A finished fold keeps its weights. A kill after its last write may have left `checkpoint_latest`.
            if path := fold.find_checkpoint(LATEST_CHECKPOINT):
                path.unlink(missing_ok=True)
            return
        try:
            self.on_train_start()
            self.train_epochs(validate=True)
            self.on_train_end()
        finally:
            self.close_loaders()

    def train_epochs(self, stop_epoch: int | None = None, *, validate: bool = False) -> list[float]:
        """Train from `current_epoch`. A later call continues where this one stopped.

        Args:
            stop_epoch: The first epoch not to train. Defaults to `num_epochs`.
            validate: Whether each epoch ends with nnU-Net's validation steps, logging and checkpoints.

        Returns:
            The seconds that each epoch took.

        Raises:
            DivergenceError: If the losses of an epoch or the weights are not finite.
            TrainingInterruptedError: If a callback interrupts the training.
        """
        epoch_seconds = []
        while self.current_epoch < (self.num_epochs if stop_epoch is None else stop_epoch):
            if any(callback.should_stop_early(self) for callback in self.callbacks):
                break
            start_time = time.perf_counter()
            self.on_epoch_start()
            self._run_training_steps()
            if validate:
                self._run_validation_steps()
                self.on_epoch_end()  # Increments `current_epoch`.
            else:
                self.current_epoch += 1
            epoch_seconds.append(time.perf_counter() - start_time)
        return epoch_seconds

    def _run_training_steps(self) -> None:
        self.on_train_epoch_start()
        # A resumed epoch skips the batches of its completed steps.
        self.step_index = min(self.step_index, self.num_iterations_per_epoch - 1)
        for _ in range(self.step_index):
            next(self.dataloader_train)
        outputs = []
        while self.step_index < self.num_iterations_per_epoch:
            self.report_progress()
            is_interrupted = self.should_interrupt()
            self.save_progress(force=is_interrupted)
            if is_interrupted:
                raise TrainingInterruptedError
            outputs.append(self.train_step(next(self.dataloader_train)))
            self.has_stepped = True
            self.step_index += 1
        self.step_index = 0
        self.on_train_epoch_end(copy_outputs_to_host(outputs))

    @torch.no_grad()
    def _run_validation_steps(self) -> None:
        self.on_validation_epoch_start()
        outputs = []
        for _ in range(self.num_val_iterations_per_epoch):
            self.report_progress()
            outputs.append(self.validation_step(next(self.dataloader_val)))
        self.on_validation_epoch_end(copy_outputs_to_host(outputs))

    def should_interrupt(self) -> bool:
        return any(callback.should_interrupt() for callback in self.callbacks)

    def on_train_start(self) -> None:
        super().on_train_start()
        for callback in self.callbacks:
            callback.on_train_start(self)

    def on_train_epoch_start(self) -> None:
        self._seed_generators(self.current_epoch + 1)
        for callback in self.callbacks:
            callback.on_train_epoch_start(self)
        super().on_train_epoch_start()

    def on_train_epoch_end(self, train_outputs: list[JsonDict]) -> None:
        losses = torch.stack([torch.as_tensor(output["loss"]) for output in train_outputs]).cpu().numpy()
        super().on_train_epoch_end([{"loss": losses}])
        # Under mixed precision a few steps may overflow and be skipped.
        if not np.isfinite(losses).any() or not nn.utils.get_total_norm(list(self.network.parameters())).isfinite():
            raise DivergenceError(
                f"The training diverged in epoch {self.current_epoch}. Lower lr ({self.initial_lr:g})."
            )
        for callback in self.callbacks:
            callback.on_train_epoch_end(self)

    def on_epoch_end(self) -> None:
        for callback in self.callbacks:
            callback.on_epoch_end(self)
        super().on_epoch_end()

    def on_train_end(self) -> None:
        if self.global_rank == 0:
            self.progress.force_plot(self.output_folder)
        for callback in self.callbacks:
            callback.on_train_end(self)
        super().on_train_end()

    def close_loaders(self) -> None:
        super().close_loaders()
        self.release_cuda_graph()
