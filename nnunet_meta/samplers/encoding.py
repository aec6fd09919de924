"""Encodes Optuna's parameters as points in the unit cube, with one gene per parameter.

Parameters are in Optuna's internal representation, in which a category is its index.
A position is a point whose unordered genes are one-hot encoded.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

Points = NDArray[np.float64]


class _Gene(NamedTuple):
    low: float
    high: float
    step: float
    """0 for a continuous parameter."""
    is_log: bool = False
    category_count: int = 0
    """0 for an ordered parameter, which includes a choice among sorted numbers."""


def _create_gene(distribution: BaseDistribution) -> _Gene:
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return _Gene(distribution.low, distribution.high, distribution.step or 0, distribution.log)
    assert isinstance(distribution, CategoricalDistribution)
    choices: list[Any] = list(distribution.choices)
    is_ordered = all(type(choice) in (int, float) for choice in choices) and choices == sorted(choices)
    return _Gene(0, len(choices) - 1, step=1, category_count=0 if is_ordered else len(choices))


class Encoding:
    def __init__(self, space: Mapping[str, BaseDistribution]) -> None:
        self.space = space
        self._low, self._high, self._step, is_log, counts = np.array([*map(_create_gene, space.values())], float).T
        self._is_log, self._category_counts = is_log > 0, counts.astype(int)
        # Half a step beyond the bounds, so that the outermost values are as likely as the others.
        self._start, self._end = self._apply_log(np.array([self._low - self._step / 2, self._high + self._step / 2]))
        self.is_unordered = self._category_counts > 0
        widths = np.maximum(self._category_counts, 1)
        self.is_one_hot = np.repeat(self.is_unordered, widths)
        self._split_indices = np.cumsum(widths)[:-1]

    def encode(self, parameters: Sequence[Mapping[str, float]]) -> Points:
        """A missing parameter is encoded as 0.5."""
        values = np.array([[row.get(name, np.nan) for name in self.space] for row in parameters], float)
        return np.nan_to_num(self._normalize(values), nan=0.5)

    def decode(self, point: Points) -> dict[str, float]:
        return dict(zip(self.space, self._denormalize(point).tolist(), strict=True))

    def snap(self, points: Points) -> Points:
        """Round to the nearest points that encode valid parameters."""
        return self._normalize(self._denormalize(points))

    def to_positions(self, points: Points) -> Points:
        genes = zip(self._category_counts, points.T, self._denormalize(points).T, strict=True)
        return np.column_stack(
            [np.eye(count)[values.astype(int)] if count else column for count, column, values in genes]
        )

    def sample_point(self, position: Points, rng: Generator) -> Points:
        """Convert a position to a point, sampling each category in proportion to its coordinate."""
        point = []
        for count, coordinates in zip(self._category_counts, self.split_by_parameter(position).values(), strict=True):
            if count:
                weights = coordinates.clip(1e-9, None)
                point.append((rng.choice(count, p=weights / weights.sum()) + 0.5) / count)
            else:
                point.append(coordinates[0])
        return np.array(point)

    def split_by_parameter(self, position: Points) -> dict[str, Points]:
        return dict(zip(self.space, np.split(position, self._split_indices), strict=True))

    def _apply_log(self, values: Points) -> Points:
        return np.log(values, out=values.copy(), where=self._is_log)

    def _normalize(self, values: Points) -> Points:
        return (self._apply_log(values) - self._start) / (self._end - self._start)

    def _denormalize(self, points: Points) -> Points:
        values = self._start + points.clip(0, 1) * (self._end - self._start)
        np.exp(values, out=values, where=self._is_log)
        steps = np.round((values - self._low) / np.where(self._step, self._step, 1))
        return np.where(self._step, self._low + steps * self._step, values).clip(self._low, self._high)
