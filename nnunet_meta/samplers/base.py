"""The base class of the samplers, whose only state is the study."""

import zlib
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from nnunet_meta.samplers.encoding import Encoding, Points
from nnunet_meta.samplers.history import PROPOSAL_ATTRIBUTE, SamplerHistory, collect_individuals

MAX_ATTEMPTS = 30
RANDOM_POINT_COUNT = 200
# A point that is closer than this to a trial in every gene is a duplicate.
DUPLICATE_TOLERANCE = 1e-6


class Proposal(NamedTuple):
    point: Points
    state: dict[str, list[float]] = {}
    """Stored with the trial, such as a particle's velocity by parameter."""


def _get_individual_index(study: Study, trial: FrozenTrial) -> int:
    """Return the trial number less the preceding retries, so that an interruption changes no later proposal."""
    earlier = study.get_trials(deepcopy=False)[: trial.number]
    finished = [other for other in earlier if other.state.is_finished()]
    return len(collect_individuals(finished, study.direction)) + len(earlier) - len(finished)


def _is_new(point: Points, history: SamplerHistory) -> bool:
    return bool(history.is_new(history.encoding.snap(point[None]), DUPLICATE_TOLERANCE)[0])


class HistorySampler(BaseSampler):
    """Stores only its seed, so workers can share a study, and a resumed study equals an uninterrupted one.

    A trial's user attribute `rung` is its fidelity. Without it, all complete trials have the same fidelity.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self._seed: Any = np.random.SeedSequence().entropy if seed is None else seed

    @abstractmethod
    def propose_point(self, history: SamplerHistory, rng: Generator) -> Proposal | None:
        """Return None to request a random point."""

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        self._raise_error_if_multi_objective(study)
        space: dict[str, BaseDistribution] = {}
        for other in study.get_trials(deepcopy=False):
            # An atomic update: iterating would fail when another thread adds a parameter.
            space |= other.distributions
        return {name: distribution for name, distribution in sorted(space.items()) if not distribution.single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        encoding = Encoding(search_space)

        def read_other_trials() -> list[FrozenTrial]:
            return [other for other in study.get_trials(deepcopy=False) if other.number != trial.number]

        others = read_other_trials()
        if not (history := SamplerHistory(encoding, collect_individuals(others, study.direction))):
            return {}
        rng = np.random.default_rng([self._seed, _get_individual_index(study, trial)])
        for _ in range(MAX_ATTEMPTS):
            point, state = self._propose_unique_point(history, rng)
            genes = encoding.decode(point)
            # Optuna has no public setter for system attributes; its own samplers use this one.
            study._storage.set_trial_system_attr(trial._trial_id, PROPOSAL_ATTRIBUTE, {"genes": genes, "memory": state})
            # If two workers proposed the same point concurrently, at least one now reads the other's proposal.
            finished_count, others = sum(other.state.is_finished() for other in others), read_other_trials()
            if finished_count == len(others):
                break
            previous, history = history, SamplerHistory(encoding, collect_individuals(others, study.direction))
            if _is_new(point, history) or not _is_new(point, previous):
                break
        return {name: search_space[name].to_external_repr(value) for name, value in genes.items()}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        seed = zlib.crc32(f"{self._seed} {_get_individual_index(study, trial)} {param_name}".encode())
        return RandomSampler(seed).sample_independent(study, trial, param_name, param_distribution)

    def _propose_unique_point(self, history: SamplerHistory, rng: Generator) -> Proposal:
        for _ in range(MAX_ATTEMPTS):
            proposal = self.propose_point(history, rng)
            if proposal is None:
                break
            if _is_new(proposal.point, history):
                return proposal
        points = history.encoding.snap(rng.random((RANDOM_POINT_COUNT, len(history.encoding.space))))
        return Proposal(points[np.argmax(history.is_new(points, DUPLICATE_TOLERANCE))])
