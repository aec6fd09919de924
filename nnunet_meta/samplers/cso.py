"""Cat swarm optimization, as in equation 4 of the CSO ResNet-U-Net paper."""

from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.population import Population, PopulationSampler

ATTRACTION = 0.5
EXPLORATION = 0.2


def update_position(position: Points, best: Points, rng: Generator) -> Points:
    """The random term is centered on zero. As published, it drifts to the upper bound."""
    return position + ATTRACTION * (best - position) + EXPLORATION * (rng.random(position.shape) - 0.5)


class CSOSampler(PopulationSampler):
    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        position = population.positions[population.current_index]
        return population.sample_proposal(update_position(position, population.best_position, rng), rng)
