"""nnU-Net's ensembling, across the plugin's trainers and its own."""

import multiprocessing.dummy
from math import comb

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_meta.commands import fuse
from nnunet_meta.commands.plan import plan
from nnunet_meta.recipe.method import list_method_names, load_method
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.nnunet_commands import read_image_signatures, run_nnunet_command, run_nnunet_predict
from tests.helpers.support import TINY_RECIPE, TRAINER

PLUGIN_TRAINERS = sorted(load_method(name).trainer for name in list_method_names())
FASTEST_TRAINERS = [TRAINER, "nnUNetTrainerFTraUNet"]


@pytest.fixture(autouse=True)
def one_step_trainings(monkeypatch):
    """nnU-Net's own plans have no training length."""
    start = nnUNetTrainer.on_train_start

    def start_one_step(trainer):
        trainer.num_epochs = trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
        start(trainer)

    monkeypatch.setattr(nnUNetTrainer, "on_train_start", start_one_step)
    monkeypatch.setattr("nnunet_meta.training.callbacks.weight_tuning.MIN_TRIALS", 3)


def read_inference_information(dataset):
    return read_json(dataset.results / "inference_information.json")


@pytest.mark.parametrize(
    ("kind", "configuration", "trainers"),
    [
        ("2d", "2d", PLUGIN_TRAINERS),
        ("3d-regions", "3d_fullres", PLUGIN_TRAINERS),
        ("2d-regions-ignore", "2d", FASTEST_TRAINERS),
        ("3d-ignore", "3d_fullres", FASTEST_TRAINERS),
    ],
)
def test_plugin_trainers_ensemble_with_each_other_and_with_nnunet(
    copy_dataset, tmp_path, kind, configuration, trainers
):
    dataset = copy_dataset(kind)
    plan(1, set={**TINY_RECIPE, "preprocessing": "stock", "mirror_axes": "none"})
    models = [("nnUNetTrainer", "nnUNetPlans"), (TRAINER, "nnUNetPlans"), *((name, "MetaPlans") for name in trainers)]
    directories = []
    for number, (trainer, plans) in enumerate(models):
        run_nnunet_command(
            "nnUNetv2_train", 1, configuration, 0, "-tr", trainer, "-p", plans, "-device", "cpu", "--npz"
        )
        flags = ("--save_probabilities", "--disable_tta")
        directories.append(run_nnunet_predict(dataset, tmp_path / str(number), trainer, plans, configuration, *flags))

    common = (1, "-c", configuration, "-f", 0, "-np", 1)
    run_nnunet_command(
        "nnUNetv2_find_best_configuration", *common, "-tr", "nnUNetTrainer", TRAINER, "-p", "nnUNetPlans"
    )
    assert len(read_inference_information(dataset)["all_results"]) == 2 + 1
    run_nnunet_command("nnUNetv2_find_best_configuration", *common, "-tr", *trainers, "-p", "MetaPlans")
    assert len(read_inference_information(dataset)["all_results"]) == len(trainers) + comb(len(trainers), 2)
    assert all(0 <= dice <= 1 for dice in read_inference_information(dataset)["all_results"].values())

    run_nnunet_command("nnUNetv2_ensemble", "-i", *directories, "-o", tmp_path / "all", "--save_npz")
    case = dataset.list_test_cases()[0]
    *members, mean = (
        np.load(directory / f"{case}.npz")["probabilities"] for directory in [*directories, tmp_path / "all"]
    )
    np.testing.assert_allclose(mean, np.mean(members, axis=0), atol=1e-6)
    fuse.apply(directories, tmp_path / "fused")
    assert read_image_signatures(tmp_path / "fused") == read_image_signatures(tmp_path / "all")

    best = read_inference_information(dataset)["best_model_or_ensemble"]
    steps = ("-pp_pkl_file", best["postprocessing_file"])
    plans_file = ("-plans_json", best["some_plans_file"])
    run_nnunet_command(
        "nnUNetv2_apply_postprocessing", "-i", tmp_path / "all", "-o", tmp_path / "a", *steps, *plans_file
    )
    run_nnunet_command("nnUNetv2_apply_postprocessing", "-i", tmp_path / "fused", "-o", tmp_path / "b", *steps)
    assert read_image_signatures(tmp_path / "a") == read_image_signatures(tmp_path / "b")


def test_resized_2d_model_ensembles_with_a_default_3d_model(copy_dataset, tmp_path, monkeypatch):
    dataset = copy_dataset("3d")
    plan(1, "2d", method="pso-ga-unet", set={**TINY_RECIPE, "image_size": [32, 32], "patch_size": [32, 32]})
    models = [("nnUNetTrainer", "nnUNetPlans", "3d_fullres"), ("nnUNetTrainerPSOGAUNet", "MetaPlans", "2d")]
    for trainer, plans, configuration in models:
        run_nnunet_command(
            "nnUNetv2_train", 1, configuration, 0, "-tr", trainer, "-p", plans, "-device", "cpu", "--npz"
        )
    listed = [dict(zip(("trainer", "plans", "configuration"), model, strict=True)) for model in models]
    monkeypatch.setattr("multiprocessing.get_context", lambda _: multiprocessing.dummy)
    assert len(find_best_configuration(1, listed, folds=(0,))["all_results"]) == 3

    directories = [run_nnunet_predict(dataset, tmp_path / model[0], *model, "--save_probabilities") for model in models]
    run_nnunet_command("nnUNetv2_ensemble", "-i", *directories, "-o", tmp_path / "both")
    assert {sitk.ReadImage(path).GetSize() for path in (tmp_path / "both").glob("*.nii.gz")} == {(16, 16, 16)}
