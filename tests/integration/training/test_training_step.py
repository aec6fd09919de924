"""The training step. Features that nnU-Net enables only for CUDA are forced on, so that no GPU is needed."""

from functools import partial
from math import log

import pytest
import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU

from nnunet_meta.commands.plan import plan
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.training.cuda.fused_blocks import FusedBlock
from nnunet_meta.training.trainer import RecipeTrainer
from tests.helpers.support import TINY_RECIPE, build_trainer, flatten_weights, open_tiny_trainer


@pytest.mark.parametrize(("name", "expected"), [("bce", (log(3) + 2 * log(1.5)) / 3), ("focal", 4 / 9 * log(3))])
def test_recipe_loss_has_analytic_value_for_uniform_logits(dataset, name, expected):
    with open_tiny_trainer(dataset, loss=name) as trainer:
        target = next(trainer.dataloader_train)["target"][0]
    assert trainer.loss.loss(torch.zeros(2, 3, 32, 32), target).item() == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_half_precision_step_learns_and_skips_overflow(dataset, optimizer):
    with open_tiny_trainer(dataset, optimizer=optimizer, filters=8) as trainer:
        trainer.network.forward = torch.autocast("cpu", torch.half)(trainer.network.forward)
        trainer.loss.forward = torch.autocast("cpu", torch.half)(trainer.loss.forward)
        initial_weights, batch = flatten_weights(trainer.network), next(trainer.dataloader_train)

        trainer.grad_scaler = torch.GradScaler("cpu", init_scale=2.0**60)
        trainer.train_step(batch)
        assert torch.equal(flatten_weights(trainer.network), initial_weights)

        trainer.grad_scaler = torch.GradScaler("cpu", init_scale=2.0**8)
        losses = [trainer.train_step(batch)["loss"] for _ in range(5)]
        assert losses[-1] < losses[0]


def test_compiled_training_stops_early_validates_and_loads_uncompiled(dataset, monkeypatch):
    keys = {**TINY_RECIPE, "pooling": "max", "upsampling": "interpolation", "optimizer": "muon", "early_stopping": 1}
    plans_file = plan(1, set=keys)
    with monkeypatch.context() as patch:
        patch.setattr(RecipeTrainer, "_do_i_compile", lambda _: True)
        patch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
        compiled = build_trainer(plans_file)
        compiled.run_training()
        compiled.perform_actual_validation()
    assert compiled.network is not compiled.unwrapped_network

    uncompiled = build_trainer(plans_file)
    uncompiled.load_checkpoint(str(find_checkpoint(compiled.output_folder)))
    assert torch.equal(flatten_weights(uncompiled.network), flatten_weights(compiled.network))


@pytest.mark.parametrize(
    ("norm", "value", "expected"), [("instance", "true", True), ("instance", "0", False), ("batch", "1", False)]
)
def test_fused_norm_variable_fuses_instance_norms_without_changing_weights(dataset, monkeypatch, norm, value, expected):
    with open_tiny_trainer(dataset, norm=norm) as trainer:
        expected_weights = trainer.network.state_dict()
    monkeypatch.setenv("nnUNet_meta_fused_norm", value)
    monkeypatch.setattr("nnunet_meta.training.step.can_fuse_blocks", lambda *_: True)
    with open_tiny_trainer(dataset, norm=norm) as trainer:
        blocks = [module for module in trainer.network.modules() if isinstance(module, ConvDropoutNormReLU)]
        assert {isinstance(block, FusedBlock) for block in blocks} == {expected}
        torch.testing.assert_close(trainer.network.state_dict(), expected_weights, atol=0, rtol=0, check_stride=True)
