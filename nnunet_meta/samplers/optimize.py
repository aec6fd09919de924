"""Box-constrained maximization with any sampler."""

from collections.abc import Callable, Sequence

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution

from nnunet_meta.samplers import create_sampler, is_population_based

POPULATION_SIZE = 10


def maximize_objective(
    objective: Callable[[list[float]], float],
    bounds: Sequence[tuple[float, float]],
    *,
    sampler: str,
    trial_count: int,
    seed: int,
) -> list[float]:
    """Return the best point. The first trial is the center of `bounds`, and it wins ties."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    generations = max(2, trial_count // POPULATION_SIZE)
    arguments = {"population": POPULATION_SIZE, "generations": generations} if is_population_based(sampler) else {}
    study = optuna.create_study(direction="maximize", sampler=create_sampler(sampler, seed=seed, **arguments))
    space: dict[str, BaseDistribution] = {str(index): FloatDistribution(*pair) for index, pair in enumerate(bounds)}
    study.enqueue_trial({name: sum(pair) / 2 for name, pair in zip(space, bounds, strict=True)})
    for _ in range(trial_count):
        trial = study.ask(space)
        study.tell(trial, objective([trial.params[name] for name in space]))
    best = study.best_params
    return [best[name] for name in space]
