"""A snapshot of a search's trials, for the report."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optuna.distributions import BaseDistribution, FloatDistribution

from nnunet_meta.recipe.resolver import BasePlans, apply_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.samplers import get_population_size
from nnunet_meta.search import ranking
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import BASELINE, TrialRecord, format_failure
from nnunet_meta.utils.filesystem import JsonDict

# Candidates of a sampler without generations are grouped in their order.
MIN_GROUP_SIZE = 5
MAX_GROUP_COUNT = 12


@dataclass(frozen=True)
class TrialSummary:
    number: int
    candidate: int
    rung: int | None
    fold: int | None
    state: str
    dice: float | None
    seconds: float | None
    failure: str | None
    params: JsonDict
    recipe: JsonDict
    parameter_count: int | None
    distributions: dict[str, BaseDistribution]

    @classmethod
    def from_record(cls, record: TrialRecord, distributions: dict[str, BaseDistribution]) -> TrialSummary:
        key = record.key
        return cls(
            number=record.number,
            candidate=key.candidate,
            rung=key.rung,
            fold=key.fold,
            state=record.state.name,
            dice=record.dice if record.is_complete else None,
            seconds=record.seconds,
            failure=record.failure and format_failure(record.failure),
            params={name: _round_parameter(value, distributions[name]) for name, value in record.params.items()},
            recipe=record.recipe or {},
            parameter_count=record.parameter_count,
            distributions=distributions,
        )

    @property
    def is_baseline(self) -> bool:
        return self.candidate == BASELINE

    @property
    def stage(self) -> str:
        return f"rung {self.rung}" if self.fold is None else f"fold {self.fold}"

    @property
    def dice_percent(self) -> float:
        assert self.dice is not None
        return 100 * self.dice


def _round_parameter(value: Any, distribution: BaseDistribution) -> Any:
    """The round trip through a log scale changes an inherited value's last digits, so it would count as distinct."""
    if not isinstance(distribution, FloatDistribution):
        return value
    return min(max(float(f"{value:.9g}"), distribution.low), distribution.high)


class SearchHistory:
    """Reads the trials once, so that the report is consistent while the search is running."""

    def __init__(self, search: SearchState) -> None:
        self.search, self.config = search, search.config
        self._records = search.trial_log.read_records()
        with search.store.translate_errors():
            distributions = [trial.distributions for trial in search.trial_log.study.get_trials(deepcopy=False)]
        self.trials = [TrialSummary.from_record(record, distributions[record.number]) for record in self._records]
        self.scored_trials = [trial for trial in self.trials if trial.dice is not None]
        self.first_rung_trials = [trial for trial in self.scored_trials if trial.rung == 0 and not trial.is_baseline]
        """Scores are comparable only within a rung, and only the first rung has every candidate."""

    @property
    def is_running(self) -> bool:
        return bool(self.search.trial_log.find_live_supervisors(self._records))

    @property
    def incumbent(self) -> TrialSummary | None:
        best = self.search.get_incumbent(self._records)
        return self.trials[best.number] if best else None

    @property
    def final_trials(self) -> dict[int, TrialSummary]:
        records = ranking.get_confirmation_trials(self._records)
        return {candidate: self.trials[record.number] for candidate, record in records.items()}

    def get_cumulative_seconds(self, trial: TrialSummary) -> float:
        """Includes the candidate's lower rungs, since a promoted candidate resumes from them."""
        if trial.rung is None:
            return trial.seconds or 0
        siblings = (other for other in self.scored_trials if other.candidate == trial.candidate)
        return sum(other.seconds or 0 for other in siblings if other.rung is not None and other.rung <= trial.rung)

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        """The distributions of the parameters that vary on the first rung."""
        distributions = dict(item for trial in self.first_rung_trials for item in trial.distributions.items())
        return {
            name: distribution
            for name, distribution in distributions.items()
            if len({trial.params[name] for trial in self.list_trials_with(name)}) > 1
        }

    def list_trials_with(self, parameter: str) -> list[TrialSummary]:
        return [trial for trial in self.first_rung_trials if parameter in trial.params]

    @property
    def population_size(self) -> int | None:
        """None if the sampler has no generations."""
        schedule, default_size = self.config.schedule, get_population_size(self.config.sampler)
        if schedule.protocol:
            return schedule.protocol.population
        return default_size and (schedule.population or default_size)

    @property
    def generation_size(self) -> int:
        candidate_count = max((trial.candidate for trial in self.first_rung_trials), default=0)
        return self.population_size or max(MIN_GROUP_SIZE, math.ceil(candidate_count / MAX_GROUP_COUNT))

    def group_by_generation(self) -> dict[int, list[TrialSummary]]:
        size = self.generation_size
        groups: dict[int, list[TrialSummary]] = {}
        for trial in sorted(self.first_rung_trials, key=lambda trial: trial.candidate):
            groups.setdefault((trial.candidate - 1) // size + 1, []).append(trial)
        return groups

    @cached_property
    def parameter_counts(self) -> dict[int, int]:
        """The network's parameter count, by scored candidate."""
        base = BasePlans(self.config.base_plans, self.config.configuration, self.search.dataset.read_dataset_json())

        def count_parameters(trial: TrialSummary) -> int:
            configuration = apply_recipe(base.configuration, Recipe.model_validate(trial.recipe))
            return base.measure_network(configuration).parameter_count

        latest = {trial.candidate: trial for trial in self.scored_trials}
        return {candidate: trial.parameter_count or count_parameters(trial) for candidate, trial in latest.items()}
