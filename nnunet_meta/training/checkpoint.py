"""Saves a training every few minutes and on request, if necessary in the middle of an epoch."""

import math
import time
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_meta.nnunet_compat import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    LATEST_CHECKPOINT,
    cache_state_dict,
    get_checkpoint_stem,
    restrict_checkpoint_loading,
    write_checkpoint_durably,
)
from nnunet_meta.recipe.network import RecipeNetwork
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.progress import ProgressLog
from nnunet_meta.utils.filesystem import JsonDict, write_durably

CHECKPOINT_INTERVAL_SECONDS = 120
# Longer, because only a checkpoint between epochs reproduces the random state.
MID_EPOCH_CHECKPOINT_INTERVAL_SECONDS = 180
STEP_INDEX_KEY = "steps_of_unfinished_epoch"


class CheckpointMixin(nnUNetTrainer):
    """A full training writes nnU-Net's checkpoints. A trial writes one smaller state file."""

    recipe: Recipe
    progress: ProgressLog
    callbacks: list[Callback]
    unwrapped_network: RecipeNetwork
    current_epoch: int
    _best_ema: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_trial = False
        self.trial_state_path: Path | None = None
        self.is_resumed = False
        self.has_stepped = False
        """Whether this process has changed the weights."""
        self.step_index = 0
        """The number of completed steps in `current_epoch`."""
        self._last_save_time = time.monotonic()

    def report_progress(self) -> None:
        for callback in self.callbacks:
            callback.on_progress()

    def save_progress(self, *, force: bool = False) -> None:
        """Write a resumable checkpoint between two steps, if one is due."""
        interval = MID_EPOCH_CHECKPOINT_INTERVAL_SECONDS if self.step_index else CHECKPOINT_INTERVAL_SECONDS
        if not self.has_stepped or not (force or self._is_checkpoint_due(interval)):
            return
        if not self.is_trial:
            self.save_latest_checkpoint()
        elif self.trial_state_path:
            self.save_trial_state(self.trial_state_path)

    def _is_checkpoint_due(self, interval_seconds: float) -> bool:
        return time.monotonic() - self._last_save_time > interval_seconds

    def _record_progress_saved(self) -> None:
        self._last_save_time = time.monotonic()
        for callback in self.callbacks:
            callback.on_progress_saved()

    def on_epoch_end(self) -> None:
        self.save_every = 1 if self._is_checkpoint_due(CHECKPOINT_INTERVAL_SECONDS) else 50
        super().on_epoch_end()

    def save_latest_checkpoint(self) -> None:
        """It resumes at `step_index` of `current_epoch`, whereas nnU-Net's would resume at the next epoch."""
        self.progress.get_series(STEP_INDEX_KEY).append(self.step_index)
        self.current_epoch -= 1
        try:
            self.save_checkpoint(str(Path(self.output_folder, LATEST_CHECKPOINT)))
        finally:
            self.current_epoch += 1
            del self.progress.my_fantastic_logging[STEP_INDEX_KEY]

    def save_best_checkpoint(self) -> None:
        """For the end of an epoch. `checkpoint_latest` follows at once, so its scores never predate these weights."""
        self._last_save_time = -math.inf
        self.logger.log("epoch_end_timestamps", time.time(), self.current_epoch)
        self.save_checkpoint(str(Path(self.output_folder, BEST_CHECKPOINT)))

    def save_checkpoint(self, filename: str) -> None:
        self.report_progress()
        write_checkpoint_durably(super().save_checkpoint, Path(filename))
        if get_checkpoint_stem(filename) == LATEST_CHECKPOINT:
            self._record_progress_saved()

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        self.is_resumed = True
        if not self.was_initialized:
            self.initialize()
        with cache_state_dict(self.network), restrict_checkpoint_loading(filename_or_checkpoint):
            super().load_checkpoint(filename_or_checkpoint)
        (self.step_index,) = self.progress.my_fantastic_logging.pop(STEP_INDEX_KEY, [0])
        for series in self.progress.my_fantastic_logging.values():
            del series[self.current_epoch :]

    def save_trial_state(self, path: Path, *, finished: bool = False) -> None:
        position, step_count = (self.current_epoch, self.step_index), self.current_epoch * self.num_iterations_per_epoch
        state = {name: component.state_dict() for name, component in self._get_stateful_components().items()}
        # Through memory, as torch would report a full disk as a RuntimeError.
        torch.save(state | {"steps": step_count, "position": position}, content := BytesIO())
        self.report_progress()
        write_durably(path, content.getbuffer())
        if not finished:
            self._record_progress_saved()

    def load_trial_state(self, path: Path) -> JsonDict:
        """Restore the weights and the optimizer. The caller sets the position from the returned state."""
        state = torch.load(path, map_location=self.device)
        # Dropout layers shift the names of later tensors, but not their order.
        state["network"] = dict(zip(self.unwrapped_network.state_dict(), state["network"].values(), strict=True))
        for name, component in self._get_stateful_components().items():
            if name in state:
                component.load_state_dict(state[name])
        return state

    def continue_from(self, path: Path) -> None:
        """Start a full training at the epoch at which a trial, or a shorter full training, stopped."""
        if get_checkpoint_stem(str(path)) == FINAL_CHECKPOINT:
            self.load_checkpoint(str(path))
            # So that this training writes a best checkpoint of its own.
            self._best_ema = None
            return
        self.initialize()
        self.current_epoch, _ = self.load_trial_state(path)["position"]
        self.progress.skip_epochs(self.current_epoch)

    def _get_stateful_components(self) -> dict[str, Any]:
        components = {"network": self.unwrapped_network, "optimizer": self.optimizer, "scaler": self.grad_scaler}
        return {name: component for name, component in components.items() if component is not None}
