"""The genetic algorithm of the GA-UNet3+ paper: aging evolution (Real et al. 2019) with crossover."""

import numpy as np
from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.ga import apply_crossover, apply_mutation, sample_pair
from nnunet_meta.samplers.population import Population, PopulationSampler

CROSSOVER_PROBABILITY = 0.7
MUTATION_PROBABILITY = 0.2


def select_parents(points: Points, losses: Points, population_size: int, parent_count: int) -> Points:
    """Return the best of the `population_size` most recent evaluated points. Both arrays are in creation order."""
    recent = np.flatnonzero(~np.isnan(losses))[-population_size:]
    return points[recent[np.argsort(losses[recent], kind="stable")[:parent_count]]]


def create_offspring(first: Points, second: Points, rng: Generator) -> Points:
    child = apply_crossover(first, second, rng) if rng.random() < CROSSOVER_PROBABILITY else first
    return apply_mutation(child, MUTATION_PROBABILITY, rng)


class AgingGASampler(PopulationSampler):
    default_population_size = 12

    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        history = population.history
        parents = select_parents(history.points, history.losses, population.size, population.parent_count)
        first, second = sample_pair(parents, rng)
        return Proposal(create_offspring(first, second, rng))
