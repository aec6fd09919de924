"""Held-out Dice of a method's network after a fixed CPU time on fold 0 of dataset 1.

nnunet-meta convert fbts DATA/fbts-128 -d 1
taskset -c 0 python -m benchmarks training.network_accuracy ga-unet3plus -c 2d --set lr=0.001
"""

import json
import re
import time
from argparse import ArgumentParser, Namespace
from functools import partial

import torch

from benchmarks.common.harness import Harness, Row
from benchmarks.common.training import evaluate_test_cases, train_for_duration
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.patients import read_patients
from nnunet_meta.evaluation.dice import average_by_patient
from nnunet_meta.recipe.method import load_method
from nnunet_meta.utils.duration import parse_duration
from nnunet_meta.utils.environment import suppress_stdout
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import count_usable_cores
from nnunet_meta.utils.plugins import load_plugin

# The papers' batch sizes would allow a CPU only a few dozen steps. 2 is what the baseline's rule gives here.
DEFAULT_OVERRIDES = ["preprocessing=stock", "batch_size=2", "epochs=25", "iterations_per_epoch=250", "seed=0"]


def train_and_score(method: str, configuration: str, seconds: float, overrides: list[str]) -> Row:
    name = re.sub(r"\W", "", "_".join([method, *overrides]))
    plans_path = plan(1, configuration, name=name, method=method, set=[*DEFAULT_OVERRIDES, *overrides], overwrite=True)
    dataset, trainer_name = Dataset.find(1), load_method(method).trainer
    with suppress_stdout():
        trainer = load_plugin("trainer", trainer_name)(
            read_json(plans_path), configuration, 0, dataset.read_dataset_json(), torch.device("cpu")
        )
        training = train_for_duration(trainer, seconds, time.process_time)
    scores = evaluate_test_cases(dataset, trainer_name, name, configuration, "-device", "cpu", "--disable_tta")
    dice = average_by_patient(scores, read_patients(dataset))
    parameter_count = sum(weight.numel() for weight in trainer.network.parameters())
    return {"parameters": parameter_count, "training": training, "held_out_dice": dice}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("method", help="auto trains the baseline")
    parser.add_argument("-c", dest="configuration", default="2d")
    parser.add_argument("--time", dest="seconds", type=parse_duration, default="10m")
    parser.add_argument("--set", dest="overrides", nargs="+", default=[])


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(count_usable_cores())
    logger.setLevel("WARNING")
    key = {name: getattr(options, name) for name in ("method", "configuration", "seconds", "overrides")}
    print(json.dumps(harness.measure(key, partial(train_and_score, **key))))
