"""A steady-state genetic algorithm: the second phase of the PSO-GA U-Net paper."""

import numpy as np
from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.population import Population, PopulationSampler

MUTATION_PROBABILITY = 0.1


def apply_crossover(first: Points, second: Points, rng: Generator) -> Points:
    return np.where(rng.random(first.shape) < 0.5, first, second)


def apply_mutation(point: Points, probability: float, rng: Generator) -> Points:
    """Resample each gene uniformly with `probability`."""
    uniform, resampled = rng.random((2, *point.shape))
    return np.where(uniform < probability, resampled, point)


def sample_pair(parents: Points, rng: Generator) -> Points:
    return rng.choice(parents, 2, replace=len(parents) < 2)


def create_offspring(parents: Points, rng: Generator) -> Points:
    first, second = sample_pair(parents, rng)
    return apply_mutation(apply_crossover(first, second, rng), MUTATION_PROBABILITY, rng)


class GASampler(PopulationSampler):
    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        history = population.history
        return Proposal(create_offspring(history.points[history.rank_individuals()[: population.parent_count]], rng))
