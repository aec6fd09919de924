"""Learns the portfolio that the package ships, and evaluates it on datasets that it was not learned from.

    python -m scripts.portfolio.build DATA/auto-nnunet

The recipes for long trainings come from the best that Auto-nnU-Net (Becktepe et al. 2025) found on ten datasets
after 1000 epochs. Those for short trainings come from the rows that `trials` stored.
"""

import csv
from argparse import ArgumentParser
from itertools import product
from pathlib import Path

import numpy as np
from scipy.stats import rankdata, spearmanr
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.common.harness import print_row
from benchmarks.search.step_costs import SPACE
from nnunet_meta.search.budget.allocation import MAX_RUNGS
from nnunet_meta.search.portfolio import PORTFOLIO_FILE
from nnunet_meta.utils.filesystem import JsonDict, write_json
from scripts.portfolio.selection import (
    TRIALS_FILE,
    build_short_portfolio,
    read_trials,
    select_greedily,
    select_short_recipes,
)

LONG_PORTFOLIO_SIZE = 2
LOSSES = {"DiceAndCrossEntropyLoss": "dice_ce", "DiceLoss": "dice", "CrossEntropyLoss": "ce", "TopKLoss": "ce"}
OPTIMIZERS = {"SGD": "sgd", "AdamW": "adamw", "Adam": "adamw"}


def project_to_space(published: JsonDict) -> JsonDict:
    """Return the nearest values in the default space. A key that was not searched has nnU-Net's default."""

    def find_nearest(key: str, value: str, default: float) -> float:
        dimension, number = SPACE.dimensions[key], float(value or default)
        if dimension.choices:
            return min(dimension.choices, key=lambda choice: abs(choice - number))
        return float(f"{np.clip(number, dimension.low, dimension.high):.3g}")

    values = {
        "optimizer": OPTIMIZERS[published["optimizer"]],
        "lr": find_nearest("lr", published["initial_lr"], 0.01),
        "momentum": find_nearest("momentum", published["momentum"], 0.99),
        "filters": find_nearest("filters", published["base_num_features"], 32),
        "max_filters": find_nearest("max_filters", published["max_features"], 320),
        "pooling": "strided",
        "norm": "batch" if published["normalization"] == "BatchNorm" else "instance",
        "dropout": find_nearest("dropout", published["dropout_rate"], 0),
        "loss": LOSSES[published["loss_function"]],
        "oversampling": find_nearest("oversampling", published["oversample_foreground_percent"], 0.33),
    }
    return {key: value for key, value in values.items() if key != "momentum" or values["optimizer"] == "sgd"}


def build_long_portfolio(incumbents: list[JsonDict]) -> list[JsonDict]:
    """No incumbent was evaluated on another dataset, so a regret is the distance to a dataset's own incumbent."""
    recipes = [project_to_space(incumbent) for incumbent in incumbents]
    distances = np.zeros((len(recipes), len(recipes)))
    for key in SPACE.dimensions:
        values = [recipe.get(key, 0.9) for recipe in recipes]
        if isinstance(values[0], str):
            distances += np.not_equal.outer(values, values)
        else:
            distances += abs(np.subtract.outer(*[rankdata(values) / len(values)] * 2))
    return [recipes[index] for index in select_greedily(distances, LONG_PORTFOLIO_SIZE)]


def evaluate_short_portfolio(rows: list[JsonDict], datasets: set[str]) -> None:
    print("| dataset | seconds | portfolio of the others | best explored | median explored |")
    for dataset, rung in product(sorted(datasets), range(MAX_RUNGS)):
        dataset_rows = [row for row in rows if (row["dataset"], row["rung"]) == (dataset, rung)]
        explored = [row["score"] for row in dataset_rows if row["origin"] == dataset]
        portfolio = select_short_recipes(rows, datasets - {dataset})
        transferred = max(row["score"] for row in dataset_rows if row["values"] in portfolio)
        scores = (f"{score:.3f}" for score in (transferred, max(explored), np.median(explored)))
        print_row(dataset, dataset_rows[0]["seconds"], *scores)


def evaluate_long_portfolio(directory: Path, incumbents: list[JsonDict]) -> None:
    """Predict with a forest fitted to a dataset's tuning history, which varied only the training hyperparameters."""

    def encode_recipe(
        optimizer: str, lr: float, momentum: float, loss: str, oversampling: float, epochs: float
    ) -> list[float]:
        return [optimizer == "sgd", np.log(lr), momentum, loss == "dice", loss == "ce", oversampling, np.log(epochs)]

    print("| dataset | portfolio of the others | nnU-Net's recipe | median of the history's recipes |")
    for dataset in ("Heart", "Hippocampus"):
        history = list(csv.DictReader((directory / f"{dataset.lower()}.csv").read_text().splitlines()))
        evaluated = [
            (
                OPTIMIZERS[row["hp_config.optimizer"]],
                float(row["hp_config.initial_lr"]),
                float(row["hp_config.momentum"] or 0.9),
                LOSSES[row["hp_config.loss_function"]],
                float(row["hp_config.oversample_foreground_percent"]),
            )
            for row in history
        ]
        inputs = [encode_recipe(*keys, float(row["budget"])) for keys, row in zip(evaluated, history, strict=True)]
        forest = ExtraTreesRegressor(random_state=0).fit(inputs, [1 - float(row["o0_loss"]) for row in history])
        transferred = [
            (recipe["optimizer"], recipe["lr"], recipe.get("momentum", 0.9), recipe["loss"], recipe["oversampling"])
            for recipe in build_long_portfolio(
                [incumbent for incumbent in incumbents if incumbent["dataset"] != dataset]
            )
        ]
        portfolio_scores, history_scores = (
            forest.predict([encode_recipe(*keys, 1000) for keys in group]) for group in (transferred, evaluated)
        )
        scores = portfolio_scores.max(), history_scores[0], np.median(history_scores)
        print_row(dataset, *(f"{score:.3f}" for score in scores))


def evaluate_rungs(rows: list[JsonDict], datasets: set[str]) -> None:
    print("| dataset | seconds | median steps | rank correlation with the last rung |")
    for dataset in sorted(datasets):
        dataset_rows = [row for row in rows if row["dataset"] == row["origin"] == dataset]
        *lower, last = ([row for row in dataset_rows if row["rung"] == rung] for rung in range(MAX_RUNGS))
        for rung in lower:
            agreement = spearmanr(*([row["score"] for row in side] for side in (rung, last))).statistic
            steps = np.median([row["steps"] for row in rung])
            print(f"| {dataset} | {rung[0]['seconds']} | {steps:.0f} | {agreement:.2f} |")


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="with best-recipes.csv, heart.csv and hippocampus.csv")
    parser.add_argument("--table", type=Path, default=TRIALS_FILE, help="written by scripts.portfolio.trials")
    options = parser.parse_args()
    directory, rows = options.directory, read_trials(options.table)
    incumbents = list(csv.DictReader((directory / "best-recipes.csv").read_text().splitlines()))
    datasets = {row["dataset"] for row in rows}
    write_json(
        PORTFOLIO_FILE, {"short": build_short_portfolio(rows, datasets), "long": build_long_portfolio(incumbents)}
    )
    evaluate_long_portfolio(directory, incumbents)
    evaluate_short_portfolio(rows, datasets)
    evaluate_rungs(rows, datasets)


if __name__ == "__main__":
    main()
