"""Measures the time of training steps on a few cases, to fit the cost model."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import torch

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.exceptions import UserError
from nnunet_meta.preprocessing.planning import PreprocessingCost, get_data_directory, preprocess_sample
from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.resolver import MIN_BATCH_SIZE, BasePlans, apply_recipe, count_stages, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.topology import shrink_patch
from nnunet_meta.search.budget.allocation import MIN_RUNG_STEPS
from nnunet_meta.search.budget.cost_model import CostModel, compute_cost_features
from nnunet_meta.search.budget.training_length import BatchSizeResolver
from nnunet_meta.training.cuda.graph import WARMUP_STEP_COUNT
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import Hardware, measure_cpu_contention
from nnunet_meta.utils.logging import logger

PROFILING_CASE_COUNT = 3
MAX_PROFILED_CANDIDATES = 10
PROFILING_BUDGET_FRACTION = 0.012
TIMING_SECONDS = 0.4
MAX_TIMED_STEPS = 100
# A fast step is also profiled at larger batch sizes, and a slow one at a smaller batch size.
FAST_STEP_SECONDS, SLOW_STEP_SECONDS = 0.1, 2
# The forward pass of a training step that takes a CPU core a few seconds.
MAX_MULTIPLICATIONS_PER_THREAD = 1e10


@dataclass
class StepProfiler:
    base: BasePlans
    case_cache: CaseCache
    cases: list[str]
    device: torch.device
    preprocessing: PreprocessingCost
    timings: list[tuple[JsonDict, float]]
    contentions: list[float] = field(default_factory=list)

    @property
    def cost_model(self) -> CostModel:
        return CostModel.fit(self.base, self.timings, fmean(self.contentions or [1]))

    def profile_batch_sizes(self, resolve: BatchSizeResolver) -> None:
        planned_size = resolve(None)["batch_size"]
        configuration = resolve(min(MIN_BATCH_SIZE, planned_size))
        while (
            self.profile_configuration(configuration) < FAST_STEP_SECONDS and configuration["batch_size"] < planned_size
        ):
            configuration = resolve(min(4 * configuration["batch_size"], planned_size))

    def is_profiled(self, configuration: JsonDict) -> bool:
        features = [compute_cost_features(self.base, profiled) for profiled, _ in self.timings]
        return compute_cost_features(self.base, self._reduce_patch_size(configuration)) in features

    def profile_configuration(self, configuration: JsonDict) -> float:
        """Return its step time in seconds."""
        try:
            return self._profile_step(configuration)
        except (RuntimeError, MemoryError) as error:
            raise UserError(
                f"The planned network failed in a training step ({str(error).splitlines()[0]}). "
                "If memory ran out, lower --gpu-memory-target, batch_size or patch_size."
            ) from error

    def profile_candidates(self, candidates: Iterator[JsonDict], budget: float | None) -> list[JsonDict]:
        """Return the profiled candidates whose training step succeeded."""
        deadline, runnable = time.monotonic() + (budget or 0) * PROFILING_BUDGET_FRACTION, []
        cause = "none of its combinations can be built"
        for configuration in candidates:
            try:
                self._profile_step(self._reduce_batch_size(configuration))
                runnable.append(configuration)
            except (RuntimeError, MemoryError) as error:
                cause = str(error).splitlines()[0]
                torch.cuda.empty_cache()
            if len(runnable) >= MAX_PROFILED_CANDIDATES or (len(runnable) >= 3 and time.monotonic() > deadline):
                break
        if not runnable:
            raise UserError(f"No recipe of the space completes a training step: {cause}. Change --space or --set.")
        return runnable

    def _reduce_batch_size(self, configuration: JsonDict) -> JsonDict:
        """A step at a paper's batch size can take a minute on a CPU. The cost model extrapolates from a smaller one."""
        estimate_seconds = self.cost_model.estimate_step_seconds
        while configuration["batch_size"] > MIN_BATCH_SIZE and estimate_seconds(configuration) > SLOW_STEP_SECONDS:
            smaller = {"batch_size": max(MIN_BATCH_SIZE, configuration["batch_size"] // 2)}
            configuration = apply_recipe(configuration, get_recipe(configuration).apply_changes(smaller))
        return configuration

    def _reduce_patch_size(self, configuration: JsonDict) -> JsonDict:
        """A step on a 3D patch can take a minute on a CPU too."""
        max_count = MAX_MULTIPLICATIONS_PER_THREAD * torch.get_num_threads() if self.device.type == "cpu" else math.inf
        while configuration["batch_size"] * self.base.measure_network(
            configuration
        ).multiplication_count > max_count and (patch := shrink_patch(configuration)):
            changes = {"patch_size": patch, "depth": count_stages(configuration)}
            configuration = apply_recipe(configuration, get_recipe(configuration).apply_changes(changes))
        return configuration

    def _profile_step(self, configuration: JsonDict) -> float:
        configuration = self._reduce_patch_size(configuration)
        # A short schedule disables compilation.
        short, name = set_step_count(configuration, MIN_RUNG_STEPS, Recipe()), load_method(DEFAULT_METHOD).trainer
        with open_trial_trainer(name, self.base, short, self.case_cache, self.cases, self.device) as trainer:
            seconds = measure_step_seconds(trainer)
        self.timings.append((configuration, seconds))
        self.contentions.append(measure_cpu_contention())
        patch = "x".join(map(str, configuration["patch_size"]))
        logger.info("  %.3g s a step on %d patches of %s", seconds, configuration["batch_size"], patch)
        return seconds


@contextmanager
def open_profiler(
    dataset: Dataset, base: BasePlans, cases: list[str], hardware: Hardware, *configurations: JsonDict
) -> Iterator[StepProfiler]:
    """Preprocess a sample of `cases` for `configurations`, and profile on it with one worker's resources."""
    logger.info("Timing a few steps on %s", hardware.device)
    sample = cases[:: max(1, len(cases) // PROFILING_CASE_COUNT)][:PROFILING_CASE_COUNT]
    with (
        preprocess_sample(dataset, base, sample, *configurations) as preprocessing,
        hardware.limit_to_one_worker() as device,
    ):
        yield StepProfiler(base, CaseCache(get_data_directory(dataset, base)), sample, device, preprocessing, [])


def measure_step_seconds(trainer: RecipeTrainer) -> float:
    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(step_count)]
        losses[-1].item()  # Synchronizes the device.
        return time.perf_counter() - start_time

    trainer.on_train_epoch_start()
    # The first step allocates memory, and a later one is captured as a CUDA graph.
    time_steps(1 + WARMUP_STEP_COUNT * (trainer.device.type == "cuda"))
    if (first_seconds := time_steps(1)) > SLOW_STEP_SECONDS:
        return first_seconds
    step_count = min(math.ceil(TIMING_SECONDS / first_seconds), MAX_TIMED_STEPS)
    return (first_seconds + time_steps(step_count)) / (1 + step_count)
