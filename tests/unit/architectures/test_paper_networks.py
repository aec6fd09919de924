import pytest
import torch
from torch import nn

from nnunet_meta.architectures.blocks import move_dropout_after_activation
from nnunet_meta.recipe.method import load_method
from tests.helpers.support import (
    build_test_network,
)


def test_pso_ga_unet_matches_paper():
    with torch.device("meta"):
        network = build_test_network((256, 256), **load_method("pso-ga-unet").recipe.get_settings())
    assert network.encoder.output_channels == [64, 128, 256, 512, 128]
    (conv, norm, activation), (*_, dropout) = (block.all_modules for block in network.encoder.stages[1][0].convs)
    assert (conv.stride, type(norm), activation.negative_slope) == ((2, 2), nn.BatchNorm2d, 0.1)
    assert (type(dropout), dropout.p) == (nn.Dropout, 0.4)
    assert sum(isinstance(module, nn.Dropout) for module in network.modules()) == 5 + 4


def test_pso_ga_unet_loads_weights_of_network_with_dropout_after_every_convolution():
    keys = {"filters": 4, "max_filters": 16, "depth": 3, "norm": "batch", "activation": "relu", "dropout": 0.4}
    stored = build_test_network((32, 32), architecture="unet", **keys).eval()
    move_dropout_after_activation(stored)
    network = build_test_network((32, 32), architecture="pso-ga-unet", **keys).eval()
    network.load_state_dict(stored.state_dict())
    image = torch.randn(1, 1, 32, 32)
    assert torch.equal(network(image)[0], stored.eval()(image)[0])


@pytest.mark.parametrize(
    "keys",
    [
        {"architecture": "resnet-unet", "encoder": "resnet18"},
        {"architecture": "ftra-unet"},
        {"architecture": "pso-ga-unet"},
    ],
)
def test_relu_network_initially_predicts_background(keys):
    torch.manual_seed(0)
    network = build_test_network((64, 64), filters=16, **keys)
    assert all(logits.softmax(1)[:, 0].mean() > 0.7 for logits in network(torch.randn(2, 1, 64, 64)))
