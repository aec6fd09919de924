"""Fitted classifiers as plain arrays, so that storage needs no pickle and prediction no scikit-learn."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import softmax

from nnunet_meta.apps.survival.results import VOTE

type Matrix = NDArray[np.float64]
type Arrays = Mapping[str, NDArray[Any]]

MAX_TREE_DEPTH = 8
# Keeps one outlier from dominating every distance.
MAX_Z_SCORE = 4
# Keeps the forest and k-NN from assigning a class zero probability.
PROBABILITY_SMOOTHING = 0.02
VOTERS = ("forest", "network", "svm")


class Scaler(NamedTuple):
    """Selects and standardizes features, best first. Its field names are stored."""

    columns: NDArray[np.intp]
    median: Matrix
    spread: Matrix

    def transform(self, x: Matrix) -> Matrix:
        """A missing value is imputed as the median."""
        return np.nan_to_num((x[:, self.columns] - self.median) / self.spread).clip(-MAX_Z_SCORE, MAX_Z_SCORE)

    def select_best(self, count: int) -> Scaler:
        return Scaler(self.columns[:count], self.median[:count], self.spread[:count])


def _score_forest(arrays: Arrays, x: Matrix) -> Matrix:
    """The nodes of all trees are concatenated, and a leaf is its own child."""
    nodes, rows = np.tile(arrays["roots"], (len(x), 1)), np.arange(len(x))[:, None]
    for _ in range(MAX_TREE_DEPTH):
        is_left = x.astype(np.float32)[rows, arrays["feature"][nodes]] <= arrays["threshold"][nodes]
        nodes = np.where(is_left, arrays["left"][nodes], arrays["right"][nodes])
    return np.log(arrays["shares"][nodes].mean(axis=1) + PROBABILITY_SMOOTHING)


def _score_svm(arrays: Arrays, x: Matrix) -> Matrix:
    return compute_rbf_kernel(x, arrays["vectors"], float(arrays["gamma"])) @ arrays["weights"] + arrays["bias"]


def compute_rbf_kernel(x: Matrix, vectors: Matrix, gamma: float) -> Matrix:
    return np.exp(-gamma * cdist(x, vectors, "sqeuclidean"))


def _score_knn(arrays: Arrays, x: Matrix) -> Matrix:
    nearest = np.argsort(cdist(x, arrays["points"]), axis=1, kind="stable")[:, : int(arrays["neighbours"])]
    return np.log(arrays["classes"][nearest].mean(axis=1) + PROBABILITY_SMOOTHING)


def _score_network(arrays: Arrays, x: Matrix) -> Matrix:
    return np.tanh(x @ arrays["hidden"] + arrays["hidden_bias"]) @ arrays["output"] + arrays["output_bias"]


SCORERS: dict[str, Callable[[Arrays, Matrix], Matrix]] = {
    "forest": _score_forest,
    "svm": _score_svm,
    "knn": _score_knn,
    "network": _score_network,
}


class Classifier(NamedTuple):
    scaler: Scaler
    arrays: Arrays
    inverse_temperature: float
    hyperparameters: Mapping[str, float]


class VotingEnsemble(NamedTuple):
    classifiers: Mapping[str, Classifier]
    weights: dict[str, float]

    def predict_probabilities(self, x: Matrix) -> dict[str, Matrix]:
        """Return those of the weighted vote (the paper's equation 5) and of each classifier."""
        probabilities = {
            name: softmax(model.inverse_temperature * SCORERS[name](model.arrays, model.scaler.transform(x)), axis=-1)
            for name, model in self.classifiers.items()
        }
        return {VOTE: np.sum([self.weights[name] * probabilities[name] for name in VOTERS], axis=0), **probabilities}
