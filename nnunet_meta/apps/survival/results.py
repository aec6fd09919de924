"""The results of `survival`, which are also its JSON output, and their text."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from nnunet_meta.apps.survival.outcomes import CLASSES
from nnunet_meta.evaluation.tables import format_p_value, format_table
from nnunet_meta.exceptions import format_truncated_list

VOTE = "vote"
RESEARCH_ONLY = "For research only, not for decisions about a patient."
MAX_LISTED_NAMES = 20


class TuningConfig(TypedDict):
    sampler: str
    trials: int
    seed: int


class ClassifierScores(TypedDict):
    accuracy: float
    interval: list[float]
    confusion: list[list[int]]
    classes: dict[str, dict[str, float]]


class SurvivalScores(TypedDict):
    patients: int
    models: dict[str, ClassifierScores]
    vote_p: dict[str, float]
    """The p-value of the vote against each baseline."""


class FitRecord(TypedDict):
    """The part of a fit's result that is stored with the model."""

    tuning: TuningConfig
    cross_validation: SurvivalScores
    test: SurvivalScores | None


class TableResult[Value](TypedDict):
    output: str
    cases: dict[str, dict[str, Value]]
    listed: dict[str, list[str]]
    """Unmatched and excluded names, by reason."""
    caveat: NotRequired[str]


class FitResult(FitRecord, TableResult[str]):
    weights: dict[str, float]
    selected: dict[str, list[str]]


def format_case_lists(case_lists: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        f"{reason.capitalize()}: {format_truncated_list(names, MAX_LISTED_NAMES)}"
        for reason, names in case_lists.items()
    ]


def format_table_result[Value](result: TableResult[Value]) -> str:
    summary = f"Wrote {len(result['cases'])} rows to {result['output']}. {result.get('caveat', '')}"
    return "\n".join([*format_case_lists(result["listed"]), summary.rstrip()])


def format_fit_result(result: FitResult) -> str:
    weights = ", ".join(f"{name} {weight:g}" for name, weight in result["weights"].items())
    paragraphs = [
        "\n".join(format_case_lists(result["listed"])),
        _format_scores(result["cross_validation"], "Nested cross-validation"),
        _format_scores(result["test"], "Test cases") if result["test"] else "",
        f"The vote's weights: {weights}\nStored the model as {result['output']}. {RESEARCH_ONLY}\n"
        "Next: nnunet-meta survival predict -m MODEL -i SCANS --masks MASKS -o survival.csv",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _format_scores(scores: SurvivalScores, title: str) -> str:
    models, p_values = scores["models"], scores["vote_p"]
    accuracies = [["", "accuracy", "95% interval", "p against the vote"]]
    for name, model in models.items():
        interval = "{:.3f} to {:.3f}".format(*model["interval"])
        p_value = format_p_value(p_values[name]) if name in p_values else ""
        accuracies.append([name, f"{model['accuracy']:.3f}", interval, p_value])
    by_class = [["", "true class", *(f"as {name}" for name in CLASSES), "precision", "recall", "F1"]] + [
        [name * (label == CLASSES[0]), label, *map(str, counts), *(f"{value:.3f}" for value in metrics.values())]
        for name in (VOTE, *p_values)
        for (label, metrics), counts in zip(models[name]["classes"].items(), models[name]["confusion"], strict=True)
    ]
    tables = format_table(accuracies), format_table(by_class, text_columns=2)
    return "\n\n".join([f"{title}: {scores['patients']} patients", *tables])
