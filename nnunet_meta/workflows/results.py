"""The result types of `run` and `contest`. `--help` imports this module, so it loads neither torch nor NumPy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnunet_meta.evaluation.results import Leaderboard
from nnunet_meta.evaluation.tables import format_table
from nnunet_meta.search.plan import SearchPlan, SubmissionPlan

if TYPE_CHECKING:
    from nnunet_meta.holdout.result import NestedRunReport, RunReport

type RunResult = RunReport | NestedRunReport | SearchPlan | list[SearchPlan] | SubmissionPlan | None


class ContestTable(Leaderboard):
    """The content of `contest.json`."""

    configuration: str
    budget_seconds: float


class ContestResult(ContestTable):
    page: str


@dataclass(frozen=True)
class ContestPlan:
    seconds: float
    """The total of all methods and the baseline."""
    searches: dict[str, SearchPlan | None]
    """By method. None for one that a contest of version 0.1.0 trained without a search."""


def format_contest(result: ContestResult | ContestPlan) -> str:
    if isinstance(result, ContestPlan):
        return "\nNothing was trained."
    lines = [["method", "Dice against the baseline", "Dice", f"HD95 ({result['distance_unit']})", "M parameters"]]
    for row in result["rows"]:
        test = row["dice"]["against_baseline"]
        verdict = f"{100 * test['difference']:+.1f}, {test['verdict'].replace('none', 'no verdict')}" if test else ""
        values = (100 * row["dice"]["mean"], row["hd95"]["mean"], row["parameters"] / 1e6)
        lines.append([row["name"], verdict, *(f"{value:.1f}" for value in values)])
    summary = "\n".join([format_table(lines, text_columns=2), *result["notes"]])
    return f"\nTest cases: {result['cases']}\n{summary}\n\nThe report is {result['page']}"
