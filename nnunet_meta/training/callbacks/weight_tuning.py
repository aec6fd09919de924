"""Tunes a few weights after the gradient steps, with the sampler of the trainer's method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, chain, count
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, distributed

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.evaluation.dice import average_patients, compute_patient_means
from nnunet_meta.evaluation.significance import MIN_GAIN_PATIENTS, has_gain, run_paired_test
from nnunet_meta.inference.sliding_window import list_tiles
from nnunet_meta.recipe.method import load_method
from nnunet_meta.samplers.optimize import maximize_objective
from nnunet_meta.training.callbacks.base import Callback
from nnunet_meta.training.callbacks.early_stopping import MAX_SCORED_CASES, try_split_holdout
from nnunet_meta.training.callbacks.heartbeat import TrainingInterruptedError
from nnunet_meta.training.validation import CasePredictor
from nnunet_meta.utils.filesystem import JsonDict, read_optional_json, write_json

if TYPE_CHECKING:
    from nnunet_meta.training.trainer import RecipeTrainer

TUNING_FILE, TUNING_FORMAT = "tuning.json", 2
# Of the training's compute, in which a gradient step costs about three forward passes.
COMPUTE_FRACTION, FORWARD_PASSES_PER_STEP = 0.1, 3
MIN_TRIALS, TARGET_TRIALS, MAX_TRIALS = 30, 60, 200
MIN_CASES = 4


class TunableOffset:
    """One offset in [-max_offset, max_offset], added in place to each of some scalar weights."""

    def __init__(self, weights: Sequence[Tensor], max_offset: float) -> None:
        self.max_offset = max_offset
        self._trained_values = [(weight.detach(), weight.item()) for weight in weights]

    def set_offset(self, offset: float) -> None:
        for weight, trained_value in self._trained_values:
            weight.fill_(trained_value + offset)


class WeightTuning(Callback, ABC):
    """The final checkpoint holds the tuned weights. A search's trials are not tuned."""

    @abstractmethod
    def create_offsets(self, trainer: RecipeTrainer) -> dict[str, TunableOffset]:
        """The parameters to tune, by name."""

    def create_case_predictor(self, trainer: RecipeTrainer) -> CasePredictor:
        """With mirroring, which shifts the optimal threshold."""
        return trainer.create_case_predictor(trainer.unwrapped_network)

    def select_training_cases(self, trainer: RecipeTrainer, cases: list[str]) -> list[str]:
        holdout_cases = set(_list_holdout_cases(trainer))
        return [case for case in cases if case not in holdout_cases]

    def on_train_end(self, trainer: RecipeTrainer) -> None:
        if holdout_cases := _list_holdout_cases(trainer):
            self.tune_weights(trainer, holdout_cases)
        else:
            trainer.print_to_log_file("Not tuning the weights: that needs four training patients, to hold out three.")

    def estimate_train_end_steps(self, trainer: RecipeTrainer) -> float:
        if not (holdout_cases := _list_holdout_cases(trainer)):
            return 0
        cases, check_cases = _split_check_cases(trainer, holdout_cases)
        cases, trial_count = _allocate_compute(trainer, cases, trainer.num_epochs)
        pass_count = sum(_count_passes(trainer, case) for case in cases) * trial_count
        pass_count += sum(_count_passes(trainer, case) for case in check_cases) * 2
        return pass_count / FORWARD_PASSES_PER_STEP / trainer.configuration_manager.batch_size

    def tune_weights(self, trainer: RecipeTrainer, holdout_cases: list[str]) -> None:
        """Optimize the offsets on half of the holdout patients. Keep them only if they also improve the other half."""
        cases, check_cases = _split_check_cases(trainer, holdout_cases)
        cases, trial_count = _allocate_compute(trainer, cases, trainer.current_epoch)
        offsets, sampler = self.create_offsets(trainer), load_method(str(trainer.method)).sampler
        trainer.print_to_log_file(
            f"Tuning {len(offsets)} weights by {sampler}: {trial_count} trials on {len(cases)} cases"
        )
        scores, trial_numbers, predict = _restore_scores(trainer), count(), self.create_case_predictor(trainer)
        record: JsonDict = {"format": TUNING_FORMAT, "sampler": sampler, "cases": cases, "dice": scores}

        def set_offsets(values: list[float]) -> None:
            for offset, value in zip(offsets.values(), values, strict=True):
                offset.set_offset(value)

        def score_offsets(values: list[float], scored_cases: list[str]) -> dict[str, float]:
            if trainer.should_interrupt():
                raise TrainingInterruptedError
            set_offsets(values)
            return _score_patients(trainer, scored_cases, predict)

        def run_trial(values: list[float]) -> float:
            if (number := next(trial_numbers)) == len(scores):
                scores.append(average_patients(score_offsets(values, cases)))
                _write_record(trainer, record)
            return scores[number]

        bounds, zeros = [(-offset.max_offset, offset.max_offset) for offset in offsets.values()], [0.0] * len(offsets)
        seed = trainer.recipe.seed or 0
        best = maximize_objective(run_trial, bounds, sampler=sampler, trial_count=trial_count, seed=seed)
        check = run_paired_test(score_offsets(best, check_cases), score_offsets(zeros, check_cases))
        set_offsets(best if (is_kept := has_gain(check)) else zeros)
        record |= {"offsets": dict(zip(offsets, best, strict=True)), "is_kept": is_kept}
        _write_record(trainer, record | {"check_cases": check_cases, "check": check.model_dump(mode="json")})
        trainer.print_to_log_file(
            f"Dice on the tuning patients: {scores[0]:.4f} as trained, {max(scores):.4f} tuned. On {check.patients} "
            f"others it changes by {check.difference:+.4f}, so the {'tuned' if is_kept else 'trained'} weights "
            "are kept."
        )


