"""The metrics of one label in one case. docs/evaluation.md defines them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.evaluation.dice import compute_dice
from nnunet_meta.evaluation.mask_pair import Mask, MaskPair
from nnunet_meta.evaluation.regions import label_components
from nnunet_meta.evaluation.results import Scores
from nnunet_meta.evaluation.surface_distance import Distances, compute_directed_distances, extract_face_boundary
from nnunet_meta.exceptions import build_unknown_name_error

OVERLAP_METRICS = ("dice", "iou", "precision", "recall", "specificity", "accuracy", "mcc")
DISTANCE_METRICS = ("hd", "hd95", "assd")
SURFACE_METRICS = (*DISTANCE_METRICS, "nsd")
LESION_METRICS = ("lesion_recall", "lesion_precision", "lesion_f1")
MASK_METRICS = (*OVERLAP_METRICS, *SURFACE_METRICS, "avd", *LESION_METRICS)
METRICS = (*MASK_METRICS, "auc")
LESIONWISE_METRICS = ("lesionwise_dice", "lesionwise_hd95")
ALL_METRICS = (*METRICS, *LESIONWISE_METRICS)
LOWER_IS_BETTER = frozenset({*DISTANCE_METRICS, "avd", "lesionwise_hd95"})

# Headers store spacings in single precision. A distance equal to the tolerance must still count as within it.
RELATIVE_EPSILON = 1e-6


def parse_metric_names(names: Iterable[str]) -> tuple[str, ...]:
    """Names are case-insensitive, and one string may contain several, separated by commas."""
    metrics = [part for name in names for part in name.lower().replace(",", " ").split()]
    for name in metrics or [""]:
        if name not in ALL_METRICS:
            raise build_unknown_name_error("metric", name, ALL_METRICS)
    return tuple(dict.fromkeys(metrics))


def score_true_negative(*, is_perfect: bool) -> Scores:
    """The scores of two empty masks. Unless `is_perfect`, only the metrics that count TN voxels are defined."""
    if is_perfect:
        return {metric: float(metric not in LOWER_IS_BETTER) for metric in ALL_METRICS} | {"auc": None}
    return dict.fromkeys(ALL_METRICS) | {"specificity": 1.0, "accuracy": 1.0}


def compute_overlap_metrics(overlap: int, reference_size: int, predicted_size: int, voxel_count: int) -> Scores:
    """All arguments are numbers of voxels."""
    union, negatives = reference_size + predicted_size - overlap, voxel_count - reference_size
    true_negatives = voxel_count - union
    mcc_numerator = overlap * voxel_count - reference_size * predicted_size
    mcc_denominator = math.sqrt(reference_size * predicted_size * negatives * (voxel_count - predicted_size))
    return {
        "dice": compute_dice(overlap, reference_size + predicted_size),
        "iou": overlap / union,
        "precision": overlap / max(predicted_size, 1),
        "recall": overlap / max(reference_size, 1),
        "specificity": true_negatives / negatives if negatives else 1.0,
        "accuracy": (overlap + true_negatives) / voxel_count,
        "mcc": mcc_numerator / mcc_denominator if mcc_denominator else float(overlap == union),
        "avd": 100 * abs(predicted_size - reference_size) / reference_size if reference_size else 100.0,
    }


def compute_boundary_metrics(
    pair: MaskPair,
    tolerance: float,
    *,
    extract_boundary: Callable[[Mask], Mask] = extract_face_boundary,
    pools_directions: bool = False,
) -> dict[str, float]:
    """With `pools_directions`, `hd95` is one percentile of both directions, instead of the larger of two."""
    boundaries = map(extract_boundary, (pair.reference, pair.prediction))
    directed = compute_directed_distances(boundaries, pair.spacing, pair.plane_indices)
    distances = np.concatenate(directed)
    return {
        "hd": float(distances.max()),
        "hd95": float(max(np.percentile(part, 95) for part in ([distances] if pools_directions else directed))),
        "assd": float(distances.mean()),
        "nsd": float(np.mean(is_within_tolerance(distances, tolerance))),
    }


def is_within_tolerance(distances: Distances, tolerance: float) -> Mask:
    return distances <= tolerance * (1 + RELATIVE_EPSILON)


def compute_lesion_metrics(reference: Mask, prediction: Mask) -> Scores:
    overlap = _find_run_starts(reference & prediction)

    def compute_hit_rate(mask: Mask) -> float:
        lesions, lesion_count = label_components(mask)
        return int(np.count_nonzero(np.bincount(lesions.ravel()[overlap]))) / lesion_count

    recall, precision = compute_hit_rate(reference), compute_hit_rate(prediction)
    f1 = 2 * recall * precision / (recall + precision) if overlap.size else 0.0
    return {"lesion_recall": recall, "lesion_precision": precision, "lesion_f1": f1}


def _find_run_starts(mask: Mask) -> NDArray[np.intp]:
    """The flat index of each run's first voxel. A run lies within one lesion, so that voxel stands for all of it."""
    is_start = mask.copy()
    np.greater(mask[..., 1:], mask[..., :-1], out=is_start[..., 1:])
    return np.flatnonzero(is_start)


def compute_auc(positives: NDArray[Any], negatives: NDArray[Any]) -> float | None:
    """The probability that a positive voxel scores higher than a negative one. Ties count half."""
    if not positives.size or not negatives.size:
        return None
    positives, negatives = np.sort(positives), np.sort(negatives)
    ranks = np.searchsorted(negatives, positives, "left").sum() + np.searchsorted(negatives, positives, "right").sum()
    return float(ranks / 2 / positives.size / negatives.size)
