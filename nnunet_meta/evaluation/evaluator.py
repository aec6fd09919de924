"""Scores one model's predictions, from files or from arrays."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nnunet_meta.evaluation.aggregation import CohortScores, collect_scores, score_cases
from nnunet_meta.evaluation.discovery import DatasetContext, PredictionSet, require_masks
from nnunet_meta.evaluation.factors import Factor, read_factors
from nnunet_meta.evaluation.masks import LabelMap
from nnunet_meta.evaluation.options import EvaluationOptions
from nnunet_meta.evaluation.results import EvaluationResult, ExcludedCases
from nnunet_meta.evaluation.scorer import CaseScores
from nnunet_meta.evaluation.subgroups import summarize_subgroups
from nnunet_meta.evaluation.tables import Row, write_csv
from nnunet_meta.exceptions import UserError

Arrays = Mapping[str, NDArray[Any]]
MaskSource = Path | str | NDArray[Any] | Arrays
SINGLE_CASE_NAME = "case"


def evaluate_masks(reference: MaskSource, prediction: MaskSource, options: EvaluationOptions) -> EvaluationResult:
    options.check_csv("evaluate", ("case", "patient", "label"))
    if isinstance(reference, str | Path) and isinstance(prediction, str | Path):
        scores, excluded_cases, factors = _score_directories(Path(reference).expanduser(), Path(prediction), options)
    else:
        arrays = _index_by_case(reference, "reference"), _index_by_case(prediction, "prediction")
        scores, excluded_cases, factors = _score_arrays(*arrays, options)
    result = scores.to_result(excluded_cases)
    if factors:
        # All metrics would be a family so large that the correction leaves no power.
        result["subgroups"] = summarize_subgroups(scores, factors, options.metrics or scores.scorer.metrics[:1])
    if options.csv:
        write_csv(options.csv, _add_group_columns(scores, factors))
    return result


def _add_group_columns(scores: CohortScores, factors: Sequence[Factor]) -> list[Row]:
    columns: dict[object, dict[str, str]] = {case: {} for case in scores.cases}
    for factor in factors:
        for group, cases in factor.get_subgroups(scores).items():
            for case in cases:
                columns[case][f"by_{factor.name}"] = group
    return [{**row, **columns[row["case"]]} for row in scores.to_rows()]


def _score_directories(
    reference_directory: Path, prediction_directory: Path, options: EvaluationOptions
) -> tuple[CohortScores, ExcludedCases, list[Factor]]:
    if options.spacing is not None:
        raise UserError("spacing applies only to arrays. A file's spacing is read from its header.")
    references = require_masks(reference_directory)
    model = PredictionSet.from_directory(prediction_directory, options.folds)
    context = DatasetContext.discover(options.dataset, reference_directory, [model])
    allow_missing = options.only_predicted or model.is_validation
    cases, excluded_cases = context.select_cases(references, model.masks, model.directory, allow_missing=allow_missing)
    model, patients = model.select(cases), context.resolve_patients(cases, options.groups)
    scorer = options.create_scorer(context.labels, [model]).adapt_to_reader(model.plans)
    factors = read_factors(options.by, cases, patients, context.details_path, options.table)
    return score_cases(scorer, references, model.masks, patients), excluded_cases, factors


def _index_by_case(masks: MaskSource, parameter: str) -> Arrays:
    if isinstance(masks, str | Path):
        raise UserError("reference and prediction must both be directories, or both be arrays.")
    if not isinstance(masks, Mapping):
        return {SINGLE_CASE_NAME: masks}
    if not masks or not all(isinstance(case, str) for case in masks):
        raise UserError(f"{parameter} must map at least one case name (a string) to an array.")
    return masks


def _score_arrays(
    references: Arrays, predictions: Arrays, options: EvaluationOptions
) -> tuple[CohortScores, ExcludedCases, list[Factor]]:
    if options.folds is not None or "auc" in (options.metrics or ()):
        raise UserError("folds and the metric auc apply only to directories. Omit them for arrays.")
    context = DatasetContext.discover(options.dataset, None, [])
    cases, excluded_cases = context.select_cases(
        references, predictions, "The mapping of arrays", allow_missing=options.only_predicted
    )
    scorer = options.create_scorer(context.labels)

    def score_case(case: str) -> CaseScores:
        try:
            # A case without an entry must fail, not be measured in pixels.
            spacing = options.spacing.get(case, ()) if isinstance(options.spacing, dict) else options.spacing
            reference = LabelMap.from_array(references[case], spacing, "reference")
            prediction = LabelMap.from_array(predictions[case], None, "prediction")
            prediction.check_same_shape(reference)
            scores = scorer.score_arrays(reference.voxels, prediction.voxels, reference.spacing)
        except UserError as error:
            raise UserError(f"Case '{case}': {error}") from None
        return scores._replace(is_in_pixels=reference.is_in_pixels)

    patients = context.resolve_patients(cases, options.groups)
    factors = read_factors(options.by, cases, patients, context.details_path, options.table)
    return collect_scores(scorer, score_case, cases, patients), excluded_cases, factors
