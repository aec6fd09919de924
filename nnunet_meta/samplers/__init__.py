"""Optuna samplers by name."""

from collections.abc import Callable

from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from nnunet_meta.exceptions import UserError, get_choice
from nnunet_meta.samplers.aging_ga import AgingGASampler
from nnunet_meta.samplers.auto import AutoSampler
from nnunet_meta.samplers.cso import CSOSampler
from nnunet_meta.samplers.ga import GASampler
from nnunet_meta.samplers.population import PopulationSampler
from nnunet_meta.samplers.pso import PSOSampler
from nnunet_meta.samplers.pso_ga import PSOGASampler
from nnunet_meta.samplers.sca import SCASampler
from nnunet_meta.samplers.sma import SMASampler
from nnunet_meta.samplers.ssho import SSHOSampler

__all__ = ["SAMPLERS", "create_sampler"]

SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "auto": AutoSampler,
    "pso": PSOSampler,
    "ga": GASampler,
    "pso-ga": PSOGASampler,
    "aging-ga": AgingGASampler,
    "cso": CSOSampler,
    "sma": SMASampler,
    "sca": SCASampler,
    "ssho": SSHOSampler,
    "tpe": TPESampler,
    "random": RandomSampler,
}


def create_sampler(
    name: str, *, seed: int | None = None, population: int | None = None, generations: int | None = None
) -> BaseSampler:
    """Create a sampler for any single-objective Optuna study.

    Args:
        name: A key of `SAMPLERS`, such as `auto` or `pso-ga`.
        seed: Makes the proposals reproducible.
        population: The population size of a population-based sampler. Each has its own default.
        generations: The number of generations (12) over which a population-based sampler anneals its step size.

    Returns:
        The sampler.

    Raises:
        UserError: `name` is unknown, or `population` or `generations` is below 2 or does not apply to the sampler.
    """
    sampler_class = get_choice("sampler", name, SAMPLERS)
    arguments = {"population": population, "generations": generations}
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if arguments and not is_population_based(name):
        raise UserError(f"Sampler '{name}' has no population. Remove {' and '.join(arguments)}.")
    return sampler_class(seed=seed, **arguments)


def is_population_based(name: str) -> bool:
    return get_population_size(name) is not None


def get_population_size(name: str) -> int | None:
    """Return the sampler's default, or None if it has no population."""
    sampler = create_sampler(name)
    return sampler.default_population_size if isinstance(sampler, PopulationSampler) else None
