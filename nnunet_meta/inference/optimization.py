"""Rewrites a trained network to compute the same logits, up to rounding, in less time."""

import math
from typing import Any

import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils import fuse_conv_bn_eval

from nnunet_meta.inference.cpu_convolution import FixedConvolution, FixedProjection, FixedUpsampling, has_onednn

VALUES_PER_ROW = 256
VALUES_PER_CHUNK = 2**18


class ChannelsLastInstanceNorm(nn.Module):
    """In-place instance norm on channels-last features, which torch's own would transpose.

    It makes a whole `predict` 1.22 times as fast: 23.2 against 28.2 CPU-seconds for nnU-Net's 3D network on four crops.
    """

    def __init__(self, layer: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = layer.weight, layer.bias, layer.eps

    def forward(self, features: Tensor) -> Tensor:
        batch, channels, *sizes = features.shape
        # A row has `width` voxels, because a few channels alone would not fill the vector registers.
        width = math.gcd(math.prod(sizes), 1 << (VALUES_PER_ROW // channels).bit_length())
        rows = features.movedim(1, -1).reshape(batch, -1, width, channels)
        chunks = rows.split(max(1, VALUES_PER_CHUNK * torch.get_num_threads() // rows[:, 0].numel()), dim=1)
        # Two passes, because E[x^2] - E[x]^2 loses the variance to rounding if the mean is large.
        mean = rows.sum(1, keepdim=True).sum(2, keepdim=True).div_(math.prod(sizes)).repeat(1, 1, width, 1)
        squares = torch.stack([chunk.sub_(mean).square().sum(1, keepdim=True) for chunk in chunks]).sum(0)
        scale = self.weight * (squares.sum(2, keepdim=True) / math.prod(sizes) + self.eps).rsqrt()
        torch.addcmul(self.bias.repeat(width, 1), rows, scale.repeat(1, 1, width, 1), out=rows)
        return rows.view(batch, *sizes, channels).movedim(-1, 1)


def optimize_for_inference(network: nn.Module, device: torch.device) -> nn.Module:
    """Modifies `network` in place, and only its dynamic-network-architectures blocks, whose layer order is known."""
    network.eval().requires_grad_(False)
    channels_last = device.type == "cpu" and has_onednn()
    modules: list[Any] = list(network.modules())
    for module in modules:
        if type(module) is ConvDropoutNormReLU:
            module.all_modules = nn.Sequential(*_optimize_block(list(module.all_modules), channels_last=channels_last))
            del module.conv
        elif type(module) is UNetDecoder and channels_last:
            for layers, replacement in ((module.transpconvs, FixedUpsampling), (module.seg_layers, FixedProjection)):
                for index, layer in enumerate(layers):
                    if replacement.can_replace(layer):
                        layers[index] = replacement(layer)
    return network.to(device)


def _optimize_block(layers: list[nn.Module], *, channels_last: bool) -> list[nn.Module]:
    conv, *rest = (layer for layer in layers if not isinstance(layer, _DropoutNd))
    if not isinstance(conv, nn.Conv2d | nn.Conv3d):
        return layers
    norm = rest[0] if rest else None
    if isinstance(norm, nn.BatchNorm2d | nn.BatchNorm3d) and norm.track_running_stats:
        conv, rest = fuse_conv_bn_eval(conv, norm), rest[1:]
    if channels_last and FixedConvolution.can_replace(conv):
        conv = FixedConvolution(conv)
        if isinstance(norm, nn.InstanceNorm2d | nn.InstanceNorm3d) and norm.affine and not norm.track_running_stats:
            rest[0] = ChannelsLastInstanceNorm(norm)
    return [conv, *rest]
