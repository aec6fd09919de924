"""This package's search against its peers on LCBench, at equal compute.

    pip install '.[benchmarks]'
    python -m benchmarks search.lcbench DATA/lcbench [--portfolio] [METHOD ...]

Compute is epochs, and a score is the regret of the best finished 52-epoch training. This package's side uses its own
scheduler and sampler. It is given each budget, and pays for training its finalist from scratch.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import optuna
from optuna.pruners import BasePruner, HyperbandPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import TrialState
from scipy import stats

from benchmarks.common.harness import Harness, Row, print_row
from benchmarks.search.lcbench_tasks import EPOCH_COUNT, SPACE, TASKS, LCBench
from nnunet_meta.recipe.method import load_method
from nnunet_meta.samplers import SAMPLERS, auto, create_sampler
from nnunet_meta.search import ranking
from nnunet_meta.search.budget.allocation import REDUCTION_FACTOR, Schedule, allocate_by_protocol, compute_rung_lengths
from nnunet_meta.search.scheduler import SuccessiveHalvingScheduler
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialRecord
from nnunet_meta.utils.filesystem import JsonDict

DEFAULT_BUDGETS = (104, 260, 346, 520)
# A third rung would have 2 epochs, which rank the odd tasks' recipes too poorly (a correlation of 0.62).
RUNG_COUNT = 2
optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class SearchProblem:
    predict_curve: Callable[[optuna.Trial], list[float]]
    seed: int
    portfolio: list[JsonDict]
    budgets: list[int]

    def create_study(self, sampler: BaseSampler, pruner: BasePruner | None = None) -> optuna.Study:
        # Hyperband's brackets depend on the study's name.
        return optuna.create_study(sampler=sampler, pruner=pruner, direction="maximize", study_name=str(self.seed))


def list_best_by_budget(history: list[tuple[float, float]], budgets: list[float]) -> list[float]:
    return [max(accuracy for epochs, accuracy in history if epochs <= budget) for budget in budgets]


def run_peer(sampler: Callable[..., BaseSampler], pruner: Callable[[], BasePruner], problem: SearchProblem) -> Row:
    """As in Optuna's documentation, a trial reports after each epoch, and stops when it is pruned."""
    study, used_epochs, history = problem.create_study(sampler(seed=problem.seed), pruner()), 0, []
    for recipe in problem.portfolio:
        study.enqueue_trial(recipe)
    while used_epochs + EPOCH_COUNT <= max(problem.budgets):
        trial = study.ask(SPACE)
        for epoch, accuracy in enumerate(problem.predict_curve(trial), start=1):
            used_epochs += 1
            trial.report(accuracy, epoch)
            if epoch < EPOCH_COUNT and trial.should_prune():
                study.tell(trial, state=TrialState.PRUNED)
                break
        else:
            study.tell(trial, accuracy)
            history.append((used_epochs, accuracy))
    return {"accuracies": list_best_by_budget(history, problem.budgets)}


def simulate_schedule(problem: SearchProblem, sampler: BaseSampler, schedule: Schedule) -> list[tuple[float, float]]:
    """Return the epochs used and the incumbent's final accuracy, after each trial."""
    study, scheduler = problem.create_study(sampler), SuccessiveHalvingScheduler(schedule, 1 + len(problem.portfolio))
    used_epochs, recipes, final_accuracies, history = 0.0, dict(enumerate(problem.portfolio, start=1)), {}, []
    # LCBench has no baseline, so its record is a placeholder.
    records = [TrialRecord(0, TrialKey(BASELINE, rung=0), TrialState.COMPLETE, 0)]
    while key := scheduler.select_next_trial(records, used_epochs):
        study.enqueue_trial(recipes.get(key.candidate, {}), user_attrs={"rung": key.rung})
        trial = study.ask(SPACE)
        recipes[key.candidate], curve = trial.params, problem.predict_curve(trial)
        score, epochs = curve[int(schedule.rungs[key.rung]) - 1], schedule.get_rung_increment(key.rung)
        study.tell(trial, score)
        used_epochs += epochs
        final_accuracies[key.candidate] = curve[-1]
        records.append(TrialRecord(len(records), key, TrialState.COMPLETE, score / 100, seconds=epochs))
        history.append((used_epochs, final_accuracies[ranking.get_incumbent(records).key.candidate]))
    return history


