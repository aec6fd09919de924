"""How often the paired test's verdict is `better`, by the number of patients, with and without a true gain."""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np

from benchmarks.common.harness import Harness, Row
from nnunet_meta.evaluation.significance import run_paired_test
from nnunet_meta.evaluation.tables import format_table

PATIENT_COUNTS = (5, 10, 25, 31, 47, 62, 100)
# Mean gain, SD of the normal noise, and the rate of failures that score 0.2 below the other patients.
SCENARIOS = {
    "no gain, skewed": (0, 0, 0.1),
    "no gain, skewed, SD 2": (0, 0.02, 0.1),
    "no gain, SD 5": (0, 0.05, 0),
    "+3, SD 3": (0.03, 0.03, 0),
    "+5, SD 5": (0.05, 0.05, 0),
    "+5, skewed": (0.05, 0, 0.1),
    "+5, skewed, SD 2": (0.05, 0.02, 0.1),
}


def estimate_rate(scenario: str, patient_count: int, repetitions: int, seed: int) -> Row:
    gain, noise_sd, failure_rate = SCENARIOS[scenario]
    rng, shape = np.random.default_rng([seed, patient_count]), (repetitions, patient_count)
    differences = rng.normal(gain, noise_sd, shape) + 0.2 * (failure_rate - (rng.random(shape) < failure_rate))
    # The order of patients is arbitrary, and sorting lets equal samples share one test.
    samples, counts = np.unique(np.sort(differences), axis=0, return_counts=True)
    baseline = dict.fromkeys(map(str, range(patient_count)), 0.0)
    verdicts = [run_paired_test(dict(zip(baseline, sample, strict=True)), baseline).verdict for sample in samples]
    return {"rate": counts[np.equal(verdicts, "better")].sum() / repetitions}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repetitions", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    def format_rate(scenario: str, count: int) -> str:
        key = {"scenario": scenario, "patient_count": count, "repetitions": options.repetitions, "seed": options.seed}
        return f"{harness.measure(key, partial(estimate_rate, **key))['rate']:.1%}"

    rows = [[scenario, *(format_rate(scenario, count) for count in PATIENT_COUNTS)] for scenario in SCENARIOS]
    print(format_table([["patients", *map(str, PATIENT_COUNTS)], *rows]))
