"""How often two sets of seeds are called different, with and without a true difference between their recipes.

A score is the sum of normal effects of the patient, of the seed, and of their interaction.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np

from benchmarks.common.harness import Harness, Row
from nnunet_meta.evaluation.significance import run_repeated_test
from nnunet_meta.evaluation.tables import format_table

RUN_COUNTS = ((1, 1), (3, 1), (2, 2), (3, 3), (5, 2), (5, 5))
# The gain and the SD between seeds.
SCENARIOS = {
    "one recipe, seed SD 0": (0, 0),
    "one recipe, seed SD 1": (0, 0.01),
    "one recipe, seed SD 3": (0, 0.03),
    "+3, seed SD 1": (0.03, 0.01),
}
PATIENT_SD, INTERACTION_SD = 0.1, 0.03


def estimate_rates(scenario: str, run_counts: list[int], patient_count: int, repetitions: int, seed: int) -> Row:
    (gain, seed_sd), rng = SCENARIOS[scenario], np.random.default_rng([seed, *run_counts])
    patients = list(map(str, range(patient_count)))

    def sample_runs(expected: np.ndarray, count: int) -> list[dict[str, float]]:
        scores = expected + rng.normal(0, seed_sd, (count, 1)) + rng.normal(0, INTERACTION_SD, (count, patient_count))
        return [dict(zip(patients, run, strict=True)) for run in scores.tolist()]

    tests = [
        run_repeated_test(sample_runs(expected + gain, run_counts[0]), sample_runs(expected, run_counts[1]))
        for expected in rng.normal(0.7, PATIENT_SD, (repetitions, patient_count))
    ]
    return {
        "verdict": sum(test.verdict != "inconclusive" for test in tests) / repetitions,
        "interval": sum(min(test.interval or [0]) * max(test.interval or [0]) > 0 for test in tests) / repetitions,
    }


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--patients", type=int, default=50)
    parser.add_argument("--repetitions", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    def format_rates(scenario: str, run_counts: tuple[int, int]) -> str:
        key = {"scenario": scenario, "run_counts": list(run_counts), "patient_count": options.patients}
        key |= {"repetitions": options.repetitions, "seed": options.seed}
        rates = harness.measure(key, partial(estimate_rates, **key))
        return f"{rates['verdict']:.1%} ({rates['interval']:.1%})"

    print("Verdicts of better or worse (intervals that exclude zero)")
    rows = [[scenario, *(format_rates(scenario, counts) for counts in RUN_COUNTS)] for scenario in SCENARIOS]
    print(format_table([["runs", *(f"{model} vs {baseline}" for model, baseline in RUN_COUNTS)], *rows]))
