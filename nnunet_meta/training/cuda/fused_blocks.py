"""Keeps a network's activations channels-last through its instance norms.

cuDNN's fast convolutions are channels-last and torch's instance norm is not, so nnU-Net's network converts the layout
twice in every block. The parameters keep their names and their layout, so checkpoints do not change.
"""

from functools import cache

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import Tensor, nn

from nnunet_meta.utils.logging import logger


class FusedBlock(ConvDropoutNormReLU):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(x)
        from nnunet_meta.training.cuda.norm_kernels import InstanceNormActivation, to_channels_last

        conv, norm, activation = self.conv, self.norm, getattr(self, "nonlin", None)
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        x = conv._conv_forward(to_channels_last(x, dtype), to_channels_last(conv.weight, dtype), None)
        if hasattr(self, "dropout"):
            x = self.dropout(x)
        is_fused = isinstance(activation, nn.ReLU | nn.LeakyReLU)
        slope = float(getattr(activation, "negative_slope", 0)) if is_fused else 1.0
        x = InstanceNormActivation.apply(x, norm.weight, norm.bias, conv.bias, norm.eps, slope)
        return x if is_fused or activation is None else activation(x)


def is_fusible(block: nn.Module) -> bool:
    """True for convolution, optional channel dropout, instance norm and optional activation, in that order."""
    if type(block) not in (ConvDropoutNormReLU, FusedBlock):
        return False
    layers = {name: layer for name in ("conv", "dropout", "norm", "nonlin") if (layer := getattr(block, name, None))}
    norm = layers.get("norm")
    return (
        list(layers.values()) == list(block.get_submodule("all_modules").children())
        and type(block.conv) in (nn.Conv2d, nn.Conv3d)
        and isinstance(layers.get("dropout"), nn.Dropout2d | nn.Dropout3d | None)
        and isinstance(norm, nn.InstanceNorm2d | nn.InstanceNorm3d)
        and norm.affine
        and not norm.track_running_stats
    )


def fuse_blocks(network: nn.Module) -> None:
    for block in filter(is_fusible, network.modules()):
        block.__class__ = FusedBlock


@cache
def can_fuse_blocks(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton needs a recent GPU and a C compiler, and has no official build for Windows."""
    if device.type != "cuda":
        return False
    features, weight = torch.ones(1, 32, 2, 2, dtype=dtype, device=device), torch.ones(32, device=device)
    try:
        from nnunet_meta.training.cuda.norm_kernels import InstanceNormActivation

        InstanceNormActivation.apply(features, weight, weight, None, 1e-5, 1.0)
    except Exception as error:
        logger.warning("Triton is unavailable, so instance norm uses torch's slower kernels: %r", error)
        return False
    return True
