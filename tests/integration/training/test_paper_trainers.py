from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.recipe.method import load_method
from tests.helpers.nnunet_commands import run_nnunet_command, run_nnunet_predict
from tests.helpers.shallow_networks import limit_tuning_trials, use_shallow_backbones
from tests.helpers.support import (
    TINY_RECIPE,
    build_trainer,
    flatten_weights,
    format_assignments,
)

METHODS = {
    "pso-ga-unet": ("nnUNetTrainerPSOGAUNet", "PSOGAUNet"),
    "ga-unet3plus": ("nnUNetTrainerGAUNet3Plus", "UNet3Plus"),
    "cso-resnet-unet": ("nnUNetTrainerResNetUNet", "ResNetUNet"),
    "doghnn": ("nnUNetTrainerDOGHNN", "InceptionResNetUNet"),
    "ftra-unet": ("nnUNetTrainerFTraUNet", "FTraUNet"),
}
every_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module", autouse=True)
def shallow_backbones():
    with use_shallow_backbones(), limit_tuning_trials():
        yield


@every_method
@pytest.mark.parametrize(("kind", "configuration"), [("2d", "2d"), ("3d-regions", "3d_fullres")])
def test_paper_trainer_applies_its_recipe_to_plain_plans(copy_dataset, kind, configuration, method):
    name, network = METHODS[method]
    trainer = build_trainer(copy_dataset(kind).get_plans_path("nnUNetPlans"), configuration, trainer=name)
    published = load_method(method).recipe.model_dump(exclude_none=True, exclude={"filters", "upsampling"})
    assert published.items() <= trainer.recipe.model_dump().items()
    with torch.device("meta"):
        built = trainer.build_network_architecture(trainer.plans_manager, trainer.configuration_manager, 1, 2)
    assert type(built).__name__ == network
    trainer.print_plans()
    # The FTra-UNet paper leaves preprocessing and training open.
    assert ("Departs from the paper: " in Path(trainer.log_file).read_text()) == (method != "ftra-unet")


@every_method
def test_paper_trainer_applies_overrides_and_resumes_exactly(copy_dataset, method, monkeypatch):
    dataset, (name, network) = copy_dataset("2d-regions-ignore"), METHODS[method]
    monkeypatch.setattr("nnunet_meta.training.checkpoint.CHECKPOINT_INTERVAL_SECONDS", 0)
    keys = {**TINY_RECIPE, "seed": 0, "preprocessing": "stock"}
    uninterrupted = build_trainer(plan(1, name="Uninterrupted", method=method, set=keys), trainer=name)
    uninterrupted.run_training()

    interrupted = build_trainer(plan(1, name="Interrupted", set=keys), trainer=name)

    def interrupt():
        if interrupted.current_epoch == 1:
            raise KeyboardInterrupt
        type(interrupted).on_validation_epoch_start(interrupted)

    monkeypatch.setattr(interrupted, "on_validation_epoch_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        interrupted.run_training()
    resumed = build_trainer(dataset.get_plans_path("Interrupted"), trainer=name)
    maybe_load_checkpoint(resumed, continue_training=True, validation_only=False)
    assert (resumed.current_epoch, type(resumed.network).__name__) == (1, network)
    resumed.run_training()
    assert torch.equal(flatten_weights(resumed.network), flatten_weights(uninterrupted.network))


@every_method
def test_nnunet_commands_train_and_predict_with_paper_trainer(copy_dataset, tmp_path, capsys, method):
    dataset = copy_dataset("3d-ignore")
    plan(1, set=format_assignments(TINY_RECIPE))
    model = ["-tr", METHODS[method][0], "-p", "MetaPlans", "-device", "cpu"]
    run_nnunet_command("nnUNetv2_train", 1, "3d_fullres", 0, *model, "--npz")
    printed = capsys.readouterr().out
    assert ("Departs from the paper" in printed) == (method != "ftra-unet")
    assert ("Dice on the tuning patients" in printed) == (method in ("doghnn", "ftra-unet"))
    assert len(list(dataset.results.glob("*/fold_0/validation/*.npz"))) == 3
    run_nnunet_predict(dataset, tmp_path / "masks", METHODS[method][0], "MetaPlans", "3d_fullres")
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 3


def test_paper_trainer_rejects_plans_of_other_method(dataset):
    with pytest.raises(UserError, match=r"'ftra-unet'.*Use -tr nnUNetTrainerFTraUNet"):
        build_trainer(plan(1, method="ftra-unet"), trainer="nnUNetTrainerDOGHNN")


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("ftra-unet", {"encoder": "resnet18"}, "has no encoder"),
        ("ftra-unet", {"architecture": "unet"}, "has its own network"),
        ("cso-resnet-unet", {"filters": [8, 16, 32]}, "one number"),
        ("doghnn", {"branches": "inception", "encoder": "resnet18"}, "branches=inception excludes"),
        ("ga-unet3plus", {"upsampling": ["transposed", "transposed"]}, "each of the 3 decoder levels"),
        ("pso-ga-unet", {"patch_size": [50, 32]}, "patch_size=56,32"),
    ],
)
def test_plan_rejects_keys_unsupported_by_method(dataset, method, keys, message):
    with pytest.raises(UserError, match=message):
        plan(1, method=method, set=keys)
