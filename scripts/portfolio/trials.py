"""Trains the recipes from which `build` learns the portfolio, using only fold 0's training patients.

    python -m scripts.portfolio.trials explore 1:2d:45 2:2d:27
    python -m scripts.portfolio.trials cross 1:2d:45 2:2d:27

`explore` tries each optimizer on the cheapest network, and then the `auto` sampler's proposals. Each recipe trains on
three rungs, up to that many modeled core-seconds. `cross` trains each dataset's own portfolio on the other datasets.
"""

import gc
import json
import math
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import optuna
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from benchmarks.search.step_costs import SPACE, TRAINER, load_task
from nnunet_meta.data.splits import split_holdout
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.samplers import create_sampler
from nnunet_meta.search.budget.allocation import MAX_RUNGS, compute_rung_lengths
from nnunet_meta.search.budget.planner import INNER_VALIDATION_FRACTION
from nnunet_meta.search.budget.training_length import set_training_seconds
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.search.portfolio import resolve_batch_size
from nnunet_meta.training.runner import open_trial_trainer
from nnunet_meta.training.trainer import DivergenceError
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import get_default_device
from scripts.portfolio.selection import TRIALS_FILE, read_trials, select_short_recipes

SCORED_TILE_COUNT = 120
# A recipe that gets fewer steps on the top rung cannot compete, and is not trained.
MIN_STEP_COUNT = 100
CHEAPEST_NETWORK = {
    "filters": 8,
    "max_filters": 64,
    "batch_size": 2,
    "pooling": "strided",
    "norm": "instance",
    "dropout": 0.0,
}


class RungSchedule(NamedTuple):
    task: str
    max_seconds: float

    @classmethod
    def parse(cls, text: str) -> RungSchedule:
        task, _, seconds = text.rpartition(":")
        return cls(task, float(seconds))

    @property
    def dataset(self) -> str:
        return load_task(self.task).dataset.name.partition("_")[2]

    def train_rung(self, values: JsonDict, rung: int, state_path: Path) -> JsonDict:
        task, device = load_task(self.task), torch.device(get_default_device())
        inner = split_holdout(task.cohort.folds[0].train, task.cohort.patients, INNER_VALIDATION_FRACTION)
        seconds, initial_state = (
            compute_rung_lengths(self.max_seconds, MAX_RUNGS)[rung],
            state_path if state_path.exists() else None,
        )
        batched_values = resolve_batch_size(values, load_method(DEFAULT_METHOD), task.base.configuration)
        configuration = resolve_candidate(task.base, BaseRecipe(keys=Recipe(seed=0)), batched_values)
        configuration = set_training_seconds(configuration, seconds, task.cost_model, Recipe())
        gc.collect()
        with open_trial_trainer(
            TRAINER, task.base, configuration, task.case_cache, inner.train, device, initial_state=initial_state
        ) as trainer:
            try:
                trainer.train_epochs()
                score = trainer.score_cases(inner.val[: int(SCORED_TILE_COUNT / task.tiles_per_case)]).rank_value
            except DivergenceError:
                score = 0
            trainer.save_trial_state(state_path, finished=True)
        row = {"dataset": self.dataset, "values": values, "rung": rung, "seconds": round(seconds)}
        return row | {"steps": get_recipe(configuration).step_count, "score": round(score, 5)}

    def train_all_rungs(self, values: JsonDict, origin: str) -> list[JsonDict]:
        with TemporaryDirectory() as directory:
            return [
                self.train_rung(values, rung, Path(directory, "state")) | {"origin": origin}
                for rung in range(MAX_RUNGS)
            ]


def explore_recipe(schedule: RungSchedule, journal: str) -> list[JsonDict]:
    storage, sampler = JournalStorage(JournalFileBackend(journal)), create_sampler("auto", seed=0)
    study = optuna.load_study(study_name=schedule.task, storage=storage, sampler=sampler)
    task = load_task(schedule.task)
    while True:
        proposed = SPACE.suggest(trial := study.ask(), Recipe())
        values = {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in proposed.items()}
        steps = schedule.max_seconds / task.cost_model.estimate_step_seconds(
            resolve_candidate(task.base, BaseRecipe(), values)
        )
        if steps >= MIN_STEP_COUNT:
            break
        # Fewer steps rank lower, which steers the sampler toward recipes that can train.
        study.tell(trial, steps / MIN_STEP_COUNT / 100)
    values["batch_voxels"] = values.pop("batch_size") * math.prod(task.base.configuration["patch_size"])
    rows = schedule.train_all_rungs(values, schedule.dataset)
    study.tell(trial, fmean(row["score"] for row in rows))
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stage", choices=["explore", "cross"])
    parser.add_argument("schedules", nargs="+", type=RungSchedule.parse, metavar="DATASET:CONFIG:SECONDS")
    parser.add_argument("-o", dest="table", type=Path, default=TRIALS_FILE, help="rows are appended to this file")
    parser.add_argument("--recipes", type=int, default=20, help="per dataset")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with TemporaryDirectory() as directory, ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        if options.stage == "explore":
            storage = JournalStorage(JournalFileBackend(journal := f"{directory}/journal"))
            for schedule in options.schedules:
                study = optuna.create_study(study_name=schedule.task, storage=storage, direction="maximize")
                for optimizer in SPACE.dimensions["optimizer"].choices:
                    values = Recipe(optimizer=optimizer, **CHEAPEST_NETWORK).get_complete_settings()
                    study.enqueue_trial(SPACE.to_trial_params(SPACE.filter_values(values)))
            jobs = [pool.submit(explore_recipe, schedule, journal) for schedule in options.schedules * options.recipes]
        else:
            jobs = [
                pool.submit(schedule.train_all_rungs, values, source.dataset)
                for source in options.schedules
                for values in select_short_recipes(read_trials(options.table), {source.dataset})
                for schedule in options.schedules
                if schedule != source
            ]
        with options.table.open("a", buffering=1) as table:
            for job in as_completed(jobs):
                table.writelines(json.dumps(row) + "\n" for row in job.result())


if __name__ == "__main__":
    main()
