"""The slime mould algorithm (Li et al. 2020).

The published equations scale positions, which biases the search toward the origin. Here the origin is the best one.
"""

import numpy as np
from numpy.random import Generator

from nnunet_meta.samplers.base import Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.population import Population, PopulationSampler

RESTART_PROBABILITY = 0.03


def compute_weight(loss: float, losses: Points, shape: tuple[int, ...], rng: Generator) -> Points:
    """Return the paper's W: above 1 in the population's better half, and below 1 in the other."""
    relative_loss = (loss - losses.min()) / (np.ptp(losses) or 1)
    return 1 + (1 if loss <= np.median(losses) else -1) * rng.random(shape) * np.log10(relative_loss + 1)


def compute_step(offset: Points, pair: Points, weight: Points, loss: float, progress: float, rng: Generator) -> Points:
    """`offset`, the two random members in `pair` and `loss` are all relative to the best individual."""
    selector, oscillation, contraction = rng.random((3, *offset.shape))
    approach = np.arctanh(1 - progress) * (2 * oscillation - 1) * (weight * pair[0] - pair[1])
    return np.where(selector < np.tanh(loss), approach, (1 - progress) * (2 * contraction - 1) * offset)


def propose_sma_update(population: Population, rng: Generator) -> Proposal:
    if rng.random() < RESTART_PROBABILITY:
        return Proposal(rng.random(population.history.points.shape[1:]))
    best, index = population.best_position, population.current_index
    # An unfinished member gets the median rank.
    offsets, losses = population.positions[index:] - best, np.nan_to_num(population.history.losses[index:], nan=0.5)
    weight = compute_weight(losses[0], losses, best.shape, rng)
    step = compute_step(offsets[0], rng.choice(offsets, 2, replace=False), weight, losses[0], population.progress, rng)
    return population.sample_proposal(best + step, rng)


class SMASampler(PopulationSampler):
    default_population_size = 10

    def propose_update(self, population: Population, rng: Generator) -> Proposal:
        return propose_sma_update(population, rng)
