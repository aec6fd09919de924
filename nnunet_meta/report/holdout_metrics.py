"""All metrics of the model and the baseline on the holdout cases, as tables and a figure."""

import numpy as np
from matplotlib.figure import Figure

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.aggregation import CohortScores, score_cases
from nnunet_meta.evaluation.formatting import format_mean, format_metric_title
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.evaluation.masks import list_masks
from nnunet_meta.evaluation.scorer import CaseScorer
from nnunet_meta.evaluation.tables import Row
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.holdout.prediction import get_reference_masks
from nnunet_meta.holdout.result import ExternalScores, Role, RunReport
from nnunet_meta.report.plots.style import BLUE, ORANGE, create_figure, get_box_style
from nnunet_meta.search.state import SearchState

ScoresByRole = dict[Role, CohortScores]
ROLE_COLORS = {"model": BLUE, "baseline": ORANGE}
HEADLINE_METRICS = ("dice", "hd95", "nsd", "lesion_f1")


def score_final_models(
    search: SearchState,
    result: RunReport | ExternalScores,
    dataset: Dataset,
    patients: Patients | None,
    *,
    measures_sizes: bool,
) -> ScoresByRole:
    """`dataset` is the search's, or the external test set that `result` is of."""
    if not result.predictions:
        raise UserError("This search's report.json names no predictions. Repeat its 'nnunet-meta run' command.")
    scorer = CaseScorer(
        LabelSchema.from_dataset_json(dataset.read_dataset_json(), dataset.name), measures_sizes=measures_sizes
    )
    directories = {role: search.directory / path for role, path in result.predictions.items()}
    predictions = {role: list_masks(directory) for role, directory in directories.items()}
    references = get_reference_masks(dataset, list(predictions["model"]))
    case_count = result.comparison.cases if result.comparison else len(predictions["model"])
    if not case_count or any(len(masks) != case_count for masks in predictions.values()):
        raise UserError(f"Predictions are missing from {format_truncated_list(map(str, directories.values()))}.")
    if missing := [case for case, path in references.items() if not path.is_file()]:
        raise UserError(f"The reference masks of {format_truncated_list(missing)} do not exist. Check nnUNet_raw.")
    return {role: score_cases(scorer, references, masks, patients) for role, masks in predictions.items()}


def build_summary_rows(scores_by_role: ScoresByRole) -> list[Row]:
    rows: list[Row] = []
    for role, cohort in scores_by_role.items():
        for label in cohort.labels:
            summary = cohort.compute_summary(label)
            empty = {f"empty_{kind}": count for kind, count in cohort.empty_counts[label].items()}
            rows += [
                {"of": role, "label": label, "statistic": name, **scores, **empty} for name, scores in summary.items()
            ]
    return rows


def build_headline_rows(scores_by_role: ScoresByRole) -> list[Row]:
    """A table that fits a paper's page, with the mean (SD) in each cell."""
    rows: list[Row] = []
    for label in scores_by_role["model"].labels:
        for role, cohort in scores_by_role.items():
            summary, row = cohort.compute_summary(label), {"label": label, "of": role}
            for metric in HEADLINE_METRICS:
                title = format_metric_title(metric, cohort.distance_unit, cohort.scorer.tolerance)
                row[title] = format_mean(metric, summary["mean"][metric], summary["sd"][metric])
            rows.append(row)
    return rows


def build_case_rows(scores_by_role: ScoresByRole, *, with_names: bool) -> list[Row]:
    rows = [{"of": role, **row} for role, cohort in scores_by_role.items() for row in cohort.to_rows()]
    if not with_names:
        for column in ("case", "patient"):
            pseudonyms: dict[object, int] = {}
            for row in rows:
                row[column] = row[column] and pseudonyms.setdefault(row[column], len(pseudonyms) + 1)
    return list(rows)


def select_representative_cases(cohort: CohortScores) -> dict[str, tuple[str, float]]:
    """The best, median and worst of the cases that have a Dice, each with that score."""
    dice = cohort.get_case_scores("dice")
    ranked = sorted(sorted(dice), key=dice.__getitem__, reverse=True)
    indices = {"best": 0, "median": len(ranked) // 2, "worst": -1}
    return {rank: (ranked[index], dice[ranked[index]]) for rank, index in indices.items() if ranked}


def plot_dice_by_label(scores_by_role: ScoresByRole) -> Figure:
    labels = scores_by_role["model"].labels
    figure = create_figure(0.9 + 0.3 * len(labels) * len(scores_by_role))
    axes = figure.subplots()
    for index, (role, cohort) in enumerate(scores_by_role.items()):
        scores = [100 * np.array(list(cohort.get_patient_scores("dice", label).values())) for label in labels]
        positions = np.arange(len(labels)) + 0.4 * (index - (len(scores_by_role) - 1) / 2)
        axes.boxplot(scores, positions=positions, widths=0.3, orientation="horizontal", **get_box_style("black"))
        rows = np.repeat(positions, list(map(len, scores)))
        axes.scatter(np.concatenate(scores), rows, s=14, c=ROLE_COLORS[role], label=role, zorder=3)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Dice (%)", ylim=(len(labels) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure
