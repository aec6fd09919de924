import multiprocessing.dummy
import re
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.grouping import find_shared_patients
from nnunet_meta.data.patients import read_patients
from nnunet_meta.nnunet_compat import LATEST_CHECKPOINT, find_checkpoint
from nnunet_meta.recipe.preprocessing import PreprocessingSteps
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training import checkpoint
from nnunet_meta.training.callbacks.time_budget import TimeBudget
from nnunet_meta.training.data.batch_generator import seed_host_generators
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.training.validation import ValidationScore
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.shallow_networks import use_shallow_backbones
from tests.helpers.support import (
    CPU,
    DATASETS,
    RESENC,
    TINY_RECIPE,
    build_trainer,
    flatten_weights,
    hash_directory,
    open_tiny_trainer,
    read_base_plans,
    read_dataset_folds,
    train_tiny_weights,
)

PHASE_CHANGES = ["lr=0.003", "weight_decay=0.1", "dropout=0.2", "oversampling=1", "augmentation_strength=3"]
CHANGES = {
    "architecture": ["resenc"],
    "filters": [8],
    "max_filters": [8],
    "depth": [3],
    "kernel_size": [5],
    "pooling": ["max", "average"],
    "bottleneck": [8],
    "upsampling": ["interpolation", "pixel_shuffle", ["transposed", "transposed", "interpolation"]],
    "activation": ["relu", "elu", "gelu"],
    "norm": ["batch", "group"],
    "dropout": [0.2],
    "optimizer": ["adam", "adamw", "adamax", "rmsprop", "muon"],
    "lr": [0.003],
    "momentum": [0.5],
    "weight_decay": [0.1],
    "schedule": ["cosine", "constant"],
    "warmup": [0.9],
    "cooldown": [0.9],
    "augmentation_strength": [0, 3],
    "phases": [f"0.5:{change}" for change in PHASE_CHANGES],
    "patch_growth": ["fixed_batch", "fixed_voxels"],
    "loss": ["dice", "ce", "bce", "focal", "boundary", "weighted_dice"],
    "oversampling": [1.0],
    "precision": ["bfloat16"],
    "augmentation": ["none", "pso-ga-unet", "ga-unet3plus"],
    "mirror_axes": [[0], []],
    "batch_size": [3],
    "patch_size": [[16, 16]],
    "epochs": [3],
    "iterations_per_epoch": [3],
    "seed": [1],
    "scale_filters": [2],
    "encoder": ["resnet18", "resnet34", "resnet101"],
    "decoder_filters": [2],
    "branches": ["inception", "resnet"],
    "heads": [2],
    "fuzzy": ["block", "output", "none"],
}
NETWORK_OF_KEY = {
    "scale_filters": "unet3plus",
    "encoder": "resnet-unet",
    "decoder_filters": "resnet-unet",
    "branches": "inception-resnet",
    "heads": "ftra-unet",
    "fuzzy": "ftra-unet",
}


def test_every_recipe_key_has_a_test():
    tested_elsewhere = {
        "val_iterations_per_epoch",
        "early_stopping",
        "pretrained",
        "tuning",
        *PreprocessingSteps.model_fields,
    }
    assert {*CHANGES, *tested_elsewhere} == set(Recipe.model_fields)


@pytest.mark.parametrize("architecture", dict.fromkeys(map(NETWORK_OF_KEY.get, CHANGES)))
def test_each_value_of_each_key_changes_trained_weights(dataset, architecture):
    # `encoder` differs in depth, so only Inception is shortened.
    with use_shallow_backbones() if architecture == "inception-resnet" else nullcontext():
        unchanged = train_tiny_weights(dataset, architecture=architecture)
        for key in (key for key in CHANGES if NETWORK_OF_KEY.get(key) == architecture):
            changes = [{"architecture": architecture, key: value} for value in CHANGES[key]]
            results = [unchanged, *(train_tiny_weights(dataset, **change) for change in changes)]
            assert all(weights.isfinite().all() for weights in results), key
            assert len({weights.numpy().tobytes() for weights in results}) == len(results), key


def test_val_iterations_sets_validation_step_count(dataset, monkeypatch):
    trainer = build_trainer(plan(1, set={**TINY_RECIPE, "val_iterations_per_epoch": 3}))
    steps, validation_step = [], trainer.validation_step
    monkeypatch.setattr(trainer, "validation_step", lambda batch: steps.append(1) or validation_step(batch))
    trainer.run_training()
    assert len(steps) == 2 * 3