def run_search(sampler: str, problem: SearchProblem, *, rung_count: int = RUNG_COUNT, continues: bool = True) -> Row:
    rungs = list(map(round, compute_rung_lengths(EPOCH_COUNT / REDUCTION_FACTOR, rung_count))) or [EPOCH_COUNT]
    accuracies = []
    for budget in problem.budgets:
        deadline = budget - EPOCH_COUNT * (rungs[-1] < EPOCH_COUNT)
        schedule = Schedule(
            counts_steps=False,
            rungs=rungs,
            final_length=EPOCH_COUNT,
            candidates=None,
            budget=budget,
            search_ends=deadline,
            continues=continues,
        )
        used_epochs, accuracy = simulate_schedule(problem, create_sampler(sampler, seed=problem.seed), schedule)[-1]
        assert used_epochs <= deadline
        accuracies.append(accuracy)
    return {"accuracies": accuracies}


def run_without_surrogate(problem: SearchProblem) -> Row:
    with patch.object(auto, "build_acquisition_function", lambda _: lambda points: np.sin(1e6 * points.sum(1))):
        return run_search("auto", problem)


def run_paper_protocol(problem: SearchProblem) -> Row:
    """An extra column has its final result, after as many epochs as its stopping rule takes."""
    protocol = load_method("pso-ga-unet").protocol
    sampler = create_sampler(
        "pso-ga", seed=problem.seed, population=protocol.population, generations=protocol.generations
    )
    history = simulate_schedule(problem, sampler, allocate_by_protocol(protocol, None, EPOCH_COUNT, EPOCH_COUNT))
    return {"accuracies": list_best_by_budget(history, [*problem.budgets, np.inf]), "epochs": history[-1][0]}


METHODS: dict[str, Callable[[SearchProblem], Row]] = {
    **{name: partial(run_search, name) for name in SAMPLERS},
    "auto-from-scratch": partial(run_search, "auto", continues=False),
    "auto-no-rungs": partial(run_search, "auto", rung_count=0),
    "auto-no-surrogate": run_without_surrogate,
    "optuna-tpe-halving": partial(run_peer, TPESampler, SuccessiveHalvingPruner),
    "optuna-tpe-halving-4": partial(run_peer, TPESampler, partial(SuccessiveHalvingPruner, min_resource=4)),
    "optuna-tpe-hyperband": partial(run_peer, TPESampler, partial(HyperbandPruner, max_resource=EPOCH_COUNT)),
    "optuna-gp": partial(run_peer, partial(GPSampler, n_startup_trials=3, deterministic_objective=True), NopPruner),
    "optuna-random": partial(run_peer, RandomSampler, NopPruner),
    "paper-protocol": run_paper_protocol,
}


def format_regrets(regrets: np.ndarray) -> list[str]:
    """The mean and its 95% interval. The tasks are the same for all methods, so only the seeds vary."""
    task_count, seed_count, _ = regrets.shape
    errors = np.sqrt(regrets.var(1, ddof=1).mean(0) / (task_count * seed_count))
    margins = stats.t.ppf(0.975, task_count * (seed_count - 1)) * errors
    return [f"{mean:.3f} ± {margin:.3f}" for mean, margin in zip(regrets.mean((0, 1)), margins, strict=True)]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path)
    parser.add_argument("methods", nargs="*", choices=METHODS)
    parser.add_argument("--tasks", choices=TASKS, default="even", help="the defaults were tuned on the odd tasks")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budgets", type=int, nargs="+", default=DEFAULT_BUDGETS)
    parser.add_argument("--portfolio", action="store_true", help="every method starts from the same four recipes")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    surrogate, tasks = LCBench(options.directory), TASKS[options.tasks]
    portfolio = surrogate.select_portfolio(options.tasks) if options.portfolio else []

    def measure_run(method: str, task: int, seed: int) -> Row:
        problem = SearchProblem(partial(surrogate.predict_curve, task), 100 * task + seed, portfolio, options.budgets)
        key = {"method": method, "task": task, "seed": seed, "budgets": options.budgets, "portfolio": options.portfolio}
        return harness.measure(key, partial(METHODS[method], problem))

    print_row("method", *options.budgets)
    for method in options.methods or METHODS:
        runs = {task: [measure_run(method, task, seed) for seed in range(options.seeds)] for task in tasks}
        regrets = [
            surrogate.compute_regret(task, np.array([row["accuracies"] for row in runs[task]])) for task in tasks
        ]
        print_row(method, *format_regrets(np.array(regrets)))
        if epochs := [row["epochs"] for rows in runs.values() for row in rows if "epochs" in row]:
            print(f"The paper's protocol took {np.mean(epochs):.0f} epochs.")
