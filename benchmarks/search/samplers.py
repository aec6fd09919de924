"""Every sampler on shifted, rotated quadratics with mixed parameter types.

    python -m benchmarks search.samplers

Each seed is another problem. A cell is the best loss so far divided by that of random search after 60 trials,
as the geometric mean over the seeds, with its 95% interval.
"""

import timeit
from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np
import optuna
from scipy import stats

from benchmarks.common.harness import Harness, Row, print_row
from nnunet_meta.samplers import SAMPLERS, create_sampler
from tests.helpers.quadratics import Quadratic, compute_log_best_losses

STORED_TRIAL_COUNT = 1000


def measure_losses(sampler: str, seeds: range, harness: Harness) -> np.ndarray:
    def run_study(seed: int) -> Row:
        return {"log_losses": compute_log_best_losses(sampler, seed)}

    rows = [harness.measure({"sampler": sampler, "seed": seed}, partial(run_study, seed)) for seed in seeds]
    return np.array([row["log_losses"] for row in rows])


def time_proposal(sampler: str) -> Row:
    study, problem = optuna.create_study(sampler=create_sampler("random", seed=0)), Quadratic(0)
    study.optimize(problem, STORED_TRIAL_COUNT)
    study.sampler = create_sampler(sampler, seed=0)
    return {"seconds": max(timeit.repeat(lambda: study.optimize(problem, 1), number=1))}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("samplers", nargs="*", default=list(SAMPLERS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=60)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    baseline = measure_losses("random", seeds, harness)[:, -1:]
    print("| sampler | 15 trials | 30 trials | 60 trials | slowest of five proposals with 1000 trials stored |")
    for sampler in options.samplers:
        cells = []
        for ratios in (measure_losses(sampler, seeds, harness) - baseline)[:, [14, 29, 59]].T:
            margin = stats.t.ppf(0.975, len(ratios) - 1) * stats.sem(ratios)
            cells.append("{:.2f} ({:.2f} to {:.2f})".format(*np.exp(ratios.mean() + np.array([0, -margin, margin]))))
        timing = harness.measure({"sampler": sampler, "stored": STORED_TRIAL_COUNT}, partial(time_proposal, sampler))
        print_row(f"`{sampler}`", *cells, f"{timing['seconds']:.2f} s")
