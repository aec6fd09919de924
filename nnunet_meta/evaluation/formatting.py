"""The printed output of `evaluate` and `compare`."""

from collections.abc import Callable, Collection, Sequence
from itertools import batched
from statistics import fmean

from nnunet_meta.data.patients import are_patients_named
from nnunet_meta.evaluation.labels import describe_missing_labels, describe_true_negatives
from nnunet_meta.evaluation.markup import Block, Markup, Table, render_blocks
from nnunet_meta.evaluation.metrics import DISTANCE_METRICS, LOWER_IS_BETTER
from nnunet_meta.evaluation.results import (
    CONFIDENCE,
    SMALL_GROUP_NOTE,
    ComparisonResult,
    ComparisonRow,
    EvaluationResult,
    ExcludedCases,
    Scores,
    SubgroupComparison,
    SubgroupSummary,
)
from nnunet_meta.evaluation.tables import format_cohort_size, format_p_value
from nnunet_meta.exceptions import format_truncated_list

MAX_LABEL_COLUMNS = 5
WORST_CASE_COUNT = 3
EMPTY_TITLES = {"prediction": "missed", "reference": "false alarms", "both": "true negatives"}
COMPARISON_HEADER = ["pair", "metric", "verdict", "means", "difference", f"{CONFIDENCE:.0%} interval"]
COMPARISON_HEADER += ["t-test p", "Wilcoxon p", "Cohen's d"]


def format_evaluation(result: EvaluationResult, markup: Markup = "text") -> str:
    protocol = f" by the {result['protocol']} protocol" if result["protocol"] else ""
    lines: list[Block] = [f"Mean (SD){protocol} of {_format_cohort(result['cases'], result['patients'])}"]
    foreground, unit, tolerance = result["foreground"], result["distance_unit"], result["nsd_tolerance"]
    titles = ["", *(format_metric_title(name, unit, tolerance) for name in foreground["mean"]), *EMPTY_TITLES.values()]
    columns = [
        [label, *_format_means(result["mean"][label], result["sd"][label]), *(str(counts[k]) for k in EMPTY_TITLES)]
        for label, counts in result["empty"].items()
    ]
    if len(columns) > 1:
        columns.append(["all labels", *_format_means(foreground["mean"], foreground["sd"]), *[""] * len(EMPTY_TITLES)])
    for batch in batched(columns, MAX_LABEL_COLUMNS, strict=False):
        lines += ["", Table(list(zip(titles, *batch, strict=True)))]
    lines += _format_subgroup_summaries(result.get("subgroups", []))
    lines += ["", *_describe_worst_cases(result)]
    lines += describe_missing_labels(result["not_in_references"], {"the model": result["never_predicted"]})
    return render_blocks([*lines, *_describe_excluded_cases(result["left_out"])], markup)


def format_comparison(result: ComparisonResult, markup: Markup = "text") -> str:
    rows, searched_cases = result["comparisons"], result["searched_cases"]
    names = dict.fromkeys(name for row in rows for name in (row["baseline"], row["model"]))
    numbers = {name: number for number, name in enumerate(names, 1)}
    table = [_format_comparison_row(row, numbers, "*" if searched_cases else "") for row in rows]
    lines: list[Block] = [f"{number}: {', '.join(result['runs'][name])}" for name, number in numbers.items()]
    lines += ["", _format_cohort(result["cases"], result["patients"])]
    lines += [Table([COMPARISON_HEADER, *table], text_columns=3), ""]
    if len(reasons := {row["reason"] for row in rows}) == 1:
        lines += filter(None, reasons)
    else:
        lines += [
            f"{cells[0]}, {cells[1]}: {row['reason']}" for cells, row in zip(table, rows, strict=True) if row["reason"]
        ]
    lines += describe_true_negatives({name: sum(counts.values()) for name, counts in result["true_negatives"].items()})
    lines += describe_missing_labels(result["not_in_references"], result["never_predicted"])
    lines += describe_seed_coverage([len(paths) for paths in result["runs"].values()])
    if (count := len(rows)) > 1:
        lines.append(
            f"The p-values and verdicts have Holm's correction for {count} comparisons. The intervals have none."
        )
    lines += _format_subgroup_comparisons(result.get("subgroups", []), numbers, "*" if searched_cases else "")
    if searched_cases:
        cases = format_truncated_list(searched_cases)
        lines.append(f"* This estimate is biased: a search used {len(searched_cases)} of the cases ({cases}).")
    return render_blocks([*lines, *_describe_excluded_cases(result["left_out"]), result["caveat"]], markup)


def format_metric_title(metric: str, unit: str, tolerance: float) -> str:
    units = dict.fromkeys((*DISTANCE_METRICS, "lesionwise_hd95"), unit) | {"avd": "%", "nsd": f"{tolerance:g} {unit}"}
    return f"{metric} ({units[metric]})" if metric in units else metric


