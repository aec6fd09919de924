"""A surrogate-assisted evolutionary sampler: it proposes the offspring with the highest upper confidence bound."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nnunet_meta.samplers.base import HistorySampler, Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.ga import apply_crossover
from nnunet_meta.samplers.history import COMPLETE, SamplerHistory
from nnunet_meta.samplers.pso import update_velocity

STARTUP_TRIAL_COUNT = 3
PARENT_COUNT = 5
OFFSPRING_COUNT = 200
# One per generation. The first generation's parents are trials; later parents are the best-scoring offspring.
MUTATION_SIGMAS = (0.25, 0.1)
EXPLORATION_WEIGHT = 1.0
# A proposal differs from every trial by this fraction of some parameter's range, as a near duplicate is uninformative.
MIN_DISTANCE = 0.03
# Fitting time is cubic in this. Half are the best observations and half the most recent.
MAX_OBSERVATION_COUNT = 200


def generate_offspring(parents: Points, is_unordered: NDArray[np.bool_], sigma: float, rng: Generator) -> Points:
    """Create half by a particle swarm step and half by crossover. `parents` are sorted, best first."""
    # Particles have no state here: another parent is the personal best, and the difference of two more the velocity.
    position, personal_best, head, tail = parents[rng.integers(len(parents), size=(4, OFFSPRING_COUNT // 2))]
    particles = position + update_velocity(head - tail, position, personal_best, parents[0], rng)
    first, second = parents[rng.integers(len(parents), size=(2, OFFSPRING_COUNT // 2))]
    points = np.vstack([particles, apply_crossover(first, second, rng)])
    # On average 1.5 genes mutate: ordered ones by Gaussian noise, unordered ones by uniform resampling.
    mutated = np.where(is_unordered, rng.random(points.shape), points + rng.normal(0, sigma, points.shape))
    return np.where(rng.random(points.shape) < 1.5 / points.shape[1], mutated, points)


def _remove_rung_offsets(indices: NDArray[np.intp], rungs: NDArray[np.intp], scores: Points) -> Points:
    """Subtract the median gain of each promotion, which would otherwise dominate the parameters' effect."""
    table = np.full((indices.max() + 1, rungs.max() + 1), np.nan)
    table[indices, rungs] = np.where(np.isfinite(scores), scores, np.nan)
    gains = [np.nanmedian(gain) if np.isfinite(gain).any() else 0 for gain in np.diff(table).T]
    return scores - np.cumsum([0, *gains])[rungs]


def build_acquisition_function(history: SamplerHistory) -> Callable[[Points], Points]:
    """Return an upper confidence bound on a point's score at the highest rung so far."""
    # Deferred, as importing SciPy would slow `status`.
    from nnunet_meta.samplers.gaussian_process import GaussianProcess, standardize_scores

    observations = [
        (index, *fitness) for index, individual in enumerate(history.individuals) for fitness in individual.results
    ]
    indices, outcomes, rungs, scores = map(np.array, zip(*observations, strict=True))
    rungs, scores = np.where(outcomes == COMPLETE, rungs, 0), np.where(outcomes == COMPLETE, scores, -np.inf)
    targets, encoding = standardize_scores(_remove_rung_offsets(indices, rungs, scores)), history.encoding
    half = MAX_OBSERVATION_COUNT // 2
    subset = np.union1d(np.argsort(targets)[-half:], np.arange(len(targets))[-half:])

    def build_inputs(points: Points, fidelities: Points | float) -> Points:
        is_imputed = history.find_inactive_parameters(points) & ~encoding.is_unordered
        positions = encoding.to_positions(np.where(is_imputed, 0.5, points))
        # Puts two categories at a distance of 0.7.
        positions = np.where(encoding.is_one_hot, 0.25 + positions / 2, positions)
        return np.column_stack([positions, np.broadcast_to(fidelities, len(points))]) if rungs.any() else positions

    inputs = build_inputs(history.points[indices[subset]], rungs[subset] / max(1, rungs.max()))
    is_ordered = np.append(~encoding.is_one_hot, True)[: inputs.shape[1]]
    surrogate = GaussianProcess.fit(inputs, is_ordered, targets[subset])
    return lambda points: np.dot([1, EXPLORATION_WEIGHT], surrogate.predict(build_inputs(points, 1)))


class AutoSampler(HistorySampler):
    def propose_point(self, history: SamplerHistory, rng: Generator) -> Proposal | None:
        complete_count = int(np.sum(history.outcomes == COMPLETE))
        if complete_count < STARTUP_TRIAL_COUNT:
            return None
        encoding, acquisition = history.encoding, build_acquisition_function(history)
        parents = history.points[history.rank_individuals()[: min(PARENT_COUNT, complete_count)]]
        for sigma in MUTATION_SIGMAS:
            points = encoding.snap(np.vstack([parents, generate_offspring(parents, encoding.is_unordered, sigma, rng)]))
            points = points[history.is_new(points, MIN_DISTANCE)]
            if not len(points):
                return None
            parents = points[np.argsort(-acquisition(points))[:PARENT_COUNT]]
        return Proposal(parents[0])
