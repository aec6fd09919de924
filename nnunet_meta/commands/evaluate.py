"""`nnunet-meta evaluate`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.evaluation.evaluator import MaskSource, evaluate_masks
from nnunet_meta.evaluation.labels import LabelSelection
from nnunet_meta.evaluation.options import EvaluationOptions
from nnunet_meta.evaluation.results import EvaluationResult
from nnunet_meta.evaluation.scorer import DEFAULT_TOLERANCE_MM

__all__ = ["evaluate"]


def evaluate(
    reference: MaskSource,
    prediction: MaskSource,
    *,
    spacing: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    dataset: int | str | None = None,
    folds: Sequence[int] | None = None,
    metrics: Sequence[str] | str | None = None,
    labels: LabelSelection | None = None,
    only_predicted: bool = False,
    protocol: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE_MM,
    groups: Path | str | None = None,
    by: Sequence[str] | str = (),
    table: Path | str | None = None,
    csv: Path | str | None = None,
    overwrite: bool = False,
) -> EvaluationResult:
    """Score predicted masks against reference masks.

    Args:
        reference: A directory of masks, one 2D or 3D array of labels, or a mapping from case names to arrays.
        prediction: Masks of the same kind and case names. A model directory stands for its validation predictions.
        spacing: For arrays, the voxel size in mm along each axis of the reference, or a mapping from case names to
            such sizes. Without it, distances are in pixels.
        dataset: The ID of the dataset that defines labels and patients. By default, the directories' dataset, if any.
        folds: The folds of a model directory. By default, all.
        metrics: Metric names. By default, all, and `auc` only if probabilities were saved.
        labels: Replaces the dataset's labels, as in `{"whole": [1, 2], "ignore": 3}` or `["whole=1,2", "ignore=3"]`.
        only_predicted: Whether to exclude references that have no prediction, instead of failing.
        protocol: The challenge whose definitions to use: `wmh`, `brats`, `brats2023`, `brats2023-men` or
            `brats2023-met`.
        tolerance: The tolerance of the surface Dice `nsd`, in the unit of the distances.
        groups: A table, or a pattern over case names, that gives each case's patient.
        by: Keys for subgroups: what `convert` recorded, a column of `table`, or `size`. `age=40,60` sets limits.
        table: A table with a row for each case or patient.
        csv: A file for each case's scores.
        overwrite: Whether to replace `csv`.

    Returns:
        Each case's scores by label and metric, and their summary over patients. A single array's case is named `case`.

    Raises:
        UserError: If an option is invalid, or a mask is missing, corrupt, on another grid or has an unknown label.
    """
    options = EvaluationOptions.from_arguments(locals(), "evaluate")
    return evaluate_masks(reference, prediction, options)