def _list_holdout_cases(trainer: RecipeTrainer) -> list[str]:
    split = try_split_holdout(trainer.get_fold_split().train, trainer.patients, MIN_GAIN_PATIENTS + 1)
    return split.val if split else []


def _split_check_cases(trainer: RecipeTrainer, holdout_cases: list[str]) -> tuple[list[str], list[str]]:
    """Return the cases to tune on, and those to check the result on."""
    checked = set(chain(*list(group_by_patient(holdout_cases, trainer.patients).values())[::2]))
    check_cases = [case for case in holdout_cases if case in checked][:MAX_SCORED_CASES]
    return [case for case in holdout_cases if case not in checked], check_cases


def _restore_scores(trainer: RecipeTrainer) -> list[float]:
    """The scores of an interrupted tuning. For equal weights and scores, the sampler proposes the same points."""
    path = Path(trainer.output_folder, TUNING_FILE)
    if trainer.has_stepped:
        path.unlink(missing_ok=True)
        trainer.save_latest_checkpoint()
        return []
    record = read_optional_json(path)
    # Format 1 gave true negatives a Dice of 1.
    return record["dice"] if record.get("format") == TUNING_FORMAT else []


def _write_record(trainer: RecipeTrainer, record: JsonDict) -> None:
    trainer.report_progress()
    if trainer.global_rank == 0:
        write_json(Path(trainer.output_folder, TUNING_FILE), record)


def _allocate_compute(trainer: RecipeTrainer, cases: list[str], epoch_count: int) -> tuple[list[str], int]:
    """The cases and the trial count that fit into `COMPUTE_FRACTION`, with costs in forward passes of one patch."""
    step_count = epoch_count * trainer.settings["iterations_per_epoch"]
    budget = COMPUTE_FRACTION * FORWARD_PASSES_PER_STEP * step_count * trainer.configuration_manager.batch_size
    costs = list(accumulate(_count_passes(trainer, case) for case in cases))
    case_count = min(len(cases), max(MIN_CASES, sum(cost * TARGET_TRIALS <= budget for cost in costs)))
    return cases[:case_count], min(MAX_TRIALS, max(MIN_TRIALS, int(budget / costs[case_count - 1])))


def _count_passes(trainer: RecipeTrainer, case: str) -> int:
    shape, patch = trainer.case_cache[case].image.shape[1:], trainer.configuration_manager.patch_size
    padded_shape = [*shape[: -len(patch)], *map(max, shape[-len(patch) :], patch, strict=True)]
    return len(list_tiles(padded_shape, patch, step_size=0.5)) * 2 ** len(trainer.recipe.mirror_axes or ())


def _score_patients(trainer: RecipeTrainer, cases: list[str], predict: CasePredictor) -> dict[str, float]:
    """Dice by patient. Each rank scores a part, and all return the whole result."""
    world_size = distributed.get_world_size() if trainer.is_ddp else 1
    local_cases = list(
        chain(*list(group_by_patient(cases, trainer.patients).values())[trainer.global_rank :: world_size])
    )
    local_dice = compute_patient_means(trainer.score_cases(local_cases, predict).case_dice, trainer.patients)
    dice_by_rank = [local_dice] * world_size
    if trainer.is_ddp:
        distributed.all_gather_object(dice_by_rank, local_dice)
    return {patient: dice for rank_dice in dice_by_rank for patient, dice in rank_dice.items()}
