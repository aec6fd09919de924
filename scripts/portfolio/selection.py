"""Selects a portfolio from the stored trials."""

import json
from pathlib import Path

import numpy as np

from nnunet_meta.search.budget.planner import CORE_PORTFOLIO_SIZE
from nnunet_meta.utils.filesystem import JsonDict

TRIALS_FILE = Path(__file__).with_name("trials.jsonl")
# The stored trainings are too short for any but narrow networks, and most searches are longer.
WIDER_NETWORKS = [{"filters": 16, "max_filters": 128}, {"filters": 32, "max_filters": 512}]


def read_trials(path: Path = TRIALS_FILE) -> list[JsonDict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def select_greedily(regrets: np.ndarray, size: int) -> list[int]:
    """`regrets` has a row for each task and a column for each recipe.

    Each step selects the recipe that minimizes the tasks' mean of the best regret so far. Its own mean breaks a tie.
    """
    selected: list[int] = []
    best = np.full((len(regrets), 1), np.inf)
    for _ in range(size):
        order = np.lexsort([regrets.mean(0), np.minimum(best, regrets).mean(0)])
        selected.append(next(int(column) for column in order if column not in selected))
        best = np.minimum(best, regrets[:, selected[-1:]])
    return selected


def select_short_recipes(rows: list[JsonDict], datasets: set[str]) -> list[JsonDict]:
    """Use only `datasets`. Each rung of each is a task, and a regret is the error divided by the task's minimum.

    The first rung is excluded: it is shorter than any rung of a search, and its ranking is noise.
    """
    rows = [row for row in rows if {row["dataset"], row["origin"]} <= datasets and row["rung"]]
    errors = {(row["dataset"], row["rung"], json.dumps(row["values"])): 1 - row["score"] for row in rows}
    tasks = sorted({key[:2] for key in errors})
    recipes = sorted({key[2] for key in errors if all((*task, key[2]) in errors for task in tasks)})
    table = np.array([[errors[*task, recipe] for recipe in recipes] for task in tasks])
    indices = select_greedily(table / table.min(1, keepdims=True), CORE_PORTFOLIO_SIZE)
    return [json.loads(recipes[index]) for index in indices]


def build_short_portfolio(rows: list[JsonDict], datasets: set[str]) -> list[JsonDict]:
    recipes = select_short_recipes(rows, datasets)
    return recipes + [recipes[0] | width for width in WIDER_NETWORKS]
