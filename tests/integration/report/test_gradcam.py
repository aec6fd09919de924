import pytest
import torch

from nnunet_meta.report.plots.gradcam import compute_grad_cam
from tests.helpers.support import (
    build_test_network,
)


def test_grad_cam_highlights_inputs_that_drive_each_class():
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1, bias=False), torch.nn.Conv2d(2, 3, 1, bias=False))
    network[0].weight.data = torch.eye(2)[..., None, None]
    network[1].weight.data = torch.tensor([[0.0, 0], [1, -1], [-5, 5]])[..., None, None]
    patch = torch.zeros(2, 8, 8)
    patch[0, :4, :4], patch[0, 0, 0], patch[1, 7, 7] = 1, 2, 1
    assert torch.allclose(compute_grad_cam(network, patch, has_background=True), patch[0] / 2 + patch[1])


@pytest.mark.parametrize(
    "keys",
    [
        {"architecture": "unet3plus", "filters": 4, "scale_filters": 4},
        {"architecture": "ftra-unet", "filters": 8},
        {"architecture": "pso-ga-unet", "filters": 4},
        {"architecture": "resnet-unet", "encoder": "resnet18", "filters": 8},
        {"architecture": "inception-resnet", "filters": 8},
    ],
    ids=lambda keys: keys["architecture"],
)
def test_grad_cam_supports_each_published_network(keys):
    torch.manual_seed(0)
    network = build_test_network((64, 64), **keys).eval()
    network.decoder.deep_supervision = False
    heatmap = compute_grad_cam(network, torch.randn(1, 64, 64), has_background=True)
    assert heatmap.shape == (64, 64)
    assert heatmap.isfinite().all()
    assert 0 <= heatmap.min() <= heatmap.max() <= 1
