"""The initial design: candidates that a search tries before it consults its sampler."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import optuna

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.recipe.method import Method
from nnunet_meta.recipe.resolver import MIN_BATCH_SIZE, BasePlans, count_stages, get_recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe, ModelLimits
from nnunet_meta.utils.filesystem import JsonDict, read_json

MAX_SAMPLED_CANDIDATES = 100
PORTFOLIO_FILE = Path(__file__).with_name("portfolio.json")


def read_portfolio() -> dict[str, list[JsonDict]]:
    """Read the recipes for `short` and `long` trainings, which scripts/portfolio/build.py writes."""
    return read_json(PORTFOLIO_FILE)


def list_default_candidates(method: Method, published: JsonDict) -> list[JsonDict]:
    """Return a paper's recipe, or the portfolio for short trainings."""
    if method.recipe.get_settings():
        return [{"dropout": 0.0, "depth": count_stages(published), **get_recipe(published).get_settings()}]
    return [resolve_batch_size(entry, method, published) for entry in read_portfolio()["short"]]


def resolve_batch_size(entry: JsonDict, method: Method, configuration: JsonDict) -> JsonDict:
    """Convert `batch_voxels` to a batch size. The voxel count transfers between datasets, as it sets the step time."""
    values = dict(entry)
    batch_size = round(values.pop("batch_voxels") / math.prod(configuration["patch_size"]))
    return values | {"batch_size": min(max(batch_size, MIN_BATCH_SIZE), method.space["batch_size"]["high"])}


def list_long_training_candidates(method: Method, published: JsonDict) -> list[JsonDict]:
    """Return the portfolio for long trainings at the planned batch size, clipped to the method's space."""
    if method.recipe.get_settings():
        return []
    batch = {"batch_size": min(published["batch_size"], method.space["batch_size"]["high"])}
    return [entry | batch for entry in read_portfolio()["long"]]


@dataclass(frozen=True)
class CandidateFactory:
    """Builds candidates from points of a search space."""

    base: BasePlans
    base_recipe: BaseRecipe
    space: SearchSpace

    def resolve(self, values: JsonDict) -> JsonDict:
        return resolve_candidate(self.base, self.base_recipe, values)

    def project(self, entries: list[JsonDict]) -> list[JsonDict]:
        """Drop the keys that lie outside the space, then duplicates and entries that cannot be built."""
        portfolio: list[JsonDict] = []
        for values in map(self.space.filter_values, entries):
            if values and values not in portfolio:
                with suppress(UserError):
                    self.resolve(values)
                    portfolio.append(values)
        return portfolio

    def iterate_samples(self, portfolio: list[JsonDict]) -> Iterator[tuple[JsonDict, JsonDict]]:
        """Yield the values and configurations of `portfolio`, then of a fixed random sample."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
        for values in portfolio:
            study.enqueue_trial(self.space.to_trial_params(values))
        for _ in range(MAX_SAMPLED_CANDIDATES):
            values = self.space.suggest(study.ask(), self.base_recipe.recipe)
            with suppress(UserError):
                yield values, self.resolve(values)

    def find_feasible(self, portfolio: list[JsonDict], limits: ModelLimits, estimator: RuntimeEstimator) -> JsonDict:
        """Find a candidate within `limits`, so that the search has a finalist or fails before any long work."""
        violations = set()
        for values, configuration in self.iterate_samples(portfolio):
            if not (option := limits.find_violation(configuration, estimator)):
                return values
            violations.add(option)
        raise UserError(
            f"None of {MAX_SAMPLED_CANDIDATES} recipes from the space is within {format_truncated_list(violations)}. "
            "Raise that limit, or allow smaller networks with --space or --set."
        )
