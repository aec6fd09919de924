"""Sizes the recipe of a run without a search, so that its trainings use the whole budget."""

import math
from dataclasses import dataclass
from functools import cached_property

from nnunet_meta.recipe.fast import create_fraction_counter, resolve_fast_recipe
from nnunet_meta.recipe.length import MIN_EPOCHS
from nnunet_meta.recipe.resolver import MIN_BATCH_SIZE, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.topology import get_patch_size
from nnunet_meta.search.budget import allocation
from nnunet_meta.search.budget.cost_model import RuntimeEstimator
from nnunet_meta.search.budget.training_length import fit_baseline
from nnunet_meta.search.config import ExecutionConfig, SearchConfig
from nnunet_meta.utils.filesystem import JsonDict

MIN_STEP_FRACTION_WITH_MIRRORING = 0.5


@dataclass(frozen=True)
class TrainingBudget:
    estimator: RuntimeEstimator
    execution: ExecutionConfig
    validation_case_count: int
    budget: float | None
    elapsed_seconds: float
    baseline_mode: allocation.BaselineMode = "none"
    baseline_overrides: Recipe = Recipe()  # noqa: RUF009

    @cached_property
    def baseline(self) -> JsonDict | None:
        """The baseline's configuration at its full length."""
        base = self.estimator.cost_model.base
        return None if self.baseline_mode == "none" else base.resolve_recipe(self.baseline_overrides)

    @classmethod
    def from_config(
        cls, config: SearchConfig, estimator: RuntimeEstimator, execution: ExecutionConfig, elapsed_seconds: float
    ) -> TrainingBudget:
        case_count, baseline = len(config.folds[0].val), (config.baseline_mode, config.start.baseline_overrides)
        return cls(estimator, execution, case_count, config.schedule.budget, elapsed_seconds, *baseline)

    def fit_baseline(self, configuration: JsonDict) -> JsonDict | None:
        """Return the baseline that trains beside `configuration`, at its final length."""
        if self.baseline_mode != "equal-time":
            return self.baseline
        cost_model = self.estimator.cost_model
        seconds = cost_model.estimate_training_seconds(configuration)
        return fit_baseline(cost_model.base, seconds, cost_model, self.baseline_overrides)

    def estimate_total_seconds(self, configuration: JsonDict, step_count: float) -> float:
        """Return the working time of the whole command, if each fold trains for `step_count` steps."""
        execution, cost_model = self.execution, self.estimator.cost_model
        confirmation_count = 2 if self.baseline_mode == "equal-time" else 1
        round_count = allocation.count_final_rounds(
            execution.worker_count, execution.training_count, confirmation_count
        )
        seconds = round_count * step_count * cost_model.estimate_step_seconds(configuration)
        if self.baseline and self.baseline_mode == "full":
            seconds += round_count * cost_model.estimate_training_seconds(self.baseline)
        finalization_seconds = self.estimator.estimate_finalization_seconds(
            self.baseline, configuration, self.validation_case_count, execution
        )
        return self.elapsed_seconds + seconds * allocation.TRAINING_OVERHEAD + finalization_seconds

    def count_steps(self, configuration: JsonDict, trained_fraction: float = 0) -> float:
        """Return the steps per fold that the budget affords, if `trained_fraction` of one training is done."""
        if self.budget is None:
            return math.inf
        fixed_seconds = self.estimate_total_seconds(configuration, 0)
        step_seconds = self.estimate_total_seconds(configuration, 1) - fixed_seconds
        one_step_seconds = self.estimator.cost_model.estimate_step_seconds(configuration) * allocation.TRAINING_OVERHEAD
        step_seconds -= trained_fraction * one_step_seconds
        return (self.budget * allocation.USABLE_BUDGET_FRACTION - fixed_seconds) / step_seconds

    def resolve_recipe(self, name: str, overrides: Recipe) -> JsonDict:
        """Without a budget, the fast recipe gets its default compute, and nnU-Net's its full length."""
        cost_model = self.estimator.cost_model
        base = cost_model.base
        if name == "fast":
            configuration = self._resolve_fast_recipe(overrides)
            if overrides.mirror_axes is None and not overrides.epochs and self._is_mirroring_too_slow(configuration):
                return self._resolve_fast_recipe(overrides.apply_changes({"mirror_axes": ()}))
            return configuration
        if self.budget is None or overrides.epochs:
            return base.resolve_recipe(overrides)
        smallest = base.resolve_recipe(overrides, suggested_batch=MIN_BATCH_SIZE)
        seconds = self.count_steps(smallest) * cost_model.estimate_step_seconds(smallest)
        return fit_baseline(base, seconds, cost_model, overrides)

    def _is_mirroring_too_slow(self, configuration: JsonDict) -> bool:
        """Mirroring multiplies the time of each prediction by 8 in 3D."""
        unmirrored = apply_recipe(configuration, get_recipe(configuration).apply_changes({"mirror_axes": ()}))
        min_steps = max(MIN_EPOCHS, self.count_steps(unmirrored) * MIN_STEP_FRACTION_WITH_MIRRORING)
        return self.count_steps(configuration) < min_steps

    def _resolve_fast_recipe(self, overrides: Recipe) -> JsonDict:
        base = self.estimator.cost_model.base
        if self.budget is None:
            return resolve_fast_recipe(base, create_fraction_counter(base), overrides)
        configuration = resolve_fast_recipe(base, self.count_steps, overrides)
        patch = {"patch_size": get_patch_size(base.configuration, overrides)}
        if configuration["patch_size"] == patch["patch_size"]:
            return configuration
        # A smaller patch needs more tiles, so its prediction can cost more time than its steps save.
        unshrunk = resolve_fast_recipe(base, self.count_steps, overrides.apply_changes(patch))
        fits_memory = base.compute_max_batch_size(unshrunk) >= unshrunk["batch_size"]
        return max(configuration, unshrunk, key=self.count_steps) if fits_memory else configuration

    def check_is_affordable(self, configuration: JsonDict, overrides: Recipe) -> None:
        min_steps = get_recipe(configuration).step_count if overrides.epochs else MIN_EPOCHS
        if self.budget and self.count_steps(configuration) < min_steps:
            raise allocation.build_budget_error(
                self.budget,
                self.estimate_total_seconds(configuration, min_steps),
                f"preprocessing, {min_steps} training steps and prediction",
                "or lower epochs" if overrides.epochs else "or set a smaller network, as in --set filters=4",
            )
