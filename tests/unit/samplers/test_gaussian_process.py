import numpy as np
import optuna
import pytest

from nnunet_meta.samplers import create_sampler, gaussian_process
from nnunet_meta.samplers.auto import build_acquisition_function
from nnunet_meta.samplers.encoding import Encoding
from nnunet_meta.samplers.gaussian_process import GaussianProcess, standardize_scores
from nnunet_meta.samplers.history import SamplerHistory, collect_individuals
from tests.helpers.quadratics import Quadratic

ORDERED = np.ones(3, bool)


def build_history(study):
    space = {name: kind for trial in study.trials for name, kind in trial.distributions.items()}
    return SamplerHistory(Encoding(space), collect_individuals(study.trials, study.direction))


def test_gaussian_process_fits_quadratic_and_is_uncertain_far_from_data():
    inputs, queries = np.random.default_rng(0).random((2, 25, 3))
    targets = [-((points - 0.3) ** 2 @ [1, 4, 0]) for points in (inputs, queries)]
    process = GaussianProcess.fit(inputs, ORDERED, targets[0])
    assert process.predict(queries)[0] == pytest.approx(targets[1], abs=0.1)
    assert process.predict(inputs)[1].max() < process.predict(inputs + 1)[1].min()


def test_posterior_gradient_matches_finite_differences(monkeypatch):
    rng, fit, errors = np.random.default_rng(0), gaussian_process.minimize, []

    def minimize_with_check(loss, start, **options):
        point, step = rng.normal(size=len(start)) / 2, 1e-6 * rng.normal(size=len(start))
        errors.append((loss(point + step)[0] - loss(point - step)[0]) / (2 * loss(point)[1] @ step) - 1)
        return fit(loss, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", minimize_with_check)
    GaussianProcess.fit(rng.random((15, 3)), ORDERED, rng.normal(size=15))
    assert errors == [pytest.approx(0, abs=1e-4)]


def test_standardize_scores_is_invariant_to_worst_outlier():
    targets = [standardize_scores(np.array([worst, 0.5, 0.6, 0.7, 0.71, 0.9])) for worst in (0.4, -1e9, -np.inf)]
    assert (np.diff(targets[0]) > 0).all()
    assert np.array_equal(targets[0], targets[1])
    assert np.array_equal(targets[0], targets[2])


def test_find_inactive_parameters_infers_categorical_condition():
    study = optuna.create_study(sampler=create_sampler("random", seed=0))
    study.optimize(Quadratic(0), 20)
    history = build_history(study)
    is_inactive = dict(
        zip(history.encoding.space, history.find_inactive_parameters(history.points).T.tolist(), strict=True)
    )
    assert is_inactive.pop("conditional") == [trial.params["choice"] != "a" for trial in study.trials]
    assert not np.any(list(is_inactive.values()))


def test_acquisition_is_invariant_to_rung_offset():
    def compute_acquisition(gain):
        study = optuna.create_study(direction="maximize")
        for x, rung in [(0.1, 0), (0.3, 0), (0.5, 0), (0.9, 0), (0.3, 1), (0.5, 1)]:
            study.enqueue_trial({"x": x}, user_attrs={"rung": rung})
            trial = study.ask()
            study.tell(trial, (gain + x / 100) * rung - (trial.suggest_float("x", 0, 1) - 0.42) ** 2)
        return build_acquisition_function(build_history(study))(np.linspace(0, 1, 11)[:, None])

    assert compute_acquisition(0.01) == pytest.approx(compute_acquisition(100), abs=1e-4)
