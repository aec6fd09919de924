"""Applies the recipe's `phases`."""

from typing import TYPE_CHECKING

from torch import nn

from nnunet_meta.training.callbacks.base import Callback

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer


class PhaseSchedule(Callback):
    def on_train_epoch_start(self, trainer: RecipeTrainer) -> None:
        settings = trainer.recipe.get_epoch_settings(trainer.current_epoch)
        if settings != trainer.settings:
            trainer.release_cuda_graph()
            # In place, as the learning rate schedule shares this dictionary.
            trainer.settings.clear()
            trainer.settings.update(settings)
            trainer.oversample_foreground_percent = settings["oversampling"]
        # Unconditional, as a loaded optimizer state has its own decay, and a new network the highest dropout rate.
        for group in trainer.optimizer.param_groups:
            group["weight_decay"] = settings["weight_decay"]
        for module in trainer.network.modules() if trainer.recipe.list_values("dropout") else ():
            if isinstance(module, nn.Dropout | nn.Dropout2d | nn.Dropout3d):
                module.p = settings.get("dropout", 0.0)
