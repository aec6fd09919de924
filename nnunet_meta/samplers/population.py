"""Asynchronous generations: each trial updates one member of the population from the results so far."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from nnunet_meta.exceptions import UserError
from nnunet_meta.samplers.base import HistorySampler, Proposal
from nnunet_meta.samplers.encoding import Points
from nnunet_meta.samplers.history import SamplerHistory

DEFAULT_GENERATIONS = 12


@dataclass(frozen=True)
class Population:
    """Individual `i` is member `i % size` in generation `i // size`."""

    history: SamplerHistory
    size: int
    generations: int

    @property
    def current_index(self) -> int:
        """The latest individual of the member that is being updated."""
        return len(self.history) - self.size

    @property
    def last_generation(self) -> slice:
        end = len(self.history) // self.size * self.size
        return slice(end - self.size, end)

    @property
    def parent_count(self) -> int:
        return math.ceil(self.size / 2)

    @property
    def progress(self) -> float:
        """In (0, 1). It restarts after the last generation, so that a longer study keeps exploring."""
        update_count = self.size * (self.generations - 1)
        return (self.current_index % update_count + 0.5) / update_count

    @cached_property
    def positions(self) -> Points:
        return self.history.encoding.to_positions(self.history.points)

    @property
    def best_position(self) -> Points:
        return self.positions[self.history.rank_individuals()[0]]

    @property
    def personal_best_position(self) -> Points:
        """Of the member that is being updated."""
        return self.positions[self.history.rank_individuals(slice(self.current_index % self.size, None, self.size))[0]]

    def sample_proposal(self, position: Points, rng: Generator) -> Proposal:
        return Proposal(self.history.encoding.sample_point(position, rng))


class PopulationSampler(HistorySampler):
    """The first generation is random. `generations` is the length of the schedule of an annealed update rule."""

    default_population_size: ClassVar[int] = 5

    def __init__(
        self, *, seed: int | None = None, population: int | None = None, generations: int = DEFAULT_GENERATIONS
    ) -> None:
        super().__init__(seed=seed)
        self._size = self.default_population_size if population is None else population
        self._generations = generations
        if min(self._size, generations) < 2:
            raise UserError(f"population and generations must each be at least 2; got {self._size} and {generations}.")

    @abstractmethod
    def propose_update(self, population: Population, rng: Generator) -> Proposal: ...

    def propose_point(self, history: SamplerHistory, rng: Generator) -> Proposal | None:
        if len(history) < self._size or np.isnan(history.losses).all():
            return None
        return self.propose_update(Population(history, self._size, self._generations), rng)
