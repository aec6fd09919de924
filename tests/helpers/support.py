"""Small datasets, and short ways to train on them and to call commands."""

import hashlib
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest
import SimpleITK as sitk
import torch

from nnunet_meta.commands.status import status
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.inference.loading import read_weights
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.options import PlanOptions, RunOptions
from nnunet_meta.preprocessing.cohort import read_folds
from nnunet_meta.preprocessing.planning import ensure_preprocessed, get_data_directory, load_base_plans
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.resolver import apply_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.launcher import launch_search
from nnunet_meta.search.request import build_search_request
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.utils.plugins import load_plugin
from tests.helpers.forkserver import COMMANDS, start_command
from tests.helpers.workers import complete_search

TRAINER = "nnUNetTrainerMeta"
RESENC = "nnUNetResEncUNetMPlans"
COMMAND_TIMEOUT_SECONDS = 900
CPU = torch.device("cpu")

SHORT_TRAINING = {"epochs": 2, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1, "batch_size": 2}
TINY_RECIPE = {**SHORT_TRAINING, "filters": 4, "max_filters": 16}

DATASETS = {
    "2d": {"shape": (32, 32), "scans_per_patient": 2},
    "3d": {"shape": (16, 16, 16), "scans_per_patient": 1},
    "2d-regions-ignore": {"shape": (32, 32), "scans_per_patient": 1, "regions": True, "ignore": True},
    "3d-regions": {"shape": (16, 16, 16), "scans_per_patient": 1, "regions": True},
    "3d-ignore": {"shape": (16, 16, 16), "scans_per_patient": 1, "ignore": True},
}


def build_dataset(shape, scans_per_patient, regions=False, ignore=False):
    """12 patients to train on and 3 to test, with plain and ResEnc plans."""
    dataset = write_dataset(generate_phantoms(15, scans_per_patient, shape), 1)
    dataset_json = dataset.read_dataset_json()
    if regions:
        dataset_json |= {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    if ignore:
        dataset_json["labels"]["ignore"] = 3
        for path in dataset.raw.glob("labels*/*"):
            mask = sitk.ReadImage(path)
            mask[: shape[0] // 3, ...] = 3
            sitk.WriteImage(mask, path)
    write_json(dataset.raw / "dataset.json", dataset_json)
    for plans in ("nnUNetPlans", RESENC):
        ensure_preprocessed(dataset, read_base_plans(dataset, plans))


def read_base_plans(dataset, name="nnUNetPlans"):
    return load_base_plans(dataset, PlanOptions(base_plans=name), None)[0]


def read_dataset_folds(dataset):
    return read_folds(dataset.find_file("splits_final.json"))


@contextmanager
def open_tiny_trainer(dataset, plans="nnUNetPlans", **keys):
    base = read_base_plans(dataset, plans)
    configuration = apply_recipe(base.configuration, Recipe.parse({**TINY_RECIPE, "seed": 0, **keys}, "test"))
    case_cache = CaseCache(get_data_directory(dataset, base))
    with open_trial_trainer(
        TRAINER, base, configuration, case_cache, read_dataset_folds(dataset)[0].train, CPU
    ) as trainer:
        yield trainer


def train_tiny_weights(dataset, plans="nnUNetPlans", **keys):
    with open_tiny_trainer(dataset, plans, **keys) as trainer:
        trainer.train_epochs()
        return flatten_weights(trainer.network)


def flatten_weights(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


def read_final_weights(fold_directory):
    return read_weights(find_checkpoint(fold_directory))


def build_test_network(patch, spacing=None, channels=1, outputs=2, **keys):
    configuration = apply_recipe(build_synthetic_plans(patch, spacing).configuration, Recipe.parse(keys, "test"))
    return build_network(configuration, channels, outputs, deep_supervision=True)


def build_trainer(plans_file, configuration="2d", fold=0, trainer=TRAINER, device=CPU):
    """The trainer that `nnUNetv2_train` would build."""
    plans = read_json(plans_file)
    dataset_json = Dataset(plans["dataset_name"]).read_dataset_json()
    return load_plugin("trainer", trainer)(plans, configuration, fold, dataset_json, device)


def open_search(**options):
    options = {"trials": 4, "set": TINY_RECIPE, "device": "cpu", **options}
    return launch_search(build_search_request(1, RunOptions.parse(options, "test"), with_report=False))


def run_search_in_process(**options):
    complete_search(session := open_search(**options))
    return status(1, session.search.config.name)


def run_command(*arguments, succeeds=True, cold=False, **options):
    """Run a command, and return its output. Entry points fork from the server, unless `cold` is set."""
    arguments = list(map(str, arguments))
    with NamedTemporaryFile("r") as log:
        if cold or arguments[0] not in COMMANDS:
            with Path(log.name).open("w") as stream:
                exit_code = subprocess.run(
                    arguments, stdout=stream, stderr=stream, timeout=COMMAND_TIMEOUT_SECONDS, **options
                ).returncode
        else:
            process = start_command(arguments, log.name, **options)
            process.communicate(COMMAND_TIMEOUT_SECONDS)
            if (exit_code := process.poll()) is None:
                os.killpg(process.pid, signal.SIGKILL)
                pytest.fail(f"{arguments} hangs:\n{log.read()}")
        output = log.read()
    assert (exit_code == 0) == succeeds, output
    assert "Traceback" not in output, output
    return output


def format_assignments(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def hash_directory(directory, pattern="*"):
    """Every file below a directory, with a hash of its bytes."""
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.rglob(pattern) if path.is_file()}
