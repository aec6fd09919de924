"""The hooks that `RecipeTrainer` calls on its callbacks."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer


class Callback:
    """Every hook is optional. The trainer calls its callbacks in list order."""

    def select_training_cases(self, trainer: RecipeTrainer, cases: list[str]) -> list[str]:
        """Return `cases` without those that this callback holds out of the gradient steps."""
        return cases

    def on_train_start(self, trainer: RecipeTrainer) -> None:
        """Called before the first epoch of a full training, also a resumed one."""

    def on_train_epoch_start(self, trainer: RecipeTrainer) -> None:
        """Called before the steps of each epoch, in trials too."""

    def on_train_epoch_end(self, trainer: RecipeTrainer) -> None:
        """Called once the device has finished the steps of each epoch, in trials too."""

    def on_epoch_end(self, trainer: RecipeTrainer) -> None:
        """Called after each validated epoch, before its checkpoint."""

    def on_train_end(self, trainer: RecipeTrainer) -> None:
        """Called before the final checkpoint is written. It may change the weights."""

    def estimate_train_end_steps(self, trainer: RecipeTrainer) -> float:
        """The duration of `on_train_end` in training steps, which a time budget reserves."""
        return 0

    def on_progress(self) -> None:
        """Called before each step, checkpoint write and tuning trial."""

    def on_progress_saved(self) -> None:
        """Called after a resumable checkpoint is written."""

    def should_stop_early(self, trainer: RecipeTrainer) -> bool:
        """Whether to finish the training before the next epoch."""
        return False

    def should_interrupt(self) -> bool:
        """Whether to save a resumable checkpoint and raise `TrainingInterruptedError`."""
        return False
