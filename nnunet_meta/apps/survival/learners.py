"""Fits the four classifiers with scikit-learn, and defines their search spaces."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor

from nnunet_meta.apps.survival.classifiers import MAX_TREE_DEPTH, Arrays, Matrix, compute_rbf_kernel
from nnunet_meta.apps.survival.outcomes import CLASSES

type Classes = NDArray[np.intp]

TREE_COUNT = 100
MAX_NETWORK_ITERATIONS = 50
_ONE_HOT = np.eye(len(CLASSES))


class Learner(NamedTuple):
    fit: Callable[..., Arrays]
    """Takes scaled features, classes, a seed and a keyword for each key of `space`. These keys are stored."""
    space: dict[str, BaseDistribution]


def _fit_forest(x: Matrix, y: Classes, seed: int, *, depth: int, leaf: int) -> Arrays:
    """Refit one estimator, as constructing such small trees dominates `RandomForestClassifier` and the whole command.

    Squared error on one-hot classes equals the Gini impurity.
    """
    rng = np.random.RandomState(seed)
    estimator = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=leaf, max_features="sqrt", random_state=rng)
    points, targets = x.astype(np.float32), _ONE_HOT[y]
    bootstrap_samples = rng.randint(len(y), size=(TREE_COUNT, len(y)))
    trees = [estimator.fit(points[rows], targets[rows], check_input=False).tree_ for rows in bootstrap_samples]
    sizes = [tree.node_count for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    feature, threshold, left, right, fractions = (
        np.concatenate([getattr(tree, attribute) for tree in trees])
        for attribute in ("feature", "threshold", "children_left", "children_right", "value")
    )
    left, right = np.where(left < 0, np.arange(len(left)), np.stack([left, right]) + np.repeat(roots, sizes))
    nodes = {"feature": feature.clip(0), "threshold": threshold, "left": left, "right": right}
    return {"roots": roots, "shares": fractions[..., 0], **nodes}


def _fit_svm(x: Matrix, y: Classes, seed: int, *, cost: float, gamma: float) -> Arrays:
    """One-vs-rest. `gamma` is divided by the number of features."""
    kernel = compute_rbf_kernel(x, x, gamma / x.shape[1])
    weights, bias = np.zeros((len(y), len(CLASSES))), np.zeros(len(CLASSES))
    for index in range(len(CLASSES)):
        svm = SVC(C=cost, kernel="precomputed", random_state=seed).fit(kernel, y == index)
        weights[svm.support_, index], bias[index] = svm.dual_coef_[0], svm.intercept_[0]
    rows = weights.any(axis=1)
    return {"vectors": x[rows], "weights": weights[rows], "bias": bias, "gamma": np.array(gamma / x.shape[1])}


def _fit_knn(x: Matrix, y: Classes, seed: int, *, share: float) -> Arrays:
    """`share` is the fraction of patients used as neighbors. They are shuffled, so that names do not break ties."""
    order = np.random.default_rng(seed).permutation(len(y))
    return {"points": x[order], "classes": _ONE_HOT[y[order]], "neighbours": np.array(max(1, round(share * len(y))))}


def _fit_network(x: Matrix, y: Classes, seed: int, *, width: int, decay: float) -> Arrays:
    mlp = MLPClassifier(
        [width], "tanh", solver="lbfgs", alpha=decay, max_iter=MAX_NETWORK_ITERATIONS, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mlp.fit(x, y)
    return dict(zip(("hidden", "output", "hidden_bias", "output_bias"), [*mlp.coefs_, *mlp.intercepts_], strict=True))


LEARNERS = {
    "forest": Learner(
        _fit_forest, {"depth": IntDistribution(2, MAX_TREE_DEPTH), "leaf": IntDistribution(1, 16, log=True)}
    ),
    "svm": Learner(
        _fit_svm, {"cost": FloatDistribution(0.1, 30, log=True), "gamma": FloatDistribution(0.03, 3, log=True)}
    ),
    "knn": Learner(_fit_knn, {"share": FloatDistribution(0.03, 0.3, log=True)}),
    "network": Learner(
        _fit_network, {"width": IntDistribution(4, 16, log=True), "decay": FloatDistribution(0.1, 10, log=True)}
    ),
}
