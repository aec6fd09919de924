"""The outer cross-validation, the two baselines, and the scores."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from tqdm import tqdm

from nnunet_meta.apps.survival.classifiers import Matrix, VotingEnsemble
from nnunet_meta.apps.survival.learners import Classes
from nnunet_meta.apps.survival.outcomes import CLASSES
from nnunet_meta.apps.survival.results import VOTE, ClassifierScores, SurvivalScores, TuningConfig
from nnunet_meta.apps.survival.tuning import AGE_COLUMN, create_stratified_folds, fit_ensemble, fit_scaler
from nnunet_meta.utils.parallel import count_usable_cores

OUTER_FOLD_COUNT = 5
BASELINES = MAJORITY_BASELINE, AGE_BASELINE = ("most common class", "age alone")


class NestedCVResult(NamedTuple):
    ensemble: VotingEnsemble
    """Fitted on all patients."""
    predictions: dict[str, Classes]
    """The out-of-fold predictions of each model."""


def run_nested_cv(x: Matrix, y: Classes, config: TuningConfig) -> NestedCVResult:
    folds = create_stratified_folds(y, OUTER_FOLD_COUNT, config["seed"])
    jobs = [delayed(fit_ensemble)(x[~fold], y[~fold], config) for fold in [*folds, np.zeros(len(y), bool)]]
    results = Parallel(min(len(jobs), count_usable_cores()), return_as="generator")(jobs)
    *ensembles, final_ensemble = tqdm(results, total=len(jobs), unit="fit", disable=None, leave=False)
    predictions: dict[str, Classes] = {}
    for fold, ensemble in zip(folds, ensembles, strict=True):
        for name, classes in predict_with_baselines(ensemble, x[~fold], y[~fold], x[fold]).items():
            predictions.setdefault(name, np.empty_like(y))[fold] = classes
    # With near-equal classes, a per-fold majority is biased against its fold, which would weaken this baseline.
    predictions[MAJORITY_BASELINE] = np.full_like(y, np.bincount(y).argmax())
    return NestedCVResult(final_ensemble, predictions)


def predict_with_baselines(ensemble: VotingEnsemble, x: Matrix, y: Classes, x_test: Matrix) -> dict[str, Classes]:
    """The baselines are fitted on `x` and `y`, the ensemble's training data."""
    scaler = fit_scaler(x[:, [AGE_COLUMN]], y)
    return {
        **{name: values.argmax(axis=1) for name, values in ensemble.predict_probabilities(x_test).items()},
        MAJORITY_BASELINE: np.full(len(x_test), np.bincount(y).argmax()),
        AGE_BASELINE: LogisticRegression().fit(scaler.transform(x), y).predict(scaler.transform(x_test)),
    }


def score_models(predictions: Mapping[str, Classes], y: Classes) -> SurvivalScores:
    is_correct = {name: classes == y for name, classes in predictions.items()}
    p_values = {}
    for name in BASELINES:
        # McNemar's exact test.
        discordant = is_correct[VOTE][is_correct[VOTE] != is_correct[name]]
        p_values[name] = float(binomtest(int(discordant.sum()), discordant.size).pvalue) if discordant.size else 1.0
    models = {name: _score_model(classes, y) for name, classes in predictions.items()}
    return {"patients": len(y), "models": models, "vote_p": p_values}


def _score_model(prediction: Classes, y: Classes) -> ClassifierScores:
    labels, test = range(len(CLASSES)), binomtest(int((prediction == y).sum()), len(y))
    *by_class, _ = precision_recall_fscore_support(y, prediction, labels=labels, average=None, zero_division=0)
    return {
        "accuracy": float(test.statistic),
        "interval": list(map(float, test.proportion_ci(method="wilson"))),
        "confusion": confusion_matrix(y, prediction, labels=labels).tolist(),
        "classes": {
            name: dict(zip(("precision", "recall", "f1"), row, strict=True))
            for name, row in zip(CLASSES, np.transpose(by_class).tolist(), strict=True)
        },
    }
