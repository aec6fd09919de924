"""Predicts and scores whole preprocessed cases, during or after a training."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import nn

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.dice import (
    average_by_patient,
    average_defined,
    build_region_mask,
    compute_case_dice,
    compute_dice,
    get_scored_labels,
)
from nnunet_meta.inference.prediction_export import export_predictions
from nnunet_meta.inference.predictor import BatchedPredictor
from nnunet_meta.recipe.network import RecipeNetwork
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict

TIE_BREAK_WEIGHT = 1e-3

type CasePredictor = Callable[[str], torch.Tensor]
"""Maps a case name to its logits."""


class ValidationScore(NamedTuple):
    dice: float
    soft_dice: float
    case_dice: dict[str, float]

    @property
    def rank_value(self) -> float:
        """Dice stays at 0 early in a training. The soft Dice breaks such ties."""
        return self.dice + TIE_BREAK_WEIGHT * self.soft_dice


def compute_validation_score(
    predict: CasePredictor,
    labels: LabelManager,
    case_cache: CaseCache,
    cases: Sequence[str],
    patients: Patients | None,
    true_negative_dice: float | None = None,
) -> ValidationScore:
    hard_dice, soft_dice = {}, {}
    for name in cases:
        logits = predict(name).float().cpu()
        if not logits.isfinite().all():
            return ValidationScore(0, 0, dict.fromkeys(cases, 0.0))
        reference = case_cache[name].mask[:][0]
        hard_dice[name] = compute_case_dice(
            reference, labels.convert_logits_to_segmentation(logits).numpy(), labels, true_negative_dice
        )
        probabilities = labels.apply_inference_nonlin(logits)
        foreground = probabilities if labels.has_regions else probabilities[1:]
        mask = torch.from_numpy(reference)
        if labels.has_ignore_label:
            foreground *= mask != labels.ignore_label
        regions = (build_region_mask(mask, label) for label in get_scored_labels(labels))
        # Probabilities are rarely exactly 0, so every label that the reference lacks would be a false positive.
        soft_dice[name] = average_defined(
            compute_dice(float(prediction[region].sum()), float(prediction.sum() + region.sum()), true_negative_dice)
            for prediction, region in zip(foreground, regions, strict=True)
            if true_negative_dice is not None or region.any()
        )
    return ValidationScore(average_by_patient(hard_dice, patients), average_by_patient(soft_dice, patients), hard_dice)


class _OpaqueModule(nn.Module):
    """Hides the layers, which nnU-Net traverses for each case. In a deep network that costs a forward pass."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.forward = network.eval().__call__


class ValidationMixin(nnUNetTrainer):
    dataset: Dataset
    patients: Patients | None
    case_cache: CaseCache
    unwrapped_network: RecipeNetwork

    def create_predictor(self, network: nn.Module, *, use_mirroring: bool) -> BatchedPredictor:
        predictor = BatchedPredictor(self.device, use_mirroring=use_mirroring)
        with override_environment(nnUNet_compile="false"):
            predictor.manual_initialization(
                _OpaqueModule(network),
                self.plans_manager,
                self.configuration_manager,
                None,
                self.dataset_json,
                type(self).__name__,
                self.inference_allowed_mirroring_axes,
            )
        return predictor

    def create_case_predictor(self, network: nn.Module, *, use_mirroring: bool = True) -> CasePredictor:
        predict = self.create_predictor(network, use_mirroring=use_mirroring).predict_sliding_window_return_logits
        return lambda name: predict(self.case_cache[name].build_network_input(self.label_manager))

    def score_cases(
        self, cases: list[str], predict: CasePredictor | None = None, true_negative_dice: float | None = None
    ) -> ValidationScore:
        """Mean Dice by patient on whole cases. `predict` defaults to the network without mirroring."""
        self.case_cache.preload_cases(cases)
        self.set_deep_supervision_enabled(False)
        predict = predict or self.create_case_predictor(self.unwrapped_network, use_mirroring=False)
        score = compute_validation_score(
            predict, self.label_manager, self.case_cache, cases, self.patients, true_negative_dice
        )
        self.set_deep_supervision_enabled(True)
        return score

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if self.is_ddp or self.configuration_manager.next_stage_names:
            super().perform_actual_validation(save_probabilities)
            return
        self.set_deep_supervision_enabled(False)
        predictor = self.create_predictor(self.unwrapped_network, use_mirroring=True)
        names, suffix = self.do_split()[1], self.dataset_json["file_ending"]

        def predict_cases() -> Iterator[tuple[str, torch.Tensor, JsonDict]]:
            for name in names:
                self.print_to_log_file(f"predicting {name}")
                case = self.case_cache[name]
                logits = predictor.predict_sliding_window_return_logits(case.build_network_input(self.label_manager))
                yield name, logits, case.properties

        references = {name: self.dataset.reference_directory / (name + suffix) for name in names}
        output_directory = FoldDirectory(Path(self.output_folder)).validation_directory
        summary = export_predictions(
            predictor, predict_cases(), references, output_directory, save_probabilities=save_probabilities
        )
        self.set_deep_supervision_enabled(True)
        for label, metrics in summary["mean"].items():
            self.logger.log_summary(f"final_val/class_{label}_dice", metrics["Dice"])
        self.logger.log_summary("final_val/foreground_dice", summary["foreground_mean"]["Dice"])
        self.print_to_log_file("Mean Validation Dice: ", summary["foreground_mean"]["Dice"])
