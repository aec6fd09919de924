"""Shifted, rotated quadratics with mixed parameter types, as test problems for samplers."""

from functools import cache

import numpy as np
import optuna
from scipy import stats

from nnunet_meta.samplers import create_sampler

DEFAULT_TRIAL_COUNT = 60
CHOICES = ["a", "b", "c", "d"]
optuna.logging.set_verbosity(optuna.logging.ERROR)


class Quadratic:
    """Three uniform floats, a log-uniform float, an integer, a category, and a float conditional on that category."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, 1])
        self.center = rng.uniform(0.1, 0.9, 6)
        self.transform = np.geomspace(1, 3, 5)[:, None] * stats.ortho_group.rvs(5, random_state=rng)
        self.penalties = dict(zip(CHOICES, rng.permutation([0, 0.1, 0.2, 0.3]), strict=True))

    def __call__(self, trial: optuna.Trial) -> float:
        point = [trial.suggest_float(name, -5, 5) / 10 + 0.5 for name in "xyz"]
        point.append(np.log10(trial.suggest_float("log", 1e-4, 1, log=True)) / -4)
        point.append(trial.suggest_int("whole", 0, 20) / 20)
        choice = trial.suggest_categorical("choice", CHOICES)
        extra = trial.suggest_float("conditional", 0, 1) - self.center[5] if choice == "a" else 0
        return float(np.sum((self.transform @ (point - self.center[:5])) ** 2) + self.penalties[choice] + extra**2)


@cache
def compute_log_best_losses(sampler: str, seed: int, trial_count: int = DEFAULT_TRIAL_COUNT) -> np.ndarray:
    """Return the logarithm of the best loss after each trial. `seed` selects the problem and seeds the sampler."""
    study = optuna.create_study(sampler=create_sampler(sampler, seed=seed))
    study.optimize(Quadratic(seed), trial_count)
    return np.log(np.minimum.accumulate([trial.value for trial in study.get_trials(deepcopy=False)]))
