import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from tests.helpers.nnunet_commands import limit_to_two_steps, run_nnunet_command, run_nnunet_predict
from tests.helpers.support import RESENC, TINY_RECIPE, build_trainer, open_tiny_trainer

FAST_TRAINER = "nnUNetTrainerMetaFast"


@pytest.mark.parametrize(("plans", "architecture"), [("nnUNetPlans", "unet"), (RESENC, "resenc")])
def test_fast_trainer_trains_and_predicts_on_plain_plans(dataset, tmp_path, plans, architecture):
    trainer = build_trainer(dataset.get_plans_path(plans), trainer=FAST_TRAINER)
    assert (trainer.recipe.architecture, trainer.recipe.optimizer) == (architecture, "muon")
    assert trainer.recipe.step_count == 50_000
    with limit_to_two_steps():
        run_nnunet_command("nnUNetv2_train", 1, "2d", 0, "-tr", FAST_TRAINER, "-p", plans, "-device", "cpu")
    output_directory = run_nnunet_predict(dataset, tmp_path / "masks", FAST_TRAINER, plans, "2d")
    assert len(list(output_directory.glob("*.nii.gz"))) == len(dataset.list_test_cases())


def test_fast_trainer_applies_keys_of_plan_command(dataset):
    recipe = build_trainer(plan(1, set={**TINY_RECIPE, "lr": 0.5}), trainer=FAST_TRAINER).recipe
    assert (recipe.optimizer, recipe.lr, recipe.filters, recipe.step_count) == ("muon", 0.5, 4, 4)


def test_fast_trainer_rejects_plans_of_paper(dataset):
    with pytest.raises(UserError, match="-tr nnUNetTrainerFTraUNet"):
        build_trainer(plan(1, method="ftra-unet", set={"preprocessing": "stock"}), trainer=FAST_TRAINER)


@pytest.mark.parametrize(("growth", "batch_sizes"), [("fixed_batch", [2, 2, 2]), ("fixed_voxels", [8, 3, 2])])
def test_patch_growth_changes_batch_shapes(dataset, growth, batch_sizes):
    with open_tiny_trainer(dataset, patch_growth=growth, epochs=5) as trainer:
        shapes = []
        for epoch in (0, 2, 4):
            trainer.current_epoch = epoch
            shapes.append(tuple(next(trainer.dataloader_train)["data"].shape))
    assert shapes == [(size, 1, side, side) for size, side in zip(batch_sizes, (16, 24, 32), strict=True)]
