"""The inner cross-validation: scaling, feature selection, tuning and calibration, from the training patients only."""

import warnings
from collections.abc import Mapping
from itertools import product

import numpy as np
import optuna
import sklearn
from numpy.typing import NDArray
from optuna.distributions import IntDistribution
from scipy.special import softmax
from sklearn.feature_selection import f_classif
from threadpoolctl import threadpool_limits

from nnunet_meta.apps.survival.classifiers import SCORERS, VOTERS, Arrays, Classifier, Matrix, Scaler, VotingEnsemble
from nnunet_meta.apps.survival.learners import LEARNERS, Classes
from nnunet_meta.apps.survival.results import TuningConfig
from nnunet_meta.samplers import create_sampler

INNER_FOLD_COUNT = 4
FEATURE_COUNTS = IntDistribution(2, 32, log=True)
AGE_COLUMN = 0
INVERSE_TEMPERATURES = np.geomspace(0.05, 4, 20)
# Multiples of 0.1, excluding zero: the cohorts are too small to show that a voter is useless.
VOTE_WEIGHTS = np.array([tenths for tenths in product(range(1, 9), repeat=len(VOTERS)) if sum(tenths) == 10]) / 10


def create_stratified_folds(y: Classes, fold_count: int, seed: int) -> list[NDArray[np.bool_]]:
    """Return each fold's validation mask. A class may have fewer patients than there are folds."""
    order = np.lexsort([np.random.default_rng(seed).random(len(y)), y])
    return [np.argsort(order) % fold_count == fold for fold in range(fold_count)]


def fit_scaler(x: Matrix, y: Classes) -> Scaler:
    """Age ranks first, as a known prognostic factor. The other features follow by their F statistic."""
    # Features that are missing or constant in all patients are expected, and rank last.
    with warnings.catch_warnings(action="ignore"):
        median, spread = np.nan_to_num(np.nanmedian(x, axis=0)), np.nanstd(x, axis=0)
        is_variable = spread > 1e-9
        spread = np.where(is_variable, spread, np.finfo(float).max)
        f_statistics = np.nan_to_num(f_classif(Scaler(np.arange(len(median)), median, spread).transform(x), y)[0])
    f_statistics[AGE_COLUMN] = np.inf
    columns = np.argsort(-np.where(is_variable, f_statistics, -1), kind="stable")
    return Scaler(columns, median[columns], spread[columns])


def fit_ensemble(x: Matrix, y: Classes, config: TuningConfig) -> VotingEnsemble:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed, full_scaler = config["seed"], fit_scaler(x, y)
    folds = [(fold, fit_scaler(x[~fold], y[~fold])) for fold in create_stratified_folds(y, INNER_FOLD_COUNT, seed)]

    def fit_arrays(name: str, rows: NDArray[np.bool_], scaler: Scaler, params: Mapping[str, float]) -> Arrays:
        learner = LEARNERS[name]
        return learner.fit(scaler.transform(x[rows]), y[rows], seed, **{key: params[key] for key in learner.space})

    def tune_classifier(name: str) -> tuple[Classifier, Matrix]:
        """Also return its out-of-fold probabilities."""
        study, calibrations = optuna.create_study(sampler=create_sampler(config["sampler"], seed=seed)), []
        for _ in range(config["trials"]):
            trial = study.ask({"features": FEATURE_COUNTS, **LEARNERS[name].space})
            params, scores = trial.params, np.empty((len(y), y.max() + 1))
            for fold, fold_scaler in folds:
                scaler = fold_scaler.select_best(params["features"])
                scores[fold] = SCORERS[name](fit_arrays(name, ~fold, scaler, params), scaler.transform(x[fold]))
            calibrated = softmax(INVERSE_TEMPERATURES[:, None, None] * scores, axis=-1)
            losses = _compute_log_losses(calibrated, y)
            study.tell(trial, losses.min())
            calibrations.append((float(INVERSE_TEMPERATURES[losses.argmin()]), calibrated[losses.argmin()]))
        best = study.best_trial
        inverse_temperature, probabilities = calibrations[best.number]
        scaler = full_scaler.select_best(best.params["features"])
        arrays = fit_arrays(name, np.ones(len(y), bool), scaler, best.params)
        return Classifier(scaler, arrays, inverse_temperature, best.params), probabilities

    # On tables this small, input validation and threads cost more than the fits.
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True), threadpool_limits(1):
        results = {name: tune_classifier(name) for name in LEARNERS}
    votes = np.tensordot(VOTE_WEIGHTS, [results[name][1] for name in VOTERS], axes=1)
    weights = dict(zip(VOTERS, VOTE_WEIGHTS[_compute_log_losses(votes, y).argmin()].tolist(), strict=True))
    return VotingEnsemble({name: classifier for name, (classifier, _) in results.items()}, weights)


def _compute_log_losses(probabilities: Matrix, y: Classes) -> Matrix:
    """One per entry of the first axis. Accuracy would be too coarse, as it changes in steps of one patient."""
    return -np.log(probabilities[:, np.arange(len(y)), y].clip(1e-12)).mean(axis=1)
