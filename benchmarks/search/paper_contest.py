"""The five papers' searches beside nnU-Net's recipe at equal time, on the training suite's tasks.

    taskset -c 0 python -m benchmarks search.paper_contest --results DIR

Each task is one `nnunet-meta contest` in nnU-Net's three directories, so an interrupted run resumes within a training.
The defaults take four hours. A budget is wall time, so the core must be otherwise idle.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

from benchmarks.common.harness import Harness, Row, print_row
from benchmarks.training.suite_tasks import TASKS, open_task
from nnunet_meta.commands.contest import contest
from nnunet_meta.recipe.method import DEFAULT_METHOD, list_method_names

COLUMNS = ("name", "candidates", "parameters", "search_seconds", "training_seconds", "recipe")


def run_contest(task_name: str, methods: list[str], budget: str, seed: int) -> Row:
    task = open_task(task_name)
    options = {"configuration": task.base.configuration_name, "budget": budget, "seed": seed, "workers": 1}
    rows = contest(task.dataset.id, methods, name=f"Papers{budget}-{seed}", device="cpu", **options)["rows"]
    return {"rows": [{"dice": row["dice"]["mean"]} | {column: row[column] for column in COLUMNS} for row in rows]}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["fbts-128", "nodules"])
    parser.add_argument("--methods", nargs="+", default=sorted(set(list_method_names()) - {DEFAULT_METHOD}))
    parser.add_argument("--budget", default="20m")
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    settings = {"methods": options.methods, "budget": options.budget, "seed": options.seed}
    results = {
        task: harness.measure({"task": task} | settings, partial(run_contest, task, **settings))["rows"]
        for task in options.tasks
    }
    print_row("task", "method", "test Dice", "against the baseline", "candidates", "search (min)", "training (min)")
    for task, rows in results.items():
        for row in rows:
            scores = f"{100 * row['dice']:.1f}", f"{100 * (row['dice'] - rows[0]['dice']):+.1f}"
            minutes = (f"{row[column] / 60:.1f}" for column in ("search_seconds", "training_seconds"))
            print_row(task, row["name"], *scores, row["candidates"], *minutes)
