"""Scores every label of one case."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation import metrics
from nnunet_meta.evaluation.dice import build_region_mask
from nnunet_meta.evaluation.labels import LabelSchema, LabelValues, build_singleton_regions
from nnunet_meta.evaluation.lesionwise import compute_lesionwise_metrics
from nnunet_meta.evaluation.mask_pair import MaskPair
from nnunet_meta.evaluation.masks import (
    convert_to_integers,
    get_probabilities_path,
    read_mask_pair,
    read_probabilities,
)
from nnunet_meta.evaluation.protocols import ChallengeProtocol
from nnunet_meta.evaluation.regions import compute_crop, find_bounding_boxes
from nnunet_meta.evaluation.results import Scores
from nnunet_meta.exceptions import UserError, describe_memory_error
from nnunet_meta.io.orientation import RAS
from nnunet_meta.nnunet_compat import is_reorienting_reader
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_TOLERANCE_MM = 1.0
MAX_LABEL_COUNT = 1000
# The voxels whose probabilities are checked to sum to 1. A prime avoids sampling the same column of every row.
SOFTMAX_CHECK_STRIDE = 97


class CaseScores(NamedTuple):
    scores: dict[str, Scores]
    """By label."""
    reference_values: frozenset[int]
    predicted_values: frozenset[int]
    is_in_pixels: bool = False
    reference_sizes: Mapping[int, float] = {}
    """The volume or area of each value, if the scorer measures sizes."""
    dimension_count: int = 3

    @property
    def size_unit(self) -> str:
        return "pixels" if self.is_in_pixels else "mm³" if self.dimension_count == 3 else "mm²"


@dataclass(frozen=True)
class CaseScorer:
    labels: LabelSchema = field(default_factory=LabelSchema)
    protocol: ChallengeProtocol = field(default_factory=ChallengeProtocol)
    metrics: tuple[str, ...] = metrics.MASK_METRICS
    tolerance: float = DEFAULT_TOLERANCE_MM
    measures_sizes: bool = False

    def __post_init__(self) -> None:
        self.protocol.check_metrics(self.metrics)

    def score_files(self, case: str, reference_path: Path, prediction_path: Path) -> CaseScores:
        try:
            reference, prediction = read_mask_pair(reference_path, prediction_path, self.labels)
            probabilities = None
            if "auc" in self.metrics:
                path = get_probabilities_path(prediction_path, case)
                orientation = RAS if self.labels.is_reoriented else prediction.file_orientation
                probabilities = read_probabilities(path, reference, orientation)
            scores = self.score_arrays(reference.voxels, prediction.voxels, reference.spacing, probabilities)
        except UserError as error:
            raise UserError(f"Case {case} of {prediction_path.parent}: {error}") from None
        except MemoryError as error:
            raise UserError(
                f"Case {case} of {prediction_path.parent}: {describe_memory_error(error)} Each core holds one case, so "
                "allow more memory or fewer cores, as with 'taskset -c 0'."
            ) from None
        return scores._replace(is_in_pixels=reference.is_in_pixels)

    def score_arrays(
        self,
        reference: NDArray[Any],
        prediction: NDArray[Any],
        spacing: tuple[float, ...],
        probabilities: NDArray[Any] | None = None,
    ) -> CaseScores:
        """`reference` and `prediction` are 2D or 3D label maps of one shape."""
        if self.protocol.lesion_criteria and reference.ndim != 3:
            raise UserError(f"--protocol {self.protocol.name} needs 3D masks; got the shape {reference.shape}.")
        if self.protocol.binarizes_predictions:
            prediction = prediction >= 0.5
        reference = unmasked_reference = convert_to_integers(reference, "reference")
        prediction, voxel_count = convert_to_integers(prediction, "prediction"), reference.size
        if self.labels.ignore is not None:
            annotated = reference != self.labels.ignore
            reference, prediction = reference * annotated, prediction * annotated
            voxel_count = int(np.count_nonzero(annotated))
        boxes_by_mask = find_bounding_boxes(reference), find_bounding_boxes(prediction)
        reference_values, predicted_values = map(frozenset, boxes_by_mask)
        self._check_values(reference_values, "reference")
        self._check_values(predicted_values, "prediction")

        empty_distance = self.protocol.empty_mask_distance or math.hypot(*np.multiply(reference.shape, spacing))
        regions = self.labels.regions or build_singleton_regions(reference_values | predicted_values)
        scores_by_label = {}
        for label, values in regions.items():
            scores = self.score_true_negative()
            if region_boxes := [boxes[value] for boxes in boxes_by_mask for value in values if value in boxes]:
                crop = compute_crop(region_boxes)
                pair = MaskPair.from_label_maps(reference[crop], prediction[crop], values, tuple(spacing))
                scores |= self._compute_metrics(pair, voxel_count, empty_distance)
            if probabilities is not None:
                scores["auc"] = self._compute_auc(unmasked_reference, probabilities, values)
            scores_by_label[label] = {metric: scores[metric] for metric in self.metrics}
        sizes = {
            value: math.prod(spacing) * int(np.count_nonzero(reference[compute_crop([box])] == value))
            for value, box in (boxes_by_mask[0].items() if self.measures_sizes else ())
        }
        return CaseScores(
            scores_by_label, reference_values, predicted_values, reference_sizes=sizes, dimension_count=reference.ndim
        )

    def score_true_negative(self) -> Scores:
        scores = metrics.score_true_negative(is_perfect=self.protocol.rewards_true_negatives)
        return {metric: scores[metric] for metric in self.metrics}

    def adapt_to_reader(self, plans: JsonDict) -> CaseScorer:
        """The reader in a model's `plans` sets the axis order of its saved probabilities."""
        if not (reader := plans.get("image_reader_writer")):
            return self
        return replace(self, labels=replace(self.labels, is_reoriented=is_reorienting_reader(reader)))

    def _check_values(self, values: frozenset[int], role: str) -> None:
        if (count := len(values)) > MAX_LABEL_COUNT:
            raise UserError(f"the {role} has {count} distinct values, over the limit of {MAX_LABEL_COUNT} for a mask.")
        allowed = self.labels.allowed
        if allowed is not None and (unknown := values - allowed):
            raise UserError(
                f"the {role} contains the value {min(unknown)}, and {self.labels.source} has {sorted(allowed)}. "
                + self.protocol.label_hint
            )
        if min(values, default=0) < 0:
            raise UserError(f"the {role} contains the value {min(values)}, and labels must not be negative.")

    def _compute_metrics(self, pair: MaskPair, voxel_count: int, empty_distance: float) -> Scores:
        reference, prediction = pair.reference, pair.prediction
        overlap, reference_size, predicted_size = (
            int(np.count_nonzero(mask)) for mask in (reference & prediction, reference, prediction)
        )
        scores = metrics.compute_overlap_metrics(overlap, reference_size, predicted_size, voxel_count)
        if self.protocol.lesion_criteria and set(self.metrics).intersection(metrics.LESIONWISE_METRICS):
            scores |= compute_lesionwise_metrics(pair, self.protocol.lesion_criteria)
        if not reference_size or not predicted_size:
            scores |= dict.fromkeys(metrics.DISTANCE_METRICS, empty_distance)
            scores |= dict.fromkeys(("nsd", *metrics.LESION_METRICS), 0.0)
            return scores if reference_size else scores | {"lesion_recall": self.protocol.empty_reference_recall}
        if set(self.metrics).intersection(metrics.SURFACE_METRICS):
            scores |= self.protocol.compute_surface_metrics(pair, self.tolerance)
        if set(self.metrics).intersection(metrics.LESION_METRICS):
            scores |= metrics.compute_lesion_metrics(reference, prediction)
        return scores

    def _compute_auc(self, reference: NDArray[Any], probabilities: NDArray[Any], values: LabelValues) -> float | None:
        channels = self.labels.channels
        if channels and values not in channels:
            return None
        indices = [channels.index(values)] if channels else list(values)
        sample = probabilities.reshape(len(probabilities), -1)[:, ::SOFTMAX_CHECK_STRIDE]
        if max(indices) >= len(probabilities) or not (channels or np.allclose(sample.sum(axis=0), 1, atol=0.02)):
            raise UserError(
                f"its {len(probabilities)} probability channels do not match the labels. "
                "Pass the model's dataset with -d, or --metrics without auc."
            )
        probability, positive = probabilities[indices].sum(axis=0), build_region_mask(reference, values)
        negative = ~positive if self.labels.ignore is None else ~positive & (reference != self.labels.ignore)
        return metrics.compute_auc(probability[positive], probability[negative])
