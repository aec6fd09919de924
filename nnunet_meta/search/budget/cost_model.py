"""Estimates of time and disk space.

The time of a training step is linear in a few counts. The weights are fitted once, and stored with the search.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from scipy.optimize import nnls

from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.patch_growth import compute_mean_batch_size
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.search.budget.allocation import count_final_rounds
from nnunet_meta.search.config import ExecutionConfig, SearchConfig
from nnunet_meta.training.checks import resolve_stored_configuration
from nnunet_meta.training.muon import is_kernel
from nnunet_meta.utils.filesystem import JsonDict

# Regularizes underdetermined weights toward equal contributions to the step time.
PRIOR_STRENGTH = 0.03
# Approximate costs of reading, resampling and writing a case.
SECONDS_PER_CASE = 0.01
SECONDS_PER_VOXEL_AND_LABEL = 2e-7
# Building a final training's network, plotting its progress and saving it.
TRAINING_SETUP_SECONDS = 4
SCORING_TIME_FRACTION = 0.2
REPORT_SECONDS = 4


def compute_cost_features(base: BasePlans, configuration: JsonDict) -> list[float]:
    size, batch_size = base.measure_network(configuration), compute_mean_batch_size(configuration)
    orthogonalization_cost = 0
    if get_recipe(configuration).optimizer == "muon":
        matrices = [sorted((shape[0], math.prod(shape[1:]))) for shape in size.weight_shapes if is_kernel(shape)]
        orthogonalization_cost = sum(short**2 * (2 * long + 17 * short) for short, long in matrices)
    return [
        len(size.weight_shapes),
        batch_size * math.prod(configuration["patch_size"]),
        batch_size * size.activation_count,
        batch_size * size.multiplication_count,
        size.parameter_count,
        orthogonalization_cost,
    ]


@dataclass(frozen=True)
class CostModel:
    base: BasePlans
    weights: Sequence[float]
    cpu_contention: float = 1
    """The slowdown by other processes during profiling. `weights` include it, and it scales all constant costs."""

    @classmethod
    def fit(cls, base: BasePlans, timings: Sequence[tuple[JsonDict, float]], cpu_contention: float = 1) -> CostModel:
        """Minimize the relative error on pairs of a configuration and its measured step time."""
        features = np.array([compute_cost_features(base, configuration) for configuration, _ in timings], float)
        features /= [[seconds] for _, seconds in timings]
        scale, feature_count = np.maximum(features.max(axis=0), 1e-30), features.shape[1]
        prior = PRIOR_STRENGTH * np.eye(feature_count)
        targets = np.concatenate([np.ones(len(timings)), prior.sum(axis=1) / feature_count])
        scaled_weights, _ = nnls(np.vstack([features / scale, prior]), targets)
        return cls(base, np.where(features.any(axis=0), scaled_weights / scale, 0).tolist(), cpu_contention)

    def estimate_step_seconds(self, configuration: JsonDict) -> float:
        return float(np.dot(self.weights, np.array(compute_cost_features(self.base, configuration), float)))

    def estimate_training_seconds(self, configuration: JsonDict) -> float:
        return get_recipe(configuration).step_count * self.estimate_step_seconds(configuration)

    def count_steps(self, seconds: float, configuration: JsonDict) -> float:
        return seconds / self.estimate_step_seconds(configuration)

    def estimate_tile_seconds(self, configuration: JsonDict) -> float:
        """A forward pass on one patch costs about a third of training on it, and needs no optimizer."""
        features = compute_cost_features(self.base, configuration)
        layers, _, activations, multiplications, _, _ = np.multiply(self.weights, features)
        return float(layers + activations + multiplications) / compute_mean_batch_size(configuration) / 3


@dataclass(frozen=True)
class RuntimeEstimator:
    """Estimates the work other than training steps."""

    cost_model: CostModel
    fingerprint: JsonDict

    @classmethod
    def from_config(cls, config: SearchConfig, base: BasePlans, fingerprint: JsonDict) -> RuntimeEstimator:
        return cls(CostModel(base, config.cost_weights, config.cpu_contention), fingerprint)

    @cached_property
    def _shapes(self) -> list[list[int]]:
        """Each training case's shape after nnU-Net's default preprocessing."""
        axes, target = self.cost_model.base.plans["transpose_forward"], self.cost_model.base.configuration["spacing"]
        shapes = []
        for shape, spacing in zip(self.fingerprint["shapes_after_crop"], self.fingerprint["spacings"], strict=True):
            shape, spacing = ([values[axis] for axis in axes] for values in (shape, spacing))
            shapes.append(compute_new_shape(shape, spacing, spacing[: 3 - len(target)] + list(target)).tolist())
        return shapes

    @property
    def _label_count(self) -> int:
        return len(self.cost_model.base.dataset_json["labels"])

    @property
    def case_io_seconds(self) -> float:
        value_count = fmean(map(math.prod, self._shapes)) * self._label_count
        return (SECONDS_PER_CASE + SECONDS_PER_VOXEL_AND_LABEL * value_count) * self.cost_model.cpu_contention

    def count_tiles_per_case(self, configuration: JsonDict) -> float:
        patch_size, image_size = configuration["patch_size"], get_recipe(configuration).image_size
        spacings = self.cost_model.base.configuration["spacing"], configuration["spacing"]

        def count_tiles(shape: list[int]) -> int:
            resized = image_size or compute_new_shape(shape[-len(patch_size) :], *spacings).tolist()
            padded = [max(sizes) for sizes in zip(resized, patch_size, strict=True)]
            slice_count = shape[0] if len(patch_size) == 2 else 1
            return slice_count * math.prod(map(len, compute_steps_for_sliding_window(padded, patch_size, 0.5)))

        return fmean(map(count_tiles, self._shapes))

    def count_scoring_cases(self, configuration: JsonDict, step_count: float) -> int:
        """Count the cases that fit in `SCORING_TIME_FRACTION` of a trial. Predicting costs a third of training."""
        tile_count = SCORING_TIME_FRACTION * 3 * step_count * configuration["batch_size"]
        return int(tile_count / self.count_tiles_per_case(configuration))

    def estimate_prediction_seconds(self, configuration: JsonDict, case_count: int, fold_count: int = 1) -> float:
        mirror_count = 2 ** len(get_recipe(configuration).mirror_axes or ())
        pass_count = self.count_tiles_per_case(configuration) * mirror_count * fold_count
        return case_count * (pass_count * self.cost_model.estimate_tile_seconds(configuration) + self.case_io_seconds)

    def estimate_postprocessing_seconds(self, case_count: int) -> float:
        """nnU-Net evaluates the foreground, then each label."""
        return (self._label_count + 1) * case_count * self.case_io_seconds

    def estimate_finalization_seconds(
        self, baseline: JsonDict | None, finalist: JsonDict, validation_case_count: int, execution: ExecutionConfig
    ) -> float:
        """Estimate everything after the rungs, except the training steps. `baseline` is None if none is trained."""
        worker_count, fold_count, test_count = execution.worker_count, len(execution.folds), execution.test_case_count
        models = [baseline, finalist] if baseline else [finalist]
        validations = [self.estimate_prediction_seconds(model, validation_case_count) for model in models]
        contention = self.cost_model.cpu_contention
        round_count = count_final_rounds(worker_count, execution.training_count, len(models))
        seconds = TRAINING_SETUP_SECONDS * contention * round_count
        seconds += max(validations) * round_count
        seconds -= (max(validations) - min(validations)) * execution.training_count if worker_count == 1 else 0
        if execution.with_report:
            test_seconds = self.estimate_prediction_seconds(finalist, test_count, execution.training_count)
            pass_count = execution.training_count if baseline else execution.baseline_fold_count
            if baseline := baseline or self._resolve_user_baseline(execution.user_baseline):
                test_seconds += self.estimate_prediction_seconds(baseline, test_count, pass_count)
            # On a CPU, the test uses the cores of its job's workers, with a sublinear speedup.
            seconds += test_seconds / (execution.local_worker_count**0.7 if execution.device == "cpu" else 1)
            seconds += self.estimate_postprocessing_seconds(validation_case_count * fold_count)
            seconds += REPORT_SECONDS * contention + 2 * (test_count or validation_case_count) * self.case_io_seconds
        return seconds

    def _resolve_user_baseline(self, configuration: JsonDict | None) -> JsonDict | None:
        """The planned network substitutes for one that the cost model does not cover."""
        planned = self.cost_model.base.configuration
        if configuration and len(configuration["patch_size"]) == len(planned["patch_size"]):
            with suppress(UserError):
                return resolve_stored_configuration(configuration)
        return configuration and resolve_stored_configuration(planned)

    def estimate_checkpoint_bytes(self, configuration: JsonDict) -> float:
        """Two checkpoints (best and final), each with float32 weights and an optimizer state of equal size."""
        return 2 * 2 * 4 * self.cost_model.base.measure_network(configuration).parameter_count
