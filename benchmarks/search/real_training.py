"""`run` beside `run --no-search` and beside Optuna, on the suite's tasks, with wall time counted whole.

    taskset -c 0 python -m benchmarks search.real_training --results DIR --sides search no-search --minutes 15
    taskset -c 0 python -m benchmarks search.real_training --results DIR --sides optuna --minutes 30 --tasks nodules

`forced-search` gives the search its largest share at any budget. `--poor-start` divides the fast recipe's learning rate
by ten and adds a dropout of 0.3. `optuna` is TPE with successive halving, with this package's trainer, space and fast
recipe. The table shows test scores only with `--show-test`, so that settings are selected without them.
"""

import shutil
import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import optuna

from benchmarks.common.harness import Harness, Row, print_row
from benchmarks.common.training import create_recipe_trainer
from benchmarks.training.suite_tasks import SUITE, TASKS, SuiteTask, open_task
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.data.splits import split_holdout
from nnunet_meta.evaluation.dice import average_by_patient
from nnunet_meta.holdout.prediction import predict_and_score
from nnunet_meta.holdout.result import RunReport
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT
from nnunet_meta.preprocessing.planning import get_data_directory
from nnunet_meta.recipe import fast
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget.profiler import open_profiler
from nnunet_meta.search.budget.training_length import set_training_seconds
from nnunet_meta.search.population.members import get_explicit_settings, resolve_structure
from nnunet_meta.search.population.planner import SPACE_FILE
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.trainer import DivergenceError
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import read_toml
from nnunet_meta.utils.hardware import Hardware, get_default_device

RUN_OPTIONS: dict[str, Row] = {"search": {}, "forced-search": {"sampler": "auto"}, "no-search": {"no_search": True}}
POOR_START = {
    "REFERENCE_LEARNING_RATE": fast.REFERENCE_LEARNING_RATE / 10,
    "CONSTANT_KEYS": fast.CONSTANT_KEYS | {"dropout": 0.3},
}
# The peer's budget equals this many whole trials.
PEER_TRAINING_COUNT = 5
# The fractions of a trial at which its pruner, which keeps one in four, decides.
PEER_REPORT_FRACTIONS = (1 / 16, 1 / 4, 1)
PEER_SCORED_CASE_COUNT = 30


def measure_run(task: SuiteTask, side: str, seconds: float, seed: int) -> Row:
    options = {"configuration": task.base.configuration_name, "name": "Benchmark", "workers": 1, "overwrite": True}
    report = run(task.dataset.id, budget=f"{seconds}s", seed=seed, **options, **RUN_OPTIONS[side])
    assert isinstance(report, RunReport)
    trials = status(task.dataset.id, "Benchmark", task.base.configuration_name)["trials"]
    history = [[trial[key] for key in ("candidate", "rung", "dice", "seconds", "params")] for trial in trials]
    return {"validation": trials[-1]["dice"], "test": report.model_dice, "recipe": report.recipe, "history": history}


def measure_peer(task: SuiteTask, seconds: float, seed: int) -> Row:
    """It trains on all of fold 0, and its best trial is its model. Its last trial and its test may exceed `seconds`."""
    deadline, device = time.monotonic() + seconds, get_default_device()
    base, fold, patients = task.base, task.cohort.folds[0], task.cohort.patients
    smallest = fast.resolve_fast_recipe(base, lambda _: 0, Recipe())
    with open_profiler(task.dataset, base, fold.train, Hardware(device, 1), smallest) as profiler:
        profiler.profile_batch_sizes(lambda size: resolve_structure(base, smallest, {"batch_size": size or 8}))
    cost_model, trial_seconds = profiler.cost_model, seconds / PEER_TRAINING_COUNT
    start = fast.resolve_fast_recipe(base, partial(cost_model.count_steps, trial_seconds), Recipe(seed=seed))
    space, case_cache = (
        SearchSpace.from_table(read_toml(SPACE_FILE), ""),
        CaseCache(get_data_directory(task.dataset, base)),
    )
    cases = split_holdout(fold.val, patients, 1).val[:PEER_SCORED_CASE_COUNT]

    def run_trial(trial: optuna.Trial) -> float:
        configuration = resolve_structure(base, start, space.suggest(trial, Recipe()))
        configuration = set_training_seconds(configuration, trial_seconds, cost_model, Recipe())
        trainer = create_recipe_trainer(base, configuration, device, f"Trial{trial.number}")
        trainer.case_cache = case_cache
        trainer.on_train_start()
        try:
            for fraction in PEER_REPORT_FRACTIONS:
                trainer.train_epochs(max(1, round(fraction * trainer.num_epochs)))
                trial.report(score := trainer.score_cases(cases).rank_value, round(fraction / PEER_REPORT_FRACTIONS[0]))
                if fraction < 1 and trial.should_prune():
                    raise optuna.TrialPruned
            trainer.save_checkpoint(str(Path(trainer.output_folder, FINAL_CHECKPOINT)))
            trial.set_user_attr("model", trainer.output_folder_base)
            return score
        finally:
            trainer.close_loaders()

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.enqueue_trial(space.to_trial_params(space.filter_values(get_explicit_settings(start))))
    shutil.rmtree(results := task.dataset.results.parent / "optuna", ignore_errors=True)
    with override_environment(nnUNet_results=results), suppress_stdout():
        study.optimize(run_trial, timeout=deadline - time.monotonic(), catch=DivergenceError, gc_after_trial=True)
        row = {"recipe": study.best_params, "history": [[one.params, one.intermediate_values] for one in study.trials]}
        for split, names in {"validation": fold.val, "test": task.cohort.test_cases}.items():
            model = Path(study.best_trial.user_attrs["model"])
            row[split] = average_by_patient(
                predict_and_score(task.dataset, model, [0], names, results / split, device), patients
            )
    return row


def measure_side(task: str, side: str, minutes: float, poor_start: bool, seed: int, **_: object) -> Row:
    suite_task, start_time = open_task(task), time.monotonic()
    with patch.multiple(fast, **POOR_START) if poor_start else nullcontext():
        measure = measure_peer if side == "optuna" else partial(measure_run, side=side)
        row = measure(suite_task, seconds=60 * minutes, seed=seed)
    return row | {"seconds": round(time.monotonic() - start_time)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sides", nargs="+", choices=[*RUN_OPTIONS, "optuna"], default=[], help="none prints the table"
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=SUITE)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--poor-start", action="store_true")
    parser.add_argument("--show-test", action="store_true")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    for seed, task, side in product(options.seeds, options.tasks, options.sides):
        key = {"device": get_default_device(), "task": task, "minutes": options.minutes}
        key |= {"poor_start": options.poor_start, "side": side, "seed": seed}
        harness.measure(key, partial(measure_side, **key))
    columns = ["device", "task", "minutes", "poor_start", "side", "seed", "seconds"]
    splits = ["validation", "test"] if options.show_test else ["validation"]
    print_row(*columns, *(f"{split} Dice" for split in splits))
    for row in sorted(harness.rows, key=lambda row: [row[column] for column in columns]):
        print_row(*(row[column] for column in columns), *(f"{100 * row[split]:.1f}" for split in splits))