def describe_seed_coverage(run_counts: Collection[int]) -> list[str]:
    if max(run_counts) == 1:
        return []
    lines = ["Scores are means over seeds. Intervals and p-values cover the variance of both patients and seeds."]
    return lines + ["A side with one run is assumed to vary between seeds as the other does."] * (1 in run_counts)


def _format_subgroup_summaries(rows: Sequence[SubgroupSummary]) -> list[Block]:
    def format_scores(row: SubgroupSummary) -> list[str]:
        metric = row["metric"]
        mean, median = format_mean(metric, row["mean"], row["sd"]), format_mean(metric, row["median"], None)
        return [_format_subject(row), mean, median]

    note = "Heterogeneity is the Kruskal-Wallis test between the groups, with Holm's correction."
    return _format_subgroups(rows, ["metric", "mean (SD)", "median", "heterogeneity p"], format_scores, 1, note)


def _format_subgroup_comparisons(
    rows: Sequence[SubgroupComparison], numbers: dict[str, int], marker: str
) -> list[Block]:
    header = [*COMPARISON_HEADER, "heterogeneity p"]
    note = (
        f"These p-values and verdicts have Holm's correction for {len(rows)} comparisons in subgroups. "
        "Heterogeneity is the Kruskal-Wallis test on the differences, with its own correction."
    )
    return _format_subgroups(rows, header, lambda row: _format_comparison_row(row, numbers, marker), 3, note)


def _format_subgroups[Row: (SubgroupSummary, SubgroupComparison)](
    rows: Sequence[Row], header: list[str], format_row: Callable[[Row], list[str]], text_columns: int, note: str
) -> list[Block]:
    """`header` and `text_columns` describe the cells of `format_row`. The last heading is the heterogeneity test's."""
    if not rows:
        return []
    table = [["by", "group", *header[:text_columns], "patients", *header[text_columns:]]]
    for row in rows:
        group: str = row["group"] + " (small)" * row["is_small"]
        cells: list[str] = format_row(row)
        cells.insert(text_columns, str(row["patients"]))
        table.append([row["by"], group, *cells, format_p_value(row["heterogeneity_p_holm"])])
    small_note: list[str] = [SMALL_GROUP_NOTE] * any(row["is_small"] for row in rows)
    return ["", Table(table, text_columns=2 + text_columns), "", *small_note, note]


def _format_subject(row: SubgroupSummary | ComparisonRow) -> str:
    return " of ".join(filter(None, (row["metric"], row["label"])))


def _format_comparison_row(row: ComparisonRow, model_numbers: dict[str, int], verdict_marker: str) -> list[str]:
    digits = _get_decimal_places(row["metric"])
    return [
        f"{model_numbers[row['model']]} vs {model_numbers[row['baseline']]}",
        _format_subject(row),
        row["verdict"] + verdict_marker,
        f"{row['model_mean']:.{digits}f} vs {row['baseline_mean']:.{digits}f}",
        f"{row['difference']:+.{digits}f}",
        " to ".join(f"{bound:+.{digits}f}" for bound in row["interval"] or ()) or "-",
        format_p_value(row["t_test_p_holm"]),
        format_p_value(row["wilcoxon_p_holm"]),
        "-" if row["cohens_d"] is None else f"{row['cohens_d']:+.2f}",
    ]


def _format_means(means: Scores, deviations: Scores) -> list[str]:
    return [format_mean(metric, mean, deviations[metric]) for metric, mean in means.items()]


def format_mean(metric: str, mean: float | None, deviation: float | None) -> str:
    digits = _get_decimal_places(metric)
    return "-" if mean is None else f"{mean:.{digits}f}" + ("" if deviation is None else f" ({deviation:.{digits}f})")


def _get_decimal_places(metric: str) -> int:
    return 2 if metric in LOWER_IS_BETTER else 4


def _format_cohort(cases: Collection[str], patients: Collection[str] | None) -> str:
    return format_cohort_size(len(cases), len(patients) if patients and are_patients_named(patients) else None)


def _describe_worst_cases(result: EvaluationResult) -> list[str]:
    dice_scores = {
        case: [dice for scores in labels.values() if (dice := scores.get("dice")) is not None]
        for case, labels in result["cases"].items()
    }
    worst = sorted((fmean(scores), case) for case, scores in dice_scores.items() if scores)[:WORST_CASE_COUNT]
    return ["Lowest Dice: " + ", ".join(f"{case} ({dice:.4f})" for dice, case in worst)] if worst else []


def _describe_excluded_cases(excluded_cases: ExcludedCases) -> list[str]:
    listings = {cause.replace("_", " "): format_truncated_list(cases) for cause, cases in excluded_cases.items()}
    return [f"Excluded, with {cause}: {cases}" for cause, cases in listings.items() if cases]
