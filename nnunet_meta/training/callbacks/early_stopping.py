"""Early stopping by whole-case Dice on patients held out of the fold's training cases."""

from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np
from torch import distributed

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.label_coverage import LabelCoverage
from nnunet_meta.data.patients import Patients
from nnunet_meta.data.splits import Fold, split_holdout
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.loading import read_weights
from nnunet_meta.nnunet_compat import BEST_CHECKPOINT, find_checkpoint
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.progress import ProgressLog
from nnunet_meta.utils.filesystem import JsonDict

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer

HOLDOUT_FRACTION = 0.15
MAX_SCORED_CASES = 50
UNSCORED = -1.0


def try_split_holdout(cases: list[str], patients: Patients | None, min_patient_count: int = 1) -> Fold | None:
    """A split whose `val` is the holdout, or None if no patient would remain for training."""
    if len(group_by_patient(cases, patients)) <= min_patient_count:
        return None
    return split_holdout(cases, patients, HOLDOUT_FRACTION, min_patient_count=min_patient_count)


def split_for_early_stopping(cases: list[str], patients: Patients | None, coverage: LabelCoverage) -> Fold:
    if (split := try_split_holdout(cases, patients)) is None:
        raise UserError("early_stopping needs two training patients, as one is held out. Remove that key.")
    return coverage.cover_labels(split, patients)


class EarlyStopping(Callback):
    """The scores are stored in `progress`, so checkpoints restore them."""

    def __init__(self, patience: int, progress: ProgressLog) -> None:
        self._patience, self._progress = patience, progress
        self._split: Fold | None = None
        self._best_weights: JsonDict | None = None

    @property
    def _scores(self) -> list[float]:
        scores = self._progress.get_series("stopping_dice")
        # Version 0.1.0 gave true negatives a Dice of 1, so its scores cannot be compared with later epochs.
        scores += [UNSCORED] * len(self._progress.my_fantastic_logging.pop("stopping_score", ()))
        return scores

    @property
    def best_epoch(self) -> int:
        return int(np.argmax(self._scores))

    @property
    def is_patience_exhausted(self) -> bool:
        has_score = max(self._scores, default=UNSCORED) > UNSCORED
        return has_score and len(self._scores) - 1 - self.best_epoch >= self._patience

    def record_score(self, score: float) -> bool:
        """Return whether `score` is the best so far."""
        self._scores.append(score)
        return self.best_epoch == len(self._scores) - 1

    def get_split(self, trainer: RecipeTrainer) -> Fold:
        """Computed on first use, as it reads masks."""
        if self._split is None:
            regions = LabelSchema.from_dataset_json(trainer.dataset_json, trainer.dataset.name).regions
            coverage = LabelCoverage(regions, lambda case: trainer.case_cache[case].mask[:])
            self._split = split_for_early_stopping(trainer.get_fold_split().train, trainer.patients, coverage)
        return self._split

    def select_training_cases(self, trainer: RecipeTrainer, cases: list[str]) -> list[str]:
        available_cases = set(cases)
        return [case for case in self.get_split(trainer).train if case in available_cases]

    def on_train_start(self, trainer: RecipeTrainer) -> None:
        # nnU-Net would select `checkpoint_best` on the validation fold.
        trainer.disable_pseudo_dice_checkpoints()
        if trainer.is_resumed and (path := find_checkpoint(trainer.output_folder, BEST_CHECKPOINT)):
            self._best_weights = read_weights(path)

    def on_epoch_end(self, trainer: RecipeTrainer) -> None:
        scores = [trainer.score_cases(self.get_split(trainer).val[:MAX_SCORED_CASES])]
        if trainer.is_ddp:
            distributed.broadcast_object_list(scores)
        trainer.print_to_log_file(f"Dice on the early-stopping patients: {scores[0].dice:.4f}")
        if self.record_score(scores[0].rank_value):
            self._best_weights = deepcopy(trainer.unwrapped_network.state_dict())
            trainer.save_best_checkpoint()

    def should_stop_early(self, trainer: RecipeTrainer) -> bool:
        if self.is_patience_exhausted:
            trainer.print_to_log_file(f"Stopping early: no improvement since epoch {self.best_epoch}.")
        return self.is_patience_exhausted

    def on_train_end(self, trainer: RecipeTrainer) -> None:
        if self._best_weights:
            trainer.unwrapped_network.load_state_dict(self._best_weights)
