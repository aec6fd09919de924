"""Fits the cost model with which the portfolio's trials get equal compute, on whichever device they run.

    taskset -c 0 python -m benchmarks search.step_costs DATASET CONFIG

This times recipes of the default space on this core, and stores the model next to the preprocessed data.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.harness import Harness
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.cohort import Cohort, build_cohort
from nnunet_meta.preprocessing.planning import get_data_directory, load_base_plans
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget.cost_model import CostModel, RuntimeEstimator
from nnunet_meta.search.budget.profiler import measure_step_seconds
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.search.portfolio import CandidateFactory
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json

TRAINER = load_method(DEFAULT_METHOD).trainer
SPACE = SearchSpace.from_table(load_method(DEFAULT_METHOD).space, DEFAULT_METHOD)
TIMED_RECIPE_COUNT = 16
# Slower recipes would take minutes to time, and no search of minutes could use them.
MAX_MULTIPLICATIONS_PER_BATCH = 8e9


@dataclass(frozen=True)
class TrainingTask:
    dataset: Dataset
    base: BasePlans
    cohort: Cohort
    case_cache: CaseCache

    @classmethod
    def open(cls, dataset: str, configuration: str) -> TrainingTask:
        source = Dataset.find(dataset)
        base = load_base_plans(source, PlanOptions(), configuration)[0]
        return cls(source, base, build_cohort(source, PlanOptions()), CaseCache(get_data_directory(source, base)))

    @property
    def cost_model_path(self) -> Path:
        return self.dataset.preprocessed / f"cpu_costs_{self.base.configuration_name}.json"

    @property
    def cost_model(self) -> CostModel:
        return CostModel(self.base, read_json(self.cost_model_path))

    @property
    def tiles_per_case(self) -> float:
        fingerprint = read_json(self.dataset.preprocessed / FINGERPRINT_FILE)
        return RuntimeEstimator(self.cost_model, fingerprint).count_tiles_per_case(self.base.configuration)


@cache
def load_task(name: str) -> TrainingTask:
    """`name` is DATASET:CONFIG. Each worker process loads a task once, and uses one thread."""
    torch.set_num_threads(1)
    return TrainingTask.open(*name.split(":"))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset")
    parser.add_argument("configuration")
    parser.add_argument("--speed", type=float, default=1, help="model a core this many times as fast as this one")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    task = TrainingTask.open(options.dataset, options.configuration)
    base, cases = task.base, task.cohort.folds[0].train[:10]

    def time_step(configuration: JsonDict) -> JsonDict:
        with open_trial_trainer(TRAINER, base, configuration, task.case_cache, cases, torch.device("cpu")) as trainer:
            return {"seconds": measure_step_seconds(trainer)}

    samples = (
        sample
        for _, sample in CandidateFactory(base, BaseRecipe(), SPACE).iterate_samples([])
        if sample["batch_size"] * base.measure_network(sample).multiplication_count < MAX_MULTIPLICATIONS_PER_BATCH
    )
    baselines = [base.resolve_recipe(Recipe(batch_size=batch_size)) for batch_size in (2, 4)]
    timings = []
    for index, configuration in enumerate([*baselines, *islice(samples, TIMED_RECIPE_COUNT)]):
        key = {"dataset": task.dataset.name, "configuration": options.configuration, "recipe": index}
        timings.append((configuration, harness.measure(key, partial(time_step, configuration))["seconds"]))
    cost_model = CostModel.fit(base, timings)
    write_json(task.cost_model_path, [weight / options.speed for weight in cost_model.weights])
    errors = np.abs([cost_model.estimate_step_seconds(timed) / seconds - 1 for timed, seconds in timings])
    print(json.dumps({"baseline_step": timings[0][1], "mean_error": errors.mean(), "max_error": errors.max()}))
