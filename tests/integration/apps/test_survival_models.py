"""The classifiers, and that cross-validation detects a signal without leakage."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from nnunet_meta.apps.survival import cross_validation
from nnunet_meta.apps.survival.classifiers import PROBABILITY_SMOOTHING, SCORERS, VOTERS
from nnunet_meta.apps.survival.features import FeatureSchema
from nnunet_meta.apps.survival.learners import LEARNERS, MAX_NETWORK_ITERATIONS
from nnunet_meta.apps.survival.model import SurvivalModel
from nnunet_meta.apps.survival.results import TuningConfig
from nnunet_meta.apps.survival.tuning import create_stratified_folds, fit_ensemble

SHORT_TUNING = TuningConfig(sampler="pso", trials=2, seed=0)


@pytest.fixture(autouse=True)
def _use_one_process(monkeypatch):
    monkeypatch.setattr(cross_validation, "count_usable_cores", lambda: 1)


def generate_cohort(patient_count=90, feature_count=150, column=77):
    """One feature predicts the class, on a scale far below the others'. Some values are missing."""
    rng, y = np.random.default_rng(0), np.arange(patient_count) % 3
    x = rng.normal(size=(patient_count, feature_count)) * 1000
    x[rng.random(x.shape) < 0.05] = np.nan
    x[:, column], x[:, 1], x[:, 2] = (y + rng.normal(0, 0.2, patient_count)) / 1000, np.nan, 7
    return x, y


def score_nested_cv(x, y):
    scores = cross_validation.score_models(cross_validation.run_nested_cv(x, y, SHORT_TUNING).predictions, y)
    return {name: model["accuracy"] for name, model in scores["models"].items()}, scores


@pytest.mark.filterwarnings("error")
def test_nested_cv_detects_signal_with_every_classifier_and_no_baseline():
    accuracy, scores = score_nested_cv(*generate_cohort())
    assert accuracy["vote"] > 0.85
    assert min(accuracy[name] for name in LEARNERS) > 0.6
    assert max(accuracy[name] for name in cross_validation.BASELINES) < 0.45
    assert max(scores["vote_p"].values()) < 1e-4


def test_nested_cv_scores_shuffled_labels_at_chance():
    # Among so many features, a selection outside the folds would find some that fit any labels.
    x, y = generate_cohort(feature_count=2000)
    _, scores = score_nested_cv(x, np.random.default_rng(1).permutation(y))
    for model in scores["models"].values():
        assert model["interval"][0] < 1 / 3
        assert model["accuracy"] > 0.18


def test_nested_cv_never_fits_on_predicted_patients(monkeypatch):
    x, y = generate_cohort(30, 10, 5)
    x[:, 3], ensemble = np.arange(30), fit_ensemble(x, y, SHORT_TUNING)
    fitted, predicted, predict_unpatched = [], [], cross_validation.predict_with_baselines

    def record_fit(rows, *_):
        fitted.append(set(rows[:, 3]))
        return ensemble

    def record_prediction(*arguments):
        predicted.append(set(arguments[-1][:, 3]))
        return predict_unpatched(*arguments)

    monkeypatch.setattr(cross_validation, "fit_ensemble", record_fit)
    monkeypatch.setattr(cross_validation, "predict_with_baselines", record_prediction)
    cross_validation.run_nested_cv(x, y, SHORT_TUNING)
    assert sorted(patient for fold in predicted for patient in fold) == list(range(30))
    assert fitted == [set(range(30)) - fold for fold in [*predicted, set()]]


def test_ensemble_with_age_signal_votes_by_weight_and_round_trips(tmp_path):
    x, y = generate_cohort(60, 10, column=0)
    ensemble = fit_ensemble(x[:45], y[:45], TuningConfig(sampler="auto", trials=5, seed=0))
    assert (
        np.mean(cross_validation.predict_with_baselines(ensemble, x[:45], y[:45], x[45:])["age alone"] == y[45:]) > 0.85
    )
    probabilities = ensemble.predict_probabilities(x)
    assert probabilities["vote"] == pytest.approx(sum(ensemble.weights[name] * probabilities[name] for name in VOTERS))
    assert probabilities["vote"].sum(axis=1) == pytest.approx(1)

    SurvivalModel(FeatureSchema(channels=["t1"], regions={"a": (1,)}), list("abcdefghij"), ensemble).save(
        tmp_path / "m.json", {}
    )
    for name, reloaded in SurvivalModel.load(tmp_path / "m.json").ensemble.predict_probabilities(x).items():
        assert reloaded == pytest.approx(probabilities[name], abs=1e-12)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scorers_match_scikit_learn():
    rng, y = np.random.default_rng(0), np.arange(90) % 3
    x, x_test = rng.normal(size=(90, 4)) + y[:, None], rng.normal(size=(200, 4)) + 1

    def compute_scores(name, **settings):
        return SCORERS[name](LEARNERS[name].fit(x, y, 0, **settings), x_test)

    margins = [SVC(C=2, gamma=0.25).fit(x, y == index).decision_function(x_test) for index in range(3)]
    assert compute_scores("svm", cost=2, gamma=1) == pytest.approx(np.transpose(margins), abs=1e-3)
    knn = KNeighborsClassifier(9).fit(x, y)
    assert np.exp(compute_scores("knn", share=0.1)) - PROBABILITY_SMOOTHING == pytest.approx(knn.predict_proba(x_test))
    network = MLPClassifier([5], "tanh", solver="lbfgs", alpha=1, max_iter=MAX_NETWORK_ITERATIONS, random_state=0).fit(
        x, y
    )
    assert softmax(compute_scores("network", width=5, decay=1), axis=-1) == pytest.approx(network.predict_proba(x_test))
    # The two forests have different bootstrap samples.
    forest = RandomForestClassifier(max_depth=8, random_state=0).fit(x, y).predict_proba(x_test)
    assert np.abs(np.exp(compute_scores("forest", depth=8, leaf=1)) - PROBABILITY_SMOOTHING - forest).mean() < 0.04


def test_stratified_folds_keep_class_of_three_in_every_inner_fit():
    y = np.repeat([0, 1, 2], [14, 3, 13])
    for outer in create_stratified_folds(y, 5, 0):
        assert all(set(y[~outer][~inner]) == {0, 1, 2} for inner in create_stratified_folds(y[~outer], 4, 0))


def test_score_models_matches_worked_example():
    y, vote = np.repeat([0, 1, 2], [4, 3, 3]), np.array([0, 0, 0, 1, 1, 1, 0, 2, 2, 2])
    scores = cross_validation.score_models({"vote": vote, "most common class": 0 * y, "age alone": vote}, y)
    assert scores["models"]["vote"]["confusion"] == [[3, 1, 0], [1, 2, 0], [0, 0, 3]]
    assert scores["models"]["vote"]["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)
    short = scores["models"]["most common class"]["classes"]["short"]
    assert short == pytest.approx({"precision": 0.4, "recall": 1, "f1": 4 / 7})
    # Of the discordant patients, the vote is correct for five and the baseline for one.
    assert scores["vote_p"] == pytest.approx({"most common class": 14 / 64, "age alone": 1})