@pytest.mark.parametrize("plans", ["nnUNetPlans", RESENC])
@pytest.mark.parametrize("kind", DATASETS)
def test_empty_recipe_equals_nnunet_trainer(copy_dataset, kind, plans, monkeypatch):
    dataset = copy_dataset(kind)
    base = read_base_plans(dataset, plans)
    # One case keeps the planned widths. At those, the others would take a minute.
    if (kind, plans) != ("2d", "nnUNetPlans"):
        arguments = base.configuration["architecture"]["arch_kwargs"]
        arguments["features_per_stage"] = [width // 16 for width in arguments["features_per_stage"]]
        write_json(dataset.get_plans_path(plans), base.build_plans(base.configuration, plans))
        base = read_base_plans(dataset, plans)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    # Timing would choose between two ways to blur, which round differently.
    monkeypatch.setattr("batchgeneratorsv2.transforms.noise.gaussian_blur.time", lambda: 0)
    plans_file = plan(1, base_plans=plans, set={"augmentation": "stock"})
    nnunet_plans = {**base.plans, "continue_training": False}

    def run_steps(trainer):
        seed_host_generators(7)
        trainer.initialize()
        batches, _ = trainer.get_dataloaders()
        losses = []
        for epoch in (0, 500, 999):
            trainer.current_epoch = epoch
            trainer.on_train_epoch_start()
            losses.append(float(trainer.train_step(next(batches))["loss"]))
        lengths = (trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch)
        return (losses, lengths, list(trainer.network.state_dict())), flatten_weights(trainer.network)

    expected = run_steps(nnUNetTrainer(nnunet_plans, base.configuration_name, 0, base.dataset_json, CPU))
    actual = run_steps(build_trainer(plans_file, base.configuration_name))
    assert actual[0] == expected[0]
    assert torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("plans", ["nnUNetPlans", RESENC])
@pytest.mark.parametrize("kind", DATASETS)
def test_training_improves_dice_on_every_dataset_kind(copy_dataset, kind, plans):
    dataset = copy_dataset(kind)
    keys = {"optimizer": "muon", "lr": 0.04, "filters": 8, "pooling": "max", "dropout": 0.01, "augmentation": "none"}
    cases = read_dataset_folds(dataset)[0].val
    with open_tiny_trainer(
        dataset, plans, **keys, epochs=10 if plans == RESENC else 20, iterations_per_epoch=10
    ) as trainer:
        target_dice = max(trainer.score_cases(cases).dice + 0.1, 0.4)
        for stop_epoch in range(1, trainer.num_epochs + 1):
            trainer.train_epochs(stop_epoch)
            if (dice := trainer.score_cases(cases).dice) > target_dice:
                break
        assert dice > target_dice


@pytest.mark.parametrize("augmentation", ["standard", "stock"])
def test_seeded_training_is_deterministic(dataset, augmentation):
    def train_weights(name):
        trainer = build_trainer(
            plan(1, name=name, set={**TINY_RECIPE, "seed": 3, "dropout": 0.1, "augmentation": augmentation})
        )
        trainer.run_training()
        return flatten_weights(trainer.network)

    assert torch.equal(train_weights("First"), train_weights("Second"))


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_resumed_training_equals_uninterrupted_training(dataset, monkeypatch, optimizer):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    keys = {**TINY_RECIPE, "epochs": 4, "seed": 0, "dropout": 0.1, "optimizer": optimizer}
    if optimizer == "muon":
        keys |= {"warmup": 0.3, "cooldown": 0.5, "patch_growth": "fixed_voxels"}
        keys["phases"] = ["0.25:dropout=0", "0.75:lr=0.03:weight_decay=0.1:oversampling=1"]
    uninterrupted = build_trainer(plan(1, name="Uninterrupted", set=keys))
    uninterrupted.run_training()

    interrupted = build_trainer(plan(1, name="Interrupted", set=keys))

    def interrupt():
        if interrupted.current_epoch == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(interrupted, "on_validation_epoch_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        interrupted.run_training()
    resumed = build_trainer(dataset.get_plans_path("Interrupted"))
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    assert resumed.current_epoch == 2
    resumed.run_training()
    assert torch.equal(flatten_weights(resumed.network), flatten_weights(uninterrupted.network))


def test_early_stopping_restores_best_epoch_on_holdout_patients(dataset, monkeypatch):
    trainer = build_trainer(plan(1, set={**TINY_RECIPE, "epochs": 20, "early_stopping": 2}))
    scores, scored, weights = iter([0.2, 0.6, 0.5, 0.4, 0.9]), set(), []

    def score_cases(cases):
        scored.update(cases)
        weights.append(flatten_weights(trainer.network))
        return ValidationScore(next(scores), 0, {})

    monkeypatch.setattr(trainer, "score_cases", score_cases)
    trainer.run_training()

    fold, patients = read_dataset_folds(dataset)[0], read_patients(dataset)
    assert scored < set(fold.train)
    assert not find_shared_patients(scored, trainer.do_split()[0] + fold.val, patients)
    assert len(weights) == 4
    for name in ("checkpoint_best", "checkpoint_final"):
        loaded = build_trainer(dataset.get_plans_path("MetaPlans"))
        loaded.load_checkpoint(str(find_checkpoint(trainer.output_folder, name)))
        assert torch.equal(flatten_weights(loaded.network), weights[1])


def test_validation_scores_match_nnunet_validation(dataset):
    keys = {**TINY_RECIPE, "optimizer": "muon", "iterations_per_epoch": 25, "mirror_axes": "none", "seed": 0}
    trainer = build_trainer(plan(1, set=keys))
    trainer.run_training()
    summary_file = (
        dataset.get_model_directory("nnUNetTrainerMeta", "MetaPlans", "2d") / "fold_0/validation/summary.json"
    )
    trainer.perform_actual_validation()
    actual = read_json(summary_file)
    with patch("multiprocessing.get_context", lambda _: multiprocessing.dummy):
        nnUNetTrainer.perform_actual_validation(trainer)
    expected = read_json(summary_file)

    assert expected["foreground_mean"]["Dice"] > 0.1
    assert actual["foreground_mean"] == pytest.approx(expected["foreground_mean"], abs=1e-3)
    assert trainer.score_cases(read_dataset_folds(dataset)[0].val).dice == pytest.approx(
        expected["foreground_mean"]["Dice"], abs=1e-3
    )


def test_run_training_raises_on_divergence(dataset):
    with pytest.raises(UserError, match=r"diverged.*Lower lr"):
        build_trainer(plan(1, set={**TINY_RECIPE, "lr": 1e30})).run_training()


@pytest.mark.parametrize("loss", ["dice_ce", "dice", "ce"])
def test_train_step_is_finite_on_fully_ignored_batch(copy_dataset, loss):
    with open_tiny_trainer(copy_dataset("3d-ignore"), loss=loss) as trainer:
        batch = next(trainer.dataloader_train)
        batch["target"] = [torch.full_like(target, 3) for target in batch["target"]]
        assert trainer.train_step(batch)["loss"].isfinite()


def test_run_training_rejects_restart_of_finished_fold(dataset):
    plans_file = plan(1, set=TINY_RECIPE)
    build_trainer(plans_file).run_training()
    with pytest.raises(UserError, match="has finished training"):
        build_trainer(plans_file).run_training()


def test_trainer_rejects_model_directory_of_different_recipe(dataset):
    plans_file = plan(1, set=TINY_RECIPE)
    build_trainer(plans_file).run_training()
    plans = read_json(plans_file)
    plans["configurations"]["2d"]["nnunet_meta"]["recipe"]["lr"] = 0.5
    write_json(plans_file, plans)
    with pytest.raises(UserError, match="another recipe"):
        build_trainer(plans_file, fold=1)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda entry: entry.update(batch_size=7), "batch_size and the recipe disagree"),
        (lambda entry: entry["nnunet_meta"]["recipe"].update(droput=0.1), "Unknown key 'droput'"),
        (lambda entry: entry["nnunet_meta"].update(format=99), "Upgrade nnunet-meta"),
    ],
)
def test_trainer_rejects_edited_plans(dataset, edit, message):
    plans = read_json(plans_file := plan(1, set=TINY_RECIPE))
    edit(plans["configurations"]["2d"])
    write_json(plans_file, plans)
    with pytest.raises(UserError, match=message):
        build_trainer(plans_file)


