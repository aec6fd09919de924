"""What nnU-Net's W&B logger needs in a process that trains several models. The logger itself is nnU-Net's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from nnunet_meta.exceptions import UserError

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer

ENABLED_VARIABLE, MODE_VARIABLE = "nnUNet_wandb_enabled", "nnUNet_wandb_mode"


def check_wandb() -> None:
    """Raise now what would otherwise fail every final training, after the search."""
    value = os.environ.get(ENABLED_VARIABLE, "0")
    if value in ("0", "False", "false"):
        return
    if value not in ("1", "True", "true"):
        raise UserError(f"{ENABLED_VARIABLE} must be 0 or 1; got '{value}'.")
    if not find_spec("wandb"):
        raise UserError(f"{ENABLED_VARIABLE}={value} requires wandb: pip install 'nnunet-meta[wandb]'")
    import wandb

    is_online = os.environ.get(MODE_VARIABLE, "online") == "online"
    if is_online and not wandb.run and not wandb.login(prompt=False, verify=False):
        raise UserError(f"W&B is not logged in. Run 'wandb login', or set {MODE_VARIABLE}=offline.")


def finish_run(trainer: RecipeTrainer, exit_code: int = 0) -> None:
    """nnU-Net leaves its run open until the process exits, so the next training would log into it."""
    for logger in trainer.logger.loggers:
        logger.run.finish(exit_code)


@contextmanager
def finish_run_on_error(trainer: RecipeTrainer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        finish_run(trainer, exit_code=1)
        raise
