"""Particle swarm optimization (Kennedy and Eberhart 1995), as in equations 6 to 8 of the PSO-GA U-Net paper."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.population import Population, PopulationSampler

INERTIA = 0.7
ATTRACTION = 1.5


def update_velocity(velocity: Points, position: Points, personal_best: Points, best: Points, rng: Generator) -> Points:
    cognitive, social = ATTRACTION * rng.random((2, *position.shape))
    return INERTIA * velocity + cognitive * (personal_best - position) + social * (best - position)


def update_position(position: Points, velocity: Points, is_one_hot: NDArray[np.bool_]) -> Points:
    """A category is sampled from the softmax of its velocities."""
    return np.where(is_one_hot, np.exp(velocity), (position + velocity).clip(0, 1))


def update_particle(population: Population, rng: Generator) -> Proposal:
    encoding, index = population.history.encoding, population.current_index
    position, state = population.positions[index], population.history.individuals[index].state
    zero_velocity = encoding.split_by_parameter(np.zeros_like(position))
    velocity = np.concatenate([state.get(name, zeros) for name, zeros in zero_velocity.items()])
    velocity = update_velocity(velocity, position, population.personal_best_position, population.best_position, rng)
    point = encoding.sample_point(update_position(position, velocity, encoding.is_one_hot), rng)
    return Proposal(point, {name: values.tolist() for name, values in encoding.split_by_parameter(velocity).items()})


class PSOSampler(PopulationSampler):
    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        return update_particle(population, rng)
