"""The sine cosine algorithm (Mirjalili 2016).

The published equation scales the best position, which biases the search toward the origin. This one scales the
distance to the best position. Nothing then attracts a member to that position, so the wave is centered on it.
"""

import numpy as np
from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.population import Population, PopulationSampler

AMPLITUDE = 2.0


def update_position(position: Points, best: Points, progress: float, rng: Generator) -> Points:
    phase, scale, selector = rng.random((3, *position.shape))
    wave = np.where(selector < 0.5, np.sin(2 * np.pi * phase), np.cos(2 * np.pi * phase))
    return best + AMPLITUDE * (1 - progress) * wave * np.abs(2 * scale * (best - position))


def propose_sca_update(population: Population, rng: Generator) -> Proposal:
    """The step size is proportional to the distance between the personal best and the global best."""
    position = update_position(population.personal_best_position, population.best_position, population.progress, rng)
    return population.sample_proposal(position, rng)


class SCASampler(PopulationSampler):
    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        return propose_sca_update(population, rng)
