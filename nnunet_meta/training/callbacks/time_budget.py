"""Ends a training at a deadline, by shortening or lengthening its epochs as the machine's speed changes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

from nnunet_meta.recipe.length import MIN_EPOCHS
from nnunet_meta.training.callbacks.base import Callback

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer

# The first epoch may compile and any epoch may stall, so the step time is a median over several.
MIN_TIMED_EPOCHS = 3
TIMING_WINDOW_EPOCHS = 5
# An epoch ends early once it has taken this multiple of its share of the remaining time.
MAX_EPOCH_OVERRUN = 1.25
# A shorter training would meet the deadline with a useless model.
MAX_RESERVED_FRACTION = 0.75


@dataclass
class TimeBudget(Callback):
    deadline: float
    """A value of `clock`."""
    reserved_steps: float
    """Other work that is due by the deadline. It is counted in this training's steps, as it slows down equally."""
    max_epoch_factor: float = 1
    """Above 1, epochs grow to use the time that is left. Their `skipped_steps` are then negative."""
    min_reserved_seconds: float = 0
    """A lower bound on the time for `reserved_steps`."""
    clock: Callable[[], float] = time.monotonic
    dropped_steps: int = field(default=0, init=False)
    """The planned steps of the epochs that never started."""

    def __post_init__(self) -> None:
        self._max_reserved_seconds = max(0, MAX_RESERVED_FRACTION * (self.deadline - self.clock()))
        self._step_seconds: list[float] = []
        # Validation and checkpoints. As a part of the step time, they would make short epochs look like a slowdown.
        self._overhead_seconds: list[float] = []
        self._trainer: RecipeTrainer | None = None
        self._epoch_start_time = self._steps_end_time = self._epoch_timeout = 0.0
        self._first_step_time = math.inf

    def on_train_start(self, trainer: RecipeTrainer) -> None:
        self.reserved_steps += sum(callback.estimate_train_end_steps(trainer) for callback in trainer.callbacks)

    def on_train_epoch_start(self, trainer: RecipeTrainer) -> None:
        """Divide the remaining time between all remaining epochs, so that the learning rate schedule completes."""
        now, planned_steps = self.clock(), trainer.settings["iterations_per_epoch"]
        if self._trainer:
            self._overhead_seconds.append(now - self._steps_end_time)
        epoch_seconds = self._compute_remaining_seconds() / (trainer.num_epochs - trainer.current_epoch)
        self._trainer, self._epoch_start_time, self._epoch_timeout = trainer, now, MAX_EPOCH_OVERRUN * epoch_seconds
        step_count = planned_steps
        if step_seconds := self._estimate_step_seconds():
            affordable_steps = (epoch_seconds - median(self._overhead_seconds[-TIMING_WINDOW_EPOCHS:])) / step_seconds
            step_count = max(1, int(min(self.max_epoch_factor * planned_steps, affordable_steps)))
        trainer.progress.get_series("skipped_steps").append(0)
        _set_epoch_steps(trainer, step_count)

    def on_train_epoch_end(self, trainer: RecipeTrainer) -> None:
        self._steps_end_time = self.clock()
        self._step_seconds.append((self._steps_end_time - self._epoch_start_time) / trainer.num_iterations_per_epoch)

    def on_progress(self) -> None:
        if (trainer := self._trainer) and trainer.step_index:
            now = self.clock()
            # The first step may compile, and the warm-up that follows must not be skipped for it.
            self._first_step_time = min(now, self._first_step_time)
            if now > max(self._epoch_start_time, self._first_step_time) + self._epoch_timeout:
                _set_epoch_steps(trainer, trainer.step_index + 1)

    def should_stop_early(self, trainer: RecipeTrainer) -> bool:
        """True only if epochs of a single step are still too slow."""
        if trainer.current_epoch >= MIN_EPOCHS and self._compute_remaining_seconds() < 0:
            self.dropped_steps = (trainer.num_epochs - trainer.current_epoch) * trainer.settings["iterations_per_epoch"]
        return self.dropped_steps > 0

    def _estimate_step_seconds(self) -> float:
        """Return 0 until enough epochs are timed. Two slow epochs in a row count as a lasting slowdown."""
        if len(self._step_seconds) < MIN_TIMED_EPOCHS:
            return 0
        return max(median(self._step_seconds[-TIMING_WINDOW_EPOCHS:]), min(self._step_seconds[-2:]))

    def _compute_remaining_seconds(self) -> float:
        reserved_seconds = max(self.reserved_steps * self._estimate_step_seconds(), self.min_reserved_seconds)
        return self.deadline - min(reserved_seconds, self._max_reserved_seconds) - self.clock()


def _set_epoch_steps(trainer: RecipeTrainer, step_count: int) -> None:
    planned_steps, validation_steps = (trainer.settings[f"{prefix}iterations_per_epoch"] for prefix in ("", "val_"))
    trainer.num_iterations_per_epoch = step_count
    trainer.num_val_iterations_per_epoch = math.ceil(validation_steps * min(1, step_count / planned_steps))
    trainer.progress.get_series("skipped_steps")[-1] = planned_steps - step_count
