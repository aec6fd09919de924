"""Dice of one case, and its mean by patient. NaN is an undefined score, which no mean includes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.patients import Patients

if TYPE_CHECKING:
    from nnunetv2.utilities.label_handling.label_handling import LabelManager
    from torch import Tensor


def get_scored_labels(labels: LabelManager) -> list[Any]:
    return labels.foreground_regions if labels.has_regions else labels.foreground_labels


def build_region_mask[Voxels: (NDArray[Any], Tensor)](voxels: Voxels, values: int | Sequence[int]) -> Voxels:
    """For an array or a tensor. nnU-Net's equivalent would import torch."""
    first, *others = np.atleast_1d(values).tolist()
    mask = voxels == first
    for value in others:
        mask |= voxels == value
    return mask


def compute_dice(overlap: float, total: float, true_negative_dice: float | None = None) -> float:
    """NaN for two empty masks, as in nnU-Net, unless `true_negative_dice` is given."""
    if total:
        return float(2 * overlap / total)
    return math.nan if true_negative_dice is None else true_negative_dice


def average_defined(scores: Iterable[float]) -> float:
    """The mean of the scores that are not NaN, or NaN if there are none."""
    return fmean([score for score in scores if not math.isnan(score)] or [math.nan])


def compute_case_dice(
    reference: NDArray[Any], prediction: NDArray[Any], labels: LabelManager, true_negative_dice: float | None = None
) -> float:
    """The mean over the foreground labels or regions in either mask, excluding voxels with the ignore label."""
    if labels.has_ignore_label:
        annotated = reference != labels.ignore_label
        reference, prediction = reference[annotated], prediction[annotated]
    scores = []
    for label in get_scored_labels(labels):
        expected, predicted = build_region_mask(reference, label), build_region_mask(prediction, label)
        scores.append(
            compute_dice(int((expected & predicted).sum()), int(expected.sum() + predicted.sum()), true_negative_dice)
        )
    return average_defined(scores)


def compute_patient_means(scores: Mapping[str, float], patients: Patients | None) -> dict[str, float]:
    """Omits patients without a defined score."""
    groups = group_by_patient((case for case, score in scores.items() if not math.isnan(score)), patients)
    return {patient: fmean(scores[case] for case in cases) for patient, cases in groups.items()}


def average_patients(patient_scores: Mapping[str, float]) -> float:
    """0 if no patient has a score, so that an empty prediction never ranks above another."""
    return fmean(patient_scores.values()) if patient_scores else 0.0


def average_by_patient(scores: Mapping[str, float], patients: Patients | None) -> float:
    return average_patients(compute_patient_means(scores, patients))
