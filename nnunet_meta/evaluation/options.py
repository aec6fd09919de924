"""The options of `evaluate` and `compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, field_validator

from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.evaluation.factors import has_size_key
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.evaluation.masks import get_probabilities_path
from nnunet_meta.evaluation.metrics import MASK_METRICS, METRICS, parse_metric_names
from nnunet_meta.evaluation.protocols import get_protocol
from nnunet_meta.evaluation.scorer import DEFAULT_TOLERANCE_MM, CaseScorer
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.signatures import has_csv_header
from nnunet_meta.utils.validation import StrictModel

DEFAULT_COMPARISON_METRIC = "dice"


class ScoringOptions(StrictModel):
    dataset: int | str | None = None
    folds: list[int] | None = None
    only_predicted: bool = False
    labels: dict[str, Any] | list[str | int] | None = None
    groups: str | Path | None = None
    metrics: tuple[str, ...] | None = None
    protocol: str | None = None
    tolerance: NonNegativeFloat = DEFAULT_TOLERANCE_MM
    by: tuple[str, ...] = ()
    table: Path | None = None
    csv: Path | None = None
    overwrite: bool = False

    @field_validator("metrics", mode="before")
    @classmethod
    def _parse_metrics(cls, names: Any) -> tuple[str, ...] | None:
        return None if names is None else parse_metric_names([names] if isinstance(names, str) else names)

    @field_validator("by", mode="before")
    @classmethod
    def _wrap_key(cls, keys: Any) -> Any:
        return [keys] if isinstance(keys, str) else keys

    def check_csv(self, command: str, first_columns: Sequence[str]) -> None:
        """`first_columns` identify a table that `command` wrote."""
        if self.csv:
            guard = OutputGuard(
                command,
                [self.groups, self.table],
                self.overwrite,
                lambda path: has_csv_header(path, *first_columns),
                "--csv",
            )
            guard.check_file(self.csv)

    def create_scorer(self, dataset_labels: LabelSchema, models: Sequence[PredictionSet] = ()) -> CaseScorer:
        """The default metrics include `auc` if `models` have saved probabilities."""
        paths = [get_probabilities_path(mask, case) for model in models for case, mask in model.masks.items()]
        missing = [str(path) for path in paths if not path.is_file()]
        protocol = get_protocol(self.protocol)
        metrics = self.metrics or (*protocol.extra_metrics, *(METRICS if len(missing) < len(paths) else MASK_METRICS))
        if "auc" in metrics and missing:
            raise UserError(
                f"auc needs every case's probabilities, and there is no {format_truncated_list(missing, 3)}. "
                "Predict with --save_probabilities, or pass --metrics without auc."
            )
        labels = dataset_labels.apply_selection(self.labels) if self.labels else dataset_labels
        return CaseScorer(protocol.adapt_labels(labels), protocol, metrics, self.tolerance, has_size_key(self.by))


class EvaluationOptions(ScoringOptions):
    spacing: tuple[PositiveFloat, ...] | dict[str, tuple[PositiveFloat, ...]] | None = None


class ComparisonOptions(ScoringOptions):
    metrics: tuple[str, ...] = (DEFAULT_COMPARISON_METRIC,)
    per_label: bool = False
    all_pairs: bool = False
    versus: list[list[str | Path]] = []
