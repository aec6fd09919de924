"""`nnunet-meta compare`."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_meta.evaluation.comparison import compare_models
from nnunet_meta.evaluation.labels import LabelSelection
from nnunet_meta.evaluation.options import DEFAULT_COMPARISON_METRIC, ComparisonOptions
from nnunet_meta.evaluation.results import ComparisonResult
from nnunet_meta.evaluation.scorer import DEFAULT_TOLERANCE_MM

__all__ = ["compare"]


def compare(
    folders: Sequence[Path | str],
    reference: Path | str | None = None,
    *,
    versus: Sequence[Sequence[Path | str]] | None = None,
    per_label: bool = False,
    all_pairs: bool = False,
    dataset: int | str | None = None,
    folds: Sequence[int] | None = None,
    metrics: Sequence[str] | str = DEFAULT_COMPARISON_METRIC,
    labels: LabelSelection | None = None,
    only_predicted: bool = False,
    protocol: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE_MM,
    groups: Path | str | None = None,
    by: Sequence[str] | str = (),
    table: Path | str | None = None,
    csv: Path | str | None = None,
    overwrite: bool = False,
) -> ComparisonResult:
    """Test the differences between models, paired by patient.

    Args:
        folders: Two or more prediction or model directories with the same cases. The first is the baseline.
            With `versus`, all are runs of the baseline.
        reference: A directory of reference masks. By default, the dataset's.
        versus: For each further recipe, the directories of its runs, which differ in their seed. Intervals then
            cover seeds as well as patients.
        per_label: Whether to test each label, instead of the mean over labels.
        all_pairs: Whether to test every pair of models, instead of each model against the baseline.
        dataset: The ID of the dataset that defines labels and patients. By default, the directories' dataset, if any.
        folds: The folds of the model directories. By default, all.
        metrics: Metric names.
        labels: Replaces the dataset's labels, as in `{"whole": [1, 2], "ignore": 3}` or `["whole=1,2", "ignore=3"]`.
        only_predicted: Whether to exclude references that have no prediction, instead of failing.
        protocol: The challenge whose definitions to use: `wmh`, `brats`, `brats2023`, `brats2023-men` or
            `brats2023-met`.
        tolerance: The tolerance of the surface Dice `nsd`, in the unit of the distances.
        groups: A table, or a pattern over case names, that gives each case's patient.
        by: Keys for subgroups: what `convert` recorded, a column of `table`, or `size`. `age=40,60` sets limits.
        table: A table with a row for each case or patient.
        csv: A file for the comparisons.
        overwrite: Whether to replace `csv`.

    Returns:
        Under `comparisons`, the difference, interval, p-values and verdict for each pair, metric and label.

    Raises:
        UserError: If an option is invalid, the models' cases differ, or a mask cannot be scored.
    """
    options = ComparisonOptions.from_arguments(locals(), "compare")
    return compare_models(folders, reference, options)