def test_time_budget_shortens_every_epoch_past_deadline(dataset):
    trainer = build_trainer(plan(1, set={**TINY_RECIPE, "epochs": 5, "iterations_per_epoch": 8}))
    trainer.callbacks.append(TimeBudget(deadline=0, reserved_steps=0))
    trainer.run_training()
    assert trainer.progress.get_series("skipped_steps") == [6, 6, 6, 7, 7]


def test_train_epochs_in_two_calls_equals_one_call(dataset):
    with open_tiny_trainer(dataset, epochs=3, dropout=0.1) as trainer:
        assert len(trainer.train_epochs(stop_epoch=1)) == 1
        trainer.score_cases(read_dataset_folds(dataset)[0].val[:1])
        assert len(trainer.train_epochs()) == 2
    assert torch.equal(flatten_weights(trainer.network), train_tiny_weights(dataset, epochs=3, dropout=0.1))


def test_run_training_calls_nnunet_hooks_in_nnunet_order(dataset):
    def record_hook_calls(run_training, name):
        trainer, calls = build_trainer(plan(1, name=name, set=TINY_RECIPE)), []
        for hook in filter(re.compile("on_|(train|validation)_step$").match, vars(nnUNetTrainer)):
            method = getattr(trainer, hook)
            setattr(
                trainer, hook, lambda *arguments, hook=hook, method=method: calls.append(hook) or method(*arguments)
            )
        run_training(trainer)
        return calls

    expected = record_hook_calls(nnUNetTrainer.run_training, "Expected")
    assert record_hook_calls(RecipeTrainer.run_training, "Actual") == expected
    assert expected.count("train_step") == 4


def test_resuming_finished_fold_only_removes_leftover_checkpoint(dataset):
    (trainer := build_trainer(plans_file := plan(1, set=TINY_RECIPE))).run_training()
    expected = hash_directory(directory := Path(trainer.output_folder), "checkpoint_*")
    trainer.save_checkpoint(str(directory / LATEST_CHECKPOINT))
    maybe_load_checkpoint(resumed := build_trainer(plans_file), continue_training=True, validation_only=False)
    resumed.run_training()
    assert hash_directory(directory, "checkpoint_*") == expected
