import copy

import pytest
import torch
from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn

from nnunet_meta.inference.optimization import ChannelsLastInstanceNorm, optimize_for_inference


@pytest.mark.parametrize(
    ("size", "kernel", "stride"),
    [((14, 9), 3, 1), ((12, 12), 5, 1), ((12, 12), 1, 2), ((5, 9, 8), (1, 3, 3), 1), ((6, 12, 12), 3, (1, 2, 2))],
)
@pytest.mark.parametrize("norm", ["InstanceNorm", "BatchNorm"])
@pytest.mark.parametrize("channel_count", [1, 5])
@torch.no_grad()
def test_optimized_block_gives_the_same_output_for_any_batch_size(size, kernel, stride, norm, channel_count):
    torch.manual_seed(0)
    conv, norm, dropout = (getattr(nn, f"{name}{len(size)}d") for name in ("Conv", norm, "Dropout"))
    layers = norm, {"affine": True}, dropout, {"p": 0.5}, nn.LeakyReLU, {}
    block = ConvDropoutNormReLU(conv, channel_count, 7, kernel, stride, True, *layers)
    # Gives batch norm its running statistics.
    block(torch.randn(2, channel_count, *size) + 3)
    optimized = optimize_for_inference(copy.deepcopy(block.eval()), torch.device("cpu"))
    for batch_size in (3, 1, 4):
        features = torch.randn(batch_size, channel_count, *size)
        torch.testing.assert_close(optimized(features), block(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(2, 3, 7, 5), (1, 8, 64, 64, 64), (3, 320, 4, 4, 4)])
@torch.no_grad()
def test_instance_norm_is_accurate_for_a_large_mean(shape):
    torch.manual_seed(0)
    layer = (nn.InstanceNorm2d if len(shape) == 4 else nn.InstanceNorm3d)(shape[1], affine=True)
    layer.weight.normal_(), layer.bias.normal_()
    features = torch.randn(shape) + 100
    actual = ChannelsLastInstanceNorm(layer)(features.clone())
    torch.testing.assert_close(actual, layer.double()(features.double()).float(), atol=2e-4, rtol=0)
