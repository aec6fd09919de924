"""Algorithm 1 of the PSO-GA U-Net paper: PSO updates a generation's better half, whose offspring replace the rest."""

import numpy as np
from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.ga import create_offspring
from nnunet_meta.samplers.population import Population, PopulationSampler
from nnunet_meta.samplers.pso import update_particle


class PSOGASampler(PopulationSampler):
    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        history = population.history
        parents = history.rank_individuals(population.last_generation)[: population.parent_count]
        if population.current_index in parents or np.isnan(history.losses[population.current_index]):
            return update_particle(population, rng)
        return Proposal(create_offspring(history.points[parents], rng))
