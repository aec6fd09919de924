import pytest
import torch
from torch import nn

from nnunet_meta.inference import cpu_convolution
from nnunet_meta.inference.cpu_convolution import FixedConvolution, FixedProjection, FixedUpsampling

pytestmark = pytest.mark.skipif(not cpu_convolution.has_onednn(), reason="these layers are for x86")


@pytest.mark.parametrize(
    ("size", "kernel", "stride"),
    [
        ((16, 12), 3, 1),
        ((14, 9), 3, 1),
        ((3, 5), 3, 1),
        ((8, 12, 6), 3, 1),
        ((10, 7, 5), 3, 1),
        ((5, 9, 8), (1, 3, 3), 1),
        ((9, 5, 8), (3, 1, 3), 1),
        ((12, 12), 5, 1),
        ((12, 12), 1, 2),
        ((6, 12, 12), 3, (1, 2, 2)),
    ],
)
@pytest.mark.parametrize("band", [2**9, 2**18])
@torch.no_grad()
def test_fixed_convolution_equals_torch_for_any_batch_size(monkeypatch, size, kernel, stride, band):
    for name, value in {"MIN_PRODUCTS_PER_VALUE": 0, "MIN_POSITIONS": 0, "VALUES_PER_BAND": band}.items():
        monkeypatch.setattr(cpu_convolution, name, value)
    torch.manual_seed(0)
    padding = kernel // 2 if isinstance(kernel, int) else [side // 2 for side in kernel]
    layer = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(5, 7, kernel, stride, padding)
    assert FixedConvolution.can_replace(layer)
    fixed = FixedConvolution(layer)
    for batch in (3, 1, 4):
        features = torch.randn(batch, 5, *size)
        torch.testing.assert_close(fixed(features), layer(features), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stride", [(2, 2), (1, 2, 2), (2, 2, 2)])
@torch.no_grad()
def test_fixed_upsampling_equals_torch(stride):
    layer = (nn.ConvTranspose2d if len(stride) == 2 else nn.ConvTranspose3d)(6, 4, stride, stride)
    features = torch.randn(2, 6, *(3, 4, 5)[: len(stride)])
    torch.testing.assert_close(FixedUpsampling(layer)(features), layer(features))


@torch.no_grad()
def test_fixed_projection_equals_torch_and_is_contiguous():
    layer, features = nn.Conv3d(6, 4, 1), torch.randn(2, 3, 4, 5, 6).movedim(-1, 1)
    logits = FixedProjection(layer)(features)
    torch.testing.assert_close(logits, layer(features))
    assert logits.is_contiguous()


def test_unsupported_layers_are_not_replaced():
    assert not FixedProjection.can_replace(nn.Conv2d(4, 4, 3, padding=1))
    assert not FixedConvolution.can_replace(nn.Conv2d(4, 4, 3))
    assert not FixedConvolution.can_replace(nn.Conv2d(4, 4, 3, padding=1, groups=4))
    assert not FixedUpsampling.can_replace(nn.ConvTranspose2d(4, 4, 3, 2))
