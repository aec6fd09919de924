"""A study's trials as individuals, from which every sampler derives its state."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from nnunet_meta.samplers.encoding import Encoding, Points

# The system attribute that holds a trial's proposed genes and its sampler state.
PROPOSAL_ATTRIBUTE = "nnunet_meta:proposal"
FAILED, PRUNED, COMPLETE = range(3)


class Fitness(NamedTuple):
    """Compared lexicographically; greater is better."""

    outcome: int
    fidelity: int = 0
    """The rung, or the step at which the trial was pruned."""
    score: float = -math.inf


def _get_fitness(trial: FrozenTrial, direction: StudyDirection) -> Fitness:
    if trial.value is None or math.isnan(trial.value):
        return Fitness(FAILED)
    score = trial.value if direction == StudyDirection.MAXIMIZE else -trial.value
    if trial.state == TrialState.COMPLETE:
        return Fitness(COMPLETE, trial.user_attrs.get("rung") or 0, score)
    return Fitness(PRUNED, trial.last_step or 0, score)


@dataclass
class Individual:
    active_parameters: dict[str, float]
    genes: dict[str, float]
    """Also includes the conditional parameters that are inactive."""
    state: dict[str, list[float]]
    results: list[Fitness] = field(default_factory=list)

    @property
    def best_fitness(self) -> Fitness | None:
        return max(self.results, default=None)


def collect_individuals(trials: Iterable[FrozenTrial], direction: StudyDirection) -> list[Individual]:
    """Return them in creation order. A promotion or a retry repeats a point, so it is the same individual."""
    individuals: dict[frozenset[tuple[str, float]], Individual] = {}
    for trial in trials:
        proposal = trial.system_attrs.get(PROPOSAL_ATTRIBUTE, {})
        proposed = proposal.get("genes", {})
        # Copied, as another thread may be updating one and then the other.
        params, distributions = trial.params.copy(), trial.distributions.copy()
        suggested = {
            name: distribution.to_internal_repr(params[name])
            for name, distribution in distributions.items()
            if name in params and not distribution.single()
        }
        if active := suggested or proposed:
            individual = Individual(active, proposed | suggested, proposal.get("memory", {}))
            individual = individuals.setdefault(frozenset(active.items()), individual)
            if trial.state.is_finished() and not trial.user_attrs.get("blameless"):
                individual.results.append(_get_fitness(trial, direction))
    return list(individuals.values())


@dataclass(frozen=True)
class SamplerHistory:
    encoding: Encoding
    individuals: Sequence[Individual]

    def __len__(self) -> int:
        return len(self.individuals)

    @cached_property
    def points(self) -> Points:
        return self.encoding.encode([individual.genes for individual in self.individuals])

    @cached_property
    def _fitnesses(self) -> list[Fitness | None]:
        return [individual.best_fitness for individual in self.individuals]

    @cached_property
    def outcomes(self) -> Points:
        """NaN for an unfinished individual."""
        return np.array([fitness.outcome if fitness else np.nan for fitness in self._fitnesses])

    @cached_property
    def losses(self) -> Points:
        """Ranks from 0 (best) to 1, so that no sampler depends on the objective's scale. NaN if unfinished."""
        order = sorted(set(filter(None, self._fitnesses)), reverse=True)
        ranks = {fitness: rank / max(1, len(order) - 1) for rank, fitness in enumerate(order)}
        return np.array([ranks[fitness] if fitness else np.nan for fitness in self._fitnesses])

    def rank_individuals(self, subset: slice = slice(None)) -> NDArray[np.intp]:
        """Return the indices in `subset`, best first and unfinished last."""
        return np.arange(len(self))[subset][np.argsort(self.losses[subset], kind="stable")]

    @cached_property
    def _is_inactive(self) -> NDArray[np.bool_]:
        """By individual and parameter."""
        names = self.encoding.space
        is_inactive = np.array([[name not in each.active_parameters for name in names] for each in self.individuals])
        # A running trial may still omit any parameter that a complete trial omitted.
        is_inactive[np.isnan(self.outcomes)] |= is_inactive[self.outcomes == COMPLETE].any(axis=0)
        return is_inactive

    def find_inactive_parameters(self, points: Points) -> NDArray[np.bool_]:
        """Predict each point's inactive parameters, where one categorical parameter has determined that so far."""
        prediction = np.zeros(points.shape, bool)
        is_finished = ~np.isnan(self.losses)
        observed, is_inactive = self.points[is_finished], self._is_inactive[is_finished]
        for gene in np.flatnonzero(is_inactive.any(axis=0)):
            for condition in np.flatnonzero(self.encoding.is_unordered):
                disabling = observed[is_inactive[:, gene], condition]
                if not np.isin(disabling, observed[~is_inactive[:, gene], condition]).any():
                    prediction[:, gene] = np.isin(points[:, condition], disabling)
        return prediction

    def is_new(self, points: Points, min_distance: float) -> NDArray[np.bool_]:
        """Whether each point differs from every individual by `min_distance` in some active parameter."""
        is_near = (np.abs(points[:, None] - self.points) < min_distance) | self._is_inactive
        return ~is_near.all(axis=2).any(axis=1)
