"""Trials per minute with one worker on one core, and with two workers on two cores.

    python -m benchmarks search.worker_scaling 2    # a preprocessed dataset's ID; nnU-Net's variables must be set

Candidates differ only in their learning rate, so all trials cost the same. Time runs from the first trial's start
to the last one's end, and includes all coordination.
"""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.common.harness import Harness, Row
from nnunet_meta.options import RunOptions
from nnunet_meta.search.config import Stage
from nnunet_meta.search.launcher import launch_search
from nnunet_meta.search.request import build_search_request
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.utils.environment import override_environment

OVERRIDES = {"epochs": 4, "iterations_per_epoch": 25, "batch_size": 4, "filters": 8, "max_filters": 64}


def measure_throughput(dataset: str, cores: list[int], trials_per_worker: int) -> Row:
    os.sched_setaffinity(0, cores)
    with TemporaryDirectory() as root, override_environment(nnUNet_results=root):
        (space := Path(root, "space.toml")).write_text("lr = { low = 0.001, high = 0.03, log = true }")
        values = {"name": "Timed", "configuration": "2d", "device": "cpu", "space": space, "set": OVERRIDES}
        values |= {"workers": len(cores), "trials": trials_per_worker * len(cores)}
        request = build_search_request(dataset, RunOptions.parse(values, "benchmark"), with_report=False)
        supervise_search(session := launch_search(replace(request, last_stage=Stage.RUNGS)))
        trials = [trial for trial in session.search.trial_log.study.trials if trial.value is not None]
    duration = max(trial.datetime_complete for trial in trials) - min(trial.datetime_start for trial in trials)
    return {"trials_per_minute": 60 * len(trials) / duration.total_seconds()}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset")
    parser.add_argument("--trials", type=int, default=8, help="per worker")
    parser.add_argument("--order", default="1221", help="the number of workers in each run")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    cores, rates = sorted(os.sched_getaffinity(0)), {1: [], 2: []}
    for index, worker_count in enumerate(map(int, options.order)):
        key = {"dataset": options.dataset, "trials": options.trials, "run": index, "workers": worker_count}
        row = harness.measure(key, partial(measure_throughput, options.dataset, cores[:worker_count], options.trials))
        rates[worker_count].append(row["trials_per_minute"])
    os.sched_setaffinity(0, cores)
    print(f"Trials per minute: {rates}. Ratio: {fmean(rates[2]) / fmean(rates[1]):.2f}")
