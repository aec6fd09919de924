"""nnU-Net's own commands, most in a separate process."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from nnunet_meta.commands.plan import plan
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.nnunet_commands import limit_to_two_steps, run_nnunet_command
from tests.helpers.support import (
    RESENC,
    SHORT_TRAINING,
    TINY_RECIPE,
    TRAINER,
    format_assignments,
    read_dataset_folds,
    read_final_weights,
    run_command,
)

LEARNING_RECIPE = {**TINY_RECIPE, "optimizer": "muon", "iterations_per_epoch": 25}


def run_train(plans, *flags, configuration="2d", fold=0, cold=False):
    model = (1, configuration, fold, "-tr", TRAINER, "-p", plans)
    return run_command("nnUNetv2_train", *model, "-device", "cpu", *flags, cold=cold)


def run_predict(dataset, plans, output, *flags, configuration="2d"):
    model = ("-d", 1, "-c", configuration, "-tr", TRAINER, "-p", plans, "-f", 0)
    processes = ("-device", "cpu", "-npp", 1, "-nps", 1)
    run_command("nnUNetv2_predict", "-i", dataset.raw / "imagesTs", "-o", output, *model, *processes, *flags)
    return read_test_masks(dataset, output)


def read_test_masks(dataset, directory):
    return np.stack(
        [sitk.GetArrayFromImage(sitk.ReadImage(directory / f"{c}.nii.gz")) for c in dataset.list_test_cases()]
    )


def test_nnunet_commands_train_predict_ensemble_and_export(dataset, tmp_path, monkeypatch):
    run_command("nnunet-meta", "plan", "-d", 1, "--name", "One", "--set", *format_assignments(LEARNING_RECIPE))
    run_command(
        "nnunet-meta",
        "plan",
        "-d",
        1,
        "--name",
        "Two",
        "--set",
        *format_assignments(LEARNING_RECIPE),
        "pooling=max",
        "norm=group",
    )
    run_train("One", "--npz")
    assert "no checkpoint" in run_train("Two", "--c").lower()
    fold = dataset.get_model_directory(TRAINER, "Two", "2d") / "fold_0"
    weights = read_final_weights(fold)
    run_train("Two", "--c")
    run_train("Two", "--val", "--npz")
    after = read_final_weights(fold)
    assert all(torch.equal(weights[name], after[name]) for name in weights)
    assert sorted(path.stem for path in fold.glob("validation/*.npz")) == read_dataset_folds(dataset)[0].val

    run_command(
        "nnUNetv2_find_best_configuration", 1, "-p", "One", "Two", "-c", "2d", "-tr", TRAINER, "-f", 0, "-np", 1
    )
    assert len(read_json(dataset.results / "inference_information.json")["all_results"]) == 3

    # Only the fold that both have counts.
    run_train("One", fold=1)
    members = (dataset.get_model_directory(TRAINER, plans, "2d") for plans in ("One", "Two"))
    fusion = ("-o", tmp_path / "fusion.json", "--trials", 2, "--groups", "(.+)", "-r", dataset.reference_directory)
    assert " -f 0 --save" in run_command("nnunet-meta", "fuse", "learn", "-i", *members, *fusion)

    masks = run_predict(dataset, "One", tmp_path / "one", "--save_probabilities")
    run_predict(dataset, "Two", tmp_path / "two", "--save_probabilities")
    run_command("nnUNetv2_ensemble", "-i", tmp_path / "one", tmp_path / "two", "-o", tmp_path / "both", "-np", 1)
    best = read_json(dataset.results / "inference_information.json")["best_model_or_ensemble"]
    steps = ("-pp_pkl_file", best["postprocessing_file"], "-plans_json", best["some_plans_file"], "-np", 1)
    run_command("nnUNetv2_apply_postprocessing", "-i", tmp_path / "both", "-o", tmp_path / "cleaned", *steps)
    assert (
        read_test_masks(dataset, tmp_path / "cleaned") == read_test_masks(dataset, dataset.raw / "labelsTs")
    ).mean() > 0.8

    archive = tmp_path / "model.zip"
    run_command(
        "nnUNetv2_export_model_to_zip", "-d", 1, "-o", archive, "-c", "2d", "-tr", TRAINER, "-p", "One", "-f", 0
    )
    shutil.rmtree(dataset.preprocessed)
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "other_results"))
    run_command("nnUNetv2_install_pretrained_model_from_zip", archive)
    assert np.array_equal(run_predict(dataset, "One", tmp_path / "installed"), masks)


def test_planner_searches_and_writes_trainable_plans():
    dataset = write_dataset(generate_phantoms(15, 1), 1)
    (dataset.raw / "space.toml").write_text("filters = [4, 8]\nlr = { low = 0.001, high = 0.01 }")
    (dataset.raw / "nnunet_meta.toml").write_text(
        f'trials = 3\nspace = "space.toml"\nset = {format_assignments(SHORT_TRAINING)}'
    )
    run_command("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "MetaPlanner", "-npfp", 1, "-np", 1, "-c", "2d")

    entry = read_json(dataset.get_plans_path("MetaPlans"))["configurations"]["2d"]["nnunet_meta"]
    assert entry["search"]["winner"] in ("baseline", "finalist")
    run_train("MetaPlans", fold=1, cold=True)
    assert len(ModelDirectory(dataset.get_model_directory(TRAINER, "MetaPlans", "2d")).find_checkpoints()) == 2
    assert (dataset.get_model_directory(TRAINER, "MetaPlans", "2d") / "fold_1" / "progress.png").stat().st_size


@pytest.mark.parametrize(("planner", "base_name"), [("DOGHNNPlanner", "nnUNetPlans"), ("MetaPlanner", RESENC)])
def test_planner_preprocesses_base_plans_for_paper_trainer(planner, base_name, monkeypatch):
    dataset = write_dataset(generate_phantoms(15, 1), 1)
    (dataset.raw / "nnunet_meta.toml").write_text(f'base_plans = "{base_name}"')

    def plan_without_search(dataset_name, **settings):
        return plan(dataset_name, **settings, set={"filters": 8, "pretrained": "none"} if "DOGHNN" in planner else {})

    monkeypatch.setattr("nnunet_meta.planner.search", plan_without_search)
    run_nnunet_command("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", planner, "-npfp", 1, "-np", 1, "-c", "2d")
    with limit_to_two_steps():
        run_nnunet_command(
            "nnUNetv2_train", 1, "2d", 0, "-tr", "nnUNetTrainerPSOGAUNet", "-p", base_name, "-device", "cpu"
        )
    assert ModelDirectory(dataset.get_model_directory("nnUNetTrainerPSOGAUNet", base_name, "2d")).find_checkpoints()


def test_cascade_trains_with_recipe(copy_dataset, tmp_path):
    dataset = copy_dataset("3d")
    plans = read_json(dataset.get_plans_path("nnUNetPlans"))
    plans["configurations"] |= {
        "3d_lowres": {
            **plans["configurations"]["3d_fullres"],
            "data_identifier": "nnUNetPlans_3d_lowres",
            "spacing": [1.3, 1.3, 1.3],
            "next_stage": "3d_cascade_fullres",
        },
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    write_json(dataset.get_plans_path("nnUNetPlans"), plans)
    message = run_command("nnunet-meta", "search", "-d", 1, "-c", "3d_cascade_fullres", succeeds=False)
    assert "cascade cannot be searched" in message

    stages = ("3d_lowres", "3d_cascade_fullres")
    run_command(
        "nnunet-meta", "plan", "-d", 1, "-c", *stages, "--set", *format_assignments(TINY_RECIPE), "early_stopping=5"
    )
    run_train("MetaPlans", configuration=stages[0], fold="all")
    run_train("MetaPlans", configuration=stages[1])

    fold = dataset.get_model_directory(TRAINER, "MetaPlans", stages[1]) / "fold_0"
    weights = read_final_weights(fold)
    # Four filters over the image and the two labels of the first stage.
    assert next(iter(weights.values())).shape[:2] == (4, 3)
    previous = ("-prev_stage_predictions", dataset.raw / "labelsTs")
    assert run_predict(dataset, "MetaPlans", tmp_path / "out", *previous, configuration=stages[1]).shape == (
        3,
        16,
        16,
        16,
    )


def test_nnunet_trainer_rejects_plans_with_recipe(dataset):
    run_command("nnunet-meta", "plan", "-d", 1, "--set", "lr=0.003")
    message = run_command("nnUNetv2_train", 1, "2d", 0, "-p", "MetaPlans", "-device", "cpu", succeeds=False)
    assert f"Add -tr {TRAINER}" in message


def test_trainer_without_gpu_suggests_cpu_device(dataset):
    assert "Add -device cpu" in run_command(
        "nnUNetv2_train", 1, "2d", 0, "-tr", "nnUNetTrainerGAUNet3Plus", succeeds=False
    )


def test_spawned_process_finds_plugin_and_nnunet_trainers(tmp_path):
    script = tmp_path / "lookup.py"
    script.write_text(
        """
import multiprocessing

def find(name):
    from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
    return recursive_find_trainer_class_by_name(name).__module__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(find, ["nnUNetTrainerMeta", "nnUNetTrainer"]))
"""
    )
    assert "nnunet_meta.trainers.meta nnunetv2.training.nnUNetTrainer.nnUNetTrainer" in run_command("python", script)
