"""The gradient step: loss, optimizer, mixed precision, compilation and CUDA graphs."""

import math
import os
from contextlib import nullcontext

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor, nn

from nnunet_meta.recipe.network import RecipeNetwork
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training.cuda import is_feature_enabled
from nnunet_meta.training.cuda.fused_blocks import can_fuse_blocks, fuse_blocks, is_fusible
from nnunet_meta.training.cuda.graph import CudaGraphStep
from nnunet_meta.training.losses import build_loss
from nnunet_meta.training.optimizers import LearningRateSchedule, build_optimizer
from nnunet_meta.utils.filesystem import JsonDict

# Compiling takes about a minute. A planned network trains on this many voxels in about ten minutes.
MIN_VOXELS_TO_COMPILE = 5e10
MAX_GRADIENT_NORM = 12


def should_compile(configuration: JsonDict) -> bool:
    voxels_per_batch = configuration["batch_size"] * math.prod(configuration["patch_size"])
    return get_recipe(configuration).step_count * voxels_per_batch > MIN_VOXELS_TO_COMPILE


class TrainingStepMixin(nnUNetTrainer):
    recipe: Recipe
    settings: JsonDict
    grad_scaler: torch.GradScaler | None
    step_index: int
    _cuda_graph: CudaGraphStep | None = None
    _input_shape: torch.Size | None = None

    def initialize(self) -> None:
        super().initialize()
        if self._uses_fused_blocks():
            fuse_blocks(self.unwrapped_network)

    def _uses_fused_blocks(self) -> bool:
        if not is_feature_enabled("fused_norm") or not any(map(is_fusible, self.network.modules())):
            return False
        return can_fuse_blocks(self.device, torch.bfloat16 if self.recipe.precision == "bfloat16" else torch.half)

    def _do_i_compile(self) -> bool:
        # The compiler would replace the fused blocks with torch's layers.
        is_worthwhile = should_compile(self.configuration_manager.configuration) and not self._uses_fused_blocks()
        return ("nnUNet_compile" in os.environ or is_worthwhile) and super()._do_i_compile()

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, LearningRateSchedule]:
        # With nnU-Net's own loader, a CPU training reproduces nnU-Net's steps bit for bit.
        reproduces_nnunet = self.settings["augmentation"] == "stock"
        optimizer = build_optimizer(self.network.parameters(), self.settings, fuse_sgd=not reproduces_nnunet)
        return optimizer, LearningRateSchedule(optimizer, self.settings)

    def _build_loss(self) -> nn.Module:
        deep_supervision = super()._build_loss()
        deep_supervision.loss = build_loss(
            self.settings["loss"], deep_supervision.loss, self.label_manager, self.configuration_manager
        )
        return deep_supervision

    @property
    def unwrapped_network(self) -> RecipeNetwork:
        """The network without its DDP and `torch.compile` wrappers."""
        network = self.network.module if self.is_ddp else self.network
        return getattr(network, "_orig_mod", network)

    def train_step(self, batch: JsonDict) -> JsonDict:
        """nnU-Net's step, but the loss stays on the device, so the host does not synchronize."""
        if self.lr_scheduler.changes_every_step:
            self.lr_scheduler.step(self.current_epoch + self.step_index / self.num_iterations_per_epoch)
        inputs = [tensor.to(self.device, non_blocking=True) for tensor in (batch["data"], *batch["target"])]
        if inputs[0].shape != self._input_shape:
            self.release_cuda_graph()
            self._input_shape = inputs[0].shape
        # Unfused optimizers check for gradient overflow on the host, which a CUDA graph cannot capture.
        is_fused = self.optimizer.defaults.get("fused")
        run_step = self._run_fused_step if is_fused else self._compute_gradients
        can_replay = self.device.type == "cuda" and not self.is_ddp and self.unwrapped_network.can_replay
        if can_replay and is_feature_enabled("replay"):
            self._cuda_graph = self._cuda_graph or CudaGraphStep(self.optimizer, self.grad_scaler)
            loss = self._cuda_graph(run_step, *inputs)
        else:
            loss = run_step(*inputs)
        if not is_fused:
            self._update_weights()
        return {"loss": loss}

    def release_cuda_graph(self) -> None:
        if self._cuda_graph:
            self._cuda_graph = None
            self.optimizer.zero_grad()

    def _run_fused_step(self, image: Tensor, *targets: Tensor) -> Tensor:
        loss = self._compute_gradients(image, *targets)
        self._update_weights()
        return loss

    def _compute_gradients(self, image: Tensor, *targets: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        dtype = torch.bfloat16 if self.recipe.precision == "bfloat16" else None
        with torch.autocast(self.device.type, dtype) if dtype or self.device.type == "cuda" else nullcontext():
            outputs = self.network(image)
            # A CPU's autocast would leave the softmax in low precision.
            loss = self.loss([logits.float() for logits in outputs] if dtype else outputs, targets)
        (self.grad_scaler.scale(loss) if self.grad_scaler else loss).backward()
        return loss.detach()

    def _update_weights(self) -> None:
        if self.grad_scaler:
            self.grad_scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        if self.grad_scaler:
            self.grad_scaler.step(self.optimizer)
            self.grad_scaler.update()
        else:
            self.optimizer.step()
